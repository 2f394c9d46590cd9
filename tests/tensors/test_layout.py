"""Shapes, strides, offsets, alignment and sizes, and the words for what does not fit."""

import mmap

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from tensors import handmade
from tensors.handmade import ROUTES, UINT8, Source
from tensors.kinds import OLD_NUMPY, floats, frozen, skip_if

every_route = pytest.mark.parametrize("route", ROUTES)

DESCRIBED = {
    "null strides": ({"shape": (2, 3)}, [0, 1, 2, 3, 4, 5]),
    "0-d with null shape": ({"shape": None, "ndim": 0, "byte_offset": 8}, [2]),
    "byte offset": ({"byte_offset": 12}, [3, 4, 5, 6]),
    "negative strides": ({"shape": (2, 2), "strides": (-4, -1), "byte_offset": 20}, [5, 4, 1, 0]),
    "zero strides": ({"shape": (2, 2), "strides": (1, 0)}, [0, 0, 1, 1]),
    "wild stride of size 1": ({"shape": (1, 2), "strides": (-(2**63), 1)}, [0, 1]),
    "empty with null data": ({"shape": (4, 0, 4), "data": None}, []),
    "empty with wild strides": ({"shape": (4, 0), "strides": (2**62, -1), "data": 1}, []),
    "rank 64": ({"shape": (1,) * 63 + (2,)}, [0, 1]),
}


@every_route
@pytest.mark.parametrize("case", DESCRIBED)
def test_a_description_is_followed(route, case):
    description, elements = DESCRIBED[case]
    source = Source(**description)
    assert probe.elements_f32(ROUTES[route](source)) == elements
    assert source.counts == (1, 1)


@pytest.mark.parametrize("case", DESCRIBED)
@pytest.mark.parametrize("convert", [np.asarray, np.from_dlpack, probe.copy_of])
def test_it_leaves_as_it_came(case, convert):
    skip_if(OLD_NUMPY and case == "rank 64")
    description, elements = DESCRIBED[case]
    tensor = dlbridge.from_dlpack(Source(**description).capsule())
    assert np.asarray(convert(tensor)).ravel().tolist() == elements


def test_an_offset_is_folded_into_an_address_but_not_into_a_handle():
    def exported(device):
        source = Source(device=(device, 0), data=0x1000, byte_offset=16)
        capsule = probe.plain_capsule(source.capsule(), True)
        return handmade.peek(capsule).dl.data, handmade.peek(capsule).dl.byte_offset

    assert exported(handmade.CPU) == exported(handmade.CUDA) == (0x1010, 0)
    assert exported(handmade.OPENCL) == (0x1000, 16)


def test_the_description_is_a_snapshot():
    source = Source((2, 3), strides=(3, 1))
    tensor = dlbridge.from_dlpack(source.capsule())
    source.dl.shape[0] = source.dl.strides[0] = 2**40
    assert (tensor.shape, tensor.strides) == ((2, 3), (3, 1))


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, :, ::-1],
    "gaps": lambda a: a[:, ::2, 1:],
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
    "new axis": lambda a: a[:, None],
}


@pytest.mark.parametrize("view", VIEWS)
def test_numpy_views_are_read_and_written_in_place(view):
    base, expected = floats(2, 3, 4), floats(2, 3, 4)
    x = VIEWS[view](floats(2, 3, 4))
    assert probe.elements_f32(x) == x.ravel().tolist()
    probe.double_into(x, VIEWS[view](base))
    VIEWS[view](expected)[...] *= 2
    np.testing.assert_array_equal(base, expected)


@pytest.mark.parametrize("empty", [np.zeros((4, 0, 4), "f"), torch.zeros(4, 0, 4)])
def test_an_empty_tensor_fits_every_layout(empty):
    assert probe.c_order_f32(empty) == probe.f_order_f32(empty) == []
    assert tuple(probe.arange_like(empty)[0].shape) == (4, 0, 4)


def test_axes_of_size_one_do_not_break_contiguity_and_keep_their_strides():
    batch = torch.arange(77.0).as_strided((1, 77), (1, 1))
    assert probe.c_order_f32(batch) == probe.f_order_f32(batch) == list(range(77))
    assert probe.layout_of(batch)[2] == [1, 1]
    assert torch.from_dlpack(dlbridge.from_dlpack(batch)).stride() == (1, 1)


