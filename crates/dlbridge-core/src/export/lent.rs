//! A library's entry for a host that lends its objects, so that a function behaves as an extension's.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::asynchronous::start_lent;
use super::function::{Call, Export};
use super::signature::{Binding, Signature};
use crate::convert::{LentCall, LentSource};
use crate::error::catch_panic;
use crate::process::user_code::run_user_code;
use crate::sys::scratch::Scratch;
use crate::{Error, IntoValue, Result, Value};

#[derive(Clone, Copy)]
pub(super) struct HostCall<'a> {
    signature: &'static Signature,
    lent: &'a LentCall<'a>,
    binding: Option<&'a [Option<u32>]>,
    scratch: &'a Scratch,
    taken: Option<&'a RefCell<Vec<Value>>>,
}

impl<'a> HostCall<'a> {
    /// The call of an async function, which notes in `taken` the values that may have streams.
    pub fn lasting(self, scratch: &'a Scratch, taken: &'a RefCell<Vec<Value>>) -> Self {
        Self { scratch, taken: Some(taken), ..self }
    }

    #[inline]
    fn source_at(&self, position: usize) -> LentSource<'a, 'a> {
        LentSource::new(&self.lent.arguments.get()[position], self.scratch, self.taken)
    }
}

impl<'a> Call<'a> for HostCall<'a> {
    type Source = LentSource<'a, 'a>;
    type Output = Value;

    #[inline]
    fn signature(&self) -> &'static Signature {
        self.signature
    }

    #[inline]
    fn source(&self, index: usize) -> Option<Self::Source> {
        let index = self.binding.map_or(Some(index), |binding| Some(binding[index]? as usize))?;
        Some(self.source_at(index))
    }

    fn surplus(&self) -> impl Iterator<Item = Self::Source> {
        self.signature.surplus(positional(self.lent)).map(|position| self.source_at(position))
    }

    #[inline]
    fn prepare(&self) -> Result<()> {
        self.lent.prepare()
    }

    #[inline]
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        if self.signature.summary.hold_gil() {
            return run_user_code(body);
        }
        // A panic must not cross the host's frames, so it is resumed on this side of them.
        let (mut body, mut outcome) = (Some(body), None);
        self.lent.run(&mut || {
            outcome = body.take().map(|it| catch_unwind(AssertUnwindSafe(|| run_user_code(it))));
        });
        outcome.expect("the host runs the body").unwrap_or_else(|panic| resume_unwind(panic))
    }

    #[inline]
    fn finish<R: IntoValue>(self, result: R) -> Result<Value> {
        Value::for_host(result)
    }
}

#[inline]
fn positional(lent: &LentCall<'_>) -> usize {
    lent.arguments.get().len() - lent.names.get().len()
}

#[inline(never)]
fn bind<'a>(
    signature: &Signature,
    lent: &LentCall<'_>,
    scratch: &'a Scratch,
) -> Result<&'a Binding> {
    let names = lent.names.get().iter().map(|name| Ok(name.get()));
    Ok(scratch.keep(signature.bind(positional(lent), names)?))
}

/// The [`LentEntry`](crate::convert::LentEntry) of `E`.
pub(super) extern "C" fn enter<E: Export>(
    lent: &LentCall<'_>,
    result: &mut Value,
) -> Option<Error> {
    let (signature, is_async) = (E::SIGNATURE, const { E::SIGNATURE.summary.is_async() });
    let enter = |scratch: &Scratch| {
        let is_direct = lent.names.get().is_empty() && signature.binds_directly(positional(lent));
        let binding = if is_direct { None } else { Some(&bind(signature, lent, scratch)?[..]) };
        if !lent.only_binds {
            let call = HostCall { signature, lent, binding, scratch, taken: None };
            *result = if is_async { start_lent::<E>(call) } else { E::invoke(call) }?;
        }
        Ok(())
    };
    catch_panic(|| Scratch::with(enter)).err()
}
