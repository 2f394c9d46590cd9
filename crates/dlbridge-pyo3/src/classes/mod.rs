//! The Python classes of native values.

pub(crate) mod builder;
pub(crate) mod copying;
mod define;
pub(crate) mod dtype_and_device;
pub(crate) mod exception;
mod function;
pub(crate) mod inheritance;
pub(crate) mod instance;
pub(crate) mod lent;
mod mapping;
pub(crate) mod moved;
mod panic;
pub(crate) mod pickling;
mod reflected;
mod sequence;
pub(crate) mod state;
pub(crate) mod tensor;
mod tensor_items;

use dlbridge_core::for_python::{ForeignType, Unpacked, class_of};
use dlbridge_core::{Error, FromValue, IntoValue, Result, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use self::copying::define_no_copies;
use self::define::Definition;
use crate::call::BUILTINS;
use crate::call::py_func::PyFunc;
use crate::convert::{PySink, read_object, type_name};
use crate::cpython::{Arguments, OrError};
use crate::runtime::{StrongRef, check_stack, runtime};
use crate::tensor::frameworks::tvm_ffi;
use crate::wrapper::Behaviour;
use crate::{Obj, TypeObj, cpython, wrapper};

/// The classes of the first copy of dlbridge, which alone makes the wrappers that are not open.
struct Classes {
    object: StrongRef,
    tensor: StrongRef,
    function: StrongRef,
    method: StrongRef,
    array: StrongRef,
    list: StrongRef,
    map: StrongRef,
    dict: StrongRef,
    dtype: StrongRef,
    device: StrongRef,
    contents: StrongRef,
    /// A dict from the address of a Rust class's description, or a foreign class's key, to its
    /// Python class.
    instances: StrongRef,
}

static CLASSES: PyOnceLock<Classes> = PyOnceLock::new();

/// Finds the classes in the shared namespace. A later copy does so too if it makes the open ones.
fn classes(py: Python<'_>) -> Result<&'static Classes> {
    if let Some(classes) = CLASSES.get(py) {
        return Ok(classes);
    }
    let find = |name| runtime().get(py, name).map(StrongRef::new);
    let object = find("Object")?;
    let contents =
        Definition::new(&as_class(py, &object)?, c"dlbridge.Contents", c"", Behaviour::Contents)?;
    let classes = Classes {
        object,
        tensor: find("Tensor")?,
        function: find("Function")?,
        method: find("Method")?,
        array: find("Array")?,
        list: find("List")?,
        map: find("Map")?,
        dict: find("Dict")?,
        dtype: find("DataType")?,
        device: find("Device")?,
        contents: StrongRef::new(contents.finish().into_any()),
        instances: StrongRef::new(PyDict::new(py).into_any()),
    };
    // Another thread may have been quicker.
    let _ = CLASSES.set(py, classes);
    Ok(CLASSES.get(py).expect("it has been set"))
}

fn as_class<'py>(py: Python<'py>, class: &StrongRef) -> Result<TypeObj<'py>> {
    class.bind(py).clone().cast_into().or_error(py)
}

/// Makes the classes and tables, and puts them into the shared `namespace`.
pub(crate) fn define_all(namespace: &Bound<'_, PyDict>) -> Result<()> {
    let py = namespace.py();
    let publish =
        |class: TypeObj<'_>| namespace.set_item(class.name().or_error(py)?, &class).or_error(py);
    let base = define_object(py)?;
    publish(moved::define(&base)?)?;
    publish(panic::define(py)?)?;
    namespace.set_item(BUILTINS, PyDict::new(py)).or_error(py)?;
    let get_class = wrap_pyfunction!(reflected::get_class, py).or_error(py)?;
    get_class.setattr("__module__", "dlbridge").or_error(py)?;
    namespace.set_item("get_class", get_class).or_error(py)?;
    namespace.set_item("PyFunc", py.get_type::<PyFunc>()).or_error(py)?;
    namespace.set_item(crate::error::REGISTRY, PyDict::new(py)).or_error(py)?;
    tvm_ffi::watch(py)?;
    publish(tensor::define(&base)?)?;
    publish(function::define(&base)?)?;
    publish(function::define_method(&base)?)?;
    publish(sequence::define_array(&base)?)?;
    publish(sequence::define_list(&base)?)?;
    publish(mapping::define_map(&base)?)?;
    publish(mapping::define_dict(&base)?)?;
    publish(dtype_and_device::define_dtype(&base)?)?;
    publish(dtype_and_device::define_device(&base)?)?;
    publish(base)
}

