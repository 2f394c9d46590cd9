//! `dlbridge.DataType` and `dlbridge.Device`.

use std::fmt::Display;

use dlbridge_core::internal::barrier;
use dlbridge_core::{DataType, Device, Error, FromValue, Function, IntoValue, Result, Value};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Definition, comparison, define_no_copies, give, held, take};
use crate::PyClass;
use crate::call::callback::Callback;
use crate::convert::Route;
use crate::error::{Lift, is_ordinary};
use crate::runtime::with_python;
use crate::tensor::frameworks::numpy;
use crate::wrapper::Ability;

/// A class is callable, so `numpy.float32` is a callback by the time erased code asks for a dtype.
pub(crate) extern "C" fn scalar_type(function: &Function, dtype: &mut Value) -> Option<Error> {
    let callback = Callback::of(function)?;
    let find = |py: Python<'_>| Value::new(numpy::dtype_of_scalar_type(callback.callable(py))?);
    barrier(|| with_python(find)).map(|found| *dtype = found).err()
}

/// The methods of a small value that has a name, and equals whatever converts to it.
fn define_common<T>(class: &Definition<'_>) -> Result<()>
where
    T: for<'a> FromValue<'a> + IntoValue + Display + PartialEq,
{
    class.constructor(|class, arguments| {
        let [value] = arguments.without_first().exactly()?;
        let name = class.getattr("__name__").lift(class.py())?;
        give(class.py(), take::<T>(value, &format!("{name}(): the argument"))?)
    })?;
    define_no_copies(class)?;
    class.method(c"__str__", c"", |this, _| give(this.py(), held::<T>(this)?.to_string()))?;
    class.method(c"__repr__", c"", |this, _| {
        let class = this.get_type().name().lift(this.py())?;
        give(this.py(), format!("dlbridge.{class}('{}')", held::<T>(this)?))
    })?;
    class.method(c"__eq__", c"", |this, arguments| {
        let ([other], py) = (arguments.exactly()?, this.py());
        // Converting a capsule or a moved value only to refuse it would consume it.
        if !matches!(Route::of(other)?, Route::Leaf(_) | Route::Wrapper | Route::Callable) {
            return comparison(py, None);
        }
        match take::<T>(other, "the operand") {
            Ok(other) => comparison(py, Some(held::<T>(this)? == other)),
            Err(error) if is_ordinary(py, &error) => comparison(py, None),
            Err(error) => Err(error),
        }
    })?;
    class.method(c"__hash__", c"", |this, _| {
        let py = this.py();
        give(py, PyString::new(py, &held::<T>(this)?.to_string()).hash().lift(py)?)
    })
}

pub(super) fn define_dtype<'py>(base: &PyClass<'py>) -> Result<PyClass<'py>> {
    let doc = c"DataType(dtype, /)\n--\n\nAn element type, from a name such as 'float32' or from NumPy's or torch's dtype.";
    let class = Definition::new(base, c"dlbridge.DataType", doc, Ability::None)?;
    define_common::<DataType>(&class)?;
    class.method(c"__dlpack_data_type__", c"", |this, _| {
        let dtype = held::<DataType>(this)?;
        give(this.py(), (dtype.code(), dtype.bits(), dtype.lanes()))
    })?;
    class.property(c"code", c"The DLPack type code.", |this| {
        give(this.py(), held::<DataType>(this)?.code())
    })?;
    class.property(c"bits", c"The width of one lane.", |this| {
        give(this.py(), held::<DataType>(this)?.bits())
    })?;
    class.property(c"lanes", c"Lanes per element.", |this| {
        give(this.py(), held::<DataType>(this)?.lanes())
    })?;
    Ok(class.finish())
}

pub(super) fn define_device<'py>(base: &PyClass<'py>) -> Result<PyClass<'py>> {
    let doc =
        c"Device(device, /)\n--\n\nA device, from a name such as 'cuda:1' or from torch's device.";
    let class = Definition::new(base, c"dlbridge.Device", doc, Ability::None)?;
    define_common::<Device>(&class)?;
    class.method(c"__dlpack_device__", c"", |this, _| {
        let device = held::<Device>(this)?;
        give(this.py(), (device.device_type(), device.index()))
    })?;
    class.property(c"type", c"The name of the device type, such as 'cuda'.", |this| {
        give(this.py(), held::<Device>(this)?.to_string().split(':').next())
    })?;
    class.property(c"index", c"Which device of its type this is.", |this| {
        give(this.py(), held::<Device>(this)?.index())
    })?;
    Ok(class.finish())
}
