//! Reuses the tensors that were passed to one callback for the next, if the callback kept none.
//!
//! torch has far more state than could be reset field by field, so nearly none is. The bytes of a
//! new tensor's C++ objects are recorded, and it serves again only if they are still the same. They
//! include the reference counts, so a view, a saved tensor or a weak reference shows in them too.
//! A spare takes only a tensor of its own dtype and shape, which leaves the address to be replaced.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use dlbridge_core::for_python::{Exported, SharedLibrary};
use dlbridge_core::{DataType, Result, Tensor};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyWeakrefReference;

use super::Handle;
use super::fields::{MOST_AXES, TensorImpl};
use crate::Obj;
use crate::cpython::{FreeList, OrError, call_method, class_of, is_sole_reference};
use crate::error::Fallback;
use crate::runtime::StrongRef;
use crate::tensor::exchange::Table;
use crate::tensor::frameworks::get_or_load;
use crate::tensor::frameworks::torch::{
    Torch, is_simple, is_tensor_class, to_tensor, with_plain_torch,
};

const TENSOR_WORDS: usize = size_of::<TensorImpl>() / size_of::<usize>();
/// The words of a `StorageImpl`, whose last but one is its Python object.
const STORAGE_WORDS: usize = 12;
pub(super) const MOST_SPARES: usize = 16;

/// Nothing refers to these, and the garbage collector does not list them. They have no memory.
static SPARES: FreeList<Reusable, MOST_SPARES> = FreeList::new();

/// A torch tensor that was made for a callback.
pub(super) struct Reusable {
    pub object: StrongRef,
    /// It holds the tensor whose memory the object has.
    export: Exported,
    kind: Kind,
    when_new: State,
}

// SAFETY: the export's hold may end on any thread, and the recorded addresses are never followed.
unsafe impl Send for Reusable {}

/// All that a new tensor depends on, apart from its address.
#[derive(PartialEq)]
struct Kind {
    dtype: DataType,
    /// A plain tensor has no axis of size 0, so the rest is filled with that.
    shape: [usize; MOST_AXES],
    is_inference: bool,
}

type Words<const N: usize> = [MaybeUninit<usize>; N];

struct State {
    tensor: Words<TENSOR_WORDS>,
    storage: Words<STORAGE_WORDS>,
    /// The reference counts of the version counter.
    counter: Option<usize>,
}

/// It exists only if this torch has passed the checks of [`Reuse::load`].
struct Reuse {
    table: Table,
    is_in_inference_mode: unsafe extern "C" fn() -> bool,
    /// How many objects a new tensor shows the garbage collector. Attributes and hooks add to them.
    referents: usize,
}

static REUSE: PyOnceLock<Option<Reuse>> = PyOnceLock::new();

impl Reusable {
    /// A spare that has been given `tensor`, or a new one. `Err` returns a tensor that none can take.
    #[inline]
    pub fn of(py: Python<'_>, tensor: Tensor) -> Result<Result<Box<Self>, Tensor>> {
        let reuse = get_or_load(py, &REUSE, Reuse::load)?.as_ref();
        let Some((reuse, kind)) = reuse.and_then(|it| Some((it, it.kind_of(&tensor)?))) else {
            return Ok(Err(tensor));
        };
        // SAFETY: the list owns its boxes, and has only spares.
        unsafe {
            match SPARES.take_newest(py, |spare| spare.as_ref().kind == kind) {
                Some(spare) => Ok(Ok(Box::from_raw(spare.as_ptr()).filled(py, tensor))),
                None => reuse.make(py, tensor, kind).map(Ok),
            }
        }
    }

    /// Keeps it as a spare if it is as new.
    #[inline]
    pub fn recycle(mut self: Box<Self>, py: Python<'_>) {
        let Some(Some(reuse)) = REUSE.get(py) else { return };
        let Some(tensor) = reuse.empty(py, &mut self) else { return };
        let oldest = SPARES.push_out(py, Box::leak(self).into());
        // SAFETY: the list owned the box. No Python sees that spare die, since `empty` has just
        // found that the class has no `__del__`.
        drop(oldest.map(|it| unsafe { Box::from_raw(it.as_ptr()) }));
        drop(tensor);
    }

    /// The tensor that it was made of, if it still has that one's layout and memory.
    pub fn source(&self, py: Python<'_>) -> Option<Tensor> {
        // SAFETY: it is a torch tensor, and `REUSE` proves the layout. A storage that is unchanged
        // still holds the export.
        unsafe { self.when_new.is_that_of(self.object.bind(py)).then(|| self.export.tensor())? }
    }

