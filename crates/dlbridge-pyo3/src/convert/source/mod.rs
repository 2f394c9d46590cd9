//! Reads Python objects straight into Rust types.

mod containers;
mod tensors;

use std::cell::Cell;
use std::path::PathBuf;

use dlbridge_core::for_python::{
    Equivalent, LentInstance, MAX_DEPTH, MappingKind, Read, Reader, Scratch, Unnameable,
    lend_instance, memory, too_deep,
};
use dlbridge_core::{
    DataType, FromValue, Function, Result, Source, Tensor, TensorRef, Value, ValueRef,
};
use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyFloat, PyString};

#[cfg(feature = "package")]
pub(super) use self::containers::DictItems;
pub(super) use self::containers::Found;
use super::{Frame, Route, type_name};
use crate::classes::inheritance;
use crate::cpython::{OrError, class_of, exact_int, optional_attribute, utf8};
use crate::runtime::check_stack;
use crate::tensor::frameworks::{dtypes, torch};
use crate::{Obj, wrapper};

/// The [`Source`] of a Python object that lives for `'o`, in a frame that lives for `'a`.
pub(crate) struct PySource<'o, 'a> {
    object: &'o Obj<'a>,
    /// The object again, once it is known to live as long as the frame.
    kept: Cell<Option<&'a Obj<'a>>>,
    /// Its erased form, once that is made. Making it can consume the object, as with a capsule.
    erased: Cell<Option<&'a ValueRef>>,
    frame: &'a Frame<'a>,
    /// What the object was found in.
    outer: Option<&'o Outer<'o>>,
    depth: usize,
    is_argument: bool,
    /// The call may keep the GIL for small tensors. If not, the fast path saves counting them.
    size_matters: bool,
}

/// One of the objects on the way from an argument to a part of it.
struct Outer<'o> {
    address: usize,
    next: Option<&'o Outer<'o>>,
}

impl<'a> PySource<'a, 'a> {
    /// Reads an argument, which its caller keeps alive.
    #[inline(always)]
    pub fn argument(object: &'a Obj<'a>, frame: &'a Frame<'a>, size_matters: bool) -> Self {
        Self {
            kept: Cell::new(Some(object)),
            is_argument: true,
            size_matters,
            ..Self::temporary(object, frame, 0)
        }
    }
}

impl<'o, 'a> PySource<'o, 'a> {
    /// Reads an object that may go away, such as an element of a list that another thread changes.
    #[inline(always)]
    pub fn temporary(object: &'o Obj<'a>, frame: &'a Frame<'a>, depth: usize) -> Self {
        let (kept, erased) = Default::default();
        Self {
            object,
            kept,
            erased,
            frame,
            outer: None,
            depth,
            is_argument: false,
            size_matters: true,
        }
    }

    pub(super) fn object(&self) -> &'o Obj<'a> {
        self.object
    }

    pub(super) fn frame(&self) -> &'a Frame<'a> {
        self.frame
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// How the object is converted. That may run its Python code, so earlier tensors are anchored.
    #[inline]
    pub(super) fn route(&self) -> Result<&'static Route> {
        let route = Route::of(self.object)?;
        if !std::ptr::eq(route, &torch::TENSOR.route) {
            self.frame.anchor_before_converting(self.object)?;
        }
        Ok(route)
    }

    #[inline(always)]
    fn kept(&self) -> &'a Obj<'a> {
        self.kept.get().unwrap_or_else(|| {
            let kept = self.frame.keep(self.object);
            self.kept.set(Some(kept));
            kept
        })
    }

