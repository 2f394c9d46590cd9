//! A DLPack producer for tensors of any description.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use dlbridge::dlpack::{DLManagedTensorVersioned, DLTensor, VERSION};
use dlbridge::{DataType, Device, Result, Tensor};

/// Part of another tensor's memory.
#[derive(Clone, Debug)]
pub struct Window {
    pub dtype: DataType,
    /// Of the first element, in bytes.
    pub offset: usize,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
}

#[repr(C)]
struct Produced {
    managed: DLManagedTensorVersioned,
    _window: Window,
    _base: Tensor,
}

unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: it is the first field of a box that `Window::on` gave away.
    drop(unsafe { Box::from_raw(managed.cast::<Produced>()) });
}

impl Window {
    /// The byte offset of each element, in C order.
    pub fn offsets(&self) -> Vec<i64> {
        if self.shape.contains(&0) {
            return Vec::new();
        }
        let item = i64::from(self.dtype.bits() / 8);
        let axes = self.shape.iter().zip(&self.strides);
        axes.fold(vec![self.offset as i64], |starts, (&size, &stride)| {
            let row = |start: i64| (0..size).map(move |index| start + index * stride * item);
            starts.into_iter().flat_map(row).collect()
        })
    }

    /// This window on `base`, labelled as being on `device`. It holds `base` until it is deleted.
    pub fn on(&self, base: &Tensor, device: Device) -> Result<Tensor> {
        let room = 0..=base.nbytes() as i64 - i64::from(self.dtype.bits() / 8);
        assert!(self.offsets().iter().all(|offset| room.contains(offset)));
        let mut window = self.clone();
        let managed = DLManagedTensorVersioned {
            version: VERSION,
            manager_ctx: ptr::null_mut(),
            deleter: Some(delete),
            flags: 0,
            dl_tensor: DLTensor {
                data: base.data_ptr(),
                device: device.into(),
                ndim: window.shape.len() as i32,
                dtype: window.dtype.into(),
                shape: window.shape.as_mut_ptr(),
                strides: window.strides.as_mut_ptr(),
                byte_offset: window.offset as u64,
            },
        };
        let produced = Box::new(Produced { managed, _window: window, _base: base.clone() });
        // SAFETY: every element lies in `base`, which the box holds until the deleter runs.
        unsafe { Tensor::from_dlpack(NonNull::from(Box::leak(produced)).cast()) }
    }
}
