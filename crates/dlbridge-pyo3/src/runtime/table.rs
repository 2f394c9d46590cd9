//! The Python state that all copies of dlbridge in a process share.
//!
//! The first copy to start builds the classes and publishes this table in the interpreter's
//! dictionary. The later ones use that table, so no extension needs the `dlbridge` package.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use dlbridge_core::internal::{
    ClassInfo, RawArgs, Shared, catch_panic, join, set_error_adopter, shared,
};
use dlbridge_core::{Error, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{Borrowed, ffi};

use crate::call::py_func;
use crate::cpython::{capsule_pointer, check_digits, static_capsule};
use crate::error::{self as exception, OrError};
use crate::runtime::{self as thread, Attachment, release};
use crate::tensor::capsule;
use crate::{Obj, classes, start as host, wrapper};

const KEY: &CStr = c"dlbridge.runtime";
/// Changes only if a field is ever changed rather than appended.
const VERSION: u32 = 1;

/// The shared C table. Fields are only appended; a reader checks `size` before using a later one.
#[repr(C)]
pub(crate) struct Runtime {
    version: u32,
    size: u32,
    core: extern "C" fn() -> &'static Shared,
    /// A dict of the classes and tables, by name.
    namespace: AtomicPtr<ffi::PyObject>,
    /// The thread that closed the gate, or 0 while it is open.
    closed_by: AtomicU64,
    pub attach: unsafe extern "C" fn() -> Attachment,
    pub detach: unsafe extern "C" fn(Attachment),
    pub enter_gate: extern "C" fn() -> Attachment,
    pub leave_gate: extern "C" fn(Attachment),
    pub defer: unsafe extern "C" fn(release::Deferred),
    /// This thread's flag that says it will drain the deferred work itself.
    pub will_drain: extern "C" fn() -> *const Cell<bool>,
    /// Not null while there is deferred work.
    pub pending: &'static AtomicPtr<release::Node>,
    pub drain: unsafe extern "C" fn(),
    /// The wrapper of a value, given the class for tensors in it or null.
    pub wrap: unsafe extern "C" fn(&ValueRef, *mut ffi::PyObject) -> *mut ffi::PyObject,
    /// `dlbridge.Tensor`.
    pub tensor_class: AtomicPtr<ffi::PyTypeObject>,
    /// A wrapper of a tensor: the one that it remembers if the flag is set, and otherwise a new one.
    pub wrap_tensor: unsafe extern "C" fn(Tensor, bool) -> *mut ffi::PyObject,
    /// The class of a Rust struct, given the name of its module.
    pub instance_class:
        unsafe extern "C" fn(&'static ClassInfo, *const c_char) -> *mut ffi::PyObject,
    /// The class of the callables that `run_py_func` runs.
    pub py_func_class: AtomicPtr<ffi::PyTypeObject>,
    pub run_py_func: unsafe extern "C" fn(
        *mut ffi::PyObject,
        *mut ffi::PyObject,
        RawArgs<'_>,
        &mut Value,
    ) -> Option<Error>,
    /// Wrappers are known by their destructor.
    pub wrapper_dealloc: ffi::destructor,
    /// A capsule of a tensor, given whether it is versioned and whether it is a copy.
    pub export_capsule: unsafe extern "C" fn(Tensor, bool, bool) -> *mut ffi::PyObject,
    /// Whether a capsule is such a one, and its deleter has run.
    pub is_released: unsafe extern "C" fn(*mut ffi::PyObject) -> bool,
}

extern "C" fn core() -> &'static Shared {
    shared()
}

static LOCAL: Runtime = Runtime {
    version: VERSION,
    size: size_of::<Runtime>() as u32,
    core,
    namespace: AtomicPtr::new(ptr::null_mut()),
    closed_by: AtomicU64::new(0),
    attach: thread::attach,
    detach: thread::detach,
    enter_gate: thread::enter_gate,
    leave_gate: thread::leave_gate,
    defer: release::defer,
    will_drain: release::will_drain,
    pending: &release::PENDING.newest,
    drain: release::drain,
    wrap: wrapper::wrap_entry,
    tensor_class: AtomicPtr::new(ptr::null_mut()),
    wrap_tensor: wrapper::wrap_tensor_entry,
    instance_class: classes::instance::class_entry,
    py_func_class: AtomicPtr::new(ptr::null_mut()),
    run_py_func: py_func::run_entry,
    wrapper_dealloc: wrapper::dealloc,
    export_capsule: capsule::export_entry,
    is_released: capsule::is_released,
};

static CURRENT: AtomicPtr<Runtime> = AtomicPtr::new((&raw const LOCAL).cast_mut());

static STARTED: PyOnceLock<()> = PyOnceLock::new();

static TENSOR_CLASS: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(ptr::null_mut());

/// The table in use. Every way into this crate calls [`init`] first.
#[inline]
pub(crate) fn runtime() -> &'static Runtime {
    // SAFETY: `CURRENT` only ever holds `&'static Runtime`s.
    unsafe { &*CURRENT.load(Ordering::Acquire) }
}

