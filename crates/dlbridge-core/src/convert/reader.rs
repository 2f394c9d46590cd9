//! Reads type-erased values.

use std::cell::Cell;
use std::path::PathBuf;

use super::{Equivalent, FromValue, Mismatch, Read, Segment, Source, equivalent};
use crate::error::memory;
use crate::sys::scratch::Scratch;
use crate::tvm::ForeignObject;
use crate::value::Unpacked;
use crate::value::container::{MAX_DEPTH, too_deep};
use crate::{DataType, Error, Function, Result, Tensor, TensorRef, Value, ValueRef};

/// The [`Source`] of a type-erased value.
pub struct Reader<'a> {
    value: Cell<&'a ValueRef>,
    scratch: &'a Scratch,
    depth: usize,
}

impl<'a> Reader<'a> {
    /// Reads `value`, keeping temporaries in `scratch`.
    #[inline]
    pub fn new(value: &'a ValueRef, scratch: &'a Scratch) -> Self {
        Self { value: Cell::new(value), scratch, depth: 0 }
    }

    /// What the value holds. A moved value is taken first, and then lives in the scratch space.
    #[inline]
    fn unpack(&self) -> Read<Unpacked<'a>> {
        match self.value.get().unpack() {
            Unpacked::Moved(slot) => {
                self.value.set(self.scratch.keep::<Value>(slot.take()?));
                Ok(self.value.get().unpack())
            }
            Unpacked::Unknown(index) => Err(Unpacked::unknown(index).into()),
            unpacked => Ok(unpacked),
        }
    }

    fn read_child<T: FromValue<'a>>(&self, value: &'a ValueRef) -> Read<T> {
        match self.depth {
            ..8 => {}
            MAX_DEPTH.. => return Err(too_deep()),
            _ => crate::process::host::check_stack()?,
        }
        T::from_value(&Self { depth: self.depth + 1, ..Self::new(value, self.scratch) })
    }

    fn read_owned_child<T: FromValue<'a>>(&self, value: Value) -> Read<T> {
        T::take(value).or_else(|value| self.read_child(self.scratch.keep::<Value>(value)))
    }

    /// Reads an owned handle without leaving another reference behind, so that a moved value
    /// keeps its sole owner.
    fn moved<T: FromValue<'a>>(&self) -> Read<Option<T>> {
        let Unpacked::Moved(slot) = self.value.get().unpack() else { return Ok(None) };
        Ok(T::take(slot.take()?)
            .map_err(|value| self.value.set(self.scratch.keep::<Value>(value)))
            .ok())
    }
}

impl crate::convert::sealed::Converter for Reader<'_> {}

