"""Parts of tensors and views, with NumPy as the oracle."""

import gc
import glob
import math
import random
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from tensors.handmade import CUDA, OPENCL, PADDED, Source, StreamProducer
from tensors.kinds import KINDS, floats, frozen, native

PLUGIN = dlbridge.load_module(probe.PLUGIN_PATH)
CUTTERS = [probe.cut_tensor, probe.cut_view]
SPLITTERS = [probe.split_tensor, probe.split_view]
HALF_BYTES = (1, 4, 1)


def along(x, axis, index):
    return x[(slice(None),) * axis + (index, ...)]


def reshaped(x, *shape):
    result = x.reshape(shape)
    if x.size and not np.may_share_memory(x, result):
        raise ValueError("it takes a copy")
    return result


ORACLE = {
    "select": along,
    "narrow": lambda x, axis, start, end: along(x, axis, slice(start, end)),
    "step": lambda x, axis, step: along(x, axis, slice(None, None, step)),
    "permute": lambda x, *axes: x.transpose(axes),
    "reshape": reshaped,
    "broadcast": lambda x, *shape: np.broadcast_to(x, shape),
    "rows": lambda x: [np.atleast_1d(x[at]) for at in np.ndindex(x.shape[:-1])],
    "unstack": lambda x: [x[at, ...] for at in range(len(x))],
    "chunks": lambda x, size: [x[at : at + size] for at in range(0, len(x), size)],
    "split_at": lambda x, axis, middle: np.split(x, [middle], axis),
}


def factors(rng, count):
    shape = [1] * rng.randrange(2)
    while count > 1:
        shape.append(rng.choice([size for size in range(2, count + 1) if count % size == 0]))
        count //= shape[-1]
    shape += [0, 3] if count == 0 else []
    return rng.sample(shape, len(shape))


def random_cut(rng, shape, may_broadcast):
    cuts = [
        ("permute", rng.sample(range(len(shape)), len(shape))),
        ("reshape", factors(rng, math.prod(shape))),
    ]
    if may_broadcast:
        grown = [rng.choice([0, 1, 2, 3, 3]) if size == 1 else size for size in shape]
        cuts.append(("broadcast", [2] * rng.randrange(2) + grown))
    if shape:
        axis = rng.randrange(len(shape))
        cuts.append(("narrow", [axis, *sorted(rng.choices(range(shape[axis] + 1), k=2))]))
        cuts.append(("step", [axis, rng.choice([-(2**63), -3, -2, -1, -1, 1, 2, 3, 2**63 - 1])]))
        if shape[axis]:
            cuts.append(("select", [axis, rng.randrange(shape[axis])]))
    return rng.choice(cuts)


def random_cases(count, may_broadcast=True):
    """An array, some cuts, and NumPy's result. That is `None` if the last cut takes a copy."""
    rng = random.Random(count)
    for _ in range(count):
        x = part = floats(*rng.choices([1, 2, 3, 4, 6, 6], k=rng.randrange(5)))
        cuts = []
        while part is not None and len(cuts) < 4 and rng.random() < 0.85:
            cuts.append(random_cut(rng, part.shape, may_broadcast))
            try:
                part = ORACLE[cuts[-1][0]](part, *cuts[-1][1])
            except ValueError:
                part = None
        yield x, cuts, part


def random_splits(rng, shape):
    yield "rows", []
    if shape:
        axis = rng.randrange(len(shape))
        yield "unstack", []
        yield "chunks", [rng.choice([1, 2, 4, 2**62])]
        yield "split_at", [axis, rng.randrange(shape[axis] + 1)]


def facts(x):
    """Each element of `floats` is its own position in memory, so these pin the strides too."""
    x = np.asarray(x)
    return x.shape, x.tolist(), x.size and x.ctypes.data, x.flags.writeable


@pytest.mark.parametrize("cut", CUTTERS)
def test_cuts_are_numpys(cut):
    refused = 0
    for x, cuts, expected in random_cases(1200):
        if expected is None:
            refused += 1
            with pytest.raises(ValueError, match="does not merge with the next; copy it first"):
                cut(x, cuts)
        else:
            assert facts(cut(x, cuts)) == facts(expected), (x.shape, cuts)
    assert refused > 5


