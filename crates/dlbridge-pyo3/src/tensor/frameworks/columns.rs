//! Columns whose elements DLPack cannot describe: text, objects, and numbers with nulls.

use dlbridge_core::Result;
use pyo3::prelude::*;

use crate::Obj;
use crate::convert::Lineage;
use crate::cpython::{OrError, call_method, class_of, text_of};

#[derive(Clone, Copy)]
enum Library {
    Numpy,
    Arrow,
    Pandas,
    Polars,
    TensorFlow,
}

const CLASSES: [(&str, &str, Library); 8] = [
    ("numpy", "ndarray", Library::Numpy),
    ("pyarrow", "Array", Library::Arrow),
    ("pyarrow", "ChunkedArray", Library::Arrow),
    ("pandas", "Series", Library::Pandas),
    ("pandas", "Index", Library::Pandas),
    ("pandas", "ExtensionArray", Library::Pandas),
    ("polars", "Series", Library::Polars),
    ("tensorflow", "EagerTensor", Library::TensorFlow),
];

fn library_of(column: &Obj<'_>) -> Option<Library> {
    let lineage = Lineage::of(&class_of(column));
    CLASSES.iter().find(|(package, name, _)| lineage.inherits(package, name)).map(|class| class.2)
}

/// The text of the attribute at a dotted `path`.
fn described(column: &Obj<'_>, path: &str) -> Result<String> {
    let found = path.split('.').try_fold(column.clone(), |object, name| object.getattr(name));
    text_of(&found.or_error(column.py())?)
}

/// Whether `column` is of a class that can hold such elements.
pub(crate) fn is_column(column: &Obj<'_>) -> bool {
    library_of(column).is_some()
}

/// Whether `column` holds text or bytes, or Python objects, which is how NumPy often holds those.
pub(crate) fn holds_text(column: &Obj<'_>) -> Result<bool> {
    let names_text = |dtype: String| {
        ["str", "binary", "object"].iter().any(|word| dtype.to_lowercase().contains(word))
    };
    Ok(match library_of(column) {
        Some(Library::Numpy) => "OSTU".contains(&described(column, "dtype.kind")?),
        Some(Library::Arrow) => names_text(described(column, "type")?),
        Some(_) => names_text(described(column, "dtype")?),
        None => false,
    })
}

/// The elements as Python's own values, with `None` for a null. More axes give nested lists.
///
/// It returns `None` where plain iteration is the way to get them.
pub(crate) fn to_list<'py>(column: &Obj<'py>) -> Result<Option<Obj<'py>>> {
    Ok(Some(match library_of(column) {
        // `tolist` would make bare ints of times in nanoseconds.
        Some(Library::Numpy) if "mM".contains(&described(column, "dtype.kind")?) => {
            return Ok(None);
        }
        Some(Library::Numpy) => call_method(column, "tolist")?,
        Some(Library::Arrow) => call_method(column, "to_pylist")?,
        Some(Library::Pandas) => pandas_to_list(column)?,
        Some(Library::Polars) => call_method(column, "to_list")?,
        Some(Library::TensorFlow) => {
            // The array of a 0-d tensor of strings is just `bytes`.
            let array = call_method(column, "numpy")?;
            to_list(&array)?.unwrap_or(array)
        }
        None => return Ok(None),
    }))
}

/// pandas has several values for a null. One of them is NaN, which only among floats is a number.
fn pandas_to_list<'py>(column: &Obj<'py>) -> Result<Obj<'py>> {
    let (py, items) = (column.py(), call_method(column, "tolist")?);
    let is_multi_index = Lineage::of(&class_of(column)).inherits("pandas", "MultiIndex");
    let is_float = matches!(&*described(column, "dtype")?, "float16" | "float32" | "float64");
    if is_multi_index || is_float {
        return Ok(items);
    }
    let nulls = super::lookup(py, "numpy", "flatnonzero")?.call1((call_method(column, "isna")?,));
    for index in nulls.and_then(|nulls| nulls.try_iter()).or_error(py)? {
        index.and_then(|index| items.set_item(index, py.None())).or_error(py)?;
    }
    Ok(items)
}
