//! The allocator of `libtvm_ffi`: the one that a caller lends us, and the one that we lend a kernel.

use std::cell::RefCell;
use std::rc::Rc;

use super::api::Api;
use crate::tensor::{Allocator, Entered, KERNEL_ALLOCATOR, Lender, Setting};
use crate::{DataType, Device, Error, Result, Stream, Tensor};

/// A new C-contiguous tensor on `device`, from the framework that called through `tvm_ffi`.
///
/// On the host it holds zeros, and elsewhere whatever the memory held. If the caller lends no
/// allocator, dlbridge allocates on the CPU, and any other device is an error.
/// [`TensorRef::new_empty`](crate::TensorRef::new_empty) also serves calls through dlbridge.
pub fn allocate(dtype: DataType, shape: impl AsRef<[usize]>, device: Device) -> Result<Tensor> {
    let shape = shape.as_ref();
    match Api::find().map_or(Ok(None), |api| api.allocate(dtype, shape, device))? {
        Some(tensor) => {
            tensor.get::<Tensor>()?.accept_new(dtype, shape, device, Stream::current(device))
        }
        None => allocate_on_cpu(dtype, shape, device),
    }
}

fn allocate_on_cpu(dtype: DataType, shape: &[usize], device: Device) -> Result<Tensor> {
    if device == Device::CPU {
        return Tensor::zeros_of(dtype, shape);
    }
    Err(Error::runtime_error(format!("the caller lends no allocator for tensors on {device}")))
}

/// What a thread's kernels allocate with.
#[derive(Clone)]
pub(crate) struct LentAllocator {
    function: Option<Allocator>,
    /// What [`KERNEL_ALLOCATOR`] draws on, since DLPack gives an allocator no state.
    loan: Option<Rc<Loan>>,
}

struct Loan {
    lenders: Vec<Lender>,
    /// For what none of them can allocate.
    outer: LentAllocator,
}

thread_local! {
    static LOAN: RefCell<Option<Rc<Loan>>> = const { RefCell::new(None) };
}

fn current_loan() -> Option<Rc<Loan>> {
    LOAN.try_with(|loan| loan.borrow().clone()).ok().flatten()
}

impl LentAllocator {
    /// Makes this the thread's, and returns the one that it replaces.
    pub fn install(&self) -> Self {
        Self {
            function: Api::find().and_then(|api| api.swap_allocator(self.function)),
            loan: LOAN.try_with(|loan| loan.replace(self.loan.clone())).ok().flatten(),
        }
    }
}

/// Has this thread's kernels allocate through the frameworks of `lenders`.
pub(super) fn lend(lenders: Vec<Lender>) -> Option<Entered> {
    let api = (!lenders.is_empty()).then(Api::find)??;
    let outer = LentAllocator { function: api.allocator(), loan: current_loan() };
    let loan = Some(Rc::new(Loan { lenders, outer }));
    Some(Entered::new(Setting::Allocator(LentAllocator { function: Some(KERNEL_ALLOCATOR), loan })))
}

/// What [`KERNEL_ALLOCATOR`] does.
pub(crate) fn allocate_for_kernel(
    dtype: DataType,
    shape: &[usize],
    device: Device,
) -> Result<Tensor> {
    let Some(loan) = current_loan() else { return allocate_on_cpu(dtype, shape, device) };
    if let Some(lender) = loan.lenders.iter().find(|lender| lender.is_on(device))
        && let Some(tensor) = lender.allocate(dtype, shape, Stream::current(device))?
    {
        return Ok(tensor);
    }
    let _outer = Entered::new(Setting::Allocator(loan.outer.clone()));
    allocate(dtype, shape, device)
}
