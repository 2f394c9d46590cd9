//! The registry of `libtvm_ffi`, which mirrors ours and adds its own functions.

use super::api::{Api, call, exclusively};
use crate::process::shared::shared;
use crate::{Function, Result};

pub(crate) fn global_function(name: &str) -> Option<Function> {
    let api = Api::find()?;
    exclusively(|| api.global(name))
}

/// Registers `function` as `name`, and returns the function that it replaces.
pub(crate) fn replace_global(name: &str, function: &Function) -> Option<Function> {
    let api = Api::find()?;
    exclusively(|| {
        let old = api.global(name);
        api.set_global(name, function);
        old
    })
}

/// Unregisters `name`, and returns the function that was registered under it.
pub(crate) fn remove_global(name: &str) -> Option<Function> {
    let (api, remove) = (Api::find()?, global_function("ffi.FunctionRemoveGlobal")?);
    exclusively(|| api.global(name).inspect(|_| drop(call::<()>(&remove, (name,)))))
}

pub(crate) fn global_names() -> Result<Vec<String>> {
    let Some(list) = global_function("ffi.FunctionListGlobalNamesFunctor") else {
        return Ok(Vec::new());
    };
    // The returned function holds a snapshot of the names. It gives the name at an index, or the
    // number of names for a negative index.
    let name_at: Function = exclusively(|| call(&list, ()))?;
    (0..call::<i64>(&name_at, (-1,))?).map(|index| call(&name_at, (index,))).collect()
}

/// Registers our global functions with the library, which may have been loaded after they were
/// registered here. A name that the library already has is left alone.
pub(super) fn publish_all(api: &Api) {
    for (name, function) in (shared().globals)().entries() {
        if let (Ok(name), Ok(function)) = (name.get::<String>(), function.get()) {
            exclusively(|| api.global(&name).is_none().then(|| api.set_global(&name, &function)));
        }
    }
}
