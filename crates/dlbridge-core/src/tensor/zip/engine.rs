//! Runs a closure on the elements of several views, in the order that a [`Plan`] gives.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::{array, slice};

use multiversion::multiversion;

use super::plan::{Axis, Block, Plan, SLOTS, Spacing, Steps, dense_strides, flat_len};
use crate::layout::Layout;
use crate::tensor::sealed::Sealed;
use crate::{Converted, Element, Error, Result, Tensor, TensorMut, TensorView};

/// An element of each tensor. Slot 0 is for the results, and the views follow.
#[derive(Clone, Copy)]
pub struct Addresses([*mut u8; SLOTS]);

// SAFETY: an address alone gives no access. Threads that share a loop get separate indices.
unsafe impl Sync for Addresses {}

impl Addresses {
    /// It wraps because a loop may step past its last element, and then does not use the address.
    #[inline(always)]
    fn moved(&self, steps: &Steps, count: usize) -> Self {
        let bytes = |slot: usize| steps[slot].wrapping_mul(count as isize);
        Self(array::from_fn(|slot| self.0[slot].wrapping_offset(bytes(slot))))
    }
}

/// What a loop does with each item. It gets a running value, and returns the next one and the
/// element of the result, which is `()` if there is none.
pub trait Body<I, B, U>: FnMut(B, I) -> (B, U) {}

impl<I, B, U, F: FnMut(B, I) -> (B, U)> Body<I, B, U> for F {}

/// Views of one shape, whose elements are valid as items `I` for `'v`.
pub struct Loop<'v, I> {
    pub(super) shape: &'v [usize],
    first: Addresses,
    tensors: [Spacing<'v>; SLOTS],
    items: PhantomData<fn() -> I>,
}

impl<'v, I: Items> Loop<'v, I> {
    /// # Safety
    /// There must be one view for each part of `I`, with elements that are valid as that part.
    #[inline(always)]
    unsafe fn new(shape: &'v [usize], views: &[Operand<'v>]) -> Result<Self> {
        let (mut first, mut tensors) = ([ptr::null_mut(); SLOTS], [Spacing::default(); SLOTS]);
        first[0] = NonNull::dangling().as_ptr();
        for (at, view) in views.iter().enumerate() {
            if at > 0 && !view.shape.iter().eq(shape) {
                return Err(unequal_shapes(at, view.shape, shape));
            }
            first[at + 1] = view.first;
            tensors[at + 1] = Spacing { strides: view.strides, size: I::SIZES[at] };
        }
        Ok(Self { shape, first: Addresses(first), tensors, items: PhantomData })
    }

    #[inline(always)]
    fn views(&self) -> &[Spacing<'v>] {
        &self.tensors[1..=I::SIZES.len()]
    }

    /// Runs `body` on each item. Neighbouring items take turns at `LANES` running values.
    #[inline]
    pub fn fold<const LANES: usize, B>(
        self,
        init: [B; LANES],
        mut body: impl Body<I, B, ()>,
    ) -> [B; LANES] {
        // SAFETY: the items are valid, `self` is consumed, and `()` needs no memory.
        unsafe {
            match flat_len(self.shape, self.views()) {
                Some(len) => dense(self.first, &Axis::ONCE, len, init, &mut body),
                None => {
                    let plan = Plan::new(self.shape, &self.tensors[..=I::SIZES.len()]);
                    follow(&plan, self.first, init, &mut body)
                }
            }
        }
    }

    /// A tensor of what `f` returns for each item, whose axes lie in memory as those of the views.
    #[inline]
    pub fn map<U: Element>(mut self, mut f: impl FnMut(I) -> U) -> Result<Tensor> {
        let (flat_len, body) =
            (flat_len(self.shape, self.views()), &mut move |(), item| ((), f(item)));
        // SAFETY: the items are valid, `self` is consumed, and the loop writes every result. If
        // `f` panics, the tensor is freed unseen.
        unsafe {
            let results = self.allocate::<U>(flat_len.is_some())?;
            match flat_len {
                Some(len) => dense(self.first, &Axis::ONCE, len, [()], body),
                None => follow(&self.plan::<U>(&results), self.first, [()], body),
            };
            Ok(results)
        }
    }

    /// Makes the tensor of slot 0.
    ///
    /// # Safety
    /// Every element must be written before the tensor is used.
    #[inline]
    unsafe fn allocate<U: Element>(&mut self, in_c_order: bool) -> Result<Tensor> {
        let strides = (!in_c_order).then(|| dense_strides(self.shape, self.views()));
        let (dtype, strides) = (U::DTYPE, strides.as_deref());
        // SAFETY: the caller's promise, and the strides leave no gaps.
        let results = unsafe { Tensor::unwritten(dtype, self.shape, strides, dtype.width(), 0) }?;
        self.first.0[0] = results.data_ptr().cast();
        Ok(results)
    }

    fn plan<U>(&self, results: &Tensor) -> Plan {
        let mut tensors = self.tensors;
        tensors[0] = Spacing { strides: results.strides(), size: size_of::<U>() };
        Plan::new(self.shape, &tensors[..=I::SIZES.len()])
    }
}

