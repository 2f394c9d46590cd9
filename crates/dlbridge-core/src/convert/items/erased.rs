//! Iterators as values of the call ABI, which has no type for them.
//!
//! An iterator travels as a function without parameters. Each call gives the next item, and at the
//! end fails with `StopIteration`. Copies of dlbridge know such a function by its summary's name.

use super::{Items, SharedItems};
use crate::function::{Args, Callee, Reply, Summary};
use crate::process::user_code::run_user_code;
use crate::{Error, Function, IntoValue, Result, Value};

const fn summary(holds_gil: bool) -> Summary {
    Summary::new(c"<iterator>", c"Gives the next item.", holds_gil)
}

static SUMMARIES: [Summary; 2] = [summary(false), summary(true)];

const STOP: &str = "StopIteration";

/// The error that stands for the end of an iteration.
fn end_of_items() -> Error {
    Error::new(STOP, "")
}

/// An item's error, which is wrapped if it is a `StopIteration` and would pass for the end.
#[cold]
pub fn not_the_end(error: Error) -> Error {
    if !error.is_instance_of(STOP) {
        return error;
    }
    Error::new("RuntimeError", "an item of a Rust iterator failed with StopIteration")
        .with_cause(error)
}

struct Steps<T> {
    items: SharedItems<T>,
    pack: fn(T) -> Result<Value>,
}

impl<T: Send + 'static> Callee for Steps<T> {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        if !args.values().is_empty() {
            return Err(Error::type_error("an iterator takes no arguments"));
        }
        let item = run_user_code(|| self.items.next()?.map(self.pack).transpose());
        reply.send(item.map_err(not_the_end)?.ok_or_else(end_of_items))
    }
}

impl<T: IntoValue + Send + 'static> Items<T> {
    pub(crate) fn into_function(self, is_for_host: bool) -> Function {
        let pack = if is_for_host { Value::for_host } else { Value::new };
        let summary = &SUMMARIES[usize::from(is_for_host && self.holds_gil)];
        Function::from_callee(Steps { items: SharedItems::new(self), pack }, Some(summary))
    }
}

impl Function {
    /// The items, if this function stands for an iterator.
    #[doc(hidden)]
    pub fn as_items(&self) -> Option<Items<Result<Value>>> {
        let summary = self.summary().filter(|summary| summary.name() == SUMMARIES[0].name())?;
        let next = self.clone();
        let items = Items::new(std::iter::from_fn(move || match next.call(()) {
            Err(error) if error.kind() == STOP => None,
            item => Some(item),
        }));
        Some(items.holding_gil(summary.hold_gil()))
    }
}
