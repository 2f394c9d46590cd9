//! What every call from Python does first and last.
//!
//! There are four ways in: an extension's function, a method of its class, a loaded library's
//! function, and a `dlbridge.Function`. Each states its [`Options`] and goes through [`enter`].

use dlbridge_core::Result;
use dlbridge_core::for_macros::{NamedClass, Summary};
use pyo3::prelude::*;

use crate::convert::{Frame, WrapCallback};
use crate::cpython::{Arguments, OrError, named_class};
use crate::error::with_fields_in;
use crate::runtime::{AttachedScratch, without_gil};
use crate::tensor::check_producible;
use crate::{Obj, TypeObj};

/// What the author of a function, or whoever loaded it, has asked for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// The function keeps the GIL.
    pub hold_gil: bool,
    /// It keeps the GIL while its tensors have fewer elements than this.
    pub hold_gil_below: usize,
    /// The class that its tensors go out as, whatever came in.
    pub tensor_class: Option<&'static NamedClass>,
    /// A type-erased call must leave some of its arguments unconverted.
    pub takes_opaque: bool,
    /// The call returns a coroutine, whose first step converts the arguments.
    pub is_async: bool,
    /// A type-erased result has Python's own lists, tuples and dicts.
    pub builtins: bool,
    /// How a Rust library reads the arguments itself, which it does for `builtins`.
    #[cfg(feature = "package")]
    pub lent_entry: Option<dlbridge_core::for_python::LentEntry>,
    /// What a type-erased call does to its callbacks.
    pub wrap_callback: Option<WrapCallback>,
}

impl Options {
    #[inline(always)]
    pub fn of(summary: &Summary) -> Self {
        Self {
            hold_gil: summary.hold_gil(),
            hold_gil_below: summary.hold_gil_below(),
            tensor_class: summary.tensor_class(),
            takes_opaque: summary.takes_any_opaque(),
            is_async: summary.is_async(),
            #[cfg(feature = "package")]
            lent_entry: summary.lent_entry(),
            ..Self::default()
        }
    }
}

/// One call from Python, in progress.
#[derive(Clone, Copy)]
pub(crate) struct Invocation<'a> {
    pub frame: &'a Frame<'a>,
    pub arguments: Arguments<'a>,
    hold_gil: bool,
    hold_gil_below: usize,
}

impl Invocation<'_> {
    /// Whether the function keeps the GIL. That is known once all its arguments are converted.
    #[inline(always)]
    pub fn holds_gil(self) -> bool {
        self.hold_gil || self.frame.has_fewer_elements_than(self.hold_gil_below)
    }

    /// Runs the function, once all its arguments are converted and handed over.
    #[inline(always)]
    pub fn run<R: Send>(self, body: impl FnOnce() -> R + Send) -> R {
        if self.holds_gil() { body() } else { without_gil(self.frame.py(), body) }
    }
}

/// Opens a frame for `body`, which converts the arguments, runs the call and converts its result.
#[inline(always)]
pub(crate) fn enter<'py>(
    arguments: Arguments<'py>,
    options: Options,
    body: impl for<'a> FnOnce(Invocation<'a>) -> Result<Obj<'a>>,
) -> Result<Obj<'py>> {
    AttachedScratch::with(
        arguments.py,
        #[inline(always)]
        |scratch| {
            let result = enter_in(
                scratch,
                arguments,
                options,
                #[inline(always)]
                |invocation| body(invocation).map(Bound::unbind),
            );
            Ok(result?.into_bound(arguments.py))
        },
    )
}

/// Like [`enter`], in the given scratch space and for any result.
#[inline(always)]
pub(crate) fn enter_in<R>(
    scratch: AttachedScratch<'_>,
    arguments: Arguments<'_>,
    options: Options,
    body: impl FnOnce(Invocation<'_>) -> Result<R>,
) -> Result<R> {
    let frame = &Frame::new(scratch, Some(arguments));
    if let Some(named) = options.tensor_class {
        frame.note_lasting_tensor_class(named_class(frame.py(), named, import_class)?);
    }
    if let Some(wrap) = options.wrap_callback {
        frame.wrap_callbacks(wrap);
    }
    let Options { hold_gil, hold_gil_below, .. } = options;
    body(Invocation { frame, arguments, hold_gil, hold_gil_below })
        .map_err(|error| with_fields_in(frame.py(), error, frame.tensor_class()))
}

#[cold]
fn import_class<'py>(py: Python<'py>, path: &str) -> Result<TypeObj<'py>> {
    let (module, name) = path.rsplit_once('.').unwrap_or_default();
    check_producible(&py.import(module).and_then(|module| module.getattr(name)).or_error(py)?)
}
