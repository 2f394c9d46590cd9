//! What an op needs of torch to run eagerly without Python: to know that nothing would see the call,
//! to read its inputs and to make its outputs.
#![allow(unsafe_code)]

use dlbridge_core::for_python::SharedLibrary;
use dlbridge_core::{DataType, Result, TensorRef};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::handles::Handles;
use super::{Handle, describe};
use crate::Obj;
use crate::convert::Frame;
use crate::cpython::{OrError, class_of};
use crate::runtime::StrongRef;
use crate::tensor::frameworks::torch::{Tensors, Torch, check_storage};
use crate::tensor::frameworks::{get_or_load, lookup};

/// `c10::DeviceType::CPU`.
const CPU: i8 = 0;

pub(crate) struct Eager {
    torch: &'static Torch,
    pub(super) handles: Handles,
    parameter_class: StrongRef,
    /// The dispatch keys that a thread adds to every operator while nothing is turned on.
    usual_keys: u64,
    has_function_mode: unsafe extern "C" fn() -> bool,
    /// Whether a profiler, or anything else, records operators.
    has_observers: unsafe extern "C" fn() -> bool,
    is_autocast_on: unsafe extern "C" fn(i8) -> bool,
    is_inference_mode: unsafe extern "C" fn() -> bool,
}

static EAGER: PyOnceLock<Option<Eager>> = PyOnceLock::new();

impl Eager {
    /// `None` if this torch lacks something, or if the shortcuts are turned off. It imports torch.
    pub fn get(py: Python<'_>) -> Result<Option<&'static Self>> {
        get_or_load(py, &EAGER, Self::load).map(Option::as_ref)
    }

    /// Like [`Eager::get`], once that has been called.
    #[inline]
    pub fn loaded(py: Python<'_>) -> Option<&'static Self> {
        EAGER.get(py)?.as_ref()
    }

    #[cold]
    fn load(py: Python<'_>) -> Result<Option<Self>> {
        let torch = Torch::get(py)?;
        let Some((shim, library)) = torch.shim.as_ref().zip(SharedLibrary::find("torch_cpu"))
        else {
            return Ok(None);
        };
        let parameter_class = StrongRef::new(lookup(py, "torch", "nn.Parameter")?);
        let mut usual_keys = 0;
        for name in ["_C.DispatchKey.BackendSelect", "_C.DispatchKey.ADInplaceOrView"] {
            let set =
                lookup(py, "torch", "_C.DispatchKeySet")?.call1((lookup(py, "torch", name)?,));
            let bits = set.and_then(|set| set.call_method0("raw_repr")?.extract::<u64>());
            usual_keys |= bits.or_error(py)?;
        }
        // SAFETY: each C++ name encodes its parameters, and torch's headers give `bool` results.
        let link = || unsafe {
            Some(Self {
                torch,
                handles: Handles::link(shim, &library)?,
                parameter_class,
                usual_keys,
                has_function_mode: library.symbol("_ZN2at4impl27torch_function_mode_enabledEv")?,
                has_observers: library.symbol("_ZN2at12hasCallbacksEv")?,
                is_autocast_on: library
                    .symbol("_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE")?,
                is_inference_mode: library.symbol("torch_is_inference_mode_enabled")?,
            })
        };
        Ok(link())
    }

    /// Whether `object` is a tensor of no subclass, which could override anything.
    #[inline]
    pub fn is_ordinary(&self, object: &Obj<'_>) -> bool {
        [&self.torch.tensor_class, &self.parameter_class]
            .iter()
            .any(|class| class.as_ptr() == class_of(object).as_ptr())
    }

    /// Whether a profiler is at work, which should see the operators that allocate the outputs.
    #[inline]
    pub fn is_profiled(&self) -> bool {
        // SAFETY: any thread may call it at any time.
        unsafe { (self.has_observers)() }
    }

    /// Whether no mode, transform, tracer or autocast is active on this thread.
    #[inline]
    pub fn is_unobserved(&self) -> bool {
        self.torch.watchers.included_keys().is_some_and(|keys| keys & !self.usual_keys == 0)
            // SAFETY: any thread may call these at any time.
            && unsafe { !(self.has_function_mode)() && !(self.is_autocast_on)(CPU) }
    }

    /// A dense CPU tensor whose memory holds its values, and whether autograd tracks it.
    #[inline]
    pub fn borrow<'a>(
        &self,
        tensor: &'a Obj<'a>,
        frame: &Frame<'a>,
    ) -> Option<(&'a TensorRef, bool)> {
        let described = self.is_ordinary(tensor).then(|| describe(self.torch, tensor))??;
        if described.hidden.conjugate || described.hidden.negative {
            return None;
        }
        // SAFETY: as in the shim's own `borrow`.
        let borrowed = unsafe { TensorRef::borrow(&described.raw, frame.scratch()) }.ok()?;
        check_storage(borrowed, described.storage_offset, described.storage_size).ok()?;
        frame.keep_memory::<Tensors>(tensor).ok()?;
        Some((borrowed, described.hidden.tracked))
    }

    /// Tells autograd that `tensor` is about to change. It is `false` if torch would not allow that.
    pub fn begin_mutation(&self, tensor: &Obj<'_>) -> bool {
        // SAFETY: it is a tensor, whose layout the shim has proved. The mode may always be read.
        self.is_ordinary(tensor)
            && unsafe { Handle::of(tensor).advance_version() || (self.is_inference_mode)() }
    }

    /// A new tensor of zeros.
    #[inline]
    pub fn zeros<'py>(&self, py: Python<'py>, dtype: DataType, sizes: &[i64]) -> Result<Obj<'py>> {
        self.handles.zeros(py, dtype, sizes)
    }

    /// Whether forward mode may be active on any thread. This needs no GIL.
    pub(super) fn may_have_tangents(&self) -> bool {
        self.torch.watchers.has_dual_level().unwrap_or(true)
    }
}
