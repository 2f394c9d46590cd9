//! Gives native threads the hooks of `threading.settrace` and `threading.setprofile`.
//!
//! coverage.py, debuggers and profilers rely on those, but `threading` applies them only to the
//! threads that it starts. A native thread may outlive many changes of the hooks, so it catches up
//! whenever it takes the GIL. Until a hook is first set, that costs one check.

use dlbridge_core::Result;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::is_python_thread;
use crate::cpython::{OrError, dict_alarm, loaded_module, sparing_exception, thread_dict};

/// The globals of `threading`, once a native thread has found that module imported.
static GLOBALS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();

/// Called when a native thread takes the GIL for the first time.
pub(super) fn welcome_thread(py: Python<'_>) {
    if GLOBALS.get(py).is_none() {
        dict_alarm::ring();
    }
    keep_up(py);
}

/// Called whenever a thread takes the GIL again.
#[inline]
pub(super) fn keep_up(py: Python<'_>) {
    #[cold]
    fn catch_up(py: Python<'_>) {
        if !is_python_thread() {
            // A hook that cannot be installed is no reason to fail the callback.
            let _ = sparing_exception(py, || install_hooks(py));
        }
    }
    if dict_alarm::is_ringing(py) {
        catch_up(py);
    }
}

fn install_hooks(py: Python<'_>) -> Result<()> {
    let hooks =
        [(intern!(py, "_trace_hook"), "settrace"), (intern!(py, "_profile_hook"), "setprofile")];
    let (Some(globals), installed) = (globals(py)?, thread_dict(py)?) else { return Ok(()) };
    for (name, setter) in hooks {
        let hook = |dict: &Bound<'_, PyDict>| -> PyResult<_> {
            Ok(dict.get_item(name)?.map_or_else(|| py.None(), Bound::unbind))
        };
        let update = || {
            let wanted = hook(globals)?;
            if !wanted.is_none(py) {
                // Threads that come later need this hook too.
                dict_alarm::ring();
            }
            // The comparison is with the last hook, not with `sys.gettrace()`. A tracer may have
            // replaced itself, as coverage.py's does.
            if !wanted.is(&hook(&installed)?) {
                installed.set_item(name, &wanted)?;
                py.import("sys")?.call_method1(setter, (wanted,))?;
            }
            PyResult::Ok(())
        };
        update().or_error(py)?;
    }
    Ok(())
}

/// The globals of `threading`, or else `None` and an alarm for the next import. Importing the
/// module here would make it take this thread for the main one.
fn globals(py: Python<'_>) -> Result<Option<&Bound<'_, PyDict>>> {
    if GLOBALS.get(py).is_none() {
        let modules = py.import("sys").and_then(|sys| sys.getattr("modules")).or_error(py)?;
        dict_alarm::set(modules.cast().or_error(py)?);
        if let Some(module) = loaded_module(py, "threading")? {
            let globals = module.cast_into::<PyModule>().or_error(py)?.dict();
            GLOBALS.get_or_init(py, || globals.unbind());
        }
        // Another thread may have found the module while this one set the alarm above.
        GLOBALS.get(py).inspect(|globals| dict_alarm::set(globals.bind(py)));
    }
    Ok(GLOBALS.get(py).map(|globals| globals.bind(py)))
}
