//! Builds the raw form of scalars, text and other leaf values.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;

use dlbridge_abi::call::{Any, BigIntCell, ByteArray, OpaqueCell, Payload, ShapeCell, type_index};

use crate::error::memory;
use crate::object::{Object, ObjectInfo, Role};
use crate::{DataType, Device, Pointer, Result, Value, ValueRef};

const SMALL_LEN: usize = 7;

impl Value {
    /// A string that need not be valid UTF-8; that is checked when it is read.
    #[doc(hidden)]
    pub fn text(text: impl AsRef<[u8]>) -> Result<Self> {
        let text = text.as_ref();
        memory::make_room(text.len())?;
        Ok(Self::byte_string(type_index::SMALL_STR, type_index::STR, text))
    }

    /// A copy of `bytes`.
    #[doc(hidden)]
    pub fn bytes(bytes: &[u8]) -> Result<Self> {
        memory::make_room(bytes.len())?;
        Ok(Self::byte_string(type_index::SMALL_BYTES, type_index::BYTES, bytes))
    }

    fn byte_string(small_index: i32, heap_index: i32, content: &[u8]) -> Self {
        let size = content.len();
        if size <= SMALL_LEN {
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(content);
            let (small_len, payload) = (size as u32, Payload { bytes });
            // SAFETY: this is the ABI's form of such a value, which owns nothing.
            return unsafe { Self::steal(Any { type_index: small_index, small_len, payload }) };
        }
        // SAFETY: the cell is a `ByteArray` over the tail, which fits the content and the
        // terminator that C callers rely on.
        unsafe {
            Object::build(ObjectInfo::plain(heap_index), size + 1, |tail| {
                ptr::copy_nonoverlapping(content.as_ptr(), tail, size);
                tail.add(size).write(0);
                ByteArray { data: tail, size }
            })
        }
        .into()
    }

    pub(crate) fn shape(sizes: &[i64]) -> Result<Self> {
        memory::make_room(size_of_val(sizes))?;
        // SAFETY: the cell describes the tail.
        Ok(unsafe { with_words(type_index::SHAPE, sizes, |data, size| ShapeCell { data, size }) })
    }

    /// An integer from two's-complement words, least significant first.
    #[doc(hidden)]
    pub fn integer(mut words: &[i64]) -> Self {
        while let [.., below, top] = *words
            && top == below >> 63
        {
            words = &words[..words.len() - 1];
        }
        match *words {
            [] => 0.into(),
            [small] => small.into(),
            // SAFETY: the tail directly follows the cell, as the ABI wants.
            _ => unsafe { with_words(type_index::BIG_INT, words, |_, size| BigIntCell { size }) },
        }
    }

    /// Wraps an object of the host, which `owner` keeps alive.
    ///
    /// # Safety
    /// `handle` must be a `PyObject*` that lives as long as `owner`. `role` must be plain, or
    /// else come with the owner that [`ValueRef::owner_of_unconverted`] or a proxy's reader expects.
    #[doc(hidden)]
    pub unsafe fn opaque(
        handle: *mut c_void,
        role: Role,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let info = ObjectInfo { role, ..ObjectInfo::plain(type_index::OPAQUE_PY_OBJECT) };
        // SAFETY: the body starts with the cell.
        unsafe { Object::build(info, 0, |_| OpaqueBody(OpaqueCell { handle }, owner)) }.into()
    }

    /// Like [`Value::opaque`], for an object of the host that holds `instance`. It converts as that
    /// instance does, but does not count as a reference to it.
    ///
    /// # Safety
    /// `handle` must be a `PyObject*`. It and `instance` must live as long as `owner`.
    #[doc(hidden)]
    pub unsafe fn proxy<O: Send + Sync + 'static>(
        handle: *mut c_void,
        instance: &Object,
        owner: O,
    ) -> Self {
        #[repr(C)]
        struct Owner<O>(ManuallyDrop<Object>, O);
        const { assert!(align_of::<O>() <= align_of::<Object>()) };
        // SAFETY: the copy of the reference is never dropped, and is where `proxied` expects it.
        unsafe {
            Self::opaque(handle, Role::PROXY, Owner(ManuallyDrop::new(ptr::read(instance)), owner))
        }
    }
}

#[repr(C)]
struct OpaqueBody<O>(OpaqueCell, O);

impl ValueRef {
    /// Whether this is an object of the host that has not been converted yet.
    #[inline]
    pub(crate) fn is_unconverted(&self) -> bool {
        self.as_raw().type_index == type_index::OPAQUE_PY_OBJECT
            && self.as_object().and_then(Object::role) == Some(Role::UNCONVERTED)
    }

    /// The owner that an unconverted object was made with.
    ///
    /// # Safety
    /// Every copy of dlbridge must give such objects an owner with the layout of `O`.
    #[doc(hidden)]
    pub unsafe fn owner_of_unconverted<O>(&self) -> Option<&O> {
        let object = self.as_object().filter(|_| self.is_unconverted())?;
        // SAFETY: only `Value::opaque` makes such an object, and the caller knows its owner's type.
        Some(unsafe { &object.body::<OpaqueBody<O>>().1 })
    }
}

impl Object {
    /// The instance that this stands for, if it is a proxy.
    #[inline]
    pub(crate) fn proxied(&self) -> Option<&Self> {
        // SAFETY: only `Value::proxy` gives an object this role, and its owner starts so.
        (self.role() == Some(Role::PROXY)).then(|| unsafe { &self.body::<OpaqueBody<Self>>().1 })
    }
}

/// # Safety
/// `cell` must make the cell of `type_index` from the address and count of the copied words.
unsafe fn with_words<C: 'static>(
    type_index: i32,
    words: &[i64],
    cell: fn(*const i64, usize) -> C,
) -> Value {
    // SAFETY: the tail is aligned for the words and fits them.
    unsafe {
        Object::build(ObjectInfo::plain(type_index), size_of_val(words), |tail| {
            ptr::copy_nonoverlapping(words.as_ptr(), tail.cast(), words.len());
            cell(tail.cast(), words.len())
        })
    }
    .into()
}

impl From<bool> for Value {
    #[inline]
    fn from(value: bool) -> Self {
        Self::plain(type_index::BOOL, Payload { int: value.into() })
    }
}

impl From<i64> for Value {
    #[inline]
    fn from(int: i64) -> Self {
        Self::plain(type_index::INT, Payload { int })
    }
}

impl From<f64> for Value {
    #[inline]
    fn from(float: f64) -> Self {
        Self::plain(type_index::FLOAT, Payload { float })
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::byte_string(type_index::SMALL_STR, type_index::STR, text.as_bytes())
    }
}

impl From<Pointer> for Value {
    fn from(pointer: Pointer) -> Self {
        Self::plain(type_index::OPAQUE_PTR, Payload { pointer: pointer.as_ptr() })
    }
}

impl From<DataType> for Value {
    fn from(dtype: DataType) -> Self {
        let mut payload = Payload { int: 0 };
        payload.dtype = dtype.into();
        Self::plain(type_index::DATA_TYPE, payload)
    }
}

impl From<Device> for Value {
    fn from(device: Device) -> Self {
        Self::plain(type_index::DEVICE, Payload { device: device.into() })
    }
}
