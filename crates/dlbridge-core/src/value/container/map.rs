//! Immutable maps and mutable dicts.

use std::fmt;

use dlbridge_abi::call::type_index;

use super::nesting::prepare_insert;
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
    /// A map of `entries`. If a key appears twice, the last value is kept.
    pub fn new(
        entries: impl IntoIterator<Item = (impl IntoValue, impl IntoValue)>,
    ) -> Result<Self> {
        let owned = |(key, value)| Ok((Value::new(key)?, Value::new(value)?));
        Self::from_values(entries.into_iter().map(owned))
    }

    pub(crate) fn from_values(
        entries: impl Iterator<Item = Result<(Value, Value)>>,
    ) -> Result<Self> {
        Self::frozen(entries.collect::<Result<_>>()?)
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        match self.operations() {
            Some(operations) => (operations.len)(self),
            None => foreign_map::len(&self.0).unwrap_or(0),
        }
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The value of `key` as a `T`, or `None` if there is no such key.
    pub fn get<T: for<'a> FromValue<'a>>(&self, key: impl IntoValue) -> Result<Option<T>> {
        self.lookup(&Value::new(key)?).map(|value| value.get()).transpose()
    }

    pub(crate) fn lookup(&self, key: &Value) -> Option<Value> {
        let Some(operations) = self.operations() else {
            return foreign_map::get(&self.0, key).ok()?;
        };
        let mut found = Value::NONE;
        (operations.get)(self, key, &mut found).then_some(found)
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
    pub fn entries(&self) -> Vec<(Value, Value)> {
        self.0.entries()
    }

    /// Sets the value of `key`, and returns the old one.
    pub fn insert(&self, key: impl IntoValue, value: impl IntoValue) -> Result<Option<Value>> {
        let (key, value) = (Value::new(key)?, Value::new(value)?);
        let (key, mut value) = (prepare_insert(&self.0.0, key)?, prepare_insert(&self.0.0, value)?);
        let Some(operations) = self.0.operations() else {
            return foreign_map::insert(&self.0.0, &key, &value);
        };
        Ok((operations.insert)(&self.0, &key, &mut value, false).then_some(value))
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
        f.debug_map().entries(self.entries()).finish()
    }
}

object_into_value!([] Map => kinds::SHARED_MAP.hint(), |map| map.0);
object_into_value!([] Dict => kinds::SHARED_DICT.hint(), |dict| dict.0.0);
