//! Makes type-erased values.

use std::path::Path;
use std::time::Duration;

use super::{IntoValue, Items, Sink};
use crate::function::{MoveSlot, Packed, Request};
use crate::future::ItemStream;
use crate::object::{Object, Role};
use crate::{Array, Function, Map, Result, TensorRef, Value, ValueRef};

/// The [`Sink`] for type-erased values. A reference that lasts for `'a` is borrowed, without
/// raising the object's reference count.
#[derive(Clone, Copy)]
pub struct Packer<'a> {
    /// The function that the values are the arguments of.
    callee: Option<&'a Function>,
    has_builtins: bool,
}

impl<'a> Packer<'a> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { callee: None, has_builtins: false }
    }

    #[inline]
    pub(crate) fn for_call(callee: &'a Function, request: Request) -> Self {
        Self { callee: Some(callee), has_builtins: request.has_builtins() }
    }

    #[inline]
    fn calls_host(self) -> bool {
        self.callee.is_some_and(Function::calls_host)
    }

    /// Whether the callee makes the host's own objects of the arrays that stand for them. It does
    /// that when it runs, so that packing needs no lock of the host.
    fn makes_builtins(self) -> bool {
        let is_recent = |callee: &Function| callee.as_object().revision() > Some(0);
        self.has_builtins && self.calls_host() && self.callee.is_some_and(is_recent)
    }

    /// `plain`, which is the call ABI's form of something that it has no type for.
    fn or_builtin(self, role: Role, plain: Packed<'a>) -> Result<Packed<'a>> {
        if !self.makes_builtins() {
            return Ok(plain);
        }
        self.owned(Array::with_role(role, std::iter::once(plain.into_value()))?.into())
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

    #[inline]
    fn guarded(self, tensor: &TensorRef) -> Result<Option<Packed<'a>>> {
        // Without builtins the tensor goes as itself, so only a framework's count can show a write.
        let can_guard = self.has_builtins || tensor.has_counted_writes();
        if !can_guard || !self.calls_host() || tensor.is_lent() {
            return Ok(None);
        }
        self.owned(tensor.share()?.to_viewed()?.into()).map(Some)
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
        let plain = match path.to_str() {
            Some(text) => self.str(text),
            None => self.bytes(path.as_os_str().as_encoded_bytes()),
        };
        self.or_builtin(Role::PATH, plain?)
    }

    fn duration(self, duration: Duration) -> Result<Packed<'a>> {
        self.or_builtin(Role::TIME_SPAN, self.owned(duration.as_secs_f64().into())?)
    }

    fn list(self, items: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        self.owned(Array::from_values(items.map(|item| item?.into_value()))?.into())
    }

    fn set(self, members: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        let role = if self.makes_builtins() { Role::SET } else { Role::PLAIN };
        self.owned(Array::with_role(role, members.map(|member| member?.into_value()))?.into())
    }

    fn items<T: IntoValue + Send + 'static>(self, items: Items<T>) -> Result<Packed<'a>> {
        self.owned(items.into_function().into())
    }

    fn async_items<T: IntoValue + Send + 'static>(
        self,
        items: ItemStream<T>,
    ) -> Result<Packed<'a>> {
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
