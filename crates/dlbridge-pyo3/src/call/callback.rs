//! Python callables as functions that Rust can call from any thread.

use std::collections::HashMap;
use std::ptr;

use dlbridge_core::for_python::{
    Args, Callee, Lending, Reply, ResultForm, keeping_streams, memory,
};
use dlbridge_core::{Error, Function, Mismatch, Result, Tensor, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{Borrowed, PyTypeInfo, ffi};

use super::py_func::coroutines::{unfinished, waited_for};
use super::shared_layouts::CalleeWithCaller;
use super::{Caller, PythonCallee};
use crate::classes::lent::{is_lent, wrap_lent};
use crate::convert::answers::Part;
use crate::convert::{Frame, PySink, is_number, number_to_object, read_object, type_name};
use crate::cpython::{
    CallArgs, class_of, has_await, is_coroutine, new_str, new_tuple, optional_attribute, text_of,
};
use crate::error::{Exception, Fallback};
use crate::event_loop::{discard, running_loop};
use crate::runtime::borrowed::callbacks;
use crate::runtime::{OnceClass, StrongRef, check_stack, init, runtime, with_python};
use crate::tensor::{PassedTensors, check_producible, fast_path};
use crate::{Obj, TensorClass, wrapper};

/// The most arguments that `call_with_numbers` handles.
const FEW: usize = 8;

impl PythonCallee {
    /// A function that calls `callable`. It may take the place of an earlier one, which it `replaces`.
    pub fn function(
        callable: &Obj<'_>,
        origin: Option<&Obj<'_>>,
        class: TensorClass<'_, '_>,
        replaces: Option<&Function>,
    ) -> Result<Function> {
        let caller = Caller::current(callable, replaces)?;
        let hold = |object: &Obj<'_>| StrongRef::new(object.clone());
        let callback = Self {
            callable: hold(callable),
            origin: origin.map(hold),
            tensor_class: OnceClass::new(),
        };
        callbacks::add();
        callback.adopt_class(class);
        Ok(Function::from_shared_callee(CalleeWithCaller { callee: callback, caller }, None))
    }

    #[inline]
    pub fn of(function: &Function) -> Option<&Self> {
        function.downcast()
    }

    pub fn callable<'py>(&self, py: Python<'py>) -> &Obj<'py> {
        self.callable.bind(py)
    }

    pub fn origin<'py>(&self, py: Python<'py>) -> Option<&Obj<'py>> {
        self.origin.as_ref().map(|origin| origin.bind(py))
    }

    #[inline]
    pub fn tensor_class<'py>(&self, py: Python<'py>) -> TensorClass<'_, 'py> {
        self.tensor_class.get(py)
    }

    /// Sets the class of tensor arguments, unless there is one.
    pub fn adopt_class(&self, class: TensorClass<'_, '_>) {
        class.inspect(|class| self.tensor_class.set(Borrowed::to_owned(*class)));
    }

    /// The objects that `function` owns a reference to, or nulls, if it is a callback.
    pub fn references(function: &Function) -> Option<[*mut ffi::PyObject; 5]> {
        let this = Self::of(function)?;
        let origin = this.origin.as_ref().map_or(ptr::null_mut(), StrongRef::as_ptr);
        let [event_loop, context] =
            Caller::of(function).map_or([ptr::null_mut(); 2], |caller| caller.home.references());
        Some([this.callable.as_ptr(), origin, this.tensor_class.as_ptr(), event_loop, context])
    }

    /// Handles a call whose arguments are a few ints and floats. These need no tensor class, no
    /// lending and no keywords.
    #[inline(always)]
    fn call_with_numbers(
        &self,
        py: Python<'_>,
        values: &[ValueRef],
        reply: Reply<'_>,
    ) -> Result<()> {
        let result = CallArgs::with(
            FEW,
            #[inline(always)]
            |list| {
                for value in values {
                    list.push(number_to_object(py, value).expect("it is a number")?);
                }
                keeping_streams(
                    #[inline(always)]
                    || list.pass_to(self.callable(py), None),
                )
            },
        );
        self.deliver(result?, reply)
    }

    #[inline(never)]
    fn call_with_any(
        &self,
        py: Python<'_>,
        values: &[ValueRef],
        names: &[ValueRef],
        caller: Option<&Caller>,
        reply: Reply<'_>,
    ) -> Result<()> {
        let (callable, class, args) =
            (self.callable(py), self.tensor_class(py), Args::new(values, names));
        if runtime().is_py_func(self.callable(py)) {
            let outputs = runtime().run_py_func(callable, class, args)?;
            // A loop's own thread cannot wait for a coroutine, but Python can await it there.
            if unfinished(py, &outputs).is_some()
                && reply.request().can_await()
                && running_loop(py)?.is_some()
            {
                return reply.send(Ok(outputs));
            }
            return reply.send(waited_for(callable, outputs, caller.map(|caller| &caller.home)));
        }
        let builtins = reply.request().has_builtins();
        invoke(callable, class, args, builtins, |result| self.deliver(result?, reply))
    }

    #[inline(always)]
    fn deliver(&self, result: Obj<'_>, reply: Reply<'_>) -> Result<()> {
        match reply.request().form() {
            _ if result.is_none() => Ok(()),
            ResultForm::Nothing => self.ignore(&result),
            form => reply.send(self.convert_result(&result, form)),
        }
    }

    /// Fails if `result` is a coroutine, since ignoring that would leave its work undone.
    #[inline(always)]
    pub(super) fn ignore(&self, result: &Obj<'_>) -> Result<()> {
        if has_await(result) { self.refuse_coroutine(result) } else { Ok(()) }
    }

    #[cold]
    fn refuse_coroutine(&self, result: &Obj<'_>) -> Result<()> {
        if !is_coroutine(result)? {
            return Ok(());
        }
        discard(result);
        Err(Error::type_error(format!(
            "{}() returned a coroutine, which this call would never run; pass a plain function, or \
             have Rust use call_async",
            name_of(self.callable(result.py()))
        )))
    }

    /// The error about a result of this callable.
    #[cold]
    pub(super) fn blame(&self, py: Python<'_>, mismatch: Mismatch) -> Error {
        mismatch.about_result(|| Some(name_of(self.callable(py))))
    }

    #[inline(never)]
    pub(super) fn convert_result(&self, result: &Obj<'_>, form: ResultForm) -> Result<Value> {
        let py = result.py();
        let blame = |mismatch| self.blame(py, mismatch);
        let form = match form {
            ResultForm::Plain if is_container_subclass(result) => ResultForm::Unconverted,
            form => form,
        };
        if form != ResultForm::Unconverted
            && let Some(tensor) = fast_path::import(result).map_err(blame)?
        {
            return Ok(tensor.into());
        }
        Frame::for_result(py, self.tensor_class(py), |frame| {
            let value = match form {
                ResultForm::Unconverted => frame.read(result).map(|Part(part)| part),
                ResultForm::Tensor => frame.read::<Tensor>(result).map(Value::from),
                ResultForm::Value | ResultForm::Plain | ResultForm::Nothing => frame.read(result),
            };
            value.map_err(blame)
        })
    }
}

