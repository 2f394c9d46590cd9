//! Python callables as functions that Rust can call from any thread.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use dlbridge_core::internal::{Args, Callee, RawArgs, Reply, Role};
use dlbridge_core::{Function, Mismatch, Result, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{Borrowed, ffi};

use crate::Obj;
use crate::classes::lent::{Loans, is_lent};
use crate::convert::{Frame, TensorClass, is_number, number_to_object, read_object, to_object};
use crate::cpython::CallArgs;
use crate::error::{Exception, OrError};
use crate::runtime::{StrongRef, check_stack, with_python};
use crate::runtime::{init, runtime};
use crate::tensor::check_producible;
use crate::tensor::fast_path;

const FEW: usize = 8;

/// Every copy of dlbridge reads this layout.
#[repr(C)]
pub(crate) struct PythonCallee {
    callable: StrongRef,
    /// What Python gets when the function comes back; without it, a `dlbridge.Function`.
    origin: Option<StrongRef>,
    /// The class of tensor arguments. It owns its reference, and is set at most once.
    tensor_class: AtomicPtr<ffi::PyObject>,
}

impl PythonCallee {
    pub fn function(
        callable: &Obj<'_>,
        origin: Option<&Obj<'_>>,
        class: TensorClass<'_, '_>,
    ) -> Function {
        let hold = |object: &Obj<'_>| StrongRef::new(object.clone());
        let callback = Self {
            callable: hold(callable),
            origin: origin.map(hold),
            tensor_class: AtomicPtr::default(),
        };
        callback.adopt_class(class);
        Function::from_callee(callback, None)
    }

    #[inline]
    pub fn of(function: &Function) -> Option<&Self> {
        // SAFETY: every copy of dlbridge gives this role to this layout alone.
        unsafe { function.callee() }
    }

    pub fn callable<'py>(&self, py: Python<'py>) -> &Obj<'py> {
        self.callable.bind(py)
    }

    pub fn origin<'py>(&self, py: Python<'py>) -> Option<&Obj<'py>> {
        self.origin.as_ref().map(|origin| origin.bind(py))
    }

    #[inline]
    pub fn tensor_class<'py>(&self, py: Python<'py>) -> TensorClass<'_, 'py> {
        // SAFETY: the field is null or a class that it keeps alive for as long as `self`.
        unsafe {
            Borrowed::from_ptr_or_opt(py, self.tensor_class.load(Ordering::Acquire))
                .map(|class| class.cast_unchecked())
        }
    }

    /// Sets the class of tensor arguments, unless there is one.
    pub fn adopt_class(&self, class: TensorClass<'_, '_>) {
        let Some(class) = class.map(Borrowed::to_owned) else { return };
        let set = self.tensor_class.compare_exchange(
            ptr::null_mut(),
            class.as_ptr(),
            Ordering::AcqRel,
            Ordering::Acquire,
        );
        if set.is_ok() {
            std::mem::forget(class);
        }
    }

    /// The objects that this owns a reference to, or nulls.
    pub fn references(&self) -> [*mut ffi::PyObject; 3] {
        let origin = self.origin.as_ref().map_or(ptr::null_mut(), StrongRef::as_ptr);
        [self.callable.as_ptr(), origin, self.tensor_class.load(Ordering::Acquire)]
    }

    /// Handles a call with a few numbers, which needs next to none of what others do.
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
                list.pass_to(self.callable(py), None)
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
        reply: Reply<'_>,
    ) -> Result<()> {
        let (callable, class, args) =
            (self.callable(py), self.tensor_class(py), Args::new(values, names));
        if self.is_py_func(py) {
            return reply.send(run_py_func(callable, class, args));
        }
        invoke(callable, class, args, |result| self.deliver(result?, reply))
    }

    #[inline(always)]
    fn is_py_func(&self, py: Python<'_>) -> bool {
        self.callable(py).get_type_ptr() == runtime().py_func_class.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn deliver(&self, result: Obj<'_>, reply: Reply<'_>) -> Result<()> {
        if reply.is_wanted() && !result.is_none() {
            return read_result(&result, self.tensor_class(result.py()), reply);
        }
        Ok(())
    }
}

