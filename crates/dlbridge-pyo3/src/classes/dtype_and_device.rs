//! `dlbridge.DataType` and `dlbridge.Device`.

use std::fmt::Display;

use dlbridge_core::{DataType, Device, Error, FromValue, Function, IntoValue, Result, Value};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Definition, comparison, define_no_copies, into_python, read_object, wrapped};
use crate::TypeObj;
use crate::call::PythonCallee;
use crate::convert::Route;
use crate::cpython::entry::returning_error;
use crate::cpython::{OrError, text_of};
use crate::error::Fallback;
use crate::runtime::with_python;
use crate::tensor::frameworks::{dtypes, numpy};
use crate::wrapper::Behaviour;

/// The dtype that `function` stands for, if it is a class such as `numpy.float32`. Classes are
/// callable, so an erased call has already turned such an argument into a callback.
pub(crate) extern "C" fn scalar_type(function: &Function, dtype: &mut Value) -> Option<Error> {
    let callback = PythonCallee::of(function)?;
    let find = |py: Python<'_>| Value::new(dtypes::of(callback.callable(py))?);
    returning_error(dtype, || with_python(find))
}

/// The methods of a small value that has a name, and equals whatever converts to it.
fn define_common<T>(class: &Definition<'_>) -> Result<()>
where
    T: for<'a> FromValue<'a> + IntoValue + Display + PartialEq,
{
    class.constructor(|class, arguments| {
        let [value] = arguments.without_first().exactly()?;
        let name = class.getattr("__name__").or_error(class.py())?;
        into_python(class.py(), read_object::<T>(value, &format!("{name}(): the argument"))?)
    })?;
    define_no_copies(class)?;
    class.method(c"__str__", c"", |this, _| {
        into_python(this.py(), wrapped::<T>(this)?.to_string())
    })?;
    class.method(c"__repr__", c"", |this, _| {
        let class = text_of(&this.get_type().name().or_error(this.py())?)?;
        into_python(this.py(), format!("dlbridge.{class}('{}')", wrapped::<T>(this)?))
    })?;
    class.method(c"__eq__", c"", |this, arguments| {
        let ([other], py) = (arguments.exactly()?, this.py());
        // Converting a capsule or a moved value only to refuse it would consume it.
        use Route::{Callable, Leaf, Opaque, Wrapper};
        if !matches!(Route::of(other)?, Leaf(_) | Wrapper | Callable | Opaque) {
            return comparison(py, None);
        }
        let other = read_object::<T>(other, "the operand").unless_failed(py)?;
        comparison(py, other.map(|other| wrapped::<T>(this).map(|own| own == other)).transpose()?)
    })?;
    class.method(c"__hash__", c"", |this, _| {
        let py = this.py();
        into_python(py, PyString::new(py, &wrapped::<T>(this)?.to_string()).hash().or_error(py)?)
    })
}

pub(super) fn define_dtype<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"DataType(dtype, /)\n--\n\nAn element type, from a name such as 'float32' or from a framework's dtype.";
    let class = Definition::new(base, c"dlbridge.DataType", doc, Behaviour::None)?;
    define_common::<DataType>(&class)?;
    class.method(c"__dlpack_data_type__", c"", |this, _| {
        let dtype = wrapped::<DataType>(this)?;
        into_python(this.py(), (dtype.code(), dtype.bits(), dtype.lanes()))
    })?;
    // NumPy asks for the first since 2.4. Older releases and TensorFlow ask for the second.
    for name in [c"__numpy_dtype__", c"dtype"] {
        class.property(
            name,
            c"The same dtype in NumPy, which therefore accepts this one.",
            |this| {
                let (py, dtype) = (this.py(), wrapped::<DataType>(this)?);
                numpy::descriptor_of(py, dtype).reworded(py, |cause| {
                    Error::new("AttributeError", format!("NumPy has no dtype {dtype}"))
                        .with_cause(cause)
                })
            },
        )?;
    }
    class.property(c"code", c"The DLPack type code.", |this| {
        into_python(this.py(), wrapped::<DataType>(this)?.code())
    })?;
    class.property(c"bits", c"The width of one lane.", |this| {
        into_python(this.py(), wrapped::<DataType>(this)?.bits())
    })?;
    class.property(c"lanes", c"Lanes per element.", |this| {
        into_python(this.py(), wrapped::<DataType>(this)?.lanes())
    })?;
    class.property(c"itemsize", c"The bytes of one element, rounded up.", |this| {
        let dtype = wrapped::<DataType>(this)?;
        into_python(this.py(), (u32::from(dtype.bits()) * u32::from(dtype.lanes())).div_ceil(8))
    })?;
    Ok(class.finish())
}

pub(super) fn define_device<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc =
        c"Device(device, /)\n--\n\nA device, from a name such as 'cuda:1' or from torch's device.";
    let class = Definition::new(base, c"dlbridge.Device", doc, Behaviour::None)?;
    define_common::<Device>(&class)?;
    class.method(c"__dlpack_device__", c"", |this, _| {
        let device = wrapped::<Device>(this)?;
        into_python(this.py(), (device.device_type(), device.index()))
    })?;
    class.property(c"type", c"The name of the device type, such as 'cuda'.", |this| {
        into_python(this.py(), wrapped::<Device>(this)?.to_string().split(':').next())
    })?;
    class.property(c"index", c"Which device of its type this is.", |this| {
        into_python(this.py(), wrapped::<Device>(this)?.index())
    })?;
    Ok(class.finish())
}
