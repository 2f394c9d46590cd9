//! Rust and Python call each other with tensors.
//!
//! A Rust function takes any framework's tensor without a copy, calls Python back from any thread,
//! and answers in the caller's own tensor type. Errors cross intact, and you write no `unsafe`.
//!
//! ```
//! use dlbridge::prelude::*;
//!
//! /// Writes `a * x + y` into `y`.
//! #[dlbridge::export]
//! fn axpy(a: f32, x: TensorView<'_, f32, 1>, mut y: TensorMut<'_, f32, 1>) -> Result<()> {
//!     zip((&mut y, &x))?.for_each(|(y, x)| *y += a * x);
//!     Ok(())
//! }
//!
//! // Python gets a builtin. Rust can also call it as any other language would:
//! let x = Tensor::from_slice(&[1.0f32, 2.0], [2])?;
//! let y = Tensor::zeros::<f32>([2])?;
//! dlbridge::function!(axpy).call::<()>((10.0, &x, &y))?;
//! assert_eq!(y.view::<f32, 1>()?.to_vec()?, [10.0, 20.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! Add the function to a PyO3 module with `#[pymodule_export] use`, or with [`add_to_module!`].
//! The manual, in the repository's `docs` folder, goes on from there.
//!
//! # Where to look
//!
//! | to | use |
//! | --- | --- |
//! | offer a function or a struct | [`#[export]`](export), [`#[class]`](class), [`Handle`], [`Traverse`](trait@Traverse) |
//! | access a tensor | [`TensorView`], [`TensorMut`], [`Converted`], [`element`], [`layout`] |
//! | make, keep or return one | [`Tensor`] |
//! | take several dtypes, or check shapes | `T in […]` and `#[shape]` of [`#[export]`](export) |
//! | take one of any type | [`TensorRef`], [`match_dtype!`] |
//! | launch a kernel on a GPU | [`place`], [`Device`], [`Stream`] |
//! | call Python, or hand it a closure | [`Callback`], [`Function`], [`get_global_func`], [`call_by_token`] |
//! | loop over elements at full speed | [`zip`] |
//! | fail, or stop at Ctrl-C | [`Error`], [`Context`], [`#[exception]`](exception), [`Status`], [`check_interrupt`] |
//! | pass other data | [`FromValue`](trait@FromValue), [`IntoValue`](trait@IntoValue), [`Value`] |
//! | hold any Python object | [`Opaque`] |
//! | take or return a lazy iterator or a stream | [`Items`], [`AsyncItems`] |
//! | share a container with Python | [`Array`], [`Map`], [`List`], [`Dict`] |
//! | run functions in order on a thread | [`Executor`] |
//! | take tensors in a plain `#[pyfunction]` | [`python`] |
//! | load a shared library | [`Module`], [`tvm_ffi`] |
//!
//! # Features
//!
//! | feature | effect |
//! | --- | --- |
//! | `python` (default) | exported functions are Python builtins; adds the `python` module |
//! | `library` | exported functions are `__tvm_ffi_<name>` symbols of a shared library |
//! | `loader` | `Module` loads such libraries, and those written against TVM FFI |
//! | `logging` | `log_to_python` sends `tracing` events to Python's `logging` |
//! | `ndarray` | views and tensors convert to and from `ndarray` without copies |
//! | `rayon` | [`zip`] can run in parallel |
//! | `tokio` | an exported `async fn` runs on a tokio runtime, which `set_tokio_runtime` can choose |
//!
//! # Stability
//!
//! The API is what these pages show. Its types come from seven other crates, so a breaking release
//! of one of them needs one of dlbridge: `half`, `num-complex` and `num-traits` in [`element`],
//! `futures-core` in [`AsyncItems`], `ndarray` and `tokio` with their features, and `pyo3` in [`python`].

// The links above need all features.
#![cfg_attr(
    not(all(feature = "python", feature = "loader")),
    allow(rustdoc::broken_intra_doc_links)
)]

// The derives name this crate as its users do.
extern crate self as dlbridge;

mod async_items;
mod callback;
#[cfg(feature = "library")]
mod library;
mod macros;

pub use async_items::AsyncItems;
pub use callback::Callback;
#[cfg(feature = "loader")]
pub use dlbridge_core::Module;
#[cfg(feature = "tokio")]
pub use dlbridge_core::set_tokio_runtime;
pub use dlbridge_core::zip;
pub use dlbridge_core::{
    ANY_RANK, AnyClass, Array, Bytes, Class, Context, Converted, DataType, Device, Dict, Element,
    Error, Executor, ExecutorGuard, FromValue, Function, Future, Handle, Hint, IntoArgs, IntoValue,
    Items, List, LockedClass, Map, Mismatch, Move, Opaque, Pointer, Result, Shape, Sink, Source,
    Status, Stream, StreamGuard, Tensor, TensorMut, TensorRef, TensorView, Traverse, TypedClosure,
    Value, ValueRef, call_by_token, check_interrupt, element, get_global_func, is_exiting, layout,
    list_global_funcs, match_dtype, place, register_global_func, remove_global_func,
    replace_global_func, tvm_ffi,
};
pub use dlbridge_macros::{FromValue, IntoValue, Traverse, class, exception, export};
#[cfg(feature = "ndarray")]
#[doc(no_inline)]
pub use ndarray;

