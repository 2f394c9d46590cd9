"""Ops on NumPy and other DLPack arrays, and what no framework has a say in."""

import enum
import gc
import sys
import weakref

import array_api_strict
import dlbridge
import dlbridge_probe as probe
import ml_dtypes
import numpy as np
import pytest
from dlbridge import Spec
from op import ops
from op.hosts import floats
from support import run_python
from tensors.handmade import CUDA, StreamProducer

SIDE = 0x5000
X = floats([1, 2, 3])


def test_numpy_allocates_the_output():
    y = ops.double(X)
    assert (type(y), y.flags.owndata, y.flags.writeable) == (np.ndarray, True, True)
    assert y.tolist() == [2, 4, 6]


def test_a_numpy_scalar_is_a_tensor_without_axes():
    assert ops.double(np.float32(2)).tolist() == 4


def test_the_function_sees_aligned_c_order_whatever_comes():
    x = np.arange(12, dtype="f").reshape(3, 4)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), "f", offset=1).reshape(3, 4)
    for view in misaligned, x.T, x[::-1, ::2], np.broadcast_to(x[0], (2, 4)):
        assert ops.row_sums(view).tolist() == view.sum(1).tolist()


def test_a_contiguous_input_is_not_copied():
    seen = []
    dlbridge.op(lambda x, out: seen.append(x.data_ptr()), ops.same)(X)
    assert seen == [X.ctypes.data]


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.complex128, ml_dtypes.bfloat16])
def test_any_dtype(dtype):
    np.testing.assert_array_equal(ops.copy(X.astype(dtype)), X.astype(dtype), strict=True)


def make_mlx(values):
    import mlx.core

    return mlx.core.array(values)


def make_arrow(values):
    import pyarrow

    return pyarrow.array(values)


@pytest.mark.parametrize(
    "make", [array_api_strict.asarray, dlbridge.from_dlpack, make_mlx, make_arrow]
)
def test_other_arrays_answer_in_kind(make):
    x = make(X)
    outputs = ops.product_and_sum(x, x)
    assert [type(y) for y in outputs] == [type(x)] * 2
    assert [np.from_dlpack(dlbridge.from_dlpack(y)).tolist() for y in outputs] == [
        [1, 4, 9],
        [2, 4, 6],
    ]


def test_a_mask_is_not_dropped():
    with pytest.raises(TypeError, match="mask"):
        ops.double(np.ma.masked_array(X, [0, 1, 0]))


def test_out_can_depend_on_attributes():
    def repeat(x, out, times, label=""):
        np.asarray(out)[:] = np.tile(x, times)

    op = dlbridge.op(repeat, lambda label, times: Spec(label.dtype, [label.shape[0] * times]))
    assert [op(X, times=n, label="not for out").size for n in (1, 2, 1)] == [3, 6, 3]


def test_scalars_of_other_classes_become_builtin_ones():
    class Mode(str, enum.Enum):
        FAST = "fast"

    for given, plain in [
        (np.float32(2), 2.0),
        (np.int8(3), 3),
        (np.True_, True),
        (Mode.FAST, "fast"),
    ]:
        assert ops.describe(X, value=given).tolist() == ops.describe(X, value=plain).tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.double(), TypeError, r"double_into\(\) needs a tensor"),
        (lambda: ops.scale(X, 2.0), TypeError, "input 1 must be a tensor, got float; pass scalars"),
        (lambda: ops.double([1.0]), TypeError, "input 0 must be a tensor, got list"),
        (
            lambda: ops.double(X, X),
            TypeError,
            r"double_into\(\): `out` gets .* the op allocates its outputs.* 2 were given",
        ),
        (lambda: ops.product_and_sum(X), TypeError, "`out` gets one Spec per input.* missing 1"),
        (lambda: dlbridge.op(probe.sum_f32, ops.same)(X), TypeError, "got 2; an op passes its"),
        (lambda: ops.double(X, out=X), TypeError, "attribute 'out' must be .* cannot alias"),
        (
            lambda: ops.scale(X, by=[2]),
            TypeError,
            "must be a bool, int, float, str or None, got list",
        ),
        (lambda: ops.scale(X, by=2**63), OverflowError, "must fit a signed 64-bit integer"),
        (lambda: ops.scale(X, times=2), TypeError, "unexpected keyword argument 'times'"),
        (lambda: ops.fail(X), dlbridge.PanicError, "the kernel panicked"),
        (lambda: ops.product_and_sum(X, dlbridge.from_dlpack(X)), TypeError, "cannot mix"),
        (lambda: dlbridge.op(3, ops.same), TypeError, "argument 'fn' must be"),
        (lambda: dlbridge.op(probe.scale_into, Spec("int8")), TypeError, "'out' must be a func"),
        (lambda: dlbridge.op(probe.scale_into, ops.same, 3), TypeError, "'backward' must be call"),
    ],
)
def test_a_wrong_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (lambda x: X, TypeError, "got numpy.ndarray; .* none can alias another tensor"),
        (lambda x: None, TypeError, r"must return a dlbridge.Spec\(dtype, shape\) .* got NoneType"),
        (lambda x: Spec(x.shape, x.dtype), TypeError, "takes the dtype first"),
        (lambda x: (), ValueError, "at least one Spec"),
        (lambda x: Spec(str), TypeError, "must describe tensors"),
        (lambda x: Spec("float32"), ValueError, "must give every size"),
        (lambda x: (x, x), TypeError, "argument 'by' must be"),
        (lambda x: x + 1, TypeError, "unsupported operand"),
    ],
)
def test_a_wrong_out_is_explained(out, error, message):
    with pytest.raises(error, match=message):
        dlbridge.op(probe.scale_into, out)(X)


