//! Answers a library about the Python objects that it is lent, as an extension would read them.

use dlbridge_core::for_python::{
    Equivalent, Lender, LentObject, Loan, PartVisitor, Question, Read, Reader, StrRef, memory,
};
use dlbridge_core::{Source, TensorRef, Value, ValueRef};
use pyo3::types::PyDict;

use super::PySource;
use super::source::{DictItems, Found};
use crate::cpython::{fill_with_ints, item};

impl<'a> Lender<'a> for PySource<'_, 'a> {
    fn lend(
        &self,
        question: Question,
        detail: &ValueRef,
        visit: PartVisitor<'_, 'a>,
    ) -> Read<Loan<'a>> {
        let owned = |value: Option<Value>| value.map_or(Loan::Nothing, Loan::Owned);
        let tensor = |tensor: Option<&'a TensorRef>| tensor.map_or(Loan::Nothing, Loan::Tensor);
        let name = || detail.get::<String>();
        Ok(match question {
            Question::TENSOR_REF => tensor(self.tensor_ref()?),
            Question::TENSOR_TO_READ => tensor(self.tensor_to_read()?),
            Question::TENSOR_TO_CONVERT => tensor(self.tensor_to_convert()?),
            Question::STR => self.str()?.map_or(Loan::Nothing, |it| Loan::Text(StrRef::new(it))),
            Question::BYTES => self.bytes()?.map_or(Loan::Nothing, |it| Loan::Bytes(it.into())),
            Question::VALUE_REF => Loan::Value(self.value_ref()?),
            Question::UNCONVERTED => Loan::Owned(self.unconverted()?),
            Question::PATH => owned(self.path()?.map(Value::new).transpose()?),
            Question::SCALAR_TYPE => owned(self.scalar_type()?.map(Value::from)),
            Question::LENGTH => owned(self.length()?.map(Value::new).transpose()?),
            Question::ELEMENT => match item(self.object(), detail.get()?) {
                Some(element) => self.lend_part(Found::Builtin(Some(element)), visit)?,
                None => lend_native(&self.native_sequence()?)?,
            },
            Question::ENTRIES => self.lend_entries(visit)?,
            Question::ENTRY => self.lend_part(Found::Builtin(self.find_entry(&name()?)?), visit)?,
            Question::FIELD => self.lend_part(self.find_field(&name()?)?, visit)?,
            Question::EQUIVALENT => {
                self.lend_part(self.find_equivalent(Equivalent(detail.get()?))?, visit)?
            }
            _ => owned(self.answer(question, detail)?),
        })
    }

    #[inline]
    fn plain_ints(&self, start: usize, room: &mut [i64]) -> usize {
        fill_with_ints(self.object(), start, room)
    }
}

fn lend_native<'a>(reader: &Reader<'a>) -> Read<Loan<'a>> {
    reader.value_ref().map(Loan::Value)
}

impl<'a> PySource<'_, 'a> {
    fn lend_part(&self, found: Found<'a>, visit: PartVisitor<'_, 'a>) -> Read<Loan<'a>> {
        match found {
            Found::Builtin(None) => Ok(Loan::Nothing),
            Found::Builtin(Some(part)) => self.with_child(&part, |part| {
                visit(&[LentObject::new(part)]);
                Ok(Loan::Visited)
            }),
            Found::Native(reader) => lend_native(&reader),
        }
    }

    fn lend_entries(&self, visit: PartVisitor<'_, 'a>) -> Read<Loan<'a>> {
        let Ok(dict) = self.object().cast::<PyDict>() else {
            return self.native()?.as_ref().map_or(Ok(Loan::Nothing), lend_native);
        };
        let mut items = DictItems::new();
        self.snapshot(dict, &mut items)?;
        for (index, (key, value)) in items.iter().enumerate() {
            memory::pace(index)?;
            let goes_on = self.with_child(key, |key| {
                self.with_child(value, |it| Ok(visit(&[LentObject::new(key), LentObject::new(it)])))
            })?;
            if !goes_on {
                break;
            }
        }
        Ok(Loan::Visited)
    }
}