def test_a_mutable_part_writes_its_elements_and_no_others():
    for x, cuts, part in random_cases(1000, may_broadcast=False):
        if part is not None:
            expected = np.where(np.isin(x, part), -1, x)
            probe.cut_and_fill(x, cuts)
            assert np.array_equal(x, expected), cuts


@pytest.mark.parametrize("split", SPLITTERS)
def test_splits_are_numpys(split):
    rng = random.Random(0)
    for _, _, x in random_cases(300):
        for name, numbers in random_splits(rng, x.shape) if x is not None else ():
            expected = ORACLE[name](x[...] if x.ndim else x[None], *numbers)
            assert list(map(facts, split(x, (name, numbers)))) == list(map(facts, expected))


def test_mutable_parts_go_to_threads():
    rng = random.Random(0)
    for whole, _, x in random_cases(60, may_broadcast=False):
        for name, numbers in random_splits(rng, x.shape) if x is not None else ():
            for number, part in enumerate(ORACLE[name](x if x.ndim else x[None], *numbers)):
                part[...] = number
            expected = whole.copy()
            x[...] = -1
            probe.number_parts(x, (name, numbers))
            assert np.array_equal(whole, expected)


@pytest.mark.parametrize("cut", CUTTERS)
@pytest.mark.parametrize(
    ("name", "numbers", "error", "message"),
    [
        ("select", [2, 0], IndexError, r"float32\[2, 3\] has no axis 2"),
        ("select", [1, 3], IndexError, "index 3 is out of range for axis 1 of float32"),
        ("select", [0, -1], IndexError, f"index {2**64 - 1} is out of range"),
        ("narrow", [1, 1, 4], IndexError, r"1\.\.4 is out of range for axis 1"),
        ("narrow", [1, 2, 1], IndexError, r"2\.\.1 is out of range"),
        ("step", [1, 0], ValueError, "step along axis 1 of .* must not be 0"),
        ("permute", [0, 0], ValueError, "must name each axis of .* once"),
        ("permute", [0], ValueError, "must name each axis"),
        ("reshape", [4], ValueError, r"reshaped to \[4\]: it has 6 elements"),
        ("reshape", [2**62 + 1, 2**62 + 3, 2], ValueError, "it has 6 elements"),
        ("reshape", [6] + [1] * 64, ValueError, "65 axes were given, and the most is 64"),
        ("broadcast", [3], ValueError, "it has more axes"),
        ("broadcast", [2, 6], ValueError, "axis 1 is 3, and must be 1 or 6"),
        ("broadcast", [2**62, 2, 3], ValueError, "impossible shape"),
        ("broadcast", [-1, 2, 3], ValueError, "impossible shape"),
    ],
)
def test_a_bad_cut_is_refused_and_ends_the_borrow(cut, name, numbers, error, message):
    x = floats(2, 3)
    with pytest.raises(error, match=message):
        cut(x, [(name, numbers)])
    probe.fill_f32(x, 0)


@pytest.mark.parametrize("split", [*SPLITTERS, probe.number_parts])
def test_a_bad_split_is_refused(split):
    with pytest.raises(ValueError, match="chunks of size 0"):
        split(floats(2), ("chunks", [0]))
    with pytest.raises(IndexError, match="out of range for axis 0"):
        split(floats(2), ("split_at", [0, 3]))
    for how in ("chunks", [1]), ("unstack", []):
        with pytest.raises(IndexError, match="has no axis 0"):
            split(floats(), how)


def test_more_parts_than_memory_is_a_memory_error():
    for how in "rows", "unstack":
        with pytest.raises(MemoryError):
            probe.split_tensor(Source((2**55, 0)).capsule(), (how, []))


@pytest.mark.parametrize("cut", CUTTERS)
def test_the_strides_of_an_empty_tensor_may_be_anything(cut):
    source = Source((5, 0, 3), strides=(2**62, -(2**63), 2**63 - 1))
    cuts = [("narrow", [0, 3, 5]), ("step", [2, -2]), ("select", [0, 1]), ("reshape", [7, 0])]
    assert cut(source.capsule(), cuts).shape == (7, 0)


