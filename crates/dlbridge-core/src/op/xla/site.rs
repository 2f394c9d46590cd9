//! Maps the key in an XLA custom call to its site: the kernel to run, with its attributes.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::buffers::{clear, fill, lend};
use crate::error::Reason;
use crate::function::Args;
use crate::op::Kernel;
use crate::sys::scratch::Scratch;
use crate::{Error, Result, Status, Tensor, TensorRef, Value, ValueRef};

/// A hash table that only grows, since an executable may run until the process ends. So a call
/// finds its site without a lock.
static SITES: [Link; 1024] = [const { Link::new() }; 1024];

type Link = OnceLock<Box<Site>>;

/// A kernel with its attributes.
pub(super) struct Site {
    key: i64,
    next: Link,
    kernel: Kernel,
    names: Vec<Value>,
    attributes: Vec<Value>,
    /// The function needs owned tensors. XLA only lends its buffers, so they must be copied.
    needs_copies: AtomicBool,
}

/// The link to the site of `key`, or else the empty one at the end of its chain.
#[inline]
fn link_of(key: i64) -> &'static Link {
    let mut link = &SITES[key as usize % SITES.len()];
    while let Some(other) = link.get().filter(|site| site.key != key) {
        link = &other.next;
    }
    link
}

/// Makes `key` stand for `kernel` with `attributes`, unless it already stands for something.
pub fn bind(key: i64, kernel: Kernel, attributes: BTreeMap<String, Value>) {
    let named = attributes.into_iter().map(|(name, value)| (Value::from(name.as_str()), value));
    let (names, attributes) = named.unzip();
    let needs_copies = AtomicBool::new(kernel.is_callback());
    let mut site =
        Box::new(Site { key, next: Link::new(), kernel, names, attributes, needs_copies });
    // Another thread may fill the link first, with any key.
    while Site::of(key).is_none() {
        let Err(refused) = link_of(key).set(site) else { return };
        site = refused;
    }
}

impl Site {
    #[inline]
    fn of(key: i64) -> Option<&'static Self> {
        link_of(key).get().map(Box::as_ref).filter(|site| site.key == key)
    }

    #[inline]
    pub fn find(key: i64) -> Result<&'static Self> {
        Self::of(key).ok_or_else(|| {
            let message = "the program calls a dlbridge op that this process has not traced; \
                call that op once, with the same attributes, before running the program";
            Error::new("LookupError", message).with_status(Status::NotFound)
        })
    }

    /// Runs the kernel on XLA's buffers, of which the first `input_count` are the inputs.
    #[inline(always)]
    pub fn run(&self, buffers: &[&TensorRef], input_count: usize, scratch: &Scratch) -> Result<()> {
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

    #[cold]
    fn run_on_copies(&self, inputs: &[&TensorRef], outputs: &[&TensorRef]) -> Result<()> {
        let inputs = inputs.iter().map(|input| input.copy()).collect::<Result<Vec<_>>>()?;
        let copies = outputs.iter().map(|output| Tensor::zeros_of(output.dtype(), output.shape()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let values: Vec<_> = copies.iter().cloned().map(Value::from).collect();
        let rest: Vec<&ValueRef> = values.iter().chain(&self.attributes).map(|v| &**v).collect();
        self.kernel.run_owned(&inputs, &rest, Value::as_refs(&self.names))?;
        outputs.iter().zip(&copies).try_for_each(|(output, copy)| fill(output, copy))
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
