//! The native half of the `dlbridge` Python package.

mod executor;
mod loader;
mod native_op;
mod op;
mod pickle;
mod routes;
mod waiting;
mod with_builtins;

use dlbridge_core::for_python::memory;
use dlbridge_core::{Error, Function, Result, Status, Tensor, Value};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyModule, PyType};

use crate::convert::read_object;
use crate::error::Exception;
use crate::runtime::{release_value, runtime};
use crate::{Obj, tensor, to_python};

const CLASSES: [&str; 12] = [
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
    "PyFunc",
    "Tensor",
];

/// Adds the package's classes and functions to `module`.
pub fn fill_package(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    crate::initialize(py)?;
    // A plain library that logs has no Python side of its own.
    crate::logging::SINK.offer();
    for name in CLASSES {
        module.add(name, runtime().get(py, name).map_err(Exception::from)?)?;
    }
    module.add("get_class", runtime().get(py, "get_class").map_err(Exception::from)?)?;
    op::add_to(module)?;
    native_op::add_to(module)?;
    module.add_class::<executor::Executor>()?;
    module.add_class::<executor::Future>()?;
    module.add_class::<loader::Library>()?;
    module.add_class::<with_builtins::WithBuiltins>()?;
    pickle::add_to(module)?;
    module.add_function(wrap_pyfunction!(executor::submit, module)?)?;
    module.add_function(wrap_pyfunction!(register_error, module)?)?;
    module.add_function(wrap_pyfunction!(status_of, module)?)?;
    module.add_function(wrap_pyfunction!(waiting::_wait_on, module)?)?;
    module.add_function(wrap_pyfunction!(_route_of, module)?)?;
    module.add_function(wrap_pyfunction!(from_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(convert_func, module)?)?;
    module.add_function(wrap_pyfunction!(move_value, module)?)?;
    module.add_function(wrap_pyfunction!(hints_of, module)?)?;
    module.add_function(wrap_pyfunction!(tensor_class_of, module)?)?;
    module.add_function(wrap_pyfunction!(hint_kinds, module)?)?;
    module.add_function(wrap_pyfunction!(set_global, module)?)?;
    module.add_function(wrap_pyfunction!(get_global, module)?)?;
    module.add_function(wrap_pyfunction!(remove_global, module)?)?;
    module.add_function(wrap_pyfunction!(list_global_funcs, module)?)
}

/// Wraps any framework's tensor, a DLPack capsule or a buffer as a Tensor, without a copy.
#[pyfunction]
fn from_dlpack<'py>(x: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    Ok(tensor::as_native(x.py(), &read_object::<Tensor>(x, "from_dlpack(): argument 'x'")?)?)
}

/// The name of the way by which the tensor x reaches Rust.
#[pyfunction]
fn _route_of(x: &Obj<'_>) -> Result<&'static str, Exception> {
    Ok(routes::route_of(x)?)
}

/// Wraps a callable as a Function.
///
/// Its tensor arguments arrive as tensor_cls. Without one they take the type of the first tensor
/// in the call that the Function is passed to. With builtins, it gets real lists, tuples and dicts
/// from any caller.
#[pyfunction]
#[pyo3(signature = (f, tensor_cls = None, *, builtins = false))]
fn convert_func<'py>(
    f: &Obj<'py>,
    tensor_cls: Option<&Obj<'py>>,
    builtins: bool,
) -> Result<Obj<'py>, Exception> {
    if tensor_cls.is_none() && !builtins && f.get_type().is(&runtime().get(f.py(), "Function")?) {
        return Ok(f.clone());
    }
    let mut function = crate::convert_func(f, tensor_cls)?;
    if builtins {
        function = with_builtins::wrap(f.py(), function)?;
    }
    Ok(runtime().wrap(f.py(), &Value::from(function), None)?)
}

/// Marks a value to be moved into the one call that it is passed to.
///
/// The callee takes over this reference. If Python keeps no other, it is the sole owner.
#[pyfunction]
#[pyo3(name = "move")]
fn move_value<'py>(value: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    Ok(runtime().get(value.py(), "Moved")?.call1((value,))?)
}

