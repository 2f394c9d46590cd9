//! The C form in which the host lends a library its own objects, for the length of one call.
//!
//! The library puts its [`Question`]s straight to the source that an extension would read. So it
//! takes the same objects, converts only as much of them, and words its refusals alike.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;

use super::{Mismatch, Question, Read, Source};
use crate::error::catch_panic;
use crate::sys::c_types::{SliceRef, StrRef, Task};
use crate::{Error, Result, TensorRef, Value, ValueRef};

/// The host's answer about a lent object. What it borrows lasts as long as the call.
#[repr(C, u32)]
pub enum Loan<'a> {
    /// The object has no such form or part.
    Nothing,
    /// A value for the library to keep.
    Owned(Value),
    /// The object's erased form. If the question was for a part, the library finds that in it.
    Value(&'a ValueRef),
    /// The object as a tensor.
    Tensor(&'a TensorRef),
    /// The object as text.
    Text(StrRef<'a>),
    /// The object as bytes.
    Bytes(SliceRef<'a, u8>),
    /// The visitor has been shown the parts.
    Visited,
}

/// Is shown a part of an object, or a key and its value. It says whether to go on.
pub type PartVisitor<'v, 'a> = &'v mut dyn FnMut(&[LentObject<'_, 'a>]) -> bool;

/// A source of the host that can be lent.
pub trait Lender<'a>: Source<'a> {
    /// Answers a question, given the detail that some have.
    fn lend(
        &self,
        question: Question,
        detail: &ValueRef,
        visit: PartVisitor<'_, 'a>,
    ) -> Read<Loan<'a>>;
}

/// A [`Lender<'a>`] that is borrowed for `'o`.
#[repr(C)]
pub struct LentObject<'o, 'a> {
    lender: *const c_void,
    ask: unsafe extern "C" fn(*const c_void, *mut c_void),
    /// The object itself if it is none, a bool or a plain number, which saves a question.
    scalar: Value,
    is_scalar: bool,
    borrowed: PhantomData<(&'o (), &'a ())>,
}

/// A question with the places for its outcome.
#[repr(C)]
struct Query<'q, 'a> {
    question: Question,
    detail: &'q ValueRef,
    visit: unsafe extern "C" fn(*mut c_void, SliceRef<'_, LentObject<'_, 'a>>) -> bool,
    visitor: *mut c_void,
    loan: Loan<'a>,
    error: Option<Error>,
    /// The error is a mismatch, worded without a subject.
    is_mismatch: bool,
}

impl<'o, 'a> LentObject<'o, 'a> {
    /// Lends `lender`.
    #[inline]
    pub fn new<L: Lender<'a>>(lender: &'o L) -> Self {
        unsafe extern "C" fn ask<'a, L: Lender<'a>>(lender: *const c_void, query: *mut c_void) {
            // SAFETY: `new` pairs this function with a borrowed `L`, and `LentObject::ask` passes a
            // query. Its lifetime may be shorter than `'a`, but it is only given what lasts for `'a`.
            let (lender, query) =
                unsafe { (&*lender.cast::<L>(), &mut *query.cast::<Query<'_, 'a>>()) };
            let Query { question, detail, visit, visitor, .. } = *query;
            // SAFETY: the query pairs the function with its visitor.
            let mut show = |parts: &[LentObject<'_, 'a>]| unsafe { visit(visitor, parts.into()) };
            let outcome = catch_panic(|| {
                lender.lend(question, detail, &mut show).map_err(|mismatch| {
                    query.is_mismatch = !mismatch.is_passed_on();
                    mismatch.about("")
                })
            });
            match outcome {
                Ok(loan) => query.loan = loan,
                Err(error) => query.error = Some(error),
            }
        }
        let scalar = (lender.quick_int().map(Value::from))
            .or_else(|| lender.quick_float().map(Value::from))
            .or_else(|| lender.quick_bool().map(Value::from))
            .or_else(|| lender.is_none().then_some(Value::NONE));
        Self {
            lender: std::ptr::from_ref(lender).cast(),
            ask: ask::<L>,
            is_scalar: scalar.is_some(),
            scalar: scalar.unwrap_or_default(),
            borrowed: PhantomData,
        }
    }

    #[inline]
    pub(super) fn scalar(&self) -> Option<&ValueRef> {
        self.is_scalar.then_some(&self.scalar)
    }

    /// Asks the host. `visit` is shown the parts that the question is for, until it fails.
    #[inline(never)]
    pub(super) fn ask(
        &self,
        question: Question,
        detail: &ValueRef,
        visit: &mut dyn FnMut(&[LentObject<'_, 'a>]) -> Read<()>,
    ) -> Read<Loan<'a>> {
        unsafe extern "C" fn show<'a>(
            visitor: *mut c_void,
            parts: SliceRef<'_, LentObject<'_, 'a>>,
        ) -> bool {
            // SAFETY: the query below pairs this function with such a visitor.
            unsafe { (*visitor.cast::<PartVisitor<'_, 'a>>())(parts.get()) }
        }
        let mut failure = None;
        let mut visitor: PartVisitor<'_, 'a> = &mut |parts| {
            let outcome = catch_panic(|| Ok(visit(parts)));
            failure = outcome.unwrap_or_else(|panic| Err(panic.into())).err();
            failure.is_none()
        };
        let mut query = Query {
            question,
            detail,
            visit: show,
            visitor: (&raw mut visitor).cast(),
            loan: Loan::Nothing,
            error: None,
            is_mismatch: false,
        };
        // SAFETY: `new` made the function for this lender, which is still borrowed.
        unsafe { (self.ask)(self.lender, (&raw mut query).cast()) };
        match query.error {
            Some(error) if query.is_mismatch => Err(Mismatch::from_wording(&error)),
            Some(error) => Err(error.into()),
            None => failure.map_or(Ok(query.loan), Err),
        }
    }
}

/// The body of a library's function, which the host may run without its lock.
#[repr(transparent)]
pub struct Body<'a>(Task<'a>);

