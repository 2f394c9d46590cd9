//! `dlbridge.Function`, and the methods of Rust classes, which are functions that bind.

use dlbridge_core::for_macros::Summary;
use dlbridge_core::{Error, Function, Result};
use pyo3::prelude::*;

use super::{Definition, ask_package, define_no_copies, into_python, wrapped};
use crate::call::PythonCallee;
use crate::call::py_func::PyFunc;
use crate::cpython::OrError;
use crate::wrapper::Behaviour;
use crate::{Obj, TypeObj};

pub(super) fn define<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"A function that native code can hold, and call from any thread.";
    let class = Definition::new(base, c"dlbridge.Function", doc, Behaviour::Call)?;
    class.property(c"token", c"The token of a py_func, and otherwise None.", |this| {
        let (py, function) = (this.py(), wrapped::<Function>(this)?);
        let operation = PythonCallee::of(&function).map(|callback| callback.callable(py));
        match operation.filter(|callable| callable.is_exact_instance_of::<PyFunc>()) {
            Some(operation) => operation.getattr("token").or_error(py),
            None => into_python(py, ()),
        }
    })?;
    class.method(c"__copy__", c"", |this, _| Ok(this.clone()))?;
    class.method(c"__deepcopy__", c"", |this, arguments| {
        let is_native = PythonCallee::of(&wrapped(this)?).is_none();
        if is_native { Ok(this.clone()) } else { ask_package("deepcopy", this, arguments) }
    })?;
    class.method(c"__repr__", c"", |this, _| {
        let (py, function) = (this.py(), wrapped::<Function>(this)?);
        let what = match (PythonCallee::of(&function), function.summary()) {
            (Some(callback), _) => format!(
                "of {}",
                crate::cpython::text_of(&callback.callable(py).repr().or_error(py)?)?
            ),
            (_, Some(summary)) => summary.name().to_owned(),
            _ => format!("at {:p}", function.as_object().as_raw()),
        };
        into_python(py, format!("<dlbridge.Function {what}>"))
    })?;
    Ok(class.finish())
}

/// `inspect` and `help` take anything with `__get__` and `__text_signature__` for a builtin method.
pub(super) fn define_method<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    fn summary(this: &Obj<'_>) -> Result<Summary> {
        wrapped::<Function>(this)?
            .summary()
            .ok_or_else(|| Error::new("AttributeError", "the method has no name"))
    }
    let class = Definition::new(base, c"dlbridge.Method", c"", Behaviour::Method)?;
    define_no_copies(&class)?;
    class.property(c"__qualname__", c"", |this| into_python(this.py(), summary(this)?.name()))?;
    class.property(c"__name__", c"", |this| {
        into_python(this.py(), summary(this)?.name().rsplit('.').next())
    })?;
    class.property(c"__text_signature__", c"", |this| {
        into_python(this.py(), summary(this)?.signature_and_doc().0)
    })?;
    class.property(c"__doc__", c"", |this| {
        into_python(this.py(), summary(this)?.signature_and_doc().1)
    })?;
    class.method(c"__repr__", c"", |this, _| {
        into_python(this.py(), format!("<method {}>", summary(this)?.name()))
    })?;
    class.method(c"__get__", c"", |this, arguments| {
        match arguments.values().first().filter(|receiver| !receiver.is_none()) {
            Some(receiver) => this
                .py()
                .import("types")
                .and_then(|types| types.call_method1("MethodType", (this, receiver)))
                .or_error(this.py()),
            None => Ok(this.clone()),
        }
    })?;
    Ok(class.finish())
}
