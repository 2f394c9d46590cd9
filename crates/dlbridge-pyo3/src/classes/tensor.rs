//! `dlbridge.Tensor`.

use dlbridge_abi::dlpack::{VERSION, device_type, type_code};
use dlbridge_core::for_macros::Signature;
use dlbridge_core::for_python::Unpacked;
use dlbridge_core::{Device, Error, Result, Shape, Stream, Tensor};
use pyo3::prelude::*;

use super::{Definition, into_python};
use crate::cpython::{Arguments, OrError, optional, signature};
use crate::tensor::capsule::{self, Form};
use crate::tensor::frameworks::numpy;
use crate::tensor::{caller_ignores_flags, exchange, own_table, stream_named_by, unfit_for};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

const ARRAY: Signature = signature(c"__array__", &[optional("dtype"), optional("copy")], 2);
const DLPACK: Signature = signature(
    c"__dlpack__",
    &[optional("stream"), optional("max_version"), optional("dl_device"), optional("copy")],
    0,
);

pub(crate) fn tensor_of<'a>(object: &'a Obj<'_>) -> Result<&'a Tensor> {
    match wrapper::value_of(object).map(|value| value.unpack()) {
        Some(Unpacked::Tensor(tensor)) => Ok(tensor),
        _ => Err(Error::type_error("expected a dlbridge.Tensor")),
    }
}

pub(super) fn define<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"A tensor that native code holds. Any framework can take it without a copy.";
    let class = Definition::new(base, c"dlbridge.Tensor", doc, Behaviour::Tensor)?;
    class.property(c"shape", c"The size of each axis.", |this| {
        into_python(this.py(), Shape::from(tensor_of(this)?.shape()))
    })?;
    class.property(c"strides", c"The step of each axis, in elements.", |this| {
        into_python(
            this.py(),
            Shape(tensor_of(this)?.strides().iter().map(|&stride| stride as i64).collect()),
        )
    })?;
    class.property(c"ndim", c"The number of axes.", |this| {
        into_python(this.py(), tensor_of(this)?.rank())
    })?;
    class.property(c"size", c"The number of elements.", |this| {
        into_python(this.py(), tensor_of(this)?.len())
    })?;
    class.property(c"nbytes", c"The size of the elements in bytes, without any gaps.", |this| {
        into_python(this.py(), tensor_of(this)?.nbytes())
    })?;
    class.property(c"dtype", c"The element type.", |this| {
        into_python(this.py(), tensor_of(this)?.dtype())
    })?;
    class.property(c"device", c"Where the elements are.", |this| {
        into_python(this.py(), tensor_of(this)?.device())
    })?;
    class.property(c"read_only", c"Whether writing is forbidden.", |this| {
        into_python(this.py(), tensor_of(this)?.is_read_only())
    })?;
    class.method(
        c"data_ptr",
        c"data_ptr($self, /)\n--\n\nThe address of the first element.",
        |this, arguments| {
            let [] = arguments.exactly()?;
            into_python(this.py(), tensor_of(this)?.data_ptr().addr())
        },
    )?;
    class.method(c"__repr__", c"", |this, _| {
        into_python(this.py(), format!("<dlbridge.Tensor {}>", &**tensor_of(this)?))
    })?;
    class.method(c"__bool__", c"", |this, _| into_python(this.py(), is_true(tensor_of(this)?)?))?;
    class.method(
        c"__dlpack_device__",
        c"__dlpack_device__($self, /)\n--\n\nThe DLPack device type and index.",
        |this, arguments| {
            let ([], device) = (arguments.exactly()?, tensor_of(this)?.device());
            into_python(this.py(), (device.device_type(), device.index()))
        },
    )?;
    class.method(
        c"__dlpack__",
        c"__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\nExports a DLPack capsule.",
        dlpack,
    )?;
    class.method(
        c"__array__",
        c"__array__($self, /, dtype=None, copy=None)\n--\n\nThe tensor as a NumPy array.",
        |this, arguments| {
            let [dtype, copy] = arguments.unless_none(&ARRAY)?;
            numpy::as_array(this.py(), tensor_of(this)?, dtype, flag(copy)?)
        },
    )?;
    super::tensor_items::define(&class, base.py())?;
    super::copying::define_for_tensor(&class)?;
    class.set(exchange::ATTRIBUTE, own_table::table_capsule(base.py())?)?;
    Ok(class.finish())
}

