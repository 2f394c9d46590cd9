//! Reads Python objects straight into Rust types.

use std::cell::Cell;
use std::path::PathBuf;

use dlbridge_core::for_python::{
    Equivalent, LentInstance, MAX_DEPTH, MappingKind, Read, Reader, Scratch, Segment, Unnameable,
    lend_instance, memory, too_deep,
};
use dlbridge_core::{
    DataType, Error, FromValue, Function, Mismatch, Result, Source, Tensor, TensorRef, Value,
    ValueRef,
};
use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use super::equivalent::is_mapping;
use super::{Frame, Route, type_name};
use crate::classes::inheritance;
use crate::cpython::{OrError, class_of, exact_int, new_str, optional_attribute, text_of, utf8};
use crate::error::Fallback;
use crate::runtime::check_stack;
use crate::tensor::frameworks::{dtypes, torch};
use crate::tensor::{Adapter, array_likes, fast_path};
use crate::{Obj, tensor, wrapper};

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

/// Where a part of an object is.
pub(super) enum Found<'a> {
    Builtin(Option<Obj<'a>>),
    /// In a native value, which the core reads.
    Native(Reader<'a>),
}

pub(super) type DictItems<'a> = SmallVec<[(Obj<'a>, Obj<'a>); 16]>;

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

    #[inline(never)]
    fn native_length(&self) -> Read<Option<usize>> {
        self.native()?.map_or(Ok(None), |reader| reader.length())
    }

    #[inline(never)]
    fn native_element<T: FromValue<'a>>(&self, index: usize) -> Read<T> {
        self.native_sequence()?.element(index)
    }

    /// The reader of a sequence in which Python has not found an element.
    pub(super) fn native_sequence(&self) -> Read<Reader<'a>> {
        let shrunk = || Error::value_error("a list shrank while it was being read").into();
        self.native()?.filter(|_| !self.object.is_instance_of::<PyList>()).ok_or_else(shrunk)
    }

    /// Lists the entries of `dict`, since reading a value can run Python, which can change the dict.
    #[inline]
    pub(super) fn snapshot(&self, dict: &Bound<'a, PyDict>, items: &mut DictItems<'a>) -> Read<()> {
        let py = self.frame.py();
        self.check_not_within_itself()?;
        // A subclass such as `OrderedDict` may keep an order of its own.
        if dict.is_exact_instance_of::<PyDict>() {
            reserve(items, dict.len())?;
            with_critical_section(dict, || dict.iter().for_each(|item| items.push(item)));
        } else {
            self.frame.anchor_before_converting(dict)?;
            let pairs = dict.as_mapping().items().or_error(py)?;
            reserve(items, pairs.len())?;
            for item in pairs {
                items.push(item.extract().or_error(py)?);
            }
        }
        Ok(())
    }

    pub(super) fn find_entry(&self, name: &str) -> Read<Option<Obj<'a>>> {
        let (py, key) = (self.frame.py(), new_str(self.frame.py(), name.as_bytes())?);
        self.frame.anchor_before_converting(self.object)?;
        // Asking first keeps a mapping with defaults from making up a value.
        if !self.object.contains(&key).or_error(py)? {
            return Ok(None);
        }
        Ok(Some(self.object.get_item(key).or_error(py)?))
    }

    #[inline]
    pub(super) fn find_field(&self, name: &str) -> Read<Found<'a>> {
        Ok(match self.object.cast::<PyDict>() {
            Ok(dict) => Found::Builtin(dict.get_item(name).or_error(self.frame.py())?),
            Err(_) => match self.native()? {
                Some(reader) => Found::Native(reader),
                None => Found::Builtin(optional_attribute(self.object, name)?),
            },
        })
    }

    #[inline(always)]
    fn borrow_tensor(&self, only_reads: bool) -> Read<Option<&'a TensorRef>> {
        if self.frame.scratch().is_lasting() {
            return self.tensor_ref_by_route(only_reads);
        }
        let object = self.kept();
        let Some(tensor) = fast_path::borrow(object, self.frame)? else {
            return self.tensor_ref_by_route(only_reads);
        };
        self.frame.note_lasting_tensor_class(class_of(object));
        self.frame.count(tensor);
        Ok(Some(tensor))
    }

    #[inline(never)]
    fn tensor_ref_by_route(&self, only_reads: bool) -> Read<Option<&'a TensorRef>> {
        let route = self.route()?;
        // Python runs while an async function does, so that needs a share in the memory.
        if let Route::Tensor(adapter) = route
            && !self.frame.scratch().is_lasting()
            && let Some(tensor) = (adapter.borrow)(self.kept(), self.frame)?
        {
            self.frame.note_tensor_class(Some(class_of(self.object)));
            self.frame.count(tensor);
            return Ok(Some(tensor));
        }
        match route.adapter() {
            Some(adapter) if self.erased.get().is_none() => {
                let import =
                    adapter.import_to_read.filter(|_| only_reads).unwrap_or(adapter.import);
                let adapter = &Adapter { import, ..*adapter };
                let tensor = tensor::import(adapter, self.object, self.frame)?;
                Ok(Some(self.frame.scratch().keep::<Tensor>(tensor)))
            }
            None if route.may_be_array_like() => {
                Ok(array_likes::share(self.object, self.frame)?.map(|it| self.keep_tensor(it)))
            }
            _ => self.native()?.map_or(Ok(None), |reader| reader.tensor_ref()),
        }
    }
}

