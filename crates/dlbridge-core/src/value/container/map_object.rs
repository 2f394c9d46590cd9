//! The object behind maps and dicts.
//!
//! The ABI has no layout for maps, so this is a plain object with a table of C functions, through
//! which every copy of dlbridge reaches the hash table of the copy that made it.
#![allow(unsafe_code)]

use std::hash::RandomState;

use dlbridge_abi::call::type_index;
use hashlink::LinkedHashMap;
use hashlink::linked_hash_map::Entry::{Occupied, Vacant};

use super::cursor::Unvisited;
use super::fork::with_lock;
use super::key::Key;
use super::nesting::{drop_values, info_around, mutable};
use crate::error::memory;
use crate::object::{Object, ObjectInfo, Role};
use crate::sys::lock::SpinLock;
use crate::{Error, Map, Result, Value};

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
    // The rest is there from revision 1 on; see `Map::additions`.
    /// Fails unless there is memory for one more entry.
    pub reserve: extern "C" fn(&Map) -> Option<Error>,
    /// Removes the entry that was inserted last, and says whether there was one.
    pub pop: extern "C" fn(&Map, removed: &mut [Value; 2]) -> bool,
    /// Overwrites `room` with the first unvisited keys that fit, and returns how many did.
    keys: unsafe extern "C" fn(&Map, &mut Unvisited, room: *mut Value, capacity: usize) -> usize,
}

impl Operations {
    /// Replaces the first of `room`, which must all be `None`, and returns how many it replaced.
    pub fn fill_with_keys(
        &self,
        map: &Map,
        unvisited: &mut Unvisited,
        room: &mut [Value],
    ) -> usize {
        // SAFETY: the slice has room for that many values.
        unsafe { (self.keys)(map, unvisited, room.as_mut_ptr(), room.len()) }
    }
}

#[repr(C)]
pub(crate) struct MapHead {
    operations: &'static Operations,
    lock: SpinLock,
}

/// The entries of a map, in the order of insertion.
#[derive(Default)]
pub(crate) struct MapTable {
    entries: LinkedHashMap<Key, Entry, RandomState>,
    /// How many keys have ever been inserted.
    inserted: u64,
}

struct Entry {
    /// How many keys were inserted before this one.
    number: u64,
    value: Value,
}

impl MapTable {
    fn reserve(&mut self, more: usize) -> Result<()> {
        // The hash table holds pointers, and may be more than twice as large as it must be.
        if self.entries.capacity() - self.entries.len() < more {
            memory::make_room_for::<[usize; 3]>(self.entries.len().saturating_add(more))?;
            self.entries.reserve(more);
        }
        memory::pace(self.inserted as usize)
    }

    /// Does what [`Operations::insert`] says.
    fn insert(&mut self, key: &Value, value: &mut Value, keep_old: bool) -> bool {
        match self.entries.entry(Key(key.clone())) {
            Occupied(_) if keep_old => {}
            Occupied(mut old) => std::mem::swap(&mut old.get_mut().value, value),
            Vacant(place) => {
                place.insert(Entry { number: self.inserted, value: std::mem::take(value) });
                self.inserted += 1;
                return false;
            }
        }
        true
    }
}

static OPERATIONS: Operations =
    Operations { len, get, insert, remove, entries, reserve, pop, keys };

const fn info_for(role: Role) -> ObjectInfo {
    ObjectInfo { role, ..ObjectInfo::plain(type_index::OBJECT) }
}

impl Map {
    pub(crate) fn from_values(
        entries: impl Iterator<Item = Result<(Value, Value)>>,
    ) -> Result<Self> {
        let mut table = MapTable::default();
        table.reserve(entries.size_hint().0)?;
        for entry in entries {
            let (key, mut value) = entry?;
            table.reserve(1)?;
            table.insert(&key, &mut value, false);
        }
        let values = table.entries.iter().flat_map(|(key, entry)| [&key.0, &entry.value]);
        Ok(Self::build(info_around(info_for(Role::MAP), values)?, table))
    }

    pub(super) fn mutable() -> Self {
        Self::build(mutable(info_for(Role::DICT)), MapTable::default())
    }

    fn build(info: ObjectInfo, table: MapTable) -> Self {
        let head = MapHead { operations: &OPERATIONS, lock: SpinLock::new() };
        Self(Object::new(info, head, table.into()))
    }

