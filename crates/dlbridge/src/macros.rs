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

/// Adds exported functions and classes to a module that a `#[pymodule]` function fills.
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

#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __library_entry {
    ($name:literal, $metadata:literal) => {
        #[unsafe(export_name = ::core::concat!("__tvm_ffi_", $name))]
        unsafe extern "C" fn symbol(
            _: *mut ::core::ffi::c_void,
            args: *const $crate::__private::Any,
            count: ::core::primitive::i32,
            result: *mut $crate::__private::Any,
        ) -> ::core::ffi::c_int {
            // SAFETY: a symbol of this name is called as a safe call.
            unsafe { $crate::__private::call_symbol::<Export>(args, count, result) }
        }

        #[unsafe(export_name = ::core::concat!("__dlbridge_function_", $name))]
        extern "C" fn offer() -> $crate::__private::LibraryFunction {
            $crate::__private::LibraryFunction::of::<Export>()
        }

        $crate::__library_text!(metadata, $name, $metadata);
        $crate::__library_text!(
            doc,
            $name,
            <Export as $crate::__private::Export>::SIGNATURE.summary.signature_and_doc().1
        );
    };
}

#[cfg(feature = "library")]
#[doc(hidden)]
#[macro_export]
macro_rules! __library_text {
    ($what:ident, $name:literal, $text:expr) => {
        #[unsafe(export_name = ::core::concat!("__tvm_ffi__", ::core::stringify!($what), "_", $name))]
        unsafe extern "C" fn $what(
            _: *mut ::core::ffi::c_void,
            _: *const $crate::__private::Any,
            _: ::core::primitive::i32,
            result: *mut $crate::__private::Any,
        ) -> ::core::ffi::c_int {
            let text = $text;
            // SAFETY: a symbol of this name is called as a safe call.
            unsafe { $crate::__private::reply_with_text(text, result) }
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
            <$class as $crate::Class>::info()
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __nothing {
    ($($ignored:tt)*) => {};
}
