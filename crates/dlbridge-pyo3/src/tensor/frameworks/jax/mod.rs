//! JAX.

mod placement;

use std::ops::Deref;

use dlbridge_abi::dlpack::type_code;
use dlbridge_core::for_python::Read;
use dlbridge_core::{Device, Mismatch, Result, Tensor, TensorRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

#[cfg(feature = "package")]
pub(crate) use self::placement::importable;
use super::{force_read_only, lookup, within};
use crate::convert::{Frame, Lineage, Route, Rule, type_name};
use crate::cpython::{OrError, call, call_method, class_of, optional_attribute};
use crate::error::is_ordinary;
use crate::runtime::StrongRef;
use crate::tensor::{
    Adapter, Protection, allocation, buffer, capsule, copy_unless, dunder, unfit_for, unpinned,
};
use crate::{Obj, TypeObj};

pub(crate) static TRACER: Rule = Rule {
    claims: |class| Ok(class.inherits("jax", "Tracer")),
    route: Route::Tensor(&Adapter::importing(|_, _| {
        Err(Mismatch::new(
            "TypeError",
            "is being traced by JAX, so it has no values; make the function an op with dlbridge.op",
        ))
    })),
};

pub(crate) static ARRAY: Rule = Rule {
    claims: |class| Ok(class.inherits("jax", "Array") || class.inherits("jaxlib", "ArrayImpl")),
    route: Route::Tensor(&ADAPTER),
};

static ADAPTER: Adapter = Adapter {
    package: Some("jax"),
    protection: Protection::Immutable,
    #[cfg(feature = "package")]
    way_in: |array| {
        Ok(if or_refused(array, buffer::import(array)).is_ok_and(|it| it.is_some()) {
            buffer::WAY_IN
        } else {
            dunder::WAY_IN
        })
    },
    borrow: |array, frame| {
        note_class(&class_of(array));
        borrow(array, frame)
    },
    numpy_may_copy: |array| {
        let is_sharded = optional_attribute(array, "__dlpack__")?.is_some()
            && !call_method(array, "is_deleted")?.is_truthy().or_error(array.py())?
            && !is_true(array, "is_fully_replicated")?;
        Ok(is_sharded && placement::are_cpus(&call_method(array, "devices")?)?)
    },
    export,
    // Each result of JAX's is a new buffer. Under `jit` there would be none yet.
    allocate: |like, wanted| {
        let eagerly = call(&lookup(like.py(), "jax", "ensure_compile_time_eval")?, &[])?;
        within(&eagerly, || allocation::in_namespace(like, wanted))
    },
    produces: |class| {
        let lineage = Lineage::of(class);
        Ok(lineage.is("jax", "Array") || lineage.is("jaxlib", "ArrayImpl"))
    },
    ..Adapter::importing(import)
};

/// `ArrayImpl`, once one has come in.
static ARRAY_CLASS: PyOnceLock<StrongRef> = PyOnceLock::new();

fn note_class(class: &TypeObj<'_>) {
    if ARRAY_CLASS.get(class.py()).is_none() && Lineage::of(class).is("jaxlib", "ArrayImpl") {
        let _ = ARRAY_CLASS.set(class.py(), StrongRef::new(class.clone().into_any()));
    }
}

#[inline(always)]
pub(in crate::tensor) fn is_array_class(class: &TypeObj<'_>) -> bool {
    ARRAY_CLASS.get(class.py()).is_some_and(|known| known.as_ptr() == class.as_ptr())
}

#[inline(never)]
pub(in crate::tensor) fn borrow<'a>(
    array: &'a Obj<'a>,
    frame: &Frame<'a>,
) -> Read<Option<&'a TensorRef>> {
    placement::note(array, frame)?;
    match or_refused(array, buffer::borrow_contiguous(array, frame))? {
        Some(tensor) => Ok(Some(tensor)),
        None => Ok(Some(&**frame.scratch().keep(import_by_protocol(array, frame)?))),
    }
}

fn import(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    placement::note(array, frame)?;
    or_refused(array, buffer::import(array))?.map_or_else(|| import_by_protocol(array, frame), Ok)
}

/// The buffer protocol is six times faster than `__dlpack__`, and waits for the result too. It
/// refuses devices and the dtypes that it has no format for, which gives `None`.
#[inline]
fn or_refused<T: Deref<Target = TensorRef>>(array: &Obj<'_>, buffer: Read<T>) -> Read<Option<T>> {
    match buffer.map_err(|mismatch| mismatch.about("the array")) {
        Err(error) if !is_ordinary(array.py(), &error) => Err(error.into()),
        buffer => Ok(buffer.ok().filter(|tensor| tensor.is_read_only())),
    }
}

