//! Classes with a C exchange table, `__dlpack_c_exchange_api__`.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use dlbridge_abi::dlpack::{
    DLManagedTensorVersioned, DLPackExchangeAPI, DLPackExchangeAPIHeader, VERSION,
};
use dlbridge_core::for_python::{Exported, Managed, Read};
use dlbridge_core::{Device, Error, Mismatch, Result, Stream, Tensor};
use pyo3::prelude::*;

use crate::convert::{Frame, Lineage};
use crate::cpython::{AsException, capsule_pointer, class_of, optional_attribute, owned};
use crate::tensor::allocation::{Wanted, by_array_api};
use crate::tensor::streams::visit_call;
use crate::tensor::{Adapter, capsule, dunder, flags};
use crate::{Obj, TypeObj};

pub(crate) const ATTRIBUTE: &str = "__dlpack_c_exchange_api__";
pub(crate) const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";

#[cfg(feature = "package")]
pub(crate) const WAY_IN: &str = "exchange table";

pub(crate) static ADAPTER: Adapter = Adapter {
    #[cfg(feature = "package")]
    way_in: |_| Ok(WAY_IN),
    export: |tensor, class| match Table::of(class)?.filter(Table::can_export) {
        Some(table) => {
            flags::export_checked(tensor, |it| table.export(class.py(), it.clone())).map(Some)
        }
        None => dunder::export(tensor, class),
    },
    allocate,
    produces: |class| {
        Ok(Table::of(class)?.is_some_and(|table| table.can_export())
            || (dunder::ADAPTER.produces)(class)?)
    },
    ..Adapter::importing(|object, frame| match Table::of(&class_of(object))? {
        Some(table) => {
            let managed = table.request(object, frame, || dunder::request(object, frame))?;
            capsule::adopt(managed, frame, Some(object), |_| {})
        }
        None => dunder::import(object, frame),
    })
};

/// Whether the class has a usable exchange table. A subclass that overrides `__dlpack__` is not
/// claimed, since the table that it inherits would bypass the override.
pub(crate) fn claims(lineage: &Lineage<'_>) -> Result<bool> {
    let Some(table) = lineage.distance_to(ATTRIBUTE)? else { return Ok(false) };
    Ok(lineage.distance_to("__dlpack__")?.is_none_or(|method| table <= method)
        && Table::of(&lineage.class)?.is_some())
}

fn allocate(like: &Obj<'_>, wanted: &Wanted<'_>) -> Result<Option<Tensor>> {
    let (py, &Wanted { dtype, shape, device }) = (like.py(), wanted);
    let table = Table::of(&class_of(like))?;
    let Some((table, allocator)) = table.zip(table.and_then(|it| it.0.managed_tensor_allocator))
    else {
        return by_array_api(like, wanted);
    };
    // SAFETY: the allocator is a table's, and `adopt` drops its tensor with the GIL.
    let managed = unsafe { Managed::allocate(allocator, dtype, shape, device) }?;
    Frame::with(py, |frame| {
        if device.has_streams() {
            frame.agree_on_stream(device, table.current_stream(py, device)?);
        }
        capsule::adopt(managed, frame, None, |_| {})
            .map(Some)
            .map_err(|it| it.about("the new tensor"))
    })
}

type NewExport = (Exported, NonNull<DLManagedTensorVersioned>);

/// A table of our major version. The protocol has it live as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Table(&'static DLPackExchangeAPI);

// SAFETY: a table never changes, and its functions are only called with the GIL.
unsafe impl Send for Table {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table {}

impl Table {
    pub fn of(class: &TypeObj<'_>) -> Result<Option<Self>> {
        /// More than there will ever be major versions; a chain that loops ends here.
        const LONGEST_CHAIN: usize = 64;
        let capsule = optional_attribute(class, ATTRIBUTE)?;
        let newest = capsule.and_then(|capsule| capsule_pointer(&capsule, Some(CAPSULE_NAME)));
        let newest = newest.map(NonNull::cast::<DLPackExchangeAPIHeader>);
        // SAFETY: every version starts with the header, and ours is followed by our fields.
        Ok(unsafe {
            std::iter::successors(newest, |header| NonNull::new(header.as_ref().prev_api))
                .take(LONGEST_CHAIN)
                .find(|header| header.as_ref().version.major == VERSION.major)
                .map(|header| Self(header.cast().as_ref()))
        })
    }