    #[inline(always)]
    pub(super) fn child<T: FromValue<'a>>(&self, object: &Obj<'a>) -> Read<T> {
        self.with_child(
            object,
            #[inline(always)]
            |child| match T::read_quickly(child) {
                Some(value) => Ok(value),
                None => T::from_value(child),
            },
        )
    }

    #[inline(always)]
    pub(super) fn with_child<R>(
        &self,
        object: &Obj<'a>,
        read: impl FnOnce(&PySource<'_, 'a>) -> Read<R>,
    ) -> Read<R> {
        if self.depth >= 8 {
            self.check_depth()?;
        }
        let outer = Some(&Outer { address: self.object.as_ptr().addr(), next: self.outer });
        read(&PySource { outer, ..PySource::temporary(object, self.frame, self.depth + 1) })
    }

    /// The limit on depth would end a cycle too, but only after converting it 256 times over.
    #[inline]
    pub(super) fn check_not_within_itself(&self) -> Read<()> {
        let mut outers = std::iter::successors(self.outer, |outer| outer.next);
        if outers.any(|outer| outer.address == self.object.as_ptr().addr()) {
            return Err(too_deep());
        }
        Ok(())
    }

    #[cold]
    fn check_depth(&self) -> Read<()> {
        if self.depth >= MAX_DEPTH { Err(too_deep()) } else { Ok(check_stack()?) }
    }

    /// A reader of the erased form, if the object is one of ours or has been converted already.
    pub(super) fn native(&self) -> Read<Option<Reader<'a>>> {
        let is_native = self.erased.get().is_some()
            || matches!(self.route()?, Route::Wrapper | Route::Moved | Route::Foreign(_));
        is_native.then(|| Ok(Reader::new(self.value_ref()?, self.frame.scratch()))).transpose()
    }

    /// Any object that Python can call, such as an instance of a Rust class with `__call__`.
    fn any_callable(&self) -> Read<Option<Function>> {
        Ok(self.object.is_callable().then(|| self.callable()).transpose()?)
    }

    #[cold]
    fn native_str(&self) -> Read<Option<&'a str>> {
        self.native()?.map_or(Ok(None), |reader| reader.str())
    }
}

/// A cast that fails makes an error, which takes a reference to the class.
#[inline(always)]
fn exactly<'o, 'a, T: PyTypeInfo>(object: &'o Obj<'a>) -> Option<&'o Bound<'a, T>> {
    object.is_exact_instance_of::<T>().then(|| object.cast_exact().ok())?
}

impl<'a> Source<'a> for PySource<'_, 'a> {
    fn type_name(&self) -> String {
        inheritance::describe_if_empty(self.object)
            .unwrap_or_else(|| type_name(&class_of(self.object)))
    }

    #[inline(always)]
    fn is_none(&self) -> bool {
        self.object.is_none()
    }

    #[inline(always)]
    fn quick_bool(&self) -> Option<bool> {
        exactly::<PyBool>(self.object).map(PyBoolMethods::is_true)
    }

    #[inline(always)]
    fn quick_int(&self) -> Option<i64> {
        exact_int(self.object)
    }

    #[inline(always)]
    fn quick_float(&self) -> Option<f64> {
        exactly::<PyFloat>(self.object).map(PyFloatMethods::value)
    }

