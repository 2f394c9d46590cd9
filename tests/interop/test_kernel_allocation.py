"""A hosted kernel's `TVMFFIEnvTensorAlloc` reaches the framework of the call's tensors."""

import ctypes
import glob

import dlbridge
import dlbridge_probe as probe
import pytest
from interop.peer import LIBRARIES, RUNTIME
from libraries.toolchain import ROOT, run
from tensors.handmade import CUDA, OPENCL, Pool, Producer, Source, table_class, table_of

GPU = dlbridge.Device("cuda:1")

pytestmark = pytest.mark.skipif(
    bool(glob.glob("/dev/nvidia[0-9]*")), reason="a real driver would follow the made-up streams"
)


@pytest.fixture(scope="module")
def empty_on(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("kernel") / "empty_on.so", "tests/interop/empty_on.c"
    flags = "-shared", "-fPIC", f"-I{LIBRARIES.parent}/include", f"-L{LIBRARIES}", "-ltvm_ffi"
    run("cc", ROOT / source, "-o", path, *flags)
    return dlbridge.load_module(path).empty_on


def pooled(pool, device=(CUDA, 1)):
    return table_class(stream=0x5000, allocate=pool)(Source(device=device))


def test_each_device_has_the_allocator_of_its_first_tensor(empty_on):
    first, second, other = Pool(), Pool(), Pool()
    tensors = pooled(other, (OPENCL, 0)), [pooled(first)], pooled(second)
    result = empty_on(GPU, *tensors)
    assert (result.device, result.data_ptr()) == (GPU, first.made[0].address)
    assert probe.streams_of(result) == [(0x5000, 0x5000)]
    assert empty_on(dlbridge.Device("opencl"), *tensors).data_ptr() == other.made[0].address
    assert memoryview(empty_on(dlbridge.Device("cpu"), *tensors)).tolist() == [0] * 4
    del result
    assert [made.counts for made in first.made + second.made + other.made] == [(1, 1)] * 2


def test_it_is_lent_on_any_thread_and_only_for_the_call(empty_on):
    pool = Pool()
    x = dlbridge.from_dlpack(pooled(pool))
    assert dlbridge.Executor().submit(empty_on, GPU, x).result().data_ptr() == pool.made[0].address
    assert probe.apply(empty_on, GPU, x).data_ptr() == pool.made[1].address
    for arguments in (GPU,), (dlbridge.Device("cuda:2"), x):
        with pytest.raises(RuntimeError, match="lends no allocator for tensors on cuda"):
            empty_on(*arguments)


def test_the_allocators_error_is_the_kernels(empty_on):
    def exhausted(*_):
        raise MemoryError("the pool is empty")

    with pytest.raises(MemoryError, match="the pool is empty"):
        empty_on(GPU, pooled(exhausted))


def test_an_allocator_that_was_set_before_serves_the_rest_and_is_restored(empty_on):
    outer, inner, before, after = Pool(), Pool(), ctypes.c_void_p(), ctypes.c_void_p()
    allocator = ctypes.cast(table_of(table_class(allocate=outer)).allocate, ctypes.c_void_p)
    RUNTIME.TVMFFIEnvSetDLPackManagedTensorAllocator(allocator, 0, ctypes.byref(before))
    try:
        assert empty_on(GPU, Producer(Source(device=(CUDA, 1)))).data_ptr() == outer.made[0].address
        assert empty_on(GPU, pooled(inner)).data_ptr() == inner.made[0].address
    finally:
        RUNTIME.TVMFFIEnvSetDLPackManagedTensorAllocator(before, 0, ctypes.byref(after))
    assert after.value == allocator.value
