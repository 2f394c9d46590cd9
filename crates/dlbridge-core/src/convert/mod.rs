//! Conversion between Rust types and values.
//!
//! Each type's rules are written once, against a [`Source`] or a [`Sink`]. The core has one of
//! each for type-erased values. The Python side has its own, which skip the erased form.

mod array_like;
mod collection;
mod duration;
mod equivalent;
mod handle;
mod hint;
pub mod hint_kinds;
mod items;
#[cfg_attr(not(feature = "library"), allow(dead_code, reason = "a host uses half of it"))]
mod lent;
#[cfg(feature = "library")]
mod lent_source;
mod mismatch;
mod number;
mod packer;
mod question;
mod reader;
pub(crate) mod sealed;
mod tensor;
mod tensor_hint;
mod text;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::array_like::array_like;
pub use self::equivalent::Equivalent;
pub(crate) use self::handle::object_into_value;
pub use self::hint::Hint;
pub(crate) use self::items::blame_item;
pub use self::items::{Items, SharedItems, not_the_end};
pub use self::lent::{Body, HostSteps, Lender, LentCall, LentEntry, LentObject, Loan, PartVisitor};
#[cfg(feature = "library")]
pub(crate) use self::lent_source::LentSource;
pub use self::mismatch::{Mismatch, Segment};
pub(crate) use self::number::big_to_float;
pub use self::number::{Unnameable, plain_int};
pub(crate) use self::packer::Packer;
pub use self::question::{Answer, Question};
pub use self::reader::Reader;
pub(crate) use self::reader::read_value;
pub(crate) use self::tensor::describe_non_tensor;
pub(crate) use self::tensor_hint::one_of;
use crate::convert::sealed::Converter;
use crate::function::ResultForm;
use crate::future::ItemStream;
use crate::object::Object;
use crate::sys::scratch::Scratch;
use crate::value::instance::LentInstance;
use crate::{DataType, Function, Result, Tensor, TensorRef, Value, ValueRef};

/// The result of reading a value.
pub type Read<T> = Result<T, Mismatch>;

/// A type that can be a parameter of an exported function or the result of a call.
///
/// `'a` is how long the argument lives. Derive this, or implement it on top of another type:
///
/// ```
/// use dlbridge::{FromValue, Mismatch, Source};
///
/// struct Probability(f64);
///
/// impl<'a> FromValue<'a> for Probability {
///     fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
///         match f64::from_value(source)? {
///             p @ 0.0..=1.0 => Ok(Self(p)),
///             p => Err(Mismatch::wrong_value("between 0 and 1", p)),
///         }
///     }
/// }
///
/// let error = dlbridge::Value::from(1.5).get::<Probability>().err().unwrap();
/// assert_eq!(error.message(), "the value must be between 0 and 1, got 1.5");
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read from a Python or native value",
    note = "use a number, string, `Tensor`, view, `Function`, a collection of those, or `#[derive(FromValue)]`"
)]
pub trait FromValue<'a>: Sized {
    /// Converts the value that `source` holds.
    fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch>;

    /// How the type appears as a parameter in stubs; see [`Hint`]. By default it is any value.
    fn input_hint() -> Hint {
        hint_kinds::ANY.hint()
    }

    /// A fast path for the commonest arguments, which runs no Python. If it returns `None`, the
    /// caller uses `from_value`.
    #[doc(hidden)]
    #[inline(always)]
    fn read_quickly<S: Source<'a>>(_: &S) -> Option<Self> {
        None
    }

    /// The form in which a callee should hand over a result of this type.
    #[doc(hidden)]
    const RESULT_FORM: ResultForm = ResultForm::Unconverted;

    /// Takes over an owned value that needs no conversion, and hands any other back.
    #[doc(hidden)]
    #[inline]
    fn take(value: Value) -> Result<Self, Value> {
        Err(value)
    }

    /// Converts an `i64` directly, if this is a type of number that can hold it.
    #[doc(hidden)]
    #[inline]
    fn from_plain_int(_: i64, _: Unnameable) -> Option<Self> {
        None
    }

    /// Converts an `f64` directly, if this is a float type that can hold it.
    #[doc(hidden)]
    #[inline]
    fn from_plain_float(_: f64, _: Unnameable) -> Option<Self> {
        None
    }

    /// A shortcut for a 1-d tensor that stands for a list. If it returns `None`, the caller makes a
    /// value of each element.
    #[doc(hidden)]
    fn from_vector(_: &TensorRef) -> Read<Option<Self>> {
        Ok(None)
    }

    /// Tells an argument that converts its parts later what to call itself in their errors.
    #[doc(hidden)]
    #[inline(always)]
    fn set_subject(&mut self, _: impl FnOnce() -> String) {}

    /// What a field of this type is when its key is missing.
    #[doc(hidden)]
    fn absent() -> Option<Self> {
        None
    }
}

