//! The state that all copies of dlbridge in a process share.
//!
//! Every extension links its own copy of this crate. Each starts on its own table, and [`join`]s
//! the table of the first copy when it meets a host.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::{self, NonNull};

use dlbridge_abi::call::Deleter;

use super::{error_slot, registry};
use crate::process::host::HostHooks;
use crate::sys::c_types::{AtomicRef, Detach};
use crate::sys::lock::SpinLock;
use crate::tensor::{borrow, stream};
use crate::value::container::local_nesting_lock;
use crate::{Device, Dict, Error, Function, Result, TensorRef, object};

/// The version of the table's layout. Appending a field keeps it, and any other change raises it.
/// Copies of different versions refuse to join each other.
const VERSION: u32 = 1;

/// Counts the releases that have appended fields to shared structs.
///
/// Revision 1 added the fields of an error's `DiagnosedHead`, and a function summary's
/// `tensor_class`. Revision 2 added a summary's `hold_gil_below`.
pub(crate) const REVISION: u32 = 2;

/// The shared C table. Fields are only appended; a reader checks `size` before using a later one.
#[repr(C)]
pub struct Shared {
    version: u32,
    size: u32,
    copies: AtomicRef<Option<&'static LinkedCopy>>,
    pub(crate) host: AtomicRef<Option<&'static HostHooks>>,
    pub(crate) own_slots: extern "C" fn() -> *const borrow::OwnSlots,
    pub(crate) borrow: extern "C" fn(&TensorRef, write: bool) -> Option<NonNull<borrow::Slot>>,
    pub(crate) end_borrow: extern "C" fn(&borrow::Slot),
    pub(crate) stream: extern "C" fn(Device) -> *mut c_void,
    pub(crate) swap_stream: extern "C" fn(Device, *mut c_void) -> *mut c_void,
    pub(crate) swap_error: extern "C" fn(Option<Error>) -> Option<Error>,
    pub(crate) swap_executor: extern "C" fn(Option<Function>) -> Option<Function>,
    pub(crate) globals: extern "C" fn() -> &'static Dict,
    nesting_lock: extern "C" fn() -> &'static SpinLock,
}

/// One copy of dlbridge. Its objects are known by their deleter.
#[repr(C)]
pub(crate) struct LinkedCopy {
    /// Which of the appended fields this copy's objects and tables have.
    pub revision: u32,
    pub deleter: Deleter,
    /// How this copy releases the host's lock. It is `None` in a copy without Python.
    pub detach: AtomicRef<Option<Detach>>,
    next: AtomicRef<Option<&'static LinkedCopy>>,
    /// Points at the copy's `CURRENT`, so that the owner of its table can switch it over when that
    /// owner joins another table.
    current: &'static AtomicRef<&'static Shared>,
}

pub(crate) static THIS_COPY: LinkedCopy = LinkedCopy {
    revision: REVISION,
    deleter: object::delete,
    detach: AtomicRef::new(None),
    next: AtomicRef::new(None),
    current: &CURRENT,
};

static LOCAL: Shared = Shared {
    version: VERSION,
    size: size_of::<Shared>() as u32,
    copies: AtomicRef::new(Some(&THIS_COPY)),
    host: AtomicRef::new(None),
    own_slots: borrow::entries::own_slots,
    borrow: borrow::entries::borrow,
    end_borrow: borrow::entries::end_borrow,
    stream: stream::current,
    swap_stream: stream::swap,
    swap_error: error_slot::swap,
    swap_executor,
    globals: registry::local_globals,
    nesting_lock: local_nesting_lock,
};

static CURRENT: AtomicRef<&'static Shared> = AtomicRef::new(&LOCAL);

/// Replaces this thread's current executor.
extern "C" fn swap_executor(executor: Option<Function>) -> Option<Function> {
    thread_local!(static CURRENT: Cell<Option<Function>> = const { Cell::new(None) });
    CURRENT.try_with(|current| current.replace(executor)).ok().flatten()
}

impl Shared {
    /// The lock under which one container is put into another. A table of revision 0 has none, so
    /// beside it each copy has its own.
    pub(crate) fn nesting_lock(&self) -> &'static SpinLock {
        let is_there = offset_of!(Self, nesting_lock) < self.size as usize;
        if is_there { (self.nesting_lock)() } else { local_nesting_lock() }
    }
}

/// The table in use.
#[inline]
pub fn shared() -> &'static Shared {
    CURRENT.load()
}

/// Whether this copy still uses its own table.
pub(crate) fn is_local() -> bool {
    ptr::eq(shared(), &LOCAL)
}

/// Switches this copy, and those that have joined it, to another's table. Calls must not overlap.
pub fn join(table: &'static Shared) -> Result<()> {
    #[cfg(feature = "rayon")]
    crate::tensor::note_first_process();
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
    if !borrow::entries::retire() {
        return refuse(format!(
            "dlbridge must be initialised before the first tensor view is made; {advice}"
        ));
    }
    // The copies that use this table are put in front of the new table's list. This copy owns the
    // table, so it is the last of them, and its `next` links the two lists.
    // It is also switched last. `borrow` forwards a waiting request to the new table only once this
    // copy has switched, so by then the copy that asked will end the borrow there too.
    let moving: Vec<_> = copies().collect();
    loop {
        let first = table.copies.load();
        THIS_COPY.next.store(first);
        if table.copies.replace_if(first, Some(moving[0])) {
            break;
        }
    }
    moving.iter().for_each(|copy| copy.current.store(table));
    registry::hand_over()
}

/// Records the function with which this copy releases the host's lock.
pub fn set_detach(detach: Detach) {
    THIS_COPY.detach.store(Some(detach));
}

/// The copies that use this copy's table, newest first.
fn copies() -> impl Iterator<Item = &'static LinkedCopy> {
    std::iter::successors(shared().copies.load(), |copy| copy.next.load())
}

/// The copy whose objects have this deleter.
#[inline(never)]
pub(crate) fn copy_with(deleter: Deleter) -> Option<&'static LinkedCopy> {
    copies().find(|copy| ptr::fn_addr_eq(copy.deleter, deleter))
}

/// The address of a function in each copy, which tells what binary that copy is in.
pub fn code_of_each_copy() -> impl Iterator<Item = *const c_void> {
    copies().map(|copy| copy.deleter as *const c_void)
}
