//! `copy.copy` and `copy.deepcopy` of the builtin classes, which must work without the package,
//! since they may be part of an instance's state. They give what a pickle would.

use dlbridge_abi::dlpack::FLAG_IS_SUBBYTE_TYPE_PADDED;
use dlbridge_core::for_python::DenseLayout;
use dlbridge_core::{Error, Result, Shape, Tensor, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::Definition;
use super::tensor::tensor_of;
use crate::Obj;
use crate::convert::{Frame, to_object};
use crate::cpython::{OrError, call, class_of};
use crate::tensor::as_native;

/// Makes the `copy` module give back the object itself.
pub(super) fn define_no_copies(class: &Definition<'_>) -> Result<()> {
    class.method(c"__copy__", c"", |this, _| Ok(this.clone()))?;
    class.method(c"__deepcopy__", c"", |this, _| Ok(this.clone()))
}

fn deep<'py>(object: &Obj<'py>, memo: &Obj<'py>) -> Result<Obj<'py>> {
    let py = object.py();
    py.import("copy").and_then(|copy| copy.call_method1("deepcopy", (object, memo))).or_error(py)
}

/// The tensor, or a copy if it has gaps; its strides, unless they are C order's; and whether its
/// elements are padded to whole bytes.
pub(crate) fn dense_parts(tensor: &Tensor) -> Result<(Tensor, Option<Vec<i64>>, bool)> {
    // Managed memory can be read from here, but a stream may still be writing it.
    if !tensor.device().is_host() || tensor.device().has_streams() {
        let message = format!("cannot pickle or copy a tensor ({}); move it to the CPU", **tensor);
        return Err(Error::type_error(message));
    }
    let dense = if tensor.is_dense() { tensor.clone() } else { tensor.copy()? };
    let strides = dense.strides().iter().map(|&stride| stride as i64);
    let strides = (!dense.is_c_contiguous()).then(|| strides.collect());
    let is_padded = dense.raw().flags & FLAG_IS_SUBBYTE_TYPE_PADDED != 0;
    Ok((dense, strides, is_padded))
}

pub(super) fn define_for_tensor(class: &Definition<'_>) -> Result<()> {
    fn copy<'py>(this: &Obj<'py>) -> Result<Obj<'py>> {
        let tensor = tensor_of(this)?;
        let (mut copy, strides, is_padded) = dense_parts(tensor)?;
        if tensor.is_dense() {
            let (dtype, shape) = (tensor.dtype(), &Shape::from(tensor.shape()).0);
            let layout = DenseLayout { dtype, shape, strides: strides.as_deref(), is_padded };
            let bytes = tensor.dense_bytes()?.copy()?;
            copy = bytes.reinterpret(&layout).map_err(|mismatch| mismatch.about("the copy"))?;
        }
        if tensor.is_read_only() {
            copy = copy.to_read_only()?;
        }
        as_native(this.py(), &copy)
    }
    class.method(c"__copy__", c"", |this, _| copy(this))?;
    class.method(c"__deepcopy__", c"", |this, _| copy(this))
}

/// A list as an `Array`, or a dict as a `Map`.
pub(crate) fn frozen<'py>(container: &Obj<'py>) -> Result<Obj<'py>> {
    let py = container.py();
    Frame::with(py, |frame| {
        let value: Value = frame.read(container).map_err(|m| m.about("the pickled container"))?;
        Ok(to_object(frame.py(), &value, frame.tensor_class())?.unbind().into_bound(py))
    })
}

/// The contents of a container, as a dict or a list.
fn builtin<'py>(this: &Obj<'py>) -> Result<Obj<'py>> {
    let py = this.py();
    let is_map = this.hasattr("keys").or_error(py)?;
    let class = if is_map { py.get_type::<PyDict>() } else { py.get_type::<PyList>() };
    call(&class, &[this])
}

/// For `Array` and `Map`.
pub(super) fn define_for_immutable(class: &Definition<'_>) -> Result<()> {
    class.method(c"__copy__", c"", |this, _| Ok(this.clone()))?;
    class.method(c"__deepcopy__", c"", |this, arguments| {
        let [memo] = arguments.exactly()?;
        frozen(&deep(&builtin(this)?, memo)?)
    })
}

/// For `List` and `Dict`.
pub(super) fn define_for_mutable(class: &Definition<'_>) -> Result<()> {
    class
        .method(c"__copy__", c"", |this, _| call(&class_of(this).to_owned(), &[&builtin(this)?]))?;
    class.method(c"__deepcopy__", c"", |this, arguments| {
        let ([memo], py) = (arguments.exactly()?, this.py());
        // The copy is known before its contents, since a Python object in there may lead back to it.
        let copy = call(&class_of(this).to_owned(), &[])?;
        memo.set_item(this.as_ptr().addr(), &copy).or_error(py)?;
        let contents = deep(&builtin(this)?, memo)?;
        let fill = if contents.is_instance_of::<PyDict>() { "update" } else { "extend" };
        copy.call_method1(fill, (contents,)).or_error(py)?;
        Ok(copy)
    })
}
