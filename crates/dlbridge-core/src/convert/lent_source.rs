//! Reads the objects that the host lends to a library.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use super::lent::{LentObject, Loan, Scalar};
use super::{
    Equivalent, FromValue, MappingKind, Mismatch, Question, Read, Reader, Segment, Source,
    Unnameable, plain_int,
};
use crate::error::memory;
use crate::sys::scratch::Scratch;
use crate::value::Unpacked;
use crate::{ANY_RANK, DataType, Error, Function, Result, Tensor, TensorRef, Value, ValueRef};

/// The [`Source`] of an object that is lent for `'o`, in a call that lasts for `'a`.
pub struct LentSource<'o, 'a> {
    object: &'o LentObject<'o, 'a>,
    scratch: &'a Scratch,
    /// The tensors and containers that an async function has read. Such a function outlives the
    /// host's call, so it borrows nothing from that.
    taken: Option<&'o RefCell<Vec<Value>>>,
    /// The erased form, once the host has said that the parts are to be found there.
    native: Cell<Option<&'a ValueRef>>,
}

/// Where a part of an object was found.
enum Found<'a, T> {
    Read(Option<T>),
    Native(Reader<'a>),
}

impl<'o, 'a> LentSource<'o, 'a> {
    #[inline]
    pub(crate) fn new(
        object: &'o LentObject<'o, 'a>,
        scratch: &'a Scratch,
        taken: Option<&'o RefCell<Vec<Value>>>,
    ) -> Self {
        Self { object, scratch, taken, native: Cell::new(None) }
    }

    #[inline]
    fn ask(&self, question: Question) -> Read<Loan<'a>> {
        self.object.ask(question, &Value::NONE, &mut |_| Ok(()))
    }

    fn ask_for_value(&self, question: Question) -> Read<Option<Value>> {
        let Loan::Owned(value) = self.ask(question)? else { return Ok(None) };
        self.note(&value)?;
        Ok(Some(value))
    }

    fn ask_for<T: for<'b> FromValue<'b>>(&self, question: Question) -> Read<Option<T>> {
        let read = |value| T::take(value).or_else(|value| super::read_value(&value));
        self.ask_for_value(question)?.map(read).transpose()
    }

    fn ask_for_tensor(&self, question: Question) -> Read<Option<&'a TensorRef>> {
        let Loan::Tensor(tensor) = self.ask(question)? else { return Ok(None) };
        if self.taken.is_none() {
            return Ok(Some(tensor));
        }
        let shared = tensor.share()?;
        self.note(&Value::from(shared.clone()))?;
        Ok(Some(self.keep_tensor(shared)))
    }

    fn note(&self, value: &Value) -> Result<()> {
        match (self.taken, value.unpack()) {
            (Some(taken), Unpacked::Tensor(_) | Unpacked::Array(_)) => {
                memory::push(&mut taken.borrow_mut(), value.clone())
            }
            _ => Ok(()),
        }
    }

    /// `value`, for as long as the function needs it.
    fn hold(&self, value: &'a ValueRef) -> Read<&'a ValueRef> {
        if self.taken.is_none() {
            return Ok(value);
        }
        let value = value.to_value()?;
        self.note(&value)?;
        Ok(self.keep(value))
    }

    #[inline]
    fn read_part<T: FromValue<'a>>(&self, part: &LentObject<'_, 'a>) -> Read<T> {
        T::from_value(&LentSource::new(part, self.scratch, self.taken))
    }

    fn find<T: FromValue<'a>>(&self, question: Question, detail: &ValueRef) -> Read<Found<'a, T>> {
        let mut found = None;
        let mut visit =
            |parts: &[LentObject<'_, 'a>]| self.read_part(&parts[0]).map(|part| found = Some(part));
        Ok(match self.object.ask(question, detail, &mut visit)? {
            Loan::Value(value) => Found::Native(Reader::new(self.hold(value)?, self.scratch)),
            _ => Found::Read(found),
        })
    }

    /// Records that the value of `mismatch` lies under `key`.
    #[cold]
    fn at_key(&self, mismatch: Mismatch, key: &LentObject<'_, 'a>) -> Mismatch {
        if mismatch.is_passed_on() {
            return mismatch;
        }
        match LentSource::new(key, self.scratch, None).ask_for::<String>(Question::REPR) {
            Ok(key) => mismatch.at(Segment(format!("[{}]", key.unwrap_or_default()))),
            Err(interrupt) => interrupt,
        }
    }
}

#[cold]
fn unanswered() -> Mismatch {
    Error::runtime_error("this library needs a newer release of the dlbridge package").into()
}

impl super::sealed::Converter for LentSource<'_, '_> {}

impl<'a> Source<'a> for LentSource<'_, 'a> {
    fn type_name(&self) -> String {
        self.ask_for(Question::TYPE_NAME).ok().flatten().unwrap_or_default()
    }

    #[inline]
    fn is_none(&self) -> bool {
        matches!(self.object.scalar, Scalar::None)
    }

    #[inline]
    fn quick_bool(&self) -> Option<bool> {
        if let Scalar::Bool(value) = self.object.scalar { Some(value) } else { None }
    }

    #[inline]
    fn quick_int(&self) -> Option<i64> {
        if let Scalar::Int(value) = self.object.scalar { Some(value) } else { None }
    }

    #[inline]
    fn quick_float(&self) -> Option<f64> {
        if let Scalar::Float(value) = self.object.scalar { Some(value) } else { None }
    }

