//! The tensors that are passed to one callback.
//!
//! It must not write, unnoticed, to one that Rust has a read-only view of.

use std::cell::Cell;

use dlbridge_core::{Error, Result, Tensor};
use pyo3::prelude::*;

use super::frameworks::{numpy, torch};
use super::origin;
use crate::convert::Route;
use crate::runtime::{StrongRef, is_native_tensor_class};
use crate::{Obj, TensorClass};

/// How a framework's tensors are kept from being written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protection {
    /// It gets a read-only tensor, which its adapter copies if the framework knows no such thing.
    ReadOnly,
    /// It never writes to a tensor's memory.
    Immutable,
    /// It counts the writes, and the count is checked after the callback.
    Counted,
}

/// Makes the tensors among the arguments of one callback, and looks at them again when it has ended.
///
/// It should outlive the result, which may be one of torch's tensors that can then be reused.
pub(crate) struct PassedTensors {
    /// The callback may get another object than the one that a tensor came from.
    may_substitute: bool,
    /// Most callbacks need none, and then pay only for this word.
    notes: Cell<Option<Box<Notes>>>,
}

#[derive(Default)]
struct Notes {
    watched: Vec<Watched>,
    loans: torch::Loans,
}

struct Watched {
    tensor: Tensor,
    object: StrongRef,
    version: i64,
}

impl PassedTensors {
    #[inline(always)]
    pub fn new(may_substitute: bool) -> Self {
        Self { may_substitute, notes: Cell::new(None) }
    }

    fn with_notes<R>(&self, write: impl FnOnce(&mut Notes) -> R) -> R {
        let mut notes = self.notes.take().unwrap_or_default();
        let result = write(&mut notes);
        self.notes.set(Some(notes));
        result
    }

    /// `tensor` as the argument of a callback whose tensors are of `class`.
    #[inline(always)]
    pub fn export<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        class: TensorClass<'_, 'py>,
    ) -> Result<Obj<'py>> {
        if class.is_some_and(|class| torch::is_tensor_class(&class)) {
            return self.export_to_torch(py, tensor, class);
        }
        super::export(py, tensor, class)
    }

    #[inline(never)]
    fn export_to_torch<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        class: TensorClass<'_, 'py>,
    ) -> Result<Obj<'py>> {
        // One that came from torch goes back as the same object.
        if origin(py, &tensor).map_or(Ok(false), |origin| torch::is_tensor(&origin))? {
            return super::export(py, tensor, class);
        }
        self.with_notes(|notes| notes.loans.lend(py, tensor))
    }

    /// Like [`PassedTensors::export`], for a tensor that Rust has a read-only view of.
    #[inline(never)]
    pub fn export_viewed<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        class: TensorClass<'_, 'py>,
    ) -> Result<Obj<'py>> {
        let foreign = class.filter(|class| !is_native_tensor_class(class));
        let protection = match foreign {
            Some(class) if !numpy::is_array_class(&class) => {
                Route::of_class(&class)?.adapter().map_or(Protection::ReadOnly, |it| it.protection)
            }
            _ => Protection::ReadOnly,
        };
        match protection {
            // torch gets a copy of memory that is read-only already.
            Protection::Counted if !tensor.is_read_only() => {
                self.watch(self.export(py, tensor.clone(), class)?, tensor)
            }
            // Off the host, a framework would refuse or copy a read-only tensor.
            Protection::ReadOnly
                if self.may_substitute && (foreign.is_none() || tensor.device().is_host()) =>
            {
                self.export(py, tensor.to_read_only()?, class)
            }
            _ => self.export(py, tensor, class),
        }
    }

    fn watch<'py>(&self, mut object: Obj<'py>, tensor: Tensor) -> Result<Obj<'py>> {
        // The parts of one tensor share a count, and the callback may rightly write to another part.
        if !torch::fills_its_storage(&object, &tensor)? {
            if !self.may_substitute {
                return Ok(object);
            }
            object = torch::with_own_version(&object)?;
        }
        match torch::version(&object)? {
            Some(version) => {
                let watched = Watched { tensor, object: StrongRef::new(object.clone()), version };
                self.with_notes(|notes| notes.watched.push(watched));
                Ok(object)
            }
            None if self.may_substitute => torch::copy(&object),
            None => Ok(object),
        }
    }

    /// Follows the callback, which `name` names. It fails if that has written to a view.
    #[inline(always)]
    pub fn finish(&mut self, py: Python<'_>, name: impl FnOnce() -> String) -> Result<()> {
        let Some(notes) = self.notes.get_mut() else { return Ok(()) };
        notes.settle(py)?.map_or(Ok(()), |it| Err(was_written(&name(), &it)))
    }
}

impl Drop for PassedTensors {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn end(_: Box<Notes>) {}
        if let Some(notes) = self.notes.take() {
            end(notes);
        }
    }
}

impl Notes {
    /// The first view that was written. If there is none, torch's unused tensors are kept for reuse.
    #[inline(never)]
    fn settle(&mut self, py: Python<'_>) -> Result<Option<Tensor>> {
        for Watched { tensor, object, version } in self.watched.drain(..) {
            if torch::version(object.bind(py))? != Some(version) {
                return Ok(Some(tensor));
            }
        }
        self.loans.end_unused(py);
        Ok(None)
    }
}

#[cold]
fn was_written(callable: &str, tensor: &Tensor) -> Error {
    Error::value_error(format!(
        "{callable}() wrote to a tensor ({}) that it was given as a read-only view; write to a \
         clone() of it instead",
        **tensor
    ))
}
