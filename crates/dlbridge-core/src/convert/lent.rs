//! The C form in which the host lends a library its own objects, for the length of one call.
//!
//! The library puts its [`Question`]s straight to the source that an extension would read. So it
//! takes the same objects, converts only as much of them, and words its refusals alike.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;

use super::{Mismatch, Question, Read, Source, Unnameable};
use crate::error::catch_panic;
use crate::sys::c_types::{SliceRef, StrRef, Task};
use crate::{ANY_RANK, DataType, Error, Result, TensorRef, Value, ValueRef};

/// The host's answer about a lent object. What it borrows lasts as long as the call.
#[repr(C, usize)]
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

    /// Fills `room` with the elements of a list from `start` on, while they are plain ints, and says
    /// how many those are. It is only a shortcut, and may do nothing.
    fn plain_ints(&self, start: usize, room: &mut [i64]) -> usize;
}

/// The functions of one type of [`Lender`]. Each takes its address first.
///
/// The shortcuts for the commonest arguments cannot fail, and so need no [`Query`].
#[repr(C)]
struct Methods {
    ask: unsafe extern "C" fn(*const c_void, *mut c_void),
    quick_str: unsafe extern "C" fn(*const c_void, *mut c_void) -> bool,
    quick_tensor: unsafe extern "C" fn(*const c_void, DataType, usize) -> *const TensorRef,
    plain_ints: unsafe extern "C" fn(*const c_void, usize, *mut i64, usize) -> usize,
}

impl Methods {
    const fn of<'a, L: Lender<'a>>() -> Self {
        Self {
            ask: ask::<L>,
            quick_str: quick_str::<L>,
            quick_tensor: quick_tensor::<L>,
            plain_ints: plain_ints::<L>,
        }
    }
}