/// Sends this extension's or library's `tracing` events to Python's `logging`, from now on.
///
/// An event's target names the logger, and Python's levels decide what is logged. Logging never
/// waits for the GIL: the event is queued, and delivered at the end of the call, at the next
/// callback, or else within about 10 ms.
///
/// The first call takes the GIL, and later ones do nothing. It fails if another global subscriber
/// is installed, or if the host is not Python.
///
/// ```no_run
/// # #[cfg(feature = "python")]
/// #[pyo3::pymodule]
/// fn trainer(_: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
///     use dlbridge::python::OrRaise;
///     Ok(dlbridge::log_to_python().or_raise()?)
/// }
/// ```
#[cfg(feature = "logging")]
pub fn log_to_python() -> Result<()> {
    #[cfg(feature = "python")]
    return dlbridge_pyo3::log_to_python();
    #[cfg(not(feature = "python"))]
    dlbridge_core::log_to_host()
}

/// The names that most exported functions need.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::layout::{COrder, FOrder, Strided};
    #[doc(no_inline)]
    pub use crate::{
        ANY_RANK, Callback, DataType, Device, Element, Error, Function, Opaque, Result, Tensor,
        TensorMut, TensorRef, TensorView, Value, zip,
    };
}

/// The iterators of views, and the types of [`zip`].
pub mod iter {
    pub use dlbridge_core::{Iter, IterMut};
    pub use dlbridge_core::{Views, Zip};
}

/// The C types and codes of DLPack, for [`Tensor::from_dlpack`] and its kin.
pub mod dlpack {
    pub use dlbridge_abi::dlpack::{
        DLDataType, DLDevice, DLManagedTensorVersioned, DLPackVersion, DLTensor, FLAG_IS_COPIED,
        FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY, VERSION, device_type, type_code,
    };
}

/// Tensors, functions and other values in plain PyO3 code.
///
/// ```
/// use dlbridge::Tensor;
/// use dlbridge::python::{convert_func, extract, to_python};
/// use pyo3::prelude::*;
///
/// Python::initialize();
/// Python::attach(|py| {
///     let tensor = to_python(py, Tensor::zeros::<f32>([2, 3]).unwrap())?;
///     assert_eq!(extract::<Vec<usize>>(&tensor.getattr("shape")?)?, [2, 3]);
///
///     let double = convert_func(&py.eval(c"lambda x: 2 * x", None, None)?, None)?;
///     assert_eq!(double.call::<i64>((21,)).unwrap(), 42);
///     PyResult::Ok(())
/// })?;
/// # PyResult::Ok(())
/// ```
#[cfg(feature = "python")]
pub mod python {
    pub use dlbridge_pyo3::{
        Exception, OrRaise, PyTensor, PyTensorMut, PyTensorView, convert_func, extract, initialize,
        start_event_loop, to_python,
    };
}

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use dlbridge_abi::call::Any;
    pub use dlbridge_core::for_macros::*;
    #[cfg(feature = "python")]
    pub use dlbridge_pyo3::for_macros::*;

    pub use crate::__class_into_value as class_into_value;
    #[cfg(feature = "library")]
    pub use crate::{__library_class as library_class, __library_entry as library_entry};
    #[cfg(not(feature = "library"))]
    pub use crate::{__nothing as library_class, __nothing as library_entry};
    #[cfg(not(feature = "python"))]
    pub use crate::{__nothing as python_class, __nothing as python_entry};
    #[cfg(feature = "python")]
    pub use crate::{__python_class as python_class, __python_entry as python_entry};

    #[cfg(feature = "library")]
    pub use crate::__library_exception as library_exception;
    #[cfg(not(feature = "library"))]
    pub use crate::__nothing as library_exception;
    #[cfg(not(feature = "python"))]
    pub use crate::__nothing as python_exception;
    #[cfg(feature = "python")]
    pub use crate::__python_exception as python_exception;

    #[cfg(not(feature = "python"))]
    pub const fn direct_entry<E>() -> Option<DirectEntry> {
        None
    }

    pub const fn c_str(text: &'static str) -> &'static core::ffi::CStr {
        match core::ffi::CStr::from_bytes_with_nul(text.as_bytes()) {
            Ok(text) => text,
            Err(_) => panic!("a doc comment holds a NUL character"),
        }
    }
}