/// The types of an exported function's result and parameters, or None for any other callable.
#[pyfunction]
fn hints_of<'py>(f: &Obj<'py>) -> Result<Obj<'py>, Exception> {
    let summary = read_object::<Function>(f, "the function")?.summary();
    Ok(to_python(f.py(), summary.and_then(|summary| summary.hints()))?)
}

/// The path of the class that an exported function's tensors always go out as, or None.
#[pyfunction]
fn tensor_class_of(f: &Obj<'_>) -> Result<Option<&'static str>, Exception> {
    let summary = read_object::<Function>(f, "the function")?.summary();
    Ok(summary.and_then(|summary| summary.tensor_class()).map(|class| class.path()))
}

/// The annotations of a kind of hint: as a result, as a parameter, and as a library's result.
type Annotations = (&'static str, &'static str, &'static str);

/// Each kind of hint, with its names in TVM FFI's schemas and its annotations.
#[pyfunction]
fn hint_kinds() -> Vec<(&'static str, Vec<&'static str>, Annotations)> {
    let rows = dlbridge_core::for_macros::hint_kinds::ALL.iter().map(|kind| {
        let [parameter, library_result] =
            [kind.parameter, kind.library_result].map(|it| it.unwrap_or(kind.result));
        (kind.name, kind.tvm_names.to_vec(), (kind.result, parameter, library_result))
    });
    rows.collect()
}

#[pyfunction]
fn set_global(name: &str, f: &Obj<'_>, replace: bool) -> Result<(), Exception> {
    let function = read_object(f, "register_global_func(): argument 'f'")?;
    // The registry copies the name, and replacing a function has no way to fail.
    memory::make_room_for::<[u8; 2]>(name.len())?;
    if replace {
        release(f.py(), dlbridge_core::replace_global_func(name, function));
        return Ok(());
    }
    Ok(dlbridge_core::register_global_func(name, function)?)
}

#[pyfunction]
fn get_global<'py>(py: Python<'py>, name: &str) -> PyResult<Obj<'py>> {
    // A failed lookup would look like a missing function.
    memory::make_room(name.len()).map_err(Exception::from)?;
    to_python(py, dlbridge_core::get_global_func(name))
}

#[pyfunction]
fn remove_global(py: Python<'_>, name: &str) -> bool {
    release(py, dlbridge_core::remove_global_func(name))
}

/// Drops a function whose closure may have a destructor that waits. Says whether there was one.
fn release(py: Python<'_>, function: Option<Function>) -> bool {
    function.map(|function| release_value(py, function.into())).is_some()
}

/// The names of all global functions, sorted.
#[pyfunction]
fn list_global_funcs() -> Vec<String> {
    dlbridge_core::list_global_funcs()
}

/// Gives an exception class, and its subclasses, a canonical status code such as "NOT_FOUND".
///
/// A Rust error whose kind is the class's name is then raised as that class.
#[pyfunction]
fn register_error(cls: &Bound<'_, PyType>, status: &str) -> Result<(), Exception> {
    if !cls.is_subclass_of::<PyBaseException>()? {
        let name = crate::cpython::text_of(&cls.name()?)?;
        return Err(Error::type_error(format!("{name} is not an exception class")).into());
    }
    let failures = || (1..).map_while(Status::from_code);
    let Some(status) = failures().find(|known| known.name() == status) else {
        let names: Vec<_> = failures().map(Status::name).collect();
        return Err(
            Error::value_error(format!("the status must be one of {}", names.join(", "))).into()
        );
    };
    cls.setattr(crate::error::STATUS_ATTRIBUTE, status as i32)?;
    Ok(runtime().get(cls.py(), crate::error::REGISTRY)?.set_item(cls.name()?, cls)?)
}

/// The canonical status code that Rust sees for an exception, such as "INVALID_ARGUMENT".
#[pyfunction]
fn status_of(exception: &Bound<'_, PyBaseException>) -> &'static str {
    crate::error::status_of(exception).name()
}
