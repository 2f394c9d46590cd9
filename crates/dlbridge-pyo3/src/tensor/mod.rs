//! Tensors in from Python and out to it. Each framework and protocol has an [`Adapter`].

pub(crate) mod allocation;
pub(crate) mod array_likes;
#[cfg(feature = "package")]
mod eager;
pub(crate) mod fast_path;
mod flags;
pub(crate) mod frameworks;
mod passed;
pub(crate) mod protocols;
mod streams;
mod trusted;

use std::sync::OnceLock;

use dlbridge_core::for_python::Read;
use dlbridge_core::{Device, Error, Result, Tensor, TensorRef, ValueRef};
use pyo3::prelude::*;

use self::allocation::Wanted;
#[cfg(feature = "package")]
pub(crate) use self::eager::{EagerFramework, fits_an_op};
pub(crate) use self::flags::caller_ignores_flags;
pub(crate) use self::passed::{PassedTensors, Protection};
pub(crate) use self::protocols::{buffer, capsule, dunder, exchange, own_table};
pub(crate) use self::streams::order_before_call;
pub(crate) use self::trusted::{anchored, origin, share_with, stream_named_by, tvm_object_in};
use crate::convert::{Frame, Route, type_name};
use crate::cpython::{OrError, class_of};
use crate::runtime::runtime;
use crate::{Obj, TensorClass, TypeObj, wrapper};

type BorrowFn = for<'a> fn(&'a Obj<'a>, &Frame<'a>) -> Read<Option<&'a TensorRef>>;
type ImportFn = fn(&Obj<'_>, &Frame<'_>) -> Read<Tensor>;
type ExportFn = for<'py> fn(&Tensor, &TypeObj<'py>) -> Result<Option<Obj<'py>>>;

/// The functions by which the tensors of one framework or protocol come in and go out.
pub(crate) struct Adapter {
    /// The framework's package, if all of its classes count as one kind of tensor.
    pub package: Option<&'static str>,
    /// The name of the way in that this object takes, for `dlbridge doctor`.
    #[cfg(feature = "package")]
    pub way_in: fn(&Obj<'_>) -> Result<&'static str>,
    /// Describes a tensor without allocating. `None` leaves it to `import`.
    pub borrow: BorrowFn,
    pub import: ImportFn,
    /// Stands in for `import` where the parameter is a read-only view.
    pub import_to_read: Option<ImportFn>,
    /// Whether a `Converted` may have NumPy copy this object, once `import` has refused it.
    pub numpy_may_copy: fn(&Obj<'_>) -> Result<bool>,
    /// Makes a tensor of the class's kind. `None` if there is no way to.
    pub export: ExportFn,
    /// Has this object's framework allocate a tensor on its device. `None` if there is no way to.
    pub allocate: fn(&Obj<'_>, &Wanted<'_>) -> Result<Option<Tensor>>,
    /// Whether this object still has the elements of a tensor that came from it.
    pub still_has: fn(&Obj<'_>, &TensorRef) -> Result<bool>,
    /// Whether `export` gives instances of this very class.
    pub produces: fn(&TypeObj<'_>) -> Result<bool>,
    /// How a callback is kept from writing to a read-only view.
    pub protection: Protection,
}

impl Adapter {
    /// An adapter for tensors that only ever come in.
    pub const fn importing(import: ImportFn) -> Self {
        Self {
            package: None,
            #[cfg(feature = "package")]
            way_in: |_| Ok(dunder::WAY_IN),
            borrow: |_, _| Ok(None),
            import,
            import_to_read: None,
            numpy_may_copy: |_| Ok(false),
            export: |_, _| Ok(None),
            allocate: allocation::by_array_api,
            still_has: |_, _| Ok(true),
            produces: |_| Ok(false),
            protection: Protection::ReadOnly,
        }
    }
}

/// Whether the routes that rely on a framework's private layout may be used.
pub(crate) fn tuned_routes_allowed() -> bool {
    static ALLOWED: OnceLock<bool> = OnceLock::new();
    *ALLOWED.get_or_init(|| {
        std::env::var_os("DLBRIDGE_PORTABLE").is_none_or(|set| set.is_empty() || set == "0")
    })
}

pub(crate) fn import(adapter: &Adapter, object: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let tensor = (adapter.import)(object, frame)?;
    frame.note_tensor_class(Some(class_of(object)));
    frame.count(&tensor);
    Ok(tensor)
}

/// The error for a borrowed tensor that can no longer be shared.
pub(crate) fn given_other_memory() -> Error {
    Error::value_error("the tensor was given other memory during the call")
}

/// `tensor` as a `dlbridge.Tensor`.
#[inline]
pub(crate) fn as_native<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Obj<'py>> {
    wrapper::wrap_tensor(py, tensor.clone())
}

/// `tensor` as `class`: the object that it came from, if that is of this kind and still has its
/// elements, or else a new one.
#[inline(always)]
pub(crate) fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    let Some(class) = class else { return wrapper::wrap_tensor(py, tensor) };
    let direct =
        if tensor.origin().is_null() { fast_path::export(tensor, &class) } else { Err(tensor) };
    direct.unwrap_or_else(|tensor| export_by_route(&tensor, &class))
}

/// The tensor object of another library that `value` holds, as `class`.
pub(crate) fn export_foreign<'py>(
    py: Python<'py>,
    value: &ValueRef,
    class: TensorClass<'_, 'py>,
) -> Result<Obj<'py>> {
    class.and_then(|class| fast_path::export_foreign(value, &class)).unwrap_or_else(|| {
        export(py, Tensor::adopt(value).map_err(|mismatch| mismatch.about("a tensor"))?, class)
    })
}

