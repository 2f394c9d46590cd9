//! Columns and tables with missing values, which NumPy would turn into NaN.

use dlbridge_core::for_python::Read;
use dlbridge_core::{Mismatch, Result};
use pyo3::prelude::*;

use super::lookup;
use crate::Obj;
use crate::convert::Lineage;
use crate::cpython::{OrError, call_method, class_of, optional_attribute};
use crate::runtime::check_stack;

pub(in crate::tensor) fn refuse_nulls(object: &Obj<'_>) -> Read<()> {
    if has_nulls(object)? { Err(nulls()) } else { Ok(()) }
}

#[cold]
pub(super) fn nulls() -> Mismatch {
    Mismatch::new("TypeError", "has nulls, which would be read as numbers; fill or drop them first")
}

fn has_nulls(object: &Obj<'_>) -> Result<bool> {
    check_stack()?;
    let (py, class) = (object.py(), Lineage::of(&class_of(object)));
    let attribute = |name| object.getattr(name).or_error(py);
    if class.inherits("pyarrow", "Array") || class.inherits("pyarrow", "ChunkedArray") {
        // `null_count` misses those in a dictionary or in runs.
        let count = lookup(py, "pyarrow.compute", "count")?.call1((object, "only_null"));
        is_true(&count.or_error(py)?, "as_py")
    } else if class.inherits("pyarrow", "Table") || class.inherits("pyarrow", "RecordBatch") {
        any_has_nulls(&attribute("columns")?)
    } else if class.inherits("polars", "DataFrame") {
        any_has_nulls(&call_method(object, "get_columns")?)
    } else if class.inherits("polars", "Series") {
        in_polars_series(object)
    } else if class.inherits("pandas", "DataFrame") {
        in_pandas_frame(object)
    } else if class.derives_from_package("pandas") {
        Ok(has_extension_dtype(object)? && is_true(&call_method(object, "isna")?, "any")?)
    } else if class.derives_from_package("xarray") {
        Ok(has_extension_dtype(object)? && has_nulls(&attribute("data")?)?)
    } else {
        Ok(false)
    }
}

fn is_true(object: &Obj<'_>, method: &str) -> Result<bool> {
    call_method(object, method)?.is_truthy().or_error(object.py())
}

fn any_has_nulls(columns: &Obj<'_>) -> Result<bool> {
    for column in columns.try_iter().or_error(columns.py())? {
        if has_nulls(&column.or_error(columns.py())?)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// NumPy makes a matrix of a column of arrays or of structs, so what is within them counts too.
fn in_polars_series(series: &Obj<'_>) -> Result<bool> {
    let py = series.py();
    let dtype = Lineage::of(&class_of(&series.getattr("dtype").or_error(py)?));
    if is_true(series, "null_count")? {
        Ok(true)
    } else if dtype.is("polars", "Array") {
        has_nulls(&series.call_method1("reshape", ((-1,),)).or_error(py)?)
    } else if dtype.is("polars", "Struct") {
        has_nulls(&call_method(&series.getattr("struct").or_error(py)?, "unnest")?)
    } else {
        Ok(false)
    }
}

fn in_pandas_frame(frame: &Obj<'_>) -> Result<bool> {
    let py = frame.py();
    let dtypes = frame.getattr("dtypes").and_then(|dtypes| dtypes.try_iter()).or_error(py)?;
    for (index, dtype) in dtypes.enumerate() {
        let column = || frame.getattr("iloc")?.get_item((pyo3::types::PySlice::full(py), index));
        if is_extension(&dtype.or_error(py)?)? && has_nulls(&column().or_error(py)?)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Under one of NumPy's dtypes, NaN is a number like any other.
fn has_extension_dtype(column: &Obj<'_>) -> Result<bool> {
    optional_attribute(column, "dtype")?.map_or(Ok(false), |dtype| is_extension(&dtype))
}

/// `NumpyEADtype` merely wraps one of NumPy's, as in `series.array`.
fn is_extension(dtype: &Obj<'_>) -> Result<bool> {
    let is_numpys =
        dtype.is_instance(&lookup(dtype.py(), "numpy", "dtype")?).or_error(dtype.py())?;
    Ok(!is_numpys && !Lineage::of(&class_of(dtype)).is("pandas", "NumpyEADtype"))
}
