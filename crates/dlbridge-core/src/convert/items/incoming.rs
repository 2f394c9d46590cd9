//! Any iterable as a Rust iterator, whose items are converted one at a time.

use super::shared::this_thread;
use super::{Items, Origin};
use crate::convert::{FromValue, Hint, Question, Read, Reader, Source, hint_kinds as kinds};
use crate::process::host;
use crate::sys::scratch::Scratch;
use crate::value::Unpacked;
use crate::{Error, Mismatch, Result, Value, ValueRef};

pub(super) struct Incoming<T> {
    /// `None` once the iteration has ended or raised.
    steps: Option<Steps>,
    read: fn(&ValueRef) -> Read<T>,
    index: usize,
    /// What an error calls the iterable, if it is an argument.
    subject: Option<String>,
}

enum Steps {
    Host(HostIterator),
    Native(Box<dyn Iterator<Item = Result<Value>> + Send>),
}

struct HostIterator {
    iterator: Value,
    /// If the iterator is a generator, an object that closes it when it is freed.
    closer: Option<Value>,
    /// The thread that took the latest step, or 0.
    stepped_by: usize,
}

/// A generator's `with` blocks may have changed the state of the thread that ran it, so that thread
/// has to close it. It has waited for the GIL at each step, and does so once more. Any other thread
/// drops the closer as it does every Python object, without waiting.
impl Drop for HostIterator {
    fn drop(&mut self) {
        if let Some(closer) = self.closer.take().filter(|_| self.stepped_by == this_thread()) {
            // This is refused only after Python's exit, when nothing can be closed any more.
            let _ = host::attached(move || {
                // Free-threaded Python would hand a dropped closer to the thread that made it.
                let _ = Question::CLOSE.ask(&closer, &Value::NONE);
                Ok(())
            });
        }
    }
}

impl<T> Incoming<T> {
    pub fn next(&mut self) -> Option<Result<T>> {
        // An unconverted item is read before the host's lock is let go.
        let is_hosts = matches!(self.steps.as_ref()?, Steps::Host(_));
        let outcome = if is_hosts { host::attached(|| Ok(self.step())) } else { Ok(self.step()) };
        outcome.unwrap_or_else(|refusal| self.steps.take().map(|_| Err(refusal)))
    }

    fn step(&mut self) -> Option<Result<T>> {
        let (item, goes_on) = match self.steps.as_mut()? {
            Steps::Host(host) => {
                host.stepped_by = this_thread();
                let item = Question::NEXT.ask(&host.iterator, &Value::NONE).transpose();
                let goes_on = matches!(item, Some(Ok(_)));
                (item, goes_on)
            }
            Steps::Native(items) => {
                let item = items.next().map(|item| Ok(item?));
                let goes_on = item.is_some();
                (item, goes_on)
            }
        };
        if !goes_on {
            self.steps = None;
        }
        let index = self.index;
        self.index += 1;
        let item = item?.and_then(|item| (self.read)(&item));
        Some(item.map_err(|mismatch| blame_item(mismatch, index, self.subject.as_deref())))
    }
}

/// The error about an item of an iterable, which has a `subject` if it is an argument.
#[cold]
pub(crate) fn blame_item(mismatch: Mismatch, index: usize, subject: Option<&str>) -> Error {
    match subject {
        Some(subject) => mismatch.at(index.into()).about(subject),
        None => mismatch.about(format_args!("item {index}")),
    }
}

impl<T: for<'a> FromValue<'a>> Items<T> {
    /// Starts to iterate what `source` holds. `closes` says whether a generator is closed when the
    /// result is dropped.
    pub(crate) fn over<'a>(source: &impl Source<'a>, closes: bool) -> Read<Self> {
        let steps = steps_of(source, closes)?.ok_or_else(|| source.mismatch("iterable"))?;
        let read = |item: &ValueRef| Scratch::with(|it| T::from_value(&Reader::new(item, it)));
        Ok(Self::of(Origin::Incoming(Incoming {
            steps: Some(steps),
            read,
            index: 0,
            subject: None,
        })))
    }
}

fn steps_of<'a>(source: &impl Source<'a>, closes: bool) -> Read<Option<Steps>> {
    let iterable = source.unconverted()?;
    let native = match iterable.unpack() {
        Unpacked::Function(function) => function.as_items(),
        Unpacked::Array(_)
        | Unpacked::List(_)
        | Unpacked::Shape(_)
        | Unpacked::Tensor(_)
        | Unpacked::ForeignTensor(_) => {
            Some(Items::new(Vec::<Value>::from_value(source)?.into_iter().map(Ok)))
        }
        Unpacked::None | Unpacked::Bool(_) | Unpacked::Int(_) | Unpacked::Float(_) => None,
        _ => {
            let Some(iterator) = Question::ITERATOR.ask(&iterable, &Value::NONE)? else {
                return Ok(None);
            };
            let closer = if closes { Question::CLOSER.ask(&iterator, &Value::NONE)? } else { None };
            return Ok(Some(Steps::Host(HostIterator { iterator, closer, stepped_by: 0 })));
        }
    };
    Ok(native.map(|items| Steps::Native(Box::new(items.map(|item| item?)))))
}

impl<'a, T: for<'b> FromValue<'b>> FromValue<'a> for Items<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        Self::over(source, true)
    }

    fn set_subject(&mut self, subject: impl FnOnce() -> String) {
        if let Origin::Incoming(incoming) = self.origin() {
            incoming.subject = Some(subject());
        }
    }

    fn input_hint() -> Hint {
        kinds::ITERATOR.of([T::input_hint()])
    }
}
