//! The three ways in which an instance keeps its struct.

use std::any::Any;

use super::AnyClass;
use super::lock::Lock;
use super::traverse::Traverse;
use crate::error::catch_panic;
use crate::object::Object;
use crate::process::user_code::run_user_code;
use crate::value::held::{Contents, Visitor};
use crate::value::instance::{self, local_struct};

/// How the instances of `T` keep it.
pub struct Storage<T> {
    boxed: fn(T) -> Box<dyn Any + Send + Sync>,
    pub(super) is_locked: bool,
    contents: Option<&'static Contents>,
}

impl<T: AnyClass> Storage<T> {
    /// As it is.
    pub const SHARED: Self = Self { boxed: |it| Box::new(it), is_locked: false, contents: None };
    /// Behind a lock.
    pub const LOCKED: Self =
        Self { boxed: |it| Box::new(Lock::new(it)), is_locked: true, contents: None };

    pub(super) fn is_collected(&self) -> bool {
        self.contents.is_some()
    }

    pub(super) fn instance(&self, value: T) -> Object {
        instance::new(T::info(), self.contents, (self.boxed)(value))
    }
}

impl<T: AnyClass + Traverse> Storage<T> {
    /// Behind a lock, and in sight of the garbage collector.
    pub const COLLECTED: Self =
        Self { contents: Some(&Contents { show: show::<T>, clear: clear::<T> }), ..Self::LOCKED };
}

extern "C" fn show<T: AnyClass + Traverse>(instance: &Object, visitor: &mut Visitor<'_>) {
    if let Some(lock) = local_struct::<Lock<T>>(instance) {
        lock.show(|value| value.traverse(visitor));
    }
}

extern "C" fn clear<T: AnyClass>(instance: &Object) {
    let value = local_struct(instance).and_then(Lock::<T>::take);
    // A destructor cannot report failure; the panic hook has shown the message.
    let _ = catch_panic(|| {
        run_user_code(|| drop(value));
        Ok(())
    });
}
