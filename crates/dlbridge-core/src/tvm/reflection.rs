//! Reads the type table of `libtvm_ffi`.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use dlbridge_abi::call::{Any, ByteArray, type_index};

use super::api::{Api, byte_array, call, check, exclusively};
use super::{give_away, globals};
use crate::object::Object;
use crate::sys::c_types::slice_or_empty;
use crate::{Error, Function, Result, Value, ValueRef};

const WRITABLE: i64 = 1 << 0;
const STATIC: i64 = 1 << 2;
const SETTER_IS_FUNCTION: i64 = 1 << 11;

#[repr(C)]
pub(super) struct TypeInfo {
    index: i32,
    depth: i32,
    key: ByteArray,
    ancestors: *const *const TypeInfo,
    key_hash: u64,
    field_count: i32,
    method_count: i32,
    fields: *const FieldInfo,
    methods: *const MethodInfo,
    /// A struct that starts with the documentation, or null.
    metadata: *const ByteArray,
}

type Getter = unsafe extern "C" fn(*mut c_void, *mut Any) -> c_int;
type Setter = unsafe extern "C" fn(*mut c_void, *const Any) -> c_int;

#[repr(C)]
struct FieldInfo {
    name: ByteArray,
    doc: ByteArray,
    metadata: ByteArray,
    flags: i64,
    size: i64,
    alignment: i64,
    offset: i64,
    getter: Option<Getter>,
    setter: Option<Setter>,
    default: Any,
    static_type_index: i32,
}

#[repr(C)]
struct MethodInfo {
    name: ByteArray,
    doc: ByteArray,
    metadata: ByteArray,
    flags: i64,
    method: Any,
}

#[repr(C)]
pub(super) struct AttrColumn {
    data: *const Any,
    size: i32,
    first_index: i32,
}

/// # Safety
/// `array` must be text in the type table, which is never freed.
unsafe fn text(array: ByteArray) -> &'static str {
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { slice_or_empty(array.data, array.size) }).unwrap_or_default()
}

