//! Answers the core's questions about Python objects that it holds unconverted, and makes the
//! objects that it has no type for.

use dlbridge_core::for_python::{
    Answer, Equivalent, MappingKind, Question, Read, Task, catch_panic, memory,
};
use dlbridge_core::{Array, Error, FromValue, Source, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyString};

use super::iterator::{GeneratorCloser, iterator_of};
use super::{Frame, PySink, PySource, to_object};
use crate::Obj;
use crate::call::name_of;
use crate::cpython::{OrError, new_name, text_of};
use crate::error::Fallback;
use crate::runtime::{HeldObject, check_stack, with_python};
use crate::tensor::allocation;

/// A part of an object. It stays unconverted unless it is a plain scalar or string, which is quicker
/// to convert than to wrap.
pub(crate) struct Part(pub Value);

impl<'a> FromValue<'a> for Part {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let scalar = (source.quick_int().map(Value::from))
            .or_else(|| source.quick_float().map(Value::from))
            .or_else(|| source.quick_bool().map(Value::from));
        let plain = scalar.map(Ok).or_else(|| source.quick_str().map(Value::text));
        plain.transpose()?.map_or_else(|| source.unconverted(), Ok).map(Self)
    }
}

pub(crate) extern "C" fn attached(task: Task<'_>) -> Option<Error> {
    // What the task asks of Python is refused during the exit all the same.
    catch_panic(|| crate::runtime::with_python_even_at_exit(|_| task.run())).err()
}

pub(crate) extern "C" fn ask(
    value: &ValueRef,
    question: Question,
    detail: &ValueRef,
    answer: &mut Answer,
) -> Option<Error> {
    let respond = |py: Python<'_>| {
        let class = HeldObject::of(value).and_then(|held| held.tensor_class.get(py));
        Frame::for_result(py, class, |frame| {
            let object = to_object(frame.py(), value, frame.tensor_class())?;
            answer.fill(PySource::temporary(&object, frame, 0).answer(question, detail))
        })
    };
    catch_panic(|| check_stack().and_then(|()| with_python(respond))).err()
}

impl<'a> PySource<'_, 'a> {
    pub(super) fn answer(&self, question: Question, detail: &ValueRef) -> Read<Option<Value>> {
        let (object, py) = (self.object(), self.frame().py());
        let part = |object: Obj<'_>| self.frame().read(&object).map(|Part(part)| part);
        let text = |text: String| Value::text(text);
        Ok(match question {
            Question::VALUE => Some(self.value()?),
            Question::TYPE_NAME => Some(text(self.type_name())?),
            Question::STR => self.str()?.map(Value::text).transpose()?,
            Question::BYTES => self.bytes()?.map(Value::bytes).transpose()?,
            Question::TENSOR => self.tensor()?.map(Value::from),
            Question::FUNCTION => self.function()?.map(Value::from),
            Question::ELEMENTS => self.parts_of_sequence()?.map(Value::from),
            Question::ENTRIES => self.parts_of_dict()?.map(Value::from),
            Question::FIELD => self.field(&detail.get::<String>()?)?.map(|Part(part)| part),
            Question::ATTRIBUTE => {
                let name = new_name(py, &detail.get::<String>()?)?;
                Some(part(object.getattr(name.cast::<PyString>().or_error(py)?).or_error(py)?)?)
            }
            Question::ITERATOR => iterator_of(object)?.map(part).transpose()?,
            Question::CLOSER => GeneratorCloser::of(object)?.map(part).transpose()?,
            Question::CLOSE => {
                object.cast::<GeneratorCloser>().or_error(py)?.get().close();
                None
            }
            Question::NEXT => {
                // An iterator that is written in C may never look for signals.
                py.check_signals().or_error(py)?;
                let next = object.cast::<PyIterator>().or_error(py)?.clone().next();
                next.transpose().or_error(py)?.map(part).transpose()?
            }
            Question::EQUIVALENT => self.equivalent(Equivalent(detail.get()?))?.map(|Part(it)| it),
            Question::IS_DICT => match self.mapping_kind()? {
                MappingKind::None => None,
                kind => Some((kind == MappingKind::Dict).into()),
            },
            Question::ENTRY => self.entry(&detail.get::<String>()?)?.map(|Part(part)| part),
            Question::ORIGIN => {
                // With `object` as the tensor class, a tensor is the object that it came from.
                let any_class = py.get_type::<PyAny>();
                Some(part(PySink::new(py, Some(any_class.as_borrowed())).builtins(detail)?)?)
            }
            Question::NEW_TENSOR => allocation::answer(py, detail)?.map(Value::from),
            Question::FOREIGN_FORM => {
                self.frame().convert_for_foreign();
                self.by_protocol()?
            }
            Question::NAME => Some(text(name_of(object))?),
            Question::REPR => {
                let repr = object.repr().or_error(py).and_then(|repr| text_of(&repr));
                repr.ok_for_now(py).map(text).transpose()?
            }
            _ => None,
        })
    }

    fn parts_of_sequence(&self) -> Read<Option<Array>> {
        let Some(length) = self.length()? else { return Ok(None) };
        let mut parts = memory::with_capacity(length)?;
        for index in 0..length {
            memory::pace(index)?;
            parts.push(self.element::<Part>(index)?.0);
        }
        Ok(Some(Array::new(parts)?))
    }

    fn parts_of_dict(&self) -> Read<Option<Array>> {
        let mut parts = Vec::new();
        let is_dict = self.entries(|Part(key), Part(value)| {
            memory::push(&mut parts, key).and_then(|()| memory::push(&mut parts, value))
        })?;
        Ok(is_dict.then(|| Array::new(parts)).transpose()?)
    }
}
