//! Reference-counted objects in the layout of the call ABI.
//!
//! An object that dlbridge makes is one allocation: `[private][Prefix][ObjectHeader][body][tail]`.
//! Only the copy that made it reads the private part. The body starts with the cell that the ABI
//! prescribes, and the tail holds data of variable size.
#![allow(unsafe_code)]

#[cfg(test)]
mod tests;
mod typed;

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering, fence};

use dlbridge_abi::call::{
    AllocHeader, DELETE_STRONG, DELETE_WEAK, Deleter, ObjectHeader, type_index,
};

use crate::error::catch_panic;
use crate::process::user_code::run_user_code;
use crate::process::{host, shared};

const STRONG_ONE: u64 = 1;
const WEAK_ONE: u64 = 1 << 32;
const ALIGN: usize = 16;
/// Up to this many bytes, `malloc` and `memset` are faster than `calloc`, which skips the
/// allocator's thread cache.
const SMALL: usize = 1024;

/// What an object is, where its type index does not say. Every copy of dlbridge reads this.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Role(u16);

impl Role {
    /// The type index alone says what the object is.
    pub const PLAIN: Self = Self(0);
    /// An immutable map.
    pub const MAP: Self = Self(1);
    /// A mutable map.
    pub const DICT: Self = Self(2);
    /// An instance of a Rust class.
    pub const INSTANCE: Self = Self(3);
    /// A function that calls Python.
    pub const CALLBACK: Self = Self(4);
    /// The type-erased form of a Python builtin that dlbridge made.
    pub const BUILTIN: Self = Self(5);
    /// A tensor on the memory of another, which its `share` hook gives.
    pub const ALIAS: Self = Self(6);
    /// An object of the host that is converted only when, and as far as, it is read.
    pub const UNCONVERTED: Self = Self(16);
    /// An array that was made of a tuple.
    pub const TUPLE: Self = Self(17);
    /// A tensor that stands for a read-only view among the arguments of a callback.
    pub const VIEWED: Self = Self(18);
    /// A Python object that stands for the instance of a Rust class inside it.
    pub const PROXY: Self = Self(24);
    /// An array on its way to the host that stands for a path, whose text or bytes it holds.
    pub const PATH: Self = Self(40);
    /// Likewise for a time span, whose seconds and nanoseconds it holds.
    pub const TIME_SPAN: Self = Self(41);
    /// Likewise for a set, whose members it holds.
    pub const SET: Self = Self(42);
    /// A function that stands for a task of the host, which is waiting for a future.
    pub const TASK: Self = Self(43);
    /// An opaque object of the host that has a protocol by which other libraries get another value.
    pub const ADAPTABLE: Self = Self(56);
    /// An array on its way to the host that stands for a list of the host's own.
    pub const HOST_LIST: Self = Self(48);
    /// Likewise for a tuple.
    pub const HOST_TUPLE: Self = Self(49);
    /// Likewise for a dict. Each key is followed by its value.
    pub const HOST_DICT: Self = Self(50);
}

/// The facts about an object that are fixed when it is made.
#[derive(Clone, Copy)]
pub(crate) struct ObjectInfo {
    pub type_index: i32,
    pub role: Role,
    /// Dropping the body may run a user's destructor, which may wait for other threads.
    pub may_block: bool,
    /// How deeply containers nest in it, counting itself. It is 0 for anything but a container, and
    /// always 1 for a mutable container.
    pub depth: u16,
    /// It is a container through which a tensor may be reached.
    pub holds_tensors: bool,
}

impl ObjectInfo {
    pub const fn plain(type_index: i32) -> Self {
        Self { type_index, role: Role::PLAIN, may_block: false, depth: 0, holds_tensors: false }
    }
}

/// What every copy of dlbridge finds directly in front of the header.
#[repr(C)]
struct Prefix {
    role: Role,
    depth: u16,
    may_block: bool,
    holds_tensors: AtomicBool,
    wrapper: AtomicPtr<c_void>,
    alloc: AllocHeader,
}

#[repr(C)]
struct Allocation {
    drop_body: unsafe fn(*mut u8),
    size: usize,
    prefix: Prefix,
    header: ObjectHeader,
}

const _: () = assert!(size_of::<Allocation>().is_multiple_of(ALIGN));

/// What a dead object had in its wrapper slot. The host must free it.
#[repr(transparent)]
pub struct OrphanedWrapper(NonNull<c_void>);

impl OrphanedWrapper {
    /// The word that the host had put into the slot.
    pub fn into_raw(self) -> NonNull<c_void> {
        self.0
    }
}

