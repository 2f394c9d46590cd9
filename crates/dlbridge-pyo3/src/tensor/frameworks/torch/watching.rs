//! Whether one of torch's tracers, or its forward mode, is watching a tensor.
//!
//! Nearly always none is even active, which two C++ functions can tell in a few nanoseconds.
//! Otherwise the tensor is read through its Python methods, and Python is asked about it.
#![allow(unsafe_code)]

use dlbridge_core::Result;
use dlbridge_core::for_python::SharedLibrary;
use pyo3::prelude::*;

use crate::Obj;
use crate::cpython::{OrError, call, loaded_module};
use crate::error::Fallback;
use crate::runtime::StrongRef;
use crate::tensor::frameworks::{lookup, warn_watched};
use crate::tensor::tuned_routes_allowed;

pub(super) struct Watchers {
    dispatch_keys: Option<DispatchKeys>,
    /// `ForwardADLevel::has_any_level`, which older releases lack.
    has_dual_level: Option<unsafe extern "C" fn() -> bool>,
    forward_ad: StrongRef,
    is_jit_tracing: StrongRef,
}

impl Watchers {
    pub fn load(py: Python<'_>) -> Result<Self> {
        let find = |name| SharedLibrary::find(name).filter(|_| tuned_routes_allowed());
        let dispatch_keys = find("c10").map_or(Ok(None), |c10| DispatchKeys::load(py, &c10));
        let dispatch_keys = dispatch_keys.unless_failed(py)?.flatten();
        // SAFETY: the name encodes a function without parameters, which returns a `bool`.
        let has_dual_level = find("torch_cpu").and_then(|library| unsafe {
            library.symbol("_ZN5torch8autograd14ForwardADLevel13has_any_levelEv")
        });
        Ok(Self {
            dispatch_keys,
            has_dual_level,
            forward_ad: StrongRef::new(lookup(py, "torch", "autograd.forward_ad")?),
            is_jit_tracing: StrongRef::new(lookup(py, "torch", "_C._is_tracing")?),
        })
    }

    /// `false` only if no tensor is being watched.
    #[inline(always)]
    pub fn may_be_active(&self, py: Python<'_>) -> bool {
        self.may_be_tracing() || self.may_be_in_forward_mode(py)
    }

    #[inline(always)]
    fn may_be_tracing(&self) -> bool {
        self.dispatch_keys.as_ref().is_none_or(|keys| keys.included() & keys.of_tracers != 0)
    }

    #[inline(always)]
    fn may_be_in_forward_mode(&self, py: Python<'_>) -> bool {
        #[cold]
        fn ask_python(forward_ad: &Obj<'_>) -> bool {
            let level = forward_ad.getattr(pyo3::intern!(forward_ad.py(), "_current_level"));
            level.and_then(|level| level.extract::<i64>()).ok() != Some(-1)
        }
        self.has_dual_level().unwrap_or_else(|| ask_python(self.forward_ad.bind(py)))
    }

    /// Whether forward mode is on in any thread, if C++ can tell.
    #[inline(always)]
    pub fn has_dual_level(&self) -> Option<bool> {
        // SAFETY: any thread may call it at any time.
        self.has_dual_level.map(|has_dual_level| unsafe { has_dual_level() })
    }

    /// The dispatch keys that this thread adds to every operator, if C++ can tell.
    #[inline(always)]
    #[cfg(feature = "package")]
    pub fn included_keys(&self) -> Option<u64> {
        self.dispatch_keys.as_ref().map(DispatchKeys::included)
    }

    pub fn warn_if_watched(&self, tensor: &Obj<'_>) -> Result<()> {
        let py = tensor.py();
        if self.may_be_tracing() {
            if call(self.is_jit_tracing.bind(py), &[])?.is_truthy().or_error(py)? {
                return warn_watched(py, "torch.jit's tracer");
            }
            if has_proxy(tensor)? {
                return warn_watched(py, "torch's make_fx");
            }
        }
        if self.may_be_in_forward_mode(py) {
            let unpack = self.forward_ad.bind(py).getattr("unpack_dual").or_error(py)?;
            if !call(&unpack, &[tensor])?.getattr("tangent").or_error(py)?.is_none() {
                return warn_watched(py, "torch's forward mode");
            }
        }
        Ok(())
    }
}

/// Whether `make_fx`, which also serves `torch.export`, has a node for `tensor` in its graph.
fn has_proxy(tensor: &Obj<'_>) -> Result<bool> {
    let py = tensor.py();
    let Some(proxies) = loaded_module(py, "torch.fx.experimental.proxy_tensor")? else {
        return Ok(false);
    };
    let key = lookup(py, "torch", "_C._TorchDispatchModeKey.PROXY")?;
    for mode_with_key in ["_C._get_dispatch_mode", "_ops._get_dispatch_mode_pre_dispatch"] {
        let mode = call(&lookup(py, "torch", mode_with_key)?, &[&key])?;
        if !mode.is_none() {
            let tracer = mode.getattr("tracer").or_error(py)?;
            let has_slot = proxies.getattr("has_proxy_slot").or_error(py)?;
            return call(&has_slot, &[tensor, &tracer])?.is_truthy().or_error(py);
        }
    }
    Ok(false)
}

/// Reads the dispatch keys that the thread adds to every operator. Each tracer turns one on.
struct DispatchKeys {
    /// The constructor of `IncludeDispatchKeyGuard`. It saves the thread's keys in the guard's
    /// second word and adds the given ones. libc10 exports no function that just returns them.
    new_guard: unsafe extern "C" fn(*mut [u64; 8], u64),
    of_tracers: u64,
}

impl DispatchKeys {
    /// `None` if this torch lacks the function, or if its answer is not Python's.
    fn load(py: Python<'_>, c10: &SharedLibrary) -> Result<Option<Self>> {
        const NEW_GUARD: &str = "_ZN3c104impl23IncludeDispatchKeyGuardC1ENS_14DispatchKeySetE";
        // SAFETY: a constructor takes `this` first, and a `DispatchKeySet` is one word.
        let Some(new_guard) = (unsafe { c10.symbol(NEW_GUARD) }) else { return Ok(None) };
        let bits = |set: PyResult<Obj<'_>>| {
            set.and_then(|set| set.call_method0("raw_repr")?.extract::<u64>()).or_error(py)
        };
        let mut of_tracers = 0;
        for name in ["Python", "PreDispatch", "Tracer"] {
            let key = lookup(py, "torch", "_C._dispatch_key_parse")?.call1((name,)).or_error(py)?;
            of_tracers |= bits(lookup(py, "torch", "_C.DispatchKeySet")?.call1((key,)))?;
        }
        let expected = bits(lookup(py, "torch", "_C._dispatch_tls_local_include_set")?.call0())?;
        Ok(Some(Self { new_guard, of_tracers }).filter(|keys| keys.included() == expected))
    }

    #[inline(always)]
    fn included(&self) -> u64 {
        let mut guard = [0; 8];
        // SAFETY: the guard has two words, and gets room for more. It adds no key, so it needs no
        // destructor.
        unsafe { (self.new_guard)(&raw mut guard, 0) };
        guard[1]
    }
}
