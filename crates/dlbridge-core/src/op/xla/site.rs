//! Maps the key in an XLA custom call to its site: the kernel to run, with its attributes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use crate::op::Kernel;
use crate::op::lent::{LentKernel, fill};
use crate::sys::scratch::Scratch;
use crate::{Error, Result, Status, TensorRef, Value};

/// A hash table that only grows, since an executable may run until the process ends. So a call
/// finds its site without a lock.
static KEPT: [Link; 1024] = [const { Link::new() }; 1024];

/// Sites that have a key for one eager call, so that one executable serves any attributes.
static LENT: Mutex<BTreeMap<i64, Arc<Site>>> = Mutex::new(BTreeMap::new());

type Link = OnceLock<Box<Entry>>;

struct Entry {
    key: i64,
    next: Link,
    site: Site,
}

/// A kernel with its attributes.
pub struct Site {
    kernel: LentKernel,
    attributes: Vec<Value>,
}

/// The link to the entry of `key`, or else the empty one at the end of its chain.
#[inline]
fn link_of(key: i64) -> &'static Link {
    let mut link = &KEPT[key as usize % KEPT.len()];
    while let Some(other) = link.get().filter(|entry| entry.key != key) {
        link = &other.next;
    }
    link
}

fn lent() -> MutexGuard<'static, BTreeMap<i64, Arc<Site>>> {
    LENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends what [`Site::lend`] began.
pub fn take_back(key: i64) {
    // The lock is free again before the site's function is dropped, which may run any code.
    let _site = lent().remove(&key);
}

impl Site {
    /// `kernel` gets `attributes` by keyword.
    pub fn new(kernel: Kernel, attributes: BTreeMap<String, Value>) -> Self {
        let kernel = LentKernel::new(kernel, attributes.keys().map(String::as_str));
        Self { kernel, attributes: attributes.into_values().collect() }
    }

    /// Makes `key` stand for this site for good, unless it already stands for one.
    pub fn keep(self, key: i64) {
        let mut entry = Box::new(Entry { key, next: Link::new(), site: self });
        // Another thread may fill the link first, with any key.
        while Self::kept(key).is_none() {
            let Err(refused) = link_of(key).set(entry) else { return };
            entry = refused;
        }
    }

    /// Makes `key` stand for this site until [`take_back`].
    pub fn lend(self, key: i64) {
        let _replaced = lent().insert(key, Arc::new(self));
    }

    #[inline]
    pub(super) fn kept(key: i64) -> Option<&'static Self> {
        link_of(key).get().filter(|entry| entry.key == key).map(|entry| &entry.site)
    }

    pub(super) fn lent(key: i64) -> Result<Arc<Self>> {
        lent().get(&key).cloned().ok_or_else(|| {
            let message = "the program calls a dlbridge op that this process has not traced; \
                call that op once, with the same attributes, before running the program";
            Error::new("LookupError", message).with_status(Status::NotFound)
        })
    }

    /// Runs the kernel on XLA's buffers, of which the first `input_count` are the inputs.
    #[inline(always)]
    pub(super) fn run(
        &self,
        buffers: &[&TensorRef],
        input_count: usize,
        scratch: &Scratch,
    ) -> Result<()> {
        let arguments;
        let buffers = if self.kernel.mutated().is_empty() {
            buffers
        } else {
            arguments = self.in_place(buffers, input_count)?;
            &arguments[..]
        };
        self.kernel.run(buffers, input_count, &self.attributes, scratch)
    }

    /// The first results are the new values of the mutated inputs, and take those inputs' places.
    fn in_place<'a>(
        &self,
        buffers: &[&'a TensorRef],
        input_count: usize,
    ) -> Result<SmallVec<[&'a TensorRef; 8]>> {
        let unfit = || Error::value_error("a mutated input must share its buffer with a result");
        let (inputs, results) = buffers.split_at(input_count);
        let (mut arguments, mut results) = (SmallVec::from_slice(inputs), results.iter().copied());
        for &position in self.kernel.mutated() {
            let (input, result) = inputs.get(position).zip(results.next()).ok_or_else(unfit)?;
            if input.data_ptr() != result.data_ptr() && !result.is_empty() {
                // XLA forgets the alias when it splits a call among devices.
                if !result.device().is_host() || input.nbytes() != result.nbytes() {
                    return Err(unfit());
                }
                fill(result, input);
            }
            arguments[position] = result;
        }
        arguments.extend(results);
        Ok(arguments)
    }
}