    /// A map of `libtvm_ffi` has a type index of its own, and no head.
    fn head(&self) -> Option<&MapHead> {
        self.0.downcast()
    }

    pub(super) fn operations(&self) -> Option<&Operations> {
        self.head().map(|head| head.operations)
    }

    /// The operations, if they include those that revision 1 added.
    pub(super) fn additions(&self) -> Option<&Operations> {
        self.operations().filter(|_| self.0.revision() >= Some(1))
    }

    pub(super) fn spin_lock(&self) -> &SpinLock {
        &self.head().expect("only a dict of ours is asked for its lock").lock
    }

    /// Like [`Map::entries`], but returns its error.
    pub fn try_entries(&self) -> Result<Vec<(Value, Value)>> {
        let Some(operations) = self.operations() else {
            return crate::tvm::foreign_map::entries(&self.0);
        };
        let mut room = Vec::<[Value; 2]>::new();
        loop {
            // SAFETY: the vector is empty and has room for `capacity` entries.
            let count = unsafe { (operations.entries)(self, room.as_mut_ptr(), room.capacity()) };
            if count <= room.capacity() {
                // SAFETY: they fitted, so they were written.
                unsafe { room.set_len(count) };
                return Ok(room.into_iter().map(Into::into).collect());
            }
            room = memory::with_capacity(count)?;
        }
    }
}

/// Runs `section` under the lock. It must not drop the last reference to a value.
fn locked<R>(map: &Map, section: impl FnOnce(&mut MapTable) -> R) -> R {
    let (head, table) =
        map.0.downcast_local::<MapHead>().expect("only this copy's maps have its operations");
    // SAFETY: the lock makes this the only reference.
    with_lock(&head.lock, || section(unsafe { &mut *table.get() }))
}

extern "C" fn len(map: &Map) -> usize {
    locked(map, |table| table.entries.len())
}

extern "C" fn get(map: &Map, key: &Value, found: &mut Value) -> bool {
    let key = Key(key.clone());
    let value = locked(map, |table| table.entries.get(&key).map(|entry| entry.value.clone()));
    value.map(|value| *found = value).is_some()
}

extern "C" fn insert(map: &Map, key: &Value, value: &mut Value, keep_old: bool) -> bool {
    locked(map, |table| table.insert(key, value, keep_old))
}

extern "C" fn remove(map: &Map, key: &Value, removed: &mut Value) -> bool {
    let key = Key(key.clone());
    let entry = locked(map, |table| table.entries.remove_entry(&key));
    entry.map(|(_, entry)| *removed = entry.value).is_some()
}

unsafe extern "C" fn entries(map: &Map, room: *mut [Value; 2], capacity: usize) -> usize {
    locked(map, |table| {
        if table.entries.len() <= capacity {
            for (index, (key, entry)) in table.entries.iter().enumerate() {
                // SAFETY: the caller has room for `capacity` entries.
                unsafe { room.add(index).write([key.0.clone(), entry.value.clone()]) };
            }
        }
        table.entries.len()
    })
}

extern "C" fn reserve(map: &Map) -> Option<Error> {
    locked(map, |table| table.reserve(1)).err()
}

extern "C" fn pop(map: &Map, removed: &mut [Value; 2]) -> bool {
    let last = locked(map, |table| table.entries.pop_back());
    last.map(|(key, entry)| *removed = [key.0, entry.value]).is_some()
}

unsafe extern "C" fn keys(
    map: &Map,
    unvisited: &mut Unvisited,
    room: *mut Value,
    capacity: usize,
) -> usize {
    locked(map, |table| {
        unvisited.end = unvisited.end.min(table.inserted);
        let range = unvisited.range();
        let mut remaining = (table.entries.iter())
            .skip_while(|(_, entry)| entry.number < range.start)
            .take_while(|(_, entry)| entry.number < range.end);
        let mut count = 0;
        for (key, _) in remaining.by_ref().take(capacity) {
            // SAFETY: the caller has room for `capacity` keys.
            unsafe { room.add(count).write(key.0.clone()) };
            count += 1;
        }
        unvisited.first = remaining.next().map_or(range.end, |(_, entry)| entry.number);
        count
    })
}

impl Drop for MapTable {
    fn drop(&mut self) {
        drop_values(self.entries.drain().flat_map(|(key, entry)| [key.0, entry.value]));
    }
}
