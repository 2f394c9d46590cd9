//! The object behind maps and dicts.
//!
//! The ABI has no layout for maps, so this is a plain object with a table of C functions, through
//! which every copy of dlbridge reaches the hash table of the copy that made it.
#![allow(unsafe_code)]

use std::hash::RandomState;

use dlbridge_abi::call::type_index;
use hashlink::LinkedHashMap;

use super::key::Key;
use super::nesting::{drop_values, info_around, mutable};
use crate::object::{Object, ObjectInfo, Role};
use crate::sys::lock::SpinLock;
use crate::{Map, Result, Value};

type Table = LinkedHashMap<Key, Value, RandomState>;

/// Functions that return `bool` say whether the key was there.
#[repr(C)]
pub(super) struct Operations {
    pub len: extern "C" fn(&Map) -> usize,
    pub get: extern "C" fn(&Map, key: &Value, found: &mut Value) -> bool,
    /// Stores `value` under the key, and leaves any old value in `value`. With `keep_old`, a key
    /// that is already there is left alone.
    pub insert: extern "C" fn(&Map, key: &Value, value: &mut Value, keep_old: bool) -> bool,
    pub remove: extern "C" fn(&Map, key: &Value, removed: &mut Value) -> bool,
    /// Fills `room` with keys and values if they all fit, and returns how many entries there are.
    pub entries: unsafe extern "C" fn(&Map, room: *mut [Value; 2], capacity: usize) -> usize,
}

#[repr(C)]
pub(crate) struct MapHead {
    operations: &'static Operations,
    lock: SpinLock,
}

/// The entries of a map, in the order of insertion.
pub(crate) struct MapTable(Table);

static OPERATIONS: Operations = Operations { len, get, insert, remove, entries };

const fn info_for(role: Role) -> ObjectInfo {
    ObjectInfo { role, ..ObjectInfo::plain(type_index::OBJECT) }
}

impl Map {
    pub(super) fn frozen(entries: Vec<(Value, Value)>) -> Result<Self> {
        let values = entries.iter().flat_map(|(key, value)| [key, value]);
        Ok(Self::build(info_around(info_for(Role::MAP), values)?, entries))
    }

    pub(super) fn mutable() -> Self {
        Self::build(mutable(info_for(Role::DICT)), Vec::new())
    }

    fn build(info: ObjectInfo, entries: Vec<(Value, Value)>) -> Self {
        let mut table = Table::with_capacity_and_hasher(entries.len(), RandomState::new());
        for (key, value) in entries {
            table.replace(Key(key), value);
        }
        let head = MapHead { operations: &OPERATIONS, lock: SpinLock::new() };
        Self(Object::new(info, head, MapTable(table).into()))
    }

    /// A map of `libtvm_ffi` has a type index of its own, and no head.
    fn head(&self) -> Option<&MapHead> {
        self.0.downcast()
    }

    pub(super) fn operations(&self) -> Option<&Operations> {
        self.head().map(|head| head.operations)
    }

    pub(super) fn spin_lock(&self) -> &SpinLock {
        &self.head().expect("only a dict of ours is asked for its lock").lock
    }

    /// The entries as they are now, in the order of insertion.
    pub fn entries(&self) -> Vec<(Value, Value)> {
        let Some(operations) = self.operations() else {
            return crate::tvm::foreign_map::entries(&self.0).unwrap_or_default();
        };
        let mut room = Vec::<[Value; 2]>::new();
        loop {
            // SAFETY: the vector is empty and has room for `capacity` entries.
            let count = unsafe { (operations.entries)(self, room.as_mut_ptr(), room.capacity()) };
            if count <= room.capacity() {
                // SAFETY: they fitted, so they were written.
                unsafe { room.set_len(count) };
                return room.into_iter().map(Into::into).collect();
            }
            room.reserve(count);
        }
    }
}

/// Runs `section` under the lock. It must not drop the last reference to a value.
fn locked<R>(map: &Map, section: impl FnOnce(&mut Table) -> R) -> R {
    let (head, table) =
        map.0.downcast_local::<MapHead>().expect("only this copy's maps have its operations");
    // SAFETY: the lock makes this the only reference.
    head.lock.with(|| section(unsafe { &mut (*table.get()).0 }))
}

extern "C" fn len(map: &Map) -> usize {
    locked(map, |table| table.len())
}

extern "C" fn get(map: &Map, key: &Value, found: &mut Value) -> bool {
    let key = Key(key.clone());
    locked(map, |table| table.get(&key).cloned()).map(|value| *found = value).is_some()
}

extern "C" fn insert(map: &Map, key: &Value, value: &mut Value, keep_old: bool) -> bool {
    let key = Key(key.clone());
    locked(map, |table| match table.get_mut(&key) {
        Some(_) if keep_old => true,
        Some(old) => {
            std::mem::swap(old, value);
            true
        }
        None => table.insert(key, std::mem::take(value)).is_some(),
    })
}

extern "C" fn remove(map: &Map, key: &Value, removed: &mut Value) -> bool {
    let key = Key(key.clone());
    locked(map, |table| table.remove_entry(&key)).map(|(_, value)| *removed = value).is_some()
}

unsafe extern "C" fn entries(map: &Map, room: *mut [Value; 2], capacity: usize) -> usize {
    locked(map, |table| {
        if table.len() <= capacity {
            for (index, (key, value)) in table.iter().enumerate() {
                // SAFETY: the caller has room for `capacity` entries.
                unsafe { room.add(index).write([key.0.clone(), value.clone()]) };
            }
        }
        table.len()
    })
}

impl Drop for MapTable {
    fn drop(&mut self) {
        drop_values(self.0.drain().flat_map(|(key, value)| [key.0, value]));
    }
}
