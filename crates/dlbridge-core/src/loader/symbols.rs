//! Turns a library's symbols into functions and classes.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicU64;

use dlbridge_abi::call::{AllocHeader, FunctionCell, ObjectHeader, SafeCall, type_index};

use super::LoadedFunction;
use crate::error::ExceptionInfo;
use crate::export::library::{ABI_VERSION, LibraryFunction};
use crate::function::NamedClass;
use crate::object::Object;
use crate::process::shared::{Shared, shared};
use crate::sys::library::SharedLibrary;
use crate::value::instance::ClassInfo;
use crate::{Error, Function, Result, Value};

/// Hands the process's table to a library that is built on dlbridge.
pub(super) fn share_state(library: &SharedLibrary) -> Result<()> {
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
pub(super) fn class(library: &SharedLibrary, name: &str) -> Option<&'static ClassInfo> {
    type Describe = extern "C" fn() -> &'static ClassInfo;
    // SAFETY: the library's version fixes the type.
    unsafe { library.symbol::<Describe>(&format!("__dlbridge_class_{name}")) }.map(|get| get())
}

/// The library must have been through [`share_state`].
pub(super) fn exception(library: &SharedLibrary, name: &str) -> Option<&'static ExceptionInfo> {
    type Describe = extern "C" fn() -> &'static ExceptionInfo;
    // SAFETY: the library's version fixes the type.
    unsafe { library.symbol::<Describe>(&format!("__dlbridge_exception_{name}")) }.map(|get| get())
}

/// A function that has only the call ABI's symbols.
pub(super) fn foreign_function(
    library: &SharedLibrary,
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
pub(super) fn offered_function(library: &SharedLibrary, name: &str) -> Option<LoadedFunction> {
    let symbol = format!("__dlbridge_function_{name}");
    // SAFETY: the library's version fixes the type.
    let offer = unsafe { library.symbol::<extern "C" fn() -> LibraryFunction>(&symbol) }?;
    let LibraryFunction { function, tensor_class } = offer();
    Some(LoadedFunction {
        doc: function.summary().map_or("", |summary| summary.signature_and_doc().1).into(),
        metadata: String::new(),
        tensor_class: NamedClass::leak(tensor_class.get()),
        function,
    })
}

/// The symbol `__tvm_ffi_<name>` as another library's function object, which is never freed.
fn safe_call(library: &SharedLibrary, name: &str) -> Option<Function> {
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

/// Loads `libtvm_ffi` from `path`, and unloads it again if its version is not supported.
pub(super) fn load_tvm_ffi(path: &Path) -> Result<()> {
    let library = SharedLibrary::load(path)
        .map_err(|why| Error::new("OSError", format!("libtvm_ffi failed to load: {why}")))?;
    if let Err(error) = check_tvm_ffi_version(&library, &path.display().to_string()) {
        // SAFETY: only its version was read, so nothing from it is in use. If it stayed loaded,
        // `TvmErrorSlot::find` would find it and use it.
        unsafe { library.close() };
        return Err(error);
    }
    Ok(())
}

/// Fails unless the library's version is supported. `name` is what the error calls the library.
pub(super) fn check_tvm_ffi_version(library: &SharedLibrary, name: &str) -> Result<()> {
    /// The major and minor version whose layouts are ours.
    const SUPPORTED: [u32; 2] = [0, 1];

    let refuse = |why: String| Err(Error::new("ImportError", why));
    // SAFETY: `c_api.h` promises this signature for every version.
    let get = unsafe { library.symbol::<extern "C" fn(&mut [u32; 3])>("TVMFFIGetVersion") };
    let Some(get) = get else {
        return refuse(format!("{name} has no TVMFFIGetVersion: it is too old, or not libtvm_ffi"));
    };
    let mut version = [0; 3];
    get(&mut version);
    let ([major, minor, patch], [our_major, our_minor]) = (version, SUPPORTED);
    if [major, minor] == SUPPORTED {
        return Ok(());
    }
    refuse(format!(
        "{name} has the ABI version {major}.{minor}.{patch}, \
         and dlbridge supports {our_major}.{our_minor}"
    ))
}
