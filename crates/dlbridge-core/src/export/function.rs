//! What `#[export]` expands to, and its type-erased entry.

use std::marker::PhantomData;

use super::asynchronous::{AsyncCall, must_be_awaited, start_erased};
use super::hint::FunctionHints;
use super::opaque_params::takes_opaque;
use super::signature::Signature;
use crate::convert::Reader;
use crate::error::memory;
use crate::function::{Args, Callee, Function, Reply};
use crate::process::user_code::run_user_code;
use crate::sys::scratch::Scratch;
use crate::{FromValue, IntoValue, Result, Source, Value};

/// An exported function. Each kind of caller gets its own instance of `invoke`.
pub trait Export: 'static {
    /// The function's name, documentation and parameters.
    const SIGNATURE: &'static Signature;

    /// The types of its parameters and its result.
    fn hints() -> FunctionHints;

    /// Reads the arguments from `call`, runs the function and converts its result.
    fn invoke<'a, C: Call<'a>>(_call: C) -> Result<C::Output> {
        Err(must_be_awaited(Self::SIGNATURE))
    }

    /// What an async function has instead of `invoke`. It reads the arguments, and makes the future.
    fn start<'a, C: AsyncCall<'a>>(_call: C) -> Result<C::Started> {
        unreachable!("only an async function is started")
    }
}

/// One call to an exported function, whose arguments have been matched to its parameters.
pub trait Call<'a>: Sized {
    /// The caller's form of an argument.
    type Source: Source<'a>;
    /// The caller's form of a result.
    type Output;

    /// The function's signature.
    fn signature(&self) -> &'static Signature;

    /// The argument for the parameter at `index`, unless it was left out.
    fn source(&self, index: usize) -> Option<Self::Source>;

    /// The surplus positional arguments.
    fn surplus(&self) -> impl Iterator<Item = Self::Source>;

    /// Is called once all arguments are read. It is not part of `run`, whose closure holds the
    /// arguments, since anything that can unwind there makes the compiler copy them all.
    #[inline(always)]
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Runs the function.
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R;

    /// Converts the function's result.
    fn finish<R: IntoValue>(self, result: R) -> Result<Self::Output>;

    /// Converts the argument for the parameter at `index`, unless it was left out.
    #[inline(always)]
    fn optional<T: FromValue<'a>>(&self, index: usize) -> Result<Option<T>> {
        self.source(index).map(|_| self.required(index)).transpose()
    }

    /// Converts the argument for the parameter at `index`.
    #[inline(always)]
    fn required<T: FromValue<'a>>(&self, index: usize) -> Result<T> {
        // The fast path gets its own source. The slow path's has its address passed to other
        // functions, while this one can stay in registers.
        if let Some(source) = self.source(index)
            && let Some(value) = T::read_quickly(&source)
        {
            return Ok(value);
        }
        let source = self.source(index).expect("binding found every required argument");
        let mut value = T::from_value(&source)
            .map_err(|mismatch| self.signature().argument_error(index, mismatch))?;
        value.set_subject(|| self.signature().subject(self.signature().params[index].name));
        Ok(value)
    }

    /// Converts the surplus positional arguments.
    fn rest<T: FromValue<'a>>(&self) -> Result<Vec<T>> {
        let read = |(index, source): (usize, _)| {
            T::from_value(&source)
                .map_err(|mismatch| self.signature().rest_error(mismatch.at(index.into())))
        };
        memory::collect(self.surplus().enumerate().map(read))
    }
}

pub(super) struct ErasedCall<'a> {
    signature: &'static Signature,
    args: Args<'a>,
    binding: Option<&'a [Option<u32>]>,
    scratch: &'a Scratch,
}

impl<'a> Call<'a> for ErasedCall<'a> {
    type Source = Reader<'a>;
    type Output = Value;

    #[inline]
    fn signature(&self) -> &'static Signature {
        self.signature
    }

    #[inline]
    fn source(&self, index: usize) -> Option<Reader<'a>> {
        let index = self.binding.map_or(Some(index), |binding| Some(binding[index]? as usize))?;
        Some(Reader::new(&self.args.values()[index], self.scratch))
    }

    fn surplus(&self) -> impl Iterator<Item = Reader<'a>> {
        let given = self.args.values().len() - self.args.names().len();
        let surplus = &self.args.values()[self.signature.surplus(given)];
        surplus.iter().map(|value| Reader::new(value, self.scratch))
    }

    #[inline]
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        body()
    }

    #[inline]
    fn finish<R: IntoValue>(self, result: R) -> Result<Value> {
        Value::new(result)
    }
}

impl ErasedCall<'_> {
    /// Matches `args` to the parameters, and gives `body` the call.
    #[inline(always)]
    pub(super) fn with<R>(
        signature: &'static Signature,
        args: Args<'_>,
        scratch: &Scratch,
        body: impl FnOnce(ErasedCall<'_>) -> Result<R>,
    ) -> Result<R> {
        let given = args.values().len() - args.names().len();
        let binding = if args.names().is_empty() && signature.binds_directly(given) {
            None
        } else {
            let names = args.names().iter().map(|name| {
                <&str>::from_value(&Reader::new(name, scratch)).map_err(|m| m.about("a keyword"))
            });
            Some(signature.bind(given, names)?)
        };
        body(ErasedCall { signature, args, binding: binding.as_deref(), scratch })
    }
}

/// Calls `E` with type-erased arguments.
pub fn call_erased<E: Export>(args: Args<'_>) -> Result<Value> {
    Scratch::with(|scratch| {
        ErasedCall::with(E::SIGNATURE, args, scratch, |call| run_user_code(|| E::invoke(call)))
    })
}

struct ExportCallee<E>(PhantomData<fn() -> E>);

impl<E: Export> Callee for ExportCallee<E> {
    const DROP_MAY_BLOCK: bool = false;

    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        if const { E::SIGNATURE.summary.is_async() } && reply.request().can_await() {
            return reply.send(start_erased::<E>(args));
        }
        reply.send(call_erased::<E>(args))
    }
}

impl Function {
    /// The type-erased form of an exported function.
    #[doc(hidden)]
    pub extern "C" fn from_export<E: Export>() -> Self {
        let summary = &const {
            let summary = E::SIGNATURE.summary.with_opaque_params(takes_opaque::<E>);
            #[cfg(feature = "library")]
            let summary = summary.with_lent_entry(super::lent::enter::<E>);
            summary
        };
        Self::from_callee(ExportCallee::<E>(PhantomData), Some(summary))
    }
}
