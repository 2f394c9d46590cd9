//! Brings tensors onto their call's stream, and back onto their own when the call ends.

use dlbridge_core::for_python::{Read, StreamVisit, Unpacked};
use dlbridge_core::{Device, Stream, Value};

use crate::convert::Frame;

/// The call's stream, for a tensor that is ready on `own`. The caller must order the two streams.
/// When the call ends, `own` waits for it in turn.
pub(super) fn visit_call(frame: &Frame<'_>, device: Device, own: Stream) -> Stream {
    let agreed = frame.agree_on_stream(device, own);
    // The frame of a callback's result ends before Rust has queued anything for that result.
    if !frame.continues_call()
        && let Some(visit) = StreamVisit::new(device, own, agreed)
    {
        frame.scratch().keep(visit);
    }
    agreed
}

/// Brings a native value into a call. If it is a tensor on another stream, the call's stream is
/// made to wait for that one.
pub(crate) fn order_before_call(value: Value, frame: &Frame<'_>) -> Read<Value> {
    let Unpacked::Tensor(tensor) = value.unpack() else { return Ok(value) };
    let (device, own) = (tensor.device(), tensor.stream());
    if !device.has_streams() {
        return Ok(value);
    }
    // Streams that only read a tensor need not take turns.
    let agreed = if tensor.is_read_only() {
        frame.agree_on_stream(device, own)
    } else {
        visit_call(frame, device, own)
    };
    if agreed != own {
        return Ok(tensor.ready_on(agreed)?.into());
    }
    // One handle stands for another stream on each thread, so even equal ones may need this.
    agreed.wait_for(own, device)?;
    Ok(value)
}