def test_a_dense_view_is_in_the_order_of_memory():
    assert probe.c_order_f32(floats(2, 3)) == probe.f_order_f32(floats(2, 3).T) == list(range(6))


def test_misaligned_data_is_carried_and_copied_but_not_viewed():
    for x in floats(4, offset=1), torch.from_numpy(floats(4, offset=1)):
        assert probe.address_of(x) % 4 == 1
        assert probe.copy_of(x).tolist() == [0, 1, 2, 3]
        with pytest.raises(TypeError, match="not aligned to 4 bytes, so copy it first"):
            probe.sum_f32(x)
    assert probe.sum_f32(floats(4, offset=4)) == 6


def test_strides_that_are_not_whole_elements_are_refused():
    with pytest.raises(BufferError, match="not whole elements"):
        probe.sum_f32(np.zeros(3, "f4,u1")["f0"])


def test_more_than_two_to_the_31_elements():
    count = 2**32 + 8
    # Only the last page is ever touched.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    big = np.frombuffer(mmap.mmap(-1, count, flags=flags), np.uint8)
    big[-1] = 42
    source = Source((count,), dtype=UINT8, data=big.ctypes.data)
    for x in big, memoryview(big), torch.from_numpy(big), source.capsule():
        assert probe.byte_at(x, [count - 1]) == (count, 42)
    assert probe.byte_at(big[::-1], [0]) == (count, 42)
    assert probe.byte_at(big.reshape(2, -1), [1, count // 2 - 1]) == (count, 42)
    assert probe.byte_at(big, [count]) == (count, None)
    back = probe.in_kind_of(big, source.capsule())
    assert (back.shape, back[-1]) == ((count,), 42)


HUGE = np.broadcast_to(np.float32(0), (2**55,))


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: probe.zeros_of("float32", [2**55]),
        lambda: probe.zeros_of("float32", [2**40, 2**40]),
        lambda: probe.copy_of(HUGE),
        lambda: probe.elements_f32(HUGE),
        lambda: probe.converted_f32(HUGE),
        lambda: probe.plain_as(HUGE, torch.Tensor),
    ],
)
def test_an_allocation_that_cannot_be_met_is_a_memory_error(allocate):
    with pytest.raises(MemoryError):
        allocate()


WANTED = "axpy(): argument 'y' must be a writable 1-d float32 tensor on the CPU, got "


@pytest.mark.parametrize(
    ("y", "got"),
    [
        (np.zeros((3, 4)), "numpy.ndarray float64[3, 4]"),
        (np.zeros(4, "i8"), "numpy.ndarray int64[4]; allocate it as float32"),
        (torch.zeros(2, 2), "torch.Tensor float32[2, 2]; reshape it first"),
        (frozen(floats(4)), "numpy.ndarray read-only float32[4]; pass a writable tensor"),
        ([1.0], "list; pass an array, such as `np.array` makes"),
    ],
)
def test_an_error_says_what_was_wanted_what_came_and_the_cure(y, got):
    with pytest.raises(TypeError) as caught:
        probe.axpy(1, floats(4), y)
    assert str(caught.value) == WANTED + got


def test_a_wrong_layout_is_never_copied():
    with pytest.raises(TypeError, match=r"C-contiguous.*\[1, 3\], so make it contiguous first"):
        probe.c_order_f32(floats(2, 3).T)
    with pytest.raises(TypeError, match="Fortran-contiguous"):
        probe.f_order_f32(floats(2, 3))


def test_ndarray_reads_any_strides_and_its_result_is_not_copied():
    a, b = floats(2, 6)[::-1, ::2], np.broadcast_to(floats(4), (3, 4))
    product, address = probe.ndarray_product(a, b)
    np.testing.assert_array_equal(product, (a @ b).T)
    assert product.ctypes.data == address


def test_rayon_writes_through_ndarray():
    x, expected = floats(40, 50), floats(40, 50)
    probe.square_in_parallel(x[::-2, 1::3])
    expected[::-2, 1::3] **= 2
    np.testing.assert_array_equal(x, expected)
