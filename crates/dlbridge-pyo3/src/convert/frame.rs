//! What the conversions of one call have in common.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use dlbridge_core::for_python::{CurrentGpu, Read, Scratch, Unpacked, memory};
use dlbridge_core::{
    Device, FromValue, Function, Result, Stream, StreamGuard, TensorRef, Value, ValueRef,
};
use pyo3::Borrowed;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::PySource;
use crate::call::PythonCallee;
use crate::cpython::Arguments;
use crate::runtime::borrowed::{self, Anchorable, Listing};
use crate::runtime::{
    AttachedScratch, HeldObject, StrongRef, release_value, with_python_even_at_exit,
};
use crate::tensor::fast_path;
use crate::{Obj, TensorClass};

/// The state of one call from Python, or of reading one callback's result.
pub(crate) struct Frame<'a> {
    scratch: AttachedScratch<'a>,
    /// The class of the first tensor.
    tensor_class: Cell<TensorClass<'a, 'a>>,
    /// The frame reads a callback's result, so the streams of the enclosing call still apply.
    continues_call: bool,
    /// The values are for another library, so `tvm_ffi`'s conversion protocols apply.
    is_for_foreign: Cell<bool>,
    /// Those of a call from Python.
    arguments: Option<Arguments<'a>>,
    /// One of them may be an array that was borrowed with no care for its memory.
    has_unlisted: Cell<bool>,
    listing: Listing,
    /// The elements of the tensors that were read so far.
    elements: Cell<usize>,
    rare: Cell<Option<&'a RareState>>,
}

/// Gives what native code is to call in place of a Python callable.
pub(crate) type WrapCallback = for<'py> fn(&Obj<'py>) -> Result<Obj<'py>>;

/// What few calls need, and the rest should not pay for.
#[derive(Default)]
struct RareState {
    /// Callbacks and unconverted objects that came before the first tensor, and wait for its class.
    waiting: RefCell<Vec<Value>>,
    wrap_callback: Cell<Option<WrapCallback>>,
    streams: RefCell<Vec<(Device, Stream)>>,
    /// They make those streams current, if the scratch space lasts too long to keep them.
    entered: RefCell<Vec<StreamGuard>>,
    /// The containers converted so far, by address. Each entry keeps its Python object alive, so
    /// that the address is not reused.
    converted: RefCell<HashMap<usize, (StrongRef, Value)>>,
    /// A second reference to each moved value, until the call is sure to happen.
    moved: RefCell<Vec<Value>>,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn with<R>(py: Python<'_>, body: impl for<'f> FnOnce(&'f Frame<'f>) -> R) -> R {
        // This may be one of the package's PyO3 functions, which pass none of our trampolines.
        crate::cpython::thread_exit::guard_attached_thread();
        AttachedScratch::with(
            py,
            #[inline(always)]
            |scratch| body(&Frame::new(scratch, None)),
        )
    }

    /// Like [`Frame::with`], for reading what a callback whose tensors are of `class` has returned.
    #[inline(always)]
    pub fn for_result<R>(
        py: Python<'_>,
        class: TensorClass<'_, '_>,
        body: impl for<'f> FnOnce(&'f Frame<'f>) -> R,
    ) -> R {
        crate::cpython::thread_exit::guard_attached_thread();
        AttachedScratch::with(
            py,
            #[inline(always)]
            |scratch| {
                let frame = Frame { continues_call: true, ..Frame::new(scratch, None) };
                frame.note_tensor_class(class);
                body(&frame)
            },
        )
    }

    #[inline(always)]
    pub fn new(scratch: AttachedScratch<'a>, arguments: Option<Arguments<'a>>) -> Self {
        Self {
            scratch,
            tensor_class: Cell::new(None),
            continues_call: false,
            is_for_foreign: Cell::new(false),
            arguments,
            has_unlisted: Cell::new(false),
            listing: Listing::new(scratch),
            elements: Cell::new(0),
            rare: Cell::new(None),
        }
    }