unsafe extern "C" fn ask<'a, L: Lender<'a>>(lender: *const c_void, query: *mut c_void) {
    // SAFETY: a `LentObject` passes its borrowed `L`, and a query. The query's lifetime may be
    // shorter than `'a`, but it is only given what lasts for `'a`.
    let (lender, query) = unsafe { (&*lender.cast::<L>(), &mut *query.cast::<Query<'_, 'a>>()) };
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

unsafe extern "C" fn quick_str<'a, L: Lender<'a>>(
    lender: *const c_void,
    text: *mut c_void,
) -> bool {
    // SAFETY: a `LentObject` passes its borrowed `L`, and the place for text that lasts for `'a`.
    let (lender, text) = unsafe { (&*lender.cast::<L>(), &mut *text.cast::<StrRef<'a>>()) };
    lender.quick_str().map(|found| *text = StrRef::new(found)).is_some()
}

unsafe extern "C" fn quick_tensor<'a, L: Lender<'a>>(
    lender: *const c_void,
    dtype: DataType,
    rank: usize,
) -> *const TensorRef {
    // SAFETY: a `LentObject` passes its borrowed `L`.
    let lender = unsafe { &*lender.cast::<L>() };
    let found = lender.quick_tensor(dtype, (rank != ANY_RANK).then_some(rank), Unnameable);
    found.map_or(std::ptr::null(), |(tensor, _)| tensor)
}

unsafe extern "C" fn plain_ints<'a, L: Lender<'a>>(
    lender: *const c_void,
    start: usize,
    room: *mut i64,
    length: usize,
) -> usize {
    // SAFETY: a `LentObject` passes its borrowed `L`, and the parts of a mutable slice.
    unsafe { (*lender.cast::<L>()).plain_ints(start, std::slice::from_raw_parts_mut(room, length)) }
}

/// A [`Lender<'a>`] that is borrowed for `'o`.
#[repr(C)]
pub struct LentObject<'o, 'a> {
    lender: *const c_void,
    methods: &'static Methods,
    pub(super) scalar: Scalar,
    borrowed: PhantomData<(&'o (), &'a ())>,
}

/// A lent object itself, if it is none, a bool or a plain number. That saves a question.
#[repr(C, usize)]
#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Other,
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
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
    #[inline(always)]
    pub fn new<L: Lender<'a>>(lender: &'o L) -> Self {
        let scalar = (lender.quick_int().map(Scalar::Int))
            .or_else(|| lender.quick_float().map(Scalar::Float))
            .or_else(|| lender.quick_bool().map(Scalar::Bool))
            .unwrap_or(if lender.is_none() { Scalar::None } else { Scalar::Other });
        let (lender, methods) = (std::ptr::from_ref(lender).cast(), &const { Methods::of::<L>() });
        Self { lender, methods, scalar, borrowed: PhantomData }
    }

    #[inline]
    pub(super) fn quick_str(&self) -> Option<&'a str> {
        let mut text = StrRef::new("");
        // SAFETY: `new` made the methods for this lender, which is still borrowed.
        unsafe { (self.methods.quick_str)(self.lender, (&raw mut text).cast()) }.then(|| text.get())
    }

    #[inline]
    pub(super) fn quick_tensor(&self, dtype: DataType, rank: usize) -> Option<&'a TensorRef> {
        // SAFETY: as in `quick_str`. The result is null, or a tensor that lasts for `'a`.
        unsafe { (self.methods.quick_tensor)(self.lender, dtype, rank).as_ref() }
    }

    #[inline]
    pub(super) fn plain_ints<'r>(&self, start: usize, room: &'r mut [i64]) -> &'r [i64] {
        let (place, length) = (room.as_mut_ptr(), room.len());
        // SAFETY: as in `quick_str`.
        &room[..unsafe { (self.methods.plain_ints)(self.lender, start, place, length) }]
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
        // SAFETY: as in `quick_str`.
        unsafe { (self.methods.ask)(self.lender, (&raw mut query).cast()) };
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
pub trait HostSteps {
    /// Gets ready, since all arguments are read.
    fn prepare(&self) -> Result<()>;
    /// Runs the body.
    fn run(&self, body: Body<'_>);
}

/// One call from the host, whose lock is held while the arguments are read.
#[repr(C)]
pub struct LentCall<'a> {
    /// The positional arguments, and then those that `names` has the keywords of.
    pub(crate) arguments: SliceRef<'a, LentObject<'a, 'a>>,
    pub(crate) names: SliceRef<'a, StrRef<'a>>,
    /// The caller only wants to know that the arguments fit the signature.
    pub(crate) only_binds: bool,
    prepare: unsafe extern "C" fn(*const c_void) -> Option<Error>,
    run: unsafe extern "C" fn(*const c_void, Body<'_>),
    host: *const c_void,
}

/// A library's way in for a [`LentCall`]. It writes the result, or returns the error.
pub type LentEntry = extern "C" fn(&LentCall<'_>, &mut Value) -> Option<Error>;

impl<'a> LentCall<'a> {
    /// A call whose steps `host` takes.
    #[inline]
    pub fn new<S: HostSteps>(
        arguments: &'a [LentObject<'a, 'a>],
        names: &'a [StrRef<'a>],
        host: &'a S,
    ) -> Self {
        unsafe extern "C" fn prepare<S: HostSteps>(host: *const c_void) -> Option<Error> {
            // SAFETY: the call pairs this function with a borrowed `S`.
            catch_panic(|| unsafe { &*host.cast::<S>() }.prepare()).err()
        }
        unsafe extern "C" fn run<S: HostSteps>(host: *const c_void, body: Body<'_>) {
            // SAFETY: as above.
            let host = unsafe { &*host.cast::<S>() };
            // The library notices if its body has not run.
            let _ = catch_panic(|| {
                host.run(body);
                Ok(())
            });
        }
        let (arguments, names) = (arguments.into(), names.into());
        let host = std::ptr::from_ref(host).cast();
        Self { arguments, names, only_binds: false, prepare: prepare::<S>, run: run::<S>, host }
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
    pub(crate) fn prepare(&self) -> Result<()> {
        // SAFETY: `new` made the function for this host, which is still borrowed.
        unsafe { (self.prepare)(self.host) }.map_or(Ok(()), Err)
    }

    /// Has the host run `body`, which must catch its own panics.
    #[inline]
    pub(crate) fn run(&self, body: &mut (impl FnMut() + Send)) {
        // SAFETY: as in `prepare`.
        unsafe { (self.run)(self.host, Body(Task::new(body))) }
    }
}
