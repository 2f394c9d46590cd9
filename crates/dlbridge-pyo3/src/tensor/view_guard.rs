//! Keeps a callback from writing, unnoticed, to a tensor that Rust has a read-only view of.

use std::cell::RefCell;

use dlbridge_core::{Error, Result, Tensor};
use pyo3::prelude::*;

use super::export;
use super::frameworks::{numpy, torch};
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

/// Guards the read-only views among the arguments of one callback.
pub(crate) struct ViewGuard {
    /// The callback may get another object than the one that a tensor came from.
    may_substitute: bool,
    watched: RefCell<Vec<Watched>>,
}

struct Watched {
    tensor: Tensor,
    object: StrongRef,
    version: i64,
}

impl ViewGuard {
    #[inline(always)]
    pub fn new(may_substitute: bool) -> Self {
        Self { may_substitute, watched: RefCell::default() }
    }

    /// `tensor` as the argument of a callback whose tensors are of `class`.
    #[inline(never)]
    pub fn export<'py>(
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
                self.watch(export(py, tensor.clone(), class)?, tensor)
            }
            // Off the host, a framework would refuse or copy a read-only tensor.
            Protection::ReadOnly
                if self.may_substitute && (foreign.is_none() || tensor.device().is_host()) =>
            {
                export(py, tensor.to_read_only()?, class)
            }
            _ => export(py, tensor, class),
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
                self.watched.borrow_mut().push(watched);
                Ok(object)
            }
            None if self.may_substitute => torch::copy(&object),
            None => Ok(object),
        }
    }

    /// Fails if the callback, which `name` names, has written to a view.
    #[inline(always)]
    pub fn check(&mut self, py: Python<'_>, name: impl FnOnce() -> String) -> Result<()> {
        if self.watched.get_mut().is_empty() {
            return Ok(());
        }
        self.first_written(py)?.map_or(Ok(()), |tensor| Err(was_written(&name(), &tensor)))
    }

    #[inline(never)]
    fn first_written(&self, py: Python<'_>) -> Result<Option<Tensor>> {
        for Watched { tensor, object, version } in self.watched.take() {
            if torch::version(object.bind(py))? != Some(version) {
                return Ok(Some(tensor));
            }
        }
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
