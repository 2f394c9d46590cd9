//! The storage of arrays and lists.
//!
//! The ABI's cell is the only record of the elements, because C++ callers edit it in place.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use dlbridge_abi::call::{SeqCell, type_index};

use super::fork::with_lock;
use super::nesting::{drop_values, info_around, mutable};
use crate::error::memory;
use crate::object::{Object, ObjectInfo, Role};
use crate::sys::c_types::slice_or_empty;
use crate::sys::lock::SpinLock;
use crate::{Array, Error, List, Result, Value};

/// A growable run of owned values.
#[repr(transparent)]
pub(super) struct Buffer(SeqCell);

unsafe extern "C" fn free(data: *mut c_void) {
    // SAFETY: the cell pairs this deleter with null or memory from `malloc`. C++ keeps the deleter
    // when it grows a list with `operator new`, which is `malloc` in every standard library.
    unsafe { libc::free(data) }
}

impl Buffer {
    pub const fn new() -> Self {
        // C++ calls the deleter unchecked when it grows a list, even an empty one.
        Self(SeqCell { data: ptr::null_mut(), size: 0, capacity: 0, data_deleter: Some(free) })
    }

    pub fn collect(values: impl Iterator<Item = Result<Value>>) -> Result<Self> {
        let mut buffer = Self::new();
        buffer.reserve(values.size_hint().0)?;
        for value in values {
            memory::pace(buffer.len())?;
            let value = value?;
            buffer.reserve(1)?;
            buffer.insert(buffer.len(), value);
        }
        Ok(buffer)
    }

    fn len(&self) -> usize {
        self.0.size as usize
    }

    pub fn as_slice(&self) -> &[Value] {
        // SAFETY: the cell owns `size` values.
        unsafe { slice_or_empty(self.0.data.cast(), self.len()) }
    }

    pub fn as_mut_slice(&mut self) -> &mut [Value] {
        match self.len() {
            0 => &mut [],
            // SAFETY: the cell owns `size` values.
            len => unsafe { std::slice::from_raw_parts_mut(self.0.data.cast(), len) },
        }
    }

    #[inline]
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = self.len().saturating_add(more);
        if needed <= self.0.capacity as usize { Ok(()) } else { self.grow(needed) }
    }

    fn grow(&mut self, needed: usize) -> Result<()> {
        let capacity = needed.max(2 * self.len());
        memory::make_room_for::<Value>(capacity)?;
        // SAFETY: the values move to a new block that fits them, and the old block is freed in
        // the way that the cell asks for.
        unsafe {
            let data = libc::malloc(capacity.saturating_mul(size_of::<Value>())).cast::<Value>();
            if data.is_null() {
                return Err(Error::new("MemoryError", format!("no memory for {needed} values")));
            }
            ptr::copy_nonoverlapping(self.as_slice().as_ptr(), data, self.len());
            if let Some(deleter) = self.0.data_deleter.replace(free) {
                deleter(self.0.data.cast());
            }
            (self.0.data, self.0.capacity) = (data.cast(), capacity as i64);
        }
        Ok(())
    }

    /// There must be room; see [`Buffer::reserve`].
    #[inline]
    pub fn insert(&mut self, index: usize, value: Value) {
        assert!(index <= self.len() && self.0.size < self.0.capacity);
        // SAFETY: the assertion keeps the shifted values within the block.
        unsafe {
            let place = self.0.data.add(index);
            ptr::copy(place, place.add(1), self.len() - index);
            place.cast::<Value>().write(value);
        }
        self.0.size += 1;
    }

    /// Replaces the values in `range` with those of `other`, which gets the replaced ones. The
    /// range is cut to fit.
    pub fn exchange(&mut self, range: Range<usize>, other: &mut Self) -> Result<()> {
        let end = range.end.min(self.len());
        let start = range.start.min(end);
        if (start, end) == (0, self.len()) {
            std::mem::swap(self, other);
            return Ok(());
        }
        let (leaving, coming) = (end - start, other.len());
        self.reserve(coming.saturating_sub(leaving))?;
        other.reserve(leaving.saturating_sub(coming))?;
        let common = leaving.min(coming);
        self.as_mut_slice()[start..][..common].swap_with_slice(&mut other.as_mut_slice()[..common]);
        if coming > leaving {
            self.take_from(end, other, common..coming);
        } else {
            other.take_from(common, self, start + common..end);
        }
        Ok(())
    }

    /// Moves the values in `range` of `source` before `index`. There must be room.
    fn take_from(&mut self, index: usize, source: &mut Self, range: Range<usize>) {
        for moved in &mut source.as_mut_slice()[range.clone()] {
            self.insert(self.len(), std::mem::take(moved));
        }
        self.as_mut_slice()[index..].rotate_right(range.len());
        source.as_mut_slice()[range.start..].rotate_left(range.len());
        // The values that fall off the end are the `None`s that `take` left.
        source.0.size -= range.len() as i64;
    }

    pub fn remove(&mut self, index: usize) -> Option<Value> {
        let after = self.len().checked_sub(index)?.checked_sub(1)?;
        self.0.size -= 1;
        // SAFETY: `index` was in range; its value is moved out and the gap is closed.
        unsafe {
            let place = self.0.data.add(index);
            let value = Value::steal(place.read());
            ptr::copy(place.add(1), place, after);
            Some(value)
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        drop_values(self.as_mut_slice().iter_mut().map(std::mem::take));
        if let Some(deleter) = self.0.data_deleter {
            // SAFETY: the deleter belongs to the block, which holds nothing more.
            unsafe { deleter(self.0.data.cast()) }
        }
    }
}

#[repr(C)]
pub(crate) struct ListHead {
    buffer: UnsafeCell<Buffer>,
    lock: SpinLock,
}

impl Array {
    pub(super) fn from_buffer(buffer: Buffer, role: Role) -> Result<Self> {
        let info = ObjectInfo { role, ..ObjectInfo::plain(type_index::ARRAY) };
        let info = info_around(info, buffer.as_slice().iter())?;
        // SAFETY: a buffer is the cell of an array, and holds values, which are `Send + Sync`.
        Ok(Self(unsafe { Object::build(info, 0, |_| buffer) }))
    }

    pub(super) fn buffer(&self) -> &Buffer {
        // SAFETY: every array has the cell, and does not change while it is shared.
        unsafe { self.0.body() }
    }
}

impl List {
    pub(super) fn from_buffer(buffer: Buffer) -> Self {
        let head = ListHead { buffer: buffer.into(), lock: SpinLock::new() };
        Self(Object::new(mutable(ObjectInfo::plain(type_index::LIST)), head, ()))
    }

    /// Runs `section` under the list's lock. It must not drop the last reference to a value.
    pub(super) fn locked<R>(&self, section: impl FnOnce(&mut Buffer) -> R) -> R {
        let Some(head) = self.0.downcast::<ListHead>() else {
            // SAFETY: every list has the cell, and the lock keeps our other threads out of it.
            return crate::tvm::exclusively(|| section(unsafe { &mut *self.0.body_ptr() }));
        };
        // SAFETY: the lock makes this the only reference.
        with_lock(&head.lock, || section(unsafe { &mut *head.buffer.get() }))
    }
}

impl AsRef<[Value]> for Buffer {
    fn as_ref(&self) -> &[Value] {
        self.as_slice()
    }
}