def test_a_cycle_through_the_function_is_collected():
    class Layer:
        def __init__(self):
            self.op = dlbridge.op(self.fill, ops.same)

        def fill(self, x, out):
            np.asarray(out).fill(7)

    reference = weakref.ref(layer := Layer())
    assert layer.op(X).tolist() == [7, 7, 7]
    del layer
    gc.collect()
    assert reference() is None


def test_outputs_on_a_device_come_from_its_namespace_and_share_its_stream():
    class OnDevice(StreamProducer):
        device, float32 = "its device", "its float32"

        def __array_namespace__(self):
            return self

        def empty(self, shape, dtype, device):
            assert (shape, dtype, device) == ((4,), self.float32, self.device)
            made = OnDevice(SIDE)
            made.source.dl.data = 0x8000_0000
            return made

    launches = []
    dlbridge.register_global_func("op.launch", lambda *it: launches.append(it), override=True)
    op = dlbridge.op(probe.launch_into, ops.same)
    assert type(op(OnDevice(SIDE), launcher="op.launch")) is OnDevice
    assert launches == [(0x7000_0000, 0x8000_0000, 4, 0, SIDE)]
    with pytest.raises(TypeError, match=r"cannot allocate its outputs on cuda:0"):
        op(StreamProducer(SIDE))
    with pytest.raises(ValueError, match="input 0 is on cuda:0, and input 1 on cuda:1"):
        ops.product_and_sum(OnDevice(SIDE), OnDevice(SIDE, (CUDA, 1)))


def test_an_exception_of_a_python_function_comes_back_as_itself():
    raised = KeyboardInterrupt()

    def fn(x, out):
        raise raised

    with pytest.raises(KeyboardInterrupt) as caught:
        dlbridge.op(fn, ops.same)(X)
    assert caught.value is raised


@pytest.mark.parametrize(
    ("framework", "tensor"),
    [("numpy", "numpy.ones(2, 'f')"), ("torch", "torch.ones(2)"), ("jax", "jax.numpy.ones(2)")],
)
def test_an_op_imports_no_other_framework(framework, tensor):
    if framework == "torch" and pytest.importorskip("torch").__version__ < "2.9":
        with pytest.raises(ImportError, match=r"needs torch 2\.9"):
            ops.double(sys.modules["torch"].ones(2))
        return
    run_python(
        f"""
        import sys, dlbridge, dlbridge_probe as probe
        heavy = {{"torch", "torch._dynamo", "jax", "tensorflow"}}
        double = dlbridge.op(probe.double_into, out=lambda x: x)
        assert not (heavy | {{"numpy", "cloudpickle"}}) & sys.modules.keys()
        import {framework}
        assert double({tensor}).tolist() == [2, 2]
        assert heavy & sys.modules.keys() <= {{"{framework}"}}
        """,
        timeout=300,
    )


def test_outputs_start_as_zeros_in_recycled_memory():
    add, x = dlbridge.op(probe.add_into, lambda x: x), np.ones(100, np.float32)
    for _ in range(5):
        assert add(x).tolist() == [1] * 100


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("watched", "plain"),
    [
        ({"requires_grad": True}, {"requires_grad": False, "grad": None}),
        ({"stop_gradient": False}, {"stop_gradient": True, "grad": None}),
        ({"backward": None}, {}),
    ],
)
def test_an_autodiff_that_ops_cannot_reach_is_warned_of(watched, plain):
    class Foreign:
        from_dlpack = staticmethod(np.from_dlpack)

        def __init__(self, marks):
            vars(self).update(marks)

        def __dlpack__(self, **options):
            return np.ones(2, np.float32).__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    with pytest.warns(RuntimeWarning, match=r"double_into\(\) cannot be diff.* for constants"):
        ops.double(Foreign(watched))
    assert ops.double(Foreign(plain)).tolist() == [2, 2]
    assert ops.argmax(Foreign(watched)).item() == 1
