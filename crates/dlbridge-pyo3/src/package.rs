//! The native half of the `dlbridge` Python package.

use dlbridge_core::{Function, Result, Tensor, Value};
use pyo3::prelude::*;
use pyo3::types::PyModule;

use crate::builtin::Erased;
use crate::callback::Callback;
use crate::convert::take;
use crate::exception::Exception;
use crate::runtime::{init, runtime};
use crate::{Obj, tensor, to_python, wrapper};

const CLASSES: [&str; 11] = [
    "Array",
    "DataType",
    "Device",
    "Dict",
    "Function",
    "List",
    "Map",
    "Moved",
    "Object",
    "PanicError",
    "Tensor",
];

/// Adds the package's classes and functions to `module`.
pub fn fill_package(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    init(py).map_err(Exception::from)?;
    for name in CLASSES {
        module.add(name, runtime().get(py, name).map_err(Exception::from)?)?;
    }
    module.add_function(wrap_pyfunction!(from_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(convert_func, module)?)?;
    module.add_function(wrap_pyfunction!(move_value, module)?)?;
    module.add_function(wrap_pyfunction!(set_global, module)?)?;
    module.add_function(wrap_pyfunction!(get_global, module)?)?;
    module.add_function(wrap_pyfunction!(remove_global, module)?)?;
    module.add_function(wrap_pyfunction!(list_global_funcs, module)?)
}

/// Wraps any framework's tensor, a DLPack capsule or a buffer as a Tensor, without a copy.
#[pyfunction]
fn from_dlpack<'py>(x: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    Ok(tensor::as_native(x.py(), &take::<Tensor>(x, "from_dlpack(): argument 'x'")?)?)
}

/// Wraps a callable as a Function.
///
/// Its tensor arguments arrive as tensor_cls. Without one they take the type of the first tensor
/// in the call that the Function is passed to.
#[pyfunction]
#[pyo3(signature = (f, tensor_cls = None))]
fn convert_func<'py>(f: &Obj<'py>, tensor_cls: Option<&Obj<'py>>) -> Result<Obj<'py>, Exception> {
    let py = f.py();
    let class = tensor_cls.map(tensor::check_producible).transpose()?;
    let function = match wrapper::value_of(f).map(|value| value.get::<Function>()) {
        Some(Ok(_)) if class.is_none() => return Ok(f.clone()),
        Some(Ok(function)) => Some(function),
        _ if f.is_callable() => Erased::find(f)?,
        _ => Some(take(f, "convert_func(): argument 'f'")?),
    };
    let class = class.as_ref().map(Bound::as_borrowed);
    let function = match function.as_ref().map(|function| (function, Callback::of(function))) {
        Some((native, None)) if class.is_none() => native.clone(),
        Some((_, Some(callback))) => Callback::function(callback.callable(py), None, class),
        _ => Callback::function(f, None, class),
    };
    Ok(wrapper::wrap(py, &Value::from(function), None)?)
}

/// Marks a value to be moved into the one call that it is passed to.
///
/// The callee takes over this reference. If Python keeps no other, it is the sole owner.
#[pyfunction]
#[pyo3(name = "move")]
fn move_value<'py>(value: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    Ok(crate::classes::moved::new(value)?)
}

#[pyfunction]
fn set_global(name: &str, f: &Obj<'_>, replace: bool) -> Result<(), Exception> {
    let function = take(f, "register_global_func(): argument 'f'")?;
    if replace {
        release(f.py(), dlbridge_core::replace_global_func(name, function));
        return Ok(());
    }
    Ok(dlbridge_core::register_global_func(name, function)?)
}

#[pyfunction]
fn get_global<'py>(py: Python<'py>, name: &str) -> PyResult<Obj<'py>> {
    to_python(py, dlbridge_core::get_global_func(name))
}

#[pyfunction]
fn remove_global(py: Python<'_>, name: &str) -> bool {
    release(py, dlbridge_core::remove_global_func(name))
}

/// Drops a function whose closure may have a destructor that waits. Says whether there was one.
fn release(py: Python<'_>, function: Option<Function>) -> bool {
    function.map(|function| crate::thread::without_gil(py, || drop(function))).is_some()
}

/// The names of all global functions, sorted.
#[pyfunction]
fn list_global_funcs() -> Vec<String> {
    dlbridge_core::list_global_funcs()
}
