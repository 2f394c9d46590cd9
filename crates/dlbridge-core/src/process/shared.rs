//! The state that all copies of dlbridge in a process share.
//!
//! Every extension links its own copy of this crate. Each starts on its own table, and [`join`]s
//! the table of the first copy when it meets a host.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_abi::call::Deleter;

use super::{error_slot, registry};
use crate::process::host::HostHooks;
use crate::tensor::{borrow, stream};
use crate::{Device, Dict, Error, Function, Result, TensorRef, executor, object};

/// Changes only if a field is ever changed rather than appended.
const VERSION: u32 = 1;

/// The shared C table. Fields are only appended; a reader checks `size` before using a later one.
#[repr(C)]
pub struct Shared {
    version: u32,
    size: u32,
    copies: AtomicPtr<LinkedCopy>,
    pub(crate) host: AtomicPtr<HostHooks>,
    pub(crate) own_slots: extern "C" fn() -> *const borrow::OwnSlots,
    pub(crate) borrow: extern "C" fn(&TensorRef, write: bool) -> Option<&'static borrow::Slot>,
    pub(crate) end_borrow: extern "C" fn(&borrow::Slot),
    pub(crate) stream: extern "C" fn(Device) -> *mut c_void,
    pub(crate) swap_stream: extern "C" fn(Device, *mut c_void) -> *mut c_void,
    pub(crate) swap_error: extern "C" fn(Option<Error>) -> Option<Error>,
    pub(crate) swap_executor: extern "C" fn(Option<Function>) -> Option<Function>,
    pub(crate) globals: extern "C" fn() -> &'static Dict,
}

/// A C function and, by convention, its one argument.
pub type Work = unsafe extern "C" fn(*mut c_void);
/// Runs work without the host's lock, which the calling thread must hold.
pub type Detach = unsafe extern "C" fn(Work, *mut c_void);

/// One copy of dlbridge. Its objects are known by their deleter.
#[repr(C)]
pub(crate) struct LinkedCopy {
    /// Which of the appended fields this copy's objects and tables have.
    revision: u32,
    pub deleter: Deleter,
    /// A [`Detach`], or null in a copy without Python.
    detach: AtomicPtr<()>,
    next: AtomicPtr<LinkedCopy>,
    /// The table that the copy uses, which changes when that table's owner joins another.
    current: &'static AtomicPtr<Shared>,
}

pub(crate) static THIS_COPY: LinkedCopy = LinkedCopy {
    revision: 0,
    deleter: object::delete,
    detach: AtomicPtr::new(ptr::null_mut()),
    next: AtomicPtr::new(ptr::null_mut()),
    current: &CURRENT,
};

static LOCAL: Shared = Shared {
    version: VERSION,
    size: size_of::<Shared>() as u32,
    copies: AtomicPtr::new((&raw const THIS_COPY).cast_mut()),
    host: AtomicPtr::new(ptr::null_mut()),
    own_slots: borrow::table::own_slots,
    borrow: borrow::table::borrow,
    end_borrow: borrow::table::end_borrow,
    stream: stream::current,
    swap_stream: stream::swap,
    swap_error: error_slot::swap,
    swap_executor: executor::swap,
    globals: registry::local_globals,
};

static CURRENT: AtomicPtr<Shared> = AtomicPtr::new((&raw const LOCAL).cast_mut());

/// The table in use.
#[inline]
pub fn shared() -> &'static Shared {
    // SAFETY: `CURRENT` only ever holds `&'static Shared`s.
    unsafe { &*CURRENT.load(Ordering::Acquire) }
}

/// Whether this copy still uses its own table.
pub(crate) fn is_local() -> bool {
    ptr::eq(shared(), &LOCAL)
}

/// Switches this copy, and those that have joined it, to another's table. Calls must not overlap.
pub fn join(table: &'static Shared) -> Result<()> {
    if ptr::eq(table, shared()) {
        return Ok(());
    }
    let refuse = |why: String| Err(Error::new("ImportError", why));
    if table.version != VERSION {
        return refuse(format!(
            "this process uses dlbridge's state table {}, but this library needs {VERSION}",
            table.version
        ));
    }
    let advice = "call dlbridge::python::initialize first";
    if !is_local() {
        return refuse(format!(
            "this copy of dlbridge already shares another state table; {advice}"
        ));
    }
    if !borrow::table::retire() {
        return refuse(format!(
            "dlbridge must be initialised before the first tensor view is made; {advice}"
        ));
    }
    // This copy is the last of them, so a borrow that it passes on also ends in the new table.
    let moving: Vec<_> = copies().collect();
    let _ = table.copies.fetch_update(Ordering::AcqRel, Ordering::Acquire, |first| {
        THIS_COPY.next.store(first, Ordering::Release);
        Some(ptr::from_ref(moving[0]).cast_mut())
    });
    for copy in moving {
        copy.current.store(ptr::from_ref(table).cast_mut(), Ordering::Release);
    }
    registry::hand_over()
}

/// Says how this copy lets the host's lock go.
pub fn set_detach(detach: Detach) {
    THIS_COPY.detach.store(detach as *mut (), Ordering::Release);
}

impl LinkedCopy {
    pub fn detach(&self) -> Option<Detach> {
        // SAFETY: only `set_detach` stores here, and null is `None`.
        unsafe {
            std::mem::transmute::<*mut (), Option<Detach>>(self.detach.load(Ordering::Acquire))
        }
    }
}

/// The copies that use this copy's table, newest first.
fn copies() -> impl Iterator<Item = &'static LinkedCopy> {
    // SAFETY: the list holds statics of libraries that are never unloaded.
    let follow = |link: &AtomicPtr<LinkedCopy>| unsafe { link.load(Ordering::Acquire).as_ref() };
    std::iter::successors(follow(&shared().copies), move |copy| follow(&copy.next))
}

/// The copy whose objects have this deleter.
pub(crate) fn copy_with(deleter: Deleter) -> Option<&'static LinkedCopy> {
    copies().find(|copy| ptr::fn_addr_eq(copy.deleter, deleter))
}
