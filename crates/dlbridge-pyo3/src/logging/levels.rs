//! A copy of the loggers' levels, which threads without the GIL can read.
//!
//! `logging` announces no change of level, but it clears each logger's private cache then. An
//! object in the root's cache is thus freed at every change, and its destructor renews the copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::state;
use crate::Obj;
use crate::cpython::{OrError, loaded_module, sparing_exception};
use crate::error::Fallback;
use crate::runtime::{is_exiting, with_python_even_at_exit};

pub(super) struct Levels {
    /// The level of each logger that has its own. The root's name is empty.
    own: BTreeMap<String, i64>,
    /// What `logging.disable` was given.
    disabled_up_to: i64,
}

impl Levels {
    /// Admits everything, which leaves the decision to `logging` itself.
    pub const UNKNOWN: Self = Self { own: BTreeMap::new(), disabled_up_to: 0 };

    pub fn admit(&self, logger: &str, level: u8) -> bool {
        let lineage = std::iter::successors(Some(logger), |name| Some(name.rsplit_once('.')?.0));
        let lowest = lineage.chain([""]).find_map(|name| self.own.get(name));
        i64::from(level) > self.disabled_up_to && lowest.is_none_or(|&it| i64::from(level) >= it)
    }

    fn read(root: &Obj<'_>) -> PyResult<Self> {
        let manager = root.getattr("manager")?;
        let mut own = BTreeMap::from([(String::new(), root.getattr("level")?.extract()?)]);
        for (name, logger) in manager.getattr("loggerDict")?.cast::<PyDict>()?.copy()? {
            // An entry that only holds a place in the tree has no level.
            if let Some(level) = logger.getattr_opt("level")?
                && level.is_truthy()?
            {
                own.insert(name.extract()?, level.extract()?);
            }
        }
        Ok(Self { own, disabled_up_to: manager.getattr("disable")?.extract()? })
    }
}

/// Copies the levels now, and after every change.
pub(super) fn watch(py: Python<'_>) -> Result<()> {
    let Some(logging) = loaded_module(py, "logging")? else { return Ok(()) };
    let read = || {
        let root = logging.getattr("root")?;
        let watcher = Bound::new(py, Watcher { is_stored: AtomicBool::new(false) })?;
        root.getattr("_cache")?.cast::<PyDict>()?.set_item(&watcher, true)?;
        watcher.get().is_stored.store(true, Ordering::Relaxed);
        Levels::read(&root)
    };
    // If `logging` has changed its insides, events are only filtered later.
    let levels = read().or_error(py).ok_for_now(py).unwrap_or(Levels::UNKNOWN);
    let subscribers = {
        let mut state = state();
        state.levels = levels;
        state.subscribers.clone()
    };
    subscribers.into_iter().for_each(|forget_levels| forget_levels());
    Ok(())
}

#[pyclass(frozen, module = "dlbridge")]
struct Watcher {
    /// One that could not be stored must not try again, which would never end.
    is_stored: AtomicBool,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if *self.is_stored.get_mut() && !is_exiting() {
            let renew = |py: Python<'_>| sparing_exception(py, || watch(py).ok_for_now(py));
            let _ = with_python_even_at_exit(renew);
        }
    }
}
