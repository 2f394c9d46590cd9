//! The Python classes of what other libraries describe to `libtvm_ffi`, each built when needed.

use std::ffi::{CStr, CString};

use dlbridge_core::internal::{Args, Callee, ForeignMethod, ForeignType, Reply, Summary};
use dlbridge_core::tvm_ffi::ForeignClass;
use dlbridge_core::{Error, Function, Result, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Definition, as_class, classes, function};
use crate::error::{Exception, OrError};
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj};

/// The attribute in which a class keeps its constructor.
const CONSTRUCTOR: &str = "_dlbridge_new";

/// The class that a library has registered with libtvm_ffi under a key such as "mylib.Config".
///
/// An unknown key is a ValueError.
#[pyfunction]
pub(super) fn get_class<'py>(py: Python<'py>, key: &str) -> Result<TypeObj<'py>, Exception> {
    Ok(class_for(py, ForeignClass::named(key)?.as_type())?)
}

pub(super) fn class_for(py: Python<'_>, foreign: ForeignType) -> Result<TypeObj<'_>> {
    // Rust classes are there by address, so the keys cannot clash.
    let known = classes(py)?.instances.bind(py).cast::<PyDict>().or_error(py)?;
    let class = match known.get_item(foreign.key()).or_error(py)? {
        Some(class) => class,
        None => {
            known.call_method1("setdefault", (foreign.key(), define(py, foreign)?)).or_error(py)?
        }
    };
    class.cast_into().or_error(py)
}

/// A function that takes its arguments as they come.
struct Member<F>(F);

impl<F: Fn(Args<'_>) -> Result<Value> + Send + Sync + 'static> Callee for Member<F> {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        reply.send(self.0(args))
    }
}

/// Classes are never freed, and neither is their text.
fn leak(text: &str) -> &'static CStr {
    Box::leak(CString::new(text.replace('\0', "")).unwrap_or_default().into_boxed_c_str())
}

fn member<'py>(
    py: Python<'py>,
    (owner, name, doc): (ForeignType, &str, &str),
    body: impl Fn(Args<'_>) -> Result<Value> + Send + Sync + 'static,
) -> Result<Obj<'py>> {
    let doc = leak(&format!("{name}(*args, **kwargs)\n--\n\n{doc}"));
    let summary = Summary::new(leak(&format!("{}.{name}", owner.key())), doc, false);
    let function = Function::from_callee(Member(body), Some(Box::leak(Box::new(summary))));
    wrapper::wrap_method(&as_class(py, &classes(py)?.method)?, function)
}

fn exactly<const N: usize>(args: Args<'_>) -> Result<&[ValueRef; N]> {
    args.values().try_into().map_err(|_| Error::type_error(format!("expected {N} arguments")))
}

fn construct(class: ForeignClass, args: Args<'_>) -> Result<Value> {
    let (positional, named) = args.values().split_at(args.values().len() - args.names().len());
    let names = args.names().iter().map(ValueRef::get).collect::<Result<Vec<String>>>()?;
    Value::new(
        class.construct_with_keywords(positional, names.iter().map(String::as_str).zip(named))?,
    )
}

fn define<'py>(py: Python<'py>, foreign: ForeignType) -> Result<TypeObj<'py>> {
    let base = match foreign.parent() {
        Some(parent) => class_for(py, parent)?,
        None => as_class(py, &classes(py)?.object)?,
    };
    // Python takes what precedes the last dot for the module, and wants one.
    let prefix = if foreign.key().contains('.') { "" } else { "dlbridge." };
    let name = leak(&format!("{prefix}{}", foreign.key()));
    let class = Definition::new(&base, name, leak(foreign.doc()), Behaviour::Base)?;
    let builtin = |name, arguments: &[Obj<'py>]| {
        let call = || py.import("builtins")?.call_method1(name, PyTuple::new(py, arguments)?);
        call().or_error(py)
    };
    // Special names are the other runtime's hooks, and would mean something else here.
    let is_plain = |name: &str| !name.starts_with("__");

    for field in foreign.own_fields().into_iter().filter(|field| is_plain(field.name)) {
        let about = (foreign, field.name, field.doc);
        let get = member(py, about, move |args| field.get(&exactly::<1>(args)?[0]))?;
        let set = member(py, about, move |args| {
            let [instance, value] = exactly(args)?;
            field.set(instance, value.to_value()?).map(|()| Value::NONE)
        })?;
        class.set(field.name, builtin("property", &[get, set])?)?;
    }
    let methods = foreign.own_methods().into_iter().filter(|method| is_plain(method.name));
    for ForeignMethod { name, doc, is_static, function } in methods {
        let method =
            member(py, (foreign, name, doc), move |args| function.call_erased(args, true))?;
        class.set(name, if is_static { builtin("staticmethod", &[method])? } else { method })?;
    }
    let new = move |args: Args<'_>| construct(ForeignClass::named(foreign.key())?, args);
    class.set(CONSTRUCTOR, member(py, (foreign, "__new__", ""), new)?)?;
    class.constructor(|class, arguments| {
        function::call(&class.getattr(CONSTRUCTOR).or_error(class.py())?, arguments.without_first())
    })?;
    Ok(class.finish())
}