    #[inline(always)]
    pub fn py(&self) -> Python<'a> {
        self.scratch.py()
    }

    #[inline(always)]
    pub fn scratch(&self) -> &'a Scratch {
        self.scratch.scratch()
    }

    /// Converts `object` to an owned Rust type.
    #[inline]
    pub fn read<T: FromValue<'a>>(&'a self, object: &Obj<'_>) -> Read<T> {
        T::from_value(&self.source_of(object))
    }

    /// Like [`Frame::read`], with the type's fast path inlined.
    #[inline(always)]
    pub fn read_quickly<T: FromValue<'a>>(&'a self, object: &Obj<'_>) -> Read<T> {
        match T::read_quickly(&self.source_of(object)) {
            Some(value) => Ok(value),
            None => self.read(object),
        }
    }

    #[inline(always)]
    fn source_of<'o>(&'a self, object: &'o Obj<'_>) -> PySource<'o, 'a> {
        PySource::temporary(object.as_unbound().bind(self.py()), self, 0)
    }

    /// Keeps `object` alive until the frame ends.
    #[inline]
    pub fn keep(&self, object: &Obj<'_>) -> &'a Obj<'a> {
        self.scratch.keep(object)
    }

    /// Keeps the memory that `tensor` has now alive through any Python that runs in this frame.
    #[inline]
    pub fn keep_memory<F: Anchorable>(&self, tensor: &'a Obj<'a>) -> Result<()> {
        self.listing.add::<F>(tensor, self.scratch)
    }

    /// Keeps both `tensor` and its memory, if that can be done without running Python.
    #[inline(always)]
    pub fn try_list<F: Anchorable>(&self, tensor: &Obj<'_>) -> bool {
        !self.scratch().is_lasting() && self.listing.try_keep::<F>(tensor)
    }

    /// Adds the size of a tensor that was read.
    #[inline(always)]
    pub fn count(&self, tensor: &TensorRef) {
        self.elements.update(|so_far| so_far.saturating_add(tensor.len()));
    }

    /// Notes a value that may have tensors of any size.
    pub fn lose_count(&self) {
        self.elements.set(usize::MAX);
    }

    /// Whether the tensors that were read have fewer than `limit` elements in all.
    #[inline(always)]
    pub fn has_fewer_elements_than(&self, limit: usize) -> bool {
        self.elements.get() < limit
    }

    /// Notes that an argument was borrowed without [`Frame::keep_memory`], to save its cost.
    #[inline(always)]
    pub fn note_unlisted(&self) {
        self.has_unlisted.set(true);
    }

    /// Makes up for that once all arguments are read, unless no callback can run. Even listing an
    /// array would be a tenth of the call.
    #[inline(always)]
    pub fn list_for_callbacks(&self) {
        if self.has_unlisted.get() && borrowed::callbacks::exist() {
            // This fails only if the list is full and memory is short too.
            let _ = self.list_unlisted();
        }
    }

    #[inline(never)]
    fn list_unlisted(&self) -> Result<()> {
        let arguments = self.arguments.filter(|_| self.has_unlisted.take());
        arguments.map_or(Ok(()), |arguments| fast_path::keep_arrays(arguments.values(), self))
    }

    /// Precedes handing Rust a Python object, which it may call while it still reads its arguments.
    #[inline]
    pub fn list_before_lending(&self) -> Result<()> {
        if self.has_unlisted.get() { self.list_unlisted() } else { Ok(()) }
    }

    /// Anchors the tensors that were read so far. This must precede any Python that a conversion runs.
    pub fn anchor_all(&self) -> Result<()> {
        self.list_unlisted()?;
        borrowed::anchor_all(self.py())
    }

    /// Like [`Frame::anchor_all`], if converting `object` can run Python code.
    #[inline(always)]
    pub fn anchor_before_converting(&self, object: &Obj<'_>) -> Result<()> {
        let is_due = self.has_unlisted.get() || borrowed::any_unanchored();
        if is_due && borrowed::has_python_methods(object) { self.anchor_all() } else { Ok(()) }
    }

    /// Keeps `value` alive until the frame ends.
    #[inline]
    pub fn keep_value(&self, value: Value) -> &'a ValueRef {
        self.scratch.keep_value(value)
    }

    /// Keeps a second reference to a moved `value`. If a later argument fails to convert, the frame
    /// then drops the value through `release_value`, so that its destructor runs without the GIL.
    pub fn guard_moved(&self, value: &Value) {
        self.rare().moved.borrow_mut().push(value.clone());
    }

    /// Follows the conversion of all arguments. The first GPU among them is current from now on.
    ///
    /// It also drops the references of [`Frame::guard_moved`], so that the callee can be the sole
    /// owner.
    #[inline(always)]
    pub fn hand_over(&self) -> Result<()> {
        self.rare.get().map_or(Ok(()), |rare| rare.hand_over(self.scratch))
    }

    fn rare(&self) -> &'a RareState {
        let rare = self.rare.get().unwrap_or_else(|| self.scratch().keep(RareState::default()));
        self.rare.set(Some(rare));
        rare
    }

    /// The class of the call's first tensor so far.
    #[inline(always)]
    pub fn tensor_class(&self) -> TensorClass<'a, 'a> {
        self.tensor_class.get()
    }

    /// Records the class of a tensor argument, if it is the first.
    #[inline(always)]
    pub fn note_tensor_class(&self, class: TensorClass<'_, '_>) {
        if self.tensor_class.get().is_none()
            && let Some(class) = class
        {
            self.note_lasting_tensor_class(self.scratch.keep(&class).as_borrowed());
        }
    }

    /// Like [`Frame::note_tensor_class`], for a class that outlives the frame.
    #[inline(always)]
    pub fn note_lasting_tensor_class(&self, class: Borrowed<'a, 'a, PyType>) {
        if self.tensor_class.get().is_none() {
            self.tensor_class.set(Some(class));
            if let Some(rare) = self.rare.get() {
                rare.tell_waiting(self.tensor_class());
            }
        }
    }

    pub fn continues_call(&self) -> bool {
        self.continues_call
    }

    pub fn convert_for_foreign(&self) {
        self.is_for_foreign.set(true);
    }

    pub fn is_for_foreign(&self) -> bool {
        self.is_for_foreign.get()
    }

    /// A function that calls `callable` with tensors of this call's class.
    pub fn callback(
        &self,
        callable: &Obj<'_>,
        origin: &Obj<'_>,
        replaces: Option<&Function>,
    ) -> Result<Function> {
        self.list_before_lending()?;
        let function =
            PythonCallee::function(callable, Some(origin), self.tensor_class(), replaces)?;
        if self.tensor_class().is_none() {
            memory::push(&mut self.rare().waiting.borrow_mut(), function.clone().into())?;
        }
        Ok(function)
    }

    /// Has each callable among the arguments go through `wrap`.
    pub fn wrap_callbacks(&self, wrap: WrapCallback) {
        self.rare().wrap_callback.set(Some(wrap));
    }

    /// What [`Frame::wrap_callbacks`] has asked to be called in place of `callable`, if anything.
    pub fn wrapped_callback<'py>(&self, callable: &Obj<'py>) -> Result<Option<Obj<'py>>> {
        let wrap = self.rare.get().and_then(|rare| rare.wrap_callback.get());
        wrap.map(|wrap| wrap(callable)).transpose()
    }

    /// A value that carries `object` as it is. Its methods get tensors of this call's class.
    pub fn unconverted(&self, object: &Obj<'_>) -> Result<Value> {
        self.list_before_lending()?;
        let value = HeldObject::unconverted(object.clone());
        match self.tensor_class() {
            None if self.continues_call() => {}
            None => memory::push(&mut self.rare().waiting.borrow_mut(), value.clone())?,
            class => adopt_class(&value, class),
        }
        Ok(value)
    }

    /// The call's stream on `device`. The first tensor there decides, by proposing its own.
    ///
    /// It is the thread's current stream until the frame ends.
    pub fn agree_on_stream(&self, device: Device, proposed: Stream) -> Stream {
        let rare = self.rare();
        let agreed = rare.streams.borrow().iter().find(|it| it.0.is_with(device)).map(|it| it.1);
        let inherited = || Stream::entered(device).filter(|_| self.continues_call);
        agreed.or_else(inherited).unwrap_or_else(|| {
            rare.streams.borrow_mut().push((device, proposed));
            match self.scratch().is_lasting() {
                true => rare.entered.borrow_mut().push(proposed.enter(device)),
                false => _ = self.scratch().keep(proposed.enter(device)),
            }
            proposed
        })
    }

    /// The streams of an async function, which stop being this thread's current ones.
    pub fn leave_streams(&self) -> Vec<(Device, Stream)> {
        let Some(rare) = self.rare.get() else { return Vec::new() };
        rare.entered.take();
        rare.streams.take()
    }

    /// Converts a container once, however often it occurs. Otherwise `x = [x, x]`, repeated, would
    /// take exponential time.
    pub fn convert_once(
        &self,
        container: &Obj<'_>,
        convert: impl FnOnce() -> Read<Value>,
    ) -> Read<Value> {
        let (converted, address) = (&self.rare().converted, container.as_ptr().addr());
        if let Some((_, value)) = converted.borrow().get(&address) {
            return Ok(value.clone());
        }
        let value = convert()?;
        let entry = (StrongRef::new(container.clone()), value.clone());
        let replaced = memory::insert(&mut converted.borrow_mut(), address, entry)?;
        drop(replaced);
        Ok(value)
    }
}

