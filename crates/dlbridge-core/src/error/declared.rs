//! Exception classes that `#[dlbridge::exception]` declares.

use std::error::Error as StdError;
use std::ffi::CStr;

use super::{Error, Parts, Result, Status, builtins};
use crate::sys::c_types::StaticStr;
use crate::{Hint, Map, Value};

/// A Rust error that has an exception class.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `#[dlbridge::exception]`",
    note = "name a Python class in quotes, as in `base = \"ValueError\"`"
)]
pub trait DeclaredError: StdError + Send + Sync + 'static {
    /// The names of the fields that become attributes.
    const FIELDS: &'static [&'static str];
    /// The class.
    const INFO: &'static ExceptionInfo;

    /// The value of each field.
    fn values(&self) -> Result<Vec<Value>>;

    /// The type of each field.
    fn hints() -> Vec<Hint>;
}

/// Whether `E` has every field of `Base`, as a handler of `Base` expects.
pub const fn has_fields_of<E: DeclaredError, Base: DeclaredError>() -> bool {
    let mut wanted = Base::FIELDS;
    while let [field, rest @ ..] = wanted
        && builtins::is_among(field, E::FIELDS)
    {
        wanted = rest;
    }
    wanted.is_empty()
}

/// What a host needs to build an exception class. Its address identifies the class.
#[repr(C)]
pub struct ExceptionInfo {
    name: StaticStr,
    doc: StaticStr,
    base: Option<&'static Self>,
    python_base: StaticStr,
    hints: extern "C" fn() -> Value,
}

impl ExceptionInfo {
    /// The class of `E`, which derives from a builtin, or from the class with this dotted path.
    pub const fn new<E: DeclaredError>(
        [name, doc]: [&'static CStr; 2],
        python_base: &'static CStr,
    ) -> Self {
        let (name, doc) = (StaticStr::new(name), StaticStr::new(doc));
        let python_base = StaticStr::new(python_base);
        Self { name, doc, base: None, python_base, hints: encoded_hints::<E> }
    }

    /// The class of `E`, which derives from that of `Base`.
    pub const fn derived<E: DeclaredError, Base: DeclaredError>(texts: [&'static CStr; 2]) -> Self {
        Self { base: Some(Base::INFO), ..Self::new::<E>(texts, Base::INFO.python_base.as_c_str()) }
    }

    /// The class's name.
    pub fn name(&self) -> &'static str {
        self.name.as_str()
    }

    /// The class's documentation.
    pub fn doc(&self) -> &'static str {
        self.doc.as_str()
    }

    /// This class, and then each of its bases that is declared in Rust.
    pub fn lineage(&'static self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(Some(self), |class| class.base)
    }

    /// The nearest base that is not declared in Rust: a builtin's name, or else a dotted path.
    pub fn python_base(&self) -> &'static str {
        self.python_base.as_str()
    }

    /// A map from each field's name to its encoded hint, or none if there is no memory.
    pub fn hints(&self) -> Value {
        (self.hints)()
    }
}

fn by_field<E: DeclaredError>(values: Vec<Value>) -> Result<Value> {
    Ok(Map::new(E::FIELDS.iter().copied().zip(values))?.into())
}

extern "C" fn encoded_hints<E: DeclaredError>() -> Value {
    let mut defined = Vec::new();
    let hints: Result<_> = E::hints().iter().map(|hint| hint.encode(&mut defined)).collect();
    hints.and_then(by_field::<E>).unwrap_or_default()
}

/// What an error of a declared class has besides its text, as the error object stores it.
#[repr(C)]
#[derive(Clone, Default)]
pub struct Declaration {
    /// It is `None` for any other error.
    pub class: Option<&'static ExceptionInfo>,
    /// A map from each field's name to its value.
    pub fields: Value,
}

/// Knows one declared type in a chain of Rust errors.
///
/// Such a chain shows only `dyn Error`s, so each type enters a list when its binary is loaded.
pub struct Recognizer(fn(&(dyn StdError + 'static)) -> Option<Result<Declaration>>);

inventory::collect!(Recognizer);

impl Recognizer {
    /// The one that knows `E`.
    pub const fn of<E: DeclaredError>() -> Self {
        Self(|error| {
            let fields = error.downcast_ref::<E>()?.values().and_then(by_field::<E>);
            Some(fields.map(|fields| Declaration { class: Some(E::INFO), fields }))
        })
    }
}

/// `error` as an instance of its class, if its type is a declared one.
pub(super) fn convert(error: &(dyn StdError + 'static), cause: Option<&Error>) -> Option<Error> {
    let found = inventory::iter::<Recognizer>().find_map(|recognizer| recognizer.0(error))?;
    let make = |kind, status, declaration| {
        let parts = Parts::new(kind, error.to_string().into());
        Error::from_parts(Parts { status, cause: cause.cloned(), declaration, ..parts })
    };
    Some(match found {
        Ok(declaration) => {
            let class = declaration.class?;
            let mut statuses = builtins::lineage(class.python_base()).map(Status::of_kind);
            let status = statuses.find(|&status| status != Status::Unknown);
            make(class.name(), status.unwrap_or(Status::Unknown), declaration)
        }
        Err(failure) => failure
            .context("a field of an exception cannot be converted")
            .with_cause(make("RuntimeError", Status::Unknown, Declaration::default())),
    })
}
