//! The `__dlpack__` protocol, which serves every framework that has no better route.

use dlbridge_abi::dlpack::{VERSION, device_type};
use dlbridge_core::for_python::{Managed, Read};
use dlbridge_core::{Device, Result, Stream, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::convert::{Frame, module_of, package_of};
use crate::cpython::{OrError, call_method, call_with, loaded_module, optional_attribute};
use crate::error::{Fallback, is_builtin};
use crate::tensor::streams::visit_call;
use crate::tensor::{Adapter, as_native, capsule, flags, stream_named_by};
use crate::{Obj, TypeObj};

#[cfg(feature = "package")]
pub(crate) const WAY_IN: &str = "__dlpack__";

pub(crate) static ADAPTER: Adapter = Adapter {
    export,
    produces: |class| Ok(find_from_dlpack(class)?.is_some()),
    ..Adapter::importing(import)
};

pub(crate) fn import(object: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    capsule::adopt(request(object, frame)?, frame, Some(object), |_| {})
}

/// Asks `object` for its tensor, ready on the call's stream.
pub(crate) fn request(object: &Obj<'_>, frame: &Frame<'_>) -> Read<Managed> {
    let Some(device) = device_of(object)?.filter(|device| device.has_streams()) else {
        return request_on(object, None);
    };
    let stream = match advertised_stream(object, device)? {
        Some(own) => visit_call(frame, device, own),
        None => frame.agree_on_stream(device, Stream::current(device)),
    };
    request_on(object, Some(stream_number(stream, device)))
}

/// Asks `object` for its tensor, in the versioned form unless it is too old to know of that.
pub(crate) fn request_on(object: &Obj<'_>, stream: Option<usize>) -> Read<Managed> {
    let py = object.py();
    let method = object.getattr(pyo3::intern!(py, "__dlpack__")).or_error(py)?;
    let max_version = (VERSION.major, VERSION.minor).into_pyobject(py).or_error(py)?.into_any();
    let stream = stream.map(|number| ("stream", PyInt::new(py, number).into_any()));
    let keywords: Vec<_> = [("max_version", max_version)].into_iter().chain(stream).collect();
    let capsule = match call_with(&method, &[], &keywords) {
        // A subclass of `TypeError` is a framework's refusal, not an unknown keyword.
        Err(error) if is_builtin::<PyTypeError>(py, &error, "TypeError") => {
            call_with(&method, &[], &keywords[1..])
        }
        result => result,
    };
    capsule::take(&capsule?)
}

pub(crate) fn device_of(object: &Obj<'_>) -> Result<Option<Device>> {
    if optional_attribute(object, "__dlpack_device__")?.is_none() {
        return Ok(None);
    }
    let (device_type, index) =
        call_method(object, "__dlpack_device__")?.extract().or_error(object.py())?;
    Ok(Some(Device::new(device_type, index)))
}

/// The producer's current stream, which DLPack cannot tell but `tvm_ffi`'s protocol and the CUDA
/// array interface can.
fn advertised_stream(object: &Obj<'_>, device: Device) -> Result<Option<Stream>> {
    let py = object.py();
    if let Some(ask) = optional_attribute(object, "__tvm_ffi_env_stream__")? {
        return stream_named_by(&call_with(&ask, &[], &[])?, device).map(Some);
    }
    let read = || {
        let Some(interface) = optional_attribute(object, "__cuda_array_interface__")? else {
            return Ok(None);
        };
        let number = interface.call_method1("get", ("stream",)).or_error(py)?;
        (!number.is_none()).then(|| stream_named_by(&number, device)).transpose()
    };
    // Producers refuse the interface for tensors that DLPack can carry, such as bfloat16 ones.
    Ok(read().unless_failed(py)?.flatten())
}

/// The protocol calls CUDA's default stream 1, since 0 would be ambiguous there.
pub(in crate::tensor) fn stream_number(stream: Stream, device: Device) -> usize {
    let is_cuda = device.device_type() != device_type::ROCM;
    if is_cuda && stream == Stream::DEFAULT { 1 } else { stream.as_raw().expose_provenance() }
}

/// The class's own `from_dlpack`, or that of the nearest module of its package that has one.
fn find_from_dlpack<'py>(class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    if let Some(own) = optional_attribute(class, "from_dlpack")? {
        return Ok(Some(own));
    }
    let (module, package) = (module_of(class), package_of(class));
    for name in std::iter::successors(Some(&*module), |name| Some(name.rsplit_once('.')?.0)) {
        let Some(module) = loaded_module(class.py(), name)? else { continue };
        // One that the module merely imported would make another package's tensors.
        if let Some(function) =
            optional_attribute(&module, "from_dlpack")?.filter(|it| package_of(it) == package)
        {
            return Ok(Some(function));
        }
    }
    Ok(None)
}

pub(crate) fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    let export = |from_dlpack| flags::export_checked(tensor, |it| offer(&from_dlpack, it));
    find_from_dlpack(class)?.map(export).transpose()
}

/// Calls a consumer's `from_dlpack` on `tensor`.
pub(crate) fn offer<'py>(from_dlpack: &Obj<'py>, tensor: &Tensor) -> Result<Obj<'py>> {
    call_with(from_dlpack, &[&as_native(from_dlpack.py(), tensor)?], &[])
}
