//! Functions of any language.

mod args;
mod closure;
mod object;
mod request;
mod summary;

use std::fmt;

pub(crate) use self::args::Packed;
pub use self::args::{Args, IntoArgs, Move, MoveSlot, RawArgs};
pub use self::closure::TypedClosure;
pub use self::object::{Callee, Reply, SharedCallee, answer_safe_call};
pub use self::request::{Request, ResultForm};
pub use self::summary::{DirectEntry, NamedClass, Summary};
use crate::convert::{Question, Read, Reader};
use crate::error::memory;
use crate::object::{Object, Role};
use crate::process::host;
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
        self.call_typed(args, Request::new(R::RESULT_FORM))
    }

    /// Like [`Function::call`], with keyword arguments after the positional ones.
    pub fn call_with_keywords<'k, R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: impl IntoIterator<Item = (&'k str, impl IntoValue)>,
    ) -> Result<R> {
        let pack = |(name, value): (&str, _)| Ok((Value::text(name)?, Value::new(value)?));
        let keywords = memory::collect(keywords.into_iter().map(pack))?;
        self.call_named(args, &keywords, Request::new(R::RESULT_FORM))
    }

    /// Like [`Function::call`], but a Python function gets real lists, tuples and dicts.
    #[doc(hidden)]
    #[inline]
    pub fn call_with_builtins<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: &[(Value, Value)],
    ) -> Result<R> {
        let request = Request::new(R::RESULT_FORM).with_builtins();
        match keywords {
            [] => self.call_typed(args, request),
            _ => self.call_named(args, keywords, request),
        }
    }

    #[inline(always)]
    fn call_typed<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        request: Request,
    ) -> Result<R> {
        args.lend(
            #[inline(always)]
            |values| self.call_and_read(Args::positional(values), request),
        )
    }

    fn call_named<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: &[(Value, Value)],
        request: Request,
    ) -> Result<R> {
        let names = memory::collect(keywords.iter().map(|(name, _)| Ok(name.clone())))?;
        args.lend(|positional| {
            let named = keywords.iter().map(|(_, value)| &**value);
            let all = memory::collect(positional.iter().chain(named).map(Ok))?;
            let names = Value::as_refs(&names);
            all.as_slice().lend(|all| self.call_and_read(Args::new(all, names), request))
        })
    }

    #[inline(always)]
    fn call_and_read<R: for<'a> FromValue<'a>>(
        &self,
        args: Args<'_>,
        request: Request,
    ) -> Result<R> {
        let call = || typed_result(self.call_requesting(args, request), || self.name());
        // An unconverted result is read before the host's lock is let go.
        if R::RESULT_FORM == ResultForm::Unconverted && self.calls_host() {
            host::attached(call)
        } else {
            call()
        }
    }

    /// Whether this is a Python callable.
    #[inline]
    pub(crate) fn calls_host(&self) -> bool {
        self.0.role() == Some(Role::CALLBACK)
    }

    /// What an error message calls the function.
    #[cold]
    fn name(&self) -> Option<String> {
        if self.calls_host() {
            return self.0.with_value(|value| Question::NAME.ask_for_text(value));
        }
        self.summary().map(|summary| summary.name().into())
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
pub(crate) fn typed_result<R: for<'a> FromValue<'a>>(
    outcome: Result<Value>,
    name: impl FnOnce() -> Option<String>,
) -> Result<R> {
    #[inline(never)]
    fn read<R: for<'a> FromValue<'a>>(result: Value) -> Read<R> {
        Scratch::with(|scratch| R::from_value(&Reader::new(&result, scratch)))
    }
    R::take(outcome.inspect_err(Error::log_if_requested)?)
        .or_else(read)
        .map_err(|mismatch| mismatch.about_result(name))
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
