"""Each cell of the tables in docs/frameworks.md, against the real frameworks."""

import gc
import time
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from tensors import handmade
from tensors.handmade import Source
from tensors.kinds import KINDS, floats, frozen, native

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)

NAMES = {
    "NumPy": "numpy",
    "PyTorch": "torch",
    "JAX": "jax",
    "TensorFlow": "tensorflow",
    "`pyarrow.Array`": "arrow array",
    "`pyarrow.Tensor`": "arrow tensor",
    "MLX": "mlx",
    "array-api-strict": "strict",
}


def cells(heading):
    """The table under a heading of the docs, as (kind, column, cell)."""
    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert [row[0] for row in rows] == list(NAMES)
    return [
        (NAMES[row[0]], column, cell)
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
    ]


@pytest.mark.parametrize(("name", "column", "cell"), cells("Into Rust"))
def test_into_rust(name, column, cell):
    kind = KINDS[name]
    x = kind.make(floats(2, 3))
    if column == "read":
        assert cell == "shared"
        assert probe.elements_f32(x) == [0, 1, 2, 3, 4, 5]
        assert probe.address_of(x) == dlbridge.from_dlpack(x).data_ptr() == kind.address(x)
    elif cell == "shared":
        probe.fill_f32(x, 7)
        assert kind.to_numpy(x).ravel().tolist() == [7] * 6
    else:
        assert cell == "refused"
        for out in x, dlbridge.from_dlpack(x):
            with pytest.raises(TypeError, match=r"writable .* read-only"):
                probe.fill_f32(out, 7)


LAYOUTS = {
    "C order": lambda: floats(6),
    "read-only": lambda: frozen(floats(6)),
    "not 64-byte aligned": lambda: floats(6, offset=4),
    "misaligned elements": lambda: floats(6, offset=1),
    "Fortran order": lambda: floats(2, 3).T,
    "gaps": lambda: floats(6)[::2],
    "zero strides": lambda: np.lib.stride_tricks.as_strided(floats(1), (3,), (0,)),
    "negative strides": lambda: floats(17)[::-1],
}


@pytest.mark.parametrize(("name", "column", "cell"), cells("Out of Rust"))
def test_out_of_rust(name, column, cell):
    kind, array = KINDS[name], LAYOUTS[column]()
    result = probe.plain_as(native(array), kind.cls)
    if cell.endswith(", as a `Tensor`"):
        cell, kind = cell.split(",")[0], KINDS["arrow tensor"]
    assert isinstance(result, kind.cls)
    np.testing.assert_array_equal(kind.to_numpy(result), array, strict=True)
    assert cell == ("shared" if kind.address(result) == array.ctypes.data else "copied")


ODD_SHAPES = {
    "0-d": {"shape": ()},
    "empty": {"shape": (0,), "data": None},
    "empty with odd strides": {"shape": (2, 0, 3), "strides": (0, 5, -1), "data": None},
    "empty with gaps": {"shape": (2, 0, 3), "strides": (100, 5, 2)},
    "odd stride of size 1": {"shape": (1, 3), "strides": (100, 1)},
    "negative stride of size 1": {"shape": (1, 3), "strides": (-1, 1)},
    "one element": {"shape": (1,), "strides": (7,)},
    "permuted": {"shape": (2, 4, 3), "strides": (12, 1, 4)},
    "overlapping": {"shape": (3, 3), "strides": (1, 1)},
    "byte offset": {"shape": (3,), "byte_offset": 64},
}


@every_kind
@pytest.mark.parametrize("case", ODD_SHAPES)
def test_odd_shapes_go_out_and_come_back(kind, case):
    memory = floats(64)
    source = Source(**{"data": memory.ctypes.data, **ODD_SHAPES[case]})
    expected = probe.elements_f32(source.capsule())
    result = probe.plain_as(source.capsule(), kind.cls)
    assert probe.layout_of(result)[1] == list(ODD_SHAPES[case]["shape"])
    assert probe.elements_f32(result) == expected


