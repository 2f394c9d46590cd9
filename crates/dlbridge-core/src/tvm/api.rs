//! The C functions of `libtvm_ffi`, found at run time.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use dlbridge_abi::call::{ByteArray, ObjectHeader};
use dlbridge_abi::dlpack::DLTensor;

use super::maps::MapFunctions;
use super::reflection::{AttrColumn, TypeInfo};
use crate::function::Args;
use crate::object::Object;
use crate::process::error_slot;
use crate::process::shared::shared;
use crate::sys::library::{SharedLibrary, Watch};
use crate::tensor::{Allocator, KERNEL_ALLOCATOR, with_prototype};
use crate::{DataType, Device, Error, FromValue, Function, IntoArgs, Result, Value};

type GetGlobal = unsafe extern "C" fn(&ByteArray, *mut *mut ObjectHeader) -> c_int;

/// The parts of the library that dlbridge uses. Those that some 0.1 release lacks are optional.
pub(crate) struct Api {
    get_global: GetGlobal,
    set_global: unsafe extern "C" fn(&ByteArray, *mut ObjectHeader, c_int) -> c_int,
    get_stream: unsafe extern "C" fn(i32, i32) -> *mut c_void,
    set_stream: unsafe extern "C" fn(i32, i32, *mut c_void, *mut *mut c_void) -> c_int,
    pub(super) type_index: unsafe extern "C" fn(&ByteArray, &mut i32) -> c_int,
    pub(super) type_info: unsafe extern "C" fn(i32) -> *const TypeInfo,
    pub(super) attr_column: unsafe extern "C" fn(&ByteArray) -> *const AttrColumn,
    get_allocator: Option<unsafe extern "C" fn() -> Option<Allocator>>,
    set_allocator:
        Option<unsafe extern "C" fn(Option<Allocator>, c_int, *mut Option<Allocator>) -> c_int>,
    allocate: Option<unsafe extern "C" fn(&mut DLTensor, *mut *mut ObjectHeader) -> c_int>,
    pub(super) map: MapFunctions,
    pub(super) dict: Option<MapFunctions>,
    pub(super) has_lists: bool,
    pub(super) has_big_ints: bool,
}

/// Runs `section` while no other thread of ours touches the library's mutable state.
///
/// Its tables, lists, dicts and fields have no lock of their own. This one is common to all copies
/// of dlbridge and survives a fork. `section` must not nest, or drop the last reference to a value
/// of a user.
pub(crate) fn exclusively<R>(section: impl FnOnce() -> R) -> R {
    (shared().globals)().lock().with(section)
}

pub(super) fn byte_array(text: &str) -> ByteArray {
    ByteArray { data: text.as_ptr(), size: text.len() }
}

/// The outcome of a C function that leaves its error in the slot.
pub(super) fn check(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error_slot::take()) }
}

/// Calls one of the library's own functions with values that need no translation.
pub(super) fn call<R: for<'a> FromValue<'a>>(
    function: &Function,
    args: impl IntoArgs,
) -> Result<R> {
    let result = args.lend(|values| function.call_untranslated(Args::positional(values)))?;
    R::take(result).or_else(|result| result.get())
}

fn global(get: GetGlobal, name: &str) -> Option<Function> {
    let mut function = ptr::null_mut();
    // SAFETY: the function hands over one reference, or null.
    let object = unsafe {
        get(&byte_array(name), &raw mut function);
        Object::steal(function)
    };
    Value::from(object?).get().ok()
}

static FOUND: OnceLock<Api> = OnceLock::new();

