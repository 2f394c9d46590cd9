//! Classes that show the garbage collector what they hold.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge::prelude::*;
use dlbridge::{Handle, Traverse};

crate::members! { Machine, live_machines }

static LIVE: AtomicUsize = AtomicUsize::new(0);

#[dlbridge::export]
fn live_machines() -> usize {
    LIVE.load(Ordering::Relaxed)
}

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Traverse)]
enum Part {
    Value(Value),
    Opaque(Opaque),
    Tensor { tensor: Tensor },
    Machine(Handle<Machine>),
    Farewell(Farewell),
}

/// Calls its function when it is dropped.
#[derive(Traverse)]
struct Farewell(Callback);

impl Drop for Farewell {
    fn drop(&mut self) {
        let _ = self.0.call::<()>(());
    }
}

#[derive(Traverse)]
struct Machine {
    step: Option<Function>,
    copies: Mutex<HashMap<usize, Function>>,
    parts: Vec<Part>,
    #[traverse(skip)]
    _counted: Counted,
}

#[dlbridge::class(gc, subclass)]
impl Machine {
    #[new]
    pub fn new(#[default(None)] step: Option<Function>) -> Self {
        LIVE.fetch_add(1, Ordering::Relaxed);
        Self { step, copies: Mutex::default(), parts: Vec::new(), _counted: Counted }
    }

    pub fn run(&self) -> Result<Option<Value>> {
        self.step.as_ref().map(|step| step.call(())).transpose()
    }

    /// Holds the step function once more.
    pub fn copy_step(&self) {
        let mut copies = self.copies.lock().expect("nothing panics");
        let count = copies.len();
        copies.extend(self.step.clone().map(|step| (count, step)));
    }

    /// The step function, in a closure that the collector cannot see into.
    pub fn share_step(&self) -> Option<Function> {
        self.step.clone().map(|step| Function::new(move || step.call::<Value>(())))
    }

    pub fn hold(&mut self, value: Value) {
        self.parts.push(Part::Value(value));
    }

    pub fn hold_opaque(&mut self, object: Opaque) {
        self.parts.push(Part::Opaque(object));
    }

    pub fn hold_tensor(&mut self, tensor: Tensor) {
        self.parts.push(Part::Tensor { tensor });
    }

    pub fn hold_machine(&mut self, machine: Handle<Self>) {
        self.parts.push(Part::Machine(machine));
    }

    /// Holds a new machine, which Python has never seen.
    pub fn build_machine(&mut self, step: Function) {
        self.hold_machine(Handle::new(Self::new(Some(step))));
    }

    pub fn on_drop(&mut self, f: Callback) {
        self.parts.push(Part::Farewell(Farewell(f)));
    }

    /// Holds a new machine that calls `f` when it is dropped. The result holds that machine too.
    pub fn share_farewell(&mut self, f: Callback) -> Function {
        let mut machine = Self::new(None);
        machine.on_drop(f);
        let machine = Handle::new(machine);
        self.hold_machine(machine.clone());
        Function::new(move || machine.clone())
    }

    /// Has another thread count the parts, and keeps the GIL meanwhile.
    #[hold_gil]
    pub fn count_on_thread(machine: Handle<Self>) -> Result<usize> {
        let count = || machine.read().map(|machine| machine.parts.len());
        std::thread::scope(|scope| scope.spawn(count).join().expect("it does not panic"))
    }

    /// Takes the step function out and puts it back, `rounds` times and without the GIL.
    pub fn juggle(machine: Handle<Self>, rounds: usize) -> Result<()> {
        (0..rounds).try_for_each(|_| {
            let step = machine.write()?.step.take();
            machine.write().map(|mut machine| machine.step = step)
        })
    }
}