/// The table's `tensor_class`, one load closer.
#[inline(always)]
pub(crate) fn tensor_class() -> *mut ffi::PyTypeObject {
    TENSOR_CLASS.load(Ordering::Relaxed)
}

/// A number that no other live thread has, and that is not 0.
#[inline]
pub(crate) fn this_thread() -> u64 {
    // The address of a thread-local that all copies share. PyO3 0.29 lacks Python's own number.
    (runtime().will_drain)().addr() as u64
}

impl Runtime {
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed_by.load(Ordering::Relaxed) != 0
    }

    pub fn was_closed_by_another_thread(&self) -> bool {
        self.is_closed() && self.closed_by.load(Ordering::Relaxed) != this_thread()
    }

    pub fn mark_closed(&self) {
        self.closed_by.store(this_thread(), Ordering::Relaxed);
    }

    /// The shared classes and tables, by name.
    pub fn namespace<'py>(&self, py: Python<'py>) -> Result<Borrowed<'static, 'py, PyDict>> {
        // SAFETY: the namespace is null or a reference that is never given up.
        let namespace =
            unsafe { Borrowed::from_ptr_or_opt(py, self.namespace.load(Ordering::Acquire)) };
        namespace
            .ok_or_else(|| Error::runtime_error("dlbridge has not started"))?
            .cast()
            .or_error(py)
    }

    pub fn get<'py>(&self, py: Python<'py>, name: &str) -> Result<Obj<'py>> {
        self.namespace(py)?.as_any().get_item(name).or_error(py)
    }
}

/// Starts this copy of dlbridge, if it has not started.
#[inline]
pub(crate) fn init(py: Python<'_>) -> Result<()> {
    if STARTED.get(py).is_some() { Ok(()) } else { start_once(py) }
}

#[cold]
fn start_once(py: Python<'_>) -> Result<()> {
    thread_local!(static IS_STARTING: Cell<bool> = const { Cell::new(false) });
    // Python may run a destructor or a signal handler meanwhile, which would wait for itself.
    if IS_STARTING.replace(true) {
        return Err(Error::runtime_error("dlbridge was called while it was starting"));
    }
    let started = catch_panic(|| STARTED.get_or_try_init(py, || start(py)).copied());
    IS_STARTING.set(false);
    started
}

fn start(py: Python<'_>) -> Result<()> {
    // SAFETY: the thread is attached, and the interpreter keeps its dictionary.
    let state = unsafe {
        Bound::from_borrowed_ptr_or_opt(
            py,
            ffi::PyInterpreterState_GetDict(ffi::PyInterpreterState_Get()),
        )
    };
    let state = state.ok_or_else(|| Error::new("MemoryError", ""))?;
    let key = KEY.to_str()?;
    if !state.contains(key).or_error(py)? {
        check_digits(py)?;
        let namespace = PyDict::new(py);
        classes::define_all(&namespace)?;
        let tensor_class = namespace.as_any().get_item("Tensor").or_error(py)?;
        LOCAL.tensor_class.store(tensor_class.into_ptr().cast(), Ordering::Release);
        let py_func_class = py.get_type::<py_func::PyFunc>();
        LOCAL.py_func_class.store(py_func_class.as_type_ptr(), Ordering::Release);
        namespace.set_item("PyFunc", py_func_class).or_error(py)?;
        namespace.set_item(exception::REGISTRY, PyDict::new(py)).or_error(py)?;
        LOCAL.namespace.store(namespace.into_ptr(), Ordering::Release);
        host::install(py)?;
    }
    // Another copy may have come first even so; what was prepared above then lies unused.
    let published =
        state.call_method1("setdefault", (key, static_capsule(py, &LOCAL, KEY)?)).or_error(py)?;
    let table = capsule_pointer(&published, Some(KEY)).map(|table| table.cast::<Runtime>());
    // SAFETY: a capsule of that name holds a static table, whose version comes first.
    let Some(table) = table.filter(|table| unsafe { table.cast::<u32>().read() } == VERSION) else {
        return Err(Error::new(
            "ImportError",
            "this process already uses an incompatible dlbridge",
        ));
    };
    // SAFETY: the version says that the table has at least our fields.
    join((unsafe { table.as_ref() }.core)())?;
    CURRENT.store(table.as_ptr(), Ordering::Release);
    TENSOR_CLASS.store(runtime().tensor_class.load(Ordering::Acquire), Ordering::Relaxed);
    set_error_adopter(exception::adopt);
    thread::lend_detach();
    Ok(())
}