impl Api {
    /// The library, if it is loaded. It can be loaded at any time, so a `None` is not final.
    ///
    /// It may miss one that has replaced another library. Whoever has reason to expect it uses
    /// [`Api::search`].
    #[inline]
    pub fn find() -> Option<&'static Self> {
        static WATCH: Watch = Watch::new();
        FOUND.get().or_else(|| WATCH.search(Self::search))
    }

    /// Like [`Api::find`], but it always asks the system's loader.
    pub(super) fn search() -> Option<&'static Self> {
        FOUND.get().or_else(|| {
            let api = Self::look_up()?;
            let api = FOUND.get_or_init(|| api);
            super::globals::publish_all(api);
            Some(api)
        })
    }

    #[cold]
    fn look_up() -> Option<Self> {
        let library = SharedLibrary::find("tvm_ffi")?;
        // SAFETY: these are the signatures in `c_api.h` and `c_env_api.h`.
        unsafe {
            let get_global = library.symbol("TVMFFIFunctionGetGlobal")?;
            let find = |name: &str| exclusively(|| global(get_global, name));
            Some(Self {
                get_global,
                set_global: library.symbol("TVMFFIFunctionSetGlobal")?,
                get_stream: library.symbol("TVMFFIEnvGetStream")?,
                set_stream: library.symbol("TVMFFIEnvSetStream")?,
                type_index: library.symbol("TVMFFITypeKeyToIndex")?,
                type_info: library.symbol("TVMFFIGetTypeInfo")?,
                attr_column: library.symbol("TVMFFIGetTypeAttrColumn")?,
                get_allocator: library.symbol("TVMFFIEnvGetDLPackManagedTensorAllocator"),
                set_allocator: library.symbol("TVMFFIEnvSetDLPackManagedTensorAllocator"),
                allocate: library.symbol("TVMFFIEnvTensorAlloc"),
                map: MapFunctions::find("Map", find)?,
                dict: MapFunctions::find("Dict", find),
                has_lists: find("ffi.List").is_some(),
                has_big_ints: library
                    .symbol::<unsafe extern "C" fn()>("TVMFFIBigIntFromByteArray")
                    .is_some(),
            })
        }
    }

    /// The library, or an error that says that `purpose` needs it.
    pub(super) fn require(purpose: &str) -> Result<&'static Self> {
        Self::search().ok_or_else(|| {
            Error::runtime_error(format!(
                "{purpose} needs libtvm_ffi, which is not loaded; load a library that links it"
            ))
        })
    }

    /// The function in the library's registry. Call this [`exclusively`].
    pub(super) fn global(&self, name: &str) -> Option<Function> {
        global(self.get_global, name)
    }

    /// Sets a function in the library's registry. Call this [`exclusively`], and hold a reference
    /// to the old function, so that it is not dropped under the lock.
    pub(super) fn set_global(&self, name: &str, function: &Function) {
        // SAFETY: the library takes its own reference. With overriding allowed it cannot fail.
        unsafe { (self.set_global)(&byte_array(name), function.as_object().as_raw(), 1) };
    }

    /// A new tensor object from the allocator that this thread's caller has lent, if there is one.
    pub(super) fn allocate(
        &self,
        dtype: DataType,
        shape: &[usize],
        device: Device,
    ) -> Result<Option<Value>> {
        let Some(allocate) = self.allocate.filter(|_| self.allocator().is_some()) else {
            return Ok(None);
        };
        let mut object = ptr::null_mut();
        // SAFETY: the prototype is valid, and on success we get one reference.
        unsafe {
            check(with_prototype(dtype, shape, device, |it| allocate(it, &raw mut object))?)?;
            Ok(Some(Object::steal(object).map_or(Value::NONE, Value::from)))
        }
    }

    /// This thread's allocator, or else the global one.
    pub(super) fn allocator(&self) -> Option<Allocator> {
        // SAFETY: the getter only reads the thread's context.
        self.get_allocator.and_then(|get| unsafe { get() })
    }

    /// Replaces this thread's allocator.
    pub(super) fn swap_allocator(&self, allocator: Option<Allocator>) -> Option<Allocator> {
        let mut before = None;
        // SAFETY: the setter only touches the context, and no allocator is ever unloaded.
        unsafe { self.set_allocator?(allocator, 0, &raw mut before) };
        before
    }

    /// Gives the library our allocator unless it has one. Its kernels need one to return tensors.
    pub(super) fn offer_allocator(&self) {
        let (Some(get), Some(set)) = (self.get_allocator, self.set_allocator) else { return };
        // SAFETY: both only touch the context, and our allocator is never unloaded.
        unsafe {
            if get().is_none() {
                set(Some(KERNEL_ALLOCATOR), 1, ptr::null_mut());
                // That call set this thread's allocator as well as the global one. Clear the
                // thread's, or it would hide a global allocator that is set later.
                set(None, 0, ptr::null_mut());
            }
        }
    }

    /// The library, if it is loaded and can keep a stream for `device`.
    #[inline]
    pub fn for_streams_of(device: Device) -> Option<&'static Self> {
        // It keeps streams in a table that these two numbers index.
        let fits = |number: i32| (0..4096).contains(&number);
        let is_cpu = device.device_type() == Device::CPU.device_type();
        (!is_cpu && fits(device.device_type()) && fits(device.index())).then(Self::find)?
    }

    /// This thread's stream in the library's context.
    pub fn stream(&self, device: Device) -> *mut c_void {
        // SAFETY: the function only reads a thread-local table, within its bounds.
        unsafe { (self.get_stream)(device.device_type(), device.index()) }
    }

    /// Sets this thread's stream in the library's context.
    pub fn set_stream(&self, device: Device, stream: *mut c_void) {
        // SAFETY: the function only stores the handle.
        unsafe { (self.set_stream)(device.device_type(), device.index(), stream, ptr::null_mut()) };
    }
}

/// The thread-local slot in which the library keeps the error of a failed call.
///
/// It is apart from [`Api`], so that it also works with releases that lack the rest.
#[derive(Clone, Copy)]
pub(crate) struct TvmErrorSlot {
    set: unsafe extern "C" fn(*mut ObjectHeader),
    take: unsafe extern "C" fn(*mut *mut ObjectHeader),
}

impl TvmErrorSlot {
    /// The slot, if the library is loaded. A miss is not cached, since it may be loaded later.
    pub fn find() -> Option<Self> {
        static FOUND: OnceLock<TvmErrorSlot> = OnceLock::new();
        FOUND.get().copied().or_else(|| Self::look_up().map(|slot| *FOUND.get_or_init(|| slot)))
    }

    fn look_up() -> Option<Self> {
        let library = SharedLibrary::find("tvm_ffi")?;
        // SAFETY: these are the signatures in `c_api.h`.
        unsafe {
            Some(Self {
                set: library.symbol("TVMFFIErrorSetRaised")?,
                take: library.symbol("TVMFFIErrorMoveFromRaised")?,
            })
        }
    }

    pub fn set(self, error: Error) {
        // SAFETY: the function takes its own reference to a valid error object.
        unsafe { (self.set)(error.into_rendered().as_raw()) }
    }

    pub fn take(self) -> Option<Error> {
        let mut raised = ptr::null_mut();
        // SAFETY: the function hands over one reference, or null.
        unsafe {
            (self.take)(&raw mut raised);
            Object::steal(raised).as_ref().map(Error::from_object)
        }
    }
}
