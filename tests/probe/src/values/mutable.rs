//! Classes that change, pickle by state, and have Python subclasses and bases.

use dlbridge::Handle;
use dlbridge::prelude::*;

crate::members! { Ledger, Account, Descent, Shelf, transfer, add_on_thread }

#[derive(Debug, Default)]
pub struct Ledger {
    amounts: Vec<i64>,
    total: i64,
}

/// Amounts, and their total.
#[dlbridge::class(subclass, tensor_cls = "numpy.ndarray")]
impl Ledger {
    #[new]
    pub fn new() -> Self {
        Self::default()
    }

    /// Enters `n`, and returns the ledger.
    pub fn add(&mut self, n: i64) -> Result<&mut Self> {
        let total = self.total.checked_add(n);
        self.total = total.ok_or_else(|| Error::new("OverflowError", "the total is too large"))?;
        self.amounts.push(n);
        Ok(self)
    }

    #[getter]
    pub fn total(&self) -> i64 {
        self.total
    }

    /// The amounts, oldest first.
    pub fn history(&self) -> Result<Tensor> {
        Tensor::from_slice(&self.amounts, [self.amounts.len()])
    }

    pub fn __getstate__(&self) -> (Vec<i64>,) {
        (self.amounts.clone(),)
    }

    pub fn __setstate__(&mut self, state: (Vec<i64>,)) -> Result<()> {
        let mut restored = Self::new();
        state.0.into_iter().try_for_each(|amount| restored.add(amount).map(drop))?;
        *self = restored;
        Ok(())
    }
}

/// Moves `amount` between two ledgers, which it locks in that order.
#[dlbridge::export]
fn transfer(source: &mut Ledger, amount: i64, target: &mut Ledger) -> Result<()> {
    source.add(-amount)?;
    target.add(amount).map(drop)
}

#[dlbridge::export]
fn add_on_thread(ledger: Handle<Ledger>, n: i64) -> Result<i64> {
    let add = || ledger.write()?.add(n).map(|ledger| ledger.total);
    std::thread::scope(|scope| scope.spawn(add).join().expect("it does not panic"))
}

struct Account {
    owner: String,
    balance: i64,
}

/// Runs functions while it is locked. Its constructor needs an argument.
#[dlbridge::class(subclass, tensor_cls = "numpy.ndarray")]
impl Account {
    #[new]
    pub fn new(owner: String, #[default(0)] balance: i64) -> Self {
        Self { owner, balance }
    }

    #[getter]
    pub fn owner(&self) -> &str {
        &self.owner
    }

    #[getter]
    #[hold_gil]
    pub fn balance(&self) -> i64 {
        self.balance
    }

    #[setter]
    pub fn set_balance(&mut self, balance: i64) {
        self.balance = balance;
    }

    #[export(name = "as_tensor", tensor_cls = "torch.Tensor")]
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_slice(&[self.balance], [1])
    }

    /// Adds 1 in two steps, with `f()` between them.
    pub fn while_changing(
        &mut self,
        f: Function,
        #[default(false)] on_thread: bool,
    ) -> Result<Value> {
        let before = self.balance;
        let result = self.while_reading(f, on_thread)?;
        self.balance = before + 1;
        Ok(result)
    }

    pub fn while_reading(&self, f: Function, #[default(false)] on_thread: bool) -> Result<Value> {
        if !on_thread {
            return f.call(());
        }
        std::thread::scope(|scope| scope.spawn(|| f.call(())).join().expect("it does not panic"))
    }

    pub fn panic(&mut self) {
        self.balance += 1;
        panic!("the account panicked");
    }

    pub fn richer<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        (self.balance != other.balance).then_some(if self.balance > other.balance {
            self
        } else {
            other
        })
    }

    /// Calls `f` with the instance itself.
    pub fn introduce(&self, #[this] this: Handle<Self>, f: Function) -> Result<Value> {
        f.call((this,))
    }

    pub fn __iadd__(&mut self, other: &Self) -> &mut Self {
        self.balance += other.balance;
        self
    }

    pub fn __getnewargs__(&self) -> (&str,) {
        (&self.owner,)
    }

    pub fn __getstate__(&self) -> i64 {
        self.balance
    }

    pub fn __setstate__(&mut self, state: i64) {
        self.balance = state;
    }
}

struct Descent(usize);

/// The numbers from `start` down to 1. Its base gives it the other methods of a sequence.
#[dlbridge::class(base = "collections.abc.Sequence")]
impl Descent {
    #[new]
    pub fn new(start: usize) -> Self {
        Self(start)
    }

    pub fn shorter(&self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub fn __len__(&self) -> usize {
        self.0
    }

    pub fn __getitem__(&self, index: usize) -> Result<usize> {
        let item = (index < self.0).then(|| self.0 - index);
        item.ok_or_else(|| Error::new("IndexError", "the descent is over"))
    }

    pub fn __getnewargs__(&self) -> (usize,) {
        (self.0,)
    }
}

/// Holds a ledger and any value, out of the collector's sight.
struct Shelf(Option<Handle<Ledger>>, Value);

#[dlbridge::class]
impl Shelf {
    #[new]
    pub fn new(
        #[default(None)] ledger: Option<Handle<Ledger>>,
        #[default(Value::NONE)] value: Value,
    ) -> Self {
        Self(ledger, value)
    }

    #[getter]
    pub fn ledger(&self) -> Option<Handle<Ledger>> {
        self.0.clone()
    }

    #[getter]
    pub fn value(&self) -> Value {
        self.1.clone()
    }

    pub fn __getstate__(&self) -> (Option<Handle<Ledger>>, Value) {
        (self.ledger(), self.value())
    }

    pub fn __setstate__(&mut self, state: (Option<Handle<Ledger>>, Value)) {
        *self = Self(state.0, state.1);
    }
}