/// A type that can be the result of an exported function or an argument of a call.
///
/// Derive this, or implement it on top of another type:
///
/// ```
/// use dlbridge::{IntoValue, Result, Sink};
///
/// struct Probability(f64);
///
/// impl IntoValue for Probability {
///     fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
///         self.0.into_value(sink)
///     }
/// }
///
/// assert_eq!(dlbridge::Value::new(Probability(0.5))?.get::<f64>()?, 0.5);
/// # Result::<()>::Ok(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot become a Python or native value",
    note = "use a number, string, tensor, `Function`, a collection of those, `#[derive(IntoValue)]`, or an iterator that is `Send + 'static`"
)]
pub trait IntoValue {
    /// Converts `self` to the form that `sink` makes.
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output>
    where
        Self: 'a;

    /// How the type appears as a result in stubs; see [`Hint`]. By default it is any value.
    fn output_hint() -> Hint {
        hint_kinds::ANY.hint()
    }
}

/// A Python or native value that is being read. Only dlbridge implements this.
///
/// Pass it on to another type's [`FromValue::from_value`].
// A method that returns `None` or `false` means "not of that type".
pub trait Source<'a>: Converter + Sized {
    /// The error for a value of the wrong type: "must be `expected`, got …".
    #[cold]
    fn mismatch(&self, expected: impl Display) -> Mismatch {
        Mismatch::wrong_type(expected, self.type_name())
    }

    #[doc(hidden)]
    fn type_name(&self) -> String;
    #[doc(hidden)]
    fn is_none(&self) -> bool;

    /// A shortcut for plain values; `None` leaves the decision to `value_ref`.
    #[doc(hidden)]
    fn quick_bool(&self) -> Option<bool>;
    #[doc(hidden)]
    fn quick_int(&self) -> Option<i64>;
    #[doc(hidden)]
    fn quick_float(&self) -> Option<f64>;
    #[doc(hidden)]
    #[inline(always)]
    fn quick_str(&self) -> Option<&'a str> {
        None
    }
    /// A shortcut to `tensor_ref`, for a tensor that is likely to have this dtype and rank.
    /// It comes with the call's scratch space, which users must not reach; see [`Source::scratch`].
    #[doc(hidden)]
    #[inline(always)]
    fn quick_tensor(
        &self,
        _: DataType,
        _: Option<usize>,
        _: Unnameable,
    ) -> Option<(&'a TensorRef, &'a Scratch)> {
        None
    }
    /// A shortcut to the instance of a Rust class, which takes no reference to it.
    #[doc(hidden)]
    #[inline(always)]
    fn quick_instance(&self) -> Option<LentInstance<'a>> {
        None
    }

    #[doc(hidden)]
    fn str(&self) -> Read<Option<&'a str>>;
    #[doc(hidden)]
    fn bytes(&self) -> Read<Option<&'a [u8]>>;
    #[doc(hidden)]
    fn path(&self) -> Read<Option<PathBuf>>;
    /// The dtype of a class such as `numpy.float32`, which would otherwise count as a function.
    #[doc(hidden)]
    fn scalar_type(&self) -> Read<Option<DataType>>;
    #[doc(hidden)]
    fn tensor_ref(&self) -> Read<Option<&'a TensorRef>>;
    /// Like `tensor_ref`, but the result may be read-only if that is cheaper.
    #[doc(hidden)]
    #[inline(always)]
    fn tensor_to_read(&self) -> Read<Option<&'a TensorRef>> {
        self.tensor_ref()
    }
    /// Like `tensor_to_read`, but the result may be a copy. Numbers and lists are left to the caller.
    #[doc(hidden)]
    fn tensor_to_convert(&self) -> Read<Option<&'a TensorRef>> {
        self.tensor_to_read()
    }
    #[doc(hidden)]
    fn tensor(&self) -> Read<Option<Tensor>>;
    #[doc(hidden)]
    fn function(&self) -> Read<Option<Function>>;
    #[doc(hidden)]
    fn value(&self) -> Read<Value>;
    #[doc(hidden)]
    fn value_ref(&self) -> Read<&'a ValueRef>;
    /// The value, which is not converted if it is an object of the host.
    #[doc(hidden)]
    fn unconverted(&self) -> Read<Value>;
    /// Keeps `value` for as long as the argument lives.
    #[doc(hidden)]
    fn keep(&self, value: Value) -> &'a ValueRef;
    #[doc(hidden)]
    fn keep_tensor(&self, tensor: Tensor) -> &'a TensorRef;
    /// The scratch space that ends with the call. Users must not reach it, since that of an async
    /// function is dropped on another thread.
    #[doc(hidden)]
    fn scratch(&self, _: Unnameable) -> &'a Scratch;

    /// Reads the plainer value that this one stands for, if it has the `wanted` one.
    #[doc(hidden)]
    fn equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>>;

    /// The length of a sequence.
    #[doc(hidden)]
    fn length(&self) -> Read<Option<usize>>;
    /// An element of a sequence. The caller adds the index to a mismatch.
    #[doc(hidden)]
    fn element<T: FromValue<'a>>(&self, index: usize) -> Read<T>;
    /// Appends the leading elements of a sequence while they are plain ints that fit, and there
    /// is room. It is only a shortcut, and may do nothing.
    #[doc(hidden)]
    #[inline]
    fn leading_ints<T: FromValue<'a>>(&self, _: &mut Vec<T>) {}
    /// Visits the entries of a mapping.
    #[doc(hidden)]
    fn entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool>;
    /// What kind of mapping this is, without reading any of it.
    #[doc(hidden)]
    fn mapping_kind(&self) -> Read<MappingKind>;
    /// An entry of a mapping that is no dict. The caller adds the name to a mismatch.
    #[doc(hidden)]
    fn entry<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>>;
    /// An entry of a dict, or else an attribute. The caller adds the name to a mismatch.
    #[doc(hidden)]
    fn field<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>>;
}

