//! The maps and dicts of `libtvm_ffi`, which only its global functions can reach.

use dlbridge_abi::call::type_index;

use super::api::{Api, call, exclusively};
use super::reflection::Type;
use crate::error::memory;
use crate::object::Object;
use crate::{Error, Function, Result, Value};

/// The global functions that operate on `ffi.Map`, or those that operate on `ffi.Dict`.
pub(super) struct MapFunctions {
    new: Function,
    size: Function,
    count: Function,
    get: Function,
    iterate: Function,
    set: Option<Function>,
    erase: Option<Function>,
}

impl MapFunctions {
    pub fn find(class: &str, global: impl Fn(&str) -> Option<Function>) -> Option<Self> {
        let find = |suffix: &str| global(&format!("ffi.{class}{suffix}"));
        Some(Self {
            new: find("")?,
            size: find("Size")?,
            count: find("Count")?,
            get: find("GetItem")?,
            iterate: find("ForwardIterFunctor")?,
            set: find("SetItem"),
            erase: find("Erase"),
        })
    }

    /// Makes a map or a dict from alternating keys and values.
    pub fn make(&self, flat: &[Value]) -> Result<Value> {
        call(&self.new, flat)
    }

    fn lookup(&self, map: &Value, key: &Value) -> Result<Option<Value>> {
        let is_there = call::<i64>(&self.count, (map, key))? != 0;
        is_there.then(|| call(&self.get, (map, key))).transpose()
    }

    fn entries(&self, map: &Value) -> Result<Vec<(Value, Value)>> {
        // The commands of the cursor, which must not be read past the end.
        const KEY: i32 = 0;
        const VALUE: i32 = 1;
        const ADVANCE: i32 = 2;
        let (size, cursor) = (call::<usize>(&self.size, (map,))?, call(&self.iterate, (map,))?);
        let next = |_| {
            let entry = (call(&cursor, (KEY,))?, call(&cursor, (VALUE,))?);
            call::<()>(&cursor, (ADVANCE,)).map(|()| entry)
        };
        memory::collect((0..size).map(next))
    }
}

fn with<R>(map: &Object, body: impl FnOnce(&MapFunctions, &Value) -> Result<R>) -> Result<R> {
    let (api, value) = (Api::require("a foreign map")?, Value::from(map.clone()));
    match &api.dict {
        Some(dict) if map.type_index() == type_index::DICT => exclusively(|| body(dict, &value)),
        _ => body(&api.map, &value),
    }
}

/// Refuses a key with its own hash or equality for a dict. A dict is used under the lock of
/// `exclusively`, where such code, which may be Python, must not run.
fn check_key(map: &Object, key: &Value) -> Result<()> {
    let class = key.as_object().filter(|_| map.type_index() == type_index::DICT).and_then(Type::of);
    match class.filter(|class| class.has_key_hooks()) {
        None => Ok(()),
        Some(class) => Err(Error::type_error(format!(
            "a {} has its own hash or equality, so it cannot be a key of a foreign dict here",
            class.key()
        ))),
    }
}

fn immutable() -> Error {
    Error::type_error("the map is immutable")
}

pub(crate) fn len(map: &Object) -> Result<usize> {
    with(map, |functions, map| call(&functions.size, (map,)))
}

pub(crate) fn get(map: &Object, key: &Value) -> Result<Option<Value>> {
    check_key(map, key)?;
    with(map, |functions, map| functions.lookup(map, key))
}

pub(crate) fn entries(map: &Object) -> Result<Vec<(Value, Value)>> {
    with(map, MapFunctions::entries)
}

/// Returns the old value, so that its last reference is not dropped under the lock.
pub(crate) fn insert(dict: &Object, key: &Value, value: &Value) -> Result<Option<Value>> {
    check_key(dict, key)?;
    with(dict, |functions, dict| {
        let old = functions.lookup(dict, key)?;
        call::<()>(functions.set.as_ref().ok_or_else(immutable)?, (dict, key, value)).map(|()| old)
    })
}

/// Returns the old value, as [`insert`] does.
pub(crate) fn remove(dict: &Object, key: &Value) -> Result<Option<Value>> {
    check_key(dict, key)?;
    with(dict, |functions, dict| {
        let old = functions.lookup(dict, key)?;
        call::<()>(functions.erase.as_ref().ok_or_else(immutable)?, (dict, key)).map(|()| old)
    })
}