    #[inline(always)]
    fn quick_str(&self) -> Option<&'a str> {
        self.taken.is_none().then(|| self.object.quick_str())?
    }

    #[inline(always)]
    fn quick_tensor(
        &self,
        dtype: DataType,
        rank: Option<usize>,
        _: Unnameable,
    ) -> Option<(&'a TensorRef, &'a Scratch)> {
        let borrow = || self.object.quick_tensor(dtype, rank.unwrap_or(ANY_RANK));
        Some((self.taken.is_none().then(borrow)??, self.scratch))
    }

    #[inline]
    fn str(&self) -> Read<Option<&'a str>> {
        if let Some(text) = self.quick_str() {
            return Ok(Some(text));
        }
        let Loan::Text(text) = self.ask(Question::STR)? else { return Ok(None) };
        match self.taken {
            None => Ok(Some(text.get())),
            Some(_) => Reader::new(self.keep(Value::text(text.get())?), self.scratch).str(),
        }
    }

    fn bytes(&self) -> Read<Option<&'a [u8]>> {
        let Loan::Bytes(bytes) = self.ask(Question::BYTES)? else { return Ok(None) };
        Ok(Some(match self.taken {
            None => bytes.get(),
            Some(_) => self.scratch.keep::<Vec<u8>>(memory::copy(bytes.get())?),
        }))
    }

    fn path(&self) -> Read<Option<PathBuf>> {
        self.ask_for(Question::PATH)
    }

    fn scalar_type(&self) -> Read<Option<DataType>> {
        self.ask_for(Question::SCALAR_TYPE)
    }

    fn tensor_ref(&self) -> Read<Option<&'a TensorRef>> {
        self.ask_for_tensor(Question::TENSOR_REF)
    }

    fn tensor_to_read(&self) -> Read<Option<&'a TensorRef>> {
        self.ask_for_tensor(Question::TENSOR_TO_READ)
    }

    fn tensor_to_convert(&self) -> Read<Option<&'a TensorRef>> {
        self.ask_for_tensor(Question::TENSOR_TO_CONVERT)
    }

    fn tensor(&self) -> Read<Option<Tensor>> {
        self.ask_for(Question::TENSOR)
    }

    fn function(&self) -> Read<Option<Function>> {
        self.ask_for(Question::FUNCTION)
    }

    fn value(&self) -> Read<Value> {
        match self.object.scalar {
            Scalar::None => Ok(Value::NONE),
            Scalar::Bool(value) => Ok(value.into()),
            Scalar::Int(value) => Ok(value.into()),
            Scalar::Float(value) => Ok(value.into()),
            Scalar::Other => self.ask_for_value(Question::VALUE)?.ok_or_else(unanswered),
        }
    }

    fn value_ref(&self) -> Read<&'a ValueRef> {
        let Loan::Value(value) = self.ask(Question::VALUE_REF)? else { return Err(unanswered()) };
        self.hold(value)
    }

    fn unconverted(&self) -> Read<Value> {
        self.ask_for_value(Question::UNCONVERTED)?.ok_or_else(unanswered)
    }

    fn keep(&self, value: Value) -> &'a ValueRef {
        self.scratch.keep::<Value>(value)
    }

    fn keep_tensor(&self, tensor: Tensor) -> &'a TensorRef {
        self.scratch.keep::<Tensor>(tensor)
    }

    #[inline]
    fn scratch(&self, _: Unnameable) -> &'a Scratch {
        self.scratch
    }

    #[cold]
    fn equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>> {
        match self.find(Question::EQUIVALENT, &Value::from(i64::from(wanted.0)))? {
            Found::Read(found) => Ok(found),
            Found::Native(reader) => reader.equivalent(wanted),
        }
    }

    fn length(&self) -> Read<Option<usize>> {
        self.ask_for(Question::LENGTH)
    }

    fn element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        if let Some(native) = self.native.get() {
            return Reader::new(native, self.scratch).element(index);
        }
        match self.find(Question::ELEMENT, &Value::from(index as i64))? {
            Found::Read(found) => found.ok_or_else(unanswered),
            Found::Native(reader) => {
                self.native.set(Some(reader.value_ref()?));
                reader.element(index)
            }
        }
    }

    #[inline]
    fn leading_ints<T: FromValue<'a>>(&self, items: &mut Vec<T>) {
        let mut room = [0; 128];
        while plain_int::<T>(0).is_some() && items.len() < items.capacity() {
            let (start, wanted) = (items.len(), room.len().min(items.capacity() - items.len()));
            let ints = self.object.plain_ints(start, &mut room[..wanted]);
            // With no way out of the loop, the compiler copies whole vectors.
            if ints.iter().all(|&int| plain_int::<T>(int).is_some()) {
                items.extend(ints.iter().map(|&int| plain_int(int).expect("it fits")));
            }
            if items.len() - start < wanted {
                return;
            }
        }
    }

    fn entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        mut visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        let mut visit_entry = |entry: &[LentObject<'_, 'a>]| {
            let [key, value] = entry else { return Err(unanswered()) };
            Ok(visit(
                self.read_part(key).map_err(Mismatch::in_key)?,
                self.read_part(value).map_err(|mismatch| self.at_key(mismatch, key))?,
            )?)
        };
        match self.object.ask(Question::ENTRIES, &Value::NONE, &mut visit_entry)? {
            Loan::Value(value) => Reader::new(self.hold(value)?, self.scratch).entries(visit),
            loan => Ok(matches!(loan, Loan::Visited)),
        }
    }

    fn mapping_kind(&self) -> Read<MappingKind> {
        Ok(MappingKind::of(self.ask_for(Question::IS_DICT)?))
    }

    fn entry<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        match self.find(Question::ENTRY, &*Value::text(name)?)? {
            Found::Read(found) => Ok(found),
            Found::Native(reader) => reader.entry(name),
        }
    }

    fn field<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        match self.find(Question::FIELD, &*Value::text(name)?)? {
            Found::Read(found) => Ok(found),
            Found::Native(reader) => reader.field(name),
        }
    }
}
