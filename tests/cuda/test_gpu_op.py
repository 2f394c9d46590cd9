"""Ops on real GPUs, with torch, CuPy and JAX. The kernel is CUDA, which Rust launches.

It skips only where there is no GPU. With one, a missing framework or nvcc is a failure.
"""

import glob
import subprocess

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no NVIDIA GPU")

KERNEL = """
#include <cstddef>

// It starts late, so that a reader on another stream would come first.
__global__ void twice(const float *x, float *out, size_t count) {
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) out[i] = 2 * x[i];
}

extern "C" int launch(const float *x, float *out, size_t count, cudaStream_t stream) {
  twice<<<1, 1024, 0, stream>>>(x, out, count);
  return cudaGetLastError();
}
"""

START = """
import ctypes, os, dlbridge, dlbridge_probe as probe

COUNT = 1 << 20
launch = ctypes.CDLL(os.environ["KERNEL"]).launch
launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
launches = []

@dlbridge.register_global_func("twice")
def twice(x, out, count, device, stream):
    launches.append(dict(x=x, out=out, device=device, stream=stream))
    assert probe.stream_on(f"cuda:{device}") == stream
    assert launch(x, out, count, stream) == 0

op = dlbridge.op(
    probe.launch_into, lambda x: x, lambda inputs, y, grad, launcher: (op(grad, launcher=launcher),)
)

def double(x):
    return op(x, launcher="twice")

def message_of(f):
    try:
        f()
    except Exception as error:
        return str(error)
    raise AssertionError("it did not fail")
"""


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Runs code in a process of its own, since the other tests keep JAX on the CPU."""
    source = tmp_path_factory.mktemp("kernel") / "twice.cu"
    source.write_text(KERNEL)
    library = source.with_suffix(".so")
    options = "-shared", "-arch=native", "-Xcompiler", "-fPIC"
    subprocess.run(["nvcc", *options, source, "-o", library], check=True)
    env = {
        "KERNEL": str(library),
        "JAX_PLATFORMS": "cuda,cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def run(code):
        done = run_python(f"{START}\nif True:{code}", env=env, timeout=300, check=False)
        assert done.returncode == 0, done.stderr

    return run


def test_torch_eagerly_on_its_current_stream(on_gpu):
    on_gpu("""
        import torch

        x = torch.ones(COUNT, device="cuda")
        y = double(x)
        assert launches == [dict(x=x.data_ptr(), out=y.data_ptr(), device=0, stream=0)]
        assert (y.device, y.sum().item()) == (x.device, 2 * COUNT)

        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            x.fill_(3)
            assert double(x).sum().item() == 6 * COUNT
            weight = torch.arange(6.0, device="cuda").reshape(2, 3).requires_grad_()
            y = double(weight.t())
            y.sum().backward()
            assert torch.equal(y, 2 * weight.t()) and weight.grad.tolist() == [[2] * 3] * 2
        assert [it["stream"] for it in launches[1:]] == [side.cuda_stream] * 3

        both = dlbridge.op(probe.product_and_sum_into, lambda x, y: (x, y))
        assert "cannot mix devices" in message_of(lambda: both(x, x.cpu()))
        assert "on the CPU, got" in message_of(lambda: both(x, x))
    """)


def test_torch_compiled_mapped_and_captured(on_gpu):
    on_gpu("""
        import torch

        compiled = torch.compile(lambda x: double(x + 1).sin(), fullgraph=True, dynamic=True)
        for size in 5, 9:
            x = torch.rand(size, device="cuda", requires_grad=True)
            y = compiled(x)
            torch.testing.assert_close(y, (2 * x + 2).sin())
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * (2 * x + 2).cos())
        x = torch.rand(3, 4, device="cuda")
        assert torch.equal(torch.vmap(double, 1, 1)(x), 2 * x)

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = double(x)
        x.fill_(5)
        graph.replay()
        assert y.tolist() == [[10] * 4] * 3
    """)


def test_cupy_on_its_current_stream(on_gpu):
    on_gpu("""
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as side:
            x = cupy.arange(6, dtype="f").reshape(2, 3)
            y = double(x)
            assert launches == [dict(x=x.data.ptr, out=y.data.ptr, device=0, stream=side.ptr)]
            assert (type(y), y.tolist()) == (cupy.ndarray, (2 * x).tolist())
            assert double(x.T).tolist() == (2 * x.T).tolist()
    """)


def test_jax_on_xlas_stream(on_gpu):
    on_gpu("""
        import jax, jax.numpy as jnp

        x = jnp.ones(COUNT)
        y = double(x).block_until_ready()
        [seen] = launches
        assert (seen["x"], seen["out"]) == (x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer())
        assert seen["device"] == 0 and seen["stream"] != 0
        assert (y.device, y.mean().item()) == (x.device, 2)

        @jax.jit
        def loop(x):
            return jax.lax.scan(lambda x, _: (double(x + 1), None), x, length=4)[0]

        assert [loop(x * n).mean().item() for n in (1, 2, 3)] == [46, 62, 78]
        assert jax.grad(lambda x: loop(x).sum())(x).mean().item() == 16
        assert jax.vmap(double)(jnp.eye(2)).tolist() == [[2, 0], [0, 2]]

        fail = jax.jit(lambda x: dlbridge.op(probe.fail_into, lambda x: x)(x, code=11))
        assert "OUT_OF_RANGE" in message_of(lambda: fail(x).block_until_ready())
        on_host = dlbridge.op(probe.double_into, lambda x: x)
        assert "on the CPU, got" in message_of(lambda: on_host(x).block_until_ready())
        assert on_host(jax.device_put(x, jax.devices("cpu")[0])).mean().item() == 2
    """)


def test_xla_replays_a_capturable_op_and_calls_any_other(on_gpu):
    on_gpu("""
        os.environ["XLA_FLAGS"] = (
            "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
        )
        import jax, jax.numpy as jnp

        def launches_of(op):
            program = jax.jit(lambda x: op(x + 1, launcher="twice") + 1, donate_argnums=0)
            x = jnp.zeros(COUNT)
            launches.clear()
            for _ in range(12):
                x = program(x).block_until_ready()
            assert x.mean().item() == 3 * (2**12 - 1)
            return len(launches)

        assert launches_of(op) == 12
        assert launches_of(dlbridge.op(probe.captured_into, lambda x: x)) < 12
    """)
