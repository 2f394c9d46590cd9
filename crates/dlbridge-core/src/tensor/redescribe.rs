//! New tensors on the memory of an existing one. Each method checks that the new tensor reaches no
//! byte outside the old one.
#![allow(unsafe_code)]

use std::ptr;

use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};

use super::owned::Body;
use super::{ProducerHooks, RawDescriptor};
use crate::convert::Read;
use crate::{DataType, Device, Error, Mismatch, Result, Stream, Tensor, TensorRef};

/// How elements fill a range of bytes without gaps.
pub struct DenseLayout<'a> {
    /// The type of the elements.
    pub dtype: DataType,
    /// The size of each axis.
    pub shape: &'a [i64],
    /// The step of each axis. `None` stands for C order.
    pub strides: Option<&'a [i64]>,
    /// Elements that are narrower than a byte take a whole one each.
    pub is_padded: bool,
}

impl Tensor {
    /// A tensor on the same memory that cannot be written through.
    pub fn to_read_only(&self) -> Result<Self> {
        if self.is_read_only() {
            return Ok(self.clone());
        }
        let raw = self.raw();
        let flags = raw.flags | FLAG_READ_ONLY;
        // SAFETY: the elements are the same.
        unsafe { self.alias(RawDescriptor { flags, origin: ptr::null_mut(), ..raw }) }
            .map_err(about_the_tensor)
    }

    /// The bytes of a C-contiguous tensor, as a 1-d `uint8` tensor on the same memory.
    ///
    /// This reaches elements that no Rust type stands for, such as packed 4-bit floats.
    pub fn to_bytes(&self) -> Result<Self> {
        if !self.is_c_contiguous() {
            return Err(Error::value_error("only a C-contiguous tensor can be seen as bytes"));
        }
        self.dense_bytes()
    }

    /// Like [`Tensor::to_bytes`], in the order of memory, for a tensor that has no gaps.
    #[doc(hidden)]
    pub fn dense_bytes(&self) -> Result<Self> {
        let (dtype, shape) = (DataType::of::<u8>(), &[self.nbytes() as i64]);
        self.reinterpret(&DenseLayout { dtype, shape, strides: None, is_padded: false })
            .map_err(about_the_tensor)
    }

    /// The bytes of a tensor that has no gaps, as the elements of `layout`, which must fill them.
    #[doc(hidden)]
    pub fn reinterpret(&self, layout: &DenseLayout<'_>) -> Read<Self> {
        let refuse = |fault: &str| Err(Mismatch::new("ValueError", fault));
        let &DenseLayout { dtype, shape, strides, is_padded } = layout;
        if strides.is_some_and(|strides| strides.len() != shape.len()) {
            return refuse("has not one stride for each axis");
        }
        let raw = self.raw();
        let dl = DLTensor {
            ndim: shape.len().try_into().unwrap_or(i32::MAX),
            dtype: dtype.into(),
            shape: shape.as_ptr().cast_mut(),
            strides: strides.map_or(ptr::null_mut(), |strides| strides.as_ptr().cast_mut()),
            ..raw.dl
        };
        let padded = if is_padded { FLAG_IS_SUBBYTE_TYPE_PADDED } else { 0 };
        let flags = raw.flags & FLAG_READ_ONLY | padded;
        // SAFETY: making a tensor touches no element. The result leaves this function only if both
        // tensors are dense and have the same size in bytes. They start at the same address, so
        // they then cover the same bytes.
        let new =
            unsafe { self.alias(RawDescriptor { dl, flags, origin: ptr::null_mut(), ..raw }) }?;
        if !self.is_dense() || !new.is_dense() {
            return refuse("has strides that leave gaps or overlap");
        }
        if new.nbytes() != self.nbytes() {
            return refuse(&format!(
                "({}) needs {} bytes, got {}",
                *new,
                new.nbytes(),
                self.nbytes()
            ));
        }
        Ok(new)
    }

    /// Makes `stream` wait for the contents, and returns a tensor on the same memory whose stream
    /// is `stream`.
    #[doc(hidden)]
    pub fn ready_on(&self, stream: Stream) -> Result<Self> {
        stream.wait_for(self.stream(), self.device())?;
        // SAFETY: the elements are the same, and are now ready on that stream.
        unsafe { self.alias(RawDescriptor { stream, ..self.raw() }) }.map_err(about_the_tensor)
    }

    /// Pinned host memory, described as ordinary host memory.
    #[doc(hidden)]
    pub fn as_cpu(&self) -> Result<Self> {
        if !self.device().is_host() || self.device().has_streams() {
            return Err(Error::value_error(format!("{} is not host memory", **self)));
        }
        let mut raw = self.raw();
        raw.dl.device = Device::CPU.into();
        // SAFETY: the elements are the same, the CPU can read them, and no stream is writing them.
        unsafe { self.alias(raw) }.map_err(about_the_tensor)
    }

    /// A tensor that `raw` describes and that keeps this one alive. Mutable views of it are
    /// reported to this tensor's producer too.
    ///
    /// # Safety
    /// `raw` must have this tensor's origin or none. Unless its elements lie within this tensor's,
    /// the result must be dropped without reading any.
    unsafe fn alias(&self, raw: RawDescriptor) -> Read<Self> {
        static FORWARD: ProducerHooks =
            ProducerHooks { share, on_write: Some(on_write), on_borrowed_write: None };
        extern "C" fn share(_: &TensorRef, _: &mut Option<Tensor>) -> Option<Error> {
            None
        }
        unsafe extern "C" fn on_write(alias: &Tensor) {
            // SAFETY: only an alias has these hooks, since `TensorRef::raw` leaves out those of an
            // owned tensor. The owner of an alias is the tensor that it was made from.
            unsafe { alias.0.body::<Body<Tensor>>() }.owner.note_write();
        }
        // SAFETY: the clone keeps the memory and the origin alive.
        unsafe { Self::wrap(RawDescriptor { hooks: Some(&FORWARD), ..raw }, self.clone()) }
    }
}

fn about_the_tensor(mismatch: Mismatch) -> Error {
    mismatch.about("the tensor")
}
