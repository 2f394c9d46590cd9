//! PyTorch. Its tensors have state that DLPack drops, which every route treats alike.

mod anchor;
mod hooks;
mod shim;
mod stream;
mod version;
mod watching;

use dlbridge_core::for_python::{Exported, Read};
use dlbridge_core::{Device, Mismatch, Result, Tensor, TensorRef, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBool;

use self::anchor::Anchoring;
pub(in crate::tensor) use self::anchor::{Tensors, storage_has};
use self::shim::Shim;
pub(in crate::tensor) use self::shim::loans::Loans;
pub(in crate::tensor) use self::shim::{borrow, borrow_plain, import as import_directly};
#[cfg(feature = "package")]
pub(crate) use self::shim::{
    dispatcher::{Operator, Scalar},
    eager::Eager,
};
pub(in crate::tensor) use self::version::{copy, fills_its_storage, version, with_own_version};
use self::watching::Watchers;
use super::{get_or_load, lookup, masks, within};
use crate::convert::{Frame, Lineage, Route, Rule};
use crate::cpython::{OrError, call, call_method, class_of, text_of};
use crate::error::Fallback;
use crate::runtime::StrongRef;
use crate::tensor::exchange::Table;
use crate::tensor::{
    Adapter, Protection, capsule, copy_unless, dunder, has_negative_stride, is_aligned,
    is_laid_out, tuned_routes_allowed, unpinned,
};
use crate::{Obj, TensorClass, TypeObj};

pub(crate) static TENSOR: Rule = Rule {
    claims: |class| {
        Ok(class.is("torch", "Tensor")
            || (class.is("torch", "Parameter") && class.inherits("torch", "Tensor")))
    },
    route: Route::Tensor(&Adapter {
        #[cfg(feature = "package")]
        way_in: |tensor| {
            if shim::can_read(tensor)? { Ok("C shim") } else { way_in_by_methods(tensor) }
        },
        borrow,
        import,
        ..CUSTOM_ADAPTER
    }),
};

/// A subclass can override anything, so it is read through its Python methods and not the shim.
pub(crate) static CUSTOM_TENSOR: Rule = Rule {
    claims: |class| Ok(class.inherits("torch", "Tensor")),
    route: Route::Tensor(&CUSTOM_ADAPTER),
};

pub(crate) static DTYPE: Rule = Rule {
    claims: |class| Ok(class.is("torch", "dtype")),
    route: Route::Leaf(|dtype| {
        let name = text_of(dtype)?;
        let parsed = name.trim_start_matches("torch.").parse::<dlbridge_core::DataType>();
        Ok(parsed.map_or_else(|_| StrongRef::opaque(dtype.clone()), Value::from))
    }),
};

pub(crate) static DEVICE: Rule =
    Rule { claims: |class| Ok(class.is("torch", "device")), route: Route::Leaf(device) };

const CUSTOM_ADAPTER: Adapter = Adapter {
    package: Some("torch"),
    protection: Protection::Counted,
    #[cfg(feature = "package")]
    way_in: way_in_by_methods,
    export: |tensor, class| to_tensor(class.py(), tensor.clone()).map(Some),
    allocate: |like, wanted| {
        let py = like.py();
        let dtype = wanted.dtype_in(py.import("torch").or_error(py)?.as_any())?;
        wanted.make_with(&like.getattr("new_empty").or_error(py)?, &[("dtype", dtype)]).map(Some)
    },
    still_has,
    produces: |class| Ok(Lineage::of(class).is("torch", "Tensor")),
    ..Adapter::importing(|tensor, frame| {
        masks::refuse_masked(tensor)?;
        import_by_methods(tensor, frame)
    })
};

/// The parts of torch that are looked up once, at first use.
struct Torch {
    tensor_class: StrongRef,
    /// Missing in older releases.
    table: Option<Table>,
    shim: Option<Shim>,
    anchoring: Option<Anchoring>,
    watchers: Watchers,
    untyped_storage: StrongRef,
    increment_version: StrongRef,
    /// Newer releases advance a whole list of tensors, and older ones a single tensor.
    increments_lists: bool,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

#[inline(always)]
pub(in crate::tensor) fn is_tensor_class(class: &TypeObj<'_>) -> bool {
    TORCH.get(class.py()).is_some_and(|torch| torch.tensor_class.as_ptr() == class.as_ptr())
}

/// `torch.Tensor`, once torch has been used.
#[inline(always)]
pub(in crate::tensor) fn tensor_class(py: Python<'_>) -> TensorClass<'_, '_> {
    TORCH.get(py)?.tensor_class.bind(py).cast().ok().map(Bound::as_borrowed)
}

impl Torch {
    #[inline]
    fn get(py: Python<'_>) -> Result<&'static Self> {
        get_or_load(py, &TORCH, Self::load)
    }

    #[cold]
    fn load(py: Python<'_>) -> Result<Self> {
        let class = lookup(py, "torch", "Tensor")?.cast_into().or_error(py)?;
        let increment_version = lookup(py, "torch", "_C._increment_version")?;
        // A torch on which a check of its private parts fails goes without them.
        let (shim, anchoring) = with_plain_torch(py, || {
            let shim =
                if tuned_routes_allowed() { Shim::load(py).unless_failed(py)? } else { None };
            Ok((shim.flatten(), Anchoring::load(py).unless_failed(py)?.flatten()))
        })?;
        Ok(Self {
            table: Table::of(&class)?,
            shim,
            anchoring,
            watchers: Watchers::load(py)?,
            untyped_storage: StrongRef::new(class.getattr("untyped_storage").or_error(py)?),
            increments_lists: increment_version
                .call1((pyo3::types::PyTuple::empty(py),))
                .or_error(py)
                .unless_failed(py)?
                .is_some(),
            increment_version: StrongRef::new(increment_version),
            tensor_class: StrongRef::new(class.into_any()),
        })
    }

    /// Whether the tensor's class has a `__dlpack__` of its own.
    fn is_overridden(&self, tensor: &Obj<'_>) -> Result<bool> {
        let py = tensor.py();
        let method =
            |class: &Obj<'_>| class.getattr("__dlpack__").map(|it| it.as_ptr()).or_error(py);
        Ok(method(&class_of(tensor))? != method(self.tensor_class.bind(py))?)
    }

    #[inline]
    fn storage<'py>(&self, tensor: &Obj<'py>) -> Result<Obj<'py>> {
        call(self.untyped_storage.bind(tensor.py()), &[tensor])
    }
}

/// Runs `body` where no tracer or transform sees its tensors, and where they have version counters.
fn with_plain_torch<R>(py: Python<'_>, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let new = |name| call(&lookup(py, "torch", name)?, &[]);
    let without_modes = || {
        within(&new("_C.DisableTorchFunction")?, || within(&new("_C._DisableTorchDispatch")?, body))
    };
    let normal_mode = lookup(py, "torch", "inference_mode")?.call1((false,)).or_error(py)?;
    within(&normal_mode, || within(&new("_C._DisableFuncTorch")?, without_modes))
}

/// Whether `object` is a torch tensor. This does not import torch.
pub(in crate::tensor) fn is_tensor(object: &Obj<'_>) -> Result<bool> {
    Ok(Route::of(object)?.adapter().is_some_and(|adapter| adapter.package == Some("torch")))
}

fn still_has(object: &Obj<'_>, tensor: &TensorRef) -> Result<bool> {
    let (py, torch) = (object.py(), Torch::get(object.py())?);
    if object.get_type_ptr().cast() != torch.tensor_class.as_ptr() && torch.is_overridden(object)? {
        return Ok(true);
    }
    if let Some(answer) = shim::still_has(torch, object, tensor) {
        return Ok(answer);
    }
    let ask = |name| call_method(object, name);
    let address = ask("data_ptr")?.extract::<usize>().or_error(py)?;
    let shape: Vec<usize> = ask("size")?.extract().or_error(py)?;
    let strides: Vec<isize> = ask("stride")?.extract().or_error(py)?;
    let address = address.wrapping_sub(tensor.byte_offset() as usize);
    Ok(is_laid_out(tensor, address, shape.into_iter().zip(strides)))
}

/// The state of a torch tensor that DLPack cannot carry.
struct HiddenState {
    conjugate: bool,
    negative: bool,
    /// It requires a gradient, and grad mode is on.
    tracked: bool,
}

impl HiddenState {
    #[inline]
    fn check(self) -> Read<()> {
        let predicate = if self.conjugate {
            "has its conjugate bit set, which DLPack cannot carry; call resolve_conj() first"
        } else if self.negative {
            "has its negative bit set, which DLPack cannot carry; call resolve_neg() first"
        } else if self.tracked {
            "requires grad, and autograd cannot see into native code; call detach(), use \
             torch.no_grad() on this thread, or give the function a gradient with dlbridge.op"
        } else {
            return Ok(());
        };
        Err(Mismatch::new("ValueError", predicate))
    }
}

/// Refuses a tensor that reaches beyond its storage, or whose storage has no memory.
///
/// Fake, zero and freed tensors still export an address, which is null plus their storage offset.
#[inline]
fn check_storage(tensor: &TensorRef, offset: i64, storage_size: i64) -> Read<()> {
    if has_memory(tensor, offset, storage_size) || tensor.is_empty() {
        Ok(())
    } else {
        Err(Mismatch::new("ValueError", "has elements but no memory"))
    }
}

#[inline(always)]
fn has_memory(tensor: &TensorRef, offset: i64, storage_size: i64) -> bool {
    let offset = offset.saturating_mul(i64::from(tensor.pitch() / 8));
    tensor.data_ptr().addr() as i64 != offset
        && offset.saturating_add(tensor.byte_span().end) <= storage_size
}

fn import(tensor: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    shim::import(tensor)?.map_or_else(|| import_by_methods(tensor, frame), Ok)
}

#[cfg(feature = "package")]
fn way_in_by_methods(tensor: &Obj<'_>) -> Result<&'static str> {
    let torch = Torch::get(tensor.py())?;
    let has_table = torch.table.is_some() && !torch.is_overridden(tensor)?;
    Ok(if has_table { crate::tensor::exchange::WAY_IN } else { dunder::WAY_IN })
}

fn import_by_methods(tensor: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    let is = |name| call_method(tensor, name)?.is_truthy().or_error(py);
    let requires_grad =
        tensor.getattr("requires_grad").and_then(|flag| flag.is_truthy()).or_error(py)?;
    let tracked = requires_grad
        && lookup(py, "torch", "is_grad_enabled")?
            .call0()
            .and_then(|on| on.is_truthy())
            .or_error(py)?;
    HiddenState { conjugate: is("is_conj")?, negative: is("is_neg")?, tracked }.check()?;
    check_dense(tensor)?;
    torch.watchers.warn_if_watched(tensor)?;

    let is_overridden = torch.is_overridden(tensor)?;
    let table = torch.table.filter(|_| !is_overridden);
    let managed = stream::request(tensor, table, requires_grad, frame);
    let managed = managed.or_else(|refusal| check_not_transformed(tensor).and(Err(refusal)))?;
    let imported =
        capsule::adopt(managed, frame, Some(tensor), |raw| raw.hooks = Some(&hooks::HOOKS))?;
    let number = |object, name| call_method(object, name)?.extract::<i64>().or_error(py);
    // An override may export other memory than the tensor's own.
    if is_overridden && number(tensor, "data_ptr")? != imported.data_ptr().addr() as i64 {
        return Ok(imported);
    }
    let storage = torch.storage(tensor)?;
    check_storage(&imported, number(tensor, "storage_offset")?, number(&storage, "nbytes")?)?;
    // What torch exports keeps the tensor alive, but not its memory.
    anchor::hold(tensor, &imported)
}

#[cold]
fn check_not_transformed(tensor: &Obj<'_>) -> Read<()> {
    let py = tensor.py();
    let ask =
        || call(&lookup(py, "torch", "_C._functorch.is_functorch_wrapped_tensor")?, &[tensor]);
    if ask().unless_failed(py)?.is_some_and(|answer| answer.is(PyBool::new(py, true))) {
        return Err(Mismatch::new(
            "ValueError",
            "is inside torch.vmap or torch.func, so it has elements but no memory; make the \
             function an op with dlbridge.op",
        ));
    }
    Ok(())
}

/// Refuses meta, nested, quantised and sparse tensors. torch's own error for these is a page of
/// C++.
fn check_dense(tensor: &Obj<'_>) -> Read<()> {
    let py = tensor.py();
    let layout = tensor.getattr("layout").or_error(py)?;
    let is = |name| tensor.getattr(name).and_then(|flag| flag.is_truthy()).or_error(py);
    if is("is_meta")? {
        return Err(Mismatch::new(
            "ValueError",
            "is a meta tensor, which has elements but no memory",
        ));
    }
    if is("is_nested")? {
        return Err(Mismatch::wrong_type("a dense tensor", "a nested tensor"));
    }
    if is("is_quantized")? {
        return Err(Mismatch::wrong_type(
            "a dense tensor",
            "a quantised one, whose scale would be lost; call dequantize() or int_repr() first",
        ));
    }
    if !layout.is(&lookup(py, "torch", "strided")?) {
        let layout = text_of(&layout)?;
        return Err(Mismatch::wrong_type(
            "a dense tensor",
            format_args!("one of layout {layout}; call to_dense() first"),
        ));
    }
    Ok(())
}

#[inline(never)]
pub(in crate::tensor) fn to_tensor(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    let table = Torch::get(py)?.table;
    if let Some(table) = table.filter(|_| is_simple(&tensor)) {
        return table.hand_over(py, Exported::without_strides(tensor));
    }
    // torch would write to read-only memory, and supports neither negative strides nor misaligned
    // data.
    let fits = !tensor.is_read_only() && !has_negative_stride(&tensor) && is_well_aligned(&tensor);
    let needs = "writable, aligned memory without negative strides";
    tensor.check_unpadded("torch")?;
    let tensor = copy_unless(fits, unpinned(tensor)?, "torch", needs)?;
    match table {
        Some(table) => table.export(py, tensor),
        None => dunder::offer(&lookup(py, "torch", "from_dlpack")?, &tensor),
    }
}

/// Like [`to_tensor`] for the tensor object of another library, if that is simple.
pub(in crate::tensor) fn from_foreign<'py>(
    py: Python<'py>,
    value: &ValueRef,
) -> Option<Result<Obj<'py>>> {
    let table = TORCH.get(py)?.table?;
    Some(table.hand_over(py, Exported::foreign_without_strides(value, is_simple)?))
}

/// Whether torch can take `tensor` as it is and without strides, for which it has a quicker way.
#[inline(always)]
fn is_simple(tensor: &TensorRef) -> bool {
    tensor.is_plain() && !tensor.is_read_only() && is_well_aligned(tensor)
}

#[inline(always)]
fn is_well_aligned(tensor: &TensorRef) -> bool {
    is_aligned(tensor, (tensor.pitch() as usize / 8).min(16))
}

fn device(device: &Obj<'_>) -> Result<Value> {
    let py = device.py();
    let mut name = text_of(device)?;
    // To torch, a bare `cuda` is the current GPU, and an AMD GPU is `cuda` too.
    if name == "cuda"
        && lookup(py, "torch", "cuda.is_initialized")?
            .call0()
            .and_then(|is| is.is_truthy())
            .or_error(py)?
    {
        name = format!(
            "cuda:{}",
            text_of(&lookup(py, "torch", "cuda.current_device")?.call0().or_error(py)?)?
        );
    }
    if !lookup(py, "torch", "version.hip")?.is_none() {
        name = name.replace("cuda", "rocm");
    }
    Ok(name.parse::<Device>().map_or_else(|_| StrongRef::opaque(device.clone()), Value::from))
}
