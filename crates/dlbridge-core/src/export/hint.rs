//! The types of an exported function, for stubs and for TVM FFI's tools.

use std::marker::PhantomData;

use super::function::Export;
use crate::convert::hint_kinds as kinds;
use crate::{Array, FromValue, Hint, IntoValue, Result, Value};

/// The hints of a function.
pub struct FunctionHints {
    /// One for each parameter.
    pub params: Vec<Hint>,
    /// That of the result.
    pub result: Hint,
}

impl FunctionHints {
    /// The hints of a generic function, given those of its next instantiation.
    pub fn or(self, next: Self) -> Self {
        let params = self.params.into_iter().zip(next.params).map(|(this, next)| this.or(next));
        Self { params: params.collect(), result: self.result.or(next.result) }
    }

    /// Says that the result must be awaited.
    pub fn asynchronous(self) -> Self {
        Self { result: kinds::COROUTINE.of([self.result]), ..self }
    }

    /// Adds the items of the `#[shape(…)]` on the parameter at `index`.
    pub fn with_shape(mut self, index: usize, items: &'static [&'static str]) -> Self {
        self.params[index].set_shape(items);
        self
    }
}

/// The hints of `E` as `["function", result, parameters…]`, or none if there is no memory.
pub extern "C" fn encoded_hints<E: Export>() -> Value {
    fn encode(FunctionHints { params, result }: FunctionHints) -> Result<Value> {
        // A derived type has one definition as a result, and another as a parameter.
        let (start, mut defined) =
            ([Ok("function".into()), result.encode(&mut Vec::new())], Vec::new());
        let params = params.iter().map(|param| param.encode(&mut defined));
        Ok(Array::from_values(start.into_iter().chain(params))?.into())
    }
    encode(E::hints()).unwrap_or_default()
}

/// The metadata of `E`, in the JSON that TVM FFI's tools read.
pub fn tvm_metadata<E: Export>() -> String {
    // Neither a schema nor a signature holds control characters.
    let escape = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#);
    let FunctionHints { params, result } = E::hints();
    let types = std::iter::once(result).chain(params);
    let function = if E::SIGNATURE.rest.is_some() {
        kinds::CALLABLE.hint()
    } else {
        kinds::CALLABLE.of(types)
    };
    let schema = escape(&function.tvm_schema());
    let signature = escape(E::SIGNATURE.summary.signature_and_doc().0);
    format!(r#"{{"type_schema":"{schema}","signature":"{signature}"}}"#)
}

/// Stands for a type that the compiler infers, so that aliases, `Self` and `impl Trait` all work.
pub struct Inferred<T>(PhantomData<fn() -> T>);

impl<T> Inferred<T> {
    /// The type is inferred from later uses.
    pub const NEW: Self = Self(PhantomData);

    /// An argument for a call that is compiled and never made.
    pub fn argument(&self) -> T {
        unreachable!("the call is only compiled")
    }

    /// The type of a call's result. The call is not made.
    pub const fn result_of(_: &impl FnOnce() -> T) -> Self {
        Self::NEW
    }
}

impl<'a, T: FromValue<'a>> Inferred<T> {
    /// The hint of `T` as a parameter.
    pub fn input_hint(&self) -> Hint {
        T::input_hint()
    }
}

impl<T: IntoValue> Inferred<T> {
    /// The hint of `T` as a result.
    pub fn output_hint(&self) -> Hint {
        T::output_hint()
    }
}

/// Fallback hints for a type that implements neither conversion. With them the generated `hints`
/// still compiles, so the user sees the missing conversion reported only once.
///
/// The methods of [`Inferred`] itself come first wherever they apply.
pub trait Inconvertible {
    /// Any value.
    fn input_hint(&self) -> Hint {
        kinds::ANY.hint()
    }

    /// Any value.
    fn output_hint(&self) -> Hint {
        kinds::ANY.hint()
    }
}

impl<T> Inconvertible for Inferred<T> {}
