"""Functions that are generic over dtypes, and named axes, in an extension and a plain library."""

import json
import pydoc

import dlbridge
import dlbridge_probe
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dlbridge import _native
from dlbridge._cli import main
from numpy.testing import assert_allclose
from tensors.kinds import OLD_NUMPY, skip_if

plugin = dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)


@pytest.fixture(params=[dlbridge_probe, plugin], ids=["extension", "library"])
def probe(request):
    return request.param


def message_of(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("make", [np.asarray, np.asfortranarray, torch.from_numpy])
def test_each_dtype_is_computed_in_its_own_precision(probe, dtype, make):
    a, b = (np.random.default_rng(n).normal(size=(n, 3)).astype(dtype) for n in (4, 5))
    expected = np.linalg.norm(a[:, None] - b, axis=-1)
    result, out = probe.cdist(make(a), make(b)), make(np.zeros((4, 5), dtype))
    probe.cdist_into(out=out, b=make(b), a=make(a))
    assert type(result) is type(out)
    for distances in map(np.asarray, (result, out)):
        assert distances.dtype == dtype
        assert_allclose(distances, expected, rtol=8 * np.finfo(dtype).eps)


def test_a_generic_function_is_an_op(probe):
    op = dlbridge.op(
        probe.cdist_into, out=lambda a, b: dlbridge.Spec(a.dtype, (a.shape[0], b.shape[0]))
    )
    assert op(jnp.zeros((1, 4)), jnp.ones((2, 4))).tolist() == [[2, 2]]
    assert op(torch.zeros(1, 4).double(), torch.ones(1, 4).double()).dtype == torch.float64


def test_a_wrong_dtype_names_the_argument_and_the_dtypes(probe):
    def refusal(a, b):
        return message_of(TypeError, probe.cdist, a, b).removeprefix("cdist(): argument ")

    a, listed = ones(2, 3), "must be a tensor of float32 or float64, got"
    kind = "numpy.ndarray" if probe is dlbridge_probe else "tensor"
    assert refusal(ones(2, dtype="i8"), a) == f"'a' {listed} {kind} int64[2]; convert it first"
    assert refusal(a, ones(2, dtype="f2")) == f"'b' {listed} {kind} float16[2]; convert it first"
    assert message_of(TypeError, probe.cdist_into, a, a, np.ones((2, 2))).endswith(
        "float64[2, 2]; allocate it that way"
    )
    assert refusal(None, a).startswith(f"'a' {listed} None")
    assert refusal(a, ones(2, 3, dtype="f8")) == (
        f"'b' must be a tensor of float32, to match 'a', got {kind} float64[2, 3]; convert it first"
    )
    assert refusal(ones(2, 3, dtype="f8"), ones(3, dtype="f8")).startswith(
        "'b' must be a 2-d float64 tensor on the CPU, got "
    )


def test_the_views_of_a_generic_function_obey_the_aliasing_rule(probe):
    a = ones(2, 2)
    assert "'out' is to be written but overlaps" in message_of(
        ValueError, probe.cdist_into, a, a, a
    )
    frozen = np.broadcast_to(ones(2, 2), (2, 2))
    assert "pass a writable tensor" in message_of(TypeError, probe.cdist_into, a, a, frozen)
    probe.cdist_into(a, a, ones(2, 2))


class Counted:
    """A tensor that counts its exports."""

    def __init__(self, array):
        self.array, self.exports = array, 0

    def __dlpack__(self, **options):
        self.exports += 1
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_choosing_the_dtype_reads_no_argument_twice(probe, dtype):
    skip_if(OLD_NUMPY)  # it refuses `max_version`, and so is asked a second time

    def calls(make):
        def x(*shape):
            return make(ones(*shape, dtype=dtype))

        yield probe.cdist(x(2, 3), x(2, 3))
        yield probe.dtype_of_views(None, x(1), [x(1), x(1)], x(1), _pair=(x(1), x(1)))
        yield probe.dtype_of_views(_list=[x(1)])
        yield probe.dtype_of_converted(x(1), x(1))[0]

    counted = []
    for make in (
        lambda array: array.__dlpack__(),
        lambda array: dlbridge.move(dlbridge.from_dlpack(array)),
        lambda array: counted.append(Counted(array)) or counted[-1],
    ):
        assert {str(result.dtype) for result in calls(make)} == {np.dtype(dtype).name}
    assert {it.exports for it in counted} == {1}


def test_the_first_view_that_is_there_decides(probe):
    short = ones(1, dtype="i2")
    for args, kwargs in [
        ((None, short), {}),
        ((None, None, [short]), {}),
        ((None, None, [], short), {}),
        ((), {"_pair": [short, short]}),
    ]:
        assert probe.dtype_of_views(*args, **kwargs).dtype == "int16"
    assert str(probe.dtype_of_views(None, None, []).dtype) == "float64"


def test_an_element_at_fault_is_named(probe):
    def refusal(*args):
        return message_of(TypeError, probe.dtype_of_views, None, None, *args).partition(": ")[2]

    assert refusal([ones(1), ones(1, dtype="f8")]).startswith(
        "argument '_list'[1] must be a tensor of float32, to match '_list', got tensor float64[1]"
    )
    assert refusal([], ones(1), "text").startswith(
        "argument '_rest'[1] must be a tensor of int16, float32 or float64, got str"
    )
    assert refusal([ones(1), ones(1, 1)]).startswith("argument '_list'[1] must be a 1-d float32")


def test_results_have_the_class_of_the_first_tensor_even_if_it_is_not_generic(probe):
    assert type(probe.dtype_of_views(torch.ones(1).byte(), ones(1))) is torch.Tensor


@pytest.mark.parametrize(
    ("a", "b", "like", "chosen"),
    [
        ("f4", "f4", None, "f4"),
        ("f4", "f8", None, "f8"),
        ("f8", "f4", None, "f8"),
        ("f4", "i4", None, "f8"),
        ("f8", "f8", "f4", "f4"),
    ],
)
def test_converted_keeps_a_common_dtype_and_yields_to_a_view(probe, a, b, like, chosen):
    tensors = [dtype and ones(2, dtype=dtype) for dtype in (a, b, like)]
    copies = probe.dtype_of_converted(*tensors)
    assert [(copy.dtype, copy.tolist()) for copy in copies] == [(chosen, [1, 1])] * 2


@pytest.mark.parametrize("index", ["i4", "u8"])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_two_type_parameters_and_a_scalar(probe, index, dtype):
    at, x = np.array([1, 7], index), np.array([4, 5], dtype)
    assert probe.gather(at, x).tolist() == [5, 0]
    filled = probe.gather(at, x, fill=9)
    assert (filled.tolist(), filled.dtype) == ([5, 9], dtype)


def test_a_scalar_is_read_as_the_chosen_type(probe):
    at = np.array([7], "i4")
    assert probe.gather(at, ones(1, dtype="f8"), 300.5).tolist() == [300.5]
    refusal = message_of(OverflowError, probe.gather, at, ones(1, dtype="u1"), 300)
    assert refusal.startswith("gather(): argument 'fill' is out of the range of u8")


def test_an_element_type_may_be_made_from_the_type_parameter(probe):
    z = np.array([3 + 4j], "c8")
    assert (
        probe.magnitudes_into(z, ones(1)) == probe.magnitudes_into(z.astype("c16"), np.ones(1)) == 5
    )
    assert "complex64 or complex128" in message_of(
        TypeError, probe.magnitudes_into, ones(1), ones(1)
    )
    assert "of float32, to match 'z'" in message_of(TypeError, probe.magnitudes_into, z, np.ones(1))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_methods_and_constructors(probe, dtype):
    scaler, out = probe.Scaler(np.full(1, 3, dtype)), ones(2, 1, dtype=dtype)
    scaler.scale_into(ones(2, 1, dtype=dtype), out)
    assert out.tolist() == [[3], [3]]
    assert message_of(ValueError, scaler.scale_into, ones(2, dtype=dtype), out) == (
        "Scaler.scale_into(): the shape of 'out' is [2, 1], but s is [2] (the shape of 'x')"
    )
    assert message_of(ValueError, probe.Scaler, ones(2, dtype=dtype)) == (
        "Scaler(): axis 0 of 'factor' is 2, but must be 1"
    )


def test_named_axes_are_checked_before_the_body_runs(probe):
    assert message_of(ValueError, probe.cdist, ones(4, 3), ones(5, 2)) == (
        "cdist(): axis 1 of 'b' is 2, but d is 3 (axis 1 of 'a')"
    )
    out = ones(4, 6)
    assert message_of(ValueError, probe.cdist_into, ones(4, 3), ones(5, 3), out) == (
        "cdist_into(): axis 1 of 'out' is 6, but n is 5 (axis 0 of 'b')"
    )
    assert (out == 1).all()
    assert probe.cdist(ones(0, 3), ones(2, 3)).shape == (0, 2)
    assert "but d is 0" in message_of(ValueError, probe.cdist, ones(2, 0), ones(2, 3))


def test_every_type_of_tensor_parameter_takes_a_shape(probe):
    def refusal(*args, kind=ValueError, **kwargs):
        return message_of(kind, probe.count_points, *args, **kwargs).removeprefix(
            "count_points(): "
        )

    points, square = ones(2, 3), np.eye(2)
    assert probe.count_points(points, ones(2, 9), np.ones(2), square, square, _scalar=ones()) == 2
    assert probe.count_points(points, points, None) == 2
    assert refusal(ones(2, 4), points) == "axis 1 of 'points' is 4, but must be 3"
    first = "but n is 2 (axis 0 of 'points')"
    assert refusal(points, ones(1, 3)) == f"axis 0 of '_colours' is 1, {first}"
    assert refusal(points, points, np.ones(3)) == f"axis 0 of '_weights' is 3, {first}"
    first = "but k is 2 (axis 0 of '_squares'[0])"
    assert refusal(points, points, None, np.eye(2, 3)) == f"axis 1 of '_squares'[0] is 3, {first}"
    assert (
        refusal(points, points, None, square, np.eye(3)) == f"axis 0 of '_squares'[1] is 3, {first}"
    )
    assert refusal(ones(3), points, kind=TypeError) == (
        "argument 'points' must have the shape (n, 3), got [3]"
    )
    assert refusal(points, points, _scalar=ones(1), kind=TypeError) == (
        "argument '_scalar' must have the shape (), got [1]"
    )


def test_a_run_of_leading_axes(probe):
    def refusal(*shapes, kind=ValueError):
        return message_of(kind, probe.same_batch, *(ones(*it) for it in shapes)).partition(": ")[2]

    for batch in (), (5,), (5, 0, 6):
        probe.same_batch(ones(*batch, 3), ones(*batch, 2), ones(*batch), ones(7, 3))
    first = "but s is [5, 6] (the leading shape of '_x')"
    assert refusal((5, 6, 3), (5, 2), (), ()) == f"the leading shape of '_y' is [5], {first}"
    assert refusal((5, 6, 3), (5, 6, 2), (6, 5), ()) == f"the shape of '_mask' is [6, 5], {first}"
    assert refusal((5, 3), (5, 2), (5,), (1, 1, 4)) == (
        "axis 2 of '_other' is 4, but d is 3 (axis 1 of '_x')"
    )
    assert refusal((), (), (), (), kind=TypeError) == (
        "argument '_x' must have the shape (..s, d), got []"
    )


def test_usize_and_isize_are_elements(probe):
    order = probe.argsort(np.array([2.0, 0.0, 1.0]))
    assert (order.dtype, order.tolist()) == (np.uintp, [1, 2, 0])
    assert tuple(probe.sum_offsets(np.array([-5, 2], np.intp), np.array([3, 4], "i1"))) == (-3, 7)
    assert "does not fit uint64" in message_of(
        ValueError, probe.sum_offsets, np.array([0]), np.array([-1])
    )


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_vector_of_bool_becomes_a_mask(probe, make):
    for mask in map(np.asarray, probe.is_positive(make(np.array([[1.0, -1.0], [0.0, 2.0]])))):
        assert (mask.dtype, mask.tolist()) == (bool, [[True, False], [False, True]])
        mask.view("u1")[0] = 7
        flags = list(probe.flags_of(mask, False))
        assert flags == [True, True, False, True, False]
        assert {type(flag) for flag in flags} == {bool}


def test_help_has_the_shapes_and_dtypes(probe):
    assert probe.cdist.__doc__.splitlines()[1:] == [
        "",
        "Shapes: a (m, d), b (n, d)",
        "Generic over float32 | float64: a, b",
    ]
    assert "Generic over int32 | uint64: at" in probe.gather.__doc__
    text = pydoc.render_doc(probe.Scaler)
    assert "Shapes: factor (1)" in text
    assert "Shapes: x (..s), out (..s)" in text


def test_programs_can_read_the_shapes_and_dtypes(probe):
    def facts(hint):
        return {key: items for key, *items in list(hint)[2:]}

    _, _, z, out = _native.hints_of(probe.magnitudes_into)
    assert facts(z) == {"dtypes": ["complex64", "complex128"], "shape": ["n"]}
    assert facts(out) == {"dtypes": ["float32", "float64"], "shape": ["n"], "writable": []}
    _, _, at, x, _ = _native.hints_of(probe.gather)
    assert facts(at) == {"dtypes": ["int32", "uint64"] * 2}
    assert facts(x) == {"dtypes": ["uint8", "uint8", "float64", "float64"]}
    assert facts(_native.hints_of(probe.same_batch)[3]) == {"shape": ["..s", "2"]}


def test_inspect_and_stubs_have_the_shapes_and_dtypes(capsys):
    assert main(["inspect", dlbridge_probe.PLUGIN_PATH]) == 0
    lines = capsys.readouterr().out.splitlines()
    tensor = "2-d float32 or float64 tensor of shape"
    assert f"cdist(a: {tensor} (m, d), b: {tensor} (n, d)) -> tensor" in lines
    assert any("_squares: float64 tensor of shape (k, k)" in line for line in lines)
    assert any("fill: Any = ...) -> tensor" in line for line in lines)
    assert main(["stubs", "dlbridge_probe._probe", "-o", "-"]) == 0
    assert f'out: Annotated[_AnyTensor, "writable {tensor} (m, n)"]' in capsys.readouterr().out


def test_tvm_ffi_calls_a_generic_function_and_reads_its_schema():
    tvm_ffi = pytest.importorskip("tvm_ffi")
    library, out = tvm_ffi.load_module(dlbridge_probe.PLUGIN_PATH), np.zeros((1, 1))
    library.cdist_into(np.zeros((1, 4)), np.ones((1, 4)), out)
    assert out.tolist() == [[2]]
    schema = json.loads(library.get_function_metadata("cdist")["type_schema"])
    assert schema["args"] == [{"type": "ffi.Tensor"}] * 3
