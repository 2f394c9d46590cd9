//! References with a C layout, which copies of dlbridge from different compilers can share.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_abi::call::ByteArray;

/// Like `slice::from_raw_parts`, but `data` may be null if `len` is 0, as C allows.
///
/// # Safety
/// Unless `len` is 0, `data` must point at `len` values that stay unchanged for `'a`.
#[inline]
pub(crate) unsafe fn slice_or_empty<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// A `&'static CStr` in one word.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct StaticStr(NonNull<c_char>);

// SAFETY: it stands for a shared reference to immutable text.
unsafe impl Send for StaticStr {}
// SAFETY: as for `Send`.
unsafe impl Sync for StaticStr {}

impl StaticStr {
    pub const fn new(text: &'static CStr) -> Self {
        Self(NonNull::new(text.as_ptr().cast_mut()).unwrap())
    }

    pub const fn as_c_str(self) -> &'static CStr {
        // SAFETY: the pointer came from a `&'static CStr`.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    /// The text, or an empty string if it is not UTF-8.
    pub fn as_str(self) -> &'static str {
        self.as_c_str().to_str().unwrap_or_default()
    }
}

/// A `&'static [T]` as an address and a length.
#[repr(C)]
pub(crate) struct StaticSlice<T>(*const T, usize);

// SAFETY: it stands for a shared reference to the elements.
unsafe impl<T: Sync> Sync for StaticSlice<T> {}

impl<T: 'static> StaticSlice<T> {
    pub const fn new(slice: &'static [T]) -> Self {
        Self(slice.as_ptr(), slice.len())
    }

    pub fn get(&self) -> &'static [T] {
        // SAFETY: the fields came from a static slice.
        unsafe { slice_or_empty(self.0, self.1) }
    }
}

/// A `&[T]` as an address and a length.
#[repr(C)]
pub struct SliceRef<'a, T>(*const T, usize, PhantomData<&'a [T]>);

impl<'a, T> From<&'a [T]> for SliceRef<'a, T> {
    #[inline]
    fn from(slice: &'a [T]) -> Self {
        Self(slice.as_ptr(), slice.len(), PhantomData)
    }
}

impl<'a, T> SliceRef<'a, T> {
    #[inline]
    pub(crate) fn get(&self) -> &'a [T] {
        // SAFETY: the fields came from a `&'a [T]`.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }
    }
}

/// A `&str` in the layout of the call ABI's byte array.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct StrRef<'a>(ByteArray, PhantomData<&'a str>);

impl<'a> StrRef<'a> {
    /// Refers to `text`.
    #[inline]
    pub fn new(text: &'a str) -> Self {
        Self(ByteArray { data: text.as_ptr(), size: text.len() }, PhantomData)
    }

    /// The text.
    pub fn get(self) -> &'a str {
        // SAFETY: the fields came from a `&'a str`.
        unsafe { str::from_utf8_unchecked(slice_or_empty(self.0.data, self.0.size)) }
    }
}

/// A closure that another copy of dlbridge may run, on the same thread.
#[repr(C)]
pub struct Task<'a> {
    work: Work,
    closure: *mut c_void,
    borrowed: PhantomData<&'a mut ()>,
}

impl<'a> Task<'a> {
    /// A panic in `closure` aborts the process, so it must catch its own.
    #[inline]
    pub(crate) fn new<F: FnMut()>(closure: &'a mut F) -> Self {
        unsafe extern "C" fn work<F: FnMut()>(closure: *mut c_void) {
            // SAFETY: the task pairs this function with a borrowed `F`.
            unsafe { (*closure.cast::<F>())() }
        }
        Self { work: work::<F>, closure: (&raw mut *closure).cast(), borrowed: PhantomData }
    }

    /// Runs the closure.
    #[inline]
    pub fn run(self) {
        // SAFETY: `new` made the function for this closure, which is still borrowed.
        unsafe { (self.work)(self.closure) }
    }
}

/// A C function that a `Detach` runs. The pointer that it takes is passed along beside it.
pub type Work = unsafe extern "C" fn(*mut c_void);
/// Releases the host's lock (the GIL), calls the [`Work`] with the pointer, and takes the lock
/// again. The calling thread must hold the lock.
pub type Detach = unsafe extern "C" fn(Work, *mut c_void);

/// A value that an [`AtomicRef`] can hold.
///
/// # Safety
/// The type must have the layout of a pointer.
pub unsafe trait PointerSized: Copy + Send + Sync + 'static {}

// SAFETY: the language guarantees this of references to sized types.
unsafe impl<T: Sync> PointerSized for &'static T {}
// SAFETY: the language guarantees it of their options too, with null for `None`.
unsafe impl<T: Sync> PointerSized for Option<&'static T> {}
// SAFETY: and likewise of the options of function pointers.
unsafe impl PointerSized for Option<Detach> {}

/// A static reference that any thread may read or replace. It has the layout of a pointer.
#[repr(transparent)]
pub struct AtomicRef<T>(AtomicPtr<()>, PhantomData<T>);

union Word<T: Copy> {
    typed: T,
    raw: *mut (),
}

impl<T: PointerSized> AtomicRef<T> {
    /// Starts out with `value`.
    pub const fn new(value: T) -> Self {
        Self(AtomicPtr::new(Self::erase(value)), PhantomData)
    }

    const fn erase(typed: T) -> *mut () {
        // SAFETY: `T` has the layout of a pointer.
        unsafe { Word { typed }.raw }
    }

    /// The current reference. Everything that was written before it was stored is visible too.
    #[inline]
    pub fn load(&self) -> T {
        // SAFETY: every store goes through `erase`, so the word always holds the bits of a `T`.
        unsafe { Word { raw: self.0.load(Ordering::Acquire) }.typed }
    }

    /// Replaces the reference.
    pub fn store(&self, value: T) {
        self.0.store(Self::erase(value), Ordering::Release);
    }

    /// Stores `new` if the reference still has the address of `old`, and says whether it did.
    pub(crate) fn replace_if(&self, old: T, new: T) -> bool {
        let (old, new) = (Self::erase(old), Self::erase(new));
        self.0.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