// SAFETY: `LentCall::run` makes it of a closure that is `Send`.
unsafe impl Send for Body<'_> {}

impl Body<'_> {
    /// Runs it.
    #[inline]
    pub fn run(self) {
        self.0.run();
    }
}

/// What a library has the host do in the course of a call.
#[repr(C, u32)]
pub enum Step<'a> {
    /// Get ready, since all arguments are read.
    Prepare,
    /// Run the body. This cannot fail.
    Run(Body<'a>),
}

/// One call from the host, whose lock is held while the arguments are read.
#[repr(C)]
pub struct LentCall<'a> {
    /// The positional arguments, and then those that `names` has the keywords of.
    pub(crate) arguments: SliceRef<'a, LentObject<'a, 'a>>,
    pub(crate) names: SliceRef<'a, StrRef<'a>>,
    /// The caller only wants to know that the arguments fit the signature.
    pub(crate) only_binds: bool,
    take: unsafe extern "C" fn(*const c_void, Step<'_>) -> Option<Error>,
    host: *const c_void,
}

/// A library's way in for a [`LentCall`]. It writes the result, or returns the error.
pub type LentEntry = extern "C" fn(&LentCall<'_>, &mut Value) -> Option<Error>;

impl<'a> LentCall<'a> {
    /// A call whose steps `host` takes.
    #[inline]
    pub fn new<F: Fn(Step<'_>) -> Result<()>>(
        arguments: &'a [LentObject<'a, 'a>],
        names: &'a [StrRef<'a>],
        host: &'a F,
    ) -> Self {
        unsafe extern "C" fn take<F: Fn(Step<'_>) -> Result<()>>(
            host: *const c_void,
            step: Step<'_>,
        ) -> Option<Error> {
            // SAFETY: the call pairs this function with a borrowed `F`.
            catch_panic(|| unsafe { (*host.cast::<F>())(step) }).err()
        }
        let (arguments, names) = (arguments.into(), names.into());
        let host = std::ptr::from_ref(host).cast();
        Self { arguments, names, only_binds: false, take: take::<F>, host }
    }

    /// The same, but it ends once the arguments are matched to the parameters.
    pub fn only_binding(self) -> Self {
        Self { only_binds: true, ..self }
    }

    /// Makes the call.
    #[inline]
    pub fn enter(&self, entry: LentEntry) -> Result<Value> {
        let mut result = Value::NONE;
        entry(self, &mut result).map_or(Ok(result), Err)
    }

    #[inline]
    pub(crate) fn take(&self, step: Step<'_>) -> Result<()> {
        // SAFETY: `new` made the function for this closure, which is still borrowed.
        unsafe { (self.take)(self.host, step) }.map_or(Ok(()), Err)
    }

    /// Has the host run `body`, which must catch its own panics.
    #[inline]
    pub(crate) fn run(&self, mut body: &mut (dyn FnMut() + Send)) -> Result<()> {
        self.take(Step::Run(Body(Task::new(&mut body))))
    }
}
