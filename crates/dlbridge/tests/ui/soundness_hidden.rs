//! Safe code cannot forge what dlbridge's unsafe code trusts, even through the macros' module.

use std::ptr::NonNull;

use dlbridge::__private::{DirectEntry, NamedClass};
use dlbridge_core::for_python::{Callee, Role, SharedCallee};

struct Impostor<C>(C);

impl<C> SharedCallee for Impostor<C>
where
    Self: Callee,
{
    const ROLE: Role = Role::CALLBACK;
}

extern "C" fn wrong_signature() {}

fn entry() -> DirectEntry {
    DirectEntry::new(wrong_signature)
}

fn remember(class: &NamedClass) {
    class.remember(NonNull::dangling());
}

fn overwrite(class: &mut NamedClass, other: NamedClass) {
    class.found = other.found;
}

fn main() {}
