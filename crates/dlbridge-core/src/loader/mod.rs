//! Loads shared libraries that speak the call ABI, and never unloads them.

mod listing;
mod search;
mod symbols;
mod tvm;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use self::listing::Listing;
pub use self::search::Search;
use crate::error::ExceptionInfo;
use crate::function::NamedClass;
use crate::sys::library::SharedLibrary;
use crate::value::instance::{ClassInfo, MemberKind};
use crate::{Error, Function, Result};

/// A loaded library: one built with dlbridge's `library` feature, or any other on TVM FFI's C ABI.
///
/// Libraries stay loaded until the process ends, so what they made can outlive this handle.
///
/// ```no_run
/// # use dlbridge_core::{Module, Result};
/// let module = Module::load("libkernel.so")?;
/// let sum: i64 = module.function("add")?.call((1, 2))?;
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct Module(&'static Contents);

struct Contents {
    path: PathBuf,
    functions: BTreeMap<String, LoadedFunction>,
    classes: Vec<&'static ClassInfo>,
    exceptions: Vec<&'static ExceptionInfo>,
}

/// One function of a library.
pub struct LoadedFunction {
    /// The function itself.
    pub function: Function,
    /// Its documentation, or nothing.
    pub doc: String,
    /// For a function that is not ours, the JSON that describes its types, or nothing.
    pub metadata: String,
    /// The Python class that its tensors go out as.
    pub tensor_class: Option<&'static NamedClass>,
}

impl Module {
    /// Loads the library at `path`. Loading one again gives the same module.
    ///
    /// This runs the library's code, so trust the file as you would a dependency.
    ///
    /// If it needs `libtvm_ffi`, that is the one already in the process, or else the file that
    /// `DLBRIDGE_LIBTVM_FFI` names, or else the one in the active Python environment.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path.as_ref(), &Search::in_environment(None))
    }

    /// Like [`Module::load`], with the path of `libtvm_ffi` for a process that has none yet.
    pub fn load_with_tvm_ffi(path: impl AsRef<Path>, libtvm_ffi: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path.as_ref(), &Search::in_environment(Some(libtvm_ffi.as_ref().into())))
    }

    /// Like [`Module::load`], for a host that knows where its packages are.
    #[doc(hidden)]
    pub fn load_with(path: &Path, search: &Search) -> Result<Self> {
        static KNOWN: Mutex<BTreeMap<usize, Module>> = Mutex::new(BTreeMap::new());
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);

        let listing = Listing::read(path)?;
        let library = tvm::open_with_dependencies(&listing, search)?;
        if let Some(&module) = known().get(&library.identity()) {
            return Ok(module);
        }
        // The library's code runs outside the lock, since it may load others.
        let module = Self(Box::leak(Box::new(Contents::of(&library, listing)?)));
        Ok(*known().entry(library.identity()).or_insert(module))
    }

    /// The absolute path that the library was loaded from.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The names of the exported functions, sorted.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.0.functions.keys().map(String::as_str)
    }

    /// The names of the Rust classes, sorted.
    pub fn classes(&self) -> impl Iterator<Item = &str> {
        self.0.classes.iter().map(|class| class.name())
    }

    /// The function called `name`. An unknown name is an `AttributeError`.
    ///
    /// A class's name gives its constructor. `Class.member` gives a method or a getter, and
    /// `Class.set_member` a setter; these take the instance first.
    pub fn function(&self, name: &str) -> Result<Function> {
        let exported = self.0.functions.get(name).map(|entry| entry.function.clone());
        exported.or_else(|| self.member(name)).ok_or_else(|| {
            let path = self.path().display();
            let message =
                format!("{path} has no function '{name}': no symbol __tvm_ffi_{name} is exported");
            Error::new("AttributeError", message)
        })
    }

    /// The documentation of the exported function called `name`, if it has any.
    pub fn doc(&self, name: &str) -> Option<&str> {
        Some(self.0.functions.get(name)?.doc.as_str()).filter(|doc| !doc.is_empty())
    }

    /// Every exported function, by name.
    #[doc(hidden)]
    pub fn entries(self) -> &'static BTreeMap<String, LoadedFunction> {
        &self.0.functions
    }

    /// Every class.
    #[doc(hidden)]
    pub fn class_infos(self) -> &'static [&'static ClassInfo] {
        &self.0.classes
    }

    /// Every exception class.
    #[doc(hidden)]
    pub fn exception_infos(self) -> &'static [&'static ExceptionInfo] {
        &self.0.exceptions
    }

    fn member(&self, name: &str) -> Option<Function> {
        self.0.classes.iter().flat_map(|class| class.members()).find_map(|member| {
            let function = (member.function)();
            let own = function.summary()?.name();
            let matches = match member.kind {
                MemberKind::SETTER => own.replacen('.', ".set_", 1) == name,
                _ => own == name,
            };
            matches.then_some(function)
        })
    }
}

impl Contents {
    fn of(library: &SharedLibrary, listing: Listing) -> Result<Self> {
        symbols::share_state(library).map_err(|error| refusal(&listing.path, &error))?;
        if listing.has_context {
            tvm::fill_context(&listing.path).map_err(|error| refusal(&listing.path, &error))?;
        }
        let function = |name: String| {
            let entry = if listing.offered.contains(&name) {
                symbols::offered_function(library, &name)
            } else {
                symbols::foreign_function(library, &name, &listing.texts)
            };
            entry.map(|entry| (name, entry))
        };
        let class = |name: &String| symbols::class(library, name);
        let exception = |name: &String| symbols::exception(library, name);
        Ok(Self {
            functions: listing.functions.into_iter().filter_map(function).collect(),
            classes: listing.classes.iter().filter_map(class).collect(),
            exceptions: listing.exceptions.iter().filter_map(exception).collect(),
            path: listing.path,
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({})", self.path().display())
    }
}

/// The error that says why the library at `path` cannot be loaded.
fn cannot_load(kind: &str, path: &Path, why: impl fmt::Display) -> Error {
    Error::new(kind, format!("cannot load {}: {why}", path.display()))
}

fn refusal(path: &Path, cause: &Error) -> Error {
    cannot_load(cause.kind(), path, cause.message())
}