    fn can_export(&self) -> bool {
        self.0.managed_tensor_to_py_object_no_sync.is_some()
    }

    fn current_stream(self, py: Python<'_>, device: Device) -> Result<Stream> {
        let Some(ask) = self.0.current_work_stream else { return Ok(Stream::DEFAULT) };
        let mut handle = ptr::null_mut();
        // SAFETY: the function gives one of the producer's streams, or raises.
        unsafe {
            if ask(device.device_type(), device.index(), &raw mut handle) == 0 {
                Ok(Stream::from_raw(handle))
            } else {
                Err(Error::fetch(py))
            }
        }
    }

    /// Asks `object`, an instance of the table's class, for its tensor, ready on the call's stream.
    /// `by_method` does the same through `__dlpack__`, for what the table cannot do.
    pub fn request(
        self,
        object: &Obj<'_>,
        frame: &Frame<'_>,
        by_method: impl FnOnce() -> Read<Managed>,
    ) -> Read<Managed> {
        let py = object.py();
        let Some(export) = self.0.managed_tensor_from_py_object_no_sync else {
            return by_method();
        };
        let mut managed = ptr::null_mut();
        // SAFETY: the function takes instances of its class, and hands over a tensor or raises.
        let managed = unsafe {
            if export(object.as_ptr().cast(), &raw mut managed) != 0 {
                return Err(Error::fetch(py).into());
            }
            NonNull::new(managed).map(|managed| Managed::versioned(managed))
        };
        let managed = managed.ok_or_else(|| Mismatch::new("BufferError", "exported no tensor"))?;
        let device = Device::from(managed.raw()?.dl.device);
        if !device.has_streams() {
            return Ok(managed);
        }
        let own = self.current_stream(py, device)?;
        let agreed = visit_call(frame, device, own);
        if agreed == own {
            return Ok(managed);
        }
        if optional_attribute(object, "__dlpack__")?.is_some() {
            // The table does not synchronise, but the producer's method does.
            return by_method();
        }
        agreed.wait_for(own, device)?;
        Ok(managed)
    }

    /// `tensor` as an instance of the table's class, ready on that framework's current stream.
    pub fn export(self, py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
        if tensor.device().has_streams() {
            self.current_stream(py, tensor.device())?.wait_for(tensor.stream(), tensor.device())?;
        }
        self.hand_over(py, Exported::versioned(tensor, false))
    }

    /// Makes an instance of the table's class from a new export.
    #[inline(always)]
    pub fn hand_over(self, py: Python<'_>, export: NewExport) -> Result<Obj<'_>> {
        self.make_from(py, export).map(|(object, _)| object)
    }

    /// Like [`Table::hand_over`], but the caller keeps its hold on the export.
    #[inline(always)]
    pub fn make_from(
        self,
        py: Python<'_>,
        (exported, managed): NewExport,
    ) -> Result<(Obj<'_>, Exported)> {
        let mut object = ptr::null_mut();
        // SAFETY: the function takes the tensor over and gives a new reference, or else raises and
        // has no more use for the tensor.
        unsafe {
            let error = match self.0.managed_tensor_to_py_object_no_sync {
                Some(import) if import(managed.as_ptr(), &raw mut object) == 0 => {
                    return Ok((owned(py, object.cast())?, exported));
                }
                Some(_) => Error::fetch(py),
                None => Error::type_error("the exchange table cannot make tensors"),
            };
            exported.reclaim();
            Err(error)
        }
    }
}
