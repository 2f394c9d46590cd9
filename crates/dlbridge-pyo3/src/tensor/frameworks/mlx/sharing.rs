//! Gives an array memory that no other array of MLX has.
//!
//! A function that takes a `Tensor` may only mean to read it, while other threads read it too. So
//! an array is left alone unless it shares its memory. Only MLX's C++ reference counts tell that.
//! Their places are private, so they are found and proved at first use.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};

use dlbridge_core::Result;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PySet;

use crate::Obj;
use crate::cpython::{OrError, call, call_method};
use crate::tensor::frameworks::{get_or_load, lookup};
use crate::tensor::tuned_routes_allowed;

/// Moves the evaluated `array` to a copy of its memory if that is shared.
///
/// It returns a new object that can be weakly referenced. If the array has moved, that object
/// holds the old memory, which another thread may still be looking at.
pub(super) fn unshare<'py>(array: &Obj<'py>) -> Result<Obj<'py>> {
    static LAYOUT: PyOnceLock<Option<Layout>> = PyOnceLock::new();
    let py = array.py();
    let class = lookup(py, "mlx.core", "array")?;
    if let Some(layout) = get_or_load(py, &LAYOUT, Layout::find)?
        && let Some(instance) = Instance::of(array)
    {
        if !layout.is_shared(instance) {
            return Ok(PySet::empty(py).or_error(py)?.into_any());
        }
        let before = instance.description();
        let copy = evaluated(call(&class, &[array])?)?;
        if let Some(other) = Instance::of(&copy) {
            // Evaluation releases the GIL, and what another thread has assigned meanwhile stays.
            if instance.description() == before {
                instance.swap(other);
            }
            return Ok(copy);
        }
    }
    // The portable way is `array[...] = mx.array(array)`. MLX hands memory that is not shared on
    // to the copy. But the array is lazy for a moment, in which no other thread may use it.
    let (assign, all) = (class.getattr("__setitem__").or_error(py)?, py.Ellipsis().into_bound(py));
    call(&assign, &[array, &all, &call(&class, &[array])?])?;
    Ok(PySet::empty(py).or_error(py)?.into_any())
}

fn evaluated(array: Obj<'_>) -> Result<Obj<'_>> {
    call(&lookup(array.py(), "mlx.core", "eval")?, &[&array]).map(|_| array)
}

/// A `std::shared_ptr`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct SharedPtr {
    target: *const usize,
    control: *const usize,
}

impl SharedPtr {
    /// `make_shared` puts the target right after the counts, which take two or three words.
    fn is_plausible(self) -> bool {
        [2, 3].iter().any(|&words| self.control.wrapping_add(words) == self.target)
            && !self.control.is_null()
    }

    /// The number of owners, or one less, depending on the C++ library.
    ///
    /// # Safety
    /// It must be a live `shared_ptr`.
    unsafe fn count(self) -> i32 {
        // SAFETY: the caller's promise. The count follows the pointer to the virtual table.
        unsafe { (*self.control.add(1).cast::<AtomicI32>()).load(Ordering::Acquire) }
    }
}

/// An `mx.array` as nanobind lays it out. The C++ array is one pointer, to its description.
#[repr(C)]
struct Fields {
    head: PyObject,
    offset: i32,
    state: u32,
    description: SharedPtr,
}

/// An array whose fields are as expected. The GIL guards them, since MLX needs one.
#[derive(Clone, Copy)]
struct Instance<'a>(&'a Obj<'a>);

impl<'a> Instance<'a> {
    fn of(array: &'a Obj<'a>) -> Option<Self> {
        /// The low bits of the state say that the C++ object is constructed and lies inline.
        const READY_AND_INLINE: u32 = 0b110;
        let fields = Self(array).fields();
        // SAFETY: the fields are read only if the object is large enough for them.
        let is_expected = unsafe {
            (*array.get_type_ptr()).tp_basicsize as usize >= size_of::<Fields>()
                && (*fields).offset as usize == std::mem::offset_of!(Fields, description)
                && (*fields).state & 0b111 == READY_AND_INLINE
                && (*fields).description.is_plausible()
        };
        is_expected.then_some(Self(array))
    }

    fn fields(self) -> *mut Fields {
        self.0.as_ptr().cast()
    }

    fn description(self) -> SharedPtr {
        // SAFETY: `of` has checked the fields.
        unsafe { (*self.fields()).description }
    }

    /// # Safety
    /// The description must reach to two words after `word`.
    unsafe fn pointer_at(self, word: usize) -> SharedPtr {
        // SAFETY: the caller's promise.
        unsafe { self.description().target.add(word).cast::<SharedPtr>().read() }
    }

    fn swap(self, other: Self) {
        // SAFETY: each object owns the pointer in its field, and still owns one afterwards.
        unsafe {
            std::ptr::swap(
                &raw mut (*self.fields()).description,
                &raw mut (*other.fields()).description,
            );
        }
    }
}

struct Layout {
    /// The word of a description at which the pointer to the memory's owner is.
    memory_at: usize,
    /// What [`SharedPtr::count`] gives for a sole owner.
    sole: i32,
}

impl Layout {
    /// `None` unless the counts behave as they should for an array, a view of it and a copy.
    #[cold]
    fn find(py: Python<'_>) -> Result<Option<Self>> {
        /// The pointer follows the shape and the strides, which have room for some axes inline.
        const MOST_WORDS: usize = 40;
        if !tuned_routes_allowed() {
            return Ok(None);
        }
        let new = || lookup(py, "mlx.core", "array")?.call1(([0.0, 1.0],)).or_error(py);
        let (lone, base) = (new()?, new()?);
        let view = evaluated(base.call_method1("reshape", (2, 1)).or_error(py)?)?;
        let [Some(lone), Some(base), Some(view)] = [&lone, &base, &view].map(Instance::of) else {
            return Ok(None);
        };
        // SAFETY: `of` has found a live `shared_ptr`. The search ends at the first pointer that an
        // array has in common with its view, which is within the description.
        let layout = unsafe {
            let is_common = |&word: &usize| {
                let pointer = base.pointer_at(word);
                pointer.is_plausible() && pointer == view.pointer_at(word)
            };
            let Some(memory_at) = (0..MOST_WORDS).find(is_common) else { return Ok(None) };
            Self { memory_at, sole: lone.description().count() }
        };
        let sees_views = !layout.is_shared(lone) && layout.is_shared(view);
        let _copy = call_method(lone.0, "__copy__")?;
        Ok((sees_views && layout.is_shared(lone)).then_some(layout))
    }

    /// Copies and expressions share the description, and views only the memory.
    fn is_shared(&self, array: Instance<'_>) -> bool {
        // SAFETY: `find` has seen a `shared_ptr` at this place of a description.
        unsafe {
            let memory = array.pointer_at(self.memory_at);
            array.description().count() != self.sole
                || !memory.is_plausible()
                || memory.count() != self.sole
        }
    }
}
