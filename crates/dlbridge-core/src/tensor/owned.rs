//! Tensors that keep their memory alive.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, ptr};

use dlbridge_abi::call::{Any, Payload, type_index};
use dlbridge_abi::dlpack::{DLTensor, FLAG_READ_ONLY};

use super::RawDescriptor;
use crate::convert::Read;
use crate::element::IntoElement;
use crate::object::{Object, ObjectInfo, Role};
use crate::process::host;
use crate::sys::heap::prefer_huge_pages;
use crate::tensor::descriptor::geometry::MAX_RANK;
use crate::value::Unpacked;
use crate::{DataType, Device, Element, Error, Mismatch, Result, TensorRef, Value, ValueRef};

/// The alignment of new tensors. JAX and TensorFlow copy memory that is less aligned.
const ALIGN: usize = 64;

/// A tensor of any dtype, rank and device that keeps its memory alive.
///
/// Cloning shares the memory. It dereferences to [`TensorRef`], which has the metadata and views.
///
/// ```
/// use dlbridge::{Result, Tensor};
///
/// let tensor = Tensor::zeros::<f32>([2, 3])?;
/// tensor.view_mut::<f32, 2>()?[[1, 2]] = 5.0;
/// assert_eq!(tensor.view::<f32, 2>()?.iter().sum::<f32>(), 5.0);
/// # Result::<()>::Ok(())
/// ```
#[repr(transparent)]
#[derive(Clone)]
pub struct Tensor(pub(crate) Object);

#[repr(C)]
pub(super) struct Body<O> {
    description: MaybeUninit<TensorRef>,
    pub owner: O,
}

/// Where a new tensor's elements are.
#[derive(Clone, Copy)]
enum Data {
    /// In memory that other code may reach too.
    Shared,
    /// In the memory of the tensor that is the `owner`.
    Aliased(Role),
    /// In memory that only the tensor's `owner` can reach, such as a `Vec`.
    Owned,
    /// In the tensor's own allocation.
    Inline { size: usize, zeroed: bool },
}

