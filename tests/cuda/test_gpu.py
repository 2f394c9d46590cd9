"""Real GPUs, with torch, CuPy and JAX.

It skips only where there is no GPU. With one, a missing framework is a failure.
"""

import ctypes
import glob

import dlbridge
import dlbridge_probe as probe
import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no NVIDIA GPU")

COUNT = 1 << 20
CYCLES = 500_000_000
"""Long enough for a reader that does not wait to come first."""


@pytest.fixture
def torch():
    import torch

    assert torch.cuda.is_available()
    yield torch
    torch.cuda.synchronize()


@pytest.fixture
def cupy():
    import cupy

    return cupy


def fill_late(torch, stream):
    """A tensor that holds zeros now, and ones once `stream` gets that far."""
    x = torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
        x.fill_(1)
    return x


def launch_fill(x):
    """What a kernel's author does: queues work on the address and stream that Rust saw."""
    address, _, stream = probe.cuda_view(x)
    memset = ctypes.CDLL("libcuda.so.1").cuMemsetD32Async
    memset.argtypes = [ctypes.c_uint64, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p]
    one = 0x3F80_0000
    assert memset(address, one, x.numel(), stream) == 0


def test_torch_passes_through_with_its_current_stream(torch):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    assert probe.cuda_view(x) == (x.data_ptr(), 0, 0)
    with torch.cuda.stream(side):
        assert probe.cuda_view(x) == (x.data_ptr(), 0, side.cuda_stream)
    assert (probe.stream_on("cuda:0"), probe.echo(x) is x) == (0, True)


def test_cupy_passes_through_with_its_current_stream(cupy):
    x = cupy.ones(4, "f")
    assert probe.cuda_view(x) == (x.data.ptr, 0, 0)
    with cupy.cuda.Stream(non_blocking=True) as side:
        assert probe.cuda_view(x) == (x.data.ptr, 0, side.ptr)


def test_host_access_is_an_error_unless_the_memory_is_pinned(torch):
    with pytest.raises(TypeError, match=r"on the CPU, got .* on cuda:0"):
        probe.sum_f32(torch.ones(4, device="cuda"))
    assert probe.sum_f32(torch.ones(4).pin_memory()) == 4


def test_hidden_state_is_refused_on_the_gpu_too(torch):
    with pytest.raises(ValueError, match="requires grad"):
        probe.cuda_view(torch.ones(4, device="cuda", requires_grad=True))
    with pytest.raises(ValueError, match="resolve_neg"):
        probe.cuda_view(torch.tensor([1j], device="cuda").conj().imag)


def test_cupy_waits_for_a_torch_side_stream(torch, cupy):
    side = torch.cuda.Stream()
    cupy.ones(COUNT, "f").sum().item()  # Compiles the kernel, which would hide a race.
    x = fill_late(torch, side)
    with torch.cuda.stream(side):
        held = dlbridge.from_dlpack(x)
    with cupy.cuda.Stream(non_blocking=True):
        result = probe.plain_as(held, cupy.ndarray)
        assert (result.data.ptr, result.sum().item()) == (x.data_ptr(), COUNT)


def test_torch_waits_for_a_cupy_side_stream(torch, cupy):
    side = torch.cuda.Stream()
    x = cupy.from_dlpack(fill_late(torch, side))
    with cupy.cuda.ExternalStream(side.cuda_stream):
        held = dlbridge.from_dlpack(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = probe.plain_as(held, torch.Tensor)
        assert (result.data_ptr(), result.sum().item()) == (x.data.ptr, COUNT)


def test_work_on_the_calls_stream_follows_the_producers(torch):
    side = torch.cuda.Stream()
    x = fill_late(torch, side)
    with torch.cuda.stream(side):
        x.fill_(2)
        launch_fill(x)
        assert x.sum().item() == COUNT


def test_a_call_can_be_captured_in_a_graph(torch):
    x, graph = torch.zeros(COUNT, device="cuda"), torch.cuda.CUDAGraph()
    probe.cuda_view(x)
    with torch.cuda.graph(graph):
        launch_fill(x)
        doubled = probe.plain_as(dlbridge.from_dlpack(x), torch.Tensor) * 2
    assert x.sum().item() == 0
    graph.replay()
    assert doubled.sum().item() == 2 * COUNT


def test_jax_in_and_out():
    # In a process of its own, since the other tests keep JAX on the CPU.
    code = """
        import cupy, dlbridge, dlbridge_probe as probe, jax

        x = jax.numpy.arange(4.0) * 2
        assert probe.cuda_view(x)[:2] == (x.unsafe_buffer_pointer(), 0)
        assert dlbridge.from_dlpack(x).read_only and probe.echo(x) is x
        assert probe.plain_as(x, cupy.ndarray).tolist() == [0, 2, 4, 6]
        with cupy.cuda.Stream(non_blocking=True):
            y = cupy.arange(4, dtype="f") + 1
            result = probe.plain_as(y, jax.Array)
        assert (result.unsafe_buffer_pointer(), result.tolist()) == (y.data.ptr, [1, 2, 3, 4])
    """
    env = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = run_python(code, env=env, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
