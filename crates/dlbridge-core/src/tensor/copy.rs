//! Copies of tensors of any dtype and alignment.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::{ptr, slice};

use dlbridge_abi::dlpack::{FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY};
use multiversion::multiversion;

use crate::layout::Layout;
use crate::sys::heap::prefer_huge_pages;
use crate::tensor::borrow::BorrowGuard;
use crate::tensor::join::Seam;
use crate::tensor::view::iter::Offsets;
use crate::tensor::view::requirements::Refusal;
use crate::tensor::zip::plan::{Block, Plan, Spacing, Steps, Strides, dense_strides, flat_len};
use crate::{DataType, Element, Error, Result, Tensor, TensorRef, TensorView};

/// Copies elements of `size` bytes, which need not be aligned. Each side is the address of its
/// first element and its strides.
///
/// # Safety
/// At each index of `shape`, `from` must be readable, and `to` writable and apart from `from`.
unsafe fn copy_elements(
    shape: &[usize],
    size: usize,
    (from, from_strides): (*const u8, &[isize]),
    (to, to_strides): (*mut u8, &[isize]),
) {
    let sides = [from_strides, to_strides].map(|strides| Spacing { strides, size });
    // SAFETY: the caller's promise. The blocks of a plan lie within the shape.
    unsafe {
        match flat_len(shape, &sides) {
            Some(0) => {}
            Some(len) => ptr::copy_nonoverlapping(from, to, len * size),
            None => Plan::new(shape, &sides)
                .for_each_block(&mut |block| copy_block(from, to, block, size)),
        }
    }
}

/// Copies from the block's first tensor to its second.
///
/// # Safety
/// As for [`copy_elements`], at each index of the block.
unsafe fn copy_block(from: *const u8, to: *mut u8, block: &Block, size: usize) {
    /// Copies `size` bytes `len` times in each row. Where the size is a constant they are moved
    /// without a call, and where the steps are too, in vectors.
    #[inline(always)]
    unsafe fn each(
        sides: (*const u8, *mut u8),
        block: &Block,
        len: usize,
        size: usize,
        steps: [isize; 2],
    ) {
        let Block { start, rows, .. } = block;
        for row in 0..rows.len as isize {
            for column in 0..len as isize {
                let at = |side: usize| start[side] + row * rows.steps[side] + column * steps[side];
                // SAFETY: the caller's promise.
                unsafe {
                    ptr::copy_nonoverlapping(sides.0.offset(at(0)), sides.1.offset(at(1)), size)
                };
            }
        }
    }

    let (sides, len) = ((from, to), block.columns.len);
    // SAFETY: the caller's promise.
    unsafe {
        match (size, [block.columns.steps[0], block.columns.steps[1]]) {
            (_, steps) if steps == [size as isize; 2] => each(sides, block, 1, len * size, steps),
            // The source is broadcast along the row.
            (1, [0, 1]) => each(sides, block, len, 1, [0, 1]),
            (2, [0, 2]) => each(sides, block, len, 2, [0, 2]),
            (4, [0, 4]) => each(sides, block, len, 4, [0, 4]),
            (8, [0, 8]) => each(sides, block, len, 8, [0, 8]),
            (1, steps) => each(sides, block, len, 1, steps),
            (2, steps) => each(sides, block, len, 2, steps),
            (4, steps) => each(sides, block, len, 4, steps),
            (8, steps) => each(sides, block, len, 8, steps),
            (16, steps) => each(sides, block, len, 16, steps),
            (_, steps) => each(sides, block, len, size, steps),
        }
    }
}

/// The elements of `view`, in C order.
pub(super) fn to_vec<T: Element, const N: usize, L: Layout>(
    view: &TensorView<'_, T, N, L>,
) -> Result<Vec<T>> {
    let mut elements = Vec::<T>::new();
    // A broadcast tensor can be far larger than its memory.
    elements.try_reserve_exact(view.len())?;
    let to = elements.as_mut_ptr().cast();
    prefer_huge_pages(to, view.len() * size_of::<T>());
    let (from, c_order) =
        ((view.as_ptr().cast(), view.strides()), dense_strides(view.shape(), &[]));
    // SAFETY: the view keeps writers away. The vector has room for its elements, and gets them all.
    unsafe {
        copy_elements(view.shape(), size_of::<T>(), from, (to, &c_order));
        elements.set_len(view.len());
    }
    Ok(elements)
}