@pytest.mark.parametrize("cut", CUTTERS)
def test_a_broadcast_and_its_parts_are_never_writable(cut):
    for cuts in [("broadcast", [3])], [("broadcast", [2, 3]), ("select", [0, 1])]:
        with pytest.raises(TypeError, match="pass a writable tensor"):
            probe.fill_f32(cut(native(floats(3)), cuts), 0)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "tensorflow", "mlx", "strict"])
@pytest.mark.parametrize("rows_of", [probe.rows_of, PLUGIN.rows_of])
def test_rows_come_back_in_the_callers_kind_on_its_memory(name, rows_of):
    kind = KINDS[name]
    x = kind.make(floats(3, 16))
    rows = rows_of(x)
    assert all(isinstance(row, kind.cls) for row in rows)
    assert [kind.to_numpy(row).tolist() for row in rows] == floats(3, 16).tolist()
    if name != "mlx":
        assert [kind.address(row) - kind.address(x) for row in rows] == [0, 64, 128]


PART_MAKERS = [
    lambda x: probe.rows_of(x)[1],
    lambda x: PLUGIN.rows_of(x)[1],
    lambda x: probe.cut_view(x, [("select", [0, 1])]),
    lambda x: probe.split_view(x, ("rows", []))[1],
    lambda x: dlbridge.from_dlpack(x)[1],
]