#[cfg(feature = "rayon")]
impl<I: Items + Send> Loop<'_, I> {
    pub fn par_for_each(self, f: impl Fn(I) + Sync) {
        // SAFETY: as in `fold`.
        unsafe { share_out(Plan::new(self.shape, &self.tensors), self.first, &f) }
    }

    pub fn par_map<U: Element>(mut self, f: impl Fn(I) -> U + Sync) -> Result<Tensor> {
        // SAFETY: as in `map`.
        unsafe {
            let results = self.allocate::<U>(false)?;
            share_out(self.plan::<U>(&results), self.first, &f);
            Ok(results)
        }
    }
}

/// # Safety
/// As for [`follow`].
#[cfg(feature = "rayon")]
unsafe fn share_out<I: Items + Send, U>(
    plan: Plan,
    first: Addresses,
    f: &(impl Fn(I) -> U + Sync),
) {
    super::parallel::for_each_part(plan, &|part| {
        // SAFETY: the caller's promise, and no two parts have an index in common.
        unsafe { follow(&part, first, [()], &mut |(), item| ((), f(item))) };
    });
}

#[cold]
fn unequal_shapes(at: usize, shape: &[usize], first: &[usize]) -> Error {
    Error::value_error(format!("zip: view {at} has shape {shape:?}, but view 0 has {first:?}"))
}

/// Runs `body` on each index of `plan`.
///
/// # Safety
/// At each of the plan's offsets from `first`, slot 0 must be writable as a `U`, and the other
/// slots must be valid as an `I`.
unsafe fn follow<const LANES: usize, I: Items, B, U>(
    plan: &Plan,
    first: Addresses,
    init: [B; LANES],
    body: &mut impl Body<I, B, U>,
) -> [B; LANES] {
    let mut running = Some(init);
    plan.for_each_block(&mut |Block { start, rows, columns }| {
        let sizes = [size_of::<U>()].into_iter().chain(I::SIZES.iter().copied());
        let is_dense = sizes.zip(columns.steps).all(|(size, step)| step == size as isize);
        let first = first.moved(start, 1);
        // SAFETY: the caller's promise.
        running = running.take().map(|running| unsafe {
            if is_dense {
                dense(first, rows, columns.len, running, body)
            } else {
                strided(first, rows, columns, running, body)
            }
        });
    });
    running.expect("each block hands the running value on")
}

/// A block whose rows are slices. It is compiled once for any processor of the target, and once
/// more for those x86-64 ones that have 256-bit vectors.
///
/// # Safety
/// As for [`follow`].
#[multiversion(targets("x86_64+avx2+fma+f16c"))]
#[inline(never)]
unsafe fn dense<const LANES: usize, I: Items, B, U, F: Body<I, B, U>>(
    first: Addresses,
    rows: &Axis,
    len: usize,
    mut running: [B; LANES],
    body: &mut F,
) -> [B; LANES] {
    for row in 0..rows.len {
        // SAFETY: the caller's promise.
        running = unsafe {
            I::fold_row::<LANES, B, U>(first.moved(&rows.steps, row), len, running, body)
        };
    }
    running
}

/// Any other block.
///
/// # Safety
/// As for [`follow`].
#[inline(never)]
unsafe fn strided<const LANES: usize, I: Items, B, U>(
    first: Addresses,
    rows: &Axis,
    columns: &Axis,
    mut running: [B; LANES],
    body: &mut impl Body<I, B, U>,
) -> [B; LANES] {
    for row in 0..rows.len {
        let row = first.moved(&rows.steps, row);
        // SAFETY: the caller's promise.
        running = unsafe { fold_steps(row, &columns.steps, columns.len, running, body) };
    }
    running
}

