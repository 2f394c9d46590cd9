//! Values, functions and containers, which cross as shared references.

use super::{Equivalent, FromValue, Read, Source, into_value};
use crate::convert::{Hint, hint_kinds as kinds};
use crate::function::ResultForm;
use crate::value::Unpacked;
use crate::{Array, Dict, Function, List, Map, Result, Tensor, Value, ValueRef};

/// Implements `IntoValue` for a handle and for a reference to it, given an expression for the field
/// that holds its `Object`.
macro_rules! object_into_value {
    ([$($generics:tt)*] $type:ty => $hint:expr, |$this:ident| $object:expr) => {
        $crate::convert::into_value! {
            [$($generics)*] $type => $hint, |$this, sink| sink.owned($object.into());
            [$($generics)*] &$type => $hint, |$this, sink| sink.object(&$object);
        }
    };
}
pub(crate) use object_into_value;

impl<'a> FromValue<'a> for Value {
    const RESULT_FORM: ResultForm = ResultForm::Value;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.value()
    }

    #[inline]
    fn take(value: Value) -> Result<Self, Value> {
        Ok(value)
    }
}

impl<'a: 'b, 'b> FromValue<'a> for &'b ValueRef {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.value_ref()
    }
}

impl<'a> FromValue<'a> for Function {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.function()?.ok_or_else(|| source.mismatch("callable"))
    }

    fn input_hint() -> Hint {
        kinds::CALLABLE.hint()
    }
}

/// Reads a reference to a handle, which the source keeps.
macro_rules! by_reference {
    ($($Handle:ident),*) => {$(
        impl<'a: 'b, 'b> FromValue<'a> for &'b $Handle {
            fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
                match source.keep($Handle::from_value(source)?.into()).unpack() {
                    Unpacked::$Handle(handle) => Ok(handle),
                    _ => unreachable!("a handle unpacks as itself"),
                }
            }

            fn input_hint() -> Hint {
                $Handle::input_hint()
            }
        }
    )*};
}

by_reference!(Function, Tensor);

impl<'a> FromValue<'a> for Array {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::Array(array) => Ok(array.clone()),
            Unpacked::List(list) => Ok(list.to_array()?),
            _ => Ok(Self::new(Vec::<Value>::from_value(source)?)?),
        }
    }

    fn input_hint() -> Hint {
        kinds::SHARED_ARRAY.hint()
    }
}

impl<'a> FromValue<'a> for Map {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::Map(map) if map.as_dict().is_none() => Ok(map.clone()),
            Unpacked::Map(dict) => Ok(Self::new(dict.try_entries()?)?),
            _ => source.equivalent(Equivalent::DICT)?.ok_or_else(|| source.mismatch("a dict")),
        }
    }

    fn input_hint() -> Hint {
        kinds::SHARED_MAP.hint()
    }
}

// A builtin list or dict is refused for these two: it would be copied, and writes would be lost.

impl<'a> FromValue<'a> for List {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::List(list) => Ok(list.clone()),
            _ => Err(source.mismatch("a dlbridge.List")),
        }
    }

    fn input_hint() -> Hint {
        kinds::SHARED_LIST.hint()
    }
}

impl<'a> FromValue<'a> for Dict {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let dict = match source.value_ref()?.unpack() {
            Unpacked::Map(map) => map.as_dict(),
            _ => None,
        };
        dict.ok_or_else(|| source.mismatch("a dlbridge.Dict"))
    }

    fn input_hint() -> Hint {
        kinds::SHARED_DICT.hint()
    }
}

into_value! {
    [] Value => kinds::ANY.hint(), |value, sink| sink.owned(value);
    [] &Value => kinds::ANY.hint(), |value, sink| sink.borrowed(value);
    [] &ValueRef => kinds::ANY.hint(), |value, sink| sink.borrowed(value);
    [] Function => kinds::CALLABLE.hint(), |function, sink| sink.owned(function.into());
    [] &Function => kinds::CALLABLE.hint(), |function, sink| sink.object(function.as_object());
}
