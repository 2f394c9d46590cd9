//! Supertraits that keep public traits closed, so that those can change.
//!
//! The Python side implements one of them, which `dlbridge` does not re-export.

/// Closes [`Source`](crate::Source) and [`Sink`](crate::Sink).
pub trait Converter {}

/// Closes [`TypedClosure`](crate::TypedClosure).
pub trait Closure<Params> {}

/// Closes [`IntoArgs`](crate::IntoArgs).
pub trait Arguments {}

impl<T> Arguments for &[T] {}
impl<T> Arguments for Vec<T> {}

macro_rules! tuple {
    ($($T:ident $index:tt),*) => {
        impl<Func: Fn($($T),*) -> Out, Out, $($T),*> Closure<($($T,)*)> for Func {}
        impl<$($T),*> Arguments for ($($T,)*) {}
    };
}

tuple!();
crate::convert::for_each_tuple!(tuple);
