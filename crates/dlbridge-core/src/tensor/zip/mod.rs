//! The element-wise loop over views.

mod engine;
#[cfg(feature = "rayon")]
mod parallel;
pub(super) mod plan;

use std::fmt;
use std::ops::Add;

pub(super) use self::engine::Loop;
pub use self::engine::Views;
#[cfg(feature = "rayon")]
pub(crate) use self::parallel::note_first_process;
use crate::element::IntoElement;
use crate::layout::Layout;
use crate::{Element, Result, Tensor, TensorMut};

/// Goes over the elements of up to six views of one shape together.
///
/// `&view` gives `&T`, and `&mut view` gives `&mut T`. It is a `ValueError` if the shapes differ.
/// The loop follows memory, whatever the strides, and uses the processor's vector instructions.
/// Each index comes once, but in no promised order.
///
/// ```
/// use dlbridge::prelude::*;
///
/// let (x, y) = (Tensor::from_slice(&[1.0f32, 2.0], [2])?, Tensor::full([2], 10.0f32)?);
/// let (x, mut y) = (x.view::<f32, 1>()?, y.view_mut::<f32, 1>()?);
///
/// zip((&mut y, &x))?.for_each(|(y, x)| *y += 2.0 * x);
/// assert_eq!(y.to_vec()?, [12.0, 14.0]);
///
/// let halves = zip(&y)?.map(|&y| y as i32 / 2)?;
/// assert_eq!(halves.view::<i32, 1>()?.to_vec()?, [6, 7]);
///
/// assert_eq!(zip((&x, &y))?.sum(|(x, y)| x * y), 40.0);
/// # Result::<()>::Ok(())
/// ```
#[inline]
pub fn zip<'v, V: Views<'v>>(views: V) -> Result<Zip<'v, V>> {
    views.into_loop().map(Zip)
}

#[inline]
pub(super) fn fill<T: Element, const N: usize, L: Layout>(
    view: &mut TensorMut<'_, T, N, L>,
    value: T,
) {
    zip(view).expect("one view has one shape").for_each(move |element| *element = value);
}

/// Views of one shape, ready for a loop. [`zip`] makes it.
#[must_use = "nothing happens until a method such as `for_each` runs the loop"]
pub struct Zip<'v, V: Views<'v>>(Loop<'v, V::Item>);

impl<'v, V: Views<'v>> Zip<'v, V> {
    /// Calls `f` with the elements at each index.
    #[inline]
    pub fn for_each(self, mut f: impl FnMut(V::Item)) {
        self.fold((), move |(), item| f(item));
    }

    /// A new tensor of what `f` returns at each index, aligned to 64 bytes.
    ///
    /// It has no gaps, and its axes lie in memory as those of the views do, as with NumPy's and
    /// torch's own functions. So it is C-contiguous if they all are.
    #[inline]
    pub fn map<U: IntoElement>(self, mut f: impl FnMut(V::Item) -> U) -> Result<Tensor> {
        self.0.map(move |item| f(item).into_element())
    }

    /// Passes a value through `f` at each index, and returns the last one.
    #[inline]
    pub fn fold<B>(self, init: B, mut f: impl FnMut(B, V::Item) -> B) -> B {
        let [last] = self.0.fold([init], move |running, item| (f(running, item), ()));
        last
    }

    /// The sum of what `f` returns at each index. `S::default()` is taken for zero.
    ///
    /// It keeps several totals and adds them at the end. For floats that is many times as fast as
    /// [`fold`](Self::fold), but the rounding depends on the strides. Sum millions of terms as `f64`.
    #[inline]
    pub fn sum<S>(self, mut f: impl FnMut(V::Item) -> S) -> S
    where
        S: Add<Output = S> + Copy + Default,
    {
        let mut totals = self.0.fold([S::default(); 16], move |total, item| (total + f(item), ()));
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|lane| totals[lane] = totals[lane] + totals[lane + half]);
        }
        totals[0]
    }
}

/// With the `rayon` feature, the loop can run on rayon's threads. In a process that was forked
/// after they had started, where they are gone, it runs on the calling thread.
#[cfg(feature = "rayon")]
impl<'v, V: Views<'v, Item: Send>> Zip<'v, V> {
    /// Like [`for_each`](Self::for_each), in parallel.
    pub fn par_for_each(self, f: impl Fn(V::Item) + Sync) {
        self.0.par_for_each(f);
    }

    /// Like [`map`](Self::map), in parallel.
    pub fn par_map<U: IntoElement>(self, f: impl Fn(V::Item) -> U + Sync) -> Result<Tensor> {
        self.0.par_map(|item| f(item).into_element())
    }
}

impl<'v, V: Views<'v>> fmt::Debug for Zip<'v, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Zip").field("shape", &self.0.shape).finish_non_exhaustive()
    }
}