fn import_by_protocol(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    check_has_values(array)?;
    capsule::adopt(
        dunder::request(&whole_shard(array)?, frame)?,
        frame,
        Some(array),
        force_read_only,
    )
}

/// An array on one device that has all the elements of `array`.
fn whole_shard<'py>(array: &Obj<'py>) -> Read<Obj<'py>> {
    let py = array.py();
    if call_method(array, "devices")?.len().or_error(py)? == 1 {
        return Ok(array.clone());
    }
    if !is_true(array, "is_fully_replicated")? || !is_true(array, "is_fully_addressable")? {
        let fault =
            "is split among several devices; gather it first, with `jax.device_put(x, device)`";
        return Err(Mismatch::new("BufferError", fault));
    }
    Ok(array.call_method1("addressable_data", (0,)).or_error(py)?)
}

fn is_true(array: &Obj<'_>, property: &str) -> Result<bool> {
    array.getattr(property).and_then(|value| value.is_truthy()).or_error(array.py())
}

/// Refuses an array that has no `__dlpack__` or was deleted. JAX's own errors for these do not say
/// what is wrong.
fn check_has_values(array: &Obj<'_>) -> Read<()> {
    if optional_attribute(array, "__dlpack__")?.is_none() {
        return Err(Mismatch::wrong_type("an array of numbers", type_name(&class_of(array))));
    }
    if call_method(array, "is_deleted")?.is_truthy().or_error(array.py())? {
        return Err(Mismatch::new("ValueError", "is a JAX array that has been deleted or donated"));
    }
    Ok(())
}

/// Whether the axes, in some order, leave neither gaps nor overlaps.
fn is_compact(tensor: &TensorRef) -> bool {
    let mut axes: Vec<_> =
        tensor.strides().iter().zip(tensor.shape()).filter(|(_, size)| **size > 1).collect();
    axes.sort_unstable();
    let step = |expected, (&stride, &size): (&isize, &usize)| {
        (stride == expected).then(|| expected * size as isize)
    };
    !crate::tensor::has_negative_stride(tensor) && axes.into_iter().try_fold(1, step).is_some()
}

/// Whether JAX respects the strides of what it imports. JAX 0.6 reads any compact tensor as if it
/// were in C order.
fn heeds_strides(py: Python<'_>) -> Result<bool> {
    lookup(py, "jax", "__version_info__")?.ge((0, 8, 3)).or_error(py)
}

fn export<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Option<Obj<'py>>> {
    let (py, dtype) = (class.py(), tensor.dtype());
    let is_wide = dtype.bits() == if dtype.code() == type_code::COMPLEX { 128 } else { 64 };
    if is_wide && !lookup(py, "jax", "config.jax_enable_x64")?.is_truthy().or_error(py)? {
        return Err(unfit_for(
            "JAX",
            tensor,
            "it would be narrowed silently; set jax_enable_x64 or use 32 bits",
        ));
    }
    tensor.check_unpadded("JAX")?;
    // JAX itself copies what is not aligned to 64 bytes.
    let fits = is_compact(tensor) && (tensor.is_c_contiguous() || heeds_strides(py)?);
    let mut tensor = copy_unless(fits, tensor.clone(), "JAX", "a layout without gaps")?;
    // JAX holds pinned memory through the accelerator that has pinned it.
    if tensor.device() != Device::CPU
        && call(&lookup(py, "jax", "default_backend")?, &[])?.eq("cpu").or_error(py)?
    {
        tensor = unpinned(tensor)?;
    }
    let from_dlpack = lookup(py, "jax.dlpack", "from_dlpack")?;
    let array = match dunder::offer(&from_dlpack, &tensor) {
        // Older releases ask for a legacy capsule, which cannot say that it is read-only.
        Err(error)
            if tensor.is_read_only()
                && tensor.device().is_host()
                && crate::error::is_builtin::<pyo3::exceptions::PyBufferError>(
                    py,
                    &error,
                    "BufferError",
                ) =>
        {
            dunder::offer(&from_dlpack, &tensor.copy()?)
        }
        outcome => outcome,
    };
    placement::place(array?, &tensor, class).map(Some)
}
