//! The table of Python state that all copies of dlbridge in a process share, with safe methods.
//!
//! The first copy to start builds the classes and publishes its table in the interpreter's
//! dictionary. The later ones use that table, so no extension needs the `dlbridge` package.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use dlbridge_core::for_macros::ClassInfo;
use dlbridge_core::for_python::{Args, AtomicRef, RawArgs, Shared, class_of, join};
use dlbridge_core::{Error, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyType};
use pyo3::{Borrowed, ffi};

use super::services::{Services, ThisCopy};
use super::{Attachment, OnceClass, attach, release, sweeper};
use crate::cpython::{OrError, capsule_pointer, interpreter_dict, owned, static_capsule, utf8};
use crate::{Obj, TensorClass, TypeObj};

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
    /// The thread that closed the exit's gate, or 0 while it is open.
    closed_by: AtomicU64,
    /// Takes the GIL, and `detach` lets it go again.
    pub(super) attach: unsafe extern "C" fn() -> Attachment,
    pub(super) detach: unsafe extern "C" fn(Attachment),
    /// Makes the exit wait for a thread that has the GIL already, until `leave_gate`.
    pub(super) enter_gate: extern "C" fn() -> Attachment,
    pub(super) leave_gate: extern "C" fn(Attachment),
    /// Queues work that needs the GIL.
    pub(super) defer: extern "C" fn(release::Deferred),
    /// This thread's flag that says it will drain the deferred work itself.
    pub(super) will_drain: extern "C" fn() -> *const Cell<bool>,
    /// Not null while there is deferred work.
    pending: &'static AtomicPtr<release::Node>,
    /// Runs the deferred work.
    pub(super) drain: unsafe extern "C" fn(),
    /// The wrapper of a value, given the class for tensors in it or null.
    wrap: unsafe extern "C" fn(&ValueRef, *mut ffi::PyObject) -> *mut ffi::PyObject,
    /// `dlbridge.Tensor`.
    tensor_class: OnceClass,
    /// A tensor's wrapper. If the flag is set, it is the one in the tensor's wrapper slot.
    wrap_tensor: unsafe extern "C" fn(Tensor, bool) -> *mut ffi::PyObject,
    /// The class of a Rust struct, given the name of its module.
    instance_class: unsafe extern "C" fn(&'static ClassInfo, *const c_char) -> *mut ffi::PyObject,
    /// The class of the callables that `run_py_func` runs.
    py_func_class: OnceClass,
    /// Runs a `py_func`, given the caller's tensor class or null.
    run_py_func: unsafe extern "C" fn(
        *mut ffi::PyObject,
        *mut ffi::PyObject,
        RawArgs<'_>,
        &mut Value,
    ) -> Option<Error>,
    /// The `tp_dealloc` of every wrapper class, by which any copy recognises a wrapper.
    pub wrapper_dealloc: ffi::destructor,
    /// A capsule of a tensor, given whether it is versioned and whether it is a copy.
    export_capsule: unsafe extern "C" fn(Tensor, bool, bool) -> *mut ffi::PyObject,
    /// Whether a capsule came from `export_capsule`, and its deleter has run.
    is_released: unsafe extern "C" fn(*mut ffi::PyObject) -> bool,
    /// Sees to it that the deferred work runs soon, whatever the thread that deferred it does.
    schedule_sweep: extern "C" fn(),
}

/// The entries for open classes: those that Python may derive from or whose contents it collects.
///
/// Revision 0 knows nothing of these. If it owns the table, the first later copy makes them.
#[repr(C)]
pub(crate) struct OpenClasses {
    /// The `tp_dealloc` of every such class, by which any copy recognises one.
    pub dealloc: ffi::destructor,
    wrap: unsafe extern "C" fn(&ValueRef, *mut ffi::PyObject) -> *mut ffi::PyObject,
    instance_class: unsafe extern "C" fn(&'static ClassInfo, *const c_char) -> *mut ffi::PyObject,
}

static LOCAL_OPEN_CLASSES: OpenClasses = OpenClasses {
    dealloc: ThisCopy::OPEN_DEALLOC,
    wrap: entries::wrap,
    instance_class: entries::instance_class,
};

static OPEN_CLASSES: AtomicRef<&OpenClasses> = AtomicRef::new(&LOCAL_OPEN_CLASSES);

#[inline]
pub(crate) fn open_classes() -> &'static OpenClasses {
    OPEN_CLASSES.load()
}

