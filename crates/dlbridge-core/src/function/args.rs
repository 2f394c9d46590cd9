//! Packs a call's arguments as values on the stack, borrowing them where it can.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use dlbridge_abi::call::{Any, ObjectHeader, Payload, type_index};
use dlbridge_abi::dlpack::DLTensor;
use smallvec::SmallVec;

use crate::convert::Packer;
use crate::error::memory;
use crate::object::Object;
use crate::{Error, IntoValue, Result, Sink, Value, ValueRef};

/// The arguments of one call. The last ones may have names.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    values: &'a [ValueRef],
    names: &'a [ValueRef],
}

impl<'a> Args<'a> {
    /// `names` are strings, and belong to the last of `values`.
    #[inline]
    pub fn new(values: &'a [ValueRef], names: &'a [ValueRef]) -> Self {
        assert!(names.len() <= values.len(), "more names than arguments");
        Self { values, names }
    }

    /// # Safety
    /// The parts must have come from one `Args` that is still borrowed for `'a`.
    #[inline(always)]
    pub(super) unsafe fn from_raw_parts(
        (values, count): (*const ValueRef, usize),
        (names, named): (*const ValueRef, usize),
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                values: slice::from_raw_parts(values, count),
                names: slice::from_raw_parts(names, named),
            }
        }
    }

    /// Arguments without names.
    #[inline]
    pub fn positional(values: &'a [ValueRef]) -> Self {
        Self { values, names: &[] }
    }

    /// All values, the named ones last.
    #[inline]
    pub fn values(self) -> &'a [ValueRef] {
        self.values
    }

    /// The names of the last values.
    #[inline]
    pub fn names(self) -> &'a [ValueRef] {
        self.names
    }
}

/// [`Args`] with a C layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawArgs<'a> {
    starts: [*const ValueRef; 2],
    counts: [usize; 2],
    borrowed: PhantomData<Args<'a>>,
}

impl<'a> RawArgs<'a> {
    /// The same arguments.
    pub fn new(Args { values, names }: Args<'a>) -> Self {
        Self {
            starts: [values.as_ptr(), names.as_ptr()],
            counts: [values.len(), names.len()],
            borrowed: PhantomData,
        }
    }

    /// The same arguments.
    pub fn get(self) -> Args<'a> {
        let [values, names] = [0, 1].map(|part| (self.starts[part], self.counts[part]));
        // SAFETY: the fields came from arguments that are borrowed for `'a`.
        unsafe { Args::from_raw_parts(values, names) }
    }
}

/// Passes a value so that the callee takes over this reference instead of adding its own.
///
/// If it was the only reference, the callee is the sole owner and may reuse the value in place.
///
/// ```
/// use dlbridge::{Function, Move, Tensor};
///
/// let is_unique = Function::new(|x: Tensor| x.is_unique());
/// let x = Tensor::zeros::<f32>([3])?;
/// assert!(!is_unique.call::<bool>((&x,))?);
/// assert!(is_unique.call::<bool>((Move(x),))?);
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct Move<T>(pub T);

impl<T: IntoValue> IntoValue for Move<T> {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output>
    where
        Self: 'a,
    {
        sink.moved(Value::new(self.0)?)
    }

    fn output_hint() -> crate::Hint {
        T::output_hint()
    }
}

/// Holds an argument that is passed with [`Move`]. The call ABI passes the address of this slot,
/// which it calls an rvalue reference, and the callee takes the object by leaving null here.
#[repr(transparent)]
pub struct MoveSlot(AtomicPtr<ObjectHeader>);

impl MoveSlot {
    /// A slot that owns `object` until someone takes it.
    pub fn new(object: Object) -> Self {
        Self(AtomicPtr::new(object.into_raw()))
    }

    pub(crate) fn take_object(&self) -> Option<Object> {
        // SAFETY: the slot owns one reference, and the swap gives it to one caller.
        unsafe { Object::steal(self.0.swap(ptr::null_mut(), Ordering::AcqRel)) }
    }

    /// Undoes [`MoveSlot::take_object`].
    pub(crate) fn put_back(&self, object: Object) {
        self.0.store(object.into_raw(), Ordering::Release);
    }

    /// Empties the slot.
    pub fn take(&self) -> Result<Value> {
        let taken = self.take_object().map(Value::from);
        taken.ok_or_else(|| Error::value_error("the value has already been moved"))
    }
}

impl Drop for MoveSlot {
    fn drop(&mut self) {
        self.take_object();
    }
}

/// One converted argument, which keeps its value alive or borrowed while the call runs.
pub enum Packed<'a> {
    Owned(Value),
    Borrowed(Borrowed<'a>),
    Moved(MoveSlot),
}

pub struct Borrowed<'a>(Any, PhantomData<&'a ValueRef>);

impl<'a> Packed<'a> {
    #[inline]
    fn borrowed(type_index: i32, payload: Payload) -> Self {
        Self::Borrowed(Borrowed(Any { type_index, small_len: 0, payload }, PhantomData))
    }

    #[inline]
    pub fn value(value: &'a ValueRef) -> Self {
        Self::Borrowed(Borrowed(*value.as_raw(), PhantomData))
    }

    #[inline]
    pub fn object(object: &'a Object) -> Self {
        Self::borrowed(object.type_index(), Payload { object: object.as_raw() })
    }

    pub fn lent_tensor(tensor: &'a crate::TensorRef) -> Self {
        let pointer = ptr::from_ref::<DLTensor>(tensor.as_dlpack()).cast_mut().cast();
        Self::borrowed(type_index::DL_TENSOR_PTR, Payload { pointer })
    }

