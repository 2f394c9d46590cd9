//! What Rust can ask of an error as Python would ask it of an exception.

use super::{Declaration, Error, ExceptionInfo, PANIC, Result, builtins};
use crate::process::host;
use crate::{FromValue, Map, Opaque, Value};

impl Error {
    /// Whether Python's `except` with the class of this name would catch the error.
    ///
    /// A builtin's name means that builtin, and no user's class of the same name. Any other class
    /// is given by its name alone, or by a dotted path such as `"torch.OutOfMemoryError"`. Nothing
    /// is imported, and a name that no class has gives `false`.
    ///
    /// For a Python exception or a Python class, this may take the GIL.
    ///
    /// ```
    /// let error = dlbridge::Error::new("KeyError", "rate");
    /// assert!(error.is_instance_of("LookupError") && !error.is_instance_of("IndexError"));
    /// ```
    pub fn is_instance_of(&self, class: &str) -> bool {
        let (class, declared) = (builtins::without_alias(class), self.declared_class());
        let mut declared_bases = declared.into_iter().flat_map(ExceptionInfo::lineage);
        let has_name = self.kind() == class || declared_bases.any(|base| base.name() == class);
        if has_name && !builtins::is_builtin_exception(class) {
            return true;
        }
        let root = builtins::without_alias(declared.map_or(self.kind(), |it| it.python_base()));
        let has_builtin_root = builtins::is_builtin_exception(root);
        let needs_python = self.payload().is_some() || !has_builtin_root || class.contains('.');
        needs_python.then(|| host::is_instance(self, class)).flatten().unwrap_or_else(|| {
            let nearest_builtin = match root {
                _ if has_builtin_root => root,
                _ if root == PANIC || declared.is_some() || self.payload().is_some() => "Exception",
                _ => "RuntimeError",
            };
            root == class || builtins::lineage(nearest_builtin).any(|base| base == class)
        })
    }

    /// An attribute of a Python exception, such as `errno`, or a field of an error that
    /// `#[dlbridge::exception]` declares. A missing one is an `AttributeError`.
    ///
    /// For a Python exception, this takes the GIL.
    pub fn attribute<T: for<'a> FromValue<'a>>(&self, name: &str) -> Result<T> {
        if let Some(exception) = self.payload() {
            return Value::from(exception.clone()).get::<Opaque>()?.attribute(name);
        }
        let field = |declaration: &Declaration| declaration.fields.get::<Map>()?.get(name);
        let found: Option<Value> = self.declaration().map(field).transpose()?.flatten();
        let kind = self.kind();
        let missing = || Self::new("AttributeError", format!("{kind} has no attribute '{name}'"));
        found.ok_or_else(missing)?.get().map_err(|error| error.context(format!("{kind}.{name}")))
    }

    /// The class that `#[dlbridge::exception]` declares for this error.
    #[doc(hidden)]
    #[inline]
    pub fn declared_class(&self) -> Option<&'static ExceptionInfo> {
        self.declaration()?.class
    }
}