/// This copy's table, which is used if it is the first to start.
static LOCAL: Runtime = Runtime {
    version: VERSION,
    size: size_of::<Runtime>() as u32,
    core: entries::core,
    namespace: AtomicPtr::new(ptr::null_mut()),
    closed_by: AtomicU64::new(0),
    attach: attach::attach,
    detach: attach::detach,
    enter_gate: attach::enter_gate,
    leave_gate: attach::leave_gate,
    defer: release::defer,
    will_drain: release::will_drain,
    pending: &release::PENDING.newest,
    drain: release::drain,
    wrap: entries::wrap,
    tensor_class: OnceClass::new(),
    wrap_tensor: entries::wrap_tensor,
    instance_class: entries::instance_class,
    py_func_class: OnceClass::new(),
    run_py_func: entries::run_py_func,
    wrapper_dealloc: ThisCopy::WRAPPER_DEALLOC,
    export_capsule: entries::export_capsule,
    is_released: entries::is_released,
    schedule_sweep: sweeper::schedule,
};

static CURRENT: AtomicRef<&Runtime> = AtomicRef::new(&LOCAL);

/// Caches `Runtime::tensor_class`, to save a pointer load in each call.
static TENSOR_CLASS: AtomicPtr<ffi::PyObject> = AtomicPtr::new(ptr::null_mut());

/// The table in use. Every way into this crate calls [`init`](super::init) first.
#[inline]
pub(crate) fn runtime() -> &'static Runtime {
    CURRENT.load()
}

/// Whether `class` is `dlbridge.Tensor`.
#[inline(always)]
pub(crate) fn is_native_tensor_class(class: &TypeObj<'_>) -> bool {
    class.as_ptr() == TENSOR_CLASS.load(Ordering::Relaxed)
}

/// Whether this copy uses the process's table yet. Any thread may ask.
#[inline(always)]
pub(crate) fn has_joined() -> bool {
    !TENSOR_CLASS.load(Ordering::Acquire).is_null()
}

/// A number that no other live thread has, and that is not 0.
#[inline]
fn this_thread() -> u64 {
    // This is the address of a thread-local of the first copy, so all copies agree on it. PyO3 0.29
    // has no binding for Python's own thread id.
    (runtime().will_drain)().addr() as u64
}

impl Runtime {
    /// Whether the table has the fields of revision 1, and its owner has sweepers.
    #[inline]
    pub fn has_revision_1(&self) -> bool {
        self.size as usize > std::mem::offset_of!(Self, schedule_sweep)
    }

    /// Sees to it that the deferred work runs soon. If the first copy cannot, this one does.
    pub(super) fn schedule_sweep(&self) {
        if self.has_revision_1() { (self.schedule_sweep)() } else { sweeper::schedule() }
    }

    #[inline]
    pub(super) fn has_pending_work(&self) -> bool {
        !self.pending.load(Ordering::Relaxed).is_null()
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed_by.load(Ordering::Relaxed) != 0
    }

    pub fn was_closed_by_this_thread(&self) -> bool {
        self.closed_by.load(Ordering::Relaxed) == this_thread()
    }

    pub fn was_closed_by_another_thread(&self) -> bool {
        self.is_closed() && !self.was_closed_by_this_thread()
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

    /// The static that all copies use under `name`: `local`, unless another copy has offered its
    /// own first. Unlike a field of this table, it is there even if an older release made the table.
    ///
    /// # Safety
    /// Every copy, of any release, must offer the same type under that name.
    pub unsafe fn agree_on<T: Sync>(
        &self,
        py: Python<'_>,
        name: &'static CStr,
        local: &'static T,
    ) -> Result<&'static T> {
        let entry = (name.to_str()?, static_capsule(py, local, name)?);
        let agreed = self.namespace(py)?.call_method1("setdefault", entry).or_error(py)?;
        // SAFETY: a capsule of that name holds a static of the type that the caller promises.
        Ok(capsule_pointer(&agreed, Some(name)).map_or(local, |it| unsafe { it.cast().as_ref() }))
    }

