//! Functions by name, shared by Rust and Python.

use std::sync::OnceLock;

use crate::error::memory::brief;
use crate::process::shared::shared;
use crate::sys::fork::at_fork;
use crate::{Dict, Error, Function, Result, Value, tvm};

static LOCAL: OnceLock<Dict> = OnceLock::new();

pub(crate) extern "C" fn local_globals() -> &'static Dict {
    // Holding the lock across a fork means that the child never finds it taken.
    extern "C" fn acquire() {
        local_globals().lock().acquire();
    }
    extern "C" fn release() {
        local_globals().lock().release();
    }
    let mut is_new = false;
    let globals = LOCAL.get_or_init(|| {
        is_new = true;
        Dict::new()
    });
    if is_new {
        at_fork(Some(acquire), Some(release), Some(release));
    }
    globals
}

fn globals() -> &'static Dict {
    (shared().globals)()
}

fn as_function(entry: Result<Option<Value>>) -> Option<Function> {
    entry.ok()??.get().ok()
}

/// Moves what this copy registered on its own into the table that it has just joined.
pub(crate) fn hand_over() -> Result<()> {
    for (name, function) in LOCAL.get().map(|local| local.entries()).unwrap_or_default() {
        // Unlike `register_global_func`, this does not check `libtvm_ffi`'s registry, where this
        // same copy may already have published the name.
        if !globals().insert_new(&name, &function) {
            return Err(taken(&name.get::<String>()?));
        }
    }
    Ok(())
}

/// Makes `function` known to the whole process as `name`. A name that is taken is an error.
///
/// ```
/// use dlbridge::{Function, get_global_func, register_global_func};
///
/// register_global_func("example.double", Function::new(|x: i64| 2 * x))?;
/// assert_eq!(get_global_func("example.double").unwrap().call::<i64>((21,))?, 42);
/// # dlbridge::Result::<()>::Ok(())
/// ```
pub fn register_global_func(name: &str, function: Function) -> Result<()> {
    if tvm::global_function(name).is_none()
        && globals().insert_new(&Value::text(name)?, &Value::from(function.clone()))
    {
        tvm::replace_global(name, &function);
        return Ok(());
    }
    Err(taken(name))
}

fn taken(name: &str) -> Error {
    Error::value_error(format!("a global function named '{}' is already registered", brief(name)))
}

/// Like [`register_global_func`], but replaces any function of that name, and returns it.
pub fn replace_global_func(name: &str, function: Function) -> Option<Function> {
    let foreign = tvm::replace_global(name, &function);
    as_function(globals().insert(name, function)).or(foreign)
}

/// The function registered as `name`, here or else with `libtvm_ffi`.
pub fn get_global_func(name: &str) -> Option<Function> {
    as_function(globals().get(name)).or_else(|| tvm::global_function(name))
}

/// Unregisters `name`, and returns the function that was registered under it.
pub fn remove_global_func(name: &str) -> Option<Function> {
    let foreign = tvm::remove_global(name);
    as_function(globals().remove(name)).or(foreign)
}

/// All registered names, sorted.
pub fn list_global_funcs() -> Vec<String> {
    let entries = globals().entries();
    let mut names: Vec<_> = entries.iter().filter_map(|(name, _)| name.get().ok()).collect();
    names.extend(tvm::global_names().unwrap_or_default());
    names.sort_unstable();
    names.dedup();
    names
}
