//! Objects that speak no tensor protocol, but that NumPy can make an array of.

use dlbridge_core::for_python::{Read, Unpacked};
use dlbridge_core::{Mismatch, Result, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyType};

use super::Adapter;
use super::frameworks::{lookup, nulls, numpy, within};
use crate::Obj;
use crate::convert::{Frame, Lineage, Route, type_name};
use crate::cpython::{OrError, call, call_with, class_of, new_str, optional_attribute, text_of};
use crate::error::{Fallback, is_refusal};

/// The memory of `object`, if it has one of NumPy's protocols. A NumPy scalar gives a read-only copy.
#[inline(never)]
pub(crate) fn share(object: &Obj<'_>, frame: &Frame<'_>) -> Read<Option<Tensor>> {
    if !has_array_protocol(object)? {
        return Ok(None);
    }
    frame.anchor_all()?;
    let (array, lineage) = (as_array(object)?, Lineage::of(&class_of(object)));
    if numpy::dtype_of(&array.getattr("dtype").or_error(object.py())?)?.is_none() {
        return Err(unshared(object));
    }
    let (tensor, is_scalar) = (numpy::import(&array, frame)?, lineage.inherits("numpy", "generic"));
    // A copy has another address each time. `copy=False` would not do: NumPy 1 lacks it, Arrow
    // refuses it for a column that it shares, and xarray ignores it.
    let again = || numpy::import(&as_any_array(object)?, frame);
    if !is_scalar && !tensor.is_empty() && again()?.data_ptr() != tensor.data_ptr() {
        return Err(unshared(object));
    }
    note_numpy(frame)?;
    frame.count(&tensor);
    // pandas hands out some writable arrays, though its indexes are immutable and its columns are
    // shared until one is written to.
    let is_fixed = is_scalar || lineage.derives_from_package("pandas");
    Ok(Some(if is_fixed { tensor.to_read_only()? } else { tensor }))
}

/// The error for numbers that only a copy could bring into a tensor.
#[cold]
pub(super) fn unshared(object: &Obj<'_>) -> Mismatch {
    let class = type_name(&class_of(object));
    let got = format!("{class}, which cannot share its memory; copy it with `np.array` first");
    Mismatch::wrong_type("a tensor", got)
}

/// What NumPy makes of an `object` that is no tensor. The core reads sequences and real numbers.
pub(crate) fn convert(object: &Obj<'_>, route: &Route, frame: &Frame<'_>) -> Read<Option<Tensor>> {
    note_numpy(frame)?;
    let is_opaque = match route {
        Route::Leaf(read) => matches!(read(object)?.unpack(), Unpacked::Opaque(_)),
        route => route.may_be_array_like(),
    };
    let is_array =
        is_opaque && (object.is_instance_of::<PyComplex>() || has_array_protocol(object)?);
    is_array.then(|| import_converted(object, frame)).transpose()
}

/// What NumPy makes of a tensor that its `adapter` has refused, or else that `refusal`.
#[cold]
pub(crate) fn convert_refused(
    adapter: &Adapter,
    object: &Obj<'_>,
    frame: &Frame<'_>,
    refusal: Mismatch,
) -> Read<Tensor> {
    if !is_refusal(object.py(), &refusal) || !(adapter.numpy_may_copy)(object)? {
        return Err(refusal);
    }
    super::import(&Adapter::importing(import_converted), object, frame)
}

/// Makes the call's results NumPy arrays, unless a tensor came first or NumPy is not installed.
fn note_numpy(frame: &Frame<'_>) -> Result<()> {
    if frame.tensor_class().is_none() {
        let class = numpy::array_class(frame.py()).unless_failed(frame.py())?;
        frame.note_tensor_class(class.as_ref().map(Bound::as_borrowed));
    }
    Ok(())
}

fn has_array_protocol(object: &Obj<'_>) -> Result<bool> {
    if object.is_instance_of::<PyType>() {
        return Ok(false);
    }
    // The class is asked first, since Pillow's property copies the whole image.
    for holder in [class_of(object).as_any(), object] {
        for name in ["__array__", "__array_interface__", "__array_struct__"] {
            if optional_attribute(holder, name)?.is_some() {
                // Through NumPy, a tape would lose sight of a variable without a warning.
                let class = Lineage::of(&class_of(object));
                return Ok(!["tensorflow", "keras"]
                    .iter()
                    .any(|it| class.derives_from_package(it)));
            }
        }
    }
    Ok(false)
}

/// `object` as an array, if it holds nothing but numbers.
pub(super) fn as_array<'py>(object: &Obj<'py>) -> Read<Obj<'py>> {
    let py = object.py();
    nulls::refuse_nulls(object)?;
    let array = as_any_array(object)?;
    let dtype = array.getattr("dtype").or_error(py)?;
    let contents = match kind_of(&dtype)? {
        'b' | 'i' | 'u' | 'f' | 'c' => return Ok(array),
        _ if numpy::dtype_of(&dtype)?.is_some() => return Ok(array),
        'S' | 'T' | 'U' => "text",
        'O' => "text, lists or other objects",
        'm' | 'M' => "times",
        _ => "records",
    };
    let (class, dtype) = (type_name(&class_of(object)), text_of(&dtype)?);
    let got = format!("{class} of {contents} (dtype {dtype}); give it a numeric dtype first");
    Err(Mismatch::wrong_type("an array of numbers", got))
}

fn kind_of(dtype: &Obj<'_>) -> Result<char> {
    dtype.getattr("kind").and_then(|kind| kind.extract()).or_error(dtype.py())
}

/// A masked array keeps its mask, so that importing it fails.
fn as_any_array<'py>(object: &Obj<'py>) -> Result<Obj<'py>> {
    call(&lookup(object.py(), "numpy", "asanyarray")?, &[object])
}

fn import_converted(object: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    frame.anchor_all()?;
    let array = as_array(object)?;
    numpy::check_subclass(&array)?;
    match numpy::import(&array, frame) {
        // What is left to refuse is the dtype or the strides, and a copy cures both.
        Err(refusal) if !refusal.is_passed_on() => numpy::import(&native_copy(&array)?, frame),
        outcome => outcome,
    }
}

/// A copy in native byte order, with long doubles rounded to doubles.
fn native_copy<'py>(array: &Obj<'py>) -> Read<Obj<'py>> {
    let py = array.py();
    let dtype = array.getattr("dtype").and_then(|it| it.call_method1("newbyteorder", ("=",)));
    let mut dtype = dtype.or_error(py)?;
    if numpy::dtype_of(&dtype)?.is_none() {
        dtype = new_str(py, if kind_of(&dtype)? == 'c' { b"c16" } else { b"f8" })?;
    }
    let strictly = [("over", new_str(py, b"raise")?)];
    let errors = call_with(&lookup(py, "numpy", "errstate")?, &[], &strictly)?;
    within(&errors, || match array.call_method1("astype", (dtype,)).or_error(py) {
        Err(error) if error.kind() == "FloatingPointError" => {
            Err(Mismatch::new("ValueError", "has a value that does not fit float64"))
        }
        outcome => Ok(outcome?),
    })
}