impl Drop for RareState {
    fn drop(&mut self) {
        if !self.moved.get_mut().is_empty() {
            // A frame ends with the GIL, so this cannot be refused.
            let _ = with_python_even_at_exit(|py| self.release_moved(py));
        }
    }
}

impl RareState {
    #[cold]
    fn hand_over(&self, scratch: AttachedScratch<'_>) -> Result<()> {
        // An async function makes it current for each poll instead.
        if !scratch.scratch().is_lasting()
            && let Some(gpu) = CurrentGpu::first_of(self.streams.borrow().iter().map(|it| it.0))?
        {
            scratch.scratch().keep(gpu);
        }
        self.release_moved(scratch.py());
        Ok(())
    }

    #[cold]
    fn release_moved(&self, py: Python<'_>) {
        self.moved.take().into_iter().for_each(|value| release_value(py, value));
    }

    #[cold]
    fn tell_waiting(&self, class: TensorClass<'_, '_>) {
        self.waiting.take().iter().for_each(|value| adopt_class(value, class));
    }
}

/// Gives a callback or an unconverted object its tensor class.
fn adopt_class(value: &ValueRef, class: TensorClass<'_, '_>) {
    if let Unpacked::Function(function) = value.unpack() {
        PythonCallee::of(function).inspect(|callback| callback.adopt_class(class));
    } else if let Some((held, class)) = HeldObject::of(value).zip(class) {
        held.tensor_class.set(class.to_owned());
    }
}