/// Whether a value has keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MappingKind {
    /// It has none.
    None,
    /// A dict or a native map.
    Dict,
    /// Any other `Mapping`.
    Other,
}

impl MappingKind {
    /// What the answer to [`Question::IS_DICT`] stands for.
    fn of(is_dict: Option<bool>) -> Self {
        is_dict.map_or(Self::None, |is_dict| if is_dict { Self::Dict } else { Self::Other })
    }
}

/// Makes a Python or native value. Only dlbridge implements this.
///
/// Pass it on to another type's [`IntoValue::into_value`].
pub trait Sink<'a>: Converter + Copy {
    /// What it makes.
    type Output;

    #[doc(hidden)]
    fn owned(self, value: Value) -> Result<Self::Output>;
    #[doc(hidden)]
    fn borrowed(self, value: &'a ValueRef) -> Result<Self::Output>;
    #[doc(hidden)]
    fn object(self, object: &'a Object) -> Result<Self::Output>;
    #[doc(hidden)]
    fn tensor(self, tensor: &'a TensorRef) -> Result<Self::Output>;
    /// The tensor of a read-only view, if it goes to a callback that must not write to it.
    #[doc(hidden)]
    fn guarded(self, tensor: &TensorRef) -> Result<Option<Self::Output>>;
    #[doc(hidden)]
    fn moved(self, value: Value) -> Result<Self::Output>;
    #[doc(hidden)]
    fn str(self, text: &str) -> Result<Self::Output>;
    #[doc(hidden)]
    fn bytes(self, bytes: &[u8]) -> Result<Self::Output>;
    #[doc(hidden)]
    fn path(self, path: &Path) -> Result<Self::Output>;
    #[doc(hidden)]
    fn duration(self, duration: Duration) -> Result<Self::Output>;
    #[doc(hidden)]
    fn list(self, items: impl Iterator<Item = Result<Self::Output>>) -> Result<Self::Output>;
    #[doc(hidden)]
    fn set(self, members: impl Iterator<Item = Result<Self::Output>>) -> Result<Self::Output>;
    #[doc(hidden)]
    fn items<T: IntoValue + Send + 'static>(self, items: Items<T>) -> Result<Self::Output>;
    #[doc(hidden)]
    fn async_items<T: IntoValue + Send + 'static>(
        self,
        items: ItemStream<T>,
    ) -> Result<Self::Output>;
    #[doc(hidden)]
    fn tuple<const N: usize>(self, items: [Self::Output; N]) -> Result<Self::Output>;
    #[doc(hidden)]
    fn map(self, entries: impl Iterator<Item = Result<[Self::Output; 2]>>) -> Result<Self::Output>;
}

macro_rules! for_each_tuple {
    ($apply:ident) => {
        $apply!(A 0);
        $apply!(A 0, B 1);
        $apply!(A 0, B 1, C 2);
        $apply!(A 0, B 1, C 2, D 3);
        $apply!(A 0, B 1, C 2, D 3, E 4);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8, J 9);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8, J 9, K 10);
        $apply!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8, J 9, K 10, L 11);
    };
}
pub(crate) use for_each_tuple;

/// Implements [`IntoValue`], given a type, its hint and the conversion.
macro_rules! into_value {
    ($([$($generics:tt)*] $type:ty => $hint:expr, |$this:tt, $sink:ident| $body:expr;)*) => {$(
        impl<$($generics)*> $crate::IntoValue for $type {
            #[inline]
            fn into_value<'a, S: $crate::Sink<'a>>(self, $sink: S) -> $crate::Result<S::Output>
            where
                Self: 'a,
            {
                let $this = self;
                $body
            }

            fn output_hint() -> $crate::Hint {
                $hint
            }
        }
    )*};
}
pub(crate) use into_value;