    /// The raw form, valid while `self` is neither moved nor dropped.
    #[inline]
    fn as_raw(&self) -> Any {
        match self {
            Self::Owned(value) => *value.as_raw(),
            Self::Borrowed(borrowed) => borrowed.0,
            Self::Moved(slot) => Any {
                type_index: type_index::OBJECT_RVALUE_REF,
                small_len: 0,
                payload: Payload { pointer: slot.0.as_ptr().cast() },
            },
        }
    }

    #[inline]
    pub fn into_value(self) -> Result<Value> {
        match self {
            Self::Owned(value) => Ok(value),
            // SAFETY: the value is borrowed for `'a`.
            Self::Borrowed(borrowed) => unsafe { ValueRef::from_raw(&borrowed.0) }.to_value(),
            Self::Moved(slot) => slot.take(),
        }
    }
}

/// The arguments of [`Function::call`](crate::Function::call): a tuple of up to 12
/// [`IntoValue`]s, a `Vec` of one such type, or a slice of values. Only dlbridge implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of arguments",
    note = "pass a tuple; one argument is written `(x,)`"
)]
pub trait IntoArgs: crate::convert::sealed::Arguments {
    /// Packs the arguments and lends them to `call`.
    #[doc(hidden)]
    #[inline(always)]
    fn lend<R>(self, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R>
    where
        Self: Sized,
    {
        self.lend_with(Packer::new(), call)
    }

    /// Like `lend`, for a callee that `packer` knows.
    #[doc(hidden)]
    fn lend_with<R>(
        self,
        packer: Packer<'_>,
        call: impl FnOnce(&[ValueRef]) -> Result<R>,
    ) -> Result<R>;

    /// How many arguments there are.
    #[doc(hidden)]
    fn argument_count(&self) -> usize;

    /// Converts each argument with `sink`, and gives it to `push`.
    #[doc(hidden)]
    fn convert_each<'a, S: Sink<'a>>(self, sink: S, push: impl FnMut(S::Output)) -> Result<()>
    where
        Self: 'a;
}

/// The methods of `IntoArgs` that are the same for every slice and vector.
macro_rules! convert_each_element {
    (|$element:ident| $argument:expr) => {
        fn argument_count(&self) -> usize {
            self.len()
        }

        fn convert_each<'a, S: Sink<'a>>(
            self,
            sink: S,
            mut push: impl FnMut(S::Output),
        ) -> Result<()>
        where
            Self: 'a,
        {
            for (index, $element) in IntoIterator::into_iter(self).enumerate() {
                memory::pace(index)?;
                push($argument.into_value(sink)?);
            }
            Ok(())
        }
    };
}

impl IntoArgs for &[ValueRef] {
    convert_each_element!(|value| value);

    #[inline]
    fn lend_with<R>(self, _: Packer<'_>, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R> {
        call(self)
    }
}

impl IntoArgs for &[Value] {
    convert_each_element!(|value| value);

    #[inline]
    fn lend_with<R>(self, _: Packer<'_>, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R> {
        call(Value::as_refs(self))
    }
}

impl IntoArgs for &[&ValueRef] {
    convert_each_element!(|value| *value);

    fn lend_with<R>(self, _: Packer<'_>, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R> {
        memory::make_room_for_arguments(self.len())?;
        let raw: SmallVec<[Any; 8]> = self.iter().map(|value| *value.as_raw()).collect();
        // SAFETY: `self` keeps the values borrowed.
        call(unsafe { ValueRef::from_raw_slice(&raw) })
    }
}

impl<T: IntoValue> IntoArgs for Vec<T> {
    convert_each_element!(|value| value);

    fn lend_with<R>(
        self,
        packer: Packer<'_>,
        call: impl FnOnce(&[ValueRef]) -> Result<R>,
    ) -> Result<R> {
        memory::make_room_for_arguments(self.len())?;
        let mut packed = SmallVec::<[_; 8]>::with_capacity(self.len());
        for argument in self {
            memory::pace(packed.len())?;
            packed.push(argument.into_value(packer)?);
        }
        memory::make_room_for_arguments(packed.len())?;
        let raw: SmallVec<[Any; 8]> = packed.iter().map(Packed::as_raw).collect();
        // SAFETY: `packed` stays in place until the call is over.
        call(unsafe { ValueRef::from_raw_slice(&raw) })
    }
}

macro_rules! tuple_args {
    ($($T:ident $index:tt),*) => {
        impl<$($T: IntoValue),*> IntoArgs for ($($T,)*) {
            #[inline(always)]
            #[allow(non_snake_case, unused_variables)]
            fn lend_with<R>(self, packer: Packer<'_>, call: impl FnOnce(&[ValueRef]) -> Result<R>) -> Result<R> {
                // One variable each, so that the compiler sees which have nothing to drop.
                $(let $T = self.$index.into_value(packer)?;)*
                let raw = [$($T.as_raw()),*];
                // SAFETY: the packed values stay in place until the call is over.
                call(unsafe { ValueRef::from_raw_slice(&raw) })
            }

            #[inline(always)]
            fn argument_count(&self) -> usize {
                <[usize]>::len(&[$($index),*])
            }

            #[inline(always)]
            #[allow(unused_mut, unused_variables)]
            fn convert_each<'a, S: Sink<'a>>(self, sink: S, mut push: impl FnMut(S::Output)) -> Result<()>
            where
                Self: 'a,
            {
                $(push(self.$index.into_value(sink)?);)*
                Ok(())
            }
        }
    };
}

tuple_args!();
crate::convert::for_each_tuple!(tuple_args);