/// Whether converting `object` would hide its class, as it would a named tuple's.
fn is_container_subclass(object: &Obj<'_>) -> bool {
    fn is_subclass<T: PyTypeInfo>(object: &Obj<'_>) -> bool {
        object.is_instance_of::<T>() && !object.is_exact_instance_of::<T>()
    }
    is_subclass::<PyTuple>(object) || is_subclass::<PyDict>(object) || is_subclass::<PyList>(object)
}

impl Drop for PythonCallee {
    fn drop(&mut self) {
        callbacks::remove();
    }
}

/// Calls `callable`, whose tensors arrive as `class`, and gives the outcome to `finish`.
///
/// With `builtins`, it gets real lists, tuples and dicts.
#[inline(always)]
pub(crate) fn invoke<'py, R>(
    callable: &Obj<'py>,
    class: TensorClass<'_, 'py>,
    args: Args<'_>,
    builtins: bool,
    finish: impl FnOnce(Result<Obj<'py>>) -> Result<R>,
) -> Result<R> {
    Lending::during(
        #[inline(always)]
        |lending| {
            let (count, passed) = (args.values().len(), &mut PassedTensors::new(builtins));
            let outcome = call_python(
                callable,
                class,
                passed,
                count,
                #[inline(always)]
                |list, sink| {
                    push_arguments(
                        list,
                        sink,
                        args,
                        #[inline(always)]
                        |value| match is_lent(value) {
                            true => wrap_lent(sink.py(), lending.lend(value)?),
                            false if builtins => sink.builtins(value),
                            false => sink.leaf(value),
                        },
                    )
                },
            );
            finish(outcome.and_then(
                #[inline(always)]
                |it| passed.finish(it.py(), || name_of(callable)).map(|()| it),
            ))
        },
    )
}

/// The names of a call's last arguments.
type Names<'py> = Option<Bound<'py, PyTuple>>;

/// Adds `args` to `list`, each as `convert` makes it.
#[inline(always)]
pub(super) fn push_arguments<'a, 'py>(
    list: &mut CallArgs<'_, 'py>,
    sink: PySink<'_, 'py>,
    args: Args<'a>,
    mut convert: impl FnMut(&'a ValueRef) -> Result<Obj<'py>>,
) -> Result<Names<'py>> {
    for value in args.values() {
        list.push(convert(value)?);
    }
    let names = args.names().iter();
    (names.len() != 0).then(|| name_tuple(sink.py(), names)).transpose()
}