    /// `dlbridge.Tensor`.
    #[inline]
    pub fn tensor_class<'py>(&self, py: Python<'py>) -> Option<Borrowed<'_, 'py, PyType>> {
        self.tensor_class.get(py)
    }

    /// Whether `callable` is one that [`Runtime::run_py_func`] runs.
    #[inline(always)]
    pub fn is_py_func(&self, callable: &Obj<'_>) -> bool {
        callable.get_type_ptr().cast() == self.py_func_class.as_ptr()
    }

    /// The wrapper of `value`. Tensors in a container come out of it as `class`.
    #[inline]
    pub fn wrap<'py>(
        &self,
        py: Python<'py>,
        value: &ValueRef,
        class: TensorClass<'_, '_>,
    ) -> Result<Obj<'py>> {
        let is_open = || value.as_object().and_then(class_of).is_some_and(ClassInfo::has_options);
        let wrap =
            if !self.has_revision_1() && is_open() { open_classes().wrap } else { self.wrap };
        // SAFETY: the thread is attached, and the entry returns a new reference or raises.
        unsafe { owned(py, wrap(value, or_null(class))) }
    }

    /// A wrapper of `tensor`. With `is_remembered`, it is the one in the tensor's wrapper slot,
    /// which is made if need be. Otherwise it is a new one, and the slot is left alone.
    #[inline(always)]
    pub fn wrap_tensor<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        is_remembered: bool,
    ) -> Result<Obj<'py>> {
        // SAFETY: as in `wrap`.
        unsafe { owned(py, (self.wrap_tensor)(tensor, is_remembered)) }
    }

    /// The Python class of a Rust struct. If it is made now, its `__module__` is `module`.
    pub fn instance_class<'py>(
        &self,
        info: &'static ClassInfo,
        module: &Bound<'py, PyModule>,
    ) -> Result<Obj<'py>> {
        let py = module.py();
        let name = CString::new(utf8(&module.name().or_error(py)?)?).map_err(Error::from_std)?;
        let is_unknown = !self.has_revision_1() && info.has_options();
        let make = if is_unknown { open_classes().instance_class } else { self.instance_class };
        // SAFETY: as in `wrap`, and the name is a C string.
        unsafe { owned(py, make(info, name.as_ptr())) }
    }

    /// Runs the `py_func` `operation` for a caller whose tensors are of `class`.
    pub fn run_py_func(
        &self,
        operation: &Obj<'_>,
        class: TensorClass<'_, '_>,
        args: Args<'_>,
    ) -> Result<Value> {
        assert!(self.is_py_func(operation));
        let mut result = Value::NONE;
        // SAFETY: the thread is attached, and the operation has the class that the entry expects.
        let error = unsafe {
            (self.run_py_func)(operation.as_ptr(), or_null(class), RawArgs::new(args), &mut result)
        };
        error.map_or(Ok(result), Err)
    }

    /// A DLPack capsule of `tensor`.
    pub fn export_capsule<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        is_versioned: bool,
        is_copy: bool,
    ) -> Result<Obj<'py>> {
        // SAFETY: as in `wrap`.
        unsafe { owned(py, (self.export_capsule)(tensor, is_versioned, is_copy)) }
    }

    /// Whether `capsule` came from [`Runtime::export_capsule`], and its deleter has run.
    pub fn is_released(&self, capsule: &Bound<'_, PyCapsule>) -> bool {
        // SAFETY: the thread is attached, and it is a capsule.
        unsafe { (self.is_released)(capsule.as_ptr()) }
    }
}

fn or_null(class: TensorClass<'_, '_>) -> *mut ffi::PyObject {
    class.map_or(ptr::null_mut(), |class| class.as_ptr())
}

/// Whether a copy of dlbridge has published its table in this interpreter.
pub(crate) fn is_published(py: Python<'_>) -> Result<bool> {
    interpreter_dict(py)?.contains(KEY.to_str()?).or_error(py)
}

