"""What an op does alike in torch, JAX and TensorFlow."""

import gc
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from dlbridge import Spec
from libraries.toolchain import c_library, package
from op import ops
from op.hosts import HOSTS, floats

pytestmark = pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.name)


@pytest.fixture(params=["eager", "compiled"])
def staged(request, host):
    return host.compiled if request.param == "compiled" else lambda f: f


@pytest.fixture
def x(host):
    return host.tensor(floats([1, 2, 3]))


def listed(host, tensor):
    return host.array(tensor).tolist()


def test_a_call_answers_in_kind(host, staged, x):
    y = staged(lambda x: ops.double(x))(x)
    assert (type(y), listed(host, y), listed(host, x)) == (type(x), [2, 4, 6], [1, 2, 3])


def test_outputs_start_as_zeros_in_recycled_memory(host, staged):
    add, x = dlbridge.op(probe.add_into, lambda x: x), host.tensor(floats([1] * 100))
    f = staged(lambda x: add(add(add(x) + 1) + 1))
    for _ in range(5):
        assert listed(host, f(x)) == [3] * 100


def test_several_outputs_and_one_buffer_for_several_inputs(host, staged, x):
    outputs = staged(lambda x: ops.product_and_sum(x, x))(x)
    assert type(outputs) is tuple
    assert [listed(host, y) for y in outputs] == [[1, 4, 9], [2, 4, 6]]


def test_a_tuple_of_one_spec_gives_a_tuple(host, staged, x):
    op = dlbridge.op(probe.scale_into, lambda x: (x,), lambda inputs, ys, grads: (2 * grads[0],))
    [y] = staged(lambda x: op(x))(x)
    assert listed(host, y) == [2, 4, 6]
    assert listed(host, host.grad(staged(lambda x: op(x)[0]))(x)) == [2, 2, 2]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_no_axes_or_no_elements(host, staged, shape):
    y = host.array(staged(lambda x: ops.scale(x))(host.tensor(np.ones(shape, np.float32))))
    np.testing.assert_array_equal(y, np.full(shape, 2, np.float32), strict=True)


def test_a_library_serves_as_an_extension_does(host, staged, x):
    op = dlbridge.op(dlbridge.load_module(probe.PLUGIN_PATH).scale_into, ops.same)
    assert listed(host, staged(lambda x: op(x, by=3))(x)) == [3, 6, 9]


@pytest.fixture(scope="module")
def c_op(tmp_path_factory):
    source = """
        #include <tvm/ffi/c_api.h>

        static DLTensor *tensor(TVMFFIAny value) {
          return value.type_index == kTVMFFITensor ? (void *)(value.v_obj + 1) : value.v_ptr;
        }

        int __tvm_ffi_negate(void *handle, const TVMFFIAny *args, int count, TVMFFIAny *result) {
          DLTensor *x = tensor(args[0]), *out = tensor(args[1]);
          for (int i = 0; i < x->shape[0]; i++)
            ((float *)out->data)[i * out->strides[0]] = -((float *)x->data)[i];
          return 0;
        }
    """
    path = tmp_path_factory.mktemp("op") / "negate.so"
    library = c_library(path, source, f"-I{package('tvm_ffi')}/include")
    return dlbridge.op(dlbridge.load_module(library).negate, ops.same)


def test_a_c_function_that_ignores_its_inputs_strides(host, staged, x, c_op):
    assert listed(host, staged(lambda x: c_op(x[::2]))(x)) == [-1, -3]
    with pytest.raises(Exception, match="takes no keywords"):
        host.array(staged(lambda x: c_op(x, by=2))(x))


def test_a_function_of_owned_tensors(host, staged, x):
    f = staged(lambda x: ops.copy(x))
    assert [listed(host, f(x * n)) for n in (1, 2)] == [[1, 2, 3], [2, 4, 6]]


def test_attributes_keep_their_type_and_value(host, staged, x):
    # Several of these compare equal, so a cache could confuse them.
    values = [1, 1.0, True, 0.0, -0.0, None, "", "é\0z", -(2**63), 0.1]
    described = staged(lambda x: [ops.describe(x, value=value) for value in values])(x)
    expected = [ops.text_of(ops.describe(floats([]), value=value)) for value in values]
    assert [ops.text_of(host.array(text)) for text in described] == expected
    assert len(set(expected)) == len(values)


def test_attributes_reach_out_and_backward(host, staged, x):
    seen = []

    def out(x, *, by):
        seen.append(by)
        return x

    op = dlbridge.op(probe.scale_into, out, ops.scale.backward.function)
    assert listed(host, host.grad(staged(lambda x: op(x, by=5.0)))(x)) == [5, 5, 5]
    assert set(seen) == {5.0}


