//! Chooses the order in which a loop visits the elements of several tensors of one shape.
//!
//! This is arithmetic on offsets, and is compiled once. Whatever the order, the blocks of a plan
//! cover each index exactly once, which the loops rely on.

use std::array;

use smallvec::{SmallVec, smallvec};

/// The most tensors in one loop: a new one for the results, and six views.
pub const SLOTS: usize = 7;

/// A number of bytes for each tensor.
pub type Steps = [isize; SLOTS];

pub type Strides = SmallVec<[isize; 6]>;

/// How one tensor of a loop lies in memory. The default stands for no tensor.
#[derive(Clone, Copy, Default)]
pub struct Spacing<'a> {
    pub strides: &'a [isize],
    /// The bytes of one element.
    pub size: usize,
}

impl Spacing<'_> {
    fn step(&self, axis: usize) -> isize {
        self.strides.get(axis).map_or(0, |stride| stride * self.size as isize)
    }
}

/// One level of a nest of loops.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub steps: Steps,
}

impl Axis {
    pub const ONCE: Self = Self { len: 1, steps: [0; SLOTS] };

    #[inline]
    fn of(shape: &[usize], tensors: &[Spacing<'_>], at: usize) -> Self {
        let mut axis = Self { len: shape[at], ..Self::ONCE };
        axis.steps.iter_mut().zip(tensors).for_each(|(step, tensor)| *step = tensor.step(at));
        axis
    }

    /// The offsets that lie `count` steps after `start`.
    #[inline(always)]
    fn after(&self, start: &Steps, count: usize) -> Steps {
        array::from_fn(|slot| start[slot] + count as isize * self.steps[slot])
    }

    /// Whether one step of `outer` leads every tensor to just where this axis ends.
    fn continues_as(&self, outer: &Self) -> bool {
        let end = |step: isize| step.checked_mul(self.len as isize);
        self.steps.iter().zip(outer.steps).all(|(&step, next)| end(step) == Some(next))
    }
}

/// The two innermost loops, which are all that is compiled for each closure.
pub struct Block {
    /// The offsets of the block's first element.
    pub start: Steps,
    pub rows: Axis,
    pub columns: Axis,
}

impl Block {
    /// Cuts the block into tiles of at most `height` rows and `width` columns.
    #[inline]
    pub fn for_each_tile(&self, height: usize, width: usize, mut visit: impl FnMut(Self)) {
        let Self { start, rows, columns } = self;
        let mut row = 0;
        while row < rows.len {
            let mut column = 0;
            while column < columns.len {
                visit(Self {
                    start: columns.after(&rows.after(start, row), column),
                    rows: Axis { len: height.min(rows.len - row), ..*rows },
                    columns: Axis { len: width.min(columns.len - column), ..*columns },
                });
                column += width;
            }
            row += height;
        }
    }
}

/// A nest of loops over tensors of one shape.
#[derive(Clone)]
pub struct Plan {
    start: Steps,
    /// At least two, from the innermost outwards.
    axes: SmallVec<[Axis; 4]>,
    /// The rows and columns of a tile, if the loop goes by tiles.
    tile: Option<(usize, usize)>,
}

impl Plan {
    /// Follows memory as closely as the tensors allow, in as few loops as possible.
    pub fn new(shape: &[usize], tensors: &[Spacing<'_>]) -> Self {
        Self::led_by(shape, tensors, tensors)
    }

    /// Like [`Plan::new`], but only `leaders` decide which axis is the innermost.
    pub fn led_by(shape: &[usize], tensors: &[Spacing<'_>], leaders: &[Spacing<'_>]) -> Self {
        if let Some(axes) = tiny_axes(shape, tensors) {
            return Self { start: [0; SLOTS], axes: SmallVec::from_slice(&axes), tile: None };
        }
        let mut plan = Self { start: [0; SLOTS], axes: SmallVec::new(), tile: None };
        if shape.contains(&0) {
            plan.axes.push(Axis { len: 0, ..Axis::ONCE });
        }
        for at in inside_out(shape, leaders) {
            plan.enclose(Axis::of(shape, tensors, at));
        }
        plan.axes.resize(plan.axes.len().max(2), Axis::ONCE);
        plan.tile();
        plan
    }

    /// Adds an outer loop, or lengthens the outermost one if that comes to the same.
    fn enclose(&mut self, mut axis: Axis) {
        if axis.steps.iter().all(|&step| step <= 0) {
            self.start = axis.after(&self.start, axis.len - 1);
            axis.steps = axis.steps.map(|step| -step);
        }
        match self.axes.last_mut() {
            Some(inner) if inner.continues_as(&axis) => inner.len *= axis.len,
            _ => self.axes.push(axis),
        }
    }

    /// A tensor that is transposed against the others uses one element of each cache line that a
    /// row loads. So its own fastest axis becomes that of the rows, and the loop goes by tiles,
    /// which are small enough that the next row finds those lines still in the cache.
    fn tile(&mut self) {
        let fastest = |slot: usize| {
            let step = |axis: usize| self.axes[axis].steps[slot].unsigned_abs();
            (1..self.axes.len())
                .filter(|&axis| (1..step(0)).contains(&step(axis)))
                .min_by_key(|&axis| step(axis))
        };
        let Some((slot, axis)) = (0..SLOTS).find_map(|slot| Some((slot, fastest(slot)?))) else {
            return;
        };
        self.axes[1..=axis].rotate_right(1);
        // A usual first-level cache holds only eight lines whose addresses differ by multiples of
        // 4 KiB. So the larger the power of two in the step, the narrower a tile must be.
        let twos = self.axes[0].steps[slot].trailing_zeros().clamp(7, 12);
        let width = 8usize << (12 - twos);
        self.tile = Some(((4096 / width).clamp(64, 256), width));
    }

    pub fn for_each_block(&self, visit: &mut dyn FnMut(&Block)) {
        if self.axes[0].len > 0 {
            self.descend(self.axes.len() - 1, &self.start, visit);
        }
    }

    fn descend(&self, level: usize, start: &Steps, visit: &mut dyn FnMut(&Block)) {
        let (rows, columns) = (&self.axes[level], &self.axes[0]);
        if level > 1 {
            (0..rows.len).for_each(|at| self.descend(level - 1, &rows.after(start, at), visit));
            return;
        }
        let block = Block { start: *start, rows: *rows, columns: *columns };
        match self.tile {
            Some((height, width)) => block.for_each_tile(height, width, |tile| visit(&tile)),
            None => visit(&block),
        }
    }

    /// Two plans that share out the indices, unless there is at most one.
    #[cfg(feature = "rayon")]
    pub fn halve(mut self) -> (Self, Option<Self>) {
        let Some(at) = self.axes.iter().rposition(|axis| axis.len > 1) else { return (self, None) };
        let (mut rest, half) = (self.clone(), self.axes[at].len / 2);
        rest.start = self.axes[at].after(&self.start, half);
        rest.axes[at].len -= half;
        self.axes[at].len = half;
        (self, Some(rest))
    }
}

/// The columns and rows of a vector or matrix so small that choosing an order would take longer
/// than the loop.
#[inline]
fn tiny_axes(shape: &[usize], tensors: &[Spacing<'_>]) -> Option<[Axis; 2]> {
    let axis = |at| Axis::of(shape, tensors, at);
    match *shape {
        [2..=128] => Some([axis(0), Axis::ONCE]),
        [rows @ 2..=64, columns @ 2..=64] if rows * columns <= 128 => Some([axis(1), axis(0)]),
        _ => None,
    }
}

/// The axes that need a loop, from the one whose steps are shortest to the longest. Ties keep
/// C order, and so does an axis along which every tensor is broadcast.
fn inside_out(shape: &[usize], tensors: &[Spacing<'_>]) -> SmallVec<[usize; 6]> {
    // The strides of an empty tensor, and those of an axis of size 1, are arbitrary.
    if shape.contains(&0) {
        return SmallVec::new();
    }
    let reach = |axis: usize| {
        tensors.iter().map(|each| each.step(axis).unsigned_abs()).fold(0, usize::saturating_add)
    };
    let mut order = SmallVec::<[usize; 6]>::new();
    for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] > 1) {
        let own = reach(axis);
        let inner = order.iter().rposition(|&inner| own == 0 || reach(inner) <= own);
        order.insert(inner.map_or(0, |inner| inner + 1), axis);
    }
    order
}

/// Strides without gaps, whose axes are in the order that `tensors` have in memory. With no
/// tensors, that is C order.
pub fn dense_strides(shape: &[usize], tensors: &[Spacing<'_>]) -> Strides {
    let mut strides: Strides = smallvec![0; shape.len()];
    let (mut order, mut stride) = (inside_out(shape, tensors).into_iter(), 1isize);
    for axis in (0..shape.len()).rev() {
        let axis = if shape[axis] > 1 { order.next().unwrap_or(axis) } else { axis };
        strides[axis] = stride;
        // A shape that overflows is refused when the tensor is allocated.
        stride = stride.wrapping_mul(shape[axis].max(1) as isize);
    }
    strides
}

/// The number of elements, if all `tensors` are C-contiguous and so need no plan.
#[inline(always)]
pub fn flat_len(shape: &[usize], tensors: &[Spacing<'_>]) -> Option<usize> {
    let mut len = 1usize;
    for (axis, &size) in shape.iter().enumerate().rev() {
        if size > 1 && !tensors.iter().all(|each| each.strides[axis] == len as isize) {
            return None;
        }
        len = len.wrapping_mul(size);
    }
    Some(len)
}
