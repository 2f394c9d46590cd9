//! Functions of any language.

mod args;
mod closure;
mod object;
mod summary;

use std::fmt;

pub(crate) use self::args::Packed;
pub use self::args::{Args, IntoArgs, Move, MoveSlot, RawArgs};
pub use self::closure::TypedClosure;
pub use self::object::{Callee, Reply, SharedCallee, answer_safe_call};
pub use self::summary::{DirectEntry, NamedClass, Summary};
use crate::convert::Reader;
use crate::error::memory;
use crate::object::Object;
use crate::sys::scratch::Scratch;
use crate::{Error, FromValue, IntoValue, Result, Value};

/// A function of Rust, Python or any library that speaks the call ABI.
///
/// It can be stored, cloned, called and dropped on any thread.
///
/// ```
/// use dlbridge::{Function, Result};
///
/// let add = Function::new(|a: i64, b: i64| a + b);
/// assert_eq!(add.call::<i64>((1, 2))?, 3);
/// # Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct Function(Object);

impl Function {
    /// Calls the function with a tuple of arguments or a slice of values.
    ///
    /// The result is checked against `R`. With `R = ()` it is ignored, whatever it is.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(&self, args: impl IntoArgs) -> Result<R> {
        typed_result(args.lend(
            #[inline(always)]
            |values| self.call_erased(Args::positional(values), !R::IGNORES_VALUE),
        ))
    }

    /// Like [`Function::call`], with keyword arguments after the positional ones.
    pub fn call_with_keywords<'k, R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: impl IntoIterator<Item = (&'k str, impl IntoValue)>,
    ) -> Result<R> {
        let (mut names, mut named) = (Vec::new(), Vec::new());
        for (name, value) in keywords {
            memory::push(&mut names, Value::text(name)?)?;
            memory::push(&mut named, Value::new(value)?)?;
        }
        typed_result(args.lend(|positional| {
            let all = memory::collect(positional.iter().chain(Value::as_refs(&named)).map(Ok))?;
            let names = Value::as_refs(&names);
            all.as_slice().lend(|all| self.call_erased(Args::new(all, names), !R::IGNORES_VALUE))
        }))
    }

    /// The function as an object of the call ABI.
    #[doc(hidden)]
    #[inline]
    pub fn as_object(&self) -> &Object {
        &self.0
    }
}

/// Converts the result of a call to `R`. An error is logged first, if that has been requested.
#[inline(always)]
pub(crate) fn typed_result<R: for<'a> FromValue<'a>>(outcome: Result<Value>) -> Result<R> {
    #[inline(never)]
    fn read<R: for<'a> FromValue<'a>>(result: Value) -> Result<R> {
        Scratch::with(|scratch| R::from_value(&Reader::new(&result, scratch)))
            .map_err(|mismatch| mismatch.about("the function's result"))
    }
    R::take(outcome.inspect_err(Error::log_if_requested)?).or_else(read)
}

impl From<Function> for Value {
    #[inline]
    fn from(function: Function) -> Self {
        function.0.into()
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.summary() {
            Some(summary) => write!(f, "Function({})", summary.name()),
            None => write!(f, "Function({:p})", self.0.as_raw()),
        }
    }
}