/// Gives this copy's table the classes that [`Services`] makes instances of.
pub(crate) fn set_namespace(namespace: Bound<'_, PyDict>) -> Result<()> {
    let py = namespace.py();
    let class = |name| namespace.as_any().get_item(name).or_error(py)?.cast_into().or_error(py);
    LOCAL.tensor_class.set(class("Tensor")?);
    LOCAL.py_func_class.set(class("PyFunc")?);
    LOCAL.namespace.store(namespace.into_ptr(), Ordering::Release);
    Ok(())
}

/// Publishes this copy's table, or else switches to the one that another copy has published.
pub(crate) fn publish_or_join(py: Python<'_>) -> Result<()> {
    let entry = (KEY.to_str()?, static_capsule(py, &LOCAL, KEY)?);
    let published = interpreter_dict(py)?.call_method1("setdefault", entry).or_error(py)?;
    let table = capsule_pointer(&published, Some(KEY)).map(|table| table.cast::<Runtime>());
    // SAFETY: a capsule of that name holds a static table, whose version comes first. This version
    // says that the table has at least our fields.
    let table =
        unsafe { table.filter(|it| it.cast::<u32>().read() == VERSION).map(|it| it.as_ref()) };
    let table = table.ok_or_else(|| {
        Error::new("ImportError", "this process already uses an incompatible dlbridge")
    })?;
    join((table.core)())?;
    CURRENT.store(table);
    // SAFETY: the snapshot of the ABI keeps the layout as it is.
    let open = unsafe { table.agree_on(py, c"dlbridge.open_classes", &LOCAL_OPEN_CLASSES) };
    OPEN_CLASSES.store(open?);
    TENSOR_CLASS.store(table.tensor_class.as_ptr(), Ordering::Release);
    Ok(())
}

/// The C forms of the [`Services`]. The safe methods of [`Runtime`] are their only callers, and
/// those pass live objects of the right classes on an attached thread.
mod entries {
    use dlbridge_core::for_python::shared;
    use pyo3::ffi::PyObject;

    use super::*;
    use crate::cpython::entry::{argument, attached, returning_error, returning_object};

    /// # Safety
    /// `class` must be null or a class that lives for `'a`.
    unsafe fn tensor_class<'a>(py: Python<'a>, class: *mut PyObject) -> TensorClass<'a, 'a> {
        // SAFETY: the caller's promise.
        unsafe { Some(Borrowed::from_ptr_or_opt(py, class)?.cast_unchecked()) }
    }

    pub extern "C" fn core() -> &'static Shared {
        shared()
    }

    pub unsafe extern "C" fn wrap(value: &ValueRef, class: *mut PyObject) -> *mut PyObject {
        // SAFETY: see the module's comment.
        unsafe { returning_object(|py| ThisCopy::wrap(py, value, tensor_class(py, class))) }
    }

    pub unsafe extern "C" fn wrap_tensor(tensor: Tensor, is_remembered: bool) -> *mut PyObject {
        // SAFETY: see the module's comment.
        unsafe { returning_object(|py| ThisCopy::wrap_tensor(py, tensor, is_remembered)) }
    }

    pub unsafe extern "C" fn instance_class(
        info: &'static ClassInfo,
        module: *const c_char,
    ) -> *mut PyObject {
        // SAFETY: see the module's comment. The name is a C string.
        unsafe {
            returning_object(|py| {
                ThisCopy::instance_class(py, info, CStr::from_ptr(module).to_str()?)
            })
        }
    }

    pub unsafe extern "C" fn run_py_func(
        operation: *mut PyObject,
        class: *mut PyObject,
        args: RawArgs<'_>,
        result: &mut Value,
    ) -> Option<Error> {
        // SAFETY: see the module's comment.
        returning_error(result, || unsafe {
            attached(|py| {
                ThisCopy::run_py_func(argument(py, &operation), tensor_class(py, class), args.get())
            })
        })
    }

    pub unsafe extern "C" fn export_capsule(
        tensor: Tensor,
        is_versioned: bool,
        is_copy: bool,
    ) -> *mut PyObject {
        // SAFETY: see the module's comment.
        unsafe {
            returning_object(|py| ThisCopy::export_capsule(py, tensor, is_versioned, is_copy))
        }
    }

    pub unsafe extern "C" fn is_released(capsule: *mut PyObject) -> bool {
        // SAFETY: see the module's comment.
        unsafe { attached(|py| ThisCopy::is_released(argument(py, &capsule))) }
    }
}