/// Calls `callable` with the `count` arguments that `fill` makes. The caller finishes `passed`.
#[inline(always)]
pub(super) fn call_python<'py>(
    callable: &Obj<'py>,
    class: TensorClass<'_, 'py>,
    passed: &PassedTensors,
    count: usize,
    fill: impl FnOnce(&mut CallArgs<'_, 'py>, PySink<'_, 'py>) -> Result<Names<'py>>,
) -> Result<Obj<'py>> {
    let py = callable.py();
    memory::make_room_for_arguments(count)?;
    CallArgs::with(
        count,
        #[inline(always)]
        |list| {
            let names = fill(list, PySink::new(py, class).for_callback(passed))?;
            let outcome = keeping_streams(
                #[inline(always)]
                || list.pass_to(callable, names.as_ref()),
            );
            if count > 0
                && let Some(class) = class
            {
                fast_path::recycle(list, &class);
            }
            outcome
        },
    )
}

/// A Python callable as a [`Function`] whose tensor arguments arrive as `tensor_cls`.
///
/// Without a class they are `dlbridge.Tensor`s, or of the kind of a call that the function is
/// later passed to from Python.
pub fn convert_func(
    f: &Bound<'_, PyAny>,
    tensor_cls: Option<&Bound<'_, PyAny>>,
) -> PyResult<Function> {
    let convert = || {
        let py = f.py();
        init(py)?;
        let class = tensor_cls.map(check_producible).transpose()?;
        let class = class.as_ref().map(Bound::as_borrowed);
        let function: Function = read_object(f, "convert_func(): argument 'f'")?;
        Ok(match PythonCallee::of(&function) {
            Some(callback) => {
                let class = class.or(callback.tensor_class(py));
                PythonCallee::function(callback.callable(py), None, class, Some(&function))?
            }
            None if class.is_some() => PythonCallee::function(f, None, class, None)?,
            None => function,
        })
    };
    Ok(convert().map_err(|error: Error| Exception::from(error))?)
}

/// What an error message calls `callable`: its own name, or else that of its class.
#[cold]
pub(crate) fn name_of(callable: &Obj<'_>) -> String {
    let py = callable.py();
    let inner = wrapper::value_of(callable).and_then(|value| value.get::<Function>().ok());
    let inner = inner.as_ref().and_then(PythonCallee::of).map(|callee| callee.callable(py));
    let callable = inner.unwrap_or(callable);
    let own = optional_attribute(callable, "__qualname__").ok_for_now(py).flatten();
    let own = own.and_then(|name| text_of(&name).ok_for_now(py));
    // The function that a local one was defined in only makes its name longer.
    let own = own.and_then(|name| name.rsplit("<locals>.").next().map(String::from));
    own.unwrap_or_else(|| type_name(&class_of(callable)))
}

#[cold]
pub(super) fn name_tuple<'a, 'py>(
    py: Python<'py>,
    names: impl Iterator<Item = &'a ValueRef>,
) -> Result<Bound<'py, PyTuple>> {
    let names = memory::collect(names.map(|name| name.get::<String>()))?;
    // A vectorcall may assume that the names differ.
    let mut seen = HashMap::new();
    for name in &names {
        if memory::insert(&mut seen, name, ())?.is_some() {
            let message = format!("the keyword '{}' is given twice", memory::brief(name));
            return Err(Error::type_error(message));
        }
    }
    new_tuple(py, &memory::collect(names.iter().map(|name| new_str(py, name.as_bytes())))?)
}

impl Callee for CalleeWithCaller {
    const DROP_MAY_BLOCK: bool = false;

    #[inline(always)]
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        self.callee.call_from(self.caller.as_deref(), args, reply)
    }
}

impl Callee for PythonCallee {
    const DROP_MAY_BLOCK: bool = false;

    #[inline(always)]
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        self.call_from(None, args, reply)
    }
}

impl PythonCallee {
    #[inline(always)]
    fn call_from(&self, caller: Option<&Caller>, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        check_stack()?;
        let (values, names) = (args.values(), args.names());
        let is_simple = names.is_empty() && values.len() <= FEW && values.iter().all(is_number);
        with_python(
            #[inline(always)]
            move |py| {
                super::interrupt::check_before_calling(self.callable(py))?;
                if is_simple && !runtime().is_py_func(self.callable(py)) {
                    self.call_with_numbers(py, values, reply)
                } else {
                    self.call_with_any(py, values, names, caller, reply)
                }
            },
        )
    }
}
