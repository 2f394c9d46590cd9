//! `dlbridge.Function`, and the methods of Rust classes, which are functions that bind.
#![allow(unsafe_code)]

use dlbridge_core::internal::{Args, Summary, Unpacked};
use dlbridge_core::{
    Error, Function, IntoArgs, IntoValue, Mismatch, Result, Sink, Value, ValueRef,
};
use pyo3::prelude::*;
use pyo3::{Borrowed, ffi};
use smallvec::SmallVec;

use super::{Definition, ask_package, classes, define_no_copies, into_python, wrapped};
use crate::call::callback::PythonCallee;
use crate::call::py_func::PyFunc;
use crate::call::{direct, operators};
use crate::convert::{Frame, Route, to_object};
use crate::cpython::arguments::Arguments;
use crate::cpython::{class_of, exact_int};
use crate::error::{OrError, entry};
use crate::runtime::{check_stack, without_gil, without_gil_for};
use crate::wrapper::{self, Behaviour};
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
    class
        .method(c"__deepcopy__", c"", |this, arguments| ask_package("deepcopy", this, arguments))?;
    class.method(c"__repr__", c"", |this, _| {
        let (py, function) = (this.py(), wrapped::<Function>(this)?);
        let what = match (PythonCallee::of(&function), function.summary()) {
            (Some(callback), _) => format!("of {}", callback.callable(py).repr().or_error(py)?),
            (_, Some(summary)) => summary.name().to_owned(),
            _ => format!("at {:p}", function.as_object().as_raw()),
        };
        into_python(py, format!("<dlbridge.Function {what}>"))
    })?;
    Ok(class.finish())
}

/// `inspect` and `help` take anything with `__get__` and `__text_signature__` for a builtin method.
pub(super) fn define_method<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    fn summary(this: &Obj<'_>) -> Result<&'static Summary> {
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
        match arguments.values.first().filter(|receiver| !receiver.is_none()) {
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

pub(crate) unsafe extern "C" fn vectorcall(
    this: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    count_and_flag: usize,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: Python calls this with the GIL, a live object and the arguments of a vectorcall.
    unsafe {
        let py = Python::assume_attached();
        let arguments =
            Arguments::new(py, args, ffi::PyVectorcall_NARGS(count_and_flag) as usize, names);
        entry(py, || call(&Borrowed::from_ptr(py, this), arguments))
    }
}

enum Argument {
    Shared(Value),
    Moved(Value),
}

impl IntoValue for Argument {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        match self {
            Self::Shared(value) => sink.owned(value),
            Self::Moved(value) => sink.moved(value),
        }
    }
}

/// Calls the function that `this` wraps.
pub(super) fn call<'py>(this: &Obj<'py>, arguments: Arguments<'_>) -> Result<Obj<'py>> {
    let py = this.py();
    let Some(Unpacked::Function(function)) = wrapper::value_of(this).map(|value| value.unpack())
    else {
        return Err(Error::type_error("expected a dlbridge.Function"));
    };
    // A function that wraps a method may share its summary, and must not be skipped.
    if !class_of(this).is(classes(py)?.method.bind(py)) {
        return call_erased(this, function, arguments);
    }
    direct::call(py, function, arguments)
        .unwrap_or_else(|| call_erased(this, function, arguments))
        .or_else(|error| operators::decline(py, function, error))
}

fn call_erased<'py>(
    this: &Obj<'py>,
    function: &Function,
    arguments: Arguments<'_>,
) -> Result<Obj<'py>> {
    let py = this.py();
    Frame::with(py, |frame| {
        let read;
        let (function, hold_gil) = match PythonCallee::of(function) {
            None => (function, function.summary().is_some_and(Summary::hold_gil)),
            // Reading a callback gives it this call's tensor class. It would only take the GIL back.
            Some(_) => {
                read = frame.read(this).map_err(|mismatch| mismatch.about("the callee"))?;
                (&read, PythonCallee::of(&read).is_some())
            }
        };
        call_function(py, frame, function, arguments, hold_gil)
    })
}

/// Converts the arguments, calls `function` and converts its result. Scalars allocate nothing.
#[inline]
pub(crate) fn call_function<'py, 'f>(
    py: Python<'py>,
    frame: &'f Frame<'f>,
    function: &Function,
    arguments: Arguments<'_>,
    hold_gil: bool,
) -> Result<Obj<'py>> {
    check_stack()?;
    let (mut values, mut moved) = (SmallVec::<[Value; 8]>::new(), Vec::new());
    for (index, object) in arguments.values.iter().enumerate() {
        if let Some(int) = exact_int(object) {
            values.push(int.into());
            continue;
        }
        // On the CPU it has no stream to agree on.
        if let Some(tensor) = wrapper::tensor_of(object).filter(|tensor| tensor.is_plain()) {
            frame.note_tensor_class(Some(class_of(object)));
            values.push(tensor.clone().into());
            continue;
        }
        let blame = |mismatch: Mismatch| mismatch.about(format_args!("argument {}", index + 1));
        values.push(frame.read(object).map_err(blame)?);
        if matches!(Route::of(object)?, Route::Moved) {
            moved.push(index);
        }
    }
    let result = if moved.is_empty() && arguments.names.is_empty() {
        frame.hand_over();
        let call = |values: &[ValueRef]| function.call_erased(Args::positional(values), true);
        run(py, function, hold_gil, || values.as_slice().lend(call))
    } else {
        call_with_extras(frame, function, arguments, hold_gil, &mut values, &moved)
    }?;
    Ok(to_object(frame.py(), &result, frame.tensor_class())?.unbind().into_bound(py))
}

/// The rest of a call that has keywords or moved arguments.
#[inline(never)]
fn call_with_extras(
    frame: &Frame<'_>,
    function: &Function,
    arguments: Arguments<'_>,
    hold_gil: bool,
    values: &mut SmallVec<[Value; 8]>,
    moved: &[usize],
) -> Result<Value> {
    let names = arguments.name_texts().map(|name| name.map(Value::from));
    let names = names.collect::<Result<SmallVec<[_; 4]>>>()?;
    frame.hand_over();
    let call = |values: &[ValueRef]| {
        names.as_slice().lend(|names| function.call_erased(Args::new(values, names), true))
    };
    // What is moved but not taken is dropped in here, where a destructor may wait.
    run(frame.py(), function, hold_gil, || {
        if moved.is_empty() {
            return values.as_slice().lend(call);
        }
        let pass = |(index, value)| match moved.contains(&index) {
            true => Argument::Moved(value),
            false => Argument::Shared(value),
        };
        values.drain(..).enumerate().map(pass).collect::<Vec<_>>().lend(call)
    })
}

#[inline(always)]
fn run(
    py: Python<'_>,
    function: &Function,
    hold_gil: bool,
    body: impl FnOnce() -> Result<Value> + Send,
) -> Result<Value> {
    if hold_gil {
        body()
    } else if function.as_object().makers_detach().is_none() {
        // This spares the reference that the general way takes.
        without_gil(py, body)
    } else {
        without_gil_for(py, function.as_object().clone(), |_| body())
    }
}