def test_an_unused_output_has_a_gradient_of_zero(host, staged, x):
    f = staged(lambda x, y: ops.product_and_sum(x, y)[0])
    assert listed(host, host.grad(f)(x, x * 10)) == [10, 20, 30]


@pytest.mark.parametrize("op", [ops.square, ops.square_by_output], ids=["input", "output"])
def test_second_order(host, op, x):
    np.testing.assert_allclose(host.array(host.grad(host.grad(op))(x)), [2, 2, 2], rtol=1e-6)


def test_second_order_through_an_op_without_backward_is_refused(host, x):
    def backward(inputs, y, grad):
        return (ops.no_backward(inputs[0]) * grad,)

    first = host.grad(dlbridge.op(probe.square_into, ops.same, backward))
    assert listed(host, first(x)) == [2, 4, 6]
    with pytest.raises(NotImplementedError, match=r"scale_into\(\) cannot be differentiated"):
        host.grad(first)(x)


def test_one_backward_serves_for_complex_numbers(host, x):
    def real_part(f):
        def part(x):
            if host.name == "tensorflow":
                import tensorflow as tf

                return tf.math.real(f(tf.complex(x, 3 * x)))
            return f(x * (1 + 3j)).real

        return part

    assert listed(host, host.grad(real_part(ops.rotate))(x)) == [-3, -3, -3]


def test_an_integer_input_needs_no_gradient(host, staged, x):
    at = host.tensor(np.int32([2, 0, 1]))
    for of_indices in lambda at: None, lambda at: at:

        def backward(inputs, y, grad, of_indices=of_indices):
            return grad[0] + 0 * inputs[0], of_indices(inputs[1])

        op = dlbridge.op(probe.gather_into, lambda x, at: Spec(x.dtype, at.shape), backward)
        assert listed(host, op(x, at)) == [3, 1, 2]
        assert listed(host, host.grad(staged(lambda x, at, op=op: op(x, at)))(x, at)) == [1, 1, 1]


def test_an_integer_output_has_no_gradient(host, staged, x):
    def backward(inputs, outputs, grads):
        assert grads[0] is None
        return (grads[1] * (inputs[0] - 1) * (inputs[0] - 2) / 2,)

    op = dlbridge.op(probe.argmax_into, lambda x: (Spec("int32", ()), Spec(x.dtype, ())), backward)
    assert listed(host, host.grad(staged(lambda x: 5 * op(x)[1]))(x)) == [0, 0, 5]


def test_an_op_of_integer_outputs_needs_no_backward(host, x):
    assert listed(host, host.grad(lambda x: x[ops.argmax(x)])(x)) == [0, 0, 1]


def test_a_gradient_of_none_adds_nothing(host, staged, x):
    op = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: (None,))
    assert listed(host, host.grad(staged(lambda x: op(x) + 3 * x))(x)) == [3, 3, 3]


def test_a_gradient_takes_its_inputs_precision(host, x):
    half = host.tensor(np.float16([1, 2, 3]))
    op = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: half)
    np.testing.assert_array_equal(host.array(host.grad(op)(x)), floats([1, 2, 3]), strict=True)


def test_a_missing_backward_is_refused_only_when_it_is_needed(host, staged, x):
    with pytest.raises(Exception, match=r"scale_into\(\) cannot be diff.* has no `backward`"):
        host.grad(staged(lambda x: ops.no_backward(x)))(x)
    assert listed(host, host.grad(lambda x, y: x * ops.no_backward(y))(x, x + 0)) == [2, 4, 6]


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda host, g: (g,), ValueError, "per input, which makes 2, got 1"),
        (lambda host, g: (g, g, None), ValueError, "which makes 2, got 3"),
        (lambda host, g: g[:2], TypeError, "must return a tuple"),
        (lambda host, g: None, TypeError, "must return a tuple .* got NoneType"),
        (lambda host, g: (g[None], g), ValueError, r"input 0 must have .* \(3,\), got \(1, 3\)"),
        (lambda host, g: (g, g[:1]), ValueError, r"input 1 must have .* \(3,\), got \(1,\)"),
        (lambda host, g: (2.0, g), TypeError, "must be a tensor of .* got float"),
        (lambda host, g: (floats([1, 1, 1]), g), TypeError, "got numpy.ndarray"),
        (lambda host, g: (host.tensor(np.int32([1, 1, 1])), g), TypeError, "float32.*got int32"),
    ],
)
def test_wrong_gradients_are_refused(host, x, backward, error, message):
    op = dlbridge.op(
        probe.product_and_sum_into, lambda x, y: (x, y), lambda _, ys, gs: backward(host, gs[0])
    )
    with pytest.raises(error, match=message):
        host.grad(lambda x: op(x, x)[0])(x)