/// A type that the library knows.
#[derive(Clone, Copy)]
pub struct Type(&'static Api, i32);

/// A field of a [`Type`].
#[derive(Clone, Copy)]
pub struct Field {
    /// Its name.
    pub name: &'static str,
    /// Its documentation.
    pub doc: &'static str,
    owner: Type,
    offset: isize,
    getter: Getter,
    setter: Option<Setter>,
}

/// A method of a [`Type`].
pub struct Method {
    /// Its name.
    pub name: &'static str,
    /// Its documentation.
    pub doc: &'static str,
    /// Whether it takes no instance.
    pub is_static: bool,
    /// What it runs.
    pub function: Function,
}

impl Type {
    pub(super) fn named(api: &'static Api, key: &str) -> Option<Self> {
        let mut index = 0;
        // SAFETY: the function only reads the key.
        let code = unsafe { (api.type_index)(&byte_array(key), &mut index) };
        check(code).ok().map(|()| Self(api, index))
    }

    /// The type of `object`, if it is one that was registered at run time.
    pub fn of(object: &Object) -> Option<Self> {
        // The library ends the process if it is asked about an index that it did not assign.
        static ASSIGNED: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
        // The mutex is only taken inside `exclusively`, so a fork's child never finds it locked.
        let assigned = || ASSIGNED.lock().unwrap_or_else(PoisonError::into_inner);
        let index = Some(object.type_index()).filter(|&it| it >= type_index::DYN_OBJECT_BEGIN)?;
        let (api, is_assigned) = (Api::find()?, || exclusively(|| assigned().contains(&index)));
        if !is_assigned() {
            let keys: Vec<String> =
                call(&globals::global_function("ffi.GetRegisteredTypeKeys")?, ()).ok()?;
            let all: Vec<_> = keys.iter().filter_map(|key| Self::named(api, key)).collect();
            exclusively(|| assigned().extend(all.into_iter().map(Self::index)));
        }
        is_assigned().then_some(Self(api, index))
    }

    fn info(&self) -> &TypeInfo {
        // SAFETY: the library assigned the index, and never frees its record.
        unsafe { &*(self.0.type_info)(self.1) }
    }

    /// The type's index in this process.
    pub fn index(self) -> i32 {
        self.1
    }

    /// The type's unique name.
    pub fn key(self) -> &'static str {
        // SAFETY: the text is in the table.
        unsafe { text(self.info().key) }
    }

    /// The type's documentation.
    pub fn doc(self) -> &'static str {
        // SAFETY: the metadata is null or starts with text in the table.
        unsafe { self.info().metadata.as_ref().map_or("", |doc| text(*doc)) }
    }

    /// The type that this one derives from, unless that is the root of all objects.
    pub fn parent(self) -> Option<Self> {
        let info = self.info();
        // SAFETY: there is an ancestor for each depth above the type's own.
        (info.depth > 1)
            .then(|| Self(self.0, unsafe { (**info.ancestors.add(info.depth as usize - 1)).index }))
    }

    /// This type and its ancestors, nearest first.
    pub(super) fn lineage(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |it| it.parent())
    }

    /// The fields that this type adds to its parent's.
    pub fn own_fields(self) -> Vec<Field> {
        let info = self.info();
        let describe = |field: &FieldInfo| {
            // A setter that is a function object runs Python, which must not happen under the lock.
            // Such a field counts as read-only.
            let can_set = field.flags & (WRITABLE | SETTER_IS_FUNCTION) == WRITABLE;
            // SAFETY: the text is in the table.
            let (name, doc) = unsafe { (text(field.name), text(field.doc)) };
            let (offset, setter) = (field.offset as isize, field.setter.filter(|_| can_set));
            Some(Field { name, doc, owner: self, offset, getter: field.getter?, setter })
        };
        // SAFETY: the record counts its fields.
        unsafe { slice_or_empty(info.fields, info.field_count as usize) }
            .iter()
            .filter_map(describe)
            .collect()
    }

    /// The methods that this type adds to its parent's.
    pub fn own_methods(self) -> Vec<Method> {
        let info = self.info();
        // SAFETY: the record counts its methods, and the table keeps their names and functions.
        unsafe {
            let describe = |method: &MethodInfo| {
                let function = ValueRef::from_raw(&method.method).get().ok()?;
                Some(Method {
                    name: text(method.name),
                    doc: text(method.doc),
                    is_static: method.flags & STATIC != 0,
                    function,
                })
            };
            slice_or_empty(info.methods, info.method_count as usize)
                .iter()
                .filter_map(describe)
                .collect()
        }
    }

    /// The function that this very type has in the attribute column `name`.
    pub(super) fn attribute(self, name: &str) -> Option<Function> {
        self.attribute_value(name)?.get().ok()
    }

    /// Whether a map calls the type's own code to hash or compare it.
    pub(super) fn has_key_hooks(self) -> bool {
        let is_set = |name| self.attribute_value(name).is_some_and(|value| !value.is_none());
        is_set("__any_hash__") || is_set("__any_equal__")
    }

    fn attribute_value(&self, name: &str) -> Option<&ValueRef> {
        // SAFETY: the column is null or counts its values, which the table keeps.
        unsafe {
            let column = (self.0.attr_column)(&byte_array(name)).as_ref()?;
            let values =
                ValueRef::from_raw_slice(slice_or_empty(column.data, column.size as usize));
            values.get(usize::try_from(self.1 - column.first_index).ok()?)
        }
    }
}

impl Field {
    /// The field's address in `instance`, which must be of the field's type.
    fn place(&self, instance: &ValueRef) -> Result<*mut c_void> {
        let fits = |object: &&Object| {
            Type::of(object).is_some_and(|it| it.lineage().any(|it| it.1 == self.owner.1))
        };
        let Some(object) = instance.as_object().filter(fits) else {
            let (wanted, found) = (self.owner.key(), instance.type_name());
            return Err(Error::type_error(format!(
                "expected an instance of {wanted}, got {found}"
            )));
        };
        Ok(object.as_raw().wrapping_byte_offset(self.offset).cast())
    }

    /// Reads the field of `instance`.
    pub fn get(&self, instance: &ValueRef) -> Result<Value> {
        let (place, mut value) = (self.place(instance)?, Value::NONE.into_raw());
        // SAFETY: the getter belongs to this place, and hands over an owned value.
        unsafe {
            check(exclusively(|| (self.getter)(place, &raw mut value)))?;
            Ok(Value::steal(value))
        }
    }

    /// Writes the field of `instance`.
    pub fn set(&self, instance: &ValueRef, value: Value) -> Result<()> {
        let Some(setter) = self.setter else {
            let message = format!("the field '{}' of {} is read-only", self.name, self.owner.key());
            return Err(Error::new("AttributeError", message));
        };
        let (place, value) = (self.place(instance)?, give_away(value)?);
        let mut old = Value::NONE.into_raw();
        // SAFETY: `place` is the address of this field in an instance of its type, which is what
        // its getter and setter take. The old value is read first and held, so that its last
        // reference is not dropped under the lock.
        unsafe {
            let code = exclusively(|| match (self.getter)(place, &raw mut old) {
                0 => setter(place, value.as_raw()),
                failure => failure,
            });
            let _old = Value::steal(old);
            check(code)
        }
    }
}
