//! Makes type-erased values.

use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use super::{IntoValue, Items, Sink};
use crate::function::{MoveSlot, Packed};
use crate::object::{Object, Role};
use crate::{Array, Map, Result, TensorRef, Value, ValueRef};

/// The [`Sink`] for type-erased values. A reference that lasts for `'a` is borrowed, without
/// raising the object's reference count.
#[derive(Clone, Copy)]
pub(crate) struct Packer<'a>(PhantomData<&'a ()>);

impl Packer<'_> {
    #[inline]
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

impl crate::convert::sealed::Converter for Packer<'_> {}

impl<'a> Sink<'a> for Packer<'a> {
    type Output = Packed<'a>;

    #[inline]
    fn owned(self, value: Value) -> Result<Packed<'a>> {
        Ok(Packed::Owned(value))
    }

    #[inline]
    fn borrowed(self, value: &'a ValueRef) -> Result<Packed<'a>> {
        Ok(Packed::value(value))
    }

    #[inline]
    fn object(self, object: &'a Object) -> Result<Packed<'a>> {
        Ok(Packed::object(object))
    }

    fn tensor(self, tensor: &'a TensorRef) -> Result<Packed<'a>> {
        if tensor.is_lent() {
            Ok(Packed::lent_tensor(tensor))
        } else {
            self.owned(tensor.share()?.into())
        }
    }

    fn moved(self, value: Value) -> Result<Packed<'a>> {
        Ok(value
            .into_object()
            .map_or_else(Packed::Owned, |object| Packed::Moved(MoveSlot::new(object))))
    }

    fn str(self, text: &str) -> Result<Packed<'a>> {
        self.owned(Value::text(text)?)
    }

    fn bytes(self, bytes: &[u8]) -> Result<Packed<'a>> {
        self.owned(Value::bytes(bytes)?)
    }

    fn path(self, path: &Path) -> Result<Packed<'a>> {
        match path.to_str() {
            Some(text) => self.str(text),
            None => self.bytes(path.as_os_str().as_encoded_bytes()),
        }
    }

    fn duration(self, duration: Duration) -> Result<Packed<'a>> {
        self.owned(duration.as_secs_f64().into())
    }

    fn list(self, items: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        self.owned(Array::from_values(items.map(|item| item?.into_value()))?.into())
    }

    fn set(self, members: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        self.list(members)
    }

    fn items<T: IntoValue + Send + 'static>(self, items: Items<T>) -> Result<Packed<'a>> {
        self.owned(items.into_function().into())
    }

    fn tuple<const N: usize>(self, items: [Packed<'a>; N]) -> Result<Packed<'a>> {
        self.owned(Array::with_role(Role::TUPLE, items.into_iter().map(Packed::into_value))?.into())
    }

    fn map(self, entries: impl Iterator<Item = Result<[Packed<'a>; 2]>>) -> Result<Packed<'a>> {
        let owned = |[key, value]: [Packed<'a>; 2]| Ok((key.into_value()?, value.into_value()?));
        self.owned(Map::from_values(entries.map(|entry| owned(entry?)))?.into())
    }
}
