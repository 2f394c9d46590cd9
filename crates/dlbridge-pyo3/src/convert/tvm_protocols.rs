//! The protocols by which `tvm_ffi` turns a Python object into a value, such as `__cuda_stream__`.
//!
//! Kernel libraries rely on them, so they apply to what goes to another library. A Rust function
//! gets the object as it would without them.

use dlbridge_core::for_python::Read;
use dlbridge_core::{DataType, Device, Pointer, Result, Value};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use super::class_cache::ClassCache;
use super::{Lineage, PySource, Route, type_name};
use crate::cpython::{OrError, call, call_method, class_of, loaded_module, optional_attribute};
use crate::error::error_of;
use crate::tensor::exchange;
use crate::{Obj, TypeObj};

/// One way for an object to stand for a value.
pub(super) struct Protocol {
    /// The method that the class has, or what else an error calls the protocol.
    name: &'static str,
    /// Whether a class has the protocol, given its name, and nothing that `tvm_ffi` prefers.
    claims: fn(&Lineage<'_>, &str) -> Result<bool>,
    /// Asks the object, given the name.
    ask: for<'py> fn(&Obj<'py>, &str) -> Result<Obj<'py>>,
    answer: Answer,
}

/// What a protocol gives.
enum Answer {
    /// Any object, which is converted in turn.
    Object,
    Int,
    Float,
    Address,
    /// The version of the protocol, and an address.
    Stream,
    /// A code, the bits and the lanes.
    DataType,
    /// A device type and an index.
    Device,
    Exception,
}

/// A method that counts only for a class that has no other meaning.
const fn method(name: &'static str, answer: Answer) -> Protocol {
    let claims = |class: &Lineage<'_>, name: &str| Ok(is_plain(class)? && class.has(name)?);
    Protocol { name, claims, ask: call_method, answer }
}

/// In `tvm_ffi`'s order. The first that claims a class decides.
static PROTOCOLS: [Protocol; 13] = [
    Protocol {
        claims: |class, name| Ok(!is_native(class)? && class.has(name)?),
        ..method("__tvm_ffi_object__", Answer::Object)
    },
    Protocol {
        claims: |class, name| {
            Ok(!is_native(class)? && !class.has(exchange::ATTRIBUTE)? && class.has(name)?)
        },
        ..method("__cuda_stream__", Answer::Stream)
    },
    Protocol {
        claims: |class, _| Ok(class.inherits("cuda", "CUstream")),
        ..method("__int__", Answer::Address)
    },
    Protocol {
        claims: |class, name| Ok(may_be_pointer(class)? && class.has(name)?),
        ..method("__tvm_ffi_opaque_ptr__", Answer::Address)
    },
    Protocol {
        name: "pointer handler",
        claims: |class, _| Ok(may_be_pointer(class)? && !pointer_handler(&class.class)?.is_none()),
        ask: |object, _| call(&pointer_handler(&class_of(object))?, &[object]),
        answer: Answer::Address,
    },
    method("__dlpack_data_type__", Answer::DataType),
    method("__dlpack_device__", Answer::Device),
    method("__tvm_ffi_int__", Answer::Int),
    method("__tvm_ffi_float__", Answer::Float),
    method("__tvm_ffi_value__", Answer::Object),
    Protocol {
        name: "exception",
        claims: |class, _| {
            let is_exception = class.class.is_subclass_of::<PyException>();
            Ok(is_plain(class)? && is_exception.or_error(class.class.py())?)
        },
        ask: |exception, _| Ok(exception.clone()),
        answer: Answer::Exception,
    },
    Protocol {
        claims: |class, _| Ok(is_plain(class)? && class.inherits("tvm_ffi", "ObjectConvertible")),
        ..method("asobject", Answer::Object)
    },
    Protocol {
        name: "obj",
        claims: |class, _| Ok(class.inherits("tvm_ffi", "ObjectRValueRef")),
        ask: |reference, name| reference.getattr(name).or_error(reference.py()),
        answer: Answer::Object,
    },
];

/// Whether instances hold a native value already.
fn is_native(class: &Lineage<'_>) -> Result<bool> {
    let route = Route::of_class(&class.class)?;
    Ok(matches!(route, Route::Wrapper | Route::Moved | Route::Foreign(_))
        || class.inherits("tvm_ffi", "Tensor"))
}

/// Whether `tvm_ffi` knows no meaning of instances but through a protocol. It reads no buffers.
fn is_plain(class: &Lineage<'_>) -> Result<bool> {
    Ok(matches!(Route::of_class(&class.class)?, Route::Opaque | Route::Buffer))
}

fn may_be_pointer(class: &Lineage<'_>) -> Result<bool> {
    Ok(is_plain(class)? || matches!(Route::of_class(&class.class)?, Route::Callable))
}

/// What an application has registered with `tvm_ffi` for this very class, or `None`.
fn pointer_handler<'py>(class: &TypeObj<'py>) -> Result<Obj<'py>> {
    let py = class.py();
    let find = |core| optional_attribute(&core, "_OPAQUE_PTR_HANDLERS");
    match loaded_module(py, "tvm_ffi.core")?.map_or(Ok(None), find)? {
        Some(handlers) => handlers.call_method1("get", (class,)).or_error(py),
        None => Ok(py.None().into_bound(py)),
    }
}

impl Protocol {
    #[inline]
    pub fn of(object: &Obj<'_>) -> Result<Option<&'static Self>> {
        static DECIDED: ClassCache = ClassCache::new();
        let class = class_of(object);
        let claims =
            |at: usize, class: &Lineage<'_>| (PROTOCOLS[at].claims)(class, PROTOCOLS[at].name);
        let decide = || DECIDED.decide(&class, PROTOCOLS.len(), claims);
        Ok(PROTOCOLS.get(DECIDED.get(&class).map_or_else(decide, Ok)?))
    }
}

impl PySource<'_, '_> {
    /// The value that the object's protocol gives, if it has one.
    #[inline]
    pub(super) fn by_protocol(&self) -> Read<Option<Value>> {
        Protocol::of(self.object())?.map(|protocol| self.follow(protocol)).transpose()
    }

    #[inline(never)]
    fn follow(&self, protocol: &Protocol) -> Read<Value> {
        let (object, py) = (self.object(), self.frame().py());
        self.frame().anchor_all()?;
        self.check_not_within_itself()?;
        let given = (protocol.ask)(object, protocol.name)?;
        let as_builtin =
            |class: TypeObj<'_>| class.call1((&given,)).or_error(py).map(Bound::unbind);
        let value = match protocol.answer {
            Answer::Object => return self.child(&given),
            Answer::Int => return self.child(as_builtin(py.get_type::<PyInt>())?.bind(py)),
            Answer::Float => return self.child(as_builtin(py.get_type::<PyFloat>())?.bind(py)),
            Answer::Exception => return Ok(error_of(given).into_rendered().into()),
            Answer::Address => self.child(&given).map(pointer),
            Answer::Stream => self.child(&given).map(|(_, address): (Value, _)| pointer(address)),
            Answer::DataType => self
                .child(&given)
                .map(|(code, bits, lanes)| DataType::new(code, bits, lanes).into()),
            Answer::Device => {
                self.child(&given).map(|(kind, index)| Device::new(kind, index).into())
            }
        };
        value.map_err(|mismatch| {
            let class = type_name(&class_of(object));
            mismatch.about(format_args!("the result of {class}'s {}", protocol.name)).into()
        })
    }
}

/// `tvm_ffi` reads an address as a signed number, so a handle such as -1 is one too.
fn pointer(address: i64) -> Value {
    Pointer(address as usize).into()
}