    /// # Safety
    /// It must be a spare, of the kind of `tensor`.
    unsafe fn filled(mut self: Box<Self>, py: Python<'_>, tensor: Tensor) -> Box<Self> {
        let object = self.object.bind(py);
        // SAFETY: nothing else refers to a spare, so nothing sees these writes. Its storage is as
        // large as the tensor, and ends the export when it dies. `empty` has untracked the object.
        unsafe {
            let storage = fields_of(object).storage.unwrap_unchecked();
            (*storage.as_ptr()).data = tensor.data_ptr();
            self.when_new.storage = storage.cast().read();
            self.export.swap(Some(tensor));
            ffi::PyObject_GC_Track(object.as_ptr().cast());
        }
        self
    }
}

/// # Safety
/// `tensor` must be a torch tensor, and the shim must have proved its layout.
unsafe fn fields_of<'a>(tensor: &'a Obj<'_>) -> &'a TensorImpl {
    // SAFETY: the caller's promise.
    unsafe { &**Handle::of(tensor).0 }
}

impl State {
    /// # Safety
    /// As for [`fields_of`], and `tensor` must have a storage.
    unsafe fn of(tensor: &Obj<'_>) -> Self {
        // SAFETY: the caller's promise. Neither C++ class has ever been smaller than these words.
        unsafe {
            let fields = fields_of(tensor);
            Self {
                tensor: (*Handle::of(tensor).0).cast::<Words<TENSOR_WORDS>>().read(),
                storage: fields.storage.unwrap_unchecked().cast().read(),
                counter: fields.version.map(|it| it.as_ref().reference_counts.load(Relaxed)),
            }
        }
    }

    /// # Safety
    /// As for [`fields_of`].
    unsafe fn is_that_of(&self, tensor: &Obj<'_>) -> bool {
        // SAFETY: as in `of`. The storage is looked at only if its address is the recorded one, and
        // so is not null. C compares the bytes, since some are padding.
        unsafe {
            let same = |words: &[MaybeUninit<usize>], now: *const c_void| {
                libc::memcmp(words.as_ptr().cast(), now, size_of_val(words)) == 0
            };
            let fields = fields_of(tensor);
            same(&self.tensor, (*Handle::of(tensor).0).cast())
                && same(&self.storage, fields.storage.unwrap_unchecked().as_ptr().cast())
                && self.counter
                    == fields.version.map(|it| it.as_ref().reference_counts.load(Relaxed))
        }
    }
}

/// How many objects `object` shows the garbage collector.
fn count_referents(object: &Obj<'_>) -> usize {
    unsafe extern "C" fn visit(_: *mut PyObject, count: *mut c_void) -> c_int {
        // SAFETY: the argument is the counter below.
        unsafe { *count.cast::<usize>() += 1 };
        0
    }
    let mut count = 0usize;
    // SAFETY: the object and its class are alive, and the visitor fits its argument.
    unsafe {
        let traverse = (*object.get_type_ptr()).tp_traverse;
        traverse.map(|traverse| traverse(object.as_ptr(), visit, (&raw mut count).cast()));
    }
    count
}