/// A cast that fails makes an error, which takes a reference to the class.
#[inline(always)]
fn exactly<'o, 'a, T: PyTypeInfo>(object: &'o Obj<'a>) -> Option<&'o Bound<'a, T>> {
    object.is_exact_instance_of::<T>().then(|| object.cast_exact().ok())?
}

fn reserve<A: smallvec::Array>(items: &mut SmallVec<A>, count: usize) -> Result<()> {
    memory::make_room_for::<A::Item>(count).map(|()| items.reserve_exact(count))
}

/// Records that the value of `mismatch` lies under `key`.
#[cold]
fn at_key(mismatch: Mismatch, key: &Obj<'_>) -> Mismatch {
    if mismatch.is_passed_on() {
        return mismatch;
    }
    match key.repr().or_error(key.py()).and_then(|repr| text_of(&repr)).unless_failed(key.py()) {
        Ok(key) => mismatch.at(Segment(format!("[{}]", key.unwrap_or_default()))),
        Err(interrupt) => interrupt.into(),
    }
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
        let argument = self.kept.get().filter(|_| self.is_argument);
        if argument.is_none() && self.frame.scratch().is_lasting() {
            return None;
        }
        let (tensor, class) =
            fast_path::borrow_quickly(self.object, argument, self.frame, dtype, rank)?;
        self.frame.note_lasting_tensor_class(class);
        if self.size_matters {
            self.frame.count(tensor);
        }
        Some((tensor, self.frame.scratch()))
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
        let (object, frame, route) = (self.object, self.frame, self.route()?);
        let converted = match route.adapter() {
            Some(adapter) => match self.tensor_to_read() {
                Err(refusal) => {
                    Some(array_likes::convert_refused(adapter, object, frame, refusal)?)
                }
                outcome => return outcome,
            },
            None => match self.native()? {
                Some(reader) if !route.may_be_array_like() => return reader.tensor_ref(),
                _ => {
                    let converted = array_likes::convert(object, route, frame)?;
                    match &converted {
                        Some(tensor) => frame.count(tensor),
                        // The caller makes a tensor of a sequence, perhaps in another library.
                        None if !matches!(route, Route::Leaf(_)) => frame.lose_count(),
                        None => {}
                    }
                    converted
                }
            },
        };
        Ok(converted.map(|tensor| self.keep_tensor(tensor)))
    }

    fn tensor(&self) -> Read<Option<Tensor>> {
        match self.route()? {
            route if route.may_be_array_like() => array_likes::share(self.object, self.frame),
            _ if self.erased.get().is_some() => {
                self.native()?.map_or(Ok(None), |reader| reader.tensor())
            }
            Route::Wrapper | Route::Moved => Ok(Tensor::take(self.convert()?).ok()),
            route => route
                .adapter()
                .map(|adapter| tensor::import(adapter, self.object, self.frame))
                .transpose(),
        }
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
        if let Ok(list) = self.object.cast::<PyList>() {
            return self.check_not_within_itself().map(|()| Some(list.len()));
        }
        if let Ok(tuple) = self.object.cast::<PyTuple>() {
            return self.check_not_within_itself().map(|()| Some(tuple.len()));
        }
        self.native_length()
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
        mut visit: impl FnMut(K, V) -> Result<()>,
    ) -> Read<bool> {
        let Ok(dict) = self.object.cast::<PyDict>() else {
            return self.native()?.map_or(Ok(false), |reader| reader.entries(visit));
        };
        let mut items = DictItems::new();
        self.snapshot(dict, &mut items)?;
        for (index, (key, value)) in items.iter().enumerate() {
            memory::pace(index)?;
            visit(
                self.child(key).map_err(Mismatch::in_key)?,
                self.child(value).map_err(|mismatch| at_key(mismatch, key))?,
            )?;
        }
        Ok(true)
    }

    fn mapping_kind(&self) -> Read<MappingKind> {
        if self.object.is_instance_of::<PyDict>() {
            return self.check_not_within_itself().map(|()| MappingKind::Dict);
        }
        if let Some(reader) = self.native()? {
            return reader.mapping_kind();
        }
        self.frame.anchor_all()?;
        Ok(if is_mapping(self.object)? { MappingKind::Other } else { MappingKind::None })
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
