//! The error object. Its body has the ABI's cell, then the fields that all copies of dlbridge read,
//! and then the text, which only the copy that made it reads directly.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::{Mutex, OnceLock, PoisonError};

use dlbridge_abi::call::{BACKTRACE_APPEND, ByteArray, ErrorCell, ObjectHeader, type_index};

use super::{
    Declaration, Diagnosis, Error, Reason, SHUTDOWN, SHUTDOWN_MESSAGE, Status, catch_panic, memory,
};
use crate::object::{Object, ObjectInfo};
use crate::process::host;
use crate::sys::c_types::slice_or_empty;
use crate::value::container::drop_values;

/// What an error says.
pub(super) struct Text {
    pub message: Cow<'static, str>,
    pub backtrace: String,
}

/// Makes the message and the backtrace from the error's payload.
pub(super) type Render = fn(&Object) -> (String, String);

pub(super) struct Parts<'a> {
    pub kind: &'a str,
    pub status: Status,
    pub text: Result<Text, Render>,
    pub cause: Option<Error>,
    pub payload: Option<Object>,
    pub diagnosis: Diagnosis,
    pub declaration: Declaration,
}

impl<'a> Parts<'a> {
    #[inline]
    pub fn new(kind: &'a str, message: Cow<'static, str>) -> Self {
        Self {
            kind,
            status: Status::of_kind(kind),
            text: Ok(Text { message, backtrace: String::new() }),
            cause: None,
            payload: None,
            diagnosis: Diagnosis::of(Reason::OTHER),
            declaration: Declaration::default(),
        }
    }
}

#[repr(C)]
struct Head {
    cell: UnsafeCell<ErrorCell>,
    status: i32,
    logging: AtomicU8,
    /// Gives the message and the original backtrace, and makes sure that the cell has them.
    text: extern "C" fn(&Error) -> Rendered,
}

/// The start of the body, from revision 1 on.
#[repr(C)]
struct DiagnosedHead {
    head: Head,
    diagnosis: Diagnosis,
    declaration: Declaration,
    /// Gives the `__cause__` of a Python exception.
    python_cause: extern "C" fn(&Error) -> Option<&Error>,
}

#[repr(C)]
struct Rendered {
    message: ByteArray,
    backtrace: ByteArray,
}

#[repr(C)]
struct Body {
    shared: DiagnosedHead,
    wording: Wording,
    python_cause: OnceLock<Option<Error>>,
    /// The backtrace after foreign callers have changed it.
    updated_backtrace: Mutex<Vec<u8>>,
}

enum Wording {
    Given(Text),
    Lazy(Render, OnceLock<Text>),
}

fn byte_array(bytes: &[u8]) -> ByteArray {
    ByteArray { data: bytes.as_ptr(), size: bytes.len() }
}

impl Error {
    #[inline(always)]
    pub(super) fn from_parts(parts: Parts<'_>) -> Self {
        let Parts { kind, status, text, cause, payload, diagnosis, declaration } = parts;
        let raw = |object: Option<Object>| object.map_or(ptr::null_mut(), Object::into_raw);
        let (message, backtrace) = text.as_ref().map_or(("", ""), |t| (&t.message, &t.backtrace));
        let (message, backtrace) =
            (byte_array(message.as_bytes()), byte_array(backtrace.as_bytes()));
        // SAFETY: the body starts with the cell. The kind is copied to the tail, and the other
        // text is static or on the heap, so moving `text` does not move it.
        Self(unsafe {
            Object::build(ObjectInfo::plain(type_index::ERROR), kind.len(), |tail| {
                ptr::copy_nonoverlapping(kind.as_ptr(), tail, kind.len());
                let cell = ErrorCell {
                    kind: ByteArray { data: tail, size: kind.len() },
                    message,
                    backtrace,
                    update_backtrace: Some(update_backtrace),
                    cause_chain: raw(cause.map(|cause| cause.0)),
                    extra_context: raw(payload),
                };
                let head = Head {
                    cell: cell.into(),
                    status: status as i32,
                    logging: AtomicU8::new(0),
                    text: render_once,
                };
                Body {
                    shared: DiagnosedHead {
                        head,
                        diagnosis,
                        declaration,
                        python_cause: read_cause_once,
                    },
                    python_cause: OnceLock::new(),
                    wording: text.map_or_else(
                        |render| Wording::Lazy(render, OnceLock::new()),
                        Wording::Given,
                    ),
                    updated_backtrace: Mutex::default(),
                }
            })
        })
    }

