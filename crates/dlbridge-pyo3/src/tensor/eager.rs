//! The frameworks whose eager calls of an op need no Python.

use dlbridge_core::for_python::shapes::Spec;
use dlbridge_core::{Error, Result, TensorRef};
use pyo3::prelude::*;

use super::frameworks::{numpy, torch};
use super::is_aligned;
use crate::Obj;
use crate::convert::Frame;

/// Whether an op may pass `tensor`, which is on the host, to its function as it is.
#[inline]
pub(crate) fn fits_an_op(tensor: &TensorRef) -> bool {
    tensor.is_c_contiguous() && is_aligned(tensor, usize::from(tensor.dtype().bits()).div_ceil(8))
}

#[derive(Clone, Copy)]
pub(crate) enum EagerFramework {
    Numpy,
    Torch(&'static torch::Eager),
}

impl EagerFramework {
    /// The framework of a tensor whose class is the framework's own, unless it is being profiled.
    #[inline]
    pub fn of(tensor: &Obj<'_>) -> Option<Self> {
        if numpy::Readable::exact(tensor).is_some() {
            return Some(Self::Numpy);
        }
        let torch = torch::Eager::loaded(tensor.py())?;
        (torch.is_ordinary(tensor) && !torch.is_profiled()).then_some(Self::Torch(torch))
    }

    /// Whether the framework has nothing turned on that should see an op.
    #[inline]
    pub fn is_unobserved(self) -> bool {
        match self {
            Self::Numpy => true,
            Self::Torch(torch) => torch.is_unobserved(),
        }
    }

    /// An ordinary CPU tensor of this framework, and whether its gradient is wanted.
    #[inline]
    pub fn borrow<'a>(
        self,
        tensor: &'a Obj<'a>,
        frame: &Frame<'a>,
    ) -> Option<(&'a TensorRef, bool)> {
        match self {
            Self::Numpy => Some((numpy::Readable::exact(tensor)?.borrow(frame).ok()??, false)),
            Self::Torch(torch) => torch.borrow(tensor, frame),
        }
    }

    /// Announces a write to `object`, which `tensor` describes. `false` if it may not be written.
    pub fn begin_mutation(self, object: &Obj<'_>, tensor: &TensorRef) -> bool {
        match self {
            Self::Numpy => !tensor.is_read_only(),
            Self::Torch(torch) => torch.begin_mutation(object),
        }
    }

    /// A new tensor of zeros, whose dtype must be one of the framework's builtin ones.
    #[inline(always)]
    pub fn zeros<'py>(self, py: Python<'py>, output: Spec<'_>) -> Result<Obj<'py>> {
        let (dtype, sizes) = (output.dtype, output.sizes.unwrap_or_default());
        match self {
            Self::Numpy => numpy::zeros(py, dtype, sizes)
                .unwrap_or_else(|| Err(Error::type_error(format!("NumPy has no {dtype} arrays")))),
            Self::Torch(torch) => torch.zeros(py, dtype, sizes),
        }
    }
}