impl Reuse {
    /// `None` for a tensor that torch needs a copy or the strides of.
    fn kind_of(&self, tensor: &Tensor) -> Option<Kind> {
        let sizes = Some(tensor.shape()).filter(|it| it.len() <= MOST_AXES && is_simple(tensor))?;
        Some(Kind {
            dtype: tensor.dtype(),
            shape: std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(0)),
            // SAFETY: any thread may call it at any time.
            is_inference: unsafe { (self.is_in_inference_mode)() },
        })
    }

    fn make(&self, py: Python<'_>, tensor: Tensor, kind: Kind) -> Result<Box<Reusable>> {
        let (object, export) = self.table.make_from(py, Exported::without_strides(tensor))?;
        // SAFETY: torch has made a dense tensor, and `load` has found the shim.
        let when_new = unsafe { State::of(&object) };
        let object = StrongRef::new(object);
        Ok(Box::new(Reusable { object, export, kind, when_new }))
    }

    /// Makes a spare of `lent` and returns its tensor, unless it was kept or changed.
    fn empty(&self, py: Python<'_>, lent: &mut Reusable) -> Option<Tensor> {
        let object = lent.object.bind(py);
        // SAFETY: the class is checked first, and `load` has seen that it takes weak references. The
        // export is swapped only if the storage that would end it has no other owner.
        unsafe {
            let class = &*object.get_type_ptr();
            let weak_references = object.as_ptr().wrapping_byte_offset(class.tp_weaklistoffset);
            let is_as_new = is_sole_reference(object)
                && is_tensor_class(&class_of(object))
                && class.tp_finalize.is_none()
                && weak_references.cast::<*mut PyObject>().read().is_null()
                && lent.when_new.is_that_of(object)
                && count_referents(object) == self.referents;
            let tensor = is_as_new.then(|| lent.export.swap(None))??;
            // Writes to the elements have changed only the memory, and this count.
            fields_of(object).version.inspect(|it| it.as_ref().version.store(0, Relaxed));
            ffi::PyObject_GC_UnTrack(object.as_ptr().cast());
            Some(tensor)
        }
    }

    #[cold]
    fn load(py: Python<'_>) -> Result<Option<Self>> {
        const IS_ENABLED: &str = "_ZN3c1013InferenceMode10is_enabledEv";
        let torch = Torch::get(py)?;
        let has_fields = torch.shim.as_ref().is_some_and(|shim| shim.ordinary.is_some());
        let is_known = cfg!(not(Py_GIL_DISABLED)) && has_fields && torch.anchoring.is_some();
        // SAFETY: the name encodes a static function without parameters, which returns a `bool`.
        let is_enabled = SharedLibrary::find("c10").and_then(|it| unsafe { it.symbol(IS_ENABLED) });
        let Some((table, is_in_inference_mode)) = torch.table.zip(is_enabled).filter(|_| is_known)
        else {
            return Ok(None);
        };
        let proven = with_plain_torch(py, || {
            let sample = to_tensor(py, Tensor::zeros::<f32>([2])?)?;
            let reuse = Self { table, is_in_inference_mode, referents: count_referents(&sample) };
            Ok((has_known_layout(&sample)? && reuse.works(py)?).then_some(reuse))
        });
        Ok(proven.unless_failed(py)?.flatten())
    }

    /// Whether each way to keep or change a tensor is noticed, and a refilled spare is right.
    fn works(&self, py: Python<'_>) -> Result<bool> {
        let sample = || {
            let tensor = Tensor::zeros::<f32>([2, 3])?;
            let kind = self.kind_of(&tensor).expect("a new tensor is simple");
            self.make(py, tensor, kind)
        };
        fn set<'py>(tensor: &Obj<'py>, name: &str) -> Result<Obj<'py>> {
            tensor.setattr(name, true).or_error(tensor.py())?;
            call_method(tensor, "dim")
        }
        // Each gives what is to be kept meanwhile, which must not be the tensor itself.
        let changes: [for<'py> fn(&Obj<'py>) -> Result<Obj<'py>>; 5] = [
            |it| set(it, "some_attribute"),
            |it| set(it, "requires_grad"),
            |it| PyWeakrefReference::new(it).map(Bound::into_any).or_error(it.py()),
            |it| call_method(it, "detach"),
            |it| call_method(&call_method(it, "t_")?, "dim"),
        ];
        for change in changes {
            let mut lent = sample()?;
            let _kept = change(lent.object.bind(py))?;
            if self.empty(py, &mut lent).is_some() {
                return Ok(false);
            }
        }
        let (mut lent, next) = (sample()?, Tensor::zeros::<f32>([2, 3])?);
        call_method(lent.object.bind(py), "zero_")?;
        if self.empty(py, &mut lent).is_none() {
            return Ok(false);
        }
        // SAFETY: it is a spare now, and the two tensors are alike.
        let lent = unsafe { lent.filled(py, next.clone()) };
        let object = lent.object.bind(py);
        let number = |found: PyResult<Obj<'_>>| found?.extract::<usize>();
        let agrees = number(object.call_method0("data_ptr")).or_error(py)?
            == next.data_ptr().addr()
            && number(object.getattr("_version")).or_error(py)? == 0;
        drop(lent);
        Ok(agrees && next.is_unique())
    }
}

/// Whether the storage ends where [`State`] expects it to, and the Python object has nothing
/// that [`Reuse::empty`] would miss.
fn has_known_layout(sample: &Obj<'_>) -> Result<bool> {
    let storage = call_method(sample, "untyped_storage")?;
    // SAFETY: it is a dense tensor, and the caller has found the shim. That word is no padding.
    unsafe {
        let (state, class) = (State::of(sample), &*sample.get_type_ptr());
        // The tensor, and its two kinds of hooks, which the collector is shown.
        let size = size_of::<PyObject>() + 3 * size_of::<usize>();
        let inline_lists = [class.tp_dictoffset, class.tp_weaklistoffset].map(|it| it > 0);
        let size = size + size_of::<usize>() * inline_lists.iter().filter(|it| **it).count();
        Ok(state.storage[STORAGE_WORDS - 2].assume_init() == storage.as_ptr().addr()
            && class.tp_basicsize as usize == size
            && class.tp_weaklistoffset != 0
            && ffi::PyObject_GC_IsTracked(sample.as_ptr()) != 0)
    }
}
