//! What every copy of dlbridge knows of a Rust class and of its instances.

use std::ffi::CStr;

use crate::Function;
use crate::object::Object;
use crate::sys::c_types::{StaticSlice, StaticStr};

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

/// What a host needs to build its own class. Its address identifies the class.
#[repr(C)]
pub struct ClassInfo {
    name: StaticStr,
    doc: StaticStr,
    members: StaticSlice<Member>,
}

impl ClassInfo {
    /// Describes a class.
    pub const fn new(name: &'static CStr, doc: &'static CStr, members: &'static [Member]) -> Self {
        let (name, doc) = (StaticStr::new(name), StaticStr::new(doc));
        Self { name, doc, members: StaticSlice::new(members) }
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
        self.members.get()
    }
}

/// The start of an instance's body. The Rust struct follows it.
#[repr(C)]
pub(crate) struct InstanceHead(pub &'static ClassInfo);

/// The class of `object`, if it is an instance of one.
pub fn class_of(object: &Object) -> Option<&'static ClassInfo> {
    object.downcast().map(|&InstanceHead(class)| class)
}
