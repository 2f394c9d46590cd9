//! New tensors on any device, from the allocator of the framework that made another.

use crate::convert::Question;
use crate::object::Role;
use crate::{DataType, Device, Error, Result, Stream, Tensor, TensorRef, Value, tvm};

impl TensorRef {
    /// A new, writable, C-contiguous tensor on this one's device and stream.
    ///
    /// For a tensor of the CPU, pinned or not, it is [`Tensor::zeros_of`]. On any other device the
    /// framework that this tensor came from allocates it, which takes the GIL for a moment, and it
    /// is an error if there is no such framework or that has no allocator. The elements are zeros
    /// wherever Rust can read them, and otherwise whatever the memory held.
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let x = Tensor::zeros::<f32>([2, 3])?;
    /// let row_sums = x.new_empty(x.dtype(), [2])?;
    /// assert_eq!((row_sums.device(), row_sums.shape()), (x.device(), &[2][..]));
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn new_empty(&self, dtype: DataType, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        if self.device().needs_allocator() {
            self.new_on_device(dtype, shape.as_ref())
        } else {
            Tensor::zeros_of(dtype, shape)
        }
    }

    fn new_on_device(&self, dtype: DataType, shape: &[usize]) -> Result<Tensor> {
        let ask = |lender: Lender| lender.allocate(dtype, shape, self.stream());
        match Lender::of(self)?.map_or(Ok(None), ask)? {
            Some(tensor) => Ok(tensor),
            None => tvm::allocate(dtype, shape, self.device())?.new_on(self.stream()),
        }
    }
}

/// A tensor that came from a Python object, whose framework may have an allocator to lend.
pub(crate) struct Lender(Tensor);

impl Lender {
    /// `tensor`, or the one that it is a part of.
    pub fn of(tensor: &TensorRef) -> Result<Option<Self>> {
        if tensor.is_lent() {
            return Ok(None);
        }
        let tensor = tensor.share()?;
        let is_alias = matches!(tensor.0.role(), Some(Role::ALIAS | Role::VIEWED));
        let base = if is_alias { tensor.ask_to_share()? } else { tensor };
        Ok((!base.origin().is_null()).then_some(Self(base)))
    }

    pub fn is_on(&self, device: Device) -> bool {
        self.0.device().is_with(device)
    }

    /// A new tensor on the same device that is ready on `stream`. `None` if there is no allocator.
    pub fn allocate(
        &self,
        dtype: DataType,
        shape: &[usize],
        stream: Stream,
    ) -> Result<Option<Tensor>> {
        let request = Value::new((&self.0, dtype, shape.to_vec()))?;
        let made = Question::NEW_TENSOR.ask(&Value::NONE, &request);
        let Some(made) = made.map_err(|mismatch| mismatch.about("the new tensor"))? else {
            return Ok(None);
        };
        made.get::<Tensor>()?.accept_new(dtype, shape, self.0.device(), stream).map(Some)
    }
}

impl Tensor {
    /// Checks that another library's allocator has made what it was asked for, gets that ready on
    /// `stream`, and clears the memory if Rust could read it.
    pub(crate) fn accept_new(
        self,
        dtype: DataType,
        shape: &[usize],
        device: Device,
        stream: Stream,
    ) -> Result<Self> {
        let fits = (self.dtype(), self.shape()) == (dtype, shape)
            && self.device().is_with(device)
            && self.is_c_contiguous();
        if !fits {
            return Err(Error::runtime_error(format!(
                "the caller's allocator made {}, not a C-contiguous {dtype}{shape:?} on {device}",
                *self
            )));
        }
        let tensor = self.new_on(stream)?;
        if tensor.device().is_host() {
            // A pool hands out managed memory that kernels on the same stream may still be using.
            stream.synchronize(tensor.device())?;
            tensor.fill_with_zeros()?;
        }
        Ok(tensor)
    }
}
