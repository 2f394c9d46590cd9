//! The function object and its two C entries.
//!
//! Foreign callers use the ABI's safe call. Copies of dlbridge use a second entry, which takes
//! keywords and returns its error directly, so that the error's text can stay unformatted.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use dlbridge_abi::call::{Any, FunctionCell, ObjectHeader, type_index};

use super::{Args, Function, Request, ResultForm, Summary};
use crate::error::catch_panic;
use crate::object::{Object, ObjectInfo, Role};
use crate::process::{error_slot, host};
use crate::sys::c_types::slice_or_empty;
use crate::{Error, Result, Value, ValueRef, tvm};

/// What a function object runs.
pub trait Callee: Send + Sync + 'static {
    /// Whether dropping it can run a user's destructor.
    const DROP_MAY_BLOCK: bool = true;

    /// Handles one call.
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()>;
}

/// A callee that every copy of dlbridge can recognise and read.
///
/// # Safety
/// `ROLE` must not be `PLAIN`. From revision `SINCE` on, only a type that starts with this layout
/// may have it.
pub unsafe trait SharedCallee: Callee {
    /// What marks its functions.
    const ROLE: Role;
    /// The first revision whose callees of that role have all of these fields.
    const SINCE: u32 = 0;
}

/// Where a callee puts its result. The caller sees Python's `None` if nothing is sent.
///
/// Until then the place holds a `None` whose spare bytes are the caller's [`Request`]. Callers and
/// callees of revision 0 know nothing of that, and so ask for a plain value and send one.
#[repr(transparent)]
pub struct Reply<'a>(Option<&'a mut Value>);

impl Reply<'_> {
    /// What the caller asks for.
    #[inline]
    pub fn request(&self) -> Request {
        let ignores_result = Request::new(ResultForm::Nothing);
        self.0.as_ref().map_or(ignores_result, |place| Request(place.as_raw().small_len))
    }

    /// Whether the caller will look at the result.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.request().form() != ResultForm::Nothing
    }

    /// Delivers the result, or passes the error on.
    #[inline(always)]
    pub fn send(self, outcome: Result<Value>) -> Result<()> {
        let value = outcome?;
        if let Some(place) = self.0 {
            *place = value;
        }
        Ok(())
    }
}

/// The entry that copies of dlbridge call. It takes the function object, the arguments and their
/// count, the names of the keyword arguments and their count, and the place for the result.
type CallEntry = unsafe extern "C" fn(
    *mut ObjectHeader,
    *const ValueRef,
    usize,
    *const ValueRef,
    usize,
    Reply<'_>,
) -> Option<Error>;

#[repr(C, align(16))]
struct Head {
    cell: FunctionCell,
    entry: CallEntry,
    /// Points at a static. An older revision's summary is shorter than this copy's `Summary`, so
    /// this is not a reference, and is read only through `Summary::read`.
    summary: Option<NonNull<Summary>>,
}

#[repr(C)]
struct Body<C> {
    head: Head,
    callee: C,
}

impl Function {
    /// A function that runs `callee`.
    #[doc(hidden)]
    pub fn from_callee<C: Callee>(callee: C, summary: Option<&'static Summary>) -> Self {
        Self::with_role(Role::PLAIN, callee, summary)
    }

    /// Like [`Function::from_callee`], for a callee that [`Function::downcast`] can find again.
    #[doc(hidden)]
    pub fn from_shared_callee<C: SharedCallee>(
        callee: C,
        summary: Option<&'static Summary>,
    ) -> Self {
        Self::with_role(C::ROLE, callee, summary)
    }

    fn with_role<C: Callee>(role: Role, callee: C, summary: Option<&'static Summary>) -> Self {
        let info = ObjectInfo {
            role,
            may_block: C::DROP_MAY_BLOCK,
            ..ObjectInfo::plain(type_index::FUNCTION)
        };
        let cell = FunctionCell { safe_call: safe_call::<C>, cpp_call: ptr::null_mut() };
        let head = Head { cell, entry: enter::<C>, summary: summary.map(NonNull::from) };
        // SAFETY: the body starts with the cell, and a callee is `Send + Sync`.
        Self(unsafe { Object::build(info, 0, |_| Body { head, callee }) })
    }

    #[inline]
    fn head(&self) -> Option<&Head> {
        // SAFETY: every function of ours starts with this head.
        self.0.is_ours().then(|| unsafe { self.0.body() })
    }

    /// The name and documentation of an exported function.
    #[doc(hidden)]
    #[inline]
    pub fn summary(&self) -> Option<Summary> {
        let (summary, revision) = (self.head()?.summary?, self.0.revision()?);
        // SAFETY: a copy of dlbridge only gives its functions summaries of its own revision.
        Some(unsafe { Summary::read(summary, revision) })
    }

    /// The callee, if any copy of dlbridge made the function from a `C`.
    #[doc(hidden)]
    #[inline]
    pub fn downcast<C: SharedCallee>(&self) -> Option<&C> {
        let is_recent = || C::SINCE == 0 || self.0.revision() >= Some(C::SINCE);
        // SAFETY: `SharedCallee` promises that every such callee starts with the layout of `C`.
        (self.0.role() == Some(C::ROLE) && is_recent())
            .then(|| unsafe { &self.0.body::<Body<C>>().callee })
    }

    /// Calls the function with values that are already packed.
    #[doc(hidden)]
    #[inline(always)]
    pub fn call_erased(&self, args: Args<'_>, wants_result: bool) -> Result<Value> {
        let form = if wants_result { ResultForm::Value } else { ResultForm::Nothing };
        self.call_requesting(args, Request::new(form))
    }

