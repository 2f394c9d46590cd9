//! NumPy.

mod anchor;
mod api;
mod fields;
mod layout;
mod spares;

use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Error, Mismatch, Result, Tensor, Value};
use pyo3::prelude::*;

pub(in crate::tensor) use self::anchor::Arrays;
use self::api::Api;
#[cfg(feature = "package")]
pub(in crate::tensor) use self::api::zeros;
pub(in crate::tensor) use self::fields::Readable;
use super::{lookup, masks};
use crate::convert::{Frame, Lineage, Route, Rule, integer, real};
use crate::cpython::{CallArgs, OrError, call_method, class_of, text_of};
use crate::error::{Fallback, is_ordinary};
use crate::runtime::StrongRef;
use crate::tensor::{Adapter, buffer, capsule, dunder, unfit_for};
use crate::{Obj, TypeObj};

pub(crate) static ARRAY: Rule = Rule {
    claims: |class| Ok(class.inherits("numpy", "ndarray") && class.has_from("numpy", "__dlpack__")?),
    route: Route::Tensor(&Adapter {
        #[cfg(feature = "package")]
        way_in: |array| {
            Ok(if Readable::of(array)?.is_some() { "array struct" } else { dunder::WAY_IN })
        },
        borrow: |array, frame| {
            check_subclass(array)?;
            Readable::of(array)?.map_or(Ok(None), |array| array.borrow(frame))
        },
        import,
        numpy_may_copy: |_| Ok(true),
        still_has: fields::still_has,
        ..CUSTOM_ADAPTER
    }),
};

/// A subclass with a `__dlpack__` of its own.
pub(crate) static CUSTOM_ARRAY: Rule = Rule {
    claims: |class| Ok(class.inherits("numpy", "ndarray")),
    route: Route::Tensor(&CUSTOM_ADAPTER),
};

pub(crate) static DTYPE: Rule = Rule {
    claims: |class| Ok(class.inherits("numpy", "dtype")),
    route: Route::Leaf(|dtype| {
        Ok(dtype_of(dtype)?.map_or_else(|| StrongRef::opaque(dtype.clone()), Value::from))
    }),
};

pub(crate) static SCALAR: Rule =
    Rule { claims: |class| Ok(class.inherits("numpy", "generic")), route: Route::Leaf(scalar) };

const CUSTOM_ADAPTER: Adapter = Adapter {
    package: Some("numpy"),
    export: |tensor, class| to_array(class.py(), tensor.clone()).map(Some),
    produces: |class| Ok(Lineage::of(class).is("numpy", "ndarray")),
    ..Adapter::importing(|array, frame| {
        masks::refuse_masked(array)?;
        Api::get(array.py())?;
        anchor(array, dunder::import(array, frame)?)
    })
};

pub(in crate::tensor) fn dtype_of(dtype: &Obj<'_>) -> Result<Option<DataType>> {
    let read = || {
        PyResult::Ok((
            dtype.getattr("name")?.extract::<String>()?,
            dtype.getattr("isnative")?.is_truthy()?,
        ))
    };
    let (name, is_native) = read().or_error(dtype.py())?;
    // `longdouble` calls itself `float128`, but is no IEEE type of that width.
    Ok(name.parse().ok().filter(|_| is_native && name != "float128"))
}

