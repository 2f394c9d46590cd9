//! Exported functions and methods, whose arguments go straight from Python to their Rust types.

use std::marker::PhantomData;

use dlbridge_core::for_macros::{Call, DirectEntry, Export, Signature};
use dlbridge_core::{Function, IntoValue, Result};
use pyo3::prelude::*;

use super::builtins::register_builtin;
use super::prologue::{Invocation, Options, enter};
use super::{asynchronous, operators};
use crate::convert::{PySink, PySource};
use crate::cpython::entry::Handler;
use crate::cpython::{Arguments, FunctionDefinition};
use crate::error::Exception;
use crate::runtime::init;
use crate::{Obj, initialize};

/// The definition of an exported function's builtin.
pub struct Builtin {
    definition: FunctionDefinition<PyModule>,
    erased: extern "C" fn() -> Function,
}

impl Builtin {
    /// The builtin of `E`.
    pub const fn of<E: Export>() -> Self {
        let definition = FunctionDefinition::new::<AsFunction<E>>(E::SIGNATURE.summary.c_strings());
        Self { definition, erased: Function::from_export::<E> }
    }

    /// Adds the function to `module`. `#[pymodule_export]` calls a method of this name.
    pub fn add_to_module(&'static self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        initialize(module.py())?;
        let builtin =
            self.definition.bind(module, Some(module.name()?.as_any())).map_err(Exception::from)?;
        register_builtin(&builtin, (self.erased)()).map_err(Exception::from)?;
        module.add_function(builtin.cast_into()?)
    }
}

/// What `#[class]` puts into the summary of the member `E`, so that it converts as a function does.
pub const fn direct_entry<E: Export>() -> Option<DirectEntry> {
    Some(crate::cpython::entry::direct::<AsMember<E>>())
}

struct AsFunction<E>(PhantomData<E>);

impl<E: Export> Handler for AsFunction<E> {
    type Receiver = PyModule;

    #[inline(always)]
    fn call<'a>(_: &'a Bound<'a, PyModule>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        call::<E>(arguments)
    }
}

struct AsMember<E>(PhantomData<E>);

impl<E: Export> Handler for AsMember<E> {
    type Receiver = PyAny;

    #[inline(always)]
    fn call<'a>(_: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
        // An extension that was loaded as a plain library has not started.
        init(arguments.py)?;
        call::<E>(arguments)
            .or_else(|error| operators::decline(arguments.py, &E::SIGNATURE.summary, error))
    }
}

#[inline(always)]
fn call<E: Export>(arguments: Arguments<'_>) -> Result<Obj<'_>> {
    if const { E::SIGNATURE.summary.is_async() } {
        return asynchronous::call::<E>(arguments);
    }
    enter(
        arguments,
        Options::of(&E::SIGNATURE.summary),
        #[inline(always)]
        |invocation| E::invoke(PyCall::<E>::new(invocation)?),
    )
}

pub(super) struct PyCall<'a, E> {
    invocation: Invocation<'a>,
    /// The argument for each parameter, unless it was left out.
    bound: &'a [Option<Obj<'a>>],
    export: PhantomData<E>,
}

impl<'a, E: Export> PyCall<'a, E> {
    #[inline(always)]
    pub fn new(invocation: Invocation<'a>) -> Result<Self> {
        let bound = invocation.arguments.bind(E::SIGNATURE, invocation.frame.scratch())?;
        Ok(Self { invocation, bound, export: PhantomData })
    }

    #[inline(always)]
    fn source_of(&self, argument: &'a Obj<'a>) -> PySource<'a, 'a> {
        // The caller keeps an argument alive only until an async function has started.
        if const { E::SIGNATURE.summary.is_async() } {
            PySource::temporary(argument, self.invocation.frame, 0)
        } else {
            let size_matters = const { E::SIGNATURE.summary.hold_gil_below() > 0 };
            PySource::argument(argument, self.invocation.frame, size_matters)
        }
    }
}

impl<'a, E: Export> Call<'a> for PyCall<'a, E> {
    type Source = PySource<'a, 'a>;
    type Output = Obj<'a>;

    #[inline(always)]
    fn signature(&self) -> &'static Signature {
        E::SIGNATURE
    }

    #[inline(always)]
    fn source(&self, index: usize) -> Option<Self::Source> {
        Some(self.source_of(self.bound[index].as_ref()?))
    }

    fn surplus(&self) -> impl Iterator<Item = Self::Source> {
        let arguments = self.invocation.arguments;
        let surplus = &arguments.values()[E::SIGNATURE.surplus(arguments.positional())];
        surplus.iter().map(|object| self.source_of(object))
    }

    #[inline(always)]
    fn prepare(&self) -> Result<()> {
        self.invocation.frame.list_for_callbacks();
        self.invocation.frame.hand_over()
    }

    #[inline(always)]
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        self.invocation.run(body)
    }

    #[inline(always)]
    fn finish<R: IntoValue>(self, result: R) -> Result<Obj<'a>> {
        result.into_value(PySink::new(
            self.invocation.frame.py(),
            self.invocation.frame.tensor_class(),
        ))
    }
}
