//! Turns a library's symbols into functions and classes.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ptr;
use std::sync::atomic::AtomicU64;

use dlbridge_abi::call::{AllocHeader, FunctionCell, ObjectHeader, SafeCall, type_index};

use super::LoadedFunction;
use super::open::Opened;
use crate::export::class::ClassInfo;
use crate::export::library::{ABI_VERSION, LibraryFunction};
use crate::object::Object;
use crate::process::shared::{Shared, shared};
use crate::value::slice_or_empty;
use crate::{Error, Function, Result, Value};

/// Hands the process's table to a library that is built on dlbridge.
pub(super) fn share_state(library: &Opened) -> Result<()> {
    // SAFETY: this symbol has the same type in every version.
    let version = unsafe { library.symbol::<extern "C" fn() -> u32>("dlbridge_abi_version") };
    let Some(version) = version.map(|get| get()) else { return Ok(()) };
    let refuse = |why: String| Err(Error::new("ImportError", why));
    if version != ABI_VERSION {
        return refuse(format!(
            "it has dlbridge's ABI version {version}, and this loader supports {ABI_VERSION}"
        ));
    }
    type Join = extern "C" fn(&'static Shared) -> Option<Object>;
    // SAFETY: the version fixes the type.
    match unsafe { library.symbol::<Join>("__dlbridge_join") } {
        Some(join) => join(shared()).map_or(Ok(()), |error| Err(Error::from_object(&error))),
        None => refuse("it is built on dlbridge, but hides the symbol __dlbridge_join".into()),
    }
}

/// The library must have been through [`share_state`].
pub(super) fn class(library: &Opened, name: &str) -> Option<&'static ClassInfo> {
    type Describe = extern "C" fn() -> &'static ClassInfo;
    // SAFETY: the library's version fixes the type.
    unsafe { library.symbol::<Describe>(&format!("__dlbridge_class_{name}")) }.map(|get| get())
}

/// A function that has only the call ABI's symbols.
pub(super) fn foreign_function(
    library: &Opened,
    name: &str,
    texts: &BTreeSet<String>,
) -> Option<LoadedFunction> {
    let text = |what| {
        let get = texts.get(&format!("_{what}_{name}")).and_then(|it| safe_call(library, it));
        get.and_then(|get| get.call(()).ok()).unwrap_or_default()
    };
    let function = safe_call(library, name)?;
    Some(LoadedFunction {
        function,
        doc: text("doc"),
        metadata: text("metadata"),
        tensor_class: None,
    })
}

/// The library must have been through [`share_state`].
pub(super) fn offered_function(library: &Opened, name: &str) -> Option<LoadedFunction> {
    let symbol = format!("__dlbridge_function_{name}");
    // SAFETY: the library's version fixes the type.
    let offer = unsafe { library.symbol::<extern "C" fn() -> LibraryFunction>(&symbol) }?;
    let LibraryFunction { function, tensor_class } = offer();
    // SAFETY: the text is static in a library that is never unloaded.
    let tensor_class = unsafe { slice_or_empty(tensor_class.data, tensor_class.size) };
    Some(LoadedFunction {
        doc: function.summary().map_or("", |summary| summary.signature_and_doc().1).into(),
        metadata: String::new(),
        tensor_class: str::from_utf8(tensor_class).ok().filter(|path| !path.is_empty()),
        function,
    })
}

/// The symbol `__tvm_ffi_<name>` as another library's function object, which is never freed.
fn safe_call(library: &Opened, name: &str) -> Option<Function> {
    #[repr(C)]
    struct Immortal {
        alloc: AllocHeader,
        header: ObjectHeader,
        cell: FunctionCell,
    }
    /// One weak reference, and two strong ones of which one is never given up.
    const COUNTS: u64 = 1 << 32 | 2;

    // SAFETY: the ABI fixes the type of every symbol with this prefix.
    let safe_call = unsafe { library.symbol::<SafeCall>(&format!("__tvm_ffi_{name}")) }?;
    let object = Box::into_raw(Box::new(Immortal {
        alloc: AllocHeader { delete_space: None },
        header: ObjectHeader {
            ref_counts: AtomicU64::new(COUNTS),
            type_index: type_index::FUNCTION,
            padding: 0,
            deleter: None,
        },
        cell: FunctionCell { safe_call, cpp_call: ptr::null_mut() },
    }));
    // SAFETY: that is a function object, and an exported symbol ignores the handle that it gets.
    Value::from(unsafe { Object::steal(&raw mut (*object).header) }?).get().ok()
}
