//! Reads type-erased values.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;

use super::{
    Equivalent, FromValue, MappingKind, Mismatch, Question, Read, Segment, Source, equivalent,
};
use crate::error::memory;
use crate::sys::scratch::Scratch;
use crate::tvm::ForeignObject;
use crate::value::Unpacked;
use crate::value::container::{MAX_DEPTH, too_deep};
use crate::{Array, DataType, Error, Function, Result, Tensor, TensorRef, Value, ValueRef};

/// The [`Source`] of a type-erased value.
pub struct Reader<'a> {
    value: Cell<&'a ValueRef>,
    scratch: &'a Scratch,
    depth: usize,
    answers: Cell<Option<&'a Answers>>,
}

/// What the host has said about an unconverted value, and must not be asked twice.
#[derive(Default)]
struct Answers {
    /// Converting can consume the object, as with a capsule.
    converted: OnceCell<Value>,
    elements: OnceCell<Array>,
}

impl<'a> Reader<'a> {
    /// Reads `value`, keeping temporaries in `scratch`.
    #[inline]
    pub fn new(value: &'a ValueRef, scratch: &'a Scratch) -> Self {
        Self { value: Cell::new(value), scratch, depth: 0, answers: Cell::new(None) }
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
        let taken = if value.is_unconverted() { Err(value) } else { T::take(value) };
        taken.or_else(|value| self.read_child(self.scratch.keep::<Value>(value)))
    }

    /// The host's answer, if the value is unconverted.
    #[inline]
    fn ask(&self, question: Question) -> Read<Option<Value>> {
        let value = self.value.get();
        if value.is_unconverted() { question.ask(value, &Value::NONE) } else { Ok(None) }
    }

    /// Reads the host's answer with `read`.
    #[inline(never)]
    fn read_answer<T>(
        &self,
        question: Question,
        read: fn(&Self) -> Read<Option<T>>,
    ) -> Read<Option<T>> {
        let answer = match self.answers.get().and_then(|answers| answers.converted.get()) {
            Some(converted) if question == Question::TENSOR => Some(&**converted),
            _ => self.ask(question)?.map(|answer| self.keep(answer)),
        };
        answer.map_or(Ok(None), |answer| read(&Self::new(answer, self.scratch)))
    }

    fn ask_for_array(&self, question: Question) -> Read<Option<Array>> {
        Ok(self.ask(question)?.map(|answer| answer.get()).transpose()?)
    }

