//! What the conversions of one call have in common.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use dlbridge_core::internal::{Read, Scratch};
use dlbridge_core::{Device, FromValue, Function, Stream, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{Borrowed, ffi};

use super::{PySource, TensorClass};
use crate::Obj;
use crate::call::callback::PythonCallee;
use crate::runtime::StrongRef;
use crate::wrapper::Kept;

/// The state of one call from Python, or of reading one callback's result.
pub(crate) struct Frame<'a> {
    py: Python<'a>,
    scratch: &'a Scratch,
    /// The class of the first tensor, which the scratch space or its static nature keeps alive.
    tensor_class: Cell<*mut ffi::PyObject>,
    /// The frame is part of a call in progress, whose streams hold.
    continues_call: Cell<bool>,
    rare: Cell<Option<&'a RareState>>,
}

/// What few calls need, and the rest should not pay for.
#[derive(Default)]
struct RareState {
    /// Callbacks that came before the first tensor, and wait for its class.
    waiting: RefCell<Vec<Function>>,
    streams: RefCell<Vec<(Device, Stream)>>,
    /// Containers by address, each with the object, so that the address is not reused.
    converted: RefCell<HashMap<usize, (StrongRef, Value)>>,
    /// A second reference to each moved value, until the call is sure to happen.
    moved: RefCell<Vec<Kept>>,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn with<R>(py: Python<'_>, body: impl for<'f> FnOnce(&'f Frame<'f>) -> R) -> R {
        Scratch::with(|scratch| {
            body(&Frame {
                py,
                scratch,
                tensor_class: Cell::new(std::ptr::null_mut()),
                continues_call: Cell::new(false),
                rare: Cell::new(None),
            })
        })
    }

    #[inline(always)]
    pub fn py(&self) -> Python<'a> {
        self.py
    }

    #[inline(always)]
    pub fn scratch(&self) -> &'a Scratch {
        self.scratch
    }

    /// Converts `object` to an owned Rust type.
    #[inline]
    pub fn read<T: FromValue<'a>>(&'a self, object: &Obj<'_>) -> Read<T> {
        T::from_value(&PySource::temporary(object.as_unbound().bind(self.py), self, 0))
    }

    /// Keeps `object` alive until the frame ends.
    #[inline]
    pub fn keep(&self, object: &Obj<'_>) -> &'a Obj<'a> {
        /// Needs no check for the GIL when dropped, since a frame ends where it began.
        struct Kept(std::ptr::NonNull<ffi::PyObject>);
        impl Drop for Kept {
            fn drop(&mut self) {
                // SAFETY: the reference is ours, and the frame's thread is attached.
                unsafe { ffi::Py_DECREF(self.0.as_ptr()) }
            }
        }
        // SAFETY: a `Bound` is transparent over a pointer that is not null.
        unsafe {
            let kept = self
                .scratch
                .keep(Kept(std::ptr::NonNull::new_unchecked(object.clone().into_ptr())));
            &*(&raw const kept.0).cast()
        }
    }

    /// Keeps `value` alive until the frame ends.
    #[inline]
    pub fn keep_value(&self, value: Value) -> &'a ValueRef {
        // SAFETY: a frame ends on the attached thread where it began.
        self.scratch.keep(unsafe { Kept::new(value) }).value()
    }

    /// Sees to it that a failed conversion does not run the destructor of `value` under the GIL.
    pub fn guard_moved(&self, value: &Value) {
        // SAFETY: a frame is only used, and ends, on an attached thread.
        self.rare().moved.borrow_mut().push(unsafe { Kept::new(value.clone()) });
    }

    /// Leaves the moved values to the callee alone, once all arguments are converted.
    #[inline(always)]
    pub fn hand_over(&self) {
        if let Some(rare) = self.rare.get() {
            rare.moved.take();
        }
    }

    fn rare(&self) -> &'a RareState {
        let rare = self.rare.get().unwrap_or_else(|| self.scratch.keep(RareState::default()));
        self.rare.set(Some(rare));
        rare
    }

    /// The class of the call's first tensor so far.
    #[inline(always)]
    pub fn tensor_class(&self) -> TensorClass<'a, 'a> {
        // SAFETY: only classes that outlive the frame are stored.
        unsafe {
            Borrowed::from_ptr_or_opt(self.py, self.tensor_class.get())
                .map(|class| class.cast_unchecked())
        }
    }

    /// Records the class of a tensor argument, if it is the first.
    #[inline(always)]
    pub fn note_tensor_class(&self, class: TensorClass<'_, '_>) {
        if self.tensor_class.get().is_null()
            && let Some(class) = class
        {
            // SAFETY: it is the same object.
            self.note_lasting_tensor_class(
                unsafe { self.keep(&class).cast_unchecked() }.as_borrowed(),
            );
        }
    }

    /// Like [`Frame::note_tensor_class`], for a class that outlives the frame.
    #[inline(always)]
    pub fn note_lasting_tensor_class(&self, class: Borrowed<'a, '_, PyType>) {
        if self.tensor_class.get().is_null() {
            self.tensor_class.set(class.as_ptr());
            if let Some(rare) = self.rare.get() {
                rare.tell_waiting(self.tensor_class());
            }
        }
    }

    /// Makes this the frame of a callback's result: the caller's streams go on.
    #[inline]
    pub fn continue_call(&self) {
        self.continues_call.set(true);
    }

    /// A function that calls `callable` with tensors of this call's class.
    pub fn callback(&self, callable: &Obj<'_>, origin: &Obj<'_>) -> Function {
        let function = PythonCallee::function(callable, Some(origin), self.tensor_class());
        if self.tensor_class().is_none() {
            self.rare().waiting.borrow_mut().push(function.clone());
        }
        function
    }

    /// The call's stream on `device`. The first tensor there decides, by proposing its own.
    ///
    /// It is the thread's current stream until the frame ends.
    pub fn agree_on_stream(&self, device: Device, proposed: Stream) -> Stream {
        let rare = self.rare();
        let agreed =
            rare.streams.borrow().iter().find(|entry| entry.0 == device).map(|entry| entry.1);
        let inherited = || Stream::entered(device).filter(|_| self.continues_call.get());
        agreed.or_else(inherited).unwrap_or_else(|| {
            rare.streams.borrow_mut().push((device, proposed));
            self.scratch.keep(proposed.enter(device));
            proposed
        })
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
        let replaced = converted
            .borrow_mut()
            .insert(address, (StrongRef::new(container.clone()), value.clone()));
        drop(replaced);
        Ok(value)
    }
}

impl RareState {
    #[cold]
    fn tell_waiting(&self, class: TensorClass<'_, '_>) {
        self.waiting
            .take()
            .iter()
            .filter_map(PythonCallee::of)
            .for_each(|callback| callback.adopt_class(class));
    }
}
