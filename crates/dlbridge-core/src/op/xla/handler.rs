//! The C entries that XLA calls, on any thread and without the GIL.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::mem::offset_of;
use std::{ptr, slice};

use dlbridge_abi::xla::{self, Api, ApiVersion, CallFrame, GetArgs, Getter, Handler};

use super::buffers;
use super::examples::Example;
use super::site::Site;
use crate::error::catch_panic;
use crate::sys::scratch::Scratch;
use crate::{Device, Error, Result, Stream};

/// Runs kernels on the CPU.
pub const CPU_HANDLER: Handler = on_cpu;
/// Runs kernels on an NVIDIA GPU, with XLA's stream as the current one.
pub const CUDA_HANDLER: Handler = on_cuda::<0>;
/// Like [`CUDA_HANDLER`], but XLA may record a call's work once, and replay it without the call.
pub const CAPTURABLE_CUDA_HANDLER: Handler = on_cuda::<{ xla::TRAIT_CAPTURABLE }>;

/// An error that XLA has made and will free.
type Failure = *mut xla::Error;

unsafe extern "C" fn on_cpu(frame: *mut CallFrame) -> Failure {
    // SAFETY: only XLA calls a handler, with a frame that lives until it returns.
    unsafe { serve(frame, 0, |call| call.contain(|| call.run(Device::CPU))) }
}

unsafe extern "C" fn on_cuda<const TRAITS: u32>(frame: *mut CallFrame) -> Failure {
    let body = |call: Call<'_>| {
        let device = Device::cuda(call.device_index()?);
        let stream = call.stream()?;
        call.contain(|| {
            let _current = stream.enter(device);
            call.run(device)
        })
    };
    // SAFETY: as in `on_cpu`.
    unsafe { serve(frame, TRAITS, body) }
}

/// Answers a query, or else passes the call to `body`.
///
/// # Safety
/// `frame` must be the argument that XLA gave to a handler.
#[inline(always)]
unsafe fn serve(
    frame: *mut CallFrame,
    traits: u32,
    body: impl FnOnce(Call<'_>) -> Result<(), Failure>,
) -> Failure {
    // SAFETY: the caller's promise. An extension's kind says which struct it is the start of.
    unsafe {
        let frame = &*frame;
        let mut extension = frame.extensions;
        while !extension.is_null() {
            if (*extension).kind == xla::EXTENSION_METADATA {
                let metadata = (*extension.cast::<xla::MetadataExtension>()).metadata;
                (*metadata).api_version = agreed_version(frame.api);
                (*metadata).traits = traits;
                return ptr::null_mut();
            }
            extension = (*extension).next;
        }
        body(Call(frame)).err().unwrap_or(ptr::null_mut())
    }
}

/// The API version to report, which is the lower of XLA's and ours. XLA refuses a version that is
/// newer than its own, and eventually drops support for old ones.
///
/// # Safety
/// `api` must be XLA's table, or null.
unsafe fn agreed_version(api: *const Api) -> ApiVersion {
    // SAFETY: the caller's promise. Every release has this field.
    let theirs = if api.is_null() { 1 } else { unsafe { (*api).api_version.minor } };
    ApiVersion {
        struct_size: size_of::<ApiVersion>(),
        extensions: ptr::null_mut(),
        major: xla::API_MAJOR,
        minor: theirs.min(xla::API_MINOR),
    }
}

/// The frame of an execution in progress, whose pointers are all valid.
#[derive(Clone, Copy)]
struct Call<'a>(&'a CallFrame);

