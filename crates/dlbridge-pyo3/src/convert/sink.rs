//! Writes Rust types straight to Python objects.

use std::path::Path;
use std::time::Duration;

use dlbridge_core::for_python::{ItemStream, Object, SharedStream, Unpacked, memory};
use dlbridge_core::{
    FromValue, IntoValue, Items, Result, Sink, Tensor, TensorRef, Value, ValueRef,
};
use pyo3::prelude::*;
use pyo3::types::PySet;

use super::builtins::{is_immutable_container, to_builtins};
use super::iterator::RustIterator;
use super::{into_object, to_object};
use crate::cpython::{OrError, new_bytes, new_dict, new_list, new_str, new_tuple};
use crate::event_loop::RustAsyncIterator;
use crate::tensor::PassedTensors;
use crate::{Obj, TensorClass};

/// The [`Sink`] for Python objects. Rust's collections become Python's own.
#[derive(Clone, Copy)]
pub(crate) struct PySink<'c, 'py> {
    py: Python<'py>,
    class: TensorClass<'c, 'py>,
    /// It is set if the objects are a callback's arguments.
    passed: Option<&'c PassedTensors>,
}

impl<'c, 'py> PySink<'c, 'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>, class: TensorClass<'c, 'py>) -> Self {
        Self { py, class, passed: None }
    }

    /// The same sink for a callback's arguments, among which arrays and maps become builtins too.
    #[inline(always)]
    pub fn for_callback(self, passed: &'c PassedTensors) -> Self {
        Self { passed: Some(passed), ..self }
    }

    #[inline(always)]
    pub fn py(self) -> Python<'py> {
        self.py
    }

    /// `value`, with a wrapper if it is a container.
    #[inline(always)]
    pub fn leaf(self, value: &ValueRef) -> Result<Obj<'py>> {
        if let Some(passed) = self.passed
            && let Unpacked::Tensor(tensor) = value.unpack()
        {
            return match tensor.is_viewed() {
                true => passed.export_viewed(self.py, tensor.clone(), self.class),
                false => passed.export(self.py, tensor.clone(), self.class),
            };
        }
        to_object(self.py, value, self.class)
    }

    /// `value`, with real lists, tuples and dicts for the arrays and maps in it.
    #[inline(always)]
    pub fn builtins(self, value: &ValueRef) -> Result<Obj<'py>> {
        to_builtins(self, value)
    }
}

impl<'a, 'py> Sink<'a> for PySink<'_, 'py> {
    type Output = Obj<'py>;

    #[inline(always)]
    fn owned(self, value: Value) -> Result<Obj<'py>> {
        let Some(passed) = self.passed else { return into_object(self.py, value, self.class) };
        match Tensor::take(value) {
            Ok(tensor) => passed.export(self.py, tensor, self.class),
            Err(value) => self.borrowed(&value),
        }
    }

    #[inline(always)]
    fn borrowed(self, value: &ValueRef) -> Result<Obj<'py>> {
        match (self.passed, value.unpack()) {
            (Some(passed), Unpacked::Tensor(it)) => passed.export(self.py, it.clone(), self.class),
            (Some(_), _) if is_immutable_container(value) => self.builtins(value),
            _ => to_object(self.py, value, self.class),
        }
    }

    #[inline(always)]
    fn object(self, object: &Object) -> Result<Obj<'py>> {
        object.with_value(
            #[inline(always)]
            |value| self.borrowed(value),
        )
    }

    fn tensor(self, tensor: &TensorRef) -> Result<Obj<'py>> {
        self.owned(tensor.share()?.into())
    }

    #[inline]
    fn guarded(self, tensor: &TensorRef) -> Result<Option<Obj<'py>>> {
        let Some(passed) = self.passed else { return Ok(None) };
        // Python may keep its arguments, so it gets a copy of memory that is only lent.
        let owned = if tensor.is_lent() { tensor.copy() } else { tensor.share() };
        passed.export_viewed(self.py, owned?, self.class).map(Some)
    }

    fn moved(self, value: Value) -> Result<Obj<'py>> {
        self.owned(value)
    }

    #[inline]
    fn str(self, text: &str) -> Result<Obj<'py>> {
        new_str(self.py, text.as_bytes())
    }

    fn bytes(self, bytes: &[u8]) -> Result<Obj<'py>> {
        new_bytes(self.py, bytes)
    }

    fn path(self, path: &Path) -> Result<Obj<'py>> {
        // PyO3 panics if it cannot make the string, which may take four bytes per character.
        memory::make_room_for::<[u8; 5]>(path.as_os_str().len())?;
        path.into_pyobject(self.py).or_error(self.py)
    }

    fn duration(self, duration: Duration) -> Result<Obj<'py>> {
        // `timedelta` rounds the microseconds, and refuses more days than it can hold.
        let parts = (0, duration.as_secs(), f64::from(duration.subsec_nanos()) / 1000.0);
        let datetime = self.py.import("datetime");
        datetime.and_then(|module| module.call_method1("timedelta", parts)).or_error(self.py)
    }

    fn list(self, items: impl Iterator<Item = Result<Obj<'py>>>) -> Result<Obj<'py>> {
        new_list(self.py, memory::collect(items)?)
    }

    fn set(self, members: impl Iterator<Item = Result<Obj<'py>>>) -> Result<Obj<'py>> {
        let set = PySet::empty(self.py).or_error(self.py)?;
        for member in members {
            set.add(member?).or_error(self.py)?;
        }
        Ok(set.into_any())
    }

    fn items<T: IntoValue + Send + 'static>(self, items: Items<T>) -> Result<Obj<'py>> {
        RustIterator::create(self.py, items, self.class)
    }

    fn async_items<T: IntoValue + Send + 'static>(self, items: ItemStream<T>) -> Result<Obj<'py>> {
        RustAsyncIterator::create(self.py, SharedStream::new(items), self.class)
    }

    fn tuple<const N: usize>(self, items: [Obj<'py>; N]) -> Result<Obj<'py>> {
        new_tuple(self.py, &items).map(Bound::into_any)
    }

    fn map(self, entries: impl Iterator<Item = Result<[Obj<'py>; 2]>>) -> Result<Obj<'py>> {
        let dict = new_dict(self.py)?;
        for (index, entry) in entries.enumerate() {
            memory::pace(index)?;
            let [key, value] = entry?;
            dict.set_item(key, value).or_error(self.py)?;
        }
        Ok(dict.into_any())
    }
}
