"""A read-only or padded tensor reaches no consumer that would ignore the flag."""

import mmap
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import ml_dtypes
import numpy as np
import pytest
import torch
import tvm_ffi
from support import run_python
from tensors import handmade
from tensors.handmade import CUDA, PADDED, READ_ONLY, Producer, Source
from tensors.kinds import OLD_TORCH, skip_if


class Careless(Producer):
    """Its `from_dlpack` asks for the flags, and keeps everything but them."""

    @classmethod
    def from_dlpack(cls, tensor):
        taken = handmade.peek(tensor.__dlpack__(max_version=(1, 0)))
        device = taken.dl.device_type, taken.dl.device_id
        made = cls(Source(taken.shape, dtype=taken.dtype, device=device, data=tensor.data_ptr()))
        made.keeps = tensor
        return made


def careless_table():
    def consume(taken):
        return cls(Source(taken.shape, dtype=taken.dtype, data=taken.dl.data))

    cls = handmade.table_class(consume=consume)
    return cls


def as_argument(x, wrap=lambda x: x, unwrap=lambda x: x):
    got = []
    probe.apply(tvm_ffi.convert(lambda value: got.append(unwrap(value))), wrap(x))
    return got[0]


def through_tvm(x):
    got = []
    tvm_ffi.convert(got.append)(x)
    return got[0]


def to_a_callback(x, cls):
    got = []
    probe.apply(dlbridge.convert_func(got.append, tensor_cls=cls), x)
    return got[0]


def as_tvm_result(x):
    return tvm_ffi.convert(dlbridge.convert_func(lambda: x))()


WAYS_OUT = {
    "result": lambda x: probe.plain_as(x, tvm_ffi.Tensor),
    "callback's argument": lambda x: to_a_callback(x, tvm_ffi.Tensor),
    "tvm_ffi.from_dlpack": lambda x: tvm_ffi.from_dlpack(x),
    "argument of a tvm_ffi function": through_tvm,
    "in a list for a tvm_ffi function": lambda x: through_tvm([x])[0],
    "argument of a foreign function": as_argument,
    "nested in an argument": lambda x: as_argument(x, lambda x: [{"x": x}], lambda v: v[0]["x"]),
    "result for a foreign caller": as_tvm_result,
    "unknown class": lambda x: probe.plain_as(x, Careless),
    "unknown table": lambda x: probe.plain_as(x, careless_table()),
    "torch.from_dlpack": lambda x: torch.from_dlpack(x),
    "torch.as_tensor": lambda x: torch.as_tensor(x),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_read_only_memory_goes_out_as_a_copy(way):
    skip_if(OLD_TORCH and way.startswith("torch"))
    x = dlbridge.from_dlpack(bytes([1, 2, 3, 4]))
    given = WAYS_OUT[way](x)
    assert probe.bytes_of(given) == [1, 2, 3, 4]
    assert probe.address_of(given) != x.data_ptr()


@pytest.mark.parametrize("way", WAYS_OUT)
def test_writable_memory_is_still_shared(way):
    skip_if(OLD_TORCH and way == "torch.as_tensor")
    x = dlbridge.from_dlpack(mmap.mmap(-1, 4))
    assert probe.address_of(WAYS_OUT[way](x)) == x.data_ptr()


@pytest.mark.parametrize("way", WAYS_OUT)
def test_padded_elements_are_refused(way):
    skip_if(OLD_TORCH and way.startswith("torch"))
    x = dlbridge.from_dlpack(np.array([1, 2, 3, 4], ml_dtypes.float4_e2m1fn))
    with pytest.raises((BufferError, RuntimeError), match=r"as packed|flags would be lost"):
        WAYS_OUT[way](x)


def test_what_cannot_be_copied_for_a_careless_class_is_refused():
    source = Source(device=(CUDA, 0), data=0x1000, flags=READ_ONLY)
    with pytest.raises(BufferError, match="needs writable memory"):
        probe.plain_as(source.capsule(), Careless)


def test_torch_shares_read_only_memory_if_it_is_told_not_to_copy():
    skip_if(OLD_TORCH)
    x = dlbridge.from_dlpack(b"1234")
    assert torch.from_dlpack(x, copy=False).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("flags", [READ_ONLY, PADDED])
def test_the_table_describes_no_tensor_that_has_flags(flags):
    x = dlbridge.from_dlpack(Source(dtype=(17, 4, 1), flags=flags).capsule())
    with pytest.raises(BufferError, match="flags would be lost"):
        handmade.table_of(dlbridge.Tensor).describe(x, handmade.DLTensor())


def test_the_table_shares_read_only_memory_until_tvm_ffi_is_there():
    run_python(
        """
        import ctypes, dlbridge
        from tensors import handmade

        def exported(x):
            out = ctypes.c_void_p()
            handmade.table_of(dlbridge.Tensor).from_object(x, out)
            managed = handmade.Versioned.from_address(out.value)
            return managed.dl.data == x.data_ptr(), managed.flags

        x = dlbridge.from_dlpack(b"1234")
        assert exported(x) == (True, handmade.READ_ONLY)
        import tvm_ffi
        assert exported(x) == (False, handmade.READ_ONLY)
        """,
        env={"PYTHONPATH": str(Path(__file__).parent.parent)},
    )
