//! What the core asks the host about an object that has not been converted.
//!
//! The host answers with the same code that reads an export's arguments, one level at a time. The
//! parts of an object come back unconverted in turn, so only what a Rust type reads is converted.

use super::{Mismatch, Read};
use crate::process::host;
use crate::{Error, Value, ValueRef};

/// One question. Copies of dlbridge share the numbers, and one that a host does not know has no
/// answer.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Question(u32);

impl Question {
    /// The whole object, converted.
    pub const VALUE: Self = Self(0);
    /// The name of its class.
    pub const TYPE_NAME: Self = Self(1);
    /// The object as text.
    pub const STR: Self = Self(2);
    /// The object as bytes.
    pub const BYTES: Self = Self(3);
    /// The object as a tensor.
    pub const TENSOR: Self = Self(4);
    /// The object as a function.
    pub const FUNCTION: Self = Self(5);
    /// An array of the elements of a sequence.
    pub const ELEMENTS: Self = Self(6);
    /// An array in which each key of a dict is followed by its value.
    pub const ENTRIES: Self = Self(7);
    /// The field of a struct that the detail names.
    pub const FIELD: Self = Self(8);
    /// The attribute that the detail names. It is an error if there is none.
    pub const ATTRIBUTE: Self = Self(9);
    /// An iterator over the object.
    pub const ITERATOR: Self = Self(10);
    /// An iterator's next item.
    pub const NEXT: Self = Self(11);
    /// What an error message calls a callable.
    pub const NAME: Self = Self(12);
    /// The object's text as a key in an error message.
    pub const REPR: Self = Self(13);
    /// The [`Equivalent`](super::Equivalent) whose number is the detail.
    pub const EQUIVALENT: Self = Self(14);
    /// An object that closes a generator when it is freed.
    pub const CLOSER: Self = Self(15);
    /// Whether a mapping is a dict.
    pub const IS_DICT: Self = Self(16);
    /// The entry of any mapping that the detail names.
    pub const ENTRY: Self = Self(17);
    /// The objects that the value in the detail came from, with builtins for its containers.
    pub const ORIGIN: Self = Self(18);
    /// Has a [closer](Self::CLOSER) do its work now. There is no answer.
    pub const CLOSE: Self = Self(22);
    /// A tensor on memory that nobody else has, even if it is marked read-only. The detail has a
    /// tensor, whose framework allocates on its device, and then the dtype and the shape.
    pub const NEW_TENSOR: Self = Self(40);
    /// What an [adaptable](crate::object::Role::ADAPTABLE) object is to another library.
    pub const FOREIGN_FORM: Self = Self(41);

    // The rest are only for a lent object. Each stands for the `Source` method of its name.
    /// The object's erased form, lent.
    pub const VALUE_REF: Self = Self(64);
    /// A value that holds the object as it is.
    pub const UNCONVERTED: Self = Self(65);
    /// The object as a tensor, lent.
    pub const TENSOR_REF: Self = Self(66);
    /// The same, but it may be read-only.
    pub const TENSOR_TO_READ: Self = Self(67);
    /// The same, but it may be a copy.
    pub const TENSOR_TO_CONVERT: Self = Self(68);
    /// The text or bytes of a path.
    pub const PATH: Self = Self(69);
    /// The dtype of a scalar class.
    pub const SCALAR_TYPE: Self = Self(70);
    /// The length of a sequence.
    pub const LENGTH: Self = Self(71);
    /// The element of a sequence whose index is the detail.
    pub const ELEMENT: Self = Self(72);

    /// The answer, or `None` if `object` has no such form or part, or if there is no host.
    #[inline(never)]
    pub(crate) fn ask(self, object: &ValueRef, detail: &ValueRef) -> Read<Option<Value>> {
        let mut answer = Answer::default();
        match host::ask(object, self, detail, &mut answer) {
            Some(error) if answer.is_mismatch => Err(Mismatch::from_wording(&error)),
            Some(error) => Err(error.into()),
            None => Ok(answer.is_found.then_some(answer.value)),
        }
    }

    /// An answer for an error message, which has to do without if there is none.
    #[cold]
    pub(crate) fn ask_for_text(self, object: &ValueRef) -> Option<String> {
        self.ask(object, &Value::NONE).ok()??.get().ok()
    }
}

/// Where the host puts its answer.
#[repr(C)]
#[derive(Default)]
pub struct Answer {
    value: Value,
    is_found: bool,
    /// The error that the host returns is a mismatch, worded without a subject.
    is_mismatch: bool,
}

impl Answer {
    /// Takes in `outcome`, except for its error, which the host must return.
    pub fn fill(&mut self, outcome: Read<Option<Value>>) -> Result<(), Error> {
        let found = outcome.map_err(|mismatch| {
            self.is_mismatch = !mismatch.is_passed_on();
            mismatch.about("")
        })?;
        self.is_found = found.is_some();
        self.value = found.unwrap_or_default();
        Ok(())
    }
}
