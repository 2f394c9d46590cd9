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
    /// The value is a result for the host, which makes its own objects of Rust's collections.
    is_for_host: bool,
}

impl<'a> Packer<'a> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { callee: None, has_builtins: false, is_for_host: false }
    }

    #[inline]
    pub(crate) fn for_host() -> Self {
        Self { is_for_host: true, ..Self::new() }
    }

    #[inline]
    pub(crate) fn for_call(callee: &'a Function, request: Request) -> Self {
        Self { callee: Some(callee), has_builtins: request.has_builtins(), ..Self::new() }
    }

    #[inline]
    fn calls_host(self) -> bool {
        self.callee.is_some_and(Function::calls_host)
    }

    /// Whether the callee makes the host's own objects of the arrays that stand for them. It does
    /// that when it runs, so that packing needs no lock of the host.
    fn makes_builtins(self) -> bool {
        let is_recent = |callee: &Function| callee.as_object().revision() > Some(0);
        self.is_for_host
            || (self.has_builtins && self.calls_host() && self.callee.is_some_and(is_recent))
    }

    fn array(
        self,
        role: Role,
        items: impl Iterator<Item = Result<Packed<'a>>>,
    ) -> Result<Packed<'a>> {
        self.owned(Array::with_role(role, items.map(|item| item?.into_value()))?.into())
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
        if self.makes_builtins() { self.array(Role::PATH, [plain].into_iter()) } else { plain }
    }

    fn duration(self, duration: Duration) -> Result<Packed<'a>> {
        if !self.makes_builtins() {
            return self.owned(duration.as_secs_f64().into());
        }
        let parts = [duration.as_secs(), duration.subsec_nanos().into()];
        self.array(Role::TIME_SPAN, parts.into_iter().map(|part| part.into_value(self)))
    }

    fn list(self, items: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        self.array(if self.is_for_host { Role::HOST_LIST } else { Role::PLAIN }, items)
    }

    fn set(self, members: impl Iterator<Item = Result<Packed<'a>>>) -> Result<Packed<'a>> {
        self.array(if self.makes_builtins() { Role::SET } else { Role::PLAIN }, members)
    }

    fn items<T: IntoValue + Send + 'static>(self, items: Items<T>) -> Result<Packed<'a>> {
        self.owned(items.into_function(self.makes_builtins()).into())
    }

    fn async_items<T: IntoValue + Send + 'static>(
        self,
        items: ItemStream<T>,
    ) -> Result<Packed<'a>> {
        self.owned(items.into_function(self.makes_builtins()).into())
    }

    fn tuple<const N: usize>(self, items: [Packed<'a>; N]) -> Result<Packed<'a>> {
        let role = if self.is_for_host { Role::HOST_TUPLE } else { Role::TUPLE };
        self.array(role, items.into_iter().map(Ok))
    }

    fn map(self, entries: impl Iterator<Item = Result<[Packed<'a>; 2]>>) -> Result<Packed<'a>> {
        if self.is_for_host {
            let flat = |entry: Result<[_; 2]>| match entry {
                Ok([key, value]) => [Some(Ok(key)), Some(Ok(value))],
                Err(error) => [Some(Err(error)), None],
            };
            return self.array(Role::HOST_DICT, entries.flat_map(flat).flatten());
        }
        let owned = |[key, value]: [Packed<'a>; 2]| Ok((key.into_value()?, value.into_value()?));
        self.owned(Map::from_values(entries.map(|entry| owned(entry?)))?.into())
    }
}
