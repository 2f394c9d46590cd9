//! Strings, bytes and paths, and the small values that can be written as text.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::{FromValue, Mismatch, Read, Source, into_value};
use crate::convert::{Hint, hint_kinds as kinds};
use crate::error::memory;
use crate::function::ResultForm;
use crate::value::Unpacked;
use crate::{Bytes, DataType, Device, Pointer};

impl<'a: 'b, 'b> FromValue<'a> for &'b str {
    #[inline(always)]
    fn read_quickly<S: Source<'a>>(source: &S) -> Option<Self> {
        source.quick_str()
    }

    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.str()?.ok_or_else(|| source.mismatch("a str"))
    }

    fn input_hint() -> Hint {
        kinds::STR.hint()
    }
}

impl<'a> FromValue<'a> for String {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let text = <&str>::from_value(source)?;
        memory::make_room(text.len())?;
        Ok(text.into())
    }

    fn input_hint() -> Hint {
        kinds::STR.hint()
    }
}

impl<'a> FromValue<'a> for char {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        parse(source, "a str of one character")
    }

    fn input_hint() -> Hint {
        kinds::STR.hint()
    }
}

impl<'a: 'b, 'b> FromValue<'a> for &'b [u8] {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.bytes()?.ok_or_else(|| source.mismatch("bytes"))
    }

    fn input_hint() -> Hint {
        kinds::BYTES.hint()
    }
}

impl<'a> FromValue<'a> for Bytes {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        Ok(Self(memory::copy(<&[u8]>::from_value(source)?)?))
    }

    fn input_hint() -> Hint {
        kinds::BYTES.hint()
    }
}

impl<'a> FromValue<'a> for PathBuf {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.path()?.ok_or_else(|| source.mismatch("a path"))
    }

    fn input_hint() -> Hint {
        kinds::PATH.hint()
    }
}

fn parse<'a, T: FromStr>(source: &impl Source<'a>, expected: &str) -> Read<T> {
    let text = source.str()?.ok_or_else(|| source.mismatch(expected))?;
    text.parse().map_err(|_| Mismatch::wrong_value(expected, format_args!("'{text}'")))
}

impl<'a> FromValue<'a> for DataType {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::DataType(dtype) => Ok(dtype),
            Unpacked::Str(_) => parse(source, "a dtype"),
            _ => source.scalar_type()?.ok_or_else(|| source.mismatch("a dtype")),
        }
    }

    fn input_hint() -> Hint {
        kinds::DTYPE.hint()
    }
}

impl<'a> FromValue<'a> for Device {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::Device(device) => Ok(device),
            _ => parse(source, "a device"),
        }
    }

    fn input_hint() -> Hint {
        kinds::DEVICE.hint()
    }
}

impl<'a> FromValue<'a> for Pointer {
    const RESULT_FORM: ResultForm = ResultForm::Plain;

    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value_ref()?.unpack() {
            Unpacked::Pointer(pointer) => Ok(pointer),
            _ => Err(source.mismatch("a ctypes.c_void_p")),
        }
    }

    fn input_hint() -> Hint {
        kinds::POINTER.hint()
    }
}

into_value! {
    [] &str => kinds::STR.hint(), |text, sink| sink.str(text);
    [] &String => kinds::STR.hint(), |text, sink| sink.str(text);
    [] String => kinds::STR.hint(), |text, sink| sink.str(&text);
    [] Cow<'_, str> => kinds::STR.hint(), |text, sink| sink.str(&text);
    [] char => kinds::STR.hint(), |letter, sink| sink.str(letter.encode_utf8(&mut [0; 4]));
    [] &char => kinds::STR.hint(), |letter, sink| (*letter).into_value(sink);
    [] &[u8] => kinds::BYTES.hint(), |bytes, sink| sink.bytes(bytes);
    [] &Bytes => kinds::BYTES.hint(), |bytes, sink| sink.bytes(&bytes.0);
    [] Bytes => kinds::BYTES.hint(), |bytes, sink| sink.bytes(&bytes.0);
    [] &Path => kinds::PATH.hint(), |path, sink| sink.path(path);
    [] &PathBuf => kinds::PATH.hint(), |path, sink| sink.path(path);
    [] PathBuf => kinds::PATH.hint(), |path, sink| sink.path(&path);
    [] DataType => kinds::DTYPE.hint(), |dtype, sink| sink.owned(dtype.into());
    [] Device => kinds::DEVICE.hint(), |device, sink| sink.owned(device.into());
    [] Pointer => kinds::POINTER.hint(), |pointer, sink| sink.owned(pointer.into());
}
