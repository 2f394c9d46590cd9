//! Immutable arrays and mutable lists.

use std::fmt;
use std::ops::{Deref, Range};

use super::buffer::Buffer;
use super::nesting::{insert_checked, prepare_insert};
use crate::convert::{hint_kinds as kinds, object_into_value};
use crate::error::memory;
use crate::object::{Object, Role};
use crate::{Error, FromValue, IntoValue, Result, Value};

/// An immutable sequence of values, which dereferences to a slice. Cloning shares it.
///
/// Python sees a `dlbridge.Array`, and Python's lists and tuples arrive as this.
///
/// ```
/// let array = dlbridge::Array::new(["a", "b"])?;
/// assert_eq!((array.len(), array[1].get::<String>()?), (2, "b".into()));
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct Array(pub(super) Object);

impl Array {
    pub(crate) fn as_object(&self) -> &Object {
        &self.0
    }

    /// An array of `items`.
    pub fn new(items: impl IntoIterator<Item: IntoValue>) -> Result<Self> {
        Self::from_values(items.into_iter().map(Value::new))
    }

    pub(crate) fn from_values(values: impl Iterator<Item = Result<Value>>) -> Result<Self> {
        Self::with_role(Role::PLAIN, values)
    }

    /// An array whose role says what it stands for.
    #[doc(hidden)]
    pub fn with_role(role: Role, values: impl Iterator<Item = Result<Value>>) -> Result<Self> {
        Self::from_buffer(Buffer::collect(values)?, role)
    }

    /// The role that the array was made with. Another library's array is plain.
    #[doc(hidden)]
    pub fn role(&self) -> Role {
        self.0.role().unwrap_or(Role::PLAIN)
    }
}

impl Deref for Array {
    type Target = [Value];

    #[inline]
    fn deref(&self) -> &[Value] {
        self.buffer().as_slice()
    }
}

/// A mutable sequence of values that Rust and Python share. Each method is atomic.
///
/// Python sees a `dlbridge.List`. A list cannot come to hold itself.
///
/// ```
/// use dlbridge::{List, Result};
///
/// let list = List::new();
/// list.clone().push("shared")?;
/// assert_eq!(list.get::<String>(0)?.as_deref(), Some("shared"));
/// # Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct List(pub(super) Object);

fn out_of_range(index: usize) -> Error {
    Error::new("IndexError", format!("list index {index} is out of range"))
}

impl List {
    pub(crate) fn as_object(&self) -> &Object {
        &self.0
    }

    /// An empty list.
    pub fn new() -> Self {
        Self::from_buffer(Buffer::new())
    }

    /// How many elements there are.
    pub fn len(&self) -> usize {
        self.locked(|buffer| buffer.as_slice().len())
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The element at `index` as a `T`, or `None` past the end.
    pub fn get<T: for<'a> FromValue<'a>>(&self, index: usize) -> Result<Option<T>> {
        self.value_at(index).map(|value| value.get()).transpose()
    }

    pub(crate) fn value_at(&self, index: usize) -> Option<Value> {
        self.locked(|buffer| buffer.as_slice().get(index).cloned())
    }

    fn prepare_insert(&self, value: impl IntoValue) -> Result<Value> {
        prepare_insert(&self.0, Value::new(value)?)
    }

    /// Replaces the element at `index`, and returns the old one.
    pub fn set(&self, index: usize, value: impl IntoValue) -> Result<Value> {
        insert_checked(&self.0, &mut [self.prepare_insert(value)?], |[value]| {
            self.locked(|buffer| {
                let old =
                    buffer.as_mut_slice().get_mut(index).ok_or_else(|| out_of_range(index))?;
                Ok(std::mem::replace(old, std::mem::take(value)))
            })
        })
    }

    /// Appends an element.
    pub fn push(&self, value: impl IntoValue) -> Result<()> {
        self.insert(usize::MAX, value)
    }

    /// Puts an element before `index`, or at the end if that is past it.
    pub fn insert(&self, index: usize, value: impl IntoValue) -> Result<()> {
        insert_checked(&self.0, &mut [self.prepare_insert(value)?], |[value]| {
            self.locked(|buffer| {
                buffer.reserve(1)?;
                buffer.insert(index.min(buffer.as_slice().len()), std::mem::take(value));
                Ok(())
            })
        })
    }

    /// Removes the element at `index`, and returns it.
    pub fn remove(&self, index: usize) -> Result<Value> {
        self.locked(|buffer| buffer.remove(index)).ok_or_else(|| out_of_range(index))
    }

    /// Removes the last element, and returns it.
    pub fn pop(&self) -> Option<Value> {
        self.locked(|buffer| buffer.remove(buffer.as_slice().len().checked_sub(1)?))
    }

    /// Replaces all elements at once.
    pub fn assign(&self, items: impl IntoIterator<Item: IntoValue>) -> Result<()> {
        self.splice(0..usize::MAX, items).map(drop)
    }

    /// Replaces the elements in `range`, which is cut to fit, and returns a list of the old ones.
    #[doc(hidden)]
    pub fn splice(
        &self,
        range: Range<usize>,
        items: impl IntoIterator<Item: IntoValue>,
    ) -> Result<Self> {
        let mut other = Buffer::collect(items.into_iter().map(|item| self.prepare_insert(item)))?;
        insert_checked(&self.0, &mut other, |other| self.locked(|own| own.exchange(range, other)))?;
        Ok(Self::from_buffer(other))
    }

    /// The elements as they are now.
    pub fn to_vec(&self) -> Vec<Value> {
        self.locked(|buffer| buffer.as_slice().to_vec())
    }

    /// Like [`List::to_vec`], but fails if there is no memory.
    #[doc(hidden)]
    pub fn try_to_vec(&self) -> Result<Vec<Value>> {
        self.locked(|buffer| memory::copy(buffer.as_slice()))
    }

    pub(crate) fn to_array(&self) -> Result<Array> {
        Array::new(self.try_to_vec()?)
    }
}

impl Default for List {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        array.0.into()
    }
}

impl From<List> for Value {
    fn from(list: List) -> Self {
        list.0.into()
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_vec().fmt(f)
    }
}

object_into_value!([] Array => kinds::SHARED_ARRAY.hint(), |array| array.0);
object_into_value!([] List => kinds::SHARED_LIST.hint(), |list| list.0);
