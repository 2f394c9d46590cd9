//! Gets a torch tensor ready on the call's stream.

use dlbridge_core::for_python::{Managed, Read};
use dlbridge_core::{Device, Result, Stream};
use pyo3::prelude::*;

use crate::Obj;
use crate::convert::Frame;
use crate::cpython::{OrError, call_method};
use crate::tensor::exchange::Table;
use crate::tensor::frameworks::{lookup, within};
use crate::tensor::streams::visit_call;
use crate::tensor::{dunder, stream_named_by};

/// Asks for the tensor through the exchange table, if there is one, or else through `__dlpack__`.
pub(super) fn request(
    tensor: &Obj<'_>,
    table: Option<Table>,
    requires_grad: bool,
    frame: &Frame<'_>,
) -> Read<Managed> {
    // `__dlpack__` refuses a tensor that requires a gradient, even under `no_grad`.
    let detached =
        || if requires_grad { call_method(tensor, "detach") } else { Ok(tensor.clone()) };
    match table {
        // The table has arranged the visit to the call's stream already.
        Some(table) => table.request(tensor, frame, || {
            request_by_method(&detached()?, |device, own| frame.agree_on_stream(device, own))
        }),
        None => request_by_method(&detached()?, |device, own| visit_call(frame, device, own)),
    }
}

/// `agree` maps torch's current stream to the call's.
fn request_by_method(
    tensor: &Obj<'_>,
    agree: impl FnOnce(Device, Stream) -> Stream,
) -> Read<Managed> {
    let py = tensor.py();
    let Some(device) = dunder::device_of(tensor)?.filter(|device| device.has_streams()) else {
        return dunder::request_on(tensor, None);
    };
    let stream = dunder::stream_number(agree(device, current_stream(py, device)?), device);
    // `__dlpack__` orders the streams of the current GPU, and refuses a tensor on any other.
    let on_its_gpu = lookup(py, "torch", "cuda.device")?.call1((device.index(),)).or_error(py)?;
    within(&on_its_gpu, || dunder::request_on(tensor, Some(stream)))
}

/// To torch, an AMD GPU is `cuda` too.
fn current_stream(py: Python<'_>, device: Device) -> Result<Stream> {
    let stream = lookup(py, "torch", "cuda.current_stream")?.call1((device.index(),));
    stream_named_by(&stream.and_then(|it| it.getattr("cuda_stream")).or_error(py)?, device)
}
