//! Rust structs as objects that any caller can hold.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use dlbridge_abi::call::type_index;

use crate::convert::Read;
use crate::function::Export;
use crate::object::{Object, ObjectInfo, Role};
use crate::value::{StaticStr, slice_or_empty};
use crate::{FromValue, Function, Mismatch, Source};

/// A struct that `#[dlbridge::class]` exposes. Only that macro may implement this.
///
/// Callers on any thread share its instances, so it is `Send + Sync` and its methods take `&self`.
pub trait Class: Send + Sync + Sized + 'static {
    /// The class's name and members.
    #[doc(hidden)]
    fn info() -> &'static ClassInfo;
}

/// How a class uses one of its functions.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MemberKind(u32);

impl MemberKind {
    /// Makes an instance.
    pub const CONSTRUCTOR: Self = Self(0);
    /// Takes the instance first.
    pub const METHOD: Self = Self(1);
    /// Takes no instance.
    pub const STATIC: Self = Self(2);
    /// Reads a property.
    pub const GETTER: Self = Self(3);
    /// Writes a property.
    pub const SETTER: Self = Self(4);
}

/// A function of a class.
#[repr(C)]
pub struct Member {
    /// How the class uses it.
    pub kind: MemberKind,
    /// Makes the function, whose name is `Class.member`.
    pub function: extern "C" fn() -> Function,
}

impl Member {
    /// The member that runs `E`.
    pub const fn new<E: Export>(kind: MemberKind) -> Self {
        Self { kind, function: Function::from_export::<E> }
    }
}

/// What a host needs to build its own class. Its address identifies the class.
#[repr(C)]
pub struct ClassInfo {
    name: StaticStr,
    doc: StaticStr,
    members: *const Member,
    member_count: usize,
}

// SAFETY: `members` stands for a static slice of immutable data.
unsafe impl Sync for ClassInfo {}

impl ClassInfo {
    /// Describes a class.
    pub const fn new(name: &'static CStr, doc: &'static CStr, members: &'static [Member]) -> Self {
        let (name, doc) = (StaticStr::new(name), StaticStr::new(doc));
        Self { name, doc, members: members.as_ptr(), member_count: members.len() }
    }

    /// The struct's name.
    pub fn name(&self) -> &'static str {
        self.name.as_str()
    }

    /// The class's documentation.
    pub fn doc(&self) -> &'static str {
        self.doc.as_str()
    }

    /// The constructor, methods and properties.
    pub fn members(&self) -> &'static [Member] {
        // SAFETY: the fields came from a static slice.
        unsafe { slice_or_empty(self.members, self.member_count) }
    }
}

#[repr(C)]
struct Instance {
    /// The only field that other copies of dlbridge read.
    class: &'static ClassInfo,
    value: Box<dyn Any + Send + Sync>,
}

/// The class of `object`, if it is an instance of one.
pub fn class_of(object: &Object) -> Option<&'static ClassInfo> {
    // SAFETY: every instance starts with its class.
    (object.role() == Some(Role::INSTANCE)).then(|| unsafe { *object.body() })
}

fn downcast<T: Class>(object: &Object) -> Option<&T> {
    let is_instance = object.is_local() && object.role() == Some(Role::INSTANCE);
    // SAFETY: this copy made the instance, so all of its body has our layout.
    is_instance.then(|| unsafe { object.body::<Instance>() })?.value.downcast_ref()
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
        let kind = ObjectInfo {
            role: Role::INSTANCE,
            may_block: true,
            ..ObjectInfo::plain(type_index::OBJECT)
        };
        let instance = Instance { class: T::info(), value: Box::new(value) };
        // SAFETY: the body is what the role promises, and is `Send + Sync`.
        Self(unsafe { Object::build(kind, 0, |_| instance) }, PhantomData)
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

fn not_an_instance<'a, T: Class>(source: &impl Source<'a>) -> Mismatch {
    source.mismatch(format_args!("an instance of {}", T::info().name()))
}

impl<'a, T: Class> FromValue<'a> for &'a T {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let instance = source.value_ref()?.as_object().and_then(downcast);
        instance.ok_or_else(|| not_an_instance::<T>(source))
    }
}

impl<'a, T: Class> FromValue<'a> for Handle<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        match source.value()?.into_object() {
            Ok(object) if downcast::<T>(&object).is_some() => Ok(Self(object, PhantomData)),
            _ => Err(not_an_instance::<T>(source)),
        }
    }
}

crate::convert::object_into_value!([T: Class] Handle<T>, |handle| handle.0);
