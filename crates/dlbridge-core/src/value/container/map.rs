//! Immutable maps and mutable dicts.

use std::fmt;

use dlbridge_abi::call::type_index;

use super::nesting::{insert_checked, prepare_insert};
use crate::convert::{hint_kinds as kinds, object_into_value};
use crate::object::{Object, Role};
use crate::sys::lock::SpinLock;
use crate::tvm::foreign_map;
use crate::{FromValue, IntoValue, Result, Value};

/// An immutable map of values, in the order of insertion. Cloning shares it.
///
/// Python sees a `dlbridge.Map`, and Python's dicts arrive as this. Numbers, text and arrays of
/// them are equal as keys when their contents are; other keys are compared by identity.
///
/// ```
/// let map = dlbridge::Map::new([("rate", 0.5)])?;
/// assert_eq!(map.get::<f64>("rate")?, Some(0.5));
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct Map(pub(super) Object);

impl Map {
    pub(crate) fn as_object(&self) -> &Object {
        &self.0
    }

    /// A map of `entries`. If a key appears twice, the last value is kept.
    pub fn new(
        entries: impl IntoIterator<Item = (impl IntoValue, impl IntoValue)>,
    ) -> Result<Self> {
        let owned = |(key, value)| Ok((Value::new(key)?, Value::new(value)?));
        Self::from_values(entries.into_iter().map(owned))
    }

    /// How many entries there are.
    ///
    /// # Panics
    /// If the map is one of `libtvm_ffi`, and that library fails.
    pub fn len(&self) -> usize {
        self.try_len().expect("the map cannot be read")
    }

    #[doc(hidden)]
    pub fn try_len(&self) -> Result<usize> {
        match self.operations() {
            Some(operations) => Ok((operations.len)(self)),
            None => foreign_map::len(&self.0),
        }
    }

    /// The entries as they are now, in the order of insertion.
    ///
    /// # Panics
    /// If there is no memory for them, or the map is one of `libtvm_ffi` and that library fails.
    /// [`Map::try_entries`] returns the error instead.
    pub fn entries(&self) -> Vec<(Value, Value)> {
        self.try_entries().expect("the map cannot be read")
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The value of `key` as a `T`, or `None` if there is no such key.
    pub fn get<T: for<'a> FromValue<'a>>(&self, key: impl IntoValue) -> Result<Option<T>> {
        self.lookup(&Value::new(key)?)?.map(|value| value.get()).transpose()
    }

    pub(crate) fn lookup(&self, key: &Value) -> Result<Option<Value>> {
        let Some(operations) = self.operations() else {
            return foreign_map::get(&self.0, key);
        };
        let mut found = Value::NONE;
        Ok((operations.get)(self, key, &mut found).then_some(found))
    }

    /// The same object as a dict, if it is one.
    #[doc(hidden)]
    pub fn as_dict(&self) -> Option<Dict> {
        let is_dict = self.0.role() == Some(Role::DICT) || self.0.type_index() == type_index::DICT;
        is_dict.then(|| Dict(self.clone()))
    }
}

/// A mutable map of values that Rust and Python share. Each method is atomic.
///
/// Python sees a `dlbridge.Dict`. Keys compare as in a [`Map`]. A dict cannot come to hold itself.
///
/// ```
/// let dict = dlbridge::Dict::new();
/// dict.clone().insert("steps", 3)?;
/// assert_eq!(dict.get::<u32>("steps")?, Some(3));
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone, Debug)]
pub struct Dict(Map);

impl Dict {
    pub(crate) fn as_object(&self) -> &Object {
        &self.0.0
    }

    /// An empty dict.
    pub fn new() -> Self {
        Self(Map::mutable())
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The value of `key` as a `T`, or `None` if there is no such key.
    pub fn get<T: for<'a> FromValue<'a>>(&self, key: impl IntoValue) -> Result<Option<T>> {
        self.0.get(key)
    }

    /// The entries as they are now, in the order of insertion.
    ///
    /// # Panics
    /// As [`Map::entries`] does.
    pub fn entries(&self) -> Vec<(Value, Value)> {
        self.0.entries()
    }

    /// Like [`Dict::entries`], but returns its error.
    pub fn try_entries(&self) -> Result<Vec<(Value, Value)>> {
        self.0.try_entries()
    }

    /// Sets the value of `key`, and returns the old one.
    pub fn insert(&self, key: impl IntoValue, value: impl IntoValue) -> Result<Option<Value>> {
        let (map, key, value) = (&self.0, Value::new(key)?, Value::new(value)?);
        let mut entry = [prepare_insert(&map.0, key)?, prepare_insert(&map.0, value)?];
        if let Some(error) = map.additions().and_then(|it| (it.reserve)(map)) {
            return Err(error);
        }
        insert_checked(&map.0, &mut entry, |[key, value]| match map.operations() {
            Some(it) => Ok((it.insert)(map, key, value, false).then(|| std::mem::take(value))),
            None => foreign_map::insert(&map.0, key, value),
        })
    }

    /// Adds an entry to a dict of ours unless the key is there, and says whether it did. It skips
    /// `prepare_insert`, so neither the key nor the value may be a container or a tensor.
    pub(crate) fn insert_new(&self, key: &Value, value: &Value) -> bool {
        self.0.operations().is_some_and(|it| !(it.insert)(&self.0, key, &mut value.clone(), true))
    }

    /// Removes `key`, and returns its value.
    pub fn remove(&self, key: impl IntoValue) -> Result<Option<Value>> {
        let (key, mut removed) = (Value::new(key)?, Value::NONE);
        let Some(operations) = self.0.operations() else {
            return foreign_map::remove(&self.0.0, &key);
        };
        Ok((operations.remove)(&self.0, &key, &mut removed).then_some(removed))
    }

    /// Removes the entry that was inserted last, and returns it.
    #[doc(hidden)]
    pub fn pop(&self) -> Result<Option<(Value, Value)>> {
        if let Some(additions) = self.0.additions() {
            let mut entry = [Value::NONE; 2];
            return Ok((additions.pop)(&self.0, &mut entry).then(|| entry.into()));
        }
        while let Some((key, _)) = self.try_entries()?.pop() {
            // Another thread may have removed the entry meanwhile.
            if let Some(value) = self.remove(&key)? {
                return Ok(Some((key, value)));
            }
        }
        Ok(None)
    }

    pub(crate) fn lock(&self) -> &SpinLock {
        self.0.spin_lock()
    }
}

impl Default for Dict {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Map> for Value {
    fn from(map: Map) -> Self {
        map.0.into()
    }
}

impl From<Dict> for Value {
    fn from(dict: Dict) -> Self {
        dict.0.into()
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.try_entries() {
            Ok(entries) => f.debug_map().entries(entries).finish(),
            Err(error) => write!(f, "<a map that cannot be read: {error}>"),
        }
    }
}

object_into_value!([] Map => kinds::SHARED_MAP.hint(), |map| map.0);
object_into_value!([] Dict => kinds::SHARED_DICT.hint(), |dict| dict.0.0);
