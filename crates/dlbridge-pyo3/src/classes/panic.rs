//! `dlbridge.PanicError`.

use dlbridge_core::{Result, Status};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;

use super::Definition;
use crate::TypeObj;
use crate::cpython::{OrError, class_of};
use crate::error::{Fallback, STATUS_ATTRIBUTE};

pub(super) fn define(py: Python<'_>) -> Result<TypeObj<'_>> {
    let doc = c"Rust code panicked. Unlike PyO3's PanicException, `except Exception` catches it.";
    let class = PyErr::new_type(
        py,
        c"dlbridge.PanicError",
        Some(doc),
        Some(&py.get_type::<PyException>()),
        None,
    );
    let class = Definition::extend(class.or_error(py)?.into_bound(py));
    class.set(STATUS_ATTRIBUTE, Status::Internal as i32)?;
    // An extension can run without the `dlbridge` package, where pickle could not find the class
    // and its complaint would hide a worker's real error.
    class.method(c"__reduce__", c"", |this, _| {
        let py = this.py();
        let class = match py.import("dlbridge").or_error(py).unless_failed(py)? {
            Some(_) => class_of(this).to_owned(),
            None => py.get_type::<PyRuntimeError>(),
        };
        let reduced =
            || (class, this.getattr("args")?, this.getattr("__dict__")?).into_pyobject(py);
        reduced().map(Bound::into_any).or_error(py)
    })?;
    Ok(class.finish())
}