/// A C-contiguous tensor of what `convert` makes of each element of `tensor`, whose elements must be
/// `S` but need not be aligned. With it comes whether `convert` ever reported a loss.
pub(super) fn convert<S: Element, T: Element>(
    tensor: &TensorRef,
    convert: impl Fn(S) -> (T, bool),
) -> Result<(Tensor, bool)> {
    /// It goes on after a loss, because a loop that may stop early is not vectorised.
    #[multiversion(targets("x86_64+avx2+fma+f16c"))]
    fn run<S: Element, T: Element, F: Fn(S) -> (T, bool)>(
        from: &[S],
        to: &mut [MaybeUninit<T>],
        convert: &F,
    ) -> bool {
        // A count as wide as the elements is what the compiler vectorises best.
        let (mut narrow, mut wide) = (0u32, 0u64);
        for (&from, to) in from.iter().zip(to) {
            let (converted, is_lost) = convert(from);
            to.write(converted);
            if align_of::<S>() < 8 {
                narrow += u32::from(is_lost);
            } else {
                wide += u64::from(is_lost);
            }
        }
        narrow > 0 || wide > 0
    }

    assert!(tensor.dtype() == S::DTYPE);
    // SAFETY: `for_each_run` gives aligned elements and room for as many, and `run` fills that.
    unsafe {
        for_each_run(tensor, align_of::<S>(), T::DTYPE, &|from, to, len| {
            let from = slice::from_raw_parts(from.cast(), len);
            run(from, slice::from_raw_parts_mut(to.cast(), len), &convert)
        })
    }
}

/// Makes a C-contiguous tensor of `dtype`, and has `fill` write it run by run. That gets the address
/// of aligned, neighbouring elements of `tensor`, that of their results, and their number. Elements
/// that lie otherwise are first gathered in a buffer, so that a conversion needs only one loop.
///
/// # Safety
/// `fill` must write all of the results.
unsafe fn for_each_run(
    tensor: &TensorRef,
    alignment: usize,
    dtype: DataType,
    fill: &dyn Fn(*const u8, *mut u8, usize) -> bool,
) -> Result<(Tensor, bool)> {
    /// Shorter rows are gathered too, to save calls.
    const SHORT: usize = 32;
    /// Longer runs are cut, so that a `u32` can count their elements.
    const LONG: usize = u32::MAX as usize;

    let (size, _guard) = (tensor.check_copyable()?, tensor.borrow_to_copy()?);
    // SAFETY: the runs cover every index, and the caller's promise.
    let results = unsafe { Tensor::unwritten(dtype, tensor.shape(), None, dtype.width(), 0) }?;
    let (from, to) = (tensor.data_ptr().cast::<u8>(), results.data_ptr().cast::<u8>());
    let is_aligned = from.addr().is_multiple_of(alignment);
    if is_aligned && tensor.is_c_contiguous() && tensor.len() <= LONG {
        let is_lossy = !tensor.is_empty() && fill(from, to, tensor.len());
        return Ok((results, is_lossy));
    }

    let result_size = dtype.width() as usize / 8;
    let sides = [(tensor.strides(), size), (results.strides(), result_size)];
    let sides = sides.map(|(strides, size)| Spacing { strides, size });
    let mut buffer = [const { MaybeUninit::<u64>::uninit() }; 512];
    let (room, buffer) = (size_of_val(&buffer) / size, buffer.as_mut_ptr().cast::<u8>());
    let (mut is_lossy, at) = (false, <*mut u8>::wrapping_offset);
    Plan::led_by(tensor.shape(), &sides, &sides[1..]).for_each_block(&mut |block| {
        let Block { start, rows, columns } = block;
        if is_aligned && columns.steps[0] == size as isize && (SHORT..=LONG).contains(&columns.len)
        {
            for row in 0..rows.len as isize {
                let offset = |side: usize| start[side] + row * rows.steps[side];
                is_lossy |= fill(at(from, offset(0)), at(to, offset(1)), columns.len);
            }
            return;
        }
        block.for_each_tile((room / columns.len).max(1), room, |mut tile| {
            let (from, to, step) =
                (at(from, tile.start[0]), at(to, tile.start[1]), tile.rows.steps[1]);
            let (height, width) = (tile.rows.len, tile.columns.len);
            tile.start = Steps::default();
            (tile.rows.steps[1], tile.columns.steps[1]) = ((width * size) as isize, size as isize);
            // SAFETY: the tile is part of the borrowed tensor, and fits the buffer.
            unsafe { copy_block(from, buffer, &tile, size) };
            let rows_adjoin = step == (width * result_size) as isize;
            let (runs, len) = if rows_adjoin { (1, height * width) } else { (height, width) };
            for run in 0..runs {
                let from = buffer.wrapping_add(run * width * size);
                is_lossy |= fill(from, at(to, run as isize * step), len);
            }
        });
    });
    Ok((results, is_lossy))
}

impl Tensor {
    /// A C-contiguous copy of `parts`, which follow each other along `seam`.
    pub(super) fn joined(parts: &[&TensorRef], seam: Seam) -> Result<Self> {
        let (shape, first) = (seam.shape_of(parts)?, parts[0]);
        // SAFETY: the parts fill the shape, and after an error the tensor is freed unseen.
        let joined = unsafe {
            Self::unwritten(first.dtype(), &shape, None, first.pitch(), first.padding_flag())
        }?;
        let mut strides = Strides::from_slice(joined.strides());
        let step = if seam.is_new { strides.remove(seam.axis) } else { strides[seam.axis] };
        let mut filled = 0;
        for part in parts {
            let (size, _guard) = (part.check_copyable()?, part.borrow_to_copy()?);
            if !part.is_empty() {
                let from = (part.data_ptr().cast_const().cast(), part.strides());
                // SAFETY: the borrow keeps writers away from the part, whose elements have the
                // result's size. It fits the result from index `filled` of the seam on.
                unsafe {
                    let to = joined.data_ptr().cast::<u8>().add(filled * step as usize * size);
                    copy_elements(part.shape(), size, from, (to, &strides));
                }
            }
            filled += seam.share_of(part);
        }
        Ok(joined)
    }
}

