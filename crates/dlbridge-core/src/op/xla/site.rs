//! Maps the key in an XLA custom call to its site: the kernel to run, with its attributes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::buffers::{clear, fill, lend};
use crate::error::Reason;
use crate::function::Args;
use crate::op::Kernel;
use crate::sys::scratch::Scratch;
use crate::{Error, Result, Status, Tensor, TensorRef, Value, ValueRef};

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
    kernel: Kernel,
    names: Vec<Value>,
    attributes: Vec<Value>,
    /// The function needs owned tensors. XLA only lends its buffers, so they must be copied.
    needs_copies: AtomicBool,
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
        let named = attributes.into_iter().map(|(name, value)| (Value::from(name.as_str()), value));
        let (names, attributes) = named.unzip();
        Self { needs_copies: AtomicBool::new(kernel.is_callback()), kernel, names, attributes }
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
        let buffers = if self.kernel.mutated.is_empty() {
            buffers
        } else {
            arguments = self.in_place(buffers, input_count)?;
            &arguments[..]
        };
        let (inputs, outputs) = buffers.split_at(input_count);
        let on_host = || buffers.iter().all(|buffer| buffer.device().is_host());
        if !(self.needs_copies.load(Ordering::Relaxed) && on_host()) {
            clear(outputs);
            let values = lend(buffers, &self.attributes, scratch);
            let outcome = self.kernel.run(inputs, Args::new(values, Value::as_refs(&self.names)));
            // No signature says whether a function needs owned tensors, so lent ones are tried
            // first. If the error suggests that it does, the function runs again on copies.
            if !matches!(&outcome, Err(error) if may_need_owned_tensors(error) && on_host()) {
                return outcome;
            }
        }
        self.run_on_copies(inputs, outputs)?;
        self.needs_copies.store(true, Ordering::Relaxed);
        Ok(())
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
        for &position in &self.kernel.mutated {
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

    #[cold]
    fn run_on_copies(&self, lent: &[&TensorRef], outputs: &[&TensorRef]) -> Result<()> {
        let inputs = lent.iter().map(|input| input.copy()).collect::<Result<Vec<_>>>()?;
        let copies = outputs.iter().map(|output| Tensor::zeros_of(output.dtype(), output.shape()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let values: Vec<_> = copies.iter().cloned().map(Value::from).collect();
        let rest: Vec<&ValueRef> = values.iter().chain(&self.attributes).map(|v| &**v).collect();
        self.kernel.run_owned(&inputs, &rest, Value::as_refs(&self.names))?;
        self.kernel.mutated.iter().for_each(|&at| fill(lent[at], &inputs[at]));
        outputs.iter().zip(&copies).for_each(|(output, copy)| fill(output, copy));
        Ok(())
    }
}

#[cold]
fn may_need_owned_tensors(error: &Error) -> bool {
    error.chain().any(|error| match error.explanation().reason {
        Reason::NEEDS_OWNED_TENSOR => true,
        // C++ refuses a bare `DLTensor*` for a `Tensor` parameter with this kind and nothing more.
        Reason::UNKNOWN => error.kind() == "TypeError",
        _ => false,
    })
}
