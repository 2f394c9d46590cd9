//! The Python classes of what other libraries describe to `libtvm_ffi`, each built when needed.

use dlbridge_core::for_macros::{MemberKind, Summary};
use dlbridge_core::for_python::{Args, Callee, ForeignMethod, ForeignType, Reply};
use dlbridge_core::tvm_ffi::ForeignClass;
use dlbridge_core::{Error, Function, Result, Value, ValueRef};
use pyo3::prelude::*;

use super::builder::{Blueprint, known_or_built, leak_text};
use crate::TypeObj;
use crate::error::Exception;
use crate::wrapper::Behaviour;

/// The class that a library has registered with libtvm_ffi under a key such as "mylib.Config".
///
/// An unknown key is a ValueError.
#[pyfunction]
pub(super) fn get_class<'py>(py: Python<'py>, key: &str) -> Result<TypeObj<'py>, Exception> {
    Ok(class_for(py, ForeignClass::named(key)?.as_type())?)
}

pub(super) fn class_for(py: Python<'_>, foreign: ForeignType) -> Result<TypeObj<'_>> {
    // Rust classes are in the same dict under integer keys, so a string key cannot clash with them.
    known_or_built(py, foreign.key(), || describe(py, foreign))
}

/// A function that takes its arguments as they come.
struct Member<F>(F);

impl<F: Fn(Args<'_>) -> Result<Value> + Send + Sync + 'static> Callee for Member<F> {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        reply.send(self.0(args))
    }
}

fn member(
    (owner, name, doc): (ForeignType, &str, &str),
    body: impl Fn(Args<'_>) -> Result<Value> + Send + Sync + 'static,
) -> Function {
    let doc = leak_text(&format!("{name}(*args, **kwargs)\n--\n\n{doc}"));
    let summary = Summary::new(leak_text(&format!("{}.{name}", owner.key())), doc, false);
    Function::from_callee(Member(body), Some(Box::leak(Box::new(summary))))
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

fn describe(py: Python<'_>, foreign: ForeignType) -> Result<Blueprint<'_>> {
    // Special names are the other runtime's hooks, and would mean something else here.
    let is_plain = |name: &str| !name.starts_with("__");
    let mut members = Vec::new();
    for field in foreign.own_fields().into_iter().filter(|field| is_plain(field.name)) {
        let about = (foreign, field.name, field.doc);
        let get = member(about, move |args| field.get(&exactly::<1>(args)?[0]));
        let set = member(about, move |args| {
            let [instance, value] = exactly(args)?;
            field.set(instance, value.to_value()?).map(|()| Value::NONE)
        });
        members
            .extend([(MemberKind::GETTER, field.name, get), (MemberKind::SETTER, field.name, set)]);
    }
    let methods = foreign.own_methods().into_iter().filter(|method| is_plain(method.name));
    for ForeignMethod { name, doc, is_static, function } in methods {
        let kind = if is_static { MemberKind::STATIC } else { MemberKind::METHOD };
        members.push((
            kind,
            name,
            member((foreign, name, doc), move |args| function.call_erased(args, true)),
        ));
    }
    let new = move |args: Args<'_>| construct(ForeignClass::named(foreign.key())?, args);
    members.push((MemberKind::CONSTRUCTOR, "__new__", member((foreign, "__new__", ""), new)));

    // Python takes what precedes the last dot for the module, and wants one.
    let prefix = if foreign.key().contains('.') { "" } else { "dlbridge." };
    Ok(Blueprint {
        path: format!("{prefix}{}", foreign.key()),
        doc: foreign.doc(),
        base: foreign.parent().map(|parent| class_for(py, parent)).transpose()?,
        python_base: None,
        behaviour: Behaviour::Base,
        members,
    })
}