/// What a program says about one of its calls.
#[derive(Default)]
struct Attributes<'a> {
    key: Option<i64>,
    /// How many leading axes of each buffer the kernel does not see. Most calls leave it out.
    leading: &'a [i64],
    /// The op's name, for errors.
    name: &'a [u8],
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn run(self, device: Device) -> Result<()> {
        let Attributes { key: Some(key), leading, .. } = self.attributes() else {
            return Err(Error::value_error(
                "an attribute of a dlbridge custom call must be an int64 key",
            ));
        };
        match Site::kept(key) {
            Some(site) if leading.is_empty() => self.run_one(site, None, device),
            Some(site) => self.run_each(site, leading, device),
            None => self.run_each(&*Site::lent(key)?, leading, device),
        }
    }

    #[inline(never)]
    fn run_each(self, site: &Site, leading: &[i64], device: Device) -> Result<()> {
        if leading.is_empty() {
            return self.run_one(site, None, device);
        }
        // SAFETY: these are this call's results.
        let shape = unsafe { buffers::last_shape(&self.0.results) }?;
        Example::all(leading, shape)?.try_for_each(|it| self.run_one(site, Some(it), device))
    }

    #[inline(always)]
    fn run_one(self, site: &Site, example: Option<Example<'_>>, device: Device) -> Result<()> {
        Scratch::with(
            #[inline(always)]
            |scratch| {
                let operands = [&self.0.arguments, &self.0.results];
                // SAFETY: the frame outlasts this function, and an op asks for the default layout.
                let tensors = unsafe { buffers::describe(operands, example, device, scratch) }?;
                site.run(tensors, self.0.arguments.count as usize, scratch)
            },
        )
    }

    /// Each attribute has a kind of its own, so their names need no comparing.
    #[inline]
    fn attributes(self) -> Attributes<'a> {
        use xla::data_type::S64;
        let xla::Attributes { count, kinds, items, .. } = self.0.attributes;
        let mut found = Attributes::default();
        for index in 0..count as usize {
            // SAFETY: the arrays have `count` entries, and each kind and dtype says what follows.
            unsafe {
                let item = *items.add(index);
                match *kinds.add(index) {
                    xla::KIND_SCALAR => {
                        let xla::Scalar { dtype, value } = *item.cast();
                        found.key = (dtype == S64).then(|| value.cast::<i64>().read());
                    }
                    xla::KIND_NUMBERS => {
                        if let xla::Numbers { dtype: S64, count: count @ 1.., data } = *item.cast()
                        {
                            found.leading = slice::from_raw_parts(data.cast(), count);
                        }
                    }
                    xla::KIND_TEXT => {
                        if let xla::Text { data, len: len @ 1.. } = *item.cast() {
                            found.name = slice::from_raw_parts(data.cast(), len);
                        }
                    }
                    _ => {}
                }
            }
        }
        found
    }

    fn device_index(self) -> Result<i32, Failure> {
        // SAFETY: every release has this field.
        if unsafe { (*self.0.api).struct_size } < size_of::<Api>() {
            let message = "this jaxlib is too old to run an op on a GPU";
            return Err(self.fail(&Error::new("NotImplementedError", message)));
        }
        // SAFETY: the table is long enough.
        self.get(unsafe { (*self.0.api).device_ordinal_get }, 0)
    }

    fn stream(self) -> Result<Stream, Failure> {
        // SAFETY: every release has this field, and XLA's stream outlives the work on it.
        unsafe { Ok(Stream::from_raw(self.get((*self.0.api).stream_get, ptr::null_mut())?)) }
    }

    fn get<T>(self, getter: Getter<T>, answer: T) -> Result<T, Failure> {
        let mut args = GetArgs {
            struct_size: offset_of!(GetArgs<T>, answer) + size_of::<T>(),
            extensions: ptr::null_mut(),
            context: self.0.context,
            answer,
        };
        // SAFETY: the getter is XLA's, and the context is this call's.
        let failure = unsafe { getter(&raw mut args) };
        if failure.is_null() { Ok(args.answer) } else { Err(failure) }
    }

    /// Runs `body`, and turns its error or panic into XLA's.
    #[inline(always)]
    fn contain(self, body: impl FnOnce() -> Result<()>) -> Result<(), Failure> {
        catch_panic(body).map_err(|error| self.fail(&error))
    }

    #[cold]
    fn fail(self, error: &Error) -> Failure {
        let chain = error.chain().map(Error::to_string);
        let mut message = chain.collect::<Vec<_>>().join("\nCaused by ");
        if let name @ [_, ..] = self.attributes().name {
            message += &format!("\nIn the op {}()", String::from_utf8_lossy(name));
        }
        let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
        let mut args = xla::ErrorCreateArgs {
            struct_size: offset_of!(xla::ErrorCreateArgs, code) + size_of::<i32>(),
            extensions: ptr::null_mut(),
            message: message.as_ptr(),
            code: error.status() as i32,
        };
        // SAFETY: every release has this field, and the message outlives the call.
        unsafe { ((*self.0.api).error_create)(&raw mut args) }
    }
}
