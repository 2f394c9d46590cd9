//! Addresses and handles that come with Python objects. They cannot be checked, so dlbridge relies
//! on the protocol that supplies them.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::with_exposed_provenance_mut;

use dlbridge_core::for_python::{Object, RawDescriptor, Read};
use dlbridge_core::{Device, Error, Result, Stream, Tensor, TensorRef, Value};
use pyo3::Borrowed;
use pyo3::prelude::*;

use super::dunder::stream_number;
use crate::Obj;
use crate::cpython::OrError;
use crate::cpython::entry::returning_error;
use crate::runtime::{Anchor, with_python};

/// The Python object that `tensor` came from.
#[inline]
pub(crate) fn origin<'a, 'py>(
    py: Python<'py>,
    tensor: &'a TensorRef,
) -> Option<Borrowed<'a, 'py, PyAny>> {
    // SAFETY: a tensor keeps its origin alive.
    unsafe { Borrowed::from_ptr_or_opt(py, tensor.origin().cast()) }
}

/// Implements a `ProducerHooks::share`, which makes an owned tensor from a borrowed one.
///
/// `hold` gets the tensor's origin, and the tensor.
pub(crate) fn share_with(
    tensor: &TensorRef,
    shared: &mut Option<Tensor>,
    hold: fn(&Obj<'_>, &TensorRef) -> Read<Tensor>,
) -> Option<Error> {
    let share = |py: Python<'_>| {
        let origin = origin(py, tensor).expect("a borrowed tensor has an origin");
        hold(&origin, tensor).map_err(|mismatch| mismatch.about("the tensor"))
    };
    returning_error(shared, || with_python(share).map(Some))
}

/// The tensor that `raw` describes, as one that came from `origin`.
///
/// # Safety
/// `raw` must be truthful, and `anchor` must keep its memory alive.
#[inline(always)]
pub(crate) unsafe fn anchored(
    raw: RawDescriptor,
    origin: &Obj<'_>,
    anchor: Anchor,
) -> Read<Tensor> {
    let raw = RawDescriptor { origin: origin.as_ptr().cast(), origin_references: 1, ..raw };
    // SAFETY: the caller's promise, and the owner has that one reference to the origin.
    unsafe { Tensor::wrap(raw, anchor.with_origin(origin)) }
}

/// The stream that `number` stands for in DLPack or in the CUDA array interface.
pub(crate) fn stream_named_by(number: &Obj<'_>, device: Device) -> Result<Stream> {
    let number: usize = number.extract().or_error(number.py())?;
    if number == stream_number(Stream::DEFAULT, device) {
        return Ok(Stream::DEFAULT);
    }
    // SAFETY: both protocols promise that the number is the handle of a valid stream.
    Ok(unsafe { Stream::from_raw(with_exposed_provenance_mut(number)) })
}

/// The native object in an object of the package `tvm_ffi`.
pub(crate) fn tvm_object_in(object: &Obj<'_>) -> Result<Value> {
    let handle = object.call_method0(pyo3::intern!(object.py(), "__chandle__"));
    let address: usize = handle.and_then(|handle| handle.extract()).or_error(object.py())?;
    // SAFETY: the handle is null or an object that the Python object keeps alive. Its reference is
    // only borrowed.
    let borrowed =
        ManuallyDrop::new(unsafe { Object::steal(with_exposed_provenance_mut(address)) });
    Ok(Option::clone(&borrowed).map_or(Value::NONE, Value::from))
}