    pub(crate) fn as_object(&self) -> &Object {
        &self.0
    }

    /// Shares `object` if dlbridge made it, and copies its text if another library did.
    #[doc(hidden)]
    pub fn from_object(object: &Object) -> Self {
        if object.type_index() != type_index::ERROR {
            return Self::runtime_error("a function failed with an object that is not an error");
        }
        if object.is_ours() {
            return Self(object.clone());
        }
        // Only the three text fields are read, so that this depends as little as possible on the
        // other library's version of the ABI.
        // SAFETY: the object is an error, whose cell starts with these three valid ranges.
        let [kind, message, backtrace] = unsafe { object.body::<[ByteArray; 3]>() }
            // SAFETY: as above.
            .map(|text| String::from_utf8_lossy(unsafe { slice_or_empty(text.data, text.size) }));
        // Our own error may come back as text, from a library that copied it.
        if (&*kind, &*message) == (SHUTDOWN, SHUTDOWN_MESSAGE) {
            return Self::shutdown();
        }
        if let Err(error) = memory::make_room(kind.len() + message.len() + backtrace.len()) {
            return error;
        }
        Self::from_parts(Parts {
            kind: &kind,
            status: Status::of_kind(&kind),
            text: Ok(Text { message: message.into_owned().into(), backtrace: backtrace.into() }),
            cause: None,
            payload: None,
            diagnosis: Diagnosis::of(Reason::UNKNOWN),
            declaration: Declaration::default(),
        })
    }

    fn head(&self) -> &Head {
        // SAFETY: an `Error` always holds an error object that a copy of dlbridge made.
        unsafe { self.0.body() }
    }

    /// The name of the Python exception class, such as `ValueError`.
    #[inline]
    pub fn kind(&self) -> &str {
        // SAFETY: the kind is a copy of a `str`, and never changes.
        unsafe { self.str((*self.head().cell.get()).kind) }
    }

    /// The canonical status code, which is never [`Status::Ok`].
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_code(self.head().status).unwrap_or(Status::Unknown)
    }

    /// What went wrong. For a Python exception, the first call takes the GIL to format it.
    pub fn message(&self) -> &str {
        self.message_and_traceback().0
    }

    /// The frames of a Python exception or a foreign error, one per line and innermost first.
    pub fn traceback(&self) -> &str {
        self.message_and_traceback().1
    }

    #[doc(hidden)]
    #[inline]
    pub fn message_and_traceback(&self) -> (&str, &str) {
        let Rendered { message, backtrace } = (self.head().text)(self);
        // SAFETY: rendered text is a `str` that the error keeps unchanged.
        unsafe { (self.str(message), self.str(backtrace)) }
    }

    /// # Safety
    /// `text` must be UTF-8 that lives, unchanged, as long as the error.
    #[inline]
    unsafe fn str(&self, text: ByteArray) -> &str {
        // SAFETY: the caller's promise.
        unsafe { str::from_utf8_unchecked(slice_or_empty(text.data, text.size)) }
    }

    /// The cause that Rust gave this error.
    #[doc(hidden)]
    #[inline]
    pub fn stated_cause(&self) -> Option<&Self> {
        // SAFETY: the field never changes, and is null or an `Error`.
        unsafe {
            (*(&raw const (*self.head().cell.get()).cause_chain).cast::<Option<Self>>()).as_ref()
        }
    }

    /// The object that travels with the error: for a Python exception, the exception.
    #[doc(hidden)]
    #[inline]
    pub fn payload(&self) -> Option<&Object> {
        // SAFETY: the field never changes, and is null or an object.
        unsafe {
            (*(&raw const (*self.head().cell.get()).extra_context).cast::<Option<Object>>())
                .as_ref()
        }
    }

    /// It is `None` if a copy of revision 0 made the error.
    #[inline]
    fn diagnosed_head(&self) -> Option<&DiagnosedHead> {
        // SAFETY: the revision says that the body starts with this head.
        (self.0.revision() >= Some(1)).then(|| unsafe { self.0.body() })
    }

    /// The reason and its details, unless a copy of revision 0 made the error.
    pub(super) fn diagnosis(&self) -> Option<Diagnosis> {
        Some(self.diagnosed_head()?.diagnosis)
    }

    /// The class and the fields of an error that `#[dlbridge::exception]` declares.
    #[doc(hidden)]
    #[inline]
    pub fn declaration(&self) -> Option<&Declaration> {
        Some(&self.diagnosed_head()?.declaration).filter(|it| it.class.is_some())
    }

    pub(super) fn python_cause(&self) -> Option<&Self> {
        (self.diagnosed_head()?.python_cause)(self)
    }

    /// Settles the `__cause__` of a Python exception that this copy has just made an error of.
    #[doc(hidden)]
    #[must_use]
    pub fn with_known_cause(self, cause: Option<Self>) -> Self {
        assert!(self.0.is_local());
        // SAFETY: this copy's errors have this body.
        unsafe { self.0.body::<Body>() }.python_cause.get_or_init(|| cause);
        self
    }

    /// Whether logging this error has been requested or done; `logging.rs` has the states.
    pub(super) fn logging(&self) -> &AtomicU8 {
        &self.head().logging
    }

    /// The object with its cell filled in, as foreign code expects it.
    #[doc(hidden)]
    pub fn into_rendered(self) -> Object {
        (self.head().text)(&self);
        self.0
    }
}

