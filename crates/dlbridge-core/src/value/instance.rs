//! What every copy of dlbridge knows of a Rust class and of its instances.

use std::any::Any;
use std::ffi::CStr;

use dlbridge_abi::call::type_index;

use super::held::Contents;
use crate::object::{Object, ObjectInfo, Role};
use crate::sys::c_types::{StaticSlice, StaticStr};
use crate::{Function, Result};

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
    /// Returns the fields of [`ClassOptions`] as a tuple. Revision 0 passes over this kind.
    pub const OPTIONS: Self = Self(5);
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
    pub fn members(&self) -> impl Iterator<Item = &'static Member> + use<> {
        self.members.get().iter().filter(|member| member.kind != MemberKind::OPTIONS)
    }

    fn options_member(&self) -> Option<&'static Member> {
        self.members.get().iter().find(|member| member.kind == MemberKind::OPTIONS)
    }

    /// Whether any of its [`options`](Self::options) is set.
    pub fn has_options(&self) -> bool {
        self.options_member().is_some()
    }

    /// The options of the class as a whole.
    pub fn options(&self) -> Result<ClassOptions> {
        let Some(member) = self.options_member() else { return Ok(ClassOptions::default()) };
        let (is_base, base, is_collected) = (member.function)().call(())?;
        Ok(ClassOptions { is_base, base, is_collected })
    }
}

/// What `#[class(…)]` has asked for.
#[derive(Default)]
pub struct ClassOptions {
    /// Python classes may derive from it.
    pub is_base: bool,
    /// The dotted path of the Python class that it derives from.
    pub base: Option<String>,
    /// It shows the garbage collector what it holds.
    pub is_collected: bool,
}

/// The start of an instance's body.
#[repr(C)]
pub(crate) struct InstanceHead(pub &'static ClassInfo);

/// The rest of it. Other copies read `contents`, which revision 1 added.
#[repr(C)]
pub(crate) struct InstanceTail {
    contents: Option<&'static Contents>,
    /// The struct, or the lock around it.
    stored: Box<dyn Any + Send + Sync>,
}

pub(crate) fn new(
    class: &'static ClassInfo,
    contents: Option<&'static Contents>,
    stored: Box<dyn Any + Send + Sync>,
) -> Object {
    let plain = ObjectInfo::plain(type_index::OBJECT);
    let info = ObjectInfo { role: Role::INSTANCE, may_block: true, ..plain };
    Object::new(info, InstanceHead(class), InstanceTail { contents, stored })
}

/// The class of `object`, if it is an instance of one.
pub fn class_of(object: &Object) -> Option<&'static ClassInfo> {
    object.downcast().map(|&InstanceHead(class)| class)
}

/// What an instance, or the one behind a proxy, has stored, if this copy stored an `S` there.
#[inline]
pub(crate) fn local_struct<S: 'static>(object: &Object) -> Option<&S> {
    let body = object.downcast_local::<InstanceHead>();
    body.or_else(|| object.proxied()?.downcast_local())?.1.stored.downcast_ref()
}

/// An instance that its Python object lends.
///
/// A user's code cannot look inside. If it could, it could clone the reference on any thread, and
/// the garbage collector relies on nobody doing that without the GIL.
pub struct LentInstance<'a>(pub(crate) &'a Object);

/// Lends `object` to a conversion, if it is an instance.
#[inline]
pub fn lend_instance(object: &Object) -> Option<LentInstance<'_>> {
    class_of(object).map(|_| LentInstance(object))
}
