//! Any Python object as a type-erased value.

use dlbridge_core::for_python::{Object, Read, Role, Segment, Unpacked, memory};
use dlbridge_core::{Array, Function, Map, Result, Source, Value};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyInt, PyTuple};

use super::tvm_protocols::Protocol;
use super::{PySource, Route};
use crate::call::{BuiltinCallee, PythonCallee};
use crate::classes::moved;
use crate::cpython::{OrError, class_of, exact_int, item};
use crate::error::{Fallback, is_refusal};
use crate::event_loop::running_loop;
use crate::runtime::StrongRef;
use crate::tensor::frameworks::columns;
use crate::tensor::{self, buffer, capsule};
use crate::{Obj, wrapper};

pub(crate) fn integer(object: &Obj<'_>) -> Result<Value> {
    if let Some(small) = exact_int(object) {
        return Ok(small.into());
    }
    let py = object.py();
    let int = crate::cpython::index(object)?;
    if let Some(small) = exact_int(&int) {
        return Ok(small.into());
    }
    let bits: usize =
        int.call_method0("bit_length").and_then(|bits| bits.extract()).or_error(py)?;
    let (size, order) = (PyInt::new(py, (bits / 64 + 1) * 8), pyo3::intern!(py, "little"));
    let signed = [("signed", pyo3::types::PyBool::new(py, true).to_owned().into_any())];
    let bytes = crate::cpython::call_with(
        &int.getattr("to_bytes").or_error(py)?,
        &[&size, order],
        &signed,
    )?;
    let (words, _) = bytes.cast::<PyBytes>().or_error(py)?.as_bytes().as_chunks();
    memory::make_room_for::<[i64; 2]>(words.len())?;
    Ok(Value::integer(&words.iter().copied().map(i64::from_le_bytes).collect::<Vec<_>>()))
}

pub(crate) fn real(object: &Obj<'_>) -> Result<Value> {
    object.extract::<f64>().map(Value::from).or_error(object.py())
}

impl PySource<'_, '_> {
    pub(super) fn convert(&self) -> Read<Value> {
        let (object, frame) = (self.object(), self.frame());
        frame.list_before_lending()?;
        let route = self.route()?;
        if frame.is_for_foreign()
            && let Some(value) = self.by_protocol()?
        {
            return Ok(value);
        }
        Ok(match route {
            Route::Leaf(convert) => convert(object)?,
            Route::Foreign(convert) => {
                frame.lose_count();
                convert(object)?
            }
            Route::Bytes => match object.cast::<PyByteArray>() {
                Ok(mutable) => {
                    memory::make_room(mutable.len())?;
                    Value::bytes(&mutable.to_vec())?
                }
                Err(_) => Value::bytes(self.bytes()?.unwrap_or_default())?,
            },
            Route::Sequence => self.container(|| self.sequence())?,
            Route::Mapping => self.container(|| self.mapping())?,
            Route::Wrapper => self.wrapped()?,
            Route::Moved => moved::take(object, frame)?,
            Route::Tensor(_) if capsule::is_other_capsule(object) => {
                StrongRef::opaque(object.clone())
            }
            Route::Tensor(adapter) => match tensor::import(adapter, object, frame) {
                Ok(tensor) => tensor.into(),
                Err(refusal)
                    if is_refusal(frame.py(), &refusal) && columns::holds_text(object)? =>
                {
                    StrongRef::opaque(object.clone())
                }
                Err(refusal) => return Err(refusal),
            },
            Route::Buffer => tensor::import(&buffer::ADAPTER, object, frame)
                .map_err(|mismatch| mismatch.about("a buffer"))
                .unless_failed(frame.py())?
                .map_or_else(|| StrongRef::opaque(object.clone()), Value::from),
            Route::Callable => self.callable()?.into(),
            // Rust may pass it on to another library.
            Route::Opaque if Protocol::of(object)?.is_some() => {
                StrongRef::adaptable(object.clone())
            }
            Route::Opaque => StrongRef::opaque(object.clone()),
        })
    }

    pub(super) fn callable(&self) -> Result<Function> {
        let (object, frame) = (self.object(), self.frame());
        if let Some(exported) = BuiltinCallee::find(object)? {
            return Ok(exported);
        }
        frame.callback(frame.wrapped_callback(object)?.as_ref().unwrap_or(object), object, None)
    }

    pub(super) fn wrapped(&self) -> Read<Value> {
        let (object, frame) = (self.object(), self.frame());
        let Some(value) = wrapper::value_of(object) else {
            // An instance of a subclass that has no struct yet is an object like any other.
            return Ok(
                wrapper::open_value(object).unwrap_or_else(|| StrongRef::opaque(object.clone()))
            );
        };
        match value.unpack() {
            Unpacked::Tensor(tensor) => {
                frame.note_tensor_class(Some(class_of(object)));
                frame.count(tensor);
                return tensor::order_before_call(value.clone(), frame);
            }
            Unpacked::Function(function) => {
                // A callback takes this call's event loop, and its tensor class if it has none. Those
                // can be set only once, so this call gets a new `Function` around the same callable.
                let py = frame.py();
                if let Some(callback) = PythonCallee::of(function) {
                    let callable = callback.callable(py);
                    let new = match callback.tensor_class(py) {
                        None => frame.callback(callable, object, Some(function)),
                        Some(_) if running_loop(py)?.is_none() => return Ok(value.clone()),
                        class => PythonCallee::function(callable, Some(object), class, None),
                    };
                    return Ok(new?.into());
                }
            }
            Unpacked::Array(_) | Unpacked::List(_) | Unpacked::Map(_)
                if value.as_object().is_some_and(Object::may_hold_tensors) =>
            {
                frame.lose_count();
                // A tensor class of `object` means no particular class, so later arguments decide.
                let any = frame.py().get_type::<PyAny>();
                frame.note_tensor_class(wrapper::tensor_class_of(object).filter(|it| !it.is(&any)));
            }
            _ => {}
        }
        Ok(value.clone())
    }

    fn container(&self, convert: impl FnOnce() -> Read<Value>) -> Read<Value> {
        /// A container that is both shallow and short is cheaper to convert again than to cache.
        const SHALLOW: usize = 3;
        const SHORT: usize = 32;
        let (object, depth) = (self.object(), self.depth());
        if depth == 0 || (depth < SHALLOW && object.len().or_error(object.py())? < SHORT) {
            convert()
        } else {
            self.frame().convert_once(object, convert)
        }
    }

    fn sequence(&self) -> Read<Value> {
        let length = self.length()?.unwrap_or(0);
        let role =
            if self.object().is_instance_of::<PyTuple>() { Role::TUPLE } else { Role::PLAIN };
        if item(self.object(), 0).is_some_and(|first| exact_int(&first).is_some()) {
            let mut ints = memory::with_capacity::<i64>(length)?;
            self.leading_ints(&mut ints);
            if ints.len() == length {
                return Ok(Array::with_role(role, ints.iter().map(|&it| Ok(it.into())))?.into());
            }
        }
        let mut failure = None;
        let elements = (0..length).map_while(|index| {
            self.element::<Value>(index)
                .map_err(|mismatch| failure = Some(mismatch.at(Segment::from(index))))
                .ok()
        });
        let array = Array::with_role(role, elements.map(Ok));
        failure.map_or_else(|| Ok(array?.into()), Err)
    }

    fn mapping(&self) -> Read<Value> {
        let mut entries = Vec::new();
        self.entries(|key: Value, value: Value| memory::push(&mut entries, (key, value)))?;
        Ok(Map::new(entries)?.into())
    }
}
