"""Real GPUs, with torch, CuPy and JAX.

It skips only where there is no GPU. With one, a missing framework is a failure.
"""

import ctypes
import glob
import sys
import types
from concurrent.futures import ThreadPoolExecutor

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


def test_held_memory_outlives_its_tensor_and_cannot_be_resized(torch):
    x = torch.ones(COUNT, device="cuda")
    held, storage = dlbridge.from_dlpack(x), x.untyped_storage()
    with pytest.raises(RuntimeError, match="not resizable"):
        storage.resize_(0)
    x.record_stream(torch.cuda.Stream())
    x.data = torch.zeros(1, device="cuda")
    assert torch.from_dlpack(held).sum() == COUNT
    del held
    assert storage.resize_(0).nbytes() == 0


def test_a_callback_cannot_free_the_memory_of_an_argument(torch):
    x = torch.ones(COUNT, device="cuda")
    allocated = [torch.cuda.memory_allocated()]

    def replace():
        x.set_()
        allocated.append(torch.cuda.memory_allocated())

    probe.stream_around(x, replace)
    before, during = allocated
    assert during == before == torch.cuda.memory_allocated() + 4 * COUNT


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


def late_ones(torch, x):
    """A callback that slowly fills torch's `x` with ones, on the stream of the call it is in."""

    def fill(*_):
        with torch.cuda.stream(torch.cuda.ExternalStream(probe.stream_on("cuda:0"))):
            torch.cuda._sleep(CYCLES)
            x.detach().fill_(1)

    # The first use of a kernel loads it, which waits for the GPU and would hide a race.
    torch.cuda._sleep(1)
    x.detach().fill_(0).sum().item()
    return fill


@pytest.mark.parametrize("kind", ["tensor", "parameter", "stored"])
def test_a_later_arguments_stream_waits_for_the_call(torch, cupy, kind):
    x = torch.zeros(COUNT, device="cuda", requires_grad=kind == "parameter")
    fill, first = late_ones(torch, x), cupy.ones(1, "f")
    with torch.no_grad(), cupy.cuda.Stream(non_blocking=True):
        probe.apply(fill, first, dlbridge.from_dlpack(x) if kind == "stored" else x)
        assert x.sum().item() == COUNT


def test_managed_memory_shares_the_calls_stream(torch, cupy):
    managed = cupy.ndarray(4, "f", cupy.cuda.malloc_managed(16))
    assert str(dlbridge.from_dlpack(managed).device) == "cuda_managed:0"
    with torch.cuda.stream(side := torch.cuda.Stream()):
        streams = probe.streams_of(torch.ones(4, device="cuda"), managed)
    assert streams == [(side.cuda_stream, side.cuda_stream)] * 2


def test_another_threads_per_thread_stream_is_waited_for(torch, cupy):
    def total():
        with cupy.cuda.Stream.ptds:
            return cupy.from_dlpack(held).sum().item()

    x = cupy.zeros(COUNT, "f")
    x.fill(0)
    x.sum().item()
    with ThreadPoolExecutor(1) as pool, cupy.cuda.Stream.ptds:
        held = dlbridge.from_dlpack(x)
        # The thread's first allocation would wait for the GPU.
        assert pool.submit(total).result() == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            torch.cuda._sleep(CYCLES)
        x.fill(1)
        assert pool.submit(total).result() == COUNT


def test_the_per_thread_stream_can_be_captured(cupy):
    x = cupy.zeros(4, "f")
    x += 0
    with cupy.cuda.Stream.ptds as stream:
        stream.begin_capture()
        shared = cupy.from_dlpack(dlbridge.from_dlpack(x))
        shared += 1
        stream.end_capture().launch()
        assert x.tolist() == [1] * 4


def test_cupy_gets_a_copy_of_read_only_memory(cupy):
    x = cupy.ones(4, "f")
    alias = probe.read_only_alias(x)
    alias += 1
    assert (x.tolist(), alias.tolist()) == ([1] * 4, [2] * 4)
    assert probe.plain_as(dlbridge.from_dlpack(x), cupy.ndarray).data.ptr == x.data.ptr


def test_a_torch_without_the_exchange_table_tells_its_stream():
    code = """
        import dlbridge_probe as probe, torch

        del torch.Tensor.__dlpack_c_exchange_api__
        x, side = torch.ones(4, device="cuda", requires_grad=True), torch.cuda.Stream()
        with torch.no_grad(), torch.cuda.stream(side):
            assert probe.cuda_view(x) == (x.data_ptr(), 0, side.cuda_stream)
        assert probe.cuda_view(x.detach())[2] == 0
    """
    done = run_python(code, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


def test_a_tensor_is_complete_when_tensorflow_gets_it(torch, monkeypatch):
    side, tf = torch.cuda.Stream(), types.ModuleType("tensorflow")
    # Only TensorFlow's entry point is needed, and it would claim the GPU's memory.
    tf.Tensor = type("Tensor", (), {"__module__": "tensorflow"})
    dlpack = types.SimpleNamespace(from_dlpack=lambda capsule: side.query())
    tf.experimental = types.SimpleNamespace(dlpack=dlpack)
    monkeypatch.setitem(sys.modules, "tensorflow", tf)
    x = fill_late(torch, side)
    with torch.cuda.stream(side):
        held = dlbridge.from_dlpack(x)
    assert (side.query(), probe.plain_as(held, tf.Tensor)) == (False, True)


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
