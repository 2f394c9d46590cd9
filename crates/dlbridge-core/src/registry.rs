//! Functions by name, shared by Rust and Python.

use std::sync::OnceLock;

use crate::fork::at_fork;
use crate::shared::shared;
use crate::{Dict, Error, Function, Result, Value};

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

/// Moves what this copy registered on its own into the table that it has just joined.
pub(crate) fn hand_over() -> Result<()> {
    for (name, function) in LOCAL.get().map(|local| local.entries()).unwrap_or_default() {
        register_global_func(&name.get::<String>()?, function.get()?)?;
    }
    Ok(())
}

/// Makes `function` known to the whole process as `name`. A name that is taken is an error.
pub fn register_global_func(name: &str, function: Function) -> Result<()> {
    if globals().insert_new(&Value::from(name), &Value::from(function)) {
        return Ok(());
    }
    Err(Error::value_error(format!("a global function named '{name}' is already registered")))
}

/// Like [`register_global_func`], but takes the name over and returns what had it.
pub fn replace_global_func(name: &str, function: Function) -> Option<Function> {
    globals().insert(name, function).ok()??.get().ok()
}

/// The function registered as `name`.
pub fn get_global_func(name: &str) -> Option<Function> {
    globals().get(name).ok()?
}

/// Unregisters `name` and returns what had it.
pub fn remove_global_func(name: &str) -> Option<Function> {
    globals().remove(name).ok()??.get().ok()
}

/// All registered names, sorted.
pub fn list_global_funcs() -> Vec<String> {
    let entries = globals().entries();
    let mut names: Vec<_> = entries.iter().filter_map(|(name, _)| name.get().ok()).collect();
    names.sort_unstable();
    names
}
