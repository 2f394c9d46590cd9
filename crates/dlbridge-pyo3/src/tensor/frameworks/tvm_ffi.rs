//! The Python objects of `apache-tvm-ffi`, and what it asks of ours.
//!
//! Its tensors come by the exchange protocol, and its strings and shapes are builtin types.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge_core::for_python::attach_tvm_ffi;
use dlbridge_core::{
    DataType, Device, Error, Function, Result, Value, register_global_func, remove_global_func,
};
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use super::{get_or_load, lookup};
use crate::convert::{Route, Rule};
use crate::cpython::OrError;
use crate::error::Exception;
use crate::runtime::{StrongRef, runtime};
use crate::tensor::tvm_object_in;
use crate::{Obj, wrapper};

const PACKAGE: &str = "tvm_ffi";

pub(crate) static OBJECT: Rule = Rule {
    claims: |class| {
        let is_object = class.inherits(PACKAGE, "CObject") || class.inherits(PACKAGE, "Object");
        Ok(is_object && class.has("__chandle__")? && !class.inherits(PACKAGE, "Tensor"))
    },
    route: Route::Foreign(tvm_object_in),
};

/// It derives from `str`, so this rule must come before that of strings.
pub(crate) static DTYPE: Rule = Rule {
    claims: |class| Ok(class.inherits(PACKAGE, "dtype")),
    route: Route::Leaf(|dtype| {
        Ok(Value::text(dtype.extract::<&str>().or_error(dtype.py())?)?.get::<DataType>()?.into())
    }),
};

pub(crate) static DEVICE: Rule = Rule {
    claims: |class| Ok(class.inherits(PACKAGE, "Device")),
    route: Route::Leaf(|device| {
        let read = || -> PyResult<_> {
            let device_type = device.call_method0("dlpack_device_type")?.extract()?;
            Ok(Device::new(device_type, device.getattr("index")?.extract()?))
        };
        Ok(read().or_error(device.py())?.into())
    }),
};

/// `value` as an object of `tvm_ffi`. That package makes its objects only from the results of
/// calls, so this has it call a function that returns `value`.
fn export<'py>(py: Python<'py>, value: Value) -> Result<Obj<'py>> {
    thread_local!(static PENDING: Cell<Value> = const { Cell::new(Value::NONE) });
    static FETCH: PyOnceLock<StrongRef> = PyOnceLock::new();
    let fetch = get_or_load(py, &FETCH, |py| {
        // Several threads may get here at once, so each registers the function under its own name.
        static ATTEMPTS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("dlbridge.fetch_pending.{}", ATTEMPTS.fetch_add(1, Ordering::Relaxed));
        let get = lookup(py, PACKAGE, "get_global_func")?;
        register_global_func(&name, Function::new(|| PENDING.take()))?;
        let fetch = get.call1((&name,)).or_error(py);
        remove_global_func(&name);
        fetch.map(StrongRef::new)
    })?;
    let outer = PENDING.replace(value);
    let exported = fetch.bind(py).call0().or_error(py);
    PENDING.set(outer);
    exported
}

/// The method `__tvm_ffi_object__`, by which `tvm_ffi` takes a wrapper for the object in it.
///
/// It looks for the name on the class, so the classes that have a better protocol must hide it.
#[pyclass(frozen, module = "dlbridge")]
pub(crate) struct ObjectProtocol;

#[pymethods]
impl ObjectProtocol {
    fn __get__<'py>(
        this: &Bound<'py, Self>,
        instance: Option<&Obj<'py>>,
        class: Option<&Bound<'py, PyType>>,
    ) -> PyResult<Obj<'py>> {
        let (py, class) = (this.py(), class.cloned().or_else(|| instance.map(|it| it.get_type())));
        for name in ["Tensor", "DataType", "Device", "Moved"] {
            let hiding = runtime().get(py, name).map_err(Exception::from)?;
            if class.as_ref().is_some_and(|class| class.is(&hiding)) {
                return Err(PyAttributeError::new_err("__tvm_ffi_object__"));
            }
        }
        match instance {
            Some(instance) => py.import("types")?.call_method1("MethodType", (this, instance)),
            None => Ok(this.clone().into_any()),
        }
    }

    fn __call__<'py>(&self, instance: &Obj<'py>) -> Result<Obj<'py>, Exception> {
        let value = wrapper::open_value(instance)
            .or_else(|| Some(wrapper::object_of(instance)?.clone().into()));
        let value = value.ok_or_else(|| Error::type_error("expected a dlbridge object"))?;
        Ok(export(instance.py(), value)?)
    }
}

/// A finder of no modules. It hears when `tvm_ffi` is imported, which loads `libtvm_ffi`.
#[pyclass(frozen, module = "dlbridge")]
struct ImportWatcher;

#[pymethods]
impl ImportWatcher {
    #[pyo3(signature = (name, *_rest, **_named))]
    fn find_spec(
        &self,
        name: &Obj<'_>,
        _rest: &Bound<'_, PyTuple>,
        _named: Option<&Bound<'_, PyDict>>,
    ) {
        // The package loads the library before it imports its extension.
        if name.extract::<&str>().is_ok_and(|name| name == "tvm_ffi.core") {
            attach_tvm_ffi();
        }
    }
}

/// Sees to it that `tvm_ffi` finds our global functions, whether it has been imported or will be.
pub(crate) fn watch(py: Python<'_>) -> Result<()> {
    if attach_tvm_ffi() {
        return Ok(());
    }
    lookup(py, "sys", "meta_path")?
        .call_method1("insert", (0, ImportWatcher))
        .or_error(py)
        .map(drop)
}
