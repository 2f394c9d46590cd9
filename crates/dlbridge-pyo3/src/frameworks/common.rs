//! Direct calls for `numpy.ndarray` and `torch.Tensor` themselves.
//!
//! The table of routes would lead to the same functions, through a chain of loads that costs as
//! much as reading the array does. Each gives `None` for any other class, or before its first use.

use dlbridge_core::internal::Read;
use dlbridge_core::{Result, Tensor};

use super::{numpy, torch};
use crate::convert::Frame;
use crate::cpython::class_of;
use crate::{Obj, PyClass};

#[inline(always)]
pub(crate) fn import(object: &Obj<'_>, frame: &Frame<'_>) -> Option<Read<Tensor>> {
    let class = class_of(object);
    if numpy::is_array_class(&class) {
        Some(numpy::import(object, frame))
    } else {
        torch::is_tensor_class(&class).then(|| torch::import(object, frame))
    }
}

#[inline(always)]
pub(crate) fn export<'py>(tensor: &Tensor, class: &PyClass<'py>) -> Option<Result<Obj<'py>>> {
    if numpy::is_array_class(class) {
        Some(numpy::to_array(class.py(), tensor))
    } else {
        torch::is_tensor_class(class).then(|| torch::to_tensor(class.py(), tensor))
    }
}
