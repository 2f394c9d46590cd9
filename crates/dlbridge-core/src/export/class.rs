//! Rust structs as objects that any caller can hold.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use dlbridge_abi::call::type_index;

use super::function::Export;
use crate::convert::{Hint, Read, hint_kinds as kinds};
use crate::object::{Object, ObjectInfo, Role};
use crate::value::instance::{ClassInfo, InstanceHead, Member, MemberKind};
use crate::{FromValue, Function, Mismatch, Source};

/// A struct that `#[dlbridge::class]` exposes. Only that macro may implement this.
///
/// Callers on any thread share its instances, so it is `Send + Sync` and its methods take `&self`.
pub trait Class: Send + Sync + Sized + 'static {
    /// The class's name and members.
    #[doc(hidden)]
    fn info() -> &'static ClassInfo;
}

impl Member {
    /// The member that runs `E`.
    pub const fn new<E: Export>(kind: MemberKind) -> Self {
        Self { kind, function: Function::from_export::<E> }
    }
}

fn downcast<T: Class>(object: &Object) -> Option<&T> {
    object.downcast_local::<InstanceHead>()?.1.downcast_ref()
}

/// A shared reference to an instance of a [`Class`], like an `Arc` that Python can hold too.
///
/// ```
/// use dlbridge::{Handle, Value};
///
/// struct Model {
///     rate: f64,
/// }
///
/// #[dlbridge::class]
/// impl Model {}
///
/// let value = Value::new(Handle::new(Model { rate: 0.5 }))?;
/// assert_eq!(value.get::<Handle<Model>>()?.rate, 0.5);
/// # dlbridge::Result::<()>::Ok(())
/// ```
pub struct Handle<T>(Object, PhantomData<T>);

impl<T: Class> Handle<T> {
    /// Moves `value` into a new object.
    pub fn new(value: T) -> Self {
        let info = ObjectInfo {
            role: Role::INSTANCE,
            may_block: true,
            ..ObjectInfo::plain(type_index::OBJECT)
        };
        Self(Object::new(info, InstanceHead(T::info()), Box::new(value)), PhantomData)
    }
}

impl<T: Class> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        downcast(&self.0).expect("a handle holds an instance of its class")
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Class + fmt::Debug> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

fn class_hint<T: Class>() -> Hint {
    kinds::CLASS.of([Hint::text(T::info().name())])
}

fn not_an_instance<'a, T: Class>(source: &impl Source<'a>) -> Mismatch {
    source.mismatch(format_args!("an instance of {}", T::info().name()))
}

impl<'a, T: Class> FromValue<'a> for &'a T {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let instance = source.value_ref()?.as_object().and_then(downcast);
        instance.ok_or_else(|| not_an_instance::<T>(source))
    }

    fn input_hint() -> Hint {
        class_hint::<T>()
    }
}

impl<'a, T: Class> FromValue<'a> for Handle<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value()?.into_object() {
            Ok(object) if downcast::<T>(&object).is_some() => Ok(Self(object, PhantomData)),
            _ => Err(not_an_instance::<T>(source)),
        }
    }

    fn input_hint() -> Hint {
        class_hint::<T>()
    }
}

crate::convert::object_into_value!([T: Class] Handle<T> => class_hint::<T>(), |handle| handle.0);
