//! Safe construction of objects, and safe downcasts to their bodies.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use dlbridge_abi::call::type_index;

use super::{Object, ObjectInfo, Role};
use crate::value::container::{ListHead, MapHead, MapTable};
use crate::value::held::Contents;
use crate::value::instance::{InstanceHead, InstanceTail};

/// The start of the body of one type of object, which every copy of dlbridge can read.
///
/// # Safety
/// In every release, an object that dlbridge makes with `TYPE_INDEX` and one of `ROLES` must have a
/// body that starts with `Self`, and `Self` must start with the cell that the call ABI prescribes
/// for that index. In this copy, only [`Object::new`] may make such objects. Both `Self` and
/// `Private` must be safe to use and to drop on any thread.
pub(crate) unsafe trait Head: Sized + 'static {
    const TYPE_INDEX: i32;
    const ROLES: &[Role];
    /// The rest of the body, which only the copy that made the object can read.
    type Private: 'static;
}

// SAFETY: a plain object has no cell, and the boxed struct is `Send + Sync`.
unsafe impl Head for InstanceHead {
    const TYPE_INDEX: i32 = type_index::OBJECT;
    const ROLES: &[Role] = &[Role::INSTANCE];
    type Private = InstanceTail;
}

// SAFETY: a plain object has no cell. The table holds values, and the head's lock guards it.
unsafe impl Head for MapHead {
    const TYPE_INDEX: i32 = type_index::OBJECT;
    const ROLES: &[Role] = &[Role::MAP, Role::DICT];
    type Private = UnsafeCell<MapTable>;
}

// SAFETY: the head starts with the cell of a list, which holds values and which its lock guards.
unsafe impl Head for ListHead {
    const TYPE_INDEX: i32 = type_index::LIST;
    const ROLES: &[Role] = &[Role::PLAIN];
    type Private = ();
}

#[repr(C)]
struct Body<H: Head>(H, H::Private);

impl Object {
    /// Makes an object of the type that `head` belongs to, which `info` must agree with.
    pub(crate) fn new<H: Head>(info: ObjectInfo, head: H, private: H::Private) -> Self {
        assert!(info.type_index == H::TYPE_INDEX && H::ROLES.contains(&info.role));
        // SAFETY: `Head` promises that this is the body that goes with the index and the role.
        unsafe { Self::build(info, 0, |_| Body(head, private)) }
    }

    /// The head, if any copy of dlbridge made the object as an `H`.
    #[inline]
    pub(crate) fn downcast<H: Head>(&self) -> Option<&H> {
        let fits = self.type_index() == H::TYPE_INDEX && H::ROLES.contains(&self.role()?);
        // SAFETY: only dlbridge's objects have a role, and `Head` promises how these begin.
        fits.then(|| unsafe { self.body() })
    }

    /// The first field after the head of an instance, which any copy may read.
    pub(crate) fn instance_contents(&self) -> Option<&'static Contents> {
        self.downcast::<InstanceHead>().filter(|_| self.revision() >= Some(1))?;
        // SAFETY: from revision 1 on, the body of an instance starts with these two words.
        unsafe { *self.body_ptr::<InstanceHead>().add(1).cast() }
    }

    /// The whole body, if this very copy of dlbridge made the object as an `H`.
    #[inline]
    pub(crate) fn downcast_local<H: Head>(&self) -> Option<(&H, &H::Private)> {
        let fits = self.is_local() && self.downcast::<H>().is_some();
        // SAFETY: `Head` promises that `new` made the object, with this body.
        fits.then(|| unsafe { self.body() }).map(|Body(head, private)| (head, private))
    }
}
