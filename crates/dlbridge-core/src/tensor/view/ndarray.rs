//! Conversion to and from `ndarray`, without copies.
#![allow(unsafe_code)]

use ndarray::{Array, ArrayView, ArrayViewMut, Axis, Dimension, ShapeBuilder};

use crate::element::IntoElement;
use crate::tensor::owned::host_descriptor;
use crate::tensor::view::layout::Layout;
use crate::tensor::view::rank::Rank;
use crate::{ANY_RANK, Element, Error, Result, Tensor, TensorMut, TensorView};

/// The ranks that `ndarray` has a dimension type for: 0 to 6, and [`ANY_RANK`].
#[diagnostic::on_unimplemented(
    message = "`ndarray` has no dimension type for `{Self}`",
    note = "use a rank from 0 to 6, or `ANY_RANK`"
)]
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

/// `ndarray` accepts no negative strides when it makes a view from a pointer. So the view starts at
/// the lowest address with positive strides, and the reversed axes are then inverted.
macro_rules! ndarray_view {
    ($View:ident, $view:expr) => {{
        let (tensor, first) = ($view.tensor(), $view.as_ptr().cast_mut());
        let mut shape = DimensionOf::<N>::zeros(tensor.rank());
        shape.slice_mut().copy_from_slice(tensor.shape());
        if tensor.is_c_contiguous() {
            $View::from_shape_ptr(shape, first)
        } else {
            let mut strides = shape.clone();
            let axes = (0..tensor.rank()).filter(|&axis| tensor.shape()[axis] > 1);
            axes.clone().for_each(|axis| strides[axis] = tensor.strides()[axis].unsigned_abs());
            let lowest = first.wrapping_byte_offset(tensor.byte_span().start as isize);
            let mut view = $View::from_shape_ptr(shape.strides(strides), lowest);
            axes.filter(|&axis| tensor.strides()[axis] < 0)
                .for_each(|axis| view.invert_axis(Axis(axis)));
            view
        }
    }};
}

impl<T: Element, const N: usize, L: Layout> TensorView<'_, T, N, L>
where
    Rank<N>: HasDimension,
{
    /// The same elements as an `ndarray` view.
    ///
    /// ```
    /// use dlbridge::Tensor;
    /// use dlbridge::ndarray::array;
    ///
    /// let tensor = Tensor::try_from(array![[1.0, 2.0], [3.0, 4.0]])?;
    /// assert_eq!(tensor.view::<f64, 2>()?.as_ndarray().column(1), array![2.0, 4.0]);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn as_ndarray(&self) -> ArrayView<'_, T, DimensionOf<N>> {
        // SAFETY: these are the tensor's own elements, and validation found that their offsets do
        // not overflow. The view's borrow keeps writers away while `self` is borrowed.
        unsafe { ndarray_view!(ArrayView, self) }
    }
}

impl<T: Element, const N: usize, L: Layout> TensorMut<'_, T, N, L>
where
    Rank<N>: HasDimension,
{
    /// The same elements as a mutable `ndarray` view.
    pub fn as_ndarray_mut(&mut self) -> ArrayViewMut<'_, T, DimensionOf<N>> {
        // SAFETY: as in `as_ndarray`; the borrow keeps all other views away, and no two indices
        // share an element.
        unsafe { ndarray_view!(ArrayViewMut, self) }
    }
}

/// Takes over the array's memory, whatever its strides.
impl<T: IntoElement, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        let (shape, mut strides) = (array.shape().to_vec(), array.strides().to_vec());
        let first = array.as_ptr().addr();
        #[allow(deprecated, reason = "ndarray 0.15 has no other way")]
        let mut elements = array.into_raw_vec();
        let data = elements.as_mut_ptr().with_addr(first);
        let mut raw = host_descriptor(T::Element::DTYPE, &shape, data.cast());
        raw.dl.strides = strides.as_mut_ptr().cast();
        // SAFETY: the shape and strides describe elements of the vector, which does not move them.
        // It is only ever dropped, which reads no element, so a `bool` may become any byte.
        unsafe { Self::own(raw, elements) }
    }
}