def test_a_wrong_out_is_refused(host, staged, x):
    for out, message in [
        (
            lambda x: x.shape,
            r"`out` must return a dlbridge.Spec\(dtype, shape\) or a tuple of them, got int",
        ),
        (lambda x: Spec("float32", [None]), "`out` must give every size"),
        (lambda x: Spec("float6_e2m3fnx3", [3]), "`out` asks for float6_e2m3fnx3, which .* lacks"),
        (lambda x: Spec("float32", [4]), r"the shapes \[3\] and \[4\] differ"),
        (lambda x: Spec("int32", [3]), "argument 'out' must be a writable float32 tensor"),
    ]:
        op = dlbridge.op(probe.double_into, out)
        with pytest.raises(Exception, match=message):
            host.array(staged(lambda x, op=op: op(x))(x))


def test_an_input_cannot_serve_as_an_output(host, staged, x):
    writes = dlbridge.op(probe.fill_both, ops.same)
    with pytest.raises(Exception, match=r"'a' (is written.*cannot alias an input|.* writable)"):
        host.array(staged(lambda x: writes(x))(x))
    returns = dlbridge.op(probe.in_kind_of, ops.same)
    with pytest.raises(Exception, match="must write into its outputs, but it returned a tensor"):
        host.array(staged(lambda x: returns(x))(x))
    assert listed(host, x) == [1, 2, 3]


def test_frameworks_do_not_mix(host, x):
    other = HOSTS[HOSTS.index(host) - 1]
    with pytest.raises(
        TypeError, match=f"input 0 is a tensor of {host.name}, and input 1 of {other.name}"
    ):
        ops.product_and_sum(x, other.tensor(floats([1, 2, 3])))


def test_numpy_arrays_and_numbers_are_taken_where_the_frameworks_own_ops_take_them(host, x):
    if host.name == "torch":
        with pytest.raises(TypeError, match="and input 1 of numpy"):
            ops.product_and_sum(x, floats([1, 2, 3]))
        return
    for f in ops.product_and_sum, host.compiled(ops.product_and_sum):
        assert listed(host, f(floats([2, 2, 2]), x)[0]) == [2, 4, 6]
    assert listed(host, host.grad(lambda x: ops.product_and_sum(x, np.ones(3))[0])(x)) == [1, 1, 1]
    assert [host.array(y) for y in ops.product_and_sum(x[2], 2)] == [6, 5]
    gather = dlbridge.op(probe.gather_into, lambda x, at: Spec(x.dtype, at.shape))
    assert listed(host, gather(x, np.int32([2, 0]))) == [3, 1]
    with pytest.raises(TypeError, match="cannot mix frameworks"):
        ops.product_and_sum(x, np.ma.array(floats([1, 2, 3])))


def test_errors_and_panics_keep_their_message(host, staged, x):
    for code, message in (5, "RuntimeError: the kernel|^the kernel"), (0, "the kernel panicked"):
        with pytest.raises(Exception, match=message):
            host.array(staged(lambda x, code=code: ops.fail(x, code=code))(x))
    assert listed(host, ops.double(x)) == [2, 4, 6]


def test_a_python_function_may_keep_its_tensors_and_call_ops(host, staged, x):
    kept = []

    def fn(x, out):
        kept.append(np.from_dlpack(x))
        np.from_dlpack(out)[:] = ops.double(kept[-1])

    op = dlbridge.op(fn, ops.same)
    f = staged(lambda x: op(x + 1) + 1)
    assert [listed(host, f(x * n)) for n in (1, 10)] == [[5, 7, 9], [23, 43, 63]]
    assert not kept[0].flags.writeable
    if host.name != "torch":  # whose compilers reuse the memory
        assert kept[0].tolist() == [2, 3, 4]


def test_an_eager_op_is_freed_with_what_it_captured(host, x):
    def use():
        captured = host.tensor(floats([7, 7, 7]))
        op = dlbridge.op(probe.scale_into, ops.same, lambda inputs, y, grad: (captured * grad,))
        assert listed(host, host.grad(op)(x + 0)) == [7, 7, 7]
        return weakref.ref(op)

    reference = use()
    gc.collect()
    assert reference() is None