#[inline]
pub(super) fn host_descriptor(dtype: DataType, shape: &[usize], data: *mut u8) -> RawDescriptor {
    let dl = DLTensor {
        data: data.cast(),
        device: Device::CPU.into(),
        ndim: shape.len().try_into().unwrap_or(i32::MAX),
        dtype: dtype.into(),
        shape: shape.as_ptr().cast_mut().cast(),
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    RawDescriptor::new(dl, 0)
}

/// # Safety
/// `object` must be a tensor object.
#[inline]
pub(super) unsafe fn foreign_descriptor(object: &Object) -> RawDescriptor {
    // SAFETY: every tensor object has this cell.
    RawDescriptor::on_current_stream(*unsafe { object.body::<DLTensor>() })
}

#[inline]
fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

#[cold]
fn no_memory(dtype: DataType, shape: &[usize]) -> Error {
    Error::new("MemoryError", format!("no memory for a {dtype}{shape:?} tensor"))
}

#[cold]
fn undescribed() -> Read<Tensor> {
    Err(Mismatch::new("MemoryError", "could not be described"))
}

impl Tensor {
    /// Validates `raw` and makes a tensor object. The header, the descriptor, the shape and
    /// strides, and any inline data share one allocation. The result is `None` if there is no
    /// memory.
    ///
    /// # Safety
    /// Unless the data is inline, `owner` must keep what `raw` describes alive. Inline data must
    /// fit the shape, and be written before it is read unless it is zeroed.
    #[inline(always)]
    unsafe fn build<O: Send + Sync + 'static>(
        mut raw: RawDescriptor,
        owner: O,
        data: Data,
    ) -> Option<Read<Self>> {
        let rank = match raw.rank() {
            Ok(rank) => rank,
            Err(mismatch) => return Some(Err(mismatch)),
        };
        let dims_size = 2 * rank * size_of::<i64>();
        let tail_size = match data {
            Data::Shared | Data::Aliased(_) | Data::Owned => dims_size,
            Data::Inline { size, .. } => size.checked_add(dims_size + ALIGN)?,
        };
        let zeroed = matches!(data, Data::Inline { zeroed: true, .. });
        let mut tail = ptr::null_mut();
        // SAFETY: the body starts with a `TensorRef`, which starts with the ABI's cell. It is
        // written before the object is returned. If validation fails, the object is dropped unseen,
        // and the descriptor is a `MaybeUninit`, so nothing reads it. The tail has `2 * rank` words
        // for the shape and strides and, for inline data, `ALIGN` spare bytes for rounding up its
        // address.
        unsafe {
            let role = if let Data::Aliased(role) = data { role } else { Role::PLAIN };
            let info = ObjectInfo { role, ..ObjectInfo::plain(type_index::TENSOR) };
            let object = Object::try_build(info, tail_size, zeroed, |_, start| {
                tail = start;
                Body { description: MaybeUninit::uninit(), owner }
            })?;
            if let Data::Inline { size, .. } = data {
                raw.dl.data = tail.add(dims_size).map_addr(|at| at.next_multiple_of(ALIGN)).cast();
                prefer_huge_pages(raw.dl.data.cast(), size);
            }
            let place = object.body_ptr::<TensorRef>();
            Some(TensorRef::write(place, &raw, rank, tail.cast(), object.as_raw()).map(|()| {
                (*place).owns_memory = !matches!(data, Data::Shared | Data::Aliased(_));
                Self(object)
            }))
        }
    }

    /// A tensor on memory that `owner` keeps alive. On failure `owner` is dropped.
    ///
    /// # Safety
    /// `raw` must be truthful, and its memory and origin must live as long as `owner`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn wrap(raw: RawDescriptor, owner: impl Send + Sync + 'static) -> Read<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::build(raw, owner, Data::Shared) }.unwrap_or_else(undescribed)
    }

    /// Like [`Tensor::wrap`], for a tensor whose `role` is [`Role::ALIAS`] or [`Role::VIEWED`].
    ///
    /// # Safety
    /// As for [`Tensor::wrap`], and the `share` hook of `raw` must give `base`.
    pub(super) unsafe fn wrap_alias(raw: RawDescriptor, base: Self, role: Role) -> Read<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::build(raw, base, Data::Aliased(role)) }.unwrap_or_else(undescribed)
    }

    /// A tensor on memory that it alone owns, through `owner`.
    ///
    /// # Safety
    /// As for [`Tensor::wrap`].
    pub(super) unsafe fn own(
        raw: RawDescriptor,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let built = unsafe { Self::build(raw, owner, Data::Owned) };
        built.ok_or_else(|| Error::new("MemoryError", ""))?.map_err(|m| m.about("the new tensor"))
    }

    /// A C-contiguous tensor of zeros, aligned to 64 bytes.
    #[inline]
    pub fn zeros<T: Element>(shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::zeros_of(T::DTYPE, shape)
    }

    /// Like [`Tensor::zeros`], for a dtype that is known only at run time.
    #[inline]
    pub fn zeros_of(dtype: DataType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate(dtype, shape.as_ref(), dtype.width(), 0)
    }

    #[inline]
    pub(super) fn allocate(
        dtype: DataType,
        shape: &[usize],
        pitch: u32,
        flags: u64,
    ) -> Result<Self> {
        // SAFETY: the data is zeroed.
        unsafe { Self::with_inline_data(dtype, shape, None, pitch, flags, true) }
    }

    /// A tensor whose memory is not zeroed. No strides stand for C order.
    ///
    /// # Safety
    /// As for [`Tensor::with_inline_data`].
    pub(super) unsafe fn unwritten(
        dtype: DataType,
        shape: &[usize],
        strides: Option<&[isize]>,
        pitch: u32,
        flags: u64,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::with_inline_data(dtype, shape, strides, pitch, flags, false) }
    }

    /// # Safety
    /// Unless it is `zeroed`, every element must be written before the tensor is used. Strides
    /// must be positive, one for each axis, and leave no gaps.
    #[inline(always)]
    unsafe fn with_inline_data(
        dtype: DataType,
        shape: &[usize],
        strides: Option<&[isize]>,
        pitch: u32,
        flags: u64,
        zeroed: bool,
    ) -> Result<Self> {
        let mut raw = RawDescriptor { flags, ..host_descriptor(dtype, shape, ptr::null_mut()) };
        raw.dl.strides = strides.map_or(ptr::null_mut(), |all| all.as_ptr().cast_mut().cast());
        let count = if shape.len() > MAX_RANK || shape.contains(&0) {
            Some(0)
        } else {
            element_count(shape)
        };
        let size =
            count.and_then(|count| count.checked_mul(pitch as usize)).map(|bits| bits.div_ceil(8));
        // SAFETY: the tensor has data of its own, of the size that its shape needs.
        let built = size.and_then(
            #[inline(always)]
            |size| unsafe { Self::build(raw, (), Data::Inline { size, zeroed }) },
        );
        built.ok_or_else(|| no_memory(dtype, shape))?.map_err(|m| m.about("the new tensor"))
    }

    /// A C-contiguous copy of `elements`, aligned to 64 bytes.
    #[inline]
    pub fn from_slice<T: IntoElement>(elements: &[T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let (dtype, shape) = (T::Element::DTYPE, shape.as_ref());
        check_count(elements.len(), shape)?;
        // SAFETY: the new tensor has as many elements, which are written before anybody sees it.
        unsafe {
            let tensor = Self::with_inline_data(dtype, shape, None, dtype.width(), 0, false)?;
            ptr::copy_nonoverlapping(elements.as_ptr(), tensor.data_ptr().cast(), elements.len());
            Ok(tensor)
        }
    }

    /// A C-contiguous tensor that takes over `elements` without a copy.
    ///
    /// A `Vec` is seldom aligned to 64 bytes, so JAX and TensorFlow will get a copy.
    pub fn from_vec<T: IntoElement>(
        mut elements: Vec<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        check_count(elements.len(), shape)?;
        let raw = host_descriptor(T::Element::DTYPE, shape, elements.as_mut_ptr().cast());
        // SAFETY: the vector has as many elements as the shape, and moving it does not move them.
        // It is only ever dropped, which reads no element, so a `bool` may become any byte.
        unsafe { Self::own(raw, elements) }
    }

    /// A read-only, C-contiguous tensor on the elements of `owner`, such as an `Arc<[T]>`, a mapped
    /// file or an Arrow buffer. Nothing is copied.
    ///
    /// `as_ref` is called once. The owner is dropped with the last tensor on its memory, on any
    /// thread and without the GIL. [`bytes_as`](Self::bytes_as) gives bytes another dtype.
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// let weights: Arc<[f32]> = Arc::new([1.0, 2.0, 3.0, 4.0]);
    /// let tensor = dlbridge::Tensor::from_owner(weights.clone(), [2, 2])?;
    /// assert_eq!(tensor.view::<f32, 2>()?.as_ptr(), weights.as_ptr());
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn from_owner<T: Element>(
        owner: impl AsRef<[T]> + Send + Sync + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let owner = Arc::new(owner);
        let elements = ptr::from_ref::<[T]>((*owner).as_ref()).cast_mut();
        // SAFETY: the elements are borrowed from the owner, and the flag forbids writing them.
        unsafe { Self::over(UserOwner::new(owner), elements, shape.as_ref(), FLAG_READ_ONLY) }
    }

    /// Like [`Tensor::from_owner`], but the tensor can be written.
    pub fn from_owner_mut<T: Element>(
        owner: impl AsMut<[T]> + Send + Sync + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let mut owner = Arc::new(owner);
        let elements = ptr::from_mut(Arc::get_mut(&mut owner).expect("it is new").as_mut());
        // SAFETY: the elements are borrowed mutably from the owner.
        unsafe { Self::over(UserOwner::new(owner), elements, shape.as_ref(), 0) }
    }

    /// # Safety
    /// `elements` must be a borrow of what `owner` holds, and a mutable one unless `flags` say
    /// read-only. Nothing else may have been borrowed from it since.
    unsafe fn over<T: Element>(
        owner: UserOwner,
        elements: *mut [T],
        shape: &[usize],
        flags: u64,
    ) -> Result<Self> {
        check_count(elements.len(), shape)?;
        let raw = RawDescriptor { flags, ..host_descriptor(T::DTYPE, shape, elements.cast()) };
        // SAFETY: the borrow lasts until the owner is dropped, since a `UserOwner` neither moves
        // nor uses what it holds. The slice has as many elements as the shape.
        unsafe { Self::wrap(raw, owner) }.map_err(|mismatch| mismatch.about("the new tensor"))
    }

    /// Validates the tensor object of another library that `value` holds.
    #[doc(hidden)]
    pub fn adopt(value: &ValueRef) -> Read<Self> {
        let Unpacked::ForeignTensor(object) = value.unpack() else {
            return Err(Mismatch::wrong_type("a tensor", value.type_name()));
        };
        // SAFETY: it is a tensor object, which keeps the memory alive.
        unsafe { Self::wrap(foreign_descriptor(object), object.clone()) }
    }

    /// Whether dlbridge allocated the memory and nothing else, in any language, can reach it.
    ///
    /// A buffer that was passed to a callback may be reused only then: Python may have kept it.
    #[inline]
    pub fn is_unique(&self) -> bool {
        self.owns_memory && self.0.is_unique()
    }

    /// The tensor as an object of the call ABI.
    #[doc(hidden)]
    #[inline]
    pub fn as_object(&self) -> &Object {
        &self.0
    }

    /// The tensor that `value` is known to hold.
    ///
    /// # Safety
    /// `value` must have been made from a `Tensor`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn in_value(value: &ValueRef) -> &Self {
        // SAFETY: the caller's promise; this type is transparent over the object's address.
        unsafe { &*(&raw const value.as_raw().payload.object).cast() }
    }

    /// Takes `value` over if it holds one of our tensors.
    #[inline]
    pub(crate) fn take_over(value: Value) -> Result<Self, Value> {
        let Unpacked::Tensor(tensor) = value.unpack() else { return Err(value) };
        // SAFETY: the value is forgotten, so its reference moves to the result.
        let tensor = unsafe { ptr::read(tensor) };
        let _ = ManuallyDrop::new(value);
        Ok(tensor)
    }
}

