//! New tensors on the memory of an existing one. Each method checks that the new tensor reaches no
//! byte outside the old one.
#![allow(unsafe_code)]

use std::ops::RangeBounds;
use std::ptr;

use dlbridge_abi::dlpack::{DLTensor, FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};

use super::cut::{Cut, Window};
use super::owned::Body;
use super::{ProducerHooks, RawDescriptor};
use crate::convert::Read;
use crate::error::memory;
use crate::object::Role;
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
    /// The elements whose position along `axis` is `index`. The result lacks that axis.
    ///
    /// Like the methods that follow, it works on any device, and shares the memory.
    ///
    /// ```
    /// use dlbridge::Tensor;
    ///
    /// let batch = Tensor::zeros::<u8>([8, 3, 32, 32])?;
    /// let image = batch.select(0, 5)?.permute([1, 2, 0])?.narrow(0, 4..28)?;
    /// assert_eq!(image.shape(), [24, 32, 3]);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        self.cut(Cut::Select { axis, index })
    }

    /// The elements whose position along `axis` is in `range`.
    pub fn narrow(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.cut(Cut::narrow(axis, range))
    }

    /// Every `step`th position along `axis`. A negative step starts from the last.
    pub fn step(&self, axis: usize, step: isize) -> Result<Self> {
        self.cut(Cut::Step { axis, step })
    }

    /// The same elements, where axis `i` is this tensor's axis `axes[i]`.
    pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Self> {
        self.cut(Cut::Permute(axes.as_ref()))
    }

    /// The same elements, taken in C order, in another shape. It fails if that takes a copy.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.cut(Cut::Reshape(shape.as_ref()))
    }

    /// The elements repeated to fill `shape`, by NumPy's rule. The result is read-only.
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.cut(Cut::Broadcast(shape.as_ref()))
    }

    /// The positions along `axis` before `middle`, and the rest.
    pub fn split_at(&self, axis: usize, middle: usize) -> Result<[Self; 2]> {
        Ok([self.narrow(axis, ..middle)?, self.narrow(axis, middle..)?])
    }

    /// The rows, which run along the last axis, in C order. A scalar is one row of one element.
    pub fn rows(&self) -> Result<Vec<Self>> {
        memory::collect(Window::rows(self).map(|row| self.part(&row)))
    }

    /// The items of a batch: what [`select`](Self::select) gives for each position of the first axis.
    pub fn unstack(&self) -> Result<Vec<Self>> {
        memory::collect(Cut::unstack(self)?.map(|cut| self.cut(cut)))
    }

    /// The parts that have `size` positions of the first axis each. The last may have fewer.
    pub fn chunks(&self, size: usize) -> Result<Vec<Self>> {
        memory::collect(Cut::chunks(self, size)?.map(|cut| self.cut(cut)))
    }

    fn cut(&self, cut: Cut<'_>) -> Result<Self> {
        self.part(&cut.apply(self)?)
    }

    /// `window` must be one on this tensor.
    fn part(&self, window: &Window<'_>) -> Result<Self> {
        // SAFETY: a window has no origin, and no element that its tensor lacks.
        unsafe { self.alias(window.raw()?) }.map_err(about_the_part)
    }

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

    /// A tensor that an allocator has just made for us, as a writable one that is ready on `stream`.
    ///
    /// Its Python object cannot stand for it if the framework takes that for immutable, and so for
    /// complete, or if it would not wait for the work on `stream`.
    pub(super) fn new_on(self, stream: Stream) -> Result<Self> {
        if stream == self.stream() && !self.is_read_only() {
            return Ok(self);
        }
        stream.wait_for(self.stream(), self.device())?;
        let (raw, origin) = (self.raw(), ptr::null_mut());
        let flags = raw.flags & !FLAG_READ_ONLY;
        // SAFETY: the elements are the same, nobody else has them, and they are ready on that stream.
        unsafe { self.alias(RawDescriptor { flags, origin, stream, ..raw }) }
            .map_err(about_the_tensor)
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
    pub(super) unsafe fn alias(&self, raw: RawDescriptor) -> Read<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.alias_as(raw, Role::ALIAS) }
    }

    /// The same tensor, marked so that a Python callback is kept from writing to it.
    pub(crate) fn to_viewed(&self) -> Result<Self> {
        // SAFETY: the description is this tensor's own.
        unsafe { self.alias_as(self.raw(), Role::VIEWED) }.map_err(about_the_tensor)
    }

    /// Whether the tensor has that mark.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_viewed(&self) -> bool {
        // An alias never owns its memory, which is quicker to check.
        !self.owns_memory && self.0.role() == Some(Role::VIEWED)
    }

    /// # Safety
    /// As for [`Tensor::alias`].
    unsafe fn alias_as(&self, raw: RawDescriptor, role: Role) -> Read<Self> {
        static FORWARD: ProducerHooks =
            ProducerHooks { share, on_write: Some(on_write), on_borrowed_write: None };
        extern "C" fn share(alias: &TensorRef, base: &mut Option<Tensor>) -> Option<Error> {
            *base = alias.owner().map(|alias| base_of(&alias).clone());
            None
        }
        extern "C" fn on_write(alias: &Tensor) {
            base_of(alias).note_write();
        }
        fn base_of(alias: &Tensor) -> &Tensor {
            // SAFETY: only an alias has these hooks, since `TensorRef::raw` leaves out those of an
            // owned tensor. The owner of an alias is its base.
            &unsafe { alias.0.body::<Body<Tensor>>() }.owner
        }
        // An alias of an alias holds the first tensor, whichever copy of dlbridge made either. A
        // chain could grow without end, and would overflow the stack when it is dropped.
        let is_alias = matches!(self.0.role(), Some(Role::ALIAS | Role::VIEWED));
        let base = if is_alias { self.ask_to_share()? } else { self.clone() };
        // SAFETY: the base keeps the memory and the origin alive.
        unsafe { Self::wrap_alias(RawDescriptor { hooks: Some(&FORWARD), ..raw }, base, role) }
    }
}

pub(super) fn about_the_part(mismatch: Mismatch) -> Error {
    mismatch.about("the part")
}

fn about_the_tensor(mismatch: Mismatch) -> Error {
    mismatch.about("the tensor")
}
