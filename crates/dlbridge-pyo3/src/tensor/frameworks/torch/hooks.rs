//! Advances a tensor's version counter after Rust has had a mutable view, so that autograd
//! notices a change to a tensor that it saved.

use dlbridge_core::for_python::{ProducerHooks, catch_panic};
use dlbridge_core::{Error, Tensor, TensorRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Torch;
use crate::cpython::{OrError, call, call_method, sparing_exception};
use crate::error::Fallback;
use crate::runtime::{StrongRefPair, run_when_attached};
use crate::tensor::{given_other_memory, origin, share_with};

pub(super) static HOOKS: ProducerHooks = ProducerHooks { share, on_write: Some(on_write) };

extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    share_with(tensor, shared, |object, tensor| {
        let storage = Torch::get(object.py())?.storage(object)?;
        let number = |name| call_method(&storage, name)?.extract::<i64>().or_error(object.py());
        let offset = tensor.data_ptr().addr() as i64 - number("data_ptr")?;
        if !tensor.is_empty() && (offset < 0 || offset + tensor.byte_span().end > number("nbytes")?)
        {
            return Err(given_other_memory());
        }
        Ok(StrongRefPair::new(object.clone(), storage))
    })
}

pub(super) fn advance_version(py: Python<'_>, tensor: &TensorRef) {
    let advance = || {
        let (torch, Some(object)) = (Torch::get(py)?, origin(py, tensor)) else { return Ok(()) };
        let argument = if torch.increments_lists {
            PyTuple::new(py, [object]).or_error(py)?.into_any()
        } else {
            object.to_owned()
        };
        call(torch.increment_version.bind(py), &[&argument]).map(drop)
    };
    // It fails only for inference tensors of older releases, which have no counter.
    sparing_exception(py, || catch_panic(advance).ok_for_now(py));
}

extern "C" fn on_write(tensor: &Tensor) {
    let tensor = tensor.clone();
    run_when_attached(move |py| advance_version(py, &tensor));
}