/// A tensor of one number is as true as that number. Any other is true, as an object is.
pub(super) fn is_true(tensor: &Tensor) -> Result<bool> {
    let (dtype, bits) = (tensor.dtype(), u32::from(tensor.dtype().bits()));
    if tensor.len() != 1 || dtype.lanes() != 1 || bits > u128::BITS {
        return Ok(true);
    }
    if !tensor.device().is_host() {
        let message = format!("the truth of a tensor ({}) off the host is unknown", **tensor);
        return Err(Error::new("BufferError", message + "; give it to a framework first"));
    }
    // The bits are compared, since Rust has no arithmetic for many dtypes. Every float is zero if
    // no bit but its sign is set, except for those that have no negative zero, or no zero at all.
    let sign_at = |end: u32| 1u128 << end.saturating_sub(1);
    let signs = match dtype.code() {
        type_code::FLOAT8_E8M0FNU => return Ok(true),
        type_code::INT
        | type_code::UINT
        | type_code::BOOL
        | type_code::OPAQUE_HANDLE
        | type_code::FLOAT8_E4M3B11FNUZ
        | type_code::FLOAT8_E4M3FNUZ
        | type_code::FLOAT8_E5M2FNUZ => 0,
        type_code::COMPLEX | type_code::BCOMPLEX => sign_at(bits / 2) | sign_at(bits),
        _ => sign_at(bits),
    };
    let bytes = tensor.to_bytes()?.view::<u8, 1>()?.to_vec()?;
    let element = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u128::from(byte));
    Ok(element & !signs & u128::MAX >> (u128::BITS - bits) != 0)
}

fn flag(argument: Option<&Obj<'_>>) -> Result<Option<bool>> {
    argument.map(|flag| flag.is_truthy().or_error(flag.py())).transpose()
}

fn pair(argument: Option<&Obj<'_>>) -> Result<Option<(i32, i32)>> {
    argument.map(|pair| pair.extract().or_error(pair.py())).transpose()
}

fn dlpack<'a>(this: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let [stream, max_version, device, copy] = arguments.unless_none(&DLPACK)?;
    let (tensor, copy) = (tensor_of(this)?, flag(copy)?);
    let needs_stand_in =
        copy.is_none() && tensor.raw().flags != 0 && caller_ignores_flags(this.py())?;
    let stand_in = if needs_stand_in { tensor.stand_in_for("torch")? } else { None };
    let (tensor, is_copy) = (stand_in.as_ref().unwrap_or(tensor), copy == Some(true));
    let is_versioned = pair(max_version)?.is_some_and(|(major, _)| major >= VERSION.major as i32);
    let wanted = pair(device)?
        .map_or(tensor.device(), |(device_type, index)| Device::new(device_type, index));
    // A consumer that asks for the CPU can have a copy of any host memory, or pinned memory as it
    // is.
    let reaches_cpu = tensor.device().is_host() && (is_copy || !tensor.device().has_streams());
    if wanted != tensor.device() && !(wanted == Device::CPU && reaches_cpu) {
        return Err(unfit_for(
            &format!("a consumer on {wanted}"),
            tensor,
            "dlbridge moves nothing between devices",
        ));
    }
    order_stream(tensor, stream)?;
    let tensor = if is_copy {
        tensor.copy()?
    } else if wanted == tensor.device() {
        tensor.clone()
    } else {
        tensor.as_cpu()?
    };
    if !is_versioned {
        capsule::check_flagless(&tensor)?;
    }
    capsule::export(
        this.py(),
        tensor,
        if is_versioned { Form::Versioned { is_copy } } else { Form::Legacy },
    )
}

/// Makes the consumer's stream wait for the tensor, as the protocol asks.
fn order_stream(tensor: &Tensor, number: Option<&Obj<'_>>) -> Result<()> {
    let device = tensor.device();
    let named = number
        .map(|object| Ok::<_, Error>((object, object.extract::<i64>().or_error(object.py())?)))
        .transpose()?;
    let is_reserved = |number| {
        if device.device_type() == device_type::ROCM {
            matches!(number, 1 | 2)
        } else {
            number == 0
        }
    };
    let consumer = match named {
        Some((_, -1)) => return Ok(()),
        None => Stream::DEFAULT,
        Some((_, number)) if !device.has_streams() || number < 0 || is_reserved(number) => {
            return Err(Error::value_error(format!("{number} is not a stream on {device}")));
        }
        Some((number, _)) => stream_named_by(number, device)?,
    };
    consumer.wait_for(tensor.stream(), device)
}