/// Keeps a user's value in place, and has the host drop it where a destructor may wait.
///
/// The value is in an `Arc` because its elements may lie inside it, and moving a `Box` would end
/// the borrow of those.
struct UserOwner(Option<Object>);

impl UserOwner {
    fn new<O: Send + Sync + 'static>(value: Arc<O>) -> Self {
        let may_block = std::mem::needs_drop::<O>();
        let info = ObjectInfo { may_block, ..ObjectInfo::plain(type_index::OBJECT) };
        // SAFETY: a plain object has no cell, and the body is `Send + Sync`.
        Self(Some(unsafe { Object::build(info, 0, |_| value) }))
    }
}

/// Frameworks drop tensors with the GIL, and so do dlbridge's own wrappers.
impl Drop for UserOwner {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(host::release_unlocked);
    }
}

#[inline]
fn check_count(given: usize, shape: &[usize]) -> Result<()> {
    if element_count(shape) == Some(given) {
        return Ok(());
    }
    Err(Error::value_error(format!("{given} elements do not make a tensor of shape {shape:?}")))
}

impl Deref for Tensor {
    type Target = TensorRef;

    #[inline]
    fn deref(&self) -> &TensorRef {
        // SAFETY: a `Tensor` always holds a tensor object that a copy of dlbridge made.
        unsafe { self.0.body() }
    }
}

impl From<Tensor> for Value {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        let payload = Payload { object: tensor.0.into_raw() };
        // SAFETY: the value takes over the reference to a tensor object.
        unsafe { Self::steal(Any { type_index: type_index::TENSOR, small_len: 0, payload }) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}
