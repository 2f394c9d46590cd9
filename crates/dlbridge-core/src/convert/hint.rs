//! Descriptions of types, from which stubs and TVM FFI's type schemas are written.

use super::hint_kinds::{self as kinds, HintKind};
use super::tensor_hint::TensorHint;
use crate::{Array, Result, Value};

/// How a type appears in stubs and in a library's metadata.
///
/// A type that converts through another one takes that one's hint:
///
/// ```
/// use dlbridge::{FromValue, Hint, Mismatch, Source};
///
/// struct Probability(f64);
///
/// impl<'a> FromValue<'a> for Probability {
///     fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
///         f64::from_value(source).map(Self)
///     }
///
///     fn input_hint() -> Hint {
///         f64::input_hint()
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Hint(Node);

#[derive(Clone, Debug)]
enum Node {
    Kind(&'static HintKind, Vec<Hint>),
    Tensor(TensorHint),
    Text(String),
    Flag(bool),
    /// A derived type. It may hold itself, so its definition is made only when it is needed.
    Named {
        path: &'static str,
        doc: String,
        define: fn() -> Hint,
    },
}

impl HintKind {
    /// The hint of a kind that has no parts.
    pub fn hint(&'static self) -> Hint {
        self.of([])
    }

    /// The hint of a kind with these parts, such as a list and the hint of its elements.
    pub fn of(&'static self, parts: impl IntoIterator<Item = Hint>) -> Hint {
        Hint(Node::Kind(self, parts.into_iter().collect()))
    }
}

#[doc(hidden)]
impl Hint {
    /// Text as a part of a hint.
    pub fn text(text: &str) -> Self {
        Self(Node::Text(text.into()))
    }

    /// A field of a record, whose key a caller may leave out if it `has_default`.
    pub fn field(name: &str, hint: Self, has_default: bool) -> Self {
        kinds::FIELD.of([Self::text(name), hint, Self(Node::Flag(has_default))])
    }

    /// The derived type `T`.
    pub fn named<T>(doc: &str, define: fn() -> Self) -> Self {
        Self(Node::Named { path: std::any::type_name::<T>(), doc: doc.into(), define })
    }
}

impl Hint {
    pub(super) fn tensor(tensor: TensorHint) -> Self {
        Self(Node::Tensor(tensor))
    }

    /// Gives a shape to the tensor that this is, or to those that it holds.
    pub(crate) fn set_shape(&mut self, items: &'static [&'static str]) {
        match &mut self.0 {
            Node::Tensor(tensor) => tensor.shape = Some(items),
            Node::Kind(kind, _) if kind.name == kinds::TENSOR.name => {
                *self = Self::tensor(TensorHint { shape: Some(items), ..TensorHint::default() });
            }
            Node::Kind(_, parts) => parts.iter_mut().for_each(|part| part.set_shape(items)),
            _ => {}
        }
    }

    /// What a type in a generic function is across its instantiations: `self` in those so far, and
    /// `next` in one more. If they differ in more than the dtypes of tensors, it is any value.
    pub(crate) fn or(mut self, next: Self) -> Self {
        if self.merge(next) { self } else { kinds::ANY.hint() }
    }

    fn merge(&mut self, next: Self) -> bool {
        match (&mut self.0, next.0) {
            (Node::Tensor(this), Node::Tensor(next)) => {
                this.dtypes.extend(next.dtypes);
                true
            }
            (Node::Kind(kind, parts), Node::Kind(next_kind, next_parts)) => {
                (kind.name, parts.len()) == (next_kind.name, next_parts.len())
                    && parts.iter_mut().zip(next_parts).all(|(part, next)| part.merge(next))
            }
            (Node::Text(this), Node::Text(next)) => *this == next,
            (Node::Named { path, .. }, Node::Named { path: next, .. }) => *path == next,
            _ => false,
        }
    }

    /// An array of the kind's name and its parts, such as `["list", ["int"]]`.
    ///
    /// A derived type is defined only where it first occurs, and is referred to by its path after
    /// that. `defined` lists the paths that have been defined so far.
    pub(crate) fn encode(&self, defined: &mut Vec<&'static str>) -> Result<Value> {
        let items: Vec<Value> = match &self.0 {
            Node::Text(text) => return Ok(text.as_str().into()),
            &Node::Flag(flag) => return Ok(flag.into()),
            Node::Kind(kind, parts) => {
                let parts = parts.iter().map(|part| part.encode(defined));
                std::iter::once(Ok(kind.name.into())).chain(parts).collect::<Result<_>>()?
            }
            Node::Tensor(tensor) => {
                std::iter::once(kinds::TENSOR.name.into()).chain(tensor.encode()?).collect()
            }
            Node::Named { path, doc, define } => {
                let mut items = vec![Value::from("named"), Value::from(*path)];
                if !defined.contains(path) {
                    defined.push(path);
                    items.extend([doc.as_str().into(), define().encode(defined)?]);
                }
                items
            }
        };
        Ok(Array::new(items)?.into())
    }

    /// Whether `kind` occurs anywhere in the type.
    pub(crate) fn mentions(&self, kind: &HintKind) -> bool {
        self.mentions_outside(kind, &mut Vec::new())
    }

    fn mentions_outside(&self, kind: &HintKind, seen: &mut Vec<&'static str>) -> bool {
        match &self.0 {
            Node::Kind(own, parts) => {
                own.name == kind.name || parts.iter().any(|part| part.mentions_outside(kind, seen))
            }
            Node::Named { path, define, .. } if !seen.contains(path) => {
                seen.push(path);
                define().mentions_outside(kind, seen)
            }
            _ => false,
        }
    }

    /// The type as JSON in TVM FFI's schema. A type that the schema has no name for becomes `Any`.
    pub(crate) fn tvm_schema(&self) -> String {
        if let Node::Tensor(_) = self.0 {
            return kinds::TENSOR.hint().tvm_schema();
        }
        let Node::Kind(HintKind { tvm_names: [name, ..], .. }, parts) = &self.0 else {
            return r#"{"type":"Any"}"#.into();
        };
        let types = parts.iter().filter(|part| !matches!(part.0, Node::Text(_)));
        match types.map(Self::tvm_schema).collect::<Vec<_>>().join(",").as_str() {
            "" => format!(r#"{{"type":"{name}"}}"#),
            arguments => format!(r#"{{"type":"{name}","args":[{arguments}]}}"#),
        }
    }
}
