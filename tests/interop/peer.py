"""The conformance peer: `libtvm_ffi_testing.so` of whichever apache-tvm-ffi is on the path."""

import ctypes
from pathlib import Path

import dlbridge
import tvm_ffi

LIBRARIES = Path(tvm_ffi.__file__).parent / "lib"
ctypes.CDLL(str(LIBRARIES / "libtvm_ffi_testing.so"))
RUNTIME = ctypes.CDLL(str(LIBRARIES / "libtvm_ffi.so"))

HAS_BIG_INTS = hasattr(RUNTIME, "TVMFFIBigIntFromByteArray")
GENERATES_CONSTRUCTORS = "ffi.GetKwargsObject" in dlbridge.list_global_funcs()


def theirs(name):
    """One of its C++ functions, called through dlbridge."""
    return dlbridge.get_global_func(name)


def address(array):
    return array.__array_interface__["data"][0]
