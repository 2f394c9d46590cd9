//! How each Python class is converted: decided once, and then found in a table.

use dlbridge_core::{Pointer, Result, Value};
use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyCapsule, PyDict, PyFloat, PyInt, PyList, PyNone, PyString,
    PyTuple,
};

use super::Lineage;
use super::class_cache::ClassCache;
use super::from_object::{integer, real};
use crate::cpython::{OrError, class_of, instances_are_buffers, instances_are_callable};
use crate::runtime::runtime;
use crate::tensor::frameworks::{arrow, cupy, jax, mlx, numpy, tensorflow, torch, tvm_ffi};
use crate::tensor::{Adapter, buffer, capsule, dunder, exchange};
use crate::{Obj, TypeObj, wrapper};

/// What instances of a class become.
pub(crate) enum Route {
    /// A value without parts, which this function makes.
    Leaf(fn(&Obj<'_>) -> Result<Value>),
    Bytes,
    Sequence,
    Mapping,
    /// One of our own classes, which holds a value, or a subclass of a Rust class.
    Wrapper,
    /// Another package's wrapper of a native object, which this function takes out.
    Foreign(fn(&Obj<'_>) -> Result<Value>),
    /// The result of `dlbridge.move`.
    Moved,
    Tensor(&'static Adapter),
    /// A tensor if its format allows, and otherwise just an object.
    Buffer,
    Callable,
    Opaque,
}

pub(crate) struct Rule {
    pub claims: fn(&Lineage<'_>) -> Result<bool>,
    pub route: Route,
}

fn derives<T: PyTypeInfo>(lineage: &Lineage<'_>) -> Result<bool> {
    lineage.class.is_subclass_of::<T>().or_error(lineage.class.py())
}

fn pointer(object: &Obj<'_>) -> Result<Value> {
    let address: Option<usize> =
        object.getattr("value").and_then(|value| value.extract()).or_error(object.py())?;
    Ok(Pointer(address.unwrap_or(0)).into())
}

macro_rules! rule {
    ($claims:expr => $route:expr) => {
        &Rule { claims: $claims, route: $route }
    };
}

/// The first rule that claims a class decides.
static RULES: &[&Rule] = &[
    rule!(derives::<PyNone> => Route::Leaf(|_| Ok(Value::NONE))),
    rule!(derives::<PyBool> => Route::Leaf(|object| Ok(object.is_truthy().or_error(object.py())?.into()))),
    rule!(derives::<PyInt> => Route::Leaf(integer)),
    rule!(derives::<PyFloat> => Route::Leaf(real)),
    &tvm_ffi::DTYPE,
    rule!(derives::<PyString> => Route::Leaf(|text| Value::text(text.extract::<&str>().or_error(text.py())?))),
    rule!(|class| Ok(derives::<PyBytes>(class)? || derives::<PyByteArray>(class)?) => Route::Bytes),
    rule!(|class| Ok(derives::<PyList>(class)? || derives::<PyTuple>(class)?) => Route::Sequence),
    rule!(derives::<PyDict> => Route::Mapping),
    rule!(|class| Ok(class.class.is(&runtime().get(class.class.py(), "Moved")?)) => Route::Moved),
    rule!(|class| Ok(wrapper::is_wrapper_class(&class.class)) => Route::Wrapper),
    rule!(|class| Ok(wrapper::open_base(&class.class).is_some()) => Route::Wrapper),
    rule!(derives::<PyCapsule> => Route::Tensor(&capsule::ADAPTER)),
    &numpy::ARRAY,
    &numpy::CUSTOM_ARRAY,
    &numpy::DTYPE,
    &numpy::SCALAR,
    &torch::TENSOR,
    &torch::CUSTOM_TENSOR,
    &torch::DTYPE,
    &torch::DEVICE,
    &jax::TRACER,
    &jax::ARRAY,
    &tensorflow::TENSOR,
    &arrow::ARRAY,
    &cupy::ARRAY,
    &mlx::ARRAY,
    &tvm_ffi::OBJECT,
    &tvm_ffi::DEVICE,
    rule!(exchange::claims => Route::Tensor(&exchange::ADAPTER)),
    rule!(|class| class.has("__dlpack__") => Route::Tensor(&dunder::ADAPTER)),
    rule!(|class| Ok(class.inherits("ctypes", "c_void_p")) => Route::Leaf(pointer)),
    rule!(|class| class.implements("numbers", "Integral") => Route::Leaf(integer)),
    rule!(|class| class.implements("numbers", "Real") => Route::Leaf(real)),
    rule!(|class| Ok(instances_are_callable(&class.class)) => Route::Callable),
    rule!(|class| Ok(instances_are_buffers(&class.class)) => Route::Buffer),
    rule!(|_| Ok(true) => Route::Opaque),
];

static DECIDED: ClassCache = ClassCache::new();

impl Route {
    #[inline(always)]
    pub fn of(object: &Obj<'_>) -> Result<&'static Self> {
        Self::of_class(&class_of(object))
    }

    #[inline(always)]
    pub fn of_class(class: &TypeObj<'_>) -> Result<&'static Self> {
        match DECIDED.get(class).and_then(|index| RULES.get(index)) {
            Some(rule) => Ok(&rule.route),
            None => Self::decide(class),
        }
    }

    #[cold]
    fn decide(class: &TypeObj<'_>) -> Result<&'static Self> {
        let index = DECIDED.decide(class, RULES.len(), |at, class| (RULES[at].claims)(class))?;
        Ok(RULES.get(index).map_or(&Self::Opaque, |rule| &rule.route))
    }

    /// Whether instances have no tensor protocol, but may have one of NumPy's.
    pub fn may_be_array_like(&self) -> bool {
        matches!(self, Self::Leaf(_) | Self::Callable | Self::Opaque)
    }

    /// How a parameter that asks for a tensor reads instances.
    #[inline(always)]
    pub fn adapter(&self) -> Option<&'static Adapter> {
        match self {
            Self::Tensor(adapter) => Some(adapter),
            Self::Buffer | Self::Bytes => Some(&buffer::ADAPTER),
            _ => None,
        }
    }
}
