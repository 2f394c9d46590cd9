//! Runs a kernel on memory that a framework only lends, as XLA and torch's dispatcher do.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use dlbridge_abi::call::{Any, Payload, type_index};

use super::Kernel;
use crate::error::{Explanation, Reason};
use crate::function::Args;
use crate::sys::scratch::Scratch;
use crate::{Error, Result, Tensor, TensorRef, Value, ValueRef};

/// A kernel, and the names of its attributes.
pub struct LentKernel {
    kernel: Kernel,
    names: Vec<Value>,
    /// The function needs owned tensors, so the lent ones must be copied.
    needs_copies: AtomicBool,
}

impl LentKernel {
    /// `kernel` gets its attributes by these keywords.
    pub fn new<'a>(kernel: Kernel, names: impl Iterator<Item = &'a str>) -> Self {
        let needs_copies = AtomicBool::new(kernel.is_callback());
        Self { kernel, names: names.map(Value::from).collect(), needs_copies }
    }

    /// How many attributes a call has.
    #[inline]
    pub fn attribute_count(&self) -> usize {
        self.names.len()
    }

    #[inline]
    pub(super) fn mutated(&self) -> &[usize] {
        &self.kernel.mutated
    }

    /// The first `input_count` of `buffers` are the inputs, and the rest are new outputs. All must be
    /// aligned and in C order.
    #[inline(always)]
    pub fn run(
        &self,
        buffers: &[&TensorRef],
        input_count: usize,
        attributes: &[Value],
        scratch: &Scratch,
    ) -> Result<()> {
        let (inputs, outputs) = buffers.split_at(input_count);
        let on_host = || buffers.iter().all(|buffer| buffer.device().is_host());
        if !(self.needs_copies.load(Ordering::Relaxed) && on_host()) {
            clear(outputs);
            let values = lend(buffers, attributes, scratch);
            let outcome = self.kernel.run(inputs, Args::new(values, Value::as_refs(&self.names)));
            // No signature says whether a function needs owned tensors, so lent ones are tried
            // first. If the error suggests that it does, the function runs again on copies.
            if !matches!(&outcome, Err(error) if self.may_retry(error) && on_host()) {
                return outcome;
            }
        }
        self.run_on_copies(inputs, outputs, attributes)?;
        self.needs_copies.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether `error` suggests that the function needs owned tensors, and it can be run again.
    #[cold]
    fn may_retry(&self, error: &Error) -> bool {
        error.chain().any(|error| match error.explanation() {
            // A function that got further than its arguments may have changed an input already.
            Explanation { reason: Reason::NEEDS_OWNED_TENSOR, refused_by, .. } => {
                self.mutated().is_empty() || refused_by.is_some()
            }
            // C++ refuses a bare `DLTensor*` for a `Tensor` parameter with this kind and nothing more.
            // From a Rust function, which has a summary, it may have come after a write.
            Explanation { reason: Reason::UNKNOWN, .. } => {
                error.kind() == "TypeError"
                    && (self.mutated().is_empty() || self.kernel.function.summary().is_none())
            }
            _ => false,
        })
    }

    #[cold]
    fn run_on_copies(
        &self,
        lent: &[&TensorRef],
        outputs: &[&TensorRef],
        attributes: &[Value],
    ) -> Result<()> {
        let inputs = lent.iter().map(|input| input.copy()).collect::<Result<Vec<_>>>()?;
        let copies = outputs.iter().map(|output| Tensor::zeros_of(output.dtype(), output.shape()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let values: Vec<_> = copies.iter().cloned().map(Value::from).collect();
        let rest: Vec<&ValueRef> = values.iter().chain(attributes).map(|v| &**v).collect();
        self.kernel.run_owned(&inputs, &rest, Value::as_refs(&self.names))?;
        self.kernel.mutated.iter().for_each(|&at| fill(lent[at], &inputs[at]));
        outputs.iter().zip(&copies).for_each(|(output, copy)| fill(output, copy));
        Ok(())
    }
}

/// `tensors` and then `values`, as the arguments of a call.
#[inline(always)]
fn lend<'a>(
    tensors: &[&'a TensorRef],
    values: &'a [Value],
    scratch: &'a Scratch,
) -> &'a [ValueRef] {
    let count = tensors.len() + values.len();
    let raw = scratch.room::<Any>(count);
    // SAFETY: the room fits all of them, and they stay borrowed for as long as it does.
    unsafe {
        for (index, tensor) in tensors.iter().enumerate() {
            let payload = Payload { pointer: ptr::from_ref(tensor.as_dlpack()).cast_mut().cast() };
            raw.add(index).write(Any {
                type_index: type_index::DL_TENSOR_PTR,
                small_len: 0,
                payload,
            });
        }
        for (index, value) in values.iter().enumerate() {
            raw.add(tensors.len() + index).write(*value.as_raw());
        }
        ValueRef::from_raw_slice(slice::from_raw_parts(raw, count))
    }
}

/// Fills the outputs that safe Rust can read with zeros, since frameworks allocate them
/// uninitialised. Nothing else may be using them yet.
#[inline]
pub(super) fn clear(outputs: &[&TensorRef]) {
    // Memory that has streams may have been recycled while earlier kernels still use it.
    let is_for_host = |it: &TensorRef| it.device().is_host() && !it.device().has_streams();
    for output in outputs {
        if is_for_host(output)
            && output.is_c_contiguous()
            && !output.is_read_only()
            && !output.is_empty()
        {
            // SAFETY: these are the tensor's own writable bytes, which its op has just allocated.
            unsafe { output.data_ptr().cast::<u8>().write_bytes(0, output.nbytes()) };
        }
    }
}

/// Copies `source` into `output`, which a framework has lent to an op to be written.
pub(super) fn fill(output: &TensorRef, source: &TensorRef) {
    assert!([output, source].iter().all(|it| it.is_c_contiguous() && it.device().is_host()));
    assert_eq!(output.nbytes(), source.nbytes());
    if !output.is_empty() {
        let (from, to) = (source.data_ptr().cast::<u8>(), output.data_ptr().cast());
        // SAFETY: the sizes are equal, and the framework leaves that memory to the op alone.
        unsafe { ptr::copy(from, to, source.nbytes()) };
    }
}
