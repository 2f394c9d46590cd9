//! The classes that other libraries describe to `libtvm_ffi`, and their instances.

use std::fmt;

use dlbridge_abi::call::type_index;

use super::reflection::{Field, Type};
use super::{Api, globals};
use crate::convert::{Read, hint_kinds as kinds, object_into_value};
use crate::error::memory::brief;
use crate::object::Object;
use crate::{Error, FromValue, Function, IntoArgs, IntoValue, Result, Source, Value, ValueRef};

const INIT: &str = "__ffi_init__";

/// A class that a library has registered with `libtvm_ffi`.
///
/// ```no_run
/// # use dlbridge_core::{Result, tvm_ffi::ForeignClass};
/// let pair = ForeignClass::named("testing.TestIntPair")?.construct((1, 2))?;
/// assert_eq!(pair.get::<i64>("a")?, 1);
/// assert_eq!(pair.call::<i64>("sum", ())?, 3);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct ForeignClass(Type);

impl ForeignClass {
    /// The class with this type key. An unknown key is a `ValueError`.
    pub fn named(key: &str) -> Result<Self> {
        Type::named(Api::require(&format!("the class '{}'", brief(key)))?, key)
            .filter(|found| found.index() >= type_index::DYN_OBJECT_BEGIN)
            .map(Self)
            .ok_or_else(|| {
                Error::value_error(format!(
                    "no library has registered a class named '{}'",
                    brief(key)
                ))
            })
    }

    /// The class's unique name, such as `testing.TestIntPair`.
    pub fn key(self) -> &'static str {
        self.0.key()
    }

    /// Calls the constructor.
    pub fn construct(self, args: impl IntoArgs) -> Result<ForeignObject> {
        self.construct_with_keywords(args, std::iter::empty::<(&str, ())>())
    }

    /// Calls the constructor with fields by name too, which only a generated one accepts.
    pub fn construct_with_keywords<'k>(
        self,
        args: impl IntoArgs,
        keywords: impl IntoIterator<Item = (&'k str, impl IntoValue)>,
    ) -> Result<ForeignObject> {
        let mut named = Vec::new();
        for (name, value) in keywords {
            named.extend([Value::from(name), Value::new(value)?]);
        }
        let own = self.0.own_methods().into_iter().find(|method| method.name == INIT);
        let init = own.map(|method| method.function).or_else(|| self.0.attribute(INIT));
        let refuse = |why| Error::type_error(format!("{} {why}", self.key()));
        args.lend(|positional| {
            let (function, marker) = match (init, globals::global_function("ffi.GetKwargsObject")) {
                (Some(init), _) if named.is_empty() => return init.call(positional),
                (Some(init), Some(marker)) => (init, marker.call(())?),
                (None, Some(_)) => return Err(refuse("has no constructor")),
                // Older releases generate no constructors, but can fill in fields by name.
                (_, None) => match globals::global_function("ffi.MakeObjectFromPackedArgs") {
                    Some(make) if positional.is_empty() => (make, Value::from(self.key())),
                    _ => return Err(refuse("takes its fields by name only")),
                },
            };
            let all: Vec<&ValueRef> =
                positional.iter().chain([&*marker]).chain(Value::as_refs(&named)).collect();
            function.call(all.as_slice())
        })
    }

    /// The method `name`, own or inherited. Unless it is static it takes the instance first.
    pub fn method(self, name: &str) -> Result<Function> {
        self.find_method(name).map(|(function, _)| function)
    }

    fn find_method(self, name: &str) -> Result<(Function, bool)> {
        let found = self.0.lineage().flat_map(Type::own_methods).find(|it| it.name == name);
        found.map(|it| (it.function, it.is_static)).ok_or_else(|| self.lacks("method", name))
    }

    fn field(self, name: &str) -> Option<Field> {
        self.0.lineage().flat_map(Type::own_fields).find(|field| field.name == name)
    }

    fn lacks(self, what: &str, name: &str) -> Error {
        Error::new("AttributeError", format!("{} has no {what} '{}'", self.key(), brief(name)))
    }

    /// The record in the type table.
    #[doc(hidden)]
    pub fn as_type(self) -> Type {
        self.0
    }
}

/// An instance of a [`ForeignClass`]. Cloning shares it.
#[derive(Clone)]
pub struct ForeignObject {
    object: Object,
    class: ForeignClass,
}

impl ForeignObject {
    pub(crate) fn of(value: &ValueRef) -> Option<Self> {
        let object = value.as_object()?;
        Some(Self { class: ForeignClass(Type::of(object)?), object: object.clone() })
    }

    /// The object's class.
    pub fn class(&self) -> ForeignClass {
        self.class
    }

    pub(crate) fn field(&self, name: &str) -> Result<Option<Value>> {
        self.class
            .field(name)
            .map(|field| self.object.with_value(|this| field.get(this)))
            .transpose()
    }

    /// Reads a field.
    pub fn get<T: for<'a> FromValue<'a>>(&self, name: &str) -> Result<T> {
        self.field(name)?.ok_or_else(|| self.class.lacks("field", name))?.get()
    }

    /// Writes a field, if the class allows that.
    pub fn set(&self, name: &str, value: impl IntoValue) -> Result<()> {
        let field = self.class.field(name).ok_or_else(|| self.class.lacks("field", name))?;
        self.object.with_value(|this| field.set(this, Value::new(value)?))
    }

    /// Calls a method.
    pub fn call<R: for<'a> FromValue<'a>>(&self, name: &str, args: impl IntoArgs) -> Result<R> {
        let (method, is_static) = self.class.find_method(name)?;
        let this = (!is_static).then(|| Value::from(self.object.clone()));
        args.lend(|args| {
            method.call(this.as_deref().into_iter().chain(args).collect::<Vec<_>>().as_slice())
        })
    }
}

impl<'a> FromValue<'a> for ForeignObject {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        Self::of(source.value_ref()?)
            .ok_or_else(|| source.mismatch("an object of a reflected class"))
    }
}

object_into_value!([] ForeignObject => kinds::ANY.hint(), |instance| instance.object);

impl fmt::Debug for ForeignClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignClass({})", self.key())
    }
}

impl fmt::Debug for ForeignObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({:p})", self.class.key(), self.object.as_raw())
    }
}