impl TensorRef {
    /// A writable, C-contiguous copy of a tensor on the host, aligned to 64 bytes.
    pub fn copy(&self) -> Result<Tensor> {
        let (size, _guard) = (self.check_copyable()?, self.borrow_to_copy()?);
        let flags = self.raw().flags & !FLAG_READ_ONLY;
        // SAFETY: both are on the host and of one shape, the borrow keeps writers away from the
        // original, and all of the copy is written before anybody sees it.
        unsafe {
            let copy = Tensor::unwritten(self.dtype(), self.shape(), None, self.pitch(), flags)?;
            let (from, to) = (self.data_ptr().cast::<u8>(), copy.data_ptr().cast::<u8>());
            if !self.is_c_contiguous() {
                copy_elements(self.shape(), size, (from, self.strides()), (to, copy.strides()));
            } else if !self.is_empty() {
                ptr::copy_nonoverlapping(from, to, self.nbytes());
            }
            Ok(copy)
        }
    }

    fn borrow_to_copy(&self) -> Result<BorrowGuard<'_>> {
        BorrowGuard::take(self, false).ok_or_else(|| Refusal::BeingWritten.into_error(self))
    }

    /// The flag that gives a new tensor of this dtype the same pitch.
    pub(super) fn padding_flag(&self) -> u64 {
        self.raw().flags & FLAG_IS_SUBBYTE_TYPE_PADDED
    }

    /// Writes those elements of `after` into this tensor that differ from `before`.
    ///
    /// Both must be copies of this tensor. Memory that nobody meant to change is not touched.
    pub(super) fn write_changes(&self, before: &Tensor, after: &Tensor) -> Result<()> {
        let item = self.check_copyable()?;
        let is_copy = |copy: &Tensor| (copy.pitch(), copy.shape()) == (self.pitch(), self.shape());
        assert!(is_copy(before) && is_copy(after) && !self.is_read_only());
        let (before, after) = (before.to_bytes()?, after.to_bytes()?);
        let (before, after) = (before.view::<u8, 1>()?, after.view::<u8, 1>()?);
        let (before, after) = before.try_as_slice().zip(after.try_as_slice()).unwrap_or_default();
        if before == after {
            return Ok(());
        }
        let _guard =
            BorrowGuard::take(self, true).ok_or_else(|| Refusal::InUse.into_error(self))?;
        // Packed elements are compared byte by byte. If they are wider than a byte, there are more
        // bytes than elements, so the offsets continue past the last element's.
        let offsets = Offsets::new(self.shape(), self.strides()).chain(self.len() as isize..);
        let offsets = offsets.map(|offset| offset * item as isize);
        let pairs = before.chunks_exact(item).zip(after.chunks_exact(item));
        for (offset, (_, new)) in offsets.zip(pairs).filter(|(_, (old, new))| old != new) {
            // SAFETY: the offset lies within this writable host tensor, which the borrow reserves.
            unsafe {
                ptr::copy_nonoverlapping(new.as_ptr(), self.data_ptr().offset(offset).cast(), item)
            };
        }
        Ok(())
    }

    /// Overwrites a C-contiguous tensor on the host with zeros, without reading it.
    pub(crate) fn fill_with_zeros(&self) -> Result<()> {
        assert!(self.is_c_contiguous() && self.device().is_host());
        let _guard =
            BorrowGuard::take(self, true).ok_or_else(|| Refusal::InUse.into_error(self))?;
        if !self.is_empty() && !self.is_read_only() {
            // SAFETY: these are the tensor's own bytes, and the borrow keeps all views away.
            unsafe { self.data_ptr().write_bytes(0, self.nbytes()) };
        }
        Ok(())
    }

    /// How many bytes to copy at a time: one element, or one byte if the elements are packed. It
    /// fails off the host, and for packed elements that are not contiguous.
    fn check_copyable(&self) -> Result<usize> {
        if !self.device().is_host() {
            return Err(Error::new(
                "BufferError",
                format!("a tensor ({self}) off the host cannot be copied"),
            ));
        }
        match self.pitch() {
            bits if bits.is_multiple_of(8) => Ok(bits as usize / 8),
            _ if self.is_c_contiguous() => Ok(1),
            _ => Err(Error::new(
                "BufferError",
                format!("packed elements ({self}) cannot be copied one by one"),
            )),
        }
    }
}