/// A strong reference to an object, which any library may have made.
#[repr(transparent)]
pub struct Object(NonNull<ObjectHeader>);

// SAFETY: the ABI counts references atomically and lets any thread run a deleter. Our own bodies
// are `Send + Sync`, as `Object::build` requires.
unsafe impl Send for Object {}
// SAFETY: as for `Send`.
unsafe impl Sync for Object {}

impl Object {
    /// Makes an object whose body may point at itself or at `tail` bytes behind it.
    ///
    /// `body` gets the header's and the tail's addresses; the tail is 8-byte aligned. The result
    /// is `None` if there is no memory.
    ///
    /// # Safety
    /// The body must start with the cell that the ABI prescribes for `info.type_index`, and be safe
    /// to use and drop on any thread.
    #[inline(always)]
    pub(crate) unsafe fn try_build<B: 'static>(
        info: ObjectInfo,
        tail: usize,
        zeroed: bool,
        body: impl FnOnce(*mut ObjectHeader, *mut u8) -> B,
    ) -> Option<Self> {
        const { assert!(align_of::<B>() <= ALIGN, "box a body that is over-aligned") };
        let tail_offset = size_of::<Allocation>() + size_of::<B>().next_multiple_of(8);
        let size = tail_offset.checked_add(tail)?;
        let layout = Layout::from_size_align(size, ALIGN).ok()?;
        let lazily_zeroed = zeroed && size > SMALL;
        // SAFETY: the size is not zero, since it includes an `Allocation`. That struct, the body
        // and the tail are laid out in this order within `size` bytes. The body is aligned, because
        // the size of `Allocation` is a multiple of `ALIGN`, which is at least the body's
        // alignment.
        unsafe {
            let start =
                if lazily_zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) };
            let head = NonNull::new(start)?.cast::<Allocation>().as_ptr();
            if zeroed && !lazily_zeroed {
                start.add(tail_offset).write_bytes(0, tail);
            }
            head.write(Allocation {
                drop_body: |body| body.cast::<B>().drop_in_place(),
                size,
                prefix: Prefix {
                    role: info.role,
                    depth: info.depth,
                    may_block: info.may_block,
                    holds_tensors: AtomicBool::new(info.holds_tensors),
                    wrapper: AtomicPtr::new(ptr::null_mut()),
                    alloc: AllocHeader { delete_space: None },
                },
                header: ObjectHeader {
                    ref_counts: AtomicU64::new(STRONG_ONE + WEAK_ONE),
                    type_index: info.type_index,
                    padding: 0,
                    deleter: Some(shared::THIS_COPY.deleter),
                },
            });
            let header = &raw mut (*head).header;
            head.add(1).cast::<B>().write(body(header, start.add(tail_offset)));
            Some(Self(NonNull::new_unchecked(header)))
        }
    }

    /// Like [`Object::try_build`], but aborts if there is no memory, as `Box` does.
    ///
    /// # Safety
    /// As for [`Object::try_build`].
    #[inline]
    pub(crate) unsafe fn build<B: 'static>(
        info: ObjectInfo,
        tail: usize,
        body: impl FnOnce(*mut u8) -> B,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::try_build(info, tail, false, |_, tail| body(tail)) }
            .unwrap_or_else(|| alloc::handle_alloc_error(Layout::new::<B>()))
    }

    /// Takes over one strong reference. Null gives `None`.
    ///
    /// # Safety
    /// `header` must be null or a valid object of which the caller owns a strong reference.
    #[inline]
    pub unsafe fn steal(header: *mut ObjectHeader) -> Option<Self> {
        NonNull::new(header).map(Self)
    }

    /// Gives this reference away.
    #[inline]
    pub fn into_raw(self) -> *mut ObjectHeader {
        ManuallyDrop::new(self).as_raw()
    }

    /// The object's address.
    #[inline]
    pub fn as_raw(&self) -> *mut ObjectHeader {
        self.0.as_ptr()
    }

    #[inline]
    fn header(&self) -> &ObjectHeader {
        // SAFETY: our strong reference keeps the header alive.
        unsafe { self.0.as_ref() }
    }

    /// The ABI's index of the object's type.
    #[inline]
    pub fn type_index(&self) -> i32 {
        self.header().type_index
    }

    /// How many strong references there are now.
    #[inline]
    pub fn strong_count(&self) -> usize {
        self.header().ref_counts.load(Ordering::Acquire) as u32 as usize
    }

    /// Whether no other reference exists or can come to exist.
    #[inline]
    pub fn is_unique(&self) -> bool {
        self.has_only(1)
    }

    /// Whether there are just so many strong references, and no weak one that could add to them.
    #[inline]
    pub(crate) fn has_only(&self, references: usize) -> bool {
        self.header().ref_counts.load(Ordering::Acquire) == references as u64 + WEAK_ONE
    }

    /// The address that follows the header.
    #[inline]
    pub(crate) fn body_ptr<B>(&self) -> *mut B {
        self.as_raw().wrapping_add(1).cast()
    }

    /// # Safety
    /// The body must start with a `B`.
    #[inline]
    pub(crate) unsafe fn body<B>(&self) -> &B {
        // SAFETY: the caller's promise; our strong reference keeps the body alive.
        unsafe { &*self.body_ptr() }
    }

    /// Whether this very copy of dlbridge made the object, so that its Rust types are ours.
    #[inline]
    pub(crate) fn is_local(&self) -> bool {
        self.header().deleter.is_some_and(|d| ptr::fn_addr_eq(d, shared::THIS_COPY.deleter))
    }

    /// Whether any copy of dlbridge made the object, so that it has our additions to the ABI.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.is_local() || self.header().deleter.and_then(shared::copy_with).is_some()
    }

    /// The [revision](shared::REVISION) of the copy of dlbridge that made the object, if one did.
    #[inline]
    pub fn revision(&self) -> Option<u32> {
        if self.is_local() {
            return Some(shared::REVISION);
        }
        Some(shared::copy_with(self.header().deleter?)?.revision)
    }

    /// The function with which the object's maker releases the host's lock. It is `None` unless
    /// another copy of dlbridge made the object and has set such a function.
    pub fn makers_detach(&self) -> Option<crate::sys::c_types::Detach> {
        shared::copy_with(self.header().deleter.filter(|_| !self.is_local())?)?.detach.load()
    }

    #[inline]
    fn prefix(&self) -> Option<&Prefix> {
        // SAFETY: our objects have a prefix, which lives as long as the header.
        self.is_ours().then(|| unsafe { &*self.as_raw().cast::<Prefix>().sub(1) })
    }

    /// What one of our objects is. A foreign object has no role.
    #[inline]
    pub fn role(&self) -> Option<Role> {
        self.prefix().map(|prefix| prefix.role)
    }

    pub(crate) fn depth(&self) -> u16 {
        self.prefix().map_or(0, |prefix| prefix.depth)
    }

    /// Whether a tensor may be reached through this container.
    pub fn may_hold_tensors(&self) -> bool {
        self.prefix().is_none_or(|prefix| prefix.holds_tensors.load(Ordering::Relaxed))
    }

    /// Makes [`Object::may_hold_tensors`] true from now on.
    pub(crate) fn note_tensors(&self) {
        self.prefix().inspect(|prefix| prefix.holds_tensors.store(true, Ordering::Relaxed));
    }

    /// Whether dropping the last reference may wait for other threads.
    #[inline]
    pub fn drop_may_block(&self) -> bool {
        self.prefix().is_none_or(|prefix| prefix.may_block)
    }

    /// Drops this reference if another remains, and otherwise hands it back.
    #[inline]
    pub fn drop_unless_last(self) -> Option<Self> {
        let fewer = |counts: u64| (counts as u32 > 1).then(|| counts - STRONG_ONE);
        if self
            .header()
            .ref_counts
            .fetch_update(Ordering::Release, Ordering::Relaxed, fewer)
            .is_err()
        {
            return Some(self);
        }
        std::mem::forget(self);
        None
    }

    /// A word in which the host remembers its wrapper of this object. Foreign objects have none.
    ///
    /// # Safety
    /// What is left in the word when the object dies is passed to the host's `free_wrapper`.
    #[inline]
    pub unsafe fn wrapper_slot(&self) -> Option<&AtomicPtr<c_void>> {
        self.prefix().map(|prefix| &prefix.wrapper)
    }

    /// # Safety
    /// As for [`Object::wrapper_slot`], and a copy of dlbridge must have made the object.
    #[inline]
    pub unsafe fn own_wrapper_slot(&self) -> &AtomicPtr<c_void> {
        // SAFETY: our objects have a prefix, which lives as long as the header.
        unsafe { &(*self.as_raw().cast::<Prefix>().sub(1)).wrapper }
    }
}