@every_kind
def test_a_new_tensor_comes_back_in_the_callers_kind(kind):
    result, address = probe.arange_like(kind.make(floats(5)))
    assert isinstance(result, kind.cls)
    assert kind.to_numpy(result).tolist() == [0, 1, 2, 3, 4]
    assert (kind.address(result) == address) == (kind.cls is not mx.array)


@every_kind
def test_a_tensor_that_goes_back_is_the_same_object(kind):
    x, seen = kind.make(floats(3)), []
    probe.lend_view_to_function(x, seen.append)
    assert probe.echo(x) is probe.plain_echo(x) is probe.optional_tensor(x) is seen[0] is x


@every_kind
@pytest.mark.parametrize("other", KINDS.values(), ids=KINDS)
def test_every_kind_becomes_every_other(kind, other):
    result = probe.in_kind_of(kind.make(floats(1)), other.make(floats(3)))
    assert isinstance(result, kind.cls)
    assert kind.to_numpy(result).tolist() == [0, 1, 2]


@every_kind
def test_an_imported_tensor_outlives_its_name(kind):
    tensor = dlbridge.from_dlpack(kind.make(floats(64)))
    read = probe.keep_view(kind.make(floats(64)))
    others = [kind.make(-floats(64)) for _ in range(8)]
    assert probe.elements_f32(tensor) == read() == list(range(64))
    assert tensor.data_ptr() not in map(kind.address, others)


@every_kind
def test_a_framework_releases_what_it_was_given_once(kind):
    memory = floats(4)
    source = Source(data=memory.ctypes.data)
    result = probe.plain_as(source.capsule(), kind.cls)
    assert source.counts == (1, int(kind.cls is mx.array))
    del result
    # JAX frees on a thread of its own, or in a collection.
    deadline = time.monotonic() + 10
    while not source.deleted and time.monotonic() < deadline:
        gc.collect(0)
        probe.stream_on("cpu")
    assert source.counts == (1, 1)


@pytest.mark.parametrize("cls", [np.ndarray, tf.Tensor, jax.Array, pa.Tensor])
def test_a_device_that_the_framework_lacks_is_an_error_and_one_release(cls):
    # TensorFlow runs the deleter here, and leaves the capsule looking unused.
    source = Source(device=(handmade.OPENCL, 0), data=0x1000)
    with pytest.raises(Exception, match=r"(?i)device|host|CPU"):
        probe.plain_as(source.capsule(), cls)
    assert source.counts == (1, 1)


def test_tensorflow_cannot_make_a_capsule_release_twice():
    source = Source(device=(handmade.OPENCL, 0), data=0x1000)
    tensor = dlbridge.from_dlpack(source.capsule())
    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.experimental.dlpack.from_dlpack(tensor.__dlpack__())
    assert (tensor.shape, source.counts) == ((4,), (1, 0))
    del tensor
    assert source.counts == (1, 1)


def test_what_needs_a_copy_off_the_host_is_refused_with_the_reason():
    source = Source(device=(handmade.CUDA, 0), data=0x1000, flags=handmade.READ_ONLY)
    with pytest.raises(BufferError, match=r"given to torch: it needs writable.*off the host"):
        probe.plain_as(source.capsule(), torch.Tensor)


def test_torch_gets_complex128_aligned_to_its_whole_size():
    array = floats(8, offset=8).view(np.complex128)
    result = probe.plain_as(native(array), torch.Tensor)
    assert (result.data_ptr() % 16, result.tolist()) == (0, array.tolist())


def test_tensorflow_can_compute_on_what_was_unaligned():
    x = probe.plain_as(native(floats(64, offset=4)), tf.Tensor)
    assert (x + x).numpy().tolist() == list(range(0, 128, 2))


