//! An exported function's parameters, and how arguments are matched to them.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::value::StaticStr;
use crate::{Error, Mismatch, Result, Value};

/// What every copy of dlbridge may know of an exported function.
#[repr(C)]
pub struct Summary {
    name: StaticStr,
    doc: StaticStr,
    hold_gil: bool,
    /// Describes the types of the parameters and the result, for stubs.
    pub hints: Option<extern "C" fn() -> Value>,
    /// For a member of a class, the entry through which Python skips the erased values.
    pub direct: Option<unsafe extern "C" fn()>,
}

impl Summary {
    /// `doc` starts with the signature, in the form that CPython reads from builtins.
    pub const fn new(
        name: &'static std::ffi::CStr,
        doc: &'static std::ffi::CStr,
        hold_gil: bool,
    ) -> Self {
        let (name, doc) = (StaticStr::new(name), StaticStr::new(doc));
        Self { name, doc, hold_gil, hints: None, direct: None }
    }

    /// The name; for a method, `Class.method`.
    pub fn name(&self) -> &'static str {
        self.name.as_str()
    }

    /// The parameter list with its parentheses, and the doc comment.
    pub fn signature_and_doc(&self) -> (&'static str, &'static str) {
        let (header, doc) = self.doc.as_str().split_once("\n--\n\n").unwrap_or_default();
        (&header[header.find('(').unwrap_or(0)..], doc)
    }

    /// The name and the whole documentation as C strings.
    pub const fn c_strings(&self) -> [*const std::ffi::c_char; 2] {
        [self.name.as_ptr(), self.doc.as_ptr()]
    }

    /// Whether the function keeps the GIL.
    #[inline]
    pub const fn hold_gil(&self) -> bool {
        self.hold_gil
    }
}

/// A named parameter.
pub struct Param {
    /// The name as Python writes it.
    pub name: &'static str,
    /// Whether it has a default.
    pub optional: bool,
}

/// The parameters of an exported function.
pub struct Signature {
    /// The name and documentation.
    pub summary: Summary,
    /// Every parameter but the one that takes the rest.
    pub params: &'static [Param],
    /// How many of `params` may be given by position.
    pub positional: usize,
    /// The name of the parameter that takes surplus positional arguments.
    pub rest: Option<&'static str>,
}

/// For each parameter, the index of its argument.
pub type Binding = SmallVec<[Option<u32>; 12]>;

impl Signature {
    /// Whether `given` positional arguments are the parameters, one for one.
    #[inline]
    pub const fn binds_directly(&self, given: usize) -> bool {
        self.positional == self.params.len()
            && (given == self.positional || (self.rest.is_some() && given > self.positional))
    }

    /// Which of `given` positional arguments are surplus.
    #[inline]
    pub fn surplus(&self, given: usize) -> Range<usize> {
        given.min(self.positional)..given
    }

    /// Matches `given` positional arguments, and then those called `names`, to the parameters.
    pub fn bind<'n>(
        &self,
        given: usize,
        names: impl Iterator<Item = Result<&'n str>>,
    ) -> Result<Binding> {
        let fail = |problem| Err(Error::type_error(format!("{}() {problem}", self.summary.name())));
        if given > self.positional && self.rest.is_none() {
            let (most, s) = (self.positional, if self.positional == 1 { "" } else { "s" });
            return fail(format!("takes at most {most} positional argument{s}, got {given}"));
        }
        let mut binding: Binding = smallvec![None; self.params.len()];
        for (index, slot) in binding.iter_mut().take(given.min(self.positional)).enumerate() {
            *slot = Some(index as u32);
        }
        for (index, name) in (given..).zip(names) {
            let name = name?;
            let Some(param) = self.params.iter().position(|param| param.name == name) else {
                return fail(format!("got an unexpected keyword argument '{name}'"));
            };
            if binding[param].replace(index.try_into()?).is_some() {
                return fail(format!("got multiple values for argument '{name}'"));
            }
        }
        let unbound =
            self.params.iter().zip(&binding).filter(|(p, at)| at.is_none() && !p.optional);
        let missing: Vec<_> = unbound.map(|(param, _)| format!("'{}'", param.name)).collect();
        match missing.as_slice() {
            [] => Ok(binding),
            [one] => fail(format!("is missing the required argument {one}")),
            many => fail(format!("is missing the required arguments {}", many.join(", "))),
        }
    }

    /// The error for a bad argument to the parameter at `index`.
    #[cold]
    pub fn argument_error(&self, index: usize, mismatch: Mismatch) -> Error {
        self.named_error(self.params[index].name, mismatch)
    }

    /// The error for a bad argument at `index` among the surplus ones.
    #[cold]
    pub fn rest_error(&self, index: usize, mismatch: Mismatch) -> Error {
        self.named_error(self.rest.unwrap_or_default(), mismatch.at(index.into()))
    }

    fn named_error(&self, name: &str, mismatch: Mismatch) -> Error {
        mismatch.about(format_args!("{}(): argument '{name}'", self.summary.name()))
    }
}
