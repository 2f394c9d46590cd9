//! The native half of `dlbridge.op`: a function that reads its inputs and fills its outputs.

pub mod lent;
pub mod shapes;
pub mod xla;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use smallvec::SmallVec;

use crate::error::{Explanation, Reason};
use crate::function::{Args, Callee, Reply, Summary};
use crate::value::Unpacked;
use crate::{Error, Function, IntoArgs, Result, Tensor, TensorRef, Value, ValueRef};

/// Wraps a function, and enforces the rules that every framework assumes of an op.
///
/// The inputs are aligned and in C order, and only the mutated ones can be written. The function
/// delivers its other results by filling its outputs, which on the CPU start as zeros.
#[derive(Clone)]
pub struct Kernel {
    function: Function,
    mutated: Box<[usize]>,
}

/// A summary that says nothing but when the GIL is kept. Each is made once, and never freed.
fn summary_for(holds_gil: bool, below: usize) -> &'static Summary {
    static MADE: Mutex<BTreeMap<(bool, usize), &Summary>> = Mutex::new(BTreeMap::new());
    let new = || Summary::new(c"kernel", c"", holds_gil).holding_gil_below(below);
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    made.entry((holds_gil, below)).or_insert_with(|| Box::leak(Box::new(new())))
}

impl Kernel {
    /// `function` takes the inputs, then the outputs, and then attributes by keyword.
    pub fn new(function: Function) -> Self {
        Self { function, mutated: Box::default() }
    }

    /// Lets the function write to the inputs at `positions`.
    pub fn mutating(self, positions: Vec<usize>) -> Self {
        Self { mutated: positions.into(), ..self }
    }

    fn mutates(&self, position: usize) -> bool {
        self.mutated.contains(&position)
    }

    /// The kernel as a function, which takes the number of inputs after the last output.
    pub fn into_function(self) -> Function {
        // The function's own summary is not used, because Python would call its direct entry and
        // bypass the kernel.
        let own = self.function.summary();
        let holds_gil = self.is_callback() || own.is_some_and(|it| it.hold_gil());
        let below = own.map_or(0, |it| it.hold_gil_below());
        Function::from_callee(self, (holds_gil || below > 0).then(|| summary_for(holds_gil, below)))
    }

    fn is_callback(&self) -> bool {
        self.function.calls_host()
    }

    /// Calls the function with `args`, which begin with `inputs`.
    #[inline(always)]
    fn run(&self, inputs: &[&TensorRef], args: Args<'_>) -> Result<()> {
        // The inputs cannot simply be marked read-only: a lent tensor has no such flag, and C++
        // would get a copy of a tensor that has it. A read borrow keeps Rust's mutable views away.
        let mut borrows = SmallVec::<[_; 8]>::new();
        for (_, input) in inputs.iter().enumerate().filter(|&(at, _)| !self.mutates(at)) {
            borrows.push(input.reserve()?);
        }
        let result = self.function.call_erased(args, true).map_err(|error| self.explain(error))?;
        if result.is_none() { Ok(()) } else { refuse_unless_scalar(&result) }
    }

    /// Rewords the errors whose usual advice would mislead, because the op passes the arguments and
    /// the user does not.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let Explanation { reason, subject, refused_by } = error.explanation();
        let own_name = self.function.summary().map(|summary| summary.name());
        match reason {
            Reason::WRITE_CONFLICT if self.mutated.is_empty() => Error::value_error(format!(
                "{subject} is written, but it is an input of the op; outputs come after the \
                 inputs, and an output cannot alias an input; `mutates` lets an op write to one"
            )),
            Reason::WRITE_CONFLICT => Error::value_error(format!(
                "{subject} is written, but `mutates` does not name it, or it shares memory with \
                 another input of the op"
            )),
            Reason::TOO_MANY_ARGUMENTS if refused_by == own_name => Error::type_error(format!(
                "{}; an op passes its inputs and then its outputs, which the function must \
                 take as `TensorMut`s and fill",
                error.message()
            )),
            _ => error,
        }
    }

    /// Calls the function with tensors that it may keep. `rest` holds outputs and attributes.
    fn run_owned(&self, inputs: &[Tensor], rest: &[&ValueRef], names: &[ValueRef]) -> Result<()> {
        let inputs = inputs.iter().enumerate().map(|(at, input)| self.prepare(at, input));
        let inputs = inputs.collect::<Result<SmallVec<[_; 8]>>>()?;
        let values: SmallVec<[_; 8]> = inputs.iter().cloned().map(Value::from).collect();
        let all: SmallVec<[_; 8]> =
            Value::as_refs(&values).iter().chain(rest.iter().copied()).collect();
        let inputs: SmallVec<[_; 8]> = inputs.iter().map(|input| &**input).collect();
        all.as_slice().lend(|all| self.run(&inputs, Args::new(all, names)))
    }

    /// `input` as XLA would pass it, so that one function serves every framework.
    fn prepare(&self, position: usize, input: &Tensor) -> Result<Tensor> {
        // An array that points into a network message, as Dask's do, may be misaligned.
        let lane = usize::from(input.dtype().bits()).div_ceil(8);
        let is_aligned = input.data_ptr().addr().is_multiple_of(lane) || !input.device().is_host();
        let fits = input.is_c_contiguous() && is_aligned;
        if self.mutates(position) {
            return as_mutated(position, input, fits);
        }
        let input = if fits { input.clone() } else { input.copy()? };
        // Python code does not check the borrow table, so a callback gets a read-only tensor.
        if self.is_callback() { input.to_read_only() } else { Ok(input) }
    }
}

impl Callee for Kernel {
    fn call(&self, args: Args<'_>, _: Reply<'_>) -> Result<()> {
        let malformed = || Error::type_error("a kernel takes tensors and the number of inputs");
        let (values, names) = (args.values(), args.names());
        let (positional, attributes) = values.split_at(values.len() - names.len());
        let (count, tensors) = positional.split_last().ok_or_else(malformed)?;
        let (inputs, outputs) = tensors.split_at_checked(count.get()?).ok_or_else(malformed)?;
        let inputs = inputs.iter().map(ValueRef::get).collect::<Result<SmallVec<[_; 8]>>>()?;
        for output in outputs {
            lent::clear(&[&*output.get::<Tensor>()?]);
        }
        let rest: SmallVec<[_; 8]> = outputs.iter().chain(attributes).collect();
        self.run_owned(&inputs, &rest, names)
    }
}

/// A copy will not do for a mutated input, since the writes would be lost with it.
fn as_mutated(position: usize, input: &Tensor, fits: bool) -> Result<Tensor> {
    let wanted = match (input.is_read_only(), fits) {
        (false, true) => return Ok(input.clone()),
        (true, _) => "writable",
        (false, false) => "aligned and in C order",
    };
    Err(Error::value_error(format!("input {position} must be {wanted}, since the op mutates it")))
}

#[cold]
fn refuse_unless_scalar(result: &ValueRef) -> Result<()> {
    match result.unpack() {
        Unpacked::None | Unpacked::Bool(_) | Unpacked::Int(_) | Unpacked::Float(_) => Ok(()),
        _ => Err(Error::type_error(format!(
            "the function of an op must write into its outputs, but it returned a {}; a result of \
             its own could alias an input",
            result.type_name()
        ))),
    }
}