def test_a_tensorflow_tensor_is_read_only_though_its_capsule_is_not():
    x = tf.constant([1.0])
    assert handmade.name_of(x.__dlpack__(max_version=(1, 0))) == handmade.LEGACY
    assert dlbridge.from_dlpack(x).read_only


def test_a_jax_array_without_a_buffer_format_is_read_only_too():
    assert dlbridge.from_dlpack(jnp.ones(2, jnp.bfloat16)).read_only


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.constant(["text"]),
        lambda: tf.Variable(1.0).handle,
        lambda: tf.data.Dataset.range(1)._variant_tensor,
        lambda: tf.constant([1], tf.qint8),
        lambda: tf.Variable([1.0]),
        lambda: tf.sparse.from_dense([1.0]),
        lambda: pa.array([1.0, None]),
        lambda: pa.array(["text"]),
        lambda: pa.array([True]),
        lambda: pa.chunked_array([[1.0], [2.0]]),
        lambda: jax.random.key(0),
    ],
)
def test_what_a_framework_cannot_export_is_a_silent_type_error(make, capfd):
    x = make()
    capfd.readouterr()
    with pytest.raises(TypeError):
        probe.address_of(x)
    assert capfd.readouterr() == ("", "")


def test_a_jax_tracer_is_sent_to_ops():
    with pytest.raises(TypeError, match=r"'x' is being traced by JAX.*dlbridge\.op"):
        jax.jit(lambda x: probe.sum_f32(x))(jnp.ones(2))


def test_a_symbolic_tensorflow_tensor_is_a_type_error():
    with pytest.raises(TypeError, match="must be"):
        tf.function(lambda x: probe.sum_f32(x), autograph=False)(tf.ones(2))


def test_a_jax_array_in_another_order_is_read_in_that_order():
    x = jax.dlpack.from_dlpack(torch.arange(6.0).view(2, 3).T)
    assert probe.layout_of(x)[2] == [1, 3]
    assert probe.elements_f32(x) == [0, 3, 1, 4, 2, 5]


def test_a_view_of_a_jax_array_can_outlive_its_call():
    x = jnp.arange(4.0)
    kept = probe.keep_view(x)
    x.delete()
    assert kept() == [0, 1, 2, 3]


def test_a_deleted_jax_array_is_an_error():
    x = jnp.ones(2)
    x.delete()
    with pytest.raises(ValueError, match="has been deleted"):
        probe.sum_f32(x)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_held_jax_array_survives_donation(dtype):
    x = jnp.ones(1024, dtype)
    tensor = dlbridge.from_dlpack(x)
    jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()
    assert probe.real_sum(tensor) == 1024


def test_mlx_views_and_lazy_arrays():
    x = mx.arange(6.0) * 2
    assert probe.elements_f32(x[2:]) == [4, 6, 8, 10]
    assert probe.elements_f32(x[::-2]) == [10, 6, 2]


@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-2], np.s_[1:2], np.s_[:0]], ids=str)
def test_booleans_become_an_arrow_array(part):
    mask, got = np.uint8([1, 0, 2, 0, 0, 1, 1, 0, 255]).view(bool)[part], []
    dlbridge.convert_func(got.append, tensor_cls=pa.Array)(mask)
    assert got[0].type == pa.bool_()
    assert got[0].to_pylist() == mask.tolist()


def test_an_arrow_slice_starts_at_its_offset():
    assert probe.elements_f32(pa.array([1, 2, 3], pa.float32())[1:]) == [2, 3]


def test_a_numpy_subclass_is_shared_unless_it_exports_something_else():
    class Plain(np.ndarray):
        pass

    class Overriding(np.ndarray):
        def __dlpack__(self, **keywords):
            return floats(2).__dlpack__(**keywords)

    x = floats(4)
    assert probe.address_of(x.view(Plain)) == x.ctypes.data
    assert type(probe.arange_like(x.view(Plain))[0]) is np.ndarray
    assert probe.elements_f32(x.view(Overriding)) == [0, 1]
