//! The Python classes of errors that `#[dlbridge::exception]` declares.
//!
//! They are ordinary classes. An instance keeps its message in `args` and its fields in `__dict__`,
//! so Python itself can pickle and copy it.

use dlbridge_core::for_macros::{DeclaredError, ExceptionInfo};
use dlbridge_core::{Error, Result};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySuper, PyType};

use super::Definition;
use super::builder::leak_text;
use crate::convert::PySink;
use crate::cpython::{Arguments, OrError, call_with, class_of, text_of};
use crate::error::{Exception, Fallback, declared_classes, key_of, python_base};
use crate::{Obj, TypeObj, initialize};

/// The attribute with a dict from each field's name to its hint. The stub writer reads it too.
const FIELDS: &str = "_dlbridge_fields";
/// The attribute with the last of a class's bases that is declared in Rust.
const ROOT: &str = "_dlbridge_root";

/// A declared exception class, to be added to a module.
pub struct ModuleException(&'static ExceptionInfo);

impl ModuleException {
    /// The class of `E`.
    pub const fn of<E: DeclaredError>() -> Self {
        Self(E::INFO)
    }

    /// Adds the class to `module`, with its declared bases. `#[pymodule_export]` calls a method of
    /// this name.
    pub fn add_to_module(&self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        initialize(module.py())?;
        let metaclass = module.py().get_type::<PyType>();
        self.0.lineage().try_for_each(|info| {
            module.add(info.name(), class_for(info, module, &metaclass).map_err(Exception::from)?)
        })
    }
}

/// The class that `info` describes. If it is made now, it belongs to `module`.
pub(crate) fn class_for<'py>(
    info: &'static ExceptionInfo,
    module: &Bound<'py, PyModule>,
    metaclass: &TypeObj<'py>,
) -> Result<TypeObj<'py>> {
    let py = module.py();
    let known = declared_classes(py)?;
    if let Some(class) = known.get_item(key_of(info)).or_error(py)? {
        return class.cast_into().or_error(py);
    }
    let base = match info.lineage().nth(1) {
        Some(base) => class_for(base, module, metaclass)?,
        None => checked_base(py, info)?,
    };
    let entry = (key_of(info), build(info, &base, module, metaclass)?);
    known.call_method1("setdefault", entry).or_error(py)?.cast_into().or_error(py)
}

/// Finds the faults of a base at import, so that they do not hide a real error later.
fn checked_base<'py>(py: Python<'py>, info: &ExceptionInfo) -> Result<TypeObj<'py>> {
    let check = || {
        let base = python_base(py, info)?;
        base.call1(("",)).or_error(py)?.cast_into::<PyBaseException>().or_error(py)?;
        Ok(base)
    };
    check().reworded(py, |cause| {
        let (name, base) = (info.name(), info.python_base());
        let message = format!(
            "the base of {name} must be an exception class that can be made from a message alone, \
             which {base} is not"
        );
        Error::new("ImportError", message).with_cause(cause)
    })
}

fn build<'py>(
    info: &'static ExceptionInfo,
    base: &TypeObj<'py>,
    module: &Bound<'py, PyModule>,
    metaclass: &TypeObj<'py>,
) -> Result<TypeObj<'py>> {
    let py = module.py();
    let fields =
        PySink::new(py, None).builtins(&info.hints())?.cast_into::<PyDict>().or_error(py)?;
    let make = || {
        let members = PyDict::new(py);
        for (name, _) in &fields {
            // A base's own attribute, such as `OSError.filename`, would come before the field.
            if base.hasattr(name.str()?)? {
                members.set_item(name, py.None())?;
            }
        }
        members.set_item("__module__", module.name()?)?;
        members.set_item("__doc__", Some(info.doc()).filter(|doc| !doc.is_empty()))?;
        members.set_item(FIELDS, &fields)?;
        PyResult::Ok(metaclass.call1((info.name(), (base,), members))?.cast_into::<PyType>()?)
    };
    let class = make().or_error(py)?;
    let definition = Definition::extend(class.clone());
    if info.lineage().nth(1).is_none() {
        definition.set(ROOT, class)?;
    }
    let keywords = fields.iter().map(|(name, _)| Ok(format!(", {}=...", text_of(&name)?)));
    let doc = format!("__init__($self, /, *args{})\n--\n\n", keywords.collect::<Result<String>>()?);
    definition.method(c"__init__", leak_text(&doc), init)?;
    Ok(definition.finish())
}

/// Keeps the keywords that are fields, and passes all other arguments to the Python base.
///
/// A field that is left out is None, since pickle and `DataLoader` give only the message.
fn init<'a>(this: &'a Obj<'a>, arguments: Arguments<'a>) -> Result<Obj<'a>> {
    let (py, class) = (this.py(), class_of(this));
    let fields = class.getattr(FIELDS).or_error(py)?;
    let attributes = this.getattr("__dict__").or_error(py)?;
    for name in fields.try_iter().or_error(py)? {
        name.and_then(|name| attributes.call_method1("setdefault", (name,))).or_error(py)?;
    }
    let (positional, named) = arguments.values().split_at(arguments.positional());
    let mut others = Vec::new();
    for (name, value) in arguments.name_texts().zip(named) {
        let name = name?;
        if fields.contains(name).or_error(py)? {
            attributes.set_item(name, value).or_error(py)?;
        } else {
            others.push((name, value.clone()));
        }
    }
    let inherited = || PySuper::new(&class.getattr(ROOT)?.cast_into()?, this)?.getattr("__init__");
    call_with(&inherited().or_error(py)?, &positional.iter().collect::<Vec<_>>(), &others)
}
