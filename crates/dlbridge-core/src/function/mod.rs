//! Functions of any language.

mod args;
mod closure;
mod keywords;
mod object;
mod request;
mod summary;

use std::fmt;

pub(crate) use self::args::Packed;
pub use self::args::{Args, IntoArgs, Move, MoveSlot, RawArgs};
pub use self::closure::TypedClosure;
pub use self::keywords::Keywords;
pub use self::object::{Callee, Reply, SharedCallee, answer_safe_call};
pub use self::request::{Request, ResultForm};
pub use self::summary::{DirectEntry, NamedClass, Summary};
use crate::convert::{Packer, Question, Reader, read_value};
use crate::layout::Layout;
use crate::object::{Object, Role};
use crate::place::Place;
use crate::process::host;
use crate::sys::scratch::Scratch;
use crate::{Element, Error, FromValue, IntoValue, Result, Tensor, TensorView, Value, ValueRef};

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
        let request = Request::new(R::RESULT_FORM);
        let mut packed = Keywords::default();
        for (name, value) in keywords {
            packed.push(name, self.pack(value, request)?)?;
        }
        self.call_named(args, &packed, request)
    }

    /// The type-erased form of a `Callback`'s call. A Python function gets builtins, and cannot write
    /// to a read-only view.
    #[doc(hidden)]
    #[inline(never)]
    pub fn call_with_builtins<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: Option<impl IntoValue>,
    ) -> Result<R> {
        let request = Request::new(R::RESULT_FORM).with_builtins();
        let Some(keywords) = keywords else { return self.call_typed(args, request) };
        let keywords = read_value(&*self.pack(keywords, request)?);
        self.call_named(args, &keywords.map_err(|it| it.about(Keywords::SUBJECT))?, request)
    }

    /// The type-erased form of `Callback::call_and_view`.
    #[doc(hidden)]
    #[inline(never)]
    pub fn call_and_view<T: Element, const N: usize, L: Layout, P: Place, R>(
        &self,
        args: impl IntoArgs,
        read: impl FnOnce(TensorView<'_, T, N, L, P>) -> Result<R>,
    ) -> Result<R> {
        let result = Value::from(self.call_with_builtins::<Tensor>(args, None::<()>)?);
        Scratch::with(|scratch| {
            let view = |value| TensorView::<T, N, L, P>::from_value(&Reader::new(value, scratch));
            read(view(&result).map_err(|mismatch| {
                let returned = self.as_returned(&result);
                let better = returned.and_then(|it| view(scratch.keep::<Value>(it)).err());
                better.unwrap_or(mismatch).about_result(|| self.name())
            })?)
        })
    }

    pub(crate) fn pack(&self, value: impl IntoValue, request: Request) -> Result<Value> {
        value.into_value(Packer::for_call(self, request))?.into_value()
    }

    #[inline(always)]
    fn call_typed<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        request: Request,
    ) -> Result<R> {
        args.lend_with(
            Packer::for_call(self, request),
            #[inline(always)]
            |values| self.call_and_read(Args::positional(values), request),
        )
    }

    fn call_named<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: &Keywords,
        request: Request,
    ) -> Result<R> {
        args.lend_with(Packer::for_call(self, request), |positional| {
            keywords.after(positional, |args| self.call_and_read(args, request))
        })
    }

    #[inline(always)]
    fn call_and_read<R: for<'a> FromValue<'a>>(
        &self,
        args: Args<'_>,
        request: Request,
    ) -> Result<R> {
        let call = || typed_result(self.call_requesting(args, request), Some(self));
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

    /// The Python objects behind a converted `result`. A message about those can name their classes.
    #[cold]
    fn as_returned(&self, result: &ValueRef) -> Option<Value> {
        let is_converted = self.calls_host() && !result.is_unconverted();
        is_converted.then(|| Question::ORIGIN.ask(&Value::NONE, result).ok()?)?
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

/// Converts the result of a call of `function` to `R`. An error is logged first, if that has been
/// requested.
#[inline(always)]
pub(crate) fn typed_result<R: for<'a> FromValue<'a>>(
    outcome: Result<Value>,
    function: Option<&Function>,
) -> Result<R> {
    #[inline(never)]
    fn read<R: for<'a> FromValue<'a>>(result: Value, function: Option<&Function>) -> Result<R> {
        read_value(&result).map_err(|mismatch| {
            let worth_rereading = function.filter(|_| !mismatch.is_passed_on());
            let returned = worth_rereading.and_then(|function| function.as_returned(&result));
            let better = returned.and_then(|returned| read_value::<R>(&returned).err());
            better.unwrap_or(mismatch).about_result(|| function?.name())
        })
    }
    R::take(outcome.inspect_err(Error::log_if_requested)?).or_else(|result| read(result, function))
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