/// Calls `callable`, whose tensors arrive as `class`, and gives the outcome to `finish`.
#[inline(always)]
pub(crate) fn invoke<'py, R>(
    callable: &Obj<'py>,
    class: TensorClass<'_, 'py>,
    args: Args<'_>,
    finish: impl FnOnce(Result<Obj<'py>>) -> Result<R>,
) -> Result<R> {
    let (py, mut loans) = (callable.py(), Loans::new());
    let outcome = CallArgs::with(args.values().len(), |list| {
        for value in args.values() {
            list.push(if is_lent(value) {
                // SAFETY: the loans end before this call does.
                unsafe { loans.lend(py, value) }?
            } else {
                to_object(py, value, class)?
            });
        }
        let names = if args.names().is_empty() { None } else { Some(name_tuple(py, args)?) };
        let outcome = list.pass_to(callable, names.as_ref());
        class.inspect(|class| fast_path::recycle(list, class));
        outcome
    });
    let result = finish(outcome);
    let ended = loans.end();
    result.and_then(|value| ended.map(|()| value))
}

#[inline(never)]
fn run_py_func(operation: &Obj<'_>, class: TensorClass<'_, '_>, args: Args<'_>) -> Result<Value> {
    let (class, mut result) = (class.map_or(ptr::null_mut(), |class| class.as_ptr()), Value::NONE);
    // SAFETY: the thread is attached, and the caller has compared the operation's class.
    let error = unsafe {
        (runtime().run_py_func)(operation.as_ptr(), class, RawArgs::new(args), &mut result)
    };
    error.map_or(Ok(result), Err)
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
            Some(callback) => PythonCallee::function(
                callback.callable(py),
                None,
                class.or(callback.tensor_class(py)),
            ),
            None if class.is_some() => PythonCallee::function(f, None, class),
            None => function,
        })
    };
    Ok(convert().map_err(|error: dlbridge_core::Error| Exception::from(error))?)
}

#[inline(never)]
fn read_result(result: &Obj<'_>, class: TensorClass<'_, '_>, reply: Reply<'_>) -> Result<()> {
    let blame = |mismatch: Mismatch| mismatch.about("the function's result");
    if let Some(tensor) = fast_path::import(result).map_err(blame)? {
        return reply.send(Ok(tensor.into()));
    }
    Frame::with(result.py(), |frame| {
        frame.continue_call();
        frame.note_tensor_class(class);
        reply.send(frame.read(result).map_err(blame))
    })
}

#[cold]
fn name_tuple<'py>(py: Python<'py>, args: Args<'_>) -> Result<Bound<'py, PyTuple>> {
    let names = args.names().iter().map(|name| name.get::<String>()).collect::<Result<Vec<_>>>()?;
    // A vectorcall may assume that the names differ.
    if let Some((_, twice)) =
        names.iter().enumerate().find(|(index, name)| names[..*index].contains(name))
    {
        return Err(dlbridge_core::Error::type_error(format!(
            "the keyword '{twice}' is given twice"
        )));
    }
    PyTuple::new(py, names).or_error(py)
}

impl Callee for PythonCallee {
    const ROLE: Role = Role::CALLBACK;
    const DROP_MAY_BLOCK: bool = false;

    #[inline(always)]
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        check_stack()?;
        let (values, names) = (args.values(), args.names());
        let is_simple = names.is_empty() && values.len() <= FEW && values.iter().all(is_number);
        with_python(
            #[inline(always)]
            move |py| {
                if is_simple && !self.is_py_func(py) {
                    self.call_with_numbers(py, values, reply)
                } else {
                    self.call_with_any(py, values, names, reply)
                }
            },
        )
    }
}

impl Drop for PythonCallee {
    fn drop(&mut self) {
        // SAFETY: `StrongRef` is transparent over a pointer that owns its reference, as this one does.
        drop(unsafe {
            std::mem::transmute::<*mut ffi::PyObject, Option<StrongRef>>(
                *self.tensor_class.get_mut(),
            )
        });
    }
}