/// The innermost loop. The lanes are unrolled, so that their running values can share a vector.
///
/// # Safety
/// As for [`follow`].
#[inline(always)]
unsafe fn fold_steps<const LANES: usize, I: Items, B, U>(
    first: Addresses,
    steps: &Steps,
    len: usize,
    running: [B; LANES],
    body: &mut impl Body<I, B, U>,
) -> [B; LANES] {
    // If `body` panics, it has dropped one of these.
    let mut running = ManuallyDrop::new(running);
    macro_rules! turn {
        ($index:expr, $lane:expr) => {
            // SAFETY: the caller's promise, and each index comes once. The running value that is
            // moved out is replaced.
            unsafe {
                let at = |slot: usize| first.0[slot].offset(steps[slot] * $index as isize);
                let (next, result) = body(ptr::read(&running[$lane]), I::read(at));
                ptr::write(&raw mut running[$lane], next);
                at(0).cast::<U>().write(result);
            }
        };
    }
    for round in 0..len / LANES {
        for lane in 0..LANES {
            turn!(round * LANES + lane, lane);
        }
    }
    for index in len - len % LANES..len {
        turn!(index, 0);
    }
    ManuallyDrop::into_inner(running)
}

/// `&T` or `&mut T`.
pub trait Reference {
    /// The same kind of reference to a slice.
    type Row;
    const SIZE: usize;

    /// # Safety
    /// The element must be valid as this reference.
    unsafe fn to(element: *mut u8) -> Self;

    /// # Safety
    /// `len` elements must be valid as this reference.
    unsafe fn row(first: *mut u8, len: usize) -> Self::Row;

    fn first_of(row: Self::Row) -> *mut u8;
}

macro_rules! reference {
    ($from_raw_parts:ident $as_ptr:ident $($mut:tt)?) => {
        impl<'v, T> Reference for &'v $($mut)? T {
            type Row = &'v $($mut)? [T];
            const SIZE: usize = size_of::<T>();

            #[inline(always)]
            unsafe fn to(element: *mut u8) -> Self {
                // SAFETY: the caller's promise.
                unsafe { &$($mut)? *element.cast() }
            }

            #[inline(always)]
            unsafe fn row(first: *mut u8, len: usize) -> Self::Row {
                // SAFETY: the caller's promise.
                unsafe { slice::$from_raw_parts(first.cast(), len) }
            }

            #[inline(always)]
            fn first_of(row: Self::Row) -> *mut u8 {
                row.$as_ptr() as *mut u8
            }
        }
    };
}

reference!(from_raw_parts as_ptr);
reference!(from_raw_parts_mut as_mut_ptr mut);

/// What the closure gets: a [`Reference`], or a tuple of them.
pub trait Items: Sized {
    /// The bytes of each view's elements.
    const SIZES: &[usize];

    /// # Safety
    /// `at` must give, for each slot of a view, an element that is valid as its reference.
    unsafe fn read(at: impl Fn(usize) -> *mut u8) -> Self;

    /// # Safety
    /// As for [`follow`], for `len` neighbouring elements of each slot.
    unsafe fn fold_row<const LANES: usize, B, U>(
        first: Addresses,
        len: usize,
        running: [B; LANES],
        body: &mut impl Body<Self, B, U>,
    ) -> [B; LANES];
}

/// Where the elements of one view are.
pub struct Operand<'v> {
    first: *mut u8,
    shape: &'v [usize],
    strides: &'v [isize],
}

/// A reference to a view on the host: `&TensorView`, `&TensorMut`, `&Converted` or
/// `&mut TensorMut`.
#[diagnostic::on_unimplemented(
    message = "`zip` cannot go over `{Self}`",
    note = "pass `&view` to read a view on the host, and `&mut view` to write a `TensorMut`"
)]
pub trait View<'v>: Sealed {
    /// A reference of the same kind to an element.
    type Item: Reference;

    fn operand(self) -> Operand<'v>;
}

macro_rules! view {
    ([$($generics:tt)*] $View:ty, $as_ptr:ident $($mut:tt)?) => {
        impl<T: Element, const N: usize, $($generics)*> Sealed for &$($mut)? $View {}

        impl<'v, T: Element, const N: usize, $($generics)*> View<'v> for &'v $($mut)? $View {
            type Item = &'v $($mut)? T;

            #[inline(always)]
            fn operand(self) -> Operand<'v> {
                let first = self.$as_ptr() as *mut u8;
                Operand { first, shape: self.shape(), strides: self.strides() }
            }
        }
    };
}