@pytest.mark.parametrize("second_row", PART_MAKERS)
def test_a_part_keeps_the_memory_alive_and_then_lets_go(second_row):
    x = np.arange(6, dtype="f").reshape(2, 3).copy()
    row, alive = second_row(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None and row.tolist() == [3, 4, 5]
    del row
    probe.stream_on("cpu")
    assert alive() is None


@pytest.mark.parametrize("second_row", PART_MAKERS)
def test_a_part_outlives_a_resize_of_torchs_storage(second_row):
    x = torch.ones(2, 1 << 18)
    row = second_row(x)
    x.untyped_storage().resize_(0)
    assert probe.sum_f32(row) == 1 << 18


@pytest.mark.parametrize("second_row", PART_MAKERS)
def test_a_part_keeps_the_read_only_flag(second_row):
    assert second_row(native(frozen(floats(2, 3)))).read_only
    assert not second_row(native(floats(2, 3))).read_only


@pytest.mark.skipif(bool(glob.glob("/dev/nvidia[0-9]*")), reason="the stream is made up")
@pytest.mark.parametrize("second_row", PART_MAKERS)
def test_a_part_on_a_gpu_keeps_the_device_and_the_stream(second_row):
    producer = StreamProducer(0x50)
    producer.source = Source((2, 3), device=(CUDA, 1), data=0x1000)
    assert probe.cuda_view(second_row(dlbridge.from_dlpack(producer))) == (0x1000 + 12, 1, 0x50)


@pytest.mark.parametrize("second_row", PART_MAKERS)
def test_a_handle_stays_and_the_byte_offset_moves(second_row):
    row = second_row(Source((2, 3), device=(OPENCL, 0), data=0x123, byte_offset=8).capsule())
    assert (row.data_ptr(), probe.layout_of(row)[4]) == (0x123, 8 + 12)


def test_a_write_to_a_part_advances_torchs_version():
    x = torch.zeros(2, 3)
    row, before = dlbridge.from_dlpack(x)[1:][0], x._version
    probe.fill_f32(row, 1)
    assert x._version > before and x.sum() == 3


def test_parts_are_under_the_aliasing_rule():
    x = native(floats(4, 3))
    probe.fill_both(x[::2], x[1::2])
    with pytest.raises(ValueError, match="overlaps"):
        probe.fill_both(x[:2], x[1])


@pytest.mark.parametrize("for_each_row", [probe.for_each_row, PLUGIN.for_each_row])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_callback_gets_a_part_and_may_keep_it(name, for_each_row):
    kept = []

    def keep(row):
        with pytest.raises(ValueError, match="borrowed for writing"):
            probe.sum_f32(row)
        kept.append(row)

    for_each_row(KINDS[name].make(floats(2, 3)).T, keep)
    gc.collect()
    assert [row.tolist() for row in kept] == floats(2, 3).T.tolist()
    assert isinstance(kept[0], KINDS[name].cls)


def test_packed_elements_are_cut_only_between_bytes():
    source = Source((3, 4), dtype=HALF_BYTES)
    x = dlbridge.from_dlpack(source.capsule())
    assert [(row.data_ptr() - source.address, row.nbytes) for row in x] == [(0, 2), (2, 2), (4, 2)]
    for index in slice(1, 3), slice(0, 3), 0:
        with pytest.raises(ValueError, match="would start or end inside a byte"):
            x[1][index]
    padded = Source((4,), dtype=HALF_BYTES, flags=PADDED)
    part = dlbridge.from_dlpack(padded.capsule())[1:]
    assert (part.data_ptr() - padded.address, part.nbytes) == (1, 3)


def test_many_rows_and_long_chains():
    assert probe.rows_of(floats(100_000, 1))[-1] == 99_999
    x = native(floats(100_001))
    for _ in range(50_000):
        x = probe.cut_tensor(x[1:], [("narrow", [0, 1, len(x) - 1])])
    assert x.item() == 100_000
    del x


def test_indexing_is_numpys():
    ends = [None, -(2**70), -7, -5, -2, 0, 1, 4, 5, 2**70]
    slices = [slice(a, b, c) for a in ends for b in ends for c in (None, 2, -1, -3, -(2**70))]
    for array in floats(5), floats(3, 5).T[::-1], floats(0, 2), floats(5, 0):
        x = native(array)
        for index in [*slices, *range(-len(array), len(array))]:
            assert facts(x[index]) == facts(array[index, ...]), index
        assert (len(x), x.size, x.nbytes) == (len(array), array.size, array.nbytes)
        assert [item.tolist() for item in x] == array.tolist()
        assert [item.tolist() for item in reversed(x)] == array.tolist()[::-1]
    assert type(native(floats(2))[np.int8(-1)]) is dlbridge.Tensor


def test_bad_indices():
    x, scalar = native(floats(2, 3)), native(floats())
    for index in 2, -3, 2**63, -(2**70):
        with pytest.raises(IndexError, match=r"out of range for axis 0 of float32\[2, 3\]"):
            x[index]
    for index in (0, 1), ..., None, True, 1.0, "0", [0], x:
        with pytest.raises(TypeError, match="takes one int or slice, for its first axis"):
            x[index]
    with pytest.raises(ValueError, match="cannot be zero"):
        x[::0]
    for index in 0, -1, slice(None):
        with pytest.raises(IndexError, match="axis 0"):
            scalar[index]
    for use in len, iter:
        with pytest.raises(TypeError, match="0-d tensor"):
            use(scalar)
    with pytest.raises(TypeError):
        x[0] = 1
    with pytest.raises(TypeError):
        _ = 1.0 in x[0]


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD", "bfloat16", "float8_e4m3fn", "int4"])
def test_tolist_item_and_itemsize_are_numpys(dtype):
    array = np.arange(-3, 3).astype(dtype).reshape(2, 3)
    for view in array, array.T[::-1], array[0, 0, ...], array[:, :0], array[:0]:
        assert repr(dlbridge.from_dlpack(view).tolist()) == repr(view.tolist())
    x = dlbridge.from_dlpack(array[:1, 1:2])
    assert repr(x.item()) == repr(array[0, 1].item())
    assert x.dtype.itemsize == array.itemsize


def test_itemsize_counts_lanes():
    assert [dlbridge.DataType(name).itemsize for name in ("float4_e2m1fnx2", "int16x4")] == [1, 8]


def test_what_has_no_list_or_item():
    for shape in (0,), (2,):
        with pytest.raises(ValueError, match=r"item\(\): the tensor must have one element"):
            native(floats(*shape)).item()
    on_gpu = dlbridge.from_dlpack(Source((1,), device=(CUDA, 0), data=0x1000).capsule())
    for method in on_gpu.tolist, on_gpu.item:
        with pytest.raises(BufferError, match="not on the host"):
            method()
    with pytest.raises(BufferError, match="packed"):
        dlbridge.from_dlpack(Source(dtype=HALF_BYTES).capsule()).tolist()
    for source in Source((2**55,), strides=(0,)), Source((2**55, 0)):
        with pytest.raises(MemoryError):
            dlbridge.from_dlpack(source.capsule()).tolist()
