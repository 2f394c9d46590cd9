//! Which parameters of a type-erased function take tensors.
//!
//! As a value of the call ABI, a NumPy scalar is a plain number and a pandas column is opaque, and
//! the callee has no way to ask for more. So its hints decide what the caller makes a tensor of.

use std::sync::OnceLock;

use dlbridge_core::for_macros::{Summary, hint_kinds as kinds};
use dlbridge_core::for_python::{Read, Unpacked, array_like, memory};
use dlbridge_core::{Array, Error, Mismatch, Source, Value, ValueRef};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::Obj;
use crate::convert::{Frame, PySource, Route};
use crate::cpython::{Arguments, item};
use crate::tensor::array_likes;

/// A parameter that takes a tensor, or lists of them.
pub(super) struct Parameter {
    function: &'static str,
    name: &'static str,
    /// Its index among the positional arguments, unless it can only be named.
    position: Option<usize>,
    /// It takes all positional arguments from there on.
    is_rest: bool,
    /// The number of lists around each tensor.
    depth: usize,
    is_converted: bool,
}

/// The tensor parameters of one function, in a chain of functions that only grows.
struct Entry {
    /// See [`Summary::identity`].
    identity: [usize; 2],
    parameters: Vec<Parameter>,
    next: OnceLock<Box<Entry>>,
}

static CHAINS: [OnceLock<Box<Entry>>; 128] = [const { OnceLock::new() }; 128];

/// The tensor parameters of the function that has this summary.
#[inline]
pub(super) fn of(summary: &Summary) -> &'static [Parameter] {
    let identity = summary.identity();
    let mut link = &CHAINS[identity[0] % CHAINS.len()];
    loop {
        match link.get() {
            Some(entry) if entry.identity == identity => return &entry.parameters,
            Some(entry) => link = &entry.next,
            None => append(link, summary),
        }
    }
}

#[cold]
fn append(link: &OnceLock<Box<Entry>>, summary: &Summary) {
    let hints = summary.hints();
    let hints = hints.as_deref().and_then(parts_of).and_then(|hints| hints.get(2..));
    let names = parameter_names(summary);
    let mut parameters = Vec::new();
    let mut follows_rest = false;
    for (index, (name, hint)) in names.zip(hints.unwrap_or_default()).enumerate() {
        let (is_rest, position) = (name.starts_with('*'), (!follows_rest).then_some(index));
        follows_rest |= is_rest;
        if let Some((depth, is_converted)) = find_tensor(hint) {
            let (function, name) = (summary.name(), name.trim_start_matches('*'));
            // The hint of the rest is that of their `Vec`.
            let depth = depth.saturating_sub(is_rest.into());
            parameters.push(Parameter { function, name, position, is_rest, depth, is_converted });
        }
    }
    let _ = link.set(Box::new(Entry {
        identity: summary.identity(),
        parameters,
        next: OnceLock::new(),
    }));
}

/// The names in a parameter list such as `(x, sep=', ', *rest)`.
pub(crate) fn parameter_names(summary: &Summary) -> impl Iterator<Item = &'static str> + use<> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let ends_parameter = move |letter| {
        is_quoted ^= letter == '\'' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        letter == ',' && !is_quoted
    };
    let parameters = summary.signature_and_doc().0.split(ends_parameter);
    parameters.map(|it| it.split('=').next().unwrap_or(it).trim_matches(['(', ' ', ')']))
}

fn parts_of(hint: &ValueRef) -> Option<&[Value]> {
    if let Unpacked::Array(parts) = hint.unpack() { Some(parts) } else { None }
}

fn text_of(part: &ValueRef) -> Option<&str> {
    if let Unpacked::Str(text) = part.unpack() { str::from_utf8(text).ok() } else { None }
}

/// How many lists deep `hint` has a tensor, and whether that is a `Converted`.
fn find_tensor(hint: &ValueRef) -> Option<(usize, bool)> {
    let (kind, parts) = parts_of(hint)?.split_first()?;
    match text_of(kind)? {
        kind if kind == kinds::OPTIONAL.name => find_tensor(parts.first()?),
        kind if kind == kinds::LIST.name => {
            find_tensor(parts.first()?).map(|(depth, is_converted)| (depth + 1, is_converted))
        }
        kind if kind == kinds::TENSOR.name => {
            let words = parts.first().and_then(|words| text_of(words)).unwrap_or_default();
            Some((0, words.starts_with(kinds::CONVERTED)))
        }
        _ => None,
    }
}

impl Parameter {
    /// Whether the argument at `index` is for this parameter.
    #[inline]
    pub fn takes(&self, arguments: Arguments<'_>, index: usize) -> bool {
        match index.checked_sub(arguments.positional()) {
            None => self.position.is_some_and(|own| index == own || (self.is_rest && index > own)),
            Some(keyword) => {
                !self.is_rest
                    && arguments.names()[keyword]
                        .cast::<PyString>()
                        .is_ok_and(|name| name == self.name)
            }
        }
    }

    /// The argument at `index` as a value, with the tensors that an extension would have read.
    #[inline]
    pub fn read<'a>(
        &self,
        object: &Obj<'a>,
        index: usize,
        frame: &'a Frame<'a>,
    ) -> Result<Value, Error> {
        self.read_at(object, self.depth, frame).map_err(|mut mismatch| {
            if let Some(first) = self.position.filter(|_| self.is_rest) {
                mismatch = mismatch.at((index - first).into());
            }
            mismatch.about(format_args!("{}(): argument '{}'", self.function, self.name))
        })
    }

    /// What is no tensor becomes the usual value, so that the callee words the refusal.
    fn read_at<'a>(&self, object: &Obj<'a>, depth: usize, frame: &'a Frame<'a>) -> Read<Value> {
        let (source, route) = (PySource::temporary(object, frame, 0), Route::of(object)?);
        let tensor = match route {
            Route::Sequence if depth > 0 => return self.read_each(object, depth - 1, frame),
            Route::Wrapper | Route::Moved | Route::Foreign(_) => None,
            _ if depth > 0 || object.is_none() => None,
            _ if !self.is_converted => source.tensor()?,
            _ => match route.adapter() {
                Some(adapter) => source.tensor().or_else(|refusal| {
                    array_likes::convert_refused(adapter, object, frame, refusal).map(Some)
                })?,
                None => Some(array_like(&source, &"an array of numbers")?.share()?),
            },
        };
        tensor.map_or_else(|| source.value(), |tensor| Ok(tensor.into()))
    }

    fn read_each<'a>(&self, list: &Obj<'a>, depth: usize, frame: &'a Frame<'a>) -> Read<Value> {
        let mut values = Vec::new();
        while let Some(element) = item(list, values.len()) {
            let at_its_index = |mismatch: Mismatch| mismatch.at(values.len().into());
            let value = self.read_at(&element, depth, frame).map_err(at_its_index)?;
            memory::push(&mut values, value)?;
        }
        Ok(Array::new(values)?.into())
    }
}