impl<'a> Source<'a> for Reader<'a> {
    fn type_name(&self) -> String {
        self.value.get().type_name()
    }

    #[inline]
    fn is_none(&self) -> bool {
        self.value.get().is_none()
    }

    #[inline]
    fn quick_bool(&self) -> Option<bool> {
        if let Unpacked::Bool(value) = self.value.get().unpack() { Some(value) } else { None }
    }

    #[inline]
    fn quick_int(&self) -> Option<i64> {
        if let Unpacked::Int(value) = self.value.get().unpack() { Some(value) } else { None }
    }

    #[inline]
    fn quick_float(&self) -> Option<f64> {
        if let Unpacked::Float(value) = self.value.get().unpack() { Some(value) } else { None }
    }

    fn str(&self) -> Read<Option<&'a str>> {
        let Unpacked::Str(text) = self.unpack()? else { return Ok(None) };
        let invalid = |error| Mismatch::new("UnicodeError", format_args!("is not text: {error}"));
        str::from_utf8(text).map(Some).map_err(invalid)
    }

    fn bytes(&self) -> Read<Option<&'a [u8]>> {
        Ok(if let Unpacked::Bytes(bytes) = self.unpack()? { Some(bytes) } else { None })
    }

    fn path(&self) -> Read<Option<PathBuf>> {
        if let Some(method) = Value::attribute(self.value_ref()?, "__fspath__")? {
            return Ok(Some(method.get::<Function>()?.call::<String>(())?.into()));
        }
        #[cfg(unix)]
        if let Some(bytes) = self.bytes()? {
            use std::os::unix::ffi::OsStringExt;
            return Ok(Some(std::ffi::OsString::from_vec(memory::copy(bytes)?).into()));
        }
        self.str()?.map(|_| String::from_value(self).map(PathBuf::from)).transpose()
    }

    fn scalar_type(&self) -> Read<Option<DataType>> {
        match self.unpack()? {
            Unpacked::Function(function) => Ok(crate::process::host::scalar_type(function)?),
            _ => self.equivalent(Equivalent::DTYPE),
        }
    }

    #[inline]
    fn tensor_ref(&self) -> Read<Option<&'a TensorRef>> {
        Ok(Some(match self.unpack()? {
            Unpacked::Tensor(tensor) => tensor,
            Unpacked::ForeignTensor(_) => {
                self.scratch.keep::<Tensor>(Tensor::adopt(self.value.get())?)
            }
            Unpacked::LentTensor(_) => TensorRef::lent(self.value.get(), self.scratch)?,
            _ => return Ok(None),
        }))
    }

    fn tensor(&self) -> Read<Option<Tensor>> {
        if let Some(tensor) = self.moved()? {
            return Ok(Some(tensor));
        }
        Ok(self.tensor_ref()?.map(TensorRef::share).transpose()?)
    }

    fn function(&self) -> Read<Option<Function>> {
        Ok(match self.unpack()? {
            Unpacked::Function(function) => Some(function.clone()),
            _ => None,
        })
    }

    fn value(&self) -> Read<Value> {
        Ok(self.value.get().to_value()?)
    }

    #[inline]
    fn value_ref(&self) -> Read<&'a ValueRef> {
        self.unpack()?;
        Ok(self.value.get())
    }

    fn keep(&self, value: Value) -> &'a ValueRef {
        self.scratch.keep::<Value>(value)
    }

    #[cold]
    fn equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>> {
        let vector = match self.unpack()? {
            Unpacked::Opaque(object) => {
                let found = crate::process::host::equivalent(object, wanted)?;
                return found.map(|value| self.read_owned_child(value)).transpose();
            }
            _ if !matches!(wanted, Equivalent::LIST | Equivalent::LENGTH) => None,
            Unpacked::Bytes(bytes) => {
                Some(&**self.scratch.keep(Tensor::from_slice(bytes, [bytes.len()])?))
            }
            _ => equivalent::vector(self)?,
        };
        let Some(vector) = vector else { return Ok(None) };
        if wanted == Equivalent::LENGTH {
            return self.read_owned_child(Value::new(vector.len())?).map(Some);
        }
        let by_elements = || self.read_owned_child(equivalent::elements(vector)?.into());
        T::from_vector(vector)?.map_or_else(by_elements, Ok).map(Some)
    }

    fn length(&self) -> Read<Option<usize>> {
        Ok(match self.unpack()? {
            Unpacked::Array(array) => Some(array.len()),
            Unpacked::List(list) => Some(list.len()),
            Unpacked::Shape(sizes) => Some(sizes.len()),
            _ => None,
        })
    }

    fn element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        let element = match self.unpack()? {
            Unpacked::Array(array) if index < array.len() => return self.read_child(&array[index]),
            Unpacked::List(list) => list.value_at(index),
            Unpacked::Shape(sizes) => sizes.get(index).map(|&size| size.into()),
            _ => None,
        };
        let shrunk = || Error::value_error("a list shrank while it was being read");
        self.read_owned_child(element.ok_or_else(shrunk)?)
    }

    fn entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        mut visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        let Unpacked::Map(map) = self.unpack()? else { return Ok(false) };
        for (index, (key, value)) in self.scratch.keep(map.try_entries()?).iter().enumerate() {
            memory::pace(index)?;
            let segment = || Segment(memory::brief(format_args!("[{key:?}]")));
            visit(
                self.read_child(key).map_err(Mismatch::in_key)?,
                self.read_child(value).map_err(|mismatch| mismatch.at(segment()))?,
            )?;
        }
        Ok(true)
    }

    fn field<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        let field = match self.unpack()? {
            Unpacked::Map(map) => map.lookup(&Value::from(name))?,
            _ => match ForeignObject::of(self.value.get()) {
                Some(object) => object.field(name)?,
                None => Value::attribute(self.value.get(), name)?,
            },
        };
        field.map(|value| self.read_owned_child(value)).transpose()
    }
}