view!([L: Layout] TensorView<'_, T, N, L>, as_ptr);
view!([L: Layout] TensorMut<'_, T, N, L>, as_ptr);
view!([L: Layout] TensorMut<'_, T, N, L>, as_mut_ptr mut);
view!([] Converted<'_, T, N>, as_ptr);

/// What [`zip`](super::zip) takes: a reference to a view on the host, or a tuple of up to six.
///
/// Only dlbridge implements this.
#[diagnostic::on_unimplemented(
    message = "`zip` cannot go over `{Self}`",
    note = "pass a tuple of one to six references to views on the host, as in `zip((&mut y, &x))`"
)]
pub trait Views<'v>: Sealed {
    /// A reference to one element of each view, arranged as the views are.
    type Item: Items;

    #[doc(hidden)]
    fn into_loop(self) -> Result<Loop<'v, Self::Item>>;
}

/// `$tuple` is how the views, and so their elements, are arranged.
macro_rules! items {
    ($tuple:tt: $($A:ident $slot:literal)*) => {
        #[allow(non_snake_case, unused_parens, unused_variables, unused_unsafe, clippy::unused_unit)]
        impl<$($A: Reference),*> Items for $tuple {
            const SIZES: &[usize] = &[$($A::SIZE),*];

            #[inline(always)]
            unsafe fn read(at: impl Fn(usize) -> *mut u8) -> Self {
                // SAFETY: the caller's promise.
                $(let $A = unsafe { $A::to(at($slot)) };)*
                $tuple
            }

            #[inline(always)]
            unsafe fn fold_row<const LANES: usize, R, U>(
                first: Addresses,
                len: usize,
                running: [R; LANES],
                body: &mut impl Body<Self, R, U>,
            ) -> [R; LANES] {
                /// Only from parameters does the compiler learn that the slices overlap neither
                /// each other nor what the closure has captured, which it needs to vectorise.
                #[inline(always)]
                #[allow(clippy::too_many_arguments)]
                unsafe fn apart<const LANES: usize, R, U, $($A: Reference),*>(
                    results: &mut [MaybeUninit<U>],
                    $($A: $A::Row,)*
                    running: [R; LANES],
                    body: &mut impl Body<$tuple, R, U>,
                ) -> [R; LANES] {
                    let (mut first, mut steps) = ([ptr::null_mut(); SLOTS], [0; SLOTS]);
                    let len = results.len();
                    (first[0], steps[0]) = (results.as_mut_ptr().cast(), size_of::<U>() as isize);
                    $((first[$slot], steps[$slot]) = ($A::first_of($A), $A::SIZE as isize);)*
                    // SAFETY: the slices are equally long.
                    unsafe { fold_steps(Addresses(first), &steps, len, running, body) }
                }
                // SAFETY: the caller's promise.
                unsafe {
                    let results = slice::from_raw_parts_mut(first.0[0].cast(), len);
                    apart::<LANES, R, U, $($A),*>(results, $($A::row(first.0[$slot], len),)* running, body)
                }
            }
        }
    };
}

macro_rules! views {
    ($tuple:tt => $Item:ty: $($A:ident $slot:literal)*) => {
        items!($tuple: $($A $slot)*);

        #[allow(non_snake_case)]
        impl<'v, $($A: View<'v>),*> Views<'v> for $tuple {
            type Item = $Item;

            #[inline(always)]
            fn into_loop(self) -> Result<Loop<'v, Self::Item>> {
                let $tuple = self;
                let views = [$($A.operand()),*];
                // SAFETY: the views are borrowed for `'v`, each as its elements are. No two indices
                // of a mutable view share an element.
                unsafe { Loop::new(views[0].shape, &views) }
            }
        }
    };
}

macro_rules! tuples {
    ($($($A:ident $slot:literal)*;)*) => {$(
        impl<$($A: Sealed),*> Sealed for ($($A,)*) {}

        views!(($($A,)*) => ($($A::Item,)*): $($A $slot)*);
    )*};
}

items!(():);
views!(A => A::Item: A 1);
tuples! {
    A 1;
    A 1 B 2;
    A 1 B 2 C 3;
    A 1 B 2 C 3 D 4;
    A 1 B 2 C 3 D 4 E 5;
    A 1 B 2 C 3 D 4 E 5 F 6;
}

impl<'v> Loop<'v, ()> {
    /// A loop that reads nothing.
    #[inline]
    pub fn over(shape: &'v [usize]) -> Result<Self> {
        // SAFETY: `()` has no parts.
        unsafe { Self::new(shape, &[]) }
    }
}
