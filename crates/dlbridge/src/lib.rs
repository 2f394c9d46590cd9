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
//!     if x.len() != y.len() {
//!         return Err(Error::value_error("x and y differ in length"));
//!     }
//!     y.iter_mut().zip(&x).for_each(|(y, x)| *y += a * x);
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
//! | feature | effect |
//! | --- | --- |
//! | `python` (default) | exported functions are Python builtins; adds the `python` module |
//! | `library` | exported functions are `__tvm_ffi_<name>` symbols of a shared library |
//! | `loader` | `Module` loads such libraries, and those written against TVM FFI |
//! | `ndarray` | views and tensors convert to and from `ndarray` without copies |

#[cfg(feature = "library")]
mod library;
mod macros;

pub use dlbridge_abi::dlpack;
#[cfg(feature = "loader")]
pub use dlbridge_core::Module;
pub use dlbridge_core::tvm_ffi;
pub use dlbridge_core::{
    ANY_RANK, Array, Bytes, Class, Converted, DataType, Device, Dict, Element, Error, Executor,
    ExecutorGuard, FromValue, Function, Future, Handle, IntoArgs, IntoValue, Iter, IterMut, List,
    Map, Mismatch, Move, Pointer, Result, Shape, Sink, Source, Status, Stream, StreamGuard, Tensor,
    TensorMut, TensorRef, TensorView, TypedClosure, Value, ValueRef, call_by_token,
    check_interrupt, element, get_global_func, layout, list_global_funcs, match_dtype, place,
    register_global_func, remove_global_func, replace_global_func,
};
pub use dlbridge_macros::{FromValue, IntoValue, class, export};

/// The names that most exported functions need.
pub mod prelude {
    pub use crate::layout::{COrder, FOrder, Strided};
    pub use crate::{
        ANY_RANK, DataType, Device, Error, Function, Result, Tensor, TensorMut, TensorRef,
        TensorView, Value,
    };
}

/// Tensors, functions and other values in plain PyO3 code.
#[cfg(feature = "python")]
pub mod python {
    pub use dlbridge_pyo3::{
        Exception, PyTensor, PyTensorMut, PyTensorView, convert_func, extract, to_python,
    };
}

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use dlbridge_abi::call::Any;
    pub use dlbridge_core::internal::*;
    #[cfg(feature = "python")]
    pub use dlbridge_pyo3::internal::*;

    pub use crate::__class_into_value as class_into_value;
    #[cfg(feature = "library")]
    pub use crate::{__library_class as library_class, __library_entry as library_entry};
    #[cfg(not(feature = "library"))]
    pub use crate::{__nothing as library_class, __nothing as library_entry};
    #[cfg(not(feature = "python"))]
    pub use crate::{__nothing as python_class, __nothing as python_entry};
    #[cfg(feature = "python")]
    pub use crate::{__python_class as python_class, __python_entry as python_entry};

    #[cfg(not(feature = "python"))]
    pub const fn direct_entry<E>() -> Option<unsafe extern "C" fn()> {
        None
    }

    pub const fn c_str(text: &'static str) -> &'static core::ffi::CStr {
        match core::ffi::CStr::from_bytes_with_nul(text.as_bytes()) {
            Ok(text) => text,
            Err(_) => panic!("a doc comment holds a NUL character"),
        }
    }
}

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "python", feature = "ndarray"))]
mod manual {
    macro_rules! pages {
        ($($name:ident = $path:literal),* $(,)?) => {$(
            #[doc = include_str!(concat!("../../../", $path))]
            struct $name;
        )*};
    }
    pages! {
        Readme = "README.md",
        Callbacks = "docs/callbacks.md",
        Classes = "docs/classes.md",
        Devices = "docs/devices.md",
        PyFunc = "docs/py-func.md",
        Tensors = "docs/tensors.md",
        Values = "docs/values.md",
    }
}
