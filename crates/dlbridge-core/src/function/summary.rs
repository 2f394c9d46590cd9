//! What every copy of dlbridge may know of an exported function: its name, types and options.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::Value;
use crate::convert::LentEntry;
use crate::sys::c_types::{StaticStr, StrRef};

/// The name, documentation and options of an exported function.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Summary {
    pub(crate) name: StaticStr,
    doc: StaticStr,
    hold_gil: bool,
    hints: Option<extern "C" fn() -> Value>,
    direct: Option<DirectEntry>,
    /// Added in revision 1. The summaries of older copies end before this field.
    tensor_class: Option<extern "C" fn() -> &'static NamedClass>,
    takes_opaque: Option<extern "C" fn(usize, StrRef<'_>) -> bool>,
    is_async: bool,
    is_capturable: bool,
    lent: Option<LentEntry>,
    /// Added in revision 2.
    hold_gil_below: usize,
}

impl Summary {
    /// `doc` starts with the signature, in the form that CPython reads from builtins.
    pub const fn new(name: &'static CStr, doc: &'static CStr, hold_gil: bool) -> Self {
        let (name, doc) = (StaticStr::new(name), StaticStr::new(doc));
        Self {
            name,
            doc,
            hold_gil,
            hints: None,
            direct: None,
            tensor_class: None,
            takes_opaque: None,
            is_async: false,
            is_capturable: false,
            lent: None,
            hold_gil_below: 0,
        }
    }

    /// Adds the function that describes the types of the parameters and the result.
    pub const fn with_hints(self, hints: extern "C" fn() -> Value) -> Self {
        Self { hints: Some(hints), ..self }
    }

    /// Adds the entry through which Python calls a member of a class.
    pub const fn with_direct_entry(self, direct: Option<DirectEntry>) -> Self {
        Self { direct, ..self }
    }

    /// Adds the Python class that the function's tensors go out as.
    pub const fn with_tensor_class(self, class: extern "C" fn() -> &'static NamedClass) -> Self {
        Self { tensor_class: Some(class), ..self }
    }

    /// Says that the function is an `async fn`.
    pub const fn asynchronous(self) -> Self {
        Self { is_async: true, ..self }
    }

    /// Adds the promise that the function's work on a GPU can be captured in a graph and replayed.
    pub const fn capturable(self) -> Self {
        Self { is_capturable: true, ..self }
    }

    /// Has the function keep the GIL while its tensors have fewer than so many `elements` in all.
    pub const fn holding_gil_below(self, elements: usize) -> Self {
        Self { hold_gil_below: elements, ..self }
    }

    /// Adds the function behind [`Summary::takes_opaque`].
    pub(crate) const fn with_opaque_params(
        self,
        ask: extern "C" fn(usize, StrRef<'_>) -> bool,
    ) -> Self {
        Self { takes_opaque: Some(ask), ..self }
    }

    /// Adds the entry behind [`Summary::lent_entry`].
    #[cfg(feature = "library")]
    pub(crate) const fn with_lent_entry(self, entry: LentEntry) -> Self {
        Self { lent: Some(entry), ..self }
    }

    /// Copies a summary that was made by a copy of dlbridge of the given `revision`. Fields that
    /// this revision lacks are zero in the result.
    ///
    /// # Safety
    /// `summary` must point at such a summary.
    #[inline(always)]
    pub(super) unsafe fn read(summary: NonNull<Self>, revision: u32) -> Self {
        let size = match revision {
            0 => offset_of!(Self, tensor_class),
            1 => offset_of!(Self, hold_gil_below),
            // SAFETY: the summary has every field.
            _ => return unsafe { summary.read() },
        };
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: the summary has `size` bytes, and zero is valid for each missing field.
        unsafe {
            ptr::copy_nonoverlapping(summary.as_ptr().cast::<u8>(), copy.as_mut_ptr().cast(), size);
            copy.assume_init()
        }
    }

    /// The name; for a method, `Class.method`.
    pub fn name(&self) -> &'static str {
        self.name.as_str()
    }

    /// The parameter list with its parentheses, and the doc comment.
    pub fn signature_and_doc(&self) -> (&'static str, &'static str) {
        let (header, doc) = self.doc.as_str().split_once("\n--\n\n").unwrap_or_default();
        (&header[header.find('(').unwrap_or(0)..], doc)
    }

