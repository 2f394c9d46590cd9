//! Ranks as types, by which the compiler works out the rank of a part.
//!
//! Unsafe code trusts these traits. No other crate can name them, so none can implement them.

use crate::ANY_RANK;

/// A rank as a type.
pub struct Rank<const N: usize>;

/// Implemented by the rank that is one more than `M`.
#[diagnostic::on_unimplemented(
    message = "no axis can be selected from a view of `{Self}`",
    note = "use a rank from 1 to 8, or `ANY_RANK`"
)]
pub trait OneMoreThan<const M: usize> {}

macro_rules! successors {
    ($($rank:literal)*) => {$(impl OneMoreThan<$rank> for Rank<{ $rank + 1 }> {})*};
}

successors!(0 1 2 3 4 5 6 7);

impl OneMoreThan<ANY_RANK> for Rank<ANY_RANK> {}

/// A shape that gives a view the rank `M`: an array's length, or else [`ANY_RANK`].
pub trait Sizes<const M: usize>: AsRef<[usize]> {}

impl<const M: usize> Sizes<M> for [usize; M] {}
impl<const M: usize> Sizes<M> for &[usize; M] {}
impl Sizes<ANY_RANK> for &[usize] {}
impl Sizes<ANY_RANK> for &Vec<usize> {}
impl Sizes<ANY_RANK> for Vec<usize> {}
