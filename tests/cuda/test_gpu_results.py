"""Results from the frameworks' allocators on a real GPU, and the GPU that is current.

It skips only where there is no GPU. With one, a missing framework is a failure.
"""

import ctypes
import glob
from concurrent.futures import ThreadPoolExecutor

import dlbridge
import dlbridge_probe as probe
import pytest
from libraries.toolchain import ROOT, package, run
from support import run_python

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no NVIDIA GPU")

COUNT = 1 << 20


@pytest.fixture
def torch():
    return __import__("torch")


@pytest.fixture
def cupy():
    return __import__("cupy")


def fill_with_ones(address, stream):
    memset = ctypes.CDLL("libcuda.so.1").cuMemsetD32Async
    memset.argtypes = [ctypes.c_uint64, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p]
    assert memset(address, 0x3F80_0000, COUNT, stream) == 0


def ones_like(x, side=probe):
    return side.Workspace().filled(x, fill_with_ones)


def current_context(*_):
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("is_library", [False, True])
def test_torch_allocates_from_its_cache_on_its_stream(torch, is_library):
    side = dlbridge.load_module(probe.PLUGIN_PATH) if is_library else probe
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(COUNT, device="cuda")
        before = torch.cuda.memory_allocated()
        y = ones_like(x, side)
        assert torch.cuda.memory_allocated() == before + 4 * COUNT
        assert (type(y), y.device, y.sum().item()) == (torch.Tensor, x.device, COUNT)
        assert side.new_empty_elsewhere(x).device == x.device
        del y
        assert torch.cuda.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        side.new_empty(x, "float32", [1 << 45])


def test_an_allocation_can_be_captured_in_a_graph(torch):
    x, graph = torch.zeros(COUNT, device="cuda"), torch.cuda.CUDAGraph()
    ones_like(x)
    with torch.cuda.graph(graph):
        y = ones_like(x)
    y.zero_()
    graph.replay()
    assert y.sum().item() == COUNT


def test_cupy_allocates_from_its_pool_on_its_stream(cupy):
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(COUNT, "f")
        before = pool.used_bytes()
        y = ones_like(x)
        assert pool.used_bytes() == before + 4 * COUNT
        assert (type(y), y.sum().item()) == (cupy.ndarray, COUNT)


def test_recycled_managed_memory_is_cleared(cupy):
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc):
        x = cupy.zeros(COUNT, "f")
        recycled = cupy.ones(COUNT, "f").data.ptr
        y = probe.new_empty(x, "float32", [COUNT])
        assert (y.data.ptr, probe.sum_f32(y)) == (recycled, 0)


def test_jax_allocates_and_waits_for_the_result():
    # In a process of its own, since the other tests keep JAX on the CPU.
    code = """
        import jax
        from test_gpu_results import COUNT, ones_like

        x = jax.numpy.zeros(COUNT)
        y = ones_like(x)
        assert (y.device, y.sum().item(), x.sum().item()) == (x.device, COUNT, 0)
        assert jax.numpy.empty(COUNT).unsafe_buffer_pointer() != y.unsafe_buffer_pointer()
    """
    env = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/tests/cuda"
    done = run_python(code, env=env, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


def test_a_hosted_kernel_allocates_through_the_framework(torch, cupy, tmp_path):
    path, tvm_ffi = tmp_path / "empty_on.so", package("tvm_ffi")
    flags = f"-I{tvm_ffi}/include", f"-L{tvm_ffi}/lib", "-ltvm_ffi"
    run("cc", "-shared", "-fPIC", ROOT / "tests/interop/empty_on.c", "-o", path, *flags)
    empty_on = dlbridge.load_module(path).empty_on
    for x, in_use in (
        (torch.ones(1, device="cuda"), torch.cuda.memory_allocated),
        (cupy.ones(1), cupy.get_default_memory_pool().used_bytes),
    ):
        before = in_use()
        y = empty_on(dlbridge.Device("cuda:0"), x)
        assert (type(y), y.device, tuple(y.shape)) == (type(x), x.device, (4,))
        assert in_use() > before


def test_a_new_thread_has_the_gpu_for_the_call_alone(torch):
    def contexts():
        return current_context(), probe.apply(current_context, x), current_context()

    x = dlbridge.from_dlpack(torch.ones(1, device="cuda"))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contexts).result() == (None, current_context(), None)


def test_a_second_gpu_is_current_for_the_call_alone(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    x = torch.zeros(COUNT, device="cuda:1")
    assert probe.apply(lambda _: torch.cuda.current_device(), x) == 1
    y = ones_like(x)
    assert (y.device, y.sum().item()) == (x.device, COUNT)
    with pytest.raises(ZeroDivisionError):
        probe.apply(lambda _: 1 / 0, x)
    assert torch.cuda.current_device() == 0