    /// The name and the whole documentation as C strings.
    pub const fn c_strings(&self) -> [&'static CStr; 2] {
        [self.name.as_c_str(), self.doc.as_c_str()]
    }

    /// Whether the function keeps the GIL.
    #[inline]
    pub const fn hold_gil(&self) -> bool {
        self.hold_gil
    }

    /// What was given to [`Summary::holding_gil_below`], or 0.
    #[inline]
    pub const fn hold_gil_below(&self) -> usize {
        self.hold_gil_below
    }

    /// Whether the function is an `async fn`.
    #[inline]
    pub const fn is_async(&self) -> bool {
        self.is_async
    }

    /// Whether the function has made the promise of [`Summary::capturable`].
    pub const fn is_capturable(&self) -> bool {
        self.is_capturable
    }

    /// The types of the result and the parameters, as [`Hint`](crate::Hint)s are encoded.
    pub fn hints(&self) -> Option<Value> {
        self.hints.map(|hints| hints())
    }

    /// Two addresses, which are equal only for functions with the same signature and hints.
    #[inline]
    pub fn identity(&self) -> [usize; 2] {
        let hints = self.hints.map_or(0, |hints| hints as usize);
        [self.doc.address(), hints]
    }

    /// Whether the type of an argument's parameter has an [`Opaque`](crate::Opaque) in it, so that
    /// the caller must not convert the argument. `keyword` is empty unless it is passed by one.
    pub fn takes_opaque(&self, position: usize, keyword: &str) -> bool {
        self.takes_opaque.is_some_and(|ask| ask(position, StrRef::new(keyword)))
    }

    /// The position that stands for all of them.
    pub(crate) const ANY_POSITION: usize = usize::MAX;

    /// Whether [`Summary::takes_opaque`] holds for any argument.
    #[inline]
    pub fn takes_any_opaque(&self) -> bool {
        self.takes_opaque.is_some_and(|ask| ask(Self::ANY_POSITION, StrRef::new("")))
    }

    /// For a member of a class, the entry through which Python skips the type-erased values.
    #[inline]
    pub fn direct_entry(&self) -> Option<DirectEntry> {
        self.direct
    }

    /// For a function of a plain library, the entry through which it reads Python's objects itself.
    #[inline]
    pub fn lent_entry(&self) -> Option<LentEntry> {
        self.lent
    }

    /// The Python class that the function's tensors go out as, if its author has named one.
    #[inline]
    pub fn tensor_class(&self) -> Option<&'static NamedClass> {
        self.tensor_class.map(|class| class())
    }
}

/// A C function of the host, whose real type this crate cannot name.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct DirectEntry(unsafe extern "C" fn());

impl DirectEntry {
    /// # Safety
    /// `entry` must be a `PyCFunctionFastWithKeywords` that ignores its receiver.
    pub const unsafe fn new(entry: unsafe extern "C" fn()) -> Self {
        Self(entry)
    }

    /// The function that was given to [`DirectEntry::new`].
    pub fn get(self) -> unsafe extern "C" fn() {
        self.0
    }
}

/// A class of the host, named by its dotted path. It caches the class's address once the host has
/// looked it up.
#[repr(C)]
pub struct NamedClass {
    path: StaticStr,
    found: AtomicPtr<c_void>,
}

impl NamedClass {
    /// The class at `path`, such as `numpy.ndarray`.
    pub const fn new(path: &'static CStr) -> Self {
        Self { path: StaticStr::new(path), found: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Like [`NamedClass::new`], for a path that is known only at run time. The result is never
    /// freed. It is `None` if the path is empty or holds a NUL.
    pub fn leak(path: &str) -> Option<&'static Self> {
        let path = CString::new(path).ok().filter(|path| !path.is_empty())?;
        Some(Box::leak(Box::new(Self::new(Box::leak(path.into_boxed_c_str())))))
    }

    /// The dotted path.
    pub fn path(&self) -> &'static str {
        self.path.as_str()
    }

    /// What was given to [`NamedClass::remember`].
    #[inline]
    pub fn found(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.found.load(Ordering::Acquire))
    }

    /// # Safety
    /// `class` must be a Python class that is never freed.
    pub unsafe fn remember(&self, class: NonNull<c_void>) {
        self.found.store(class.as_ptr(), Ordering::Release);
    }
}