extern "C" fn render_once(error: &Error) -> Rendered {
    // SAFETY: only this copy's errors point at this function.
    let body = unsafe { error.0.body::<Body>() };
    let render_into = |render: Render, kept| {
        // Rendering waits for the GIL, so it must happen outside the once-cell's lock.
        let render = || Ok(error.payload().map(render));
        let (message, backtrace) = catch_panic(render).ok().flatten().unwrap_or_default();
        OnceLock::get_or_init(kept, || {
            // SAFETY: the `OnceLock` runs this closure once. Rust reads the text from the
            // `OnceLock`, and foreign code is given the error only after `into_rendered`, so nobody
            // is reading these two fields. Moving the strings does not move their bytes.
            unsafe {
                (*body.shared.head.cell.get()).message = byte_array(message.as_bytes());
                (*body.shared.head.cell.get()).backtrace = byte_array(backtrace.as_bytes());
            }
            Text { message: message.into(), backtrace }
        })
    };
    let text = match &body.wording {
        Wording::Given(text) => text,
        Wording::Lazy(render, kept) => kept.get().unwrap_or_else(|| render_into(*render, kept)),
    };
    Rendered {
        message: byte_array(text.message.as_bytes()),
        backtrace: byte_array(text.backtrace.as_bytes()),
    }
}

extern "C" fn read_cause_once(error: &Error) -> Option<&Error> {
    // SAFETY: only this copy's errors point at this function.
    let kept = &unsafe { error.0.body::<Body>() }.python_cause;
    if kept.get().is_none() {
        // Reading waits for the GIL, so it must happen outside the once-cell's lock.
        let _ = kept.set(host::cause_of(error.payload()?));
    }
    kept.get()?.as_ref()
}

unsafe extern "C" fn update_backtrace(this: *mut ObjectHeader, text: *const ByteArray, mode: i32) {
    // SAFETY: only this copy's errors point at this function, and the caller lends `text`. Rust
    // never reads the cell's backtrace elsewhere, and the mutex orders the writers.
    unsafe {
        let body = &*this.add(1).cast::<Body>();
        let mut kept = body.updated_backtrace.lock().unwrap_or_else(PoisonError::into_inner);
        let shown = &raw mut (*body.shared.head.cell.get()).backtrace;
        let before = if mode == BACKTRACE_APPEND {
            slice_or_empty((*shown).data, (*shown).size)
        } else {
            &[]
        };
        *kept = [before, slice_or_empty((*text).data, (*text).size)].concat();
        *shown = byte_array(&kept);
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let cell = self.shared.head.cell.get_mut();
        // SAFETY: the cell owns both references.
        let (cause, _payload) =
            unsafe { (Object::steal(cell.cause_chain), Object::steal(cell.extra_context)) };
        let python_cause = self.python_cause.take().flatten().map(|cause| cause.0);
        if cause.is_some() || python_cause.is_some() {
            drop_values(cause.into_iter().chain(python_cause).map(Into::into));
        }
    }
}
