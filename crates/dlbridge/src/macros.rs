//! Small macros, and those parts of the procedural ones that depend on this crate's features.

/// An exported function as a [`Function`](crate::Function), to store, register or pass on.
///
/// ```
/// #[dlbridge::export]
/// fn scale(x: f64, #[default(2.0)] by: f64) -> f64 {
///     x * by
/// }
///
/// assert_eq!(dlbridge::function!(scale).call::<f64>((4,))?, 8.0);
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[macro_export]
macro_rules! function {
    ($($name:ident)::+) => {
        $crate::Function::from_export::<$($name)::+::Export>()
    };
}

/// Adds exported functions, classes and exceptions to a module that a `#[pymodule]` function fills.
///
/// In a `#[pymodule] mod`, write `#[pymodule_export] use` instead, as for any `#[pyfunction]`.
///
/// ```
/// use pyo3::prelude::*;
///
/// #[dlbridge::export]
/// fn answer() -> i32 {
///     42
/// }
///
/// #[pymodule]
/// fn example(module: &Bound<'_, PyModule>) -> PyResult<()> {
///     dlbridge::add_to_module!(module, answer)
/// }
/// ```
#[cfg(feature = "python")]
#[macro_export]
macro_rules! add_to_module {
    ($module:expr, $($($name:ident)::+),+ $(,)?) => {{
        let module = $module;
        ::core::result::Result::Ok(())$(.and_then(|()| $($name)::+::_PYO3_DEF.add_to_module(module)))+
    }};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __class_into_value {
    ($class:ty) => {
        impl $crate::IntoValue for $class {
            fn into_value<'a, S: $crate::Sink<'a>>(self, sink: S) -> $crate::Result<S::Output> {
                $crate::IntoValue::into_value($crate::Handle::new(self), sink)
            }

            fn output_hint() -> $crate::Hint {
                <$crate::Handle<Self> as $crate::IntoValue>::output_hint()
            }
        }
    };
}

// `_PYO3_DEF` is the name that `#[pymodule_export]` looks for.

#[cfg(feature = "python")]
#[doc(hidden)]
#[macro_export]
macro_rules! __python_entry {
    () => {
        pub static _PYO3_DEF: $crate::__private::Builtin =
            $crate::__private::Builtin::of::<Export>();
    };
}

#[cfg(feature = "python")]
#[doc(hidden)]
#[macro_export]
macro_rules! __python_class {
    ($class:ty) => {
        impl $class {
            #[doc(hidden)]
            pub const _PYO3_DEF: $crate::__private::ModuleClass =
                $crate::__private::ModuleClass::of::<Self>();
        }
    };
}

#[cfg(feature = "python")]
#[doc(hidden)]
#[macro_export]
macro_rules! __python_exception {
    ($error:ty) => {
        impl $error {
            #[doc(hidden)]
            pub const _PYO3_DEF: $crate::__private::ModuleException =
                $crate::__private::ModuleException::of::<Self>();
        }

        impl ::core::convert::From<$error> for $crate::python::Exception {
            fn from(error: $error) -> Self {
                Self::from($crate::Error::from(error))
            }
        }

        impl ::core::convert::From<$error> for $crate::__private::PyErr {
            fn from(error: $error) -> Self {
                Self::from($crate::python::Exception::from(error))
            }
        }
    };
}

#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __library_entry {
    ($name:literal) => {
        $crate::__safe_call!(symbol, "__tvm_ffi_", $name, $crate::__private::call_erased::<Export>);
        $crate::__safe_call!(metadata, "__tvm_ffi__metadata_", $name, |_| {
            $crate::Value::new($crate::__private::tvm_metadata::<Export>())
        });
        $crate::__safe_call!(doc, "__tvm_ffi__doc_", $name, |_| {
            let summary = <Export as $crate::__private::Export>::SIGNATURE.summary;
            $crate::Value::new(summary.signature_and_doc().1)
        });

        #[unsafe(export_name = ::core::concat!("__dlbridge_function_", $name))]
        extern "C" fn function() -> $crate::__private::LibraryFunction {
            $crate::__private::LibraryFunction::of::<Export>()
        }
    };
}

/// Defines a symbol that follows the call ABI.
#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __safe_call {
    ($ident:ident, $prefix:literal, $name:literal, $body:expr) => {
        #[unsafe(export_name = ::core::concat!($prefix, $name))]
        unsafe extern "C" fn $ident(
            _: *mut ::core::ffi::c_void,
            args: *const $crate::__private::Any,
            count: ::core::primitive::i32,
            result: *mut $crate::__private::Any,
        ) -> ::core::ffi::c_int {
            // SAFETY: a symbol of this name is called as a safe call.
            unsafe { $crate::__private::answer_safe_call(args, count, result, $body) }
        }
    };
}

#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __library_class {
    ($class:ty, $name:literal) => {
        #[unsafe(export_name = ::core::concat!("__dlbridge_class_", $name))]
        extern "C" fn dlbridge_class() -> &'static $crate::__private::ClassInfo {
            <$class as $crate::AnyClass>::info()
        }
    };
}

#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __library_exception {
    ($error:ty, $name:literal) => {
        #[unsafe(export_name = ::core::concat!("__dlbridge_exception_", $name))]
        extern "C" fn dlbridge_exception() -> &'static $crate::__private::ExceptionInfo {
            <$error as $crate::__private::DeclaredError>::INFO
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __nothing {
    ($($ignored:tt)*) => {};
}