/// The deleter of every object that this copy makes.
pub(crate) unsafe extern "C" fn delete(header: *mut ObjectHeader, flags: c_int) {
    let head = header.wrapping_byte_sub(offset_of!(Allocation, header)).cast::<Allocation>();
    // SAFETY: only `try_build` installs this deleter, so the header lies in an `Allocation` of
    // `size` bytes. The ABI passes `DELETE_STRONG` once, when the last strong reference has gone,
    // so nobody uses the body. It passes `DELETE_WEAK` once, in the same call or a later one, when
    // no reference of either kind is left, so nobody uses the memory.
    unsafe {
        let Allocation { drop_body, size, .. } = *head;
        if flags & DELETE_STRONG != 0 {
            // A deleter cannot report failure; the panic hook has shown the message.
            let _ = catch_panic(|| {
                let drop_body = || drop_body(head.add(1).cast());
                if (*head).prefix.may_block {
                    run_user_code(drop_body)
                } else {
                    drop_body()
                }
                Ok(())
            });
            if let Some(wrapper) = NonNull::new((*head).prefix.wrapper.load(Ordering::Acquire)) {
                host::free_wrapper(OrphanedWrapper(wrapper));
            }
        }
        if flags & DELETE_WEAK != 0 {
            alloc::dealloc(head.cast(), Layout::from_size_align_unchecked(size, ALIGN));
        }
    }
}