#[inline(never)]
fn export_by_route<'py>(tensor: &Tensor, class: &TypeObj<'py>) -> Result<Obj<'py>> {
    let py = class.py();
    if let Some(origin) = origin(py, tensor) {
        let came_by = Route::of(&origin)?.adapter();
        if is_of_kind(&origin, came_by, class)?
            && came_by.map_or(Ok(true), |adapter| (adapter.still_has)(&origin, tensor))?
        {
            return Ok(origin.to_owned());
        }
    }
    let adapter = Route::of_class(class)?.adapter();
    let exported = adapter.map_or(Ok(None), |adapter| (adapter.export)(tensor, class))?;
    exported.map_or_else(|| as_native(py, tensor), Ok)
}

/// Whether `object`, whose adapter is `adapter`, will do where `class` is asked for.
fn is_of_kind(object: &Obj<'_>, adapter: Option<&Adapter>, class: &TypeObj<'_>) -> Result<bool> {
    let package = |adapter: Option<&Adapter>| adapter?.package;
    Ok(object.get_type_ptr() == class.as_type_ptr()
        || (package(adapter).is_some()
            && package(adapter) == package(Route::of_class(class)?.adapter()))
        || object.is_instance(class).or_error(object.py())?)
}

/// Whether `tensor` has this address, shape and strides. Strides that are never used do not count.
pub(crate) fn is_laid_out(
    tensor: &TensorRef,
    address: usize,
    axes: impl ExactSizeIterator<Item = (usize, isize)>,
) -> bool {
    let agree = |((size, stride), (&own_size, &own_stride))| {
        size == own_size && (stride == own_stride || size == 1 || tensor.is_empty())
    };
    (address == tensor.data_ptr().addr() || tensor.is_empty())
        && axes.len() == tensor.rank()
        && axes.zip(tensor.shape().iter().zip(tensor.strides())).all(agree)
}

/// Checks that tensors can be made as `class`.
pub(crate) fn check_producible<'py>(class: &Obj<'py>) -> Result<TypeObj<'py>> {
    let py = class.py();
    let Ok(class) = class.cast::<pyo3::types::PyType>() else {
        return Err(Error::type_error(format!(
            "tensor_cls must be a class, got {}",
            type_name(&class_of(class))
        )));
    };
    let produces = |adapter: &Adapter| (adapter.produces)(class);
    if class.is(&runtime().get(py, "Tensor")?)
        || Route::of_class(class)?.adapter().map_or(Ok(false), produces)?
    {
        return Ok(class.clone());
    }
    Err(Error::type_error(format!(
        "tensors cannot be made as {}; tensor_cls must be a framework's base tensor class, or have \
         `from_dlpack` or `__dlpack_c_exchange_api__`",
        type_name(class)
    )))
}

/// The error for a tensor that `consumer` has no way to hold.
#[cold]
pub(crate) fn unfit_for(consumer: &str, tensor: &TensorRef, why: &str) -> Error {
    Error::new("BufferError", format!("a tensor ({tensor}) cannot be given to {consumer}: {why}"))
}

/// `tensor` itself if it `fits` what `consumer` `needs`, and otherwise a copy.
#[inline]
pub(crate) fn copy_unless(
    fits: bool,
    tensor: Tensor,
    consumer: &str,
    needs: &str,
) -> Result<Tensor> {
    if fits {
        Ok(tensor)
    } else if tensor.device().is_host() {
        tensor.copy()
    } else {
        let why = format!("it needs {needs}, and dlbridge copies nothing off the host");
        Err(unfit_for(consumer, &tensor, &why))
    }
}

/// Pinned memory as the CPU's, for the frameworks that know no such device, or need a GPU for it.
#[inline]
pub(crate) fn unpinned(tensor: Tensor) -> Result<Tensor> {
    let device = tensor.device();
    let is_pinned = device.is_host() && !device.has_streams() && device != Device::CPU;
    if is_pinned { tensor.as_cpu() } else { Ok(tensor) }
}

#[inline]
pub(crate) fn has_negative_stride(tensor: &TensorRef) -> bool {
    tensor.strides().iter().any(|&stride| stride < 0)
}

/// `alignment` is rounded down to a power of two.
#[inline]
pub(crate) fn is_aligned(tensor: &TensorRef, alignment: usize) -> bool {
    tensor.data_ptr().addr().trailing_zeros() >= alignment.max(1).ilog2()
}
