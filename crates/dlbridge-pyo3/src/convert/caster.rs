//! Tensors and other values in plain `#[pyfunction]`s.
//!
//! Rust lets only PyO3 or the crate of a type implement PyO3's traits for it, and the core knows
//! no Python. Hence these thin wrappers.

use std::fmt;
use std::ops::{Deref, DerefMut};

use dlbridge_core::for_python::Read;
use dlbridge_core::layout::{Layout, Strided};
use dlbridge_core::place::{Host, Place};
use dlbridge_core::{ANY_RANK, Element, FromValue, IntoValue, Tensor, TensorMut, TensorView};
use pyo3::Borrowed;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use crate::convert::{Frame, PySink, PySource};
use crate::cpython::check_main_interpreter;
use crate::error::Exception;
use crate::runtime::{StrongRef, init};
use crate::tensor::capsule::{self, Form};
use crate::{Obj, tensor};

/// The class that a tensor goes to Python as. With none, it is a `dlbridge.Tensor`.
#[derive(Clone, Default)]
struct TensorKind(Option<std::sync::Arc<StrongRef>>);

fn read<T>(
    object: &Obj<'_>,
    read: impl for<'a> FnOnce(&PySource<'_, 'a>) -> Read<T>,
) -> PyResult<(T, TensorKind)> {
    init(object.py()).map_err(Exception::from)?;
    let outcome = Frame::with(object.py(), |frame| {
        let value = read(&PySource::temporary(object.as_unbound().bind(frame.py()), frame, 0))?;
        Read::Ok((
            value,
            TensorKind(
                frame
                    .tensor_class()
                    .map(|class| StrongRef::new(class.to_owned().into_any()).into()),
            ),
        ))
    });
    Ok(outcome.map_err(|mismatch| Exception::from(mismatch.about("the value")))?)
}

/// Connects this extension or program to the dlbridge state of the Python process.
///
/// Adding an exported function or class to a module does this, and so does every conversion. Code
/// that may make a view or use the registry, a token, an executor or the loader before either has
/// happened must call this first. Calling it again does nothing. In a subinterpreter it is an
/// `ImportError`.
pub fn initialize(py: Python<'_>) -> PyResult<()> {
    // Converting an `Exception` attaches. Before 3.12 a thread that runs a subinterpreter looks
    // detached, and would wait for its own GIL.
    check_main_interpreter(py)
        .map_err(|error| PyImportError::new_err(error.message().to_owned()))?;
    Ok(init(py).map_err(Exception::from)?)
}

/// Converts a Python object to any owned type that an exported function could take.
pub fn extract<T: for<'a> FromValue<'a>>(object: &Bound<'_, PyAny>) -> PyResult<T> {
    Ok(read(object, |source| T::from_value(source))?.0)
}

/// Converts anything that an exported function could return. Tensors become `dlbridge.Tensor`.
pub fn to_python(py: Python<'_>, value: impl IntoValue) -> PyResult<Bound<'_, PyAny>> {
    Ok(init(py).and_then(|()| value.into_value(PySink::new(py, None))).map_err(Exception::from)?)
}

/// A [`Tensor`] as a parameter or result of a plain `#[pyfunction]`.
///
/// It remembers the kind of tensor that it came as, and goes back as that.
///
/// ```
/// # use dlbridge_pyo3::{Exception, PyTensor};
/// #[pyo3::pyfunction]
/// fn copy(x: PyTensor) -> Result<PyTensor, Exception> {
///     Ok(x.same_kind(x.copy()?))
/// }
/// ```
#[derive(Clone)]
pub struct PyTensor {
    tensor: Tensor,
    kind: TensorKind,
}

impl PyTensor {
    /// A tensor that goes to Python as `class`, such as `numpy.ndarray`.
    pub fn with_class(tensor: Tensor, class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = init(class.py())
            .and_then(|()| tensor::check_producible(class))
            .map_err(Exception::from)?;
        Ok(Self { tensor, kind: TensorKind(Some(StrongRef::new(class.into_any()).into())) })
    }

    /// A tensor that goes to Python as the same kind as this one.
    pub fn same_kind(&self, tensor: Tensor) -> Self {
        Self { tensor, kind: self.kind.clone() }
    }

    /// The tensor alone.
    pub fn into_inner(self) -> Tensor {
        self.tensor
    }

    /// A `dltensor_versioned` capsule, which frees the tensor unless a consumer takes it.
    pub fn into_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        self.into_form(py, Form::Versioned { is_copy: false })
    }

    /// A `dltensor` capsule for old consumers. It has no flags, so a read-only tensor is refused.
    pub fn into_legacy_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        capsule::check_flagless(&self.tensor).map_err(Exception::from)?;
        self.into_form(py, Form::Legacy)
    }

    fn into_form(self, py: Python<'_>, form: Form) -> PyResult<Obj<'_>> {
        Ok(init(py)
            .and_then(|()| capsule::export(py, self.tensor, form))
            .map_err(Exception::from)?)
    }
}

/// It will go to Python as a `dlbridge.Tensor`.
impl From<Tensor> for PyTensor {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, kind: TensorKind::default() }
    }
}

impl fmt::Debug for PyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.fmt(f)
    }
}

impl Deref for PyTensor {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl FromPyObject<'_, '_> for PyTensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        read(&object, |source| Tensor::from_value(source))
            .map(|(tensor, kind)| Self { tensor, kind })
    }
}

impl<'py> IntoPyObject<'py> for PyTensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let class = self.kind.0.as_ref().map(|class| class.bind(py).cast()).transpose()?;
        let exported =
            init(py).and_then(|()| tensor::export(py, self.tensor, class.map(Bound::as_borrowed)));
        Ok(exported.map_err(Exception::from)?)
    }
}

macro_rules! view_caster {
    ($(#[$doc:meta])* $Caster:ident, $View:ident) => {
        $(#[$doc])*
        pub struct $Caster<T, const N: usize = ANY_RANK, L = Strided, P = Host> {
            view: $View<'static, T, N, L, P>,
            kind: TensorKind,
        }

        impl<T, const N: usize, L, P> $Caster<T, N, L, P> {
            /// A tensor that goes to Python as the same kind as this one.
            pub fn same_kind(&self, tensor: Tensor) -> PyTensor {
                PyTensor { tensor, kind: self.kind.clone() }
            }
        }

        impl<T, const N: usize, L, P> Deref for $Caster<T, N, L, P> {
            type Target = $View<'static, T, N, L, P>;

            fn deref(&self) -> &Self::Target {
                &self.view
            }
        }

        impl<T: Element, const N: usize, L: Layout, P: Place> fmt::Debug for $Caster<T, N, L, P> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.view.fmt(f)
            }
        }

        impl<T: Element, const N: usize, L: Layout, P: Place> FromPyObject<'_, '_> for $Caster<T, N, L, P> {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
                read(&object, |source| $View::read_owned(source)).map(|(view, kind)| Self { view, kind })
            }
        }
    };
}

view_caster! {
    /// A [`TensorView`] as a parameter of a plain `#[pyfunction]`.
    ///
    /// ```
    /// # use dlbridge_pyo3::PyTensorView;
    /// #[pyo3::pyfunction]
    /// fn total(x: PyTensorView<f32>) -> f32 {
    ///     x.iter().sum()
    /// }
    /// ```
    PyTensorView, TensorView
}

view_caster! {
    /// A [`TensorMut`] as a parameter of a plain `#[pyfunction]`.
    PyTensorMut, TensorMut
}

impl<T, const N: usize, L, P> DerefMut for PyTensorMut<T, N, L, P> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.view
    }
}