impl Clone for Object {
    #[inline]
    fn clone(&self) -> Self {
        let before = self.header().ref_counts.fetch_add(STRONG_ONE, Ordering::Relaxed);
        // The strong count is the low half of the word. Abort long before leaked clones could make
        // it overflow into the weak count.
        if (before as i32) < 0 {
            std::process::abort();
        }
        Self(self.0)
    }
}

impl Drop for Object {
    // Nearly every way out of a function drops an error or a value, so inlining this is costly.
    #[inline(never)]
    fn drop(&mut self) {
        let Some(before) = self.count_down() else { return };
        // SAFETY: that was the last strong reference.
        unsafe {
            if self.is_local() { destroy(self.as_raw(), before) } else { self.give_up(before) }
        }
    }
}

impl Object {
    /// Drops this reference. If it is the last, the deleter runs now, whoever made the object.
    pub fn drop_here(self) {
        let this = ManuallyDrop::new(self);
        // SAFETY: that was the last strong reference.
        this.count_down().inspect(|&before| unsafe { destroy(this.as_raw(), before) });
    }

    /// Takes this reference off the count. If it was the last, this gives the counts before.
    #[inline]
    fn count_down(&self) -> Option<u64> {
        let counts = &self.header().ref_counts;
        let before = if self.is_unique() {
            // This is the only reference, strong or weak, so no other thread can touch the counts.
            // A plain store then saves an atomic read-modify-write.
            counts.store(WEAK_ONE, Ordering::Relaxed);
            STRONG_ONE + WEAK_ONE
        } else {
            counts.fetch_sub(STRONG_ONE, Ordering::Release)
        };
        (before as u32 == 1).then_some(before)
    }

    /// Ends an object that this copy did not make. A foreign one may hold a Python object, and its
    /// deleter would then wait for the GIL, so the host chooses the moment.
    ///
    /// # Safety
    /// As for [`destroy`].
    #[inline(never)]
    unsafe fn give_up(&self, before: u64) {
        use type_index::{BYTES, SHAPE, STR};
        if self.is_ours() || matches!(self.type_index(), STR | BYTES | SHAPE) {
            // SAFETY: the caller's promise.
            return unsafe { destroy(self.as_raw(), before) };
        }
        // Nothing has been destroyed yet, so the reference can be taken again.
        host::release_foreign(self.clone());
    }
}

/// # Safety
/// The strong count must just have fallen to zero, from the combined count `before`.
#[inline]
unsafe fn destroy(header: *mut ObjectHeader, before: u64) {
    fence(Ordering::Acquire);
    // SAFETY: all strong references together hold one weak reference, which keeps the header alive
    // until it is given up here. The fence above pairs with the `Release` of the other threads'
    // decrements, so their use of the body is over. If `before` shows no other weak reference, none
    // can appear, and the body and the memory can go in one call.
    unsafe {
        let Some(deleter) = (*header).deleter else { return };
        if before == STRONG_ONE + WEAK_ONE {
            return deleter(header, DELETE_STRONG | DELETE_WEAK);
        }
        destroy_in_two_steps(header, deleter);
    }
}

/// # Safety
/// As for [`destroy`], and `deleter` must be the object's.
#[cold]
unsafe fn destroy_in_two_steps(header: *mut ObjectHeader, deleter: Deleter) {
    // SAFETY: as in `destroy`. Other weak references may exist, so the memory is freed here only if
    // the one that the strong references held turns out to be the last.
    unsafe {
        deleter(header, DELETE_STRONG);
        if (*header).ref_counts.fetch_sub(WEAK_ONE, Ordering::AcqRel) == WEAK_ONE {
            deleter(header, DELETE_WEAK);
        }
    }
}
