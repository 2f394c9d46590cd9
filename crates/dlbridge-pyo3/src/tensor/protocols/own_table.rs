//! The C exchange table of `dlbridge.Tensor`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use dlbridge_abi::dlpack::{
    DLManagedTensorVersioned, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLTensor, VERSION,
};
use dlbridge_core::for_python::{ALLOCATOR, Managed};
use dlbridge_core::{Device, Result, Stream, Tensor};
use pyo3::{Borrowed, Python};

use crate::Obj;
use crate::classes::tensor::tensor_of;
use crate::convert::Frame;
use crate::cpython::entry::returning_status;
use crate::cpython::{loaded_module, static_capsule};
use crate::tensor::{as_native, capsule, exchange, unfit_for};

#[repr(transparent)]
struct Table(DLPackExchangeAPI);

// SAFETY: the table never changes, and its one pointer is null.
unsafe impl Sync for Table {}

static TABLE: Table = Table(DLPackExchangeAPI {
    header: DLPackExchangeAPIHeader { version: VERSION, prev_api: ptr::null_mut() },
    managed_tensor_allocator: Some(ALLOCATOR),
    managed_tensor_from_py_object_no_sync: Some(export),
    managed_tensor_to_py_object_no_sync: Some(import),
    dltensor_from_py_object_no_sync: Some(describe),
    current_work_stream: Some(current_stream),
});

pub(crate) fn table_capsule(py: Python<'_>) -> Result<Obj<'_>> {
    static_capsule(py, &TABLE, exchange::CAPSULE_NAME)
}

/// The tensor of `object`, ready on the stream that `current_stream` reports.
///
/// # Safety
/// `object` must be alive.
unsafe fn ready(py: Python<'_>, object: *mut c_void) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    let tensor = tensor_of(&*unsafe { Borrowed::from_ptr(py, object.cast()) })?.clone();
    Stream::current(tensor.device()).wait_for(tensor.stream(), tensor.device())?;
    Ok(tensor)
}

unsafe extern "C" fn export(object: *mut c_void, out: *mut *mut DLManagedTensorVersioned) -> c_int {
    // SAFETY: the protocol passes a live object and room for the result, with the GIL.
    unsafe {
        returning_status(out, |py| {
            Ok(safe_from_tvm(py, ready(py, object)?)?.into_dlpack().as_ptr())
        })
    }
}

/// `tvm_ffi` takes tensors through this table and drops their flags. The table cannot tell who is
/// calling, so once that package has been imported, every caller is taken for it.
fn safe_from_tvm(py: Python<'_>, tensor: Tensor) -> Result<Tensor> {
    if tensor.raw().flags == 0 || loaded_module(py, "tvm_ffi")?.is_none() {
        return Ok(tensor);
    }
    tensor.stand_in_for("tvm_ffi")?.map_or(Ok(tensor), |copy| copy.to_read_only())
}

unsafe extern "C" fn describe(object: *mut c_void, out: *mut DLTensor) -> c_int {
    let flagless = |tensor: Tensor| {
        if tensor.raw().flags == 0 {
            return Ok(*tensor.as_dlpack());
        }
        let why = "its flags would be lost; ask for a managed tensor";
        Err(unfit_for("a consumer of a bare DLTensor", &tensor, why))
    };
    // SAFETY: as in `export`. The object keeps the shape and strides alive.
    unsafe { returning_status(out, |py| flagless(ready(py, object)?)) }
}

unsafe extern "C" fn import(
    managed: *mut DLManagedTensorVersioned,
    out: *mut *mut c_void,
) -> c_int {
    let wrap = |py: Python<'_>| {
        let Some(managed) = NonNull::new(managed) else { return Ok(py.None().into_ptr().cast()) };
        // SAFETY: the protocol hands the tensor over.
        let managed = unsafe { Managed::versioned(managed) };
        let tensor = Frame::with(py, |frame| capsule::adopt(managed, frame, None, |_| {}));
        Ok(as_native(py, &tensor.map_err(|mismatch| mismatch.about("the tensor"))?)?
            .into_ptr()
            .cast())
    };
    // SAFETY: the protocol passes room for the result, with the GIL.
    unsafe { returning_status(out, wrap) }
}

unsafe extern "C" fn current_stream(device_type: i32, index: i32, out: *mut *mut c_void) -> c_int {
    // SAFETY: the protocol passes room for the result.
    unsafe { out.write(Stream::current(Device::new(device_type, index)).as_raw()) };
    0
}