    #[inline(always)]
    fn quick_str(&self) -> Option<&'a str> {
        exactly::<PyString>(self.object)?;
        utf8(exactly(self.kept())?).ok()
    }

    #[inline(always)]
    fn quick_tensor(
        &self,
        dtype: DataType,
        rank: Option<usize>,
        _: Unnameable,
    ) -> Option<(&'a TensorRef, &'a Scratch)> {
        self.borrow_quickly(dtype, rank)
    }

    #[inline]
    fn quick_instance(&self) -> Option<LentInstance<'a>> {
        lend_instance(wrapper::object_of(self.kept.get()?)?)
    }

    #[inline(always)]
    fn str(&self) -> Read<Option<&'a str>> {
        if !self.object.is_instance_of::<PyString>() {
            return self.native_str();
        }
        Ok(self.kept().cast().ok().map(utf8).transpose()?)
    }

    fn bytes(&self) -> Read<Option<&'a [u8]>> {
        // A bytearray can change under us, so it is copied.
        if self.object.is_instance_of::<PyByteArray>() {
            return Reader::new(self.value_ref()?, self.frame.scratch()).bytes();
        }
        match self.kept().cast::<PyBytes>() {
            Ok(bytes) => Ok(Some(bytes.as_bytes())),
            Err(_) => self.native()?.map_or(Ok(None), |reader| reader.bytes()),
        }
    }

    fn path(&self) -> Read<Option<PathBuf>> {
        let (object, py) = (self.object, self.frame.py());
        self.frame.anchor_before_converting(object)?;
        let is_text = object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>();
        if !is_text && optional_attribute(object, "__fspath__")?.is_none() {
            return self.native()?.map_or(Ok(None), |reader| reader.path());
        }
        let text =
            py.import("os").and_then(|os| os.call_method1("fsdecode", (object,))).or_error(py)?;
        // PyO3 encodes the text and copies that, and cannot report a lack of memory for either.
        memory::make_room_for::<[u8; 8]>(text.len().or_error(py)?)?;
        Ok(Some(text.extract::<std::ffi::OsString>().or_error(py)?.into()))
    }

    fn scalar_type(&self) -> Read<Option<DataType>> {
        Ok(dtypes::of(self.object)?)
    }

    #[inline(always)]
    fn tensor_ref(&self) -> Read<Option<&'a TensorRef>> {
        self.borrow_tensor(false)
    }

    #[inline(always)]
    fn tensor_to_read(&self) -> Read<Option<&'a TensorRef>> {
        self.borrow_tensor(true)
    }

    #[inline]
    fn tensor_to_convert(&self) -> Read<Option<&'a TensorRef>> {
        self.borrow_or_convert()
    }

    fn tensor(&self) -> Read<Option<Tensor>> {
        self.share_tensor()
    }

    fn function(&self) -> Read<Option<Function>> {
        match self.native()? {
            Some(reader) => {
                reader.function()?.map_or_else(|| self.any_callable(), |it| Ok(Some(it)))
            }
            None => self.any_callable(),
        }
    }

    #[inline]
    fn value(&self) -> Read<Value> {
        if let Some(int) = self.quick_int() {
            return Ok(int.into());
        }
        if let Some(float) = self.quick_float() {
            return Ok(float.into());
        }
        self.erased.get().map_or_else(|| self.convert(), |value| Ok(value.to_value()?))
    }

    fn value_ref(&self) -> Read<&'a ValueRef> {
        if let Some(value) = self.erased.get() {
            return Ok(value);
        }
        let value = self.frame.keep_value(self.convert()?);
        self.erased.set(Some(value));
        Ok(value)
    }

    fn unconverted(&self) -> Read<Value> {
        // An `Option` must see a `None` without asking Python.
        if self.is_none() { Ok(Value::NONE) } else { Ok(self.frame.unconverted(self.object)?) }
    }

    fn keep(&self, value: Value) -> &'a ValueRef {
        self.frame.keep_value(value)
    }

    fn keep_tensor(&self, tensor: Tensor) -> &'a TensorRef {
        self.frame.scratch().keep::<Tensor>(tensor)
    }

    #[inline]
    fn equivalent<T: FromValue<'a>>(&self, wanted: Equivalent) -> Read<Option<T>> {
        self.read_equivalent(wanted)
    }

    #[inline]
    fn scratch(&self, _: Unnameable) -> &'a Scratch {
        self.frame.scratch()
    }

    #[inline(always)]
    fn length(&self) -> Read<Option<usize>> {
        self.sequence_length()
    }

    #[inline(always)]
    fn element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        match crate::cpython::item(self.object, index) {
            Some(item) => self.child(&item),
            None => self.native_element(index),
        }
    }

    #[inline(always)]
    fn leading_ints<T: FromValue<'a>>(&self, items: &mut Vec<T>) {
        crate::cpython::extend_with_ints(self.object, items, dlbridge_core::for_python::plain_int);
    }

    fn entries<K: FromValue<'a>, V: FromValue<'a>>(
        &self,
        visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        self.visit_entries(visit)
    }

    fn mapping_kind(&self) -> Read<MappingKind> {
        self.kind_of_mapping()
    }

    fn entry<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        self.find_entry(name)?.map(|entry| self.child(&entry)).transpose()
    }

    fn field<T: FromValue<'a>>(&self, name: &str) -> Read<Option<T>> {
        match self.find_field(name)? {
            Found::Builtin(field) => field.map(|field| self.child(&field)).transpose(),
            Found::Native(reader) => reader.field(name),
        }
    }
}
