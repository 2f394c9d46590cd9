//! Advances a tensor's version counter when a mutable view begins and when it ends, so that
//! autograd notices a change to a tensor that it saved before the view, or during it.

use dlbridge_core::for_python::{ProducerHooks, catch_panic};
use dlbridge_core::{Error, Tensor, TensorRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Torch, anchor, shim};
use crate::cpython::{OrError, call, sparing_exception};
use crate::error::Fallback;
use crate::runtime::run_when_attached;
use crate::tensor::{origin, share_with};

pub(super) static HOOKS: ProducerHooks = ProducerHooks {
    share,
    on_write: Some(on_write),
    on_borrowed_write: Some(shim::advance_version),
};

extern "C" fn share(tensor: &TensorRef, shared: &mut Option<Tensor>) -> Option<Error> {
    share_with(tensor, shared, anchor::hold)
}

fn advance_version(py: Python<'_>, tensor: &TensorRef) {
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
