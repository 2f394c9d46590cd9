//! Starts this copy of dlbridge, and fills the runtime's table and the core's hooks.

use std::sync::atomic::AtomicU64;

use dlbridge_core::for_macros::ClassInfo;
use dlbridge_core::for_python::{
    Args, AsyncCallsSlot, HostHooks, HostObject, LogSlot, OrphanedWrapper, StrRef,
};
use dlbridge_core::{Error, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::call::{EXECUTOR_SCOPES, check_interrupt, py_func, take_exception};
use crate::convert::{PySink, answers, read_object};
use crate::cpython::entry::returning_error;
use crate::cpython::{host_object, optional_attribute};
use crate::error::{EXCEPTION_HOOKS, adopt_error};
use crate::runtime::{self, Services, ThisCopy, with_python};
use crate::tensor::capsule;
use crate::{Obj, TensorClass, classes, wrapper};

impl Services for ThisCopy {
    const WRAPPER_DEALLOC: pyo3::ffi::destructor = wrapper::dealloc::<false>;
    const OPEN_DEALLOC: pyo3::ffi::destructor = wrapper::dealloc::<true>;

    fn start(py: Python<'_>) -> Result<()> {
        crate::cpython::check_main_interpreter(py)?;
        if !runtime::is_published(py)? {
            crate::cpython::check_digits(py)?;
            let namespace = PyDict::new(py);
            classes::define_all(&namespace)?;
            runtime::set_namespace(namespace)?;
            HOOKS.install();
            runtime::watch_exit(py)?;
        }
        // The code above runs Python, so another copy may have published its table meanwhile. This
        // copy then joins that one, and the classes made above are never used.
        runtime::publish_or_join(py)?;
        runtime::borrowed::join(py)?;
        dlbridge_core::for_python::set_error_adopter(adopt_error);
        HOOKS.complete_installed();
        crate::call::ASYNC_CALLS.offer();
        runtime::watch_fork();
        runtime::find_main_thread(py);
        runtime::lend_detach();
        #[cfg(target_os = "linux")]
        runtime::pyo3_record::correct_from_now_on(py);
        Ok(())
    }

    fn to_builtins<'py>(
        py: Python<'py>,
        value: &ValueRef,
        class: TensorClass<'_, 'py>,
    ) -> Result<Obj<'py>> {
        PySink::new(py, class).builtins(value)
    }

    fn wrap<'py>(
        py: Python<'py>,
        value: &ValueRef,
        class: TensorClass<'_, '_>,
    ) -> Result<Obj<'py>> {
        wrapper::make_wrapper(py, value, class)
    }

    #[inline(always)]
    fn wrap_tensor(py: Python<'_>, tensor: Tensor, is_remembered: bool) -> Result<Obj<'_>> {
        wrapper::make_tensor_wrapper(py, tensor, is_remembered)
    }

    fn instance_class<'py>(
        py: Python<'py>,
        info: &'static ClassInfo,
        module: &str,
    ) -> Result<Obj<'py>> {
        Ok(classes::instance::class_for(py, info, module)?.into_any())
    }

    fn run_py_func(
        operation: &Obj<'_>,
        class: TensorClass<'_, '_>,
        args: Args<'_>,
    ) -> Result<Value> {
        py_func::run(operation, class, args)
    }

    fn export_capsule(
        py: Python<'_>,
        tensor: Tensor,
        is_versioned: bool,
        is_copy: bool,
    ) -> Result<Obj<'_>> {
        capsule::new_capsule(py, tensor, is_versioned, is_copy)
    }

    fn is_released(capsule: &Bound<'_, PyCapsule>) -> bool {
        capsule::is_released(capsule)
    }
}

static LOG: LogSlot = LogSlot::new(None);
static ASYNC_CALLS: AsyncCallsSlot = AsyncCallsSlot::new(None);
static COLLECTOR_ROUND: AtomicU64 = AtomicU64::new(0);

static HOOKS: HostHooks = HostHooks {
    size: size_of::<HostHooks>(),
    check_interrupt,
    free_wrapper,
    attribute,
    call_by_token: py_func::call_by_token,
    scalar_type: classes::dtype_and_device::scalar_type,
    check_stack,
    is_exiting: runtime::is_exiting,
    before_foreign_call: runtime::before_foreign_call,
    release_foreign: runtime::release_foreign,
    take_exception,
    executor_scopes: EXECUTOR_SCOPES,
    release_unlocked: runtime::release_unlocked,
    attached: answers::attached,
    ask: answers::ask,
    exceptions: EXCEPTION_HOOKS,
    log: &LOG,
    detached: runtime::run_detached,
    is_callback_thread: runtime::is_callback_thread,
    collector_round: &COLLECTOR_ROUND,
    async_calls: &ASYNC_CALLS,
};

/// Only revision 0 leaves anything in the wrapper slot of a dead object.
extern "C" fn free_wrapper(_: OrphanedWrapper) {}

extern "C" fn check_stack() -> Option<Error> {
    runtime::check_stack().err()
}

extern "C" fn attribute(
    object: HostObject<'_>,
    name: StrRef<'_>,
    value: &mut Value,
    found: &mut bool,
) -> Option<Error> {
    let read = |py: Python<'_>| {
        let attribute = optional_attribute(&host_object(py, object), name.get())?;
        *found = attribute.is_some();
        attribute.map_or(Ok(Value::NONE), |attribute| read_object(&attribute, "an attribute"))
    };
    returning_error(value, || with_python(read))
}
