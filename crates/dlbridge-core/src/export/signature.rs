//! An exported function's parameters, and how arguments are matched to them.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::error::memory::brief;
use crate::error::{Diagnosis, Reason};
use crate::function::Summary;
use crate::{Error, Mismatch, Result};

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
            let name = self.summary.name();
            let message =
                format!("{name}() takes at most {most} positional argument{s}, got {given}");
            let refused_by = Some(self.summary.name);
            let diagnosis = Diagnosis { refused_by, ..Diagnosis::of(Reason::TOO_MANY_ARGUMENTS) };
            return Err(Error::diagnosed("TypeError", message, diagnosis));
        }
        let mut binding: Binding = smallvec![None; self.params.len()];
        for (index, slot) in binding.iter_mut().take(given.min(self.positional)).enumerate() {
            *slot = Some(index as u32);
        }
        for (index, name) in (given..).zip(names) {
            let name = name?;
            let Some(param) = self.params.iter().position(|param| param.name == name) else {
                return fail(format!("got an unexpected keyword argument '{}'", brief(name)));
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

    /// The error for a bad argument among the surplus ones. `mismatch` has its index.
    #[cold]
    pub fn rest_error(&self, mismatch: Mismatch) -> Error {
        self.named_error(self.rest.unwrap_or_default(), mismatch)
    }

    fn named_error(&self, name: &str, mismatch: Mismatch) -> Error {
        let refused_by = (name != "self").then_some(self.summary.name);
        mismatch.into_error(self.subject(name), refused_by)
    }

    /// What an error calls the argument for the parameter `name`.
    pub(super) fn subject(&self, name: &str) -> String {
        format!("{}(): argument '{name}'", self.summary.name())
    }
}
