//! Places a result as the call's first array was placed.
//!
//! All that a call keeps of its first tensor is a class, which callbacks and containers keep in
//! turn. So for a committed array that is a subclass of `jax.Array`, which has no instances and
//! knows the array's sharding. Any other class stands for an uncommitted array.

use dlbridge_core::{Device, Result, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyTuple};

use crate::convert::Frame;
use crate::cpython::{OrError, call, call_method, class_of, optional_attribute};
use crate::error::Fallback;
use crate::runtime::StrongRef;
use crate::tensor::frameworks::{get_or_load, lookup, numpy};
use crate::{Obj, TypeObj};

const SHARDING: &str = "_dlbridge_sharding";

/// Gives the call the class of a committed `array`, if that is its first tensor.
#[inline]
pub(super) fn note(array: &Obj<'_>, frame: &Frame<'_>) -> Result<()> {
    if frame.tensor_class().is_some() {
        return Ok(());
    }
    // The public `committed` is written in Python, and takes several times as long.
    let py = array.py();
    let committed = array.getattr(intern!(py, "_committed")).or_error(py).unless_failed(py)?;
    if committed.is_some_and(|it| it.is(PyBool::new(py, true))) {
        let class = class_for(&array.getattr(intern!(py, "sharding")).or_error(py)?)?;
        frame.note_tensor_class(Some(class.as_borrowed()));
    }
    Ok(())
}

fn class_for<'py>(sharding: &Obj<'py>) -> Result<TypeObj<'py>> {
    /// The classes, by their sharding. A program may make ever new meshes, so it is emptied when full.
    static CLASSES: PyOnceLock<StrongRef> = PyOnceLock::new();
    const MOST: usize = 256;
    let py = sharding.py();
    let classes = get_or_load(py, &CLASSES, |py| Ok(StrongRef::new(PyDict::new(py).into_any())))?;
    let classes = classes.bind(py).cast::<PyDict>().or_error(py)?;
    if let Some(class) = classes.get_item(sharding).or_error(py)? {
        return class.cast_into().or_error(py);
    }
    if classes.len() >= MOST {
        classes.clear();
    }
    let (base, members) = (lookup(py, "jax", "Array")?, PyDict::new(py));
    members.set_item(SHARDING, sharding).or_error(py)?;
    let class = class_of(&base).call1(("CommittedArray", (&base,), members)).or_error(py)?;
    classes.set_item(sharding, &class).or_error(py)?;
    class.cast_into().or_error(py)
}

/// `class`, or `jax.Array` if it stands for a placement, which another process cannot look up.
#[cfg(feature = "package")]
pub(crate) fn importable(class: TypeObj<'_>) -> Result<Obj<'_>> {
    match optional_attribute(&class, SHARDING)? {
        Some(_) => lookup(class.py(), "jax", "Array"),
        None => Ok(class.into_any()),
    }
}

/// Places `array`, which `from_dlpack` has made of `tensor` and has committed, as `class` says.
pub(super) fn place<'py>(
    array: Obj<'py>,
    tensor: &Tensor,
    class: &TypeObj<'py>,
) -> Result<Obj<'py>> {
    let py = array.py();
    if let Some(sharding) = optional_attribute(class, SHARDING)? {
        return commit(array, tensor, &sharding);
    }
    // An uncommitted array is always read in C order. With one device it makes no difference to stay
    // committed, which saves a copy.
    if !tensor.is_c_contiguous() {
        let is_alone = call(&lookup(py, "jax", "device_count")?, &[])?.eq(1).or_error(py)?;
        if is_alone || !tensor.device().is_host() {
            return Ok(array);
        }
        return Ok(super::export(&tensor.copy()?, class)?.unwrap_or(array));
    }
    // JAX's own operations leave their uncommitted results on the default device.
    let default = lookup(py, "jax", "config.jax_default_device")?;
    let is_device = optional_attribute(&default, "platform")?.is_some();
    let array = if is_device && tensor.device() == Device::CPU && is_cpu(&default).or_error(py)? {
        call(&lookup(py, "jax", "device_put")?, &[&numpy::to_array(py, tensor.clone())?, &default])?
    } else {
        array
    };
    // JAX has no public way to do this without a copy. Should this one go, the array stays committed.
    let uncommitted = || {
        let (aval, sharding) = (array.getattr("aval")?, array.getattr("sharding")?);
        class_of(&array).call1((aval, sharding, [&array], false))
    };
    Ok(uncommitted().or_error(py).unless_failed(py)?.unwrap_or(array))
}

/// `array` with `sharding`, or else replicated on its mesh. Where that would take it off the device
/// that its maker has chosen, it stays.
fn commit<'py>(array: Obj<'py>, tensor: &Tensor, sharding: &Obj<'py>) -> Result<Obj<'py>> {
    let py = array.py();
    if array.getattr("sharding").and_then(|own| own.eq(sharding)).or_error(py)? {
        return Ok(array);
    }
    let devices = sharding.getattr("device_set").or_error(py)?;
    // Given a NumPy array, `device_put` shares the memory with any of the CPU's devices.
    let source = if tensor.device().is_host() && are_cpus(&devices)? {
        numpy::to_array(py, tensor.clone())?
    } else if call_method(&array, "devices")?.le(&devices).or_error(py)? {
        array.clone()
    } else {
        return Ok(array);
    };
    let device_put = lookup(py, "jax", "device_put")?;
    if fits(sharding, tensor)? {
        return call(&device_put, &[&source, sharding]);
    }
    let Some(mesh) = optional_attribute(sharding, "mesh")? else { return Ok(array) };
    let whole = call(&lookup(py, "jax", "sharding.PartitionSpec")?, &[])?;
    let replicated = call(&lookup(py, "jax", "sharding.NamedSharding")?, &[&mesh, &whole])?;
    call(&device_put, &[&source, &replicated])
}

/// Whether `tensor` has the axes that `sharding` splits, in sizes that it divides.
fn fits(sharding: &Obj<'_>, tensor: &Tensor) -> Result<bool> {
    let py = sharding.py();
    let spec = optional_attribute(sharding, "spec")?;
    if spec.map_or(Ok(0), |spec| spec.len()).or_error(py)? > tensor.rank() {
        return Ok(false);
    }
    let shape = PyTuple::new(py, tensor.shape()).or_error(py)?;
    Ok(sharding.call_method1("shard_shape", (shape,)).or_error(py).unless_failed(py)?.is_some())
}

fn is_cpu(device: &Obj<'_>) -> PyResult<bool> {
    device.getattr("platform")?.eq("cpu")
}

/// Whether a set of JAX's devices are those of the CPU.
pub(super) fn are_cpus(devices: &Obj<'_>) -> Result<bool> {
    let ask = || {
        let first = devices.try_iter()?.next().transpose()?;
        first.map_or(Ok(false), |device| is_cpu(&device))
    };
    ask().or_error(devices.py())
}