/// NumPy's form of `dtype`. It knows bfloat16 and the 8-bit floats only through `ml_dtypes`.
pub(crate) fn descriptor_of(py: Python<'_>, dtype: DataType) -> Result<Obj<'_>> {
    match Api::get(py)?.builtin_descriptor(py, dtype) {
        Some(builtin) => Ok(builtin.clone()),
        None => {
            let scalar_type = lookup(py, "ml_dtypes", &dtype.to_string())?;
            lookup(py, "numpy", "dtype")?.call1((scalar_type,)).or_error(py)
        }
    }
}

/// Real numbers, those of `ml_dtypes` too, count as numbers. Complex numbers and dates do not.
fn scalar(scalar: &Obj<'_>) -> Result<Value> {
    let py = scalar.py();
    let kind: char =
        scalar.getattr("dtype").and_then(|dtype| dtype.getattr("kind")?.extract()).or_error(py)?;
    let name = || text_of(&class_of(scalar).name().or_error(py)?);
    match kind {
        'b' => Ok(scalar.is_truthy().or_error(py)?.into()),
        'i' | 'u' => integer(scalar),
        'f' => real(scalar),
        _ if name()?.contains("float") => real(scalar),
        _ => Ok(StrongRef::opaque(scalar.clone())),
    }
}

#[inline(always)]
pub(in crate::tensor) fn is_array_class(class: &TypeObj<'_>) -> bool {
    Api::of_class(class.py(), class.as_type_ptr()).is_some()
}

/// `numpy.ndarray`. NumPy is imported if need be.
pub(in crate::tensor) fn array_class(py: Python<'_>) -> Result<TypeObj<'_>> {
    Api::get(py)?.array_class.bind(py).cast().cloned().or_error(py)
}

#[inline(always)]
pub(in crate::tensor) fn check_subclass(array: &Obj<'_>) -> Read<()> {
    if is_array_class(&class_of(array)) { Ok(()) } else { masks::refuse_masked(array) }
}

pub(in crate::tensor) fn import(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    check_subclass(array)?;
    let imported = Readable::of(array)?.map_or(Ok(None), Readable::import)?;
    imported.map_or_else(|| anchor(array, import_by_protocols(array, frame)?), Ok)
}

/// What the protocols export keeps the array alive, but not its memory.
fn anchor(array: &Obj<'_>, exported: Tensor) -> Read<Tensor> {
    let is_own_memory =
        Readable::proven(array).is_some_and(|array| array.fields().data == exported.data_ptr());
    if is_own_memory { fields::hold(array, &exported) } else { Ok(exported) }
}

fn import_by_protocols(array: &Obj<'_>, frame: &Frame<'_>) -> Read<Tensor> {
    let py = array.py();
    // Python 3.10 would drop a Ctrl-C that comes while an older NumPy words its refusal of a keyword.
    let exported = match Api::get(py)?.has_versioned_capsules {
        true => dunder::request_on(array, None),
        false => call_method(array, "__dlpack__")
            .map_err(Mismatch::from)
            .and_then(|it| capsule::take(&it)),
    };
    let refusal = match exported {
        Ok(managed) => return capsule::adopt(managed, frame, Some(array), |_| {}),
        Err(mismatch) => mismatch.about("the array"),
    };
    if !is_ordinary(py, &refusal) {
        return Err(refusal.into());
    }
    // Older releases export neither read-only arrays nor the types of `ml_dtypes`, and none
    // exports the sub-byte ones, which take a byte each.
    let dtype = array.getattr("dtype").or_error(py)?;
    let item_size: usize =
        dtype.getattr("itemsize").and_then(|size| size.extract()).or_error(py)?;
    match dtype_of(&dtype)?.filter(|known| usize::from(known.bits().max(8)) == 8 * item_size) {
        Some(known) if item_size <= 2 => {
            let bits = array.call_method1("view", (format!("u{item_size}"),)).or_error(py)?;
            buffer::import_as(&bits, array, Some(known))
        }
        Some(_) => buffer::import(array),
        None => Err(Mismatch::wrong_type(
            "an array of numbers in native byte order",
            format_args!(
                "numpy.ndarray of dtype {}; convert it with `astype` first",
                text_of(&dtype)?
            ),
        )),
    }
}

#[inline(never)]
pub(in crate::tensor) fn to_array(py: Python<'_>, tensor: Tensor) -> Result<Obj<'_>> {
    if !tensor.device().is_host() {
        return Err(unfit_for("NumPy", &tensor, "it is not on the host"));
    }
    let api = Api::get(py)?;
    match api.builtin_descriptor(py, tensor.dtype()) {
        Some(builtin) => spares::fill(tensor, builtin).or_else(|it| api.new_array(it, builtin)),
        None => extended_descriptor(py, &tensor).and_then(|it| api.new_array(tensor, &it)),
    }
}

/// Drops the arguments of a finished callback, except for the arrays that can be reused.
///
/// It does nothing unless the callback's tensor `class` is NumPy's.
#[inline(always)]
pub(in crate::tensor) fn recycle<'py>(arguments: &mut CallArgs<'_, 'py>, class: &TypeObj<'py>) {
    let py = class.py();
    let Some(api) = Api::of_class(py, class.as_type_ptr()) else { return };
    while let Some(argument) = arguments.pop(py) {
        spares::recycle(api, argument);
    }
}

/// The body of `__array__`.
pub(crate) fn as_array<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    dtype: Option<&Obj<'py>>,
    copy: Option<bool>,
) -> Result<Obj<'py>> {
    let shared = to_array(py, tensor.clone())?;
    let convert = lookup(py, "numpy", if copy == Some(true) { "array" } else { "asarray" })?;
    let array = convert.call1((&shared, dtype)).or_error(py)?;
    if copy == Some(false) && !array.is(&shared) {
        return Err(Error::value_error("the tensor cannot take another dtype without a copy"));
    }
    Ok(array)
}

/// The descriptor of a tensor whose dtype is not built into NumPy.
#[cold]
fn extended_descriptor<'py>(py: Python<'py>, tensor: &Tensor) -> Result<Obj<'py>> {
    let refuse = |why, cause: Error| unfit_for("NumPy", tensor, why).with_cause(cause);
    py.import("ml_dtypes")
        .or_error(py)
        .reworded(py, |cause| refuse("its dtype takes the ml_dtypes package", cause))?;
    let descriptor = descriptor_of(py, tensor.dtype())
        .reworded(py, |cause| refuse("it has no such dtype", cause))?;
    let item_size: u32 =
        descriptor.getattr("itemsize").and_then(|size| size.extract()).or_error(py)?;
    if 8 * item_size == tensor.pitch() {
        Ok(descriptor)
    } else {
        Err(unfit_for("NumPy", tensor, "its elements are packed"))
    }
}
