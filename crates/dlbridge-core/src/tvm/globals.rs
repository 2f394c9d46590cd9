//! The registry of `libtvm_ffi`, which mirrors ours and adds its own functions.

use super::api::{Api, call, exclusively};
use crate::process::shared::shared;
use crate::{Function, Result};

pub(crate) fn global_function(name: &str) -> Option<Function> {
    let api = Api::find()?;
    exclusively(|| api.global(name))
}

/// Sets `name`, and returns what had it.
pub(crate) fn replace_global(name: &str, function: &Function) -> Option<Function> {
    let api = Api::find()?;
    exclusively(|| {
        let old = api.global(name);
        api.set_global(name, function);
        old
    })
}

/// Unregisters `name`, and returns what had it.
pub(crate) fn remove_global(name: &str) -> Option<Function> {
    let (api, remove) = (Api::find()?, global_function("ffi.FunctionRemoveGlobal")?);
    exclusively(|| api.global(name).inspect(|_| drop(call::<()>(&remove, (name,)))))
}

pub(crate) fn global_names() -> Result<Vec<String>> {
    let Some(list) = global_function("ffi.FunctionListGlobalNamesFunctor") else {
        return Ok(Vec::new());
    };
    // The functor has a snapshot. It gives its length for a negative index.
    let name_at: Function = exclusively(|| call(&list, ()))?;
    (0..call::<i64>(&name_at, (-1,))?).map(|index| call(&name_at, (index,))).collect()
}

/// Gives the library the functions that were registered before it came, but replaces none.
pub(super) fn publish_all(api: &Api) {
    for (name, function) in (shared().globals)().entries() {
        if let (Ok(name), Ok(function)) = (name.get::<String>(), function.get()) {
            exclusively(|| api.global(&name).is_none().then(|| api.set_global(&name, &function)));
        }
    }
}