fn define_object(py: Python<'_>) -> Result<TypeObj<'_>> {
    fn address(object: &Obj<'_>) -> Option<usize> {
        Some(wrapper::value_of(object)?.as_object()?.as_raw().addr())
    }
    let class = Definition::root(
        py,
        c"dlbridge.Object",
        c"A native object. Two are equal if they wrap the same one.",
    )?;
    class.method(c"__eq__", c"", |this, arguments| {
        let [other] = arguments.exactly()?;
        comparison(this.py(), address(other).map(|other| address(this) == Some(other)))
    })?;
    class.method(c"__hash__", c"", |this, _| {
        into_python(this.py(), address(this).unwrap_or(0) >> 4)
    })?;
    class.method(c"__reduce_ex__", c"", |this, arguments| {
        if state::is_instance(this) {
            state::reduce(this)
        } else {
            ask_package("reduce", this, arguments)
        }
    })?;
    class.set("__tvm_ffi_object__", tvm_ffi::ObjectProtocol)?;
    Ok(class.finish())
}

/// Implements a method of one argument by calling the function `name` of `dlbridge._pickle`.
fn ask_package<'py>(name: &str, this: &Obj<'py>, arguments: Arguments<'py>) -> Result<Obj<'py>> {
    let ([argument], py) = (arguments.exactly()?, this.py());
    pickling::format(py).and_then(|format| format.call_method1(name, (this, argument))).or_error(py)
}

/// The class of the objects that stand for what an open instance's struct holds.
pub(crate) fn contents_class(py: Python<'_>) -> Result<TypeObj<'_>> {
    as_class(py, &classes(py)?.contents)
}

/// Whether `object` is a method of a native class.
pub(crate) fn is_method(object: &Obj<'_>) -> Result<bool> {
    let py = object.py();
    Ok(cpython::class_of(object).is(classes(py)?.method.bind(py)))
}

/// The class that wraps `value`.
#[inline]
pub(crate) fn class_for<'py>(py: Python<'py>, value: &ValueRef) -> Result<TypeObj<'py>> {
    let classes = classes(py)?;
    let class = match value.unpack() {
        Unpacked::Tensor(_) => &classes.tensor,
        Unpacked::Function(_) => &classes.function,
        Unpacked::Array(_) => &classes.array,
        Unpacked::List(_) => &classes.list,
        Unpacked::Map(map) if map.as_dict().is_some() => &classes.dict,
        Unpacked::Map(_) => &classes.map,
        Unpacked::DataType(_) => &classes.dtype,
        Unpacked::Device(_) => &classes.device,
        _ => match value.as_object().and_then(class_of) {
            Some(info) => return instance::class_for(py, info, "dlbridge"),
            None => match value.as_object().and_then(ForeignType::of) {
                Some(foreign) => return reflected::class_for(py, foreign),
                None => &classes.object,
            },
        },
    };
    as_class(py, class)
}

/// The value that the receiver of a method holds, as a `T`.
fn wrapped<T: for<'a> FromValue<'a>>(this: &Obj<'_>) -> Result<T> {
    let not_a_wrapper = || {
        Error::type_error(format!(
            "{} is not a dlbridge object",
            type_name(&cpython::class_of(this))
        ))
    };
    wrapper::value_of(this).ok_or_else(not_a_wrapper)?.get()
}

/// Converts a method's result.
fn into_python<'py>(py: Python<'py>, value: impl IntoValue) -> Result<Obj<'py>> {
    value.into_value(PySink::new(py, None))
}

/// Converts an element of the container `this`.
fn element_into_python<'py>(this: &Obj<'py>, value: impl IntoValue) -> Result<Obj<'py>> {
    // `repr`, `==` and `hash` recurse through here, and mutable containers can be of any depth.
    check_stack()?;
    let is_mutable = wrapper::value_of(this).is_some_and(|value| match value.unpack() {
        Unpacked::Map(map) => map.as_dict().is_some(),
        other => matches!(other, Unpacked::List(_)),
    });
    // With `object` as the tensor class, a tensor that Python put in comes out as the same object.
    let fallback = is_mutable.then(|| this.py().get_type::<PyAny>());
    let class = wrapper::tensor_class_of(this).or(fallback.as_ref().map(Bound::as_borrowed));
    value.into_value(PySink::new(this.py(), class))
}

/// Drops what a method has taken out of a container, and returns `None`.
fn discard(py: Python<'_>, values: impl IntoIterator<Item = Value>) -> Result<Obj<'_>> {
    values.into_iter().for_each(|value| crate::runtime::release_value(py, value));
    into_python(py, ())
}

/// The result of `__eq__`; `None` leaves the answer to the other operand.
fn comparison(py: Python<'_>, equal: Option<bool>) -> Result<Obj<'_>> {
    equal.map_or_else(|| Ok(py.NotImplemented().into_bound(py)), |equal| into_python(py, equal))
}
