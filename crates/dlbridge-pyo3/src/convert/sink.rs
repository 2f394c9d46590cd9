//! Writes Rust types straight to Python objects.

use std::path::Path;

use dlbridge_core::for_python::Object;
use dlbridge_core::{Result, Sink, TensorRef, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use super::{into_object, to_object};
use crate::cpython::OrError;
use crate::{Obj, TensorClass};

/// The [`Sink`] for Python objects. Rust's collections become Python's own.
#[derive(Clone, Copy)]
pub(crate) struct PySink<'c, 'py> {
    py: Python<'py>,
    class: TensorClass<'c, 'py>,
}

impl<'c, 'py> PySink<'c, 'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>, class: TensorClass<'c, 'py>) -> Self {
        Self { py, class }
    }
}

impl<'a, 'py> Sink<'a> for PySink<'_, 'py> {
    type Output = Obj<'py>;

    #[inline(always)]
    fn owned(self, value: Value) -> Result<Obj<'py>> {
        into_object(self.py, value, self.class)
    }

    fn borrowed(self, value: &ValueRef) -> Result<Obj<'py>> {
        to_object(self.py, value, self.class)
    }

    fn object(self, object: &Object) -> Result<Obj<'py>> {
        object.with_value(|value| to_object(self.py, value, self.class))
    }

    fn tensor(self, tensor: &TensorRef) -> Result<Obj<'py>> {
        self.owned(tensor.share()?.into())
    }

    fn moved(self, value: Value) -> Result<Obj<'py>> {
        self.owned(value)
    }

    #[inline]
    fn str(self, text: &str) -> Result<Obj<'py>> {
        Ok(PyString::new(self.py, text).into_any())
    }

    fn bytes(self, bytes: &[u8]) -> Result<Obj<'py>> {
        Ok(PyBytes::new(self.py, bytes).into_any())
    }

    fn path(self, path: &Path) -> Result<Obj<'py>> {
        path.into_pyobject(self.py).or_error(self.py)
    }

    fn list(self, items: impl Iterator<Item = Result<Obj<'py>>>) -> Result<Obj<'py>> {
        Ok(PyList::new(self.py, items.collect::<Result<Vec<_>>>()?).or_error(self.py)?.into_any())
    }

    fn tuple<const N: usize>(self, items: [Obj<'py>; N]) -> Result<Obj<'py>> {
        Ok(PyTuple::new(self.py, items).or_error(self.py)?.into_any())
    }

    fn map(self, entries: impl Iterator<Item = Result<[Obj<'py>; 2]>>) -> Result<Obj<'py>> {
        let dict = PyDict::new(self.py);
        for entry in entries {
            let [key, value] = entry?;
            dict.set_item(key, value).or_error(self.py)?;
        }
        Ok(dict.into_any())
    }
}
