//! Gives each asyncio task and greenlet its own current executor, though they share a thread.
//!
//! A thread lists its open scopes, and each scope has an owner. The current executor is that of the
//! latest scope which the running code owns. Only the first copy of dlbridge keeps these lists.
//!
//! Copies of revision 0 know of one executor per thread, in a slot that they swap. The slot is kept
//! at the latest scope's executor, and an executor that such a copy has put there is honoured.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use dlbridge_core::for_python::{ExecutorScopes, catch_panic, swap_thread_executor};
use dlbridge_core::{Function, Result};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::Obj;
use crate::cpython::{OrError, call, optional_attribute};
use crate::error::Fallback;
use crate::runtime::{StrongRef, is_attached, is_python_thread, with_python_even_at_exit};

pub(crate) const EXECUTOR_SCOPES: ExecutorScopes = ExecutorScopes { open, close, current };

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    /// Nothing else can run on the thread before the scope ends.
    Thread,
    /// The greenlet at this address, on whose stack the scope's guard is.
    Greenlet(usize),
    /// Each `contextvars` context that lists the scope: the one that opened it, and its later
    /// copies. So a task inherits the scopes of the code that created it.
    Context,
}

struct Scope {
    number: u64,
    owner: Owner,
    /// The executor's address. The slot keeps it alive, or whoever has displaced it from there.
    executor: usize,
    /// What the thread's slot held before.
    before: Option<Function>,
}

thread_local! {
    /// This thread's open scopes, oldest first. No Python may run while it is borrowed.
    static OPEN: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

impl Scope {
    /// Whether `slot` holds this scope's executor, and so no copy of revision 0 has replaced that.
    fn is_in(&self, slot: &Option<Function>) -> bool {
        slot.as_ref().is_some_and(|executor| address(executor) == self.executor)
    }
}

fn address(executor: &Function) -> usize {
    executor.as_object().as_raw().addr()
}

/// A number that no other scope of this thread has had. A context can move to another thread, so
/// the scopes that it lists get numbers that are unique in the process. Those are the even ones.
fn new_number(is_for_context: bool) -> u64 {
    static NEXT_EVEN: AtomicU64 = AtomicU64::new(2);
    thread_local!(static NEXT_ODD: Cell<u64> = const { Cell::new(1) });
    match is_for_context {
        true => NEXT_EVEN.fetch_add(2, Ordering::Relaxed),
        false => NEXT_ODD.replace(NEXT_ODD.get() + 2),
    }
}

fn peek_at_slot() -> Option<Function> {
    let slot = swap_thread_executor(None);
    swap_thread_executor(slot.clone());
    slot
}

extern "C" fn open(executor: Function, may_be_suspended: bool) -> u64 {
    let number = new_number(may_be_suspended);
    let owner = ask_python(|py| match may_be_suspended {
        true => add_to_context(py, number).map(|()| Owner::Context),
        false => Ok(running_greenlet(py)?.map_or(Owner::Thread, Owner::Greenlet)),
    });
    let _ = OPEN.try_with(|open| {
        let (owner, address) = (owner.unwrap_or(Owner::Thread), address(&executor));
        let before = swap_thread_executor(Some(executor));
        open.borrow_mut().push(Scope { number, owner, executor: address, before });
    });
    number
}

extern "C" fn close(number: u64) {
    // What this returns is dropped once the list is no longer borrowed, since that can run Python.
    let remove = |open: &RefCell<Vec<Scope>>| {
        let mut open = open.borrow_mut();
        let index = open.iter().rposition(|scope| scope.number == number)?;
        let mut scope = open.remove(index);
        match open.get_mut(index) {
            Some(next) if scope.is_in(&next.before) => {
                std::mem::swap(&mut next.before, &mut scope.before)
            }
            Some(_) => {}
            None => scope.before = swap_thread_executor(scope.before.take()),
        }
        Some(scope)
    };
    let _ = OPEN.try_with(remove);
}

extern "C" fn current(number: &mut u64) -> Option<Function> {
    let is_shared =
        |open: &RefCell<Vec<Scope>>| open.borrow().iter().any(|it| it.owner != Owner::Thread);
    let running = OPEN
        .try_with(is_shared)
        .unwrap_or(false)
        .then(|| ask_python(|py| Ok((running_greenlet(py)?, scopes_of_context(py)?))));
    let (greenlet, of_context) = running.flatten().unwrap_or_default();
    let is_owned = |scope: &Scope| match scope.owner {
        Owner::Thread => true,
        Owner::Greenlet(owner) => greenlet == Some(owner),
        Owner::Context => of_context.contains(&scope.number),
    };
    let slot = peek_at_slot();
    let find = |open: &RefCell<Vec<Scope>>| {
        let (open, mut found) = (open.borrow(), &slot);
        for scope in open.iter().rev() {
            if !scope.is_in(found) {
                break;
            }
            if is_owned(scope) {
                *number = scope.number;
                break;
            }
            found = &scope.before;
        }
        found.clone()
    };
    OPEN.try_with(find).ok().flatten()
}

/// The answer to `question`, unless this is a native thread or Python cannot answer any more.
#[inline]
fn ask_python<T>(question: impl FnOnce(Python<'_>) -> Result<T>) -> Option<T> {
    let ask = || catch_panic(|| with_python_even_at_exit(|py| question(py).ok_for_now(py)));
    (is_attached() || is_python_thread()).then(ask)?.ok()?
}

/// The address of the running greenlet, if that package has been imported.
fn running_greenlet(py: Python<'_>) -> Result<Option<usize>> {
    // Every eager `py_func` comes here, so both lookups are made only once.
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static GET_CURRENT: PyOnceLock<StrongRef> = PyOnceLock::new();
    if GET_CURRENT.get(py).is_none() {
        let modules = MODULES.import(py, "sys", "modules").or_error(py)?;
        if let Some(module) = modules.get_item(intern!(py, "greenlet")).or_error(py)?
            && let Some(function) = optional_attribute(&module, "getcurrent")?
        {
            let _ = GET_CURRENT.set(py, StrongRef::new(function));
        }
    }
    GET_CURRENT
        .get(py)
        .map(|function| Ok(call(function.bind(py), &[])?.as_ptr().addr()))
        .transpose()
}

/// The context variable with the numbers of a context's scopes. Some of those may have ended, or
/// belong to another thread.
static OF_CONTEXT: PyOnceLock<StrongRef> = PyOnceLock::new();

fn scopes_of_context(py: Python<'_>) -> Result<Vec<u64>> {
    let Some(variable) = OF_CONTEXT.get(py) else { return Ok(Vec::new()) };
    let numbers = variable.bind(py).call_method1(intern!(py, "get"), ((),));
    numbers.and_then(|numbers| numbers.extract()).or_error(py)
}

fn add_to_context(py: Python<'_>, number: u64) -> Result<()> {
    let mut numbers = scopes_of_context(py)?;
    OPEN.with_borrow(|open| {
        numbers.retain(|number| open.iter().any(|scope| scope.number == *number));
    });
    numbers.push(number);
    context_variable(py)?.call_method1(intern!(py, "set"), (numbers,)).or_error(py).map(drop)
}

fn context_variable(py: Python<'_>) -> Result<&Obj<'_>> {
    if let Some(variable) = OF_CONTEXT.get(py) {
        return Ok(variable.bind(py));
    }
    let module = py.import("contextvars").or_error(py)?;
    let variable = module.call_method1("ContextVar", ("dlbridge.executors",)).or_error(py)?;
    Ok(OF_CONTEXT.get_or_init(py, || StrongRef::new(variable)).bind(py))
}
