//! How a struct shows the garbage collector what it holds.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, atomic};

use super::Handle;
use crate::convert::for_each_tuple;
use crate::value::held::Visitor;
use crate::{Array, Dict, Function, List, Map, Opaque, Tensor, Value};

/// A type that can show Python's garbage collector the values that it owns.
///
/// Derive it for a struct whose class has the option `gc`, and for the types of its fields. A cycle
/// that passes through the struct is then freed like any other.
///
/// # Safety
/// The collector frees what is shown once it has accounted for every reference to it, so a wrong
/// answer would free objects that are in use. `traverse` must show each value at most once, must
/// show the same values every time, and only those that nothing but `self` can reach. If dropping
/// `self` may use them, it must say so. The derive does all that.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot show the garbage collector what it holds",
    note = "derive `Traverse` for it, or put `#[traverse(skip)]` on the field",
    note = "what an `Arc` or a closure holds may have other owners, so it must be skipped"
)]
pub unsafe trait Traverse {
    /// Whether `traverse` never shows anything, so that a collection need not call it.
    #[doc(hidden)]
    const HOLDS_NOTHING: bool = false;

    /// Shows `visitor` the values in `self`.
    #[doc(hidden)]
    fn traverse(&mut self, visitor: &mut Visitor<'_>);
}

/// Says which traits `T` implements, where [`Lacks`] is in scope.
pub struct Traits<T>(PhantomData<T>);

#[allow(drop_bounds, reason = "the question is about this very type, and not about its fields")]
impl<T: Drop> Traits<T> {
    /// It implements `Drop`.
    pub const HAS_DROP: bool = true;
}

impl<T: Traverse> Traits<T> {
    /// It implements [`Traverse`].
    pub const HAS_TRAVERSE: bool = true;
}

/// What applies where a constant of [`Traits`] itself does not.
pub trait Lacks {
    /// It does not implement `Drop`.
    const HAS_DROP: bool = false;
    /// It does not implement [`Traverse`].
    const HAS_TRAVERSE: bool = false;
}

impl<T> Lacks for Traits<T> {}

macro_rules! references {
    ($([$($generics:tt)*] $type:ty => |$this:ident| $object:expr;)*) => {$(
        // SAFETY: it is one reference to that object, and dropping it does nothing else.
        unsafe impl<$($generics)*> Traverse for $type {
            fn traverse(&mut self, visitor: &mut Visitor<'_>) {
                let $this = &*self;
                Option::from($object).inspect(|object: &&_| visitor.visit(object));
            }
        }
    )*};
}

references! {
    [] Value => |value| value.as_object();
    [] Function => |function| function.as_object();
    [] Opaque => |opaque| opaque.as_value().as_object();
    [] Tensor => |tensor| tensor.as_object();
    [] Array => |array| array.as_object();
    [] List => |list| list.as_object();
    [] Map => |map| map.as_object();
    [] Dict => |dict| dict.as_object();
    [T] Handle<T> => |handle| &handle.0;
}

macro_rules! collections {
    ($([$($generics:tt)*] $type:ty => |$this:ident| $items:expr;)*) => {$(
        // SAFETY: it alone owns its items, gives each once, and only drops them.
        unsafe impl<T: Traverse, $($generics)*> Traverse for $type {
            const HOLDS_NOTHING: bool = T::HOLDS_NOTHING;

            fn traverse(&mut self, visitor: &mut Visitor<'_>) {
                let $this = self;
                if !T::HOLDS_NOTHING {
                    $items.into_iter().for_each(|item: &mut T| item.traverse(visitor));
                }
            }
        }
    )*};
}

collections! {
    [] Option<T> => |option| option;
    [] Box<T> => |boxed| [&mut **boxed];
    [] Box<[T]> => |items| items.iter_mut();
    [const N: usize] [T; N] => |items| items.iter_mut();
    [] Vec<T> => |items| items.iter_mut();
    [] VecDeque<T> => |items| items.iter_mut();
    [K, S] HashMap<K, T, S> => |map| map.values_mut();
    [K] BTreeMap<K, T> => |map| map.values_mut();
    [] Mutex<T> => |lock| [lock.get_mut().unwrap_or_else(PoisonError::into_inner)];
    [] RwLock<T> => |lock| [lock.get_mut().unwrap_or_else(PoisonError::into_inner)];
    [] OnceLock<T> => |cell| cell.get_mut();
}

macro_rules! tuple {
    ($($T:ident $index:tt),*) => {
        // SAFETY: as for a collection.
        unsafe impl<$($T: Traverse),*> Traverse for ($($T,)*) {
            const HOLDS_NOTHING: bool = $($T::HOLDS_NOTHING)&&*;

            fn traverse(&mut self, visitor: &mut Visitor<'_>) {
                $(self.$index.traverse(visitor);)*
            }
        }
    };
}

for_each_tuple!(tuple);

macro_rules! hold_nothing {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: it shows nothing.
        unsafe impl Traverse for $type {
            const HOLDS_NOTHING: bool = true;

            fn traverse(&mut self, _: &mut Visitor<'_>) {}
        }
    )*};
}

hold_nothing! {
    (), bool, char, f32, f64, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize,
    String, &'static str, std::path::PathBuf, std::time::Duration, std::time::Instant,
    atomic::AtomicBool, atomic::AtomicI32, atomic::AtomicI64, atomic::AtomicIsize,
    atomic::AtomicU32, atomic::AtomicU64, atomic::AtomicUsize,
    crate::DataType, crate::Device, crate::Shape,
}