    fn answers(&self) -> &'a Answers {
        let answers = self.answers.get().unwrap_or_else(|| self.scratch.keep(Answers::default()));
        self.answers.set(Some(answers));
        answers
    }

    /// What an unconverted value converts to.
    #[cold]
    fn converted(&self) -> Read<&'a ValueRef> {
        let place = &self.answers().converted;
        if let Some(converted) = place.get() {
            return Ok(converted);
        }
        let converted = self.ask(Question::VALUE)?.unwrap_or_default();
        Ok(place.get_or_init(|| converted))
    }

    /// The elements of an unconverted sequence.
    fn elements(&self) -> Read<Option<&'a Array>> {
        let place = &self.answers().elements;
        if place.get().is_none()
            && let Some(elements) = self.ask_for_array(Question::ELEMENTS)?
        {
            place.get_or_init(|| elements);
        }
        Ok(place.get())
    }

    /// The keys and values of a mapping.
    fn pairs(&self) -> Read<Option<Vec<(Value, Value)>>> {
        if let Unpacked::Map(map) = self.unpack()? {
            return Ok(Some(map.try_entries()?));
        }
        let Some(flat) = self.ask_for_array(Question::ENTRIES)? else { return Ok(None) };
        let pairs = flat.as_chunks().0.iter().map(|[key, value]| Ok((key.clone(), value.clone())));
        Ok(Some(memory::collect(pairs)?))
    }

    #[cold]
    fn describe(&self, question: Question) -> Option<String> {
        let value = self.value.get();
        value.is_unconverted().then(|| question.ask_for_text(value))?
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

/// Converts `value` to an owned type.
#[inline]
pub(crate) fn read_value<T: for<'a> FromValue<'a>>(value: &ValueRef) -> Read<T> {
    Scratch::with(|scratch| T::from_value(&Reader::new(value, scratch)))
}

impl crate::convert::sealed::Converter for Reader<'_> {}

impl<'a> Source<'a> for Reader<'a> {
    fn type_name(&self) -> String {
        self.describe(Question::TYPE_NAME).unwrap_or_else(|| self.value.get().type_name())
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
        let Unpacked::Str(text) = self.unpack()? else {
            return self.read_answer(Question::STR, Self::str);
        };
        let invalid = |error| Mismatch::new("UnicodeError", format_args!("is not text: {error}"));
        str::from_utf8(text).map(Some).map_err(invalid)
    }

    fn bytes(&self) -> Read<Option<&'a [u8]>> {
        match self.unpack()? {
            Unpacked::Bytes(bytes) => Ok(Some(bytes)),
            _ => self.read_answer(Question::BYTES, Self::bytes),
        }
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
        match self.value_ref()?.unpack() {
            Unpacked::Function(function) => Ok(crate::process::host::scalar_type(function)?),
            _ => self.equivalent(Equivalent::DTYPE),
        }
    }

    #[inline]
    fn tensor_ref(&self) -> Read<Option<&'a TensorRef>> {
        if let Unpacked::Tensor(tensor) = self.value.get().unpack() {
            return Ok(Some(tensor));
        }
        Ok(Some(match self.unpack()? {
            Unpacked::Tensor(tensor) => tensor,
            Unpacked::ForeignTensor(_) => {
                self.scratch.keep::<Tensor>(Tensor::adopt(self.value.get())?)
            }
            Unpacked::LentTensor(_) => TensorRef::lent(self.value.get(), self.scratch)?,
            _ => return self.read_answer(Question::TENSOR, Self::tensor_ref),
        }))
    }

    fn tensor(&self) -> Read<Option<Tensor>> {
        if let Some(tensor) = self.moved()? {
            return Ok(Some(tensor));
        }
        Ok(self.tensor_ref()?.map(TensorRef::share).transpose()?)
    }

    fn function(&self) -> Read<Option<Function>> {
        match self.unpack()? {
            Unpacked::Function(function) => Ok(Some(function.clone())),
            _ => self.read_answer(Question::FUNCTION, Self::function),
        }
    }

    fn value(&self) -> Read<Value> {
        let value = self.value.get();
        Ok(if value.is_unconverted() { self.converted()? } else { value }.to_value()?)
    }

    fn unconverted(&self) -> Read<Value> {
        Ok(self.value.get().to_value()?)
    }

    #[inline]
    fn value_ref(&self) -> Read<&'a ValueRef> {
        self.unpack()?;
        let value = self.value.get();
        if value.is_unconverted() { self.converted() } else { Ok(value) }
    }

    fn keep(&self, value: Value) -> &'a ValueRef {
        self.scratch.keep::<Value>(value)
    }

    fn keep_tensor(&self, tensor: Tensor) -> &'a TensorRef {
        self.scratch.keep::<Tensor>(tensor)
    }

    #[cold]
    fn equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>> {
        let vector = match self.unpack()? {
            Unpacked::Opaque(_) => {
                let found = Question::EQUIVALENT
                    .ask(self.value.get(), &Value::from(i64::from(wanted.0)))?;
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

    #[inline]
    fn scratch(&self, _: super::Unnameable) -> &'a Scratch {
        self.scratch
    }

    fn length(&self) -> Read<Option<usize>> {
        Ok(match self.unpack()? {
            Unpacked::Array(array) => Some(array.len()),
            Unpacked::List(list) => Some(list.len()),
            Unpacked::Shape(sizes) => Some(sizes.len()),
            Unpacked::Opaque(_) => self.elements()?.map(|elements| elements.len()),
            _ => None,
        })
    }

    fn element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        let element = match self.unpack()? {
            Unpacked::Array(array) if index < array.len() => return self.read_child(&array[index]),
            Unpacked::List(list) => list.value_at(index),
            Unpacked::Shape(sizes) => sizes.get(index).map(|&size| size.into()),
            Unpacked::Opaque(_) => match self.elements()?.and_then(|all| all.get(index)) {
                Some(element) => return self.read_child(element),
                None => None,
            },
            _ => None,
        };
        let shrunk = || Error::value_error("a list shrank while it was being read");
        self.read_owned_child(element.ok_or_else(shrunk)?)
    }

    fn entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        mut visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        let Some(pairs) = self.pairs()? else { return Ok(false) };
        for (index, (key, value)) in self.scratch.keep(pairs).iter().enumerate() {
            memory::pace(index)?;
            let segment = || {
                let repr = Reader::new(key, self.scratch).describe(Question::REPR);
                Segment(format!(
                    "[{}]",
                    repr.unwrap_or_else(|| memory::brief(format_args!("{key:?}")))
                ))
            };
            visit(
                self.read_child(key).map_err(Mismatch::in_key)?,
                self.read_child(value).map_err(|mismatch| mismatch.at(segment()))?,
            )?;
        }
        Ok(true)
    }

    fn mapping_kind(&self) -> Read<MappingKind> {
        let is_dict = match self.unpack()? {
            Unpacked::Map(_) => return Ok(MappingKind::Dict),
            Unpacked::Opaque(_) => Question::IS_DICT.ask(self.value.get(), &Value::NONE)?,
            _ => None,
        };
        Ok(MappingKind::of(is_dict.map(|answer| answer.get()).transpose()?))
    }

    fn entry<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        let entry = Question::ENTRY.ask(self.value.get(), &*Value::text(name)?)?;
        entry.map(|value| self.read_owned_child(value)).transpose()
    }

    fn field<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        let field = match self.unpack()? {
            Unpacked::Map(map) => map.lookup(&Value::from(name))?,
            _ if self.value.get().is_unconverted() => {
                Question::FIELD.ask(self.value.get(), &*Value::text(name)?)?
            }
            _ => match ForeignObject::of(self.value.get()) {
                Some(object) => object.field(name)?,
                None => Value::attribute(self.value.get(), name)?,
            },
        };
        field.map(|value| self.read_owned_child(value)).transpose()
    }
}
