//! Knows classes by the names of their ancestors, so that no framework has to be imported.

use dlbridge_core::Result;
use pyo3::prelude::*;

use crate::cpython::{OrError, loaded_module, optional_attribute};
use crate::error::Fallback;
use crate::{Obj, TypeObj};

/// A class, with the top-level package and the name of each of its ancestors.
pub(crate) struct Lineage<'py> {
    pub class: TypeObj<'py>,
    ancestors: Vec<(String, String)>,
}

fn text_attribute(object: &Obj<'_>, name: &str) -> String {
    let text = || {
        optional_attribute(object, name)?
            .map(|text| text.extract().or_error(object.py()))
            .transpose()
    };
    text().ok_for_now(object.py()).flatten().unwrap_or_default()
}

pub(crate) fn module_of(object: &Obj<'_>) -> String {
    text_attribute(object, "__module__")
}

pub(crate) fn package_of(object: &Obj<'_>) -> String {
    module_of(object).split('.').next().unwrap_or_default().to_owned()
}

/// The last part of the class's name. A class that is defined in C may have a dotted path for its
/// name, as `jax.Array` has in JAX 0.8 to 0.10.
fn bare_name(class: &Obj<'_>) -> String {
    text_attribute(class, "__name__").rsplit('.').next().unwrap_or_default().to_owned()
}

/// The name of a class in error messages, such as `numpy.ndarray` or `str`.
pub(crate) fn type_name(class: &TypeObj<'_>) -> String {
    let name = text_attribute(class, "__name__");
    match module_of(class).as_str() {
        "builtins" if name == "NoneType" => "None".into(),
        "builtins" | "" => name,
        module => format!("{module}.{name}"),
    }
}

impl<'py> Lineage<'py> {
    pub fn of(class: &TypeObj<'py>) -> Self {
        let describe = |ancestor: Obj<'_>| (package_of(&ancestor), bare_name(&ancestor));
        Self { class: class.clone(), ancestors: class.mro().iter().map(describe).collect() }
    }

    /// Whether the class is exactly `package`'s `name`.
    pub fn is(&self, package: &str, name: &str) -> bool {
        self.ancestors.first().is_some_and(|own| (&*own.0, &*own.1) == (package, name))
    }

    /// Whether the class is `package`'s `name`, or derives from it.
    pub fn inherits(&self, package: &str, name: &str) -> bool {
        self.ancestors.iter().any(|ancestor| (&*ancestor.0, &*ancestor.1) == (package, name))
    }

    /// Whether the class or any of its ancestors is one of `package`'s.
    pub fn derives_from_package(&self, package: &str) -> bool {
        self.ancestors.iter().any(|ancestor| ancestor.0 == package)
    }

    pub fn has(&self, attribute: &str) -> Result<bool> {
        Ok(optional_attribute(&self.class, attribute)?.is_some_and(|found| !found.is_none()))
    }

    /// How many ancestors come before the one that defines `attribute`.
    pub fn distance_to(&self, attribute: &str) -> Result<Option<usize>> {
        for (distance, ancestor) in self.class.mro().iter().enumerate() {
            if ancestor
                .getattr("__dict__")
                .and_then(|own| own.contains(attribute))
                .or_error(ancestor.py())?
            {
                return Ok(Some(distance));
            }
        }
        Ok(None)
    }

    /// Whether the class has `attribute` from one of `package`'s classes.
    pub fn has_from(&self, package: &str, attribute: &str) -> Result<bool> {
        let definer =
            self.distance_to(attribute)?.and_then(|distance| self.ancestors.get(distance));
        Ok(definer.is_some_and(|definer| definer.0 == package))
    }

    /// Whether the class counts as the abstract class `name` of `module`.
    pub fn implements(&self, module: &str, name: &str) -> Result<bool> {
        let py = self.class.py();
        let Some(module) = loaded_module(py, module)? else { return Ok(false) };
        module
            .getattr(name)
            .and_then(|abstract_class| self.class.is_subclass(&abstract_class))
            .or_error(py)
    }
}