    /// Like [`Function::call_erased`], with any request.
    #[doc(hidden)]
    #[inline(always)]
    pub fn call_requesting(&self, args: Args<'_>, request: Request) -> Result<Value> {
        // SAFETY: it is still a `None`, which owns nothing.
        let mut result =
            unsafe { Value::steal(Any { small_len: request.0, ..Value::NONE.into_raw() }) };
        let needs_place = request != Request::new(ResultForm::Nothing);
        let outcome = self.forward(args, Reply(needs_place.then_some(&mut result)));
        // A `None` may still carry the request.
        if result.as_raw().type_index == type_index::NONE {
            result = Value::NONE;
        }
        outcome.map(|()| result)
    }

    /// Calls the function and lets it fill `reply`, so that a callee can pass its own call on.
    #[doc(hidden)]
    #[inline(always)]
    pub fn forward(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        let entry = self.head().map_or(enter_foreign as CallEntry, |head| head.entry);
        let (this, values, names) = (self.0.as_raw(), args.values(), args.names());
        // SAFETY: the entry fits this object, and both slices outlive the call.
        unsafe { entry(this, values.as_ptr(), values.len(), names.as_ptr(), names.len(), reply) }
            .map_or(Ok(()), Err)
    }

    #[inline]
    fn call_foreign(&self, args: Args<'_>) -> Result<Value> {
        if !args.names().is_empty() {
            return Err(Error::type_error("a function of another library takes no keywords"));
        }
        host::before_foreign_call()?;
        if args.values().iter().any(tvm::may_need_translation) {
            return tvm::call_translated(args.values(), |values| {
                self.call_untranslated(Args::positional(values))
            });
        }
        self.call_untranslated(args)
    }

    /// Makes a safe call with the values as they are.
    #[inline]
    pub(crate) fn call_untranslated(&self, args: Args<'_>) -> Result<Value> {
        let (values, count) = (args.values().as_ptr().cast(), args.values().len().try_into()?);
        let mut result = Value::NONE.into_raw();
        // SAFETY: every function object has the cell, and `values` outlives the call. On success
        // the callee hands over an owned value. A result that is not an object may still point at
        // lent memory, so `to_value` copies or refuses it at once.
        unsafe {
            let safe_call = self.0.body::<FunctionCell>().safe_call;
            if safe_call(self.0.as_raw().cast(), values, count, &raw mut result) != 0 {
                return Err(error_slot::take());
            }
            match result.type_index {
                type_index::NONE => Ok(Value::NONE),
                type_index::INT | type_index::FLOAT | type_index::OBJECT.. => {
                    Ok(Value::steal(result))
                }
                _ => ValueRef::from_raw(&result).to_value(),
            }
        }
    }
}

unsafe extern "C" fn enter<C: Callee>(
    this: *mut ObjectHeader,
    values: *const ValueRef,
    count: usize,
    names: *const ValueRef,
    named: usize,
    reply: Reply<'_>,
) -> Option<Error> {
    // SAFETY: `from_callee` pairs this entry with this body, and `forward` passes slices.
    let (callee, args) = unsafe {
        (
            &(*this.add(1).cast::<Body<C>>()).callee,
            Args::from_raw_parts((values, count), (names, named)),
        )
    };
    catch_panic(|| callee.call(args, reply)).err()
}

unsafe extern "C" fn enter_foreign(
    this: *mut ObjectHeader,
    values: *const ValueRef,
    count: usize,
    names: *const ValueRef,
    named: usize,
    reply: Reply<'_>,
) -> Option<Error> {
    // SAFETY: `forward` passes a function that it keeps alive, and slices.
    let (function, args) = unsafe {
        let function = ManuallyDrop::new(Function(Object::steal(this).unwrap_unchecked()));
        (function, Args::from_raw_parts((values, count), (names, named)))
    };
    catch_panic(|| reply.send(function.call_foreign(args))).err()
}

unsafe extern "C" fn safe_call<C: Callee>(
    this: *mut c_void,
    args: *const Any,
    count: i32,
    result: *mut Any,
) -> c_int {
    // SAFETY: the ABI passes the function object itself, which the caller keeps alive, and valid
    // arguments. `from_callee` pairs this entry with this body.
    unsafe {
        answer_safe_call(args, count, result, |args| {
            if this.is_null() {
                return Err(Error::value_error("a function was called without its handle"));
            }
            let body = this.cast::<ObjectHeader>().add(1).cast::<Body<C>>();
            let mut value = Value::NONE;
            (*body).callee.call(args, Reply(Some(&mut value))).map(|()| value)
        })
    }
}

/// The body of every C entry that follows the call ABI: it runs `body`, stops panics, and
/// delivers the result or the error.
///
/// # Safety
/// The first three arguments must be those of a safe call.
pub unsafe fn answer_safe_call(
    args: *const Any,
    count: i32,
    result: *mut Any,
    body: impl FnOnce(Args<'_>) -> Result<Value>,
) -> c_int {
    crate::sys::library::stay_loaded();
    // SAFETY: the caller lends `count` valid values.
    let values = unsafe { ValueRef::from_raw_slice(slice_or_empty(args, count.max(0) as usize)) };
    let translate = |value: Value| {
        if tvm::may_need_translation(&value) { tvm::give_away(value) } else { Ok(value) }
    };
    match catch_panic(|| body(Args::positional(values)).and_then(translate)) {
        Ok(value) => {
            // SAFETY: the caller provides a slot that holds nothing to release.
            unsafe { result.write(value.into_raw()) };
            0
        }
        Err(error) => {
            error_slot::raise(error);
            -1
        }
    }
}
