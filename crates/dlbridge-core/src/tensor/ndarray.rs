//! Conversion to and from `ndarray`, without copies.
#![allow(unsafe_code)]

use ndarray::{Array, ArrayView, ArrayViewMut, Axis, Dimension, RawArrayViewMut, ShapeBuilder};

use super::layout::Layout;
use super::owned::host_spec;
use crate::{ANY_RANK, Element, Error, Result, Tensor, TensorMut, TensorView};

/// A rank as a type.
pub struct Rank<const N: usize>;

/// The ranks that `ndarray` has a dimension type for: 0 to 6, and [`ANY_RANK`].
pub trait HasDimension {
    type Dimension: Dimension;
}

macro_rules! dimensions {
    ($($rank:tt $dimension:ident)*) => {$(
        impl HasDimension for Rank<$rank> {
            type Dimension = ndarray::$dimension;
        }
    )*};
}

dimensions!(0 Ix0 1 Ix1 2 Ix2 3 Ix3 4 Ix4 5 Ix5 6 Ix6 ANY_RANK IxDyn);

type DimensionOf<const N: usize> = <Rank<N> as HasDimension>::Dimension;

impl<T: Element, const N: usize, L: Layout> TensorView<'_, T, N, L>
where
    Rank<N>: HasDimension,
{
    fn raw_ndarray(&self) -> RawArrayViewMut<T, DimensionOf<N>> {
        let mut shape = DimensionOf::<N>::zeros(self.shape().len());
        shape.slice_mut().copy_from_slice(self.shape());
        let mut lowest = self.as_ptr().cast_mut();
        if self.tensor().is_c_contiguous() {
            // SAFETY: the elements follow the first without gaps, and their count was checked.
            return unsafe { RawArrayViewMut::from_shape_ptr(shape, lowest) };
        }
        // ndarray is built from positive strides, and the reversed axes are then turned back.
        let mut strides = shape.clone();
        let axes =
            self.shape().iter().zip(self.strides()).enumerate().filter(|(_, (size, _))| **size > 1);
        axes.clone().for_each(|(axis, (_, stride))| strides[axis] = stride.unsigned_abs());
        lowest = lowest.wrapping_byte_offset(self.tensor().byte_span().start as isize);
        // SAFETY: these are the tensor's own elements, whose reach was measured.
        let mut raw = unsafe { RawArrayViewMut::from_shape_ptr(shape.strides(strides), lowest) };
        axes.filter(|(_, (_, stride))| **stride < 0)
            .for_each(|(axis, _)| raw.invert_axis(Axis(axis)));
        raw
    }

    /// The same elements as an `ndarray` view.
    pub fn as_ndarray(&self) -> ArrayView<'_, T, DimensionOf<N>> {
        // SAFETY: the view's loan keeps writers away while `self` is borrowed.
        unsafe { self.raw_ndarray().deref_into_view() }
    }
}

impl<T: Element, const N: usize, L: Layout> TensorMut<'_, T, N, L>
where
    Rank<N>: HasDimension,
{
    /// The same elements as a mutable `ndarray` view.
    pub fn as_ndarray_mut(&mut self) -> ArrayViewMut<'_, T, DimensionOf<N>> {
        // SAFETY: the loan keeps all other views away, and no two indices share an element.
        unsafe { self.raw_ndarray().deref_into_view_mut() }
    }
}

/// Takes over the array's memory, whatever its strides.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        let (shape, mut strides) = (array.shape().to_vec(), array.strides().to_vec());
        let (mut elements, first) = array.into_raw_vec_and_offset();
        let data = elements.as_mut_ptr().wrapping_add(first.unwrap_or(0));
        let mut spec = host_spec(T::DTYPE, &shape, data.cast());
        spec.dl.strides = strides.as_mut_ptr().cast();
        // SAFETY: the shape and strides describe elements of the vector, which does not move them.
        unsafe { Self::own(spec, elements) }
    }
}

crate::convert::into_value! {
    [T: Element, D: Dimension] Array<T, D>, |array, sink| Tensor::try_from(array)?.write(sink);
}
