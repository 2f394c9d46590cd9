"""`__dlpack__`, exchange tables and buffers, apart from any framework."""

import array
import ctypes
import mmap

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from tensors import handmade
from tensors.handmade import OldProducer, Producer, Source, table_class


def test_the_versioned_form_is_asked_for_first():
    producer = Producer(Source())
    probe.sum_f32(producer)
    assert producer.calls == [{"max_version": (1, 4)}]


def test_an_older_producer_is_asked_again():
    producer = OldProducer(Source())
    assert probe.sum_f32(producer) == 6
    assert producer.calls == [{"stream": None}]


def test_dlpack_device_is_optional():
    class Bare:
        def __dlpack__(self):
            return Source().capsule(versioned=False)

    assert probe.sum_f32(Bare()) == 6


class RefusalError(TypeError):
    pass


@pytest.mark.parametrize("error", [BufferError("no"), RefusalError("no"), KeyboardInterrupt()])
def test_a_producers_refusal_arrives_unchanged_and_is_not_retried(error):
    calls = []

    class Refusing:
        def __dlpack__(self, **keywords):
            calls.append(keywords)
            raise error

    with pytest.raises(type(error)) as caught:
        probe.sum_f32(Refusing())
    assert (caught.value is error, len(calls)) == (True, 1)


class NoCapsule:
    def __dlpack__(self, **_):
        return 5


class OptedOut:
    __dlpack__ = None


OTHER = b"other"  # a capsule only points at its name
NOT_TENSORS = {
    "None": None,
    "int": 1,
    "float": 1.5,
    "str": "text",
    "list": [1.0],
    "dict": {},
    "object": object(),
    "class": np.ndarray,
    "function": print,
    "other capsule": handmade.new_capsule(8, OTHER, None),
    "nameless capsule": handmade.new_capsule(8, None, None),
    "no capsule": NoCapsule(),
    "opted out": OptedOut(),
    "text buffer": memoryview(b"ab").cast("c"),
    "swapped buffer": memoryview(np.zeros(2, ">f4")),
    "struct buffer": memoryview(np.zeros(2, "f4,i4")),
}


@pytest.mark.parametrize("name", NOT_TENSORS)
@pytest.mark.parametrize("take", [probe.sum_f32, probe.plain_sum, dlbridge.from_dlpack])
def test_anything_else_is_a_silent_type_error(name, take, capfd):
    with pytest.raises(TypeError, match=r"argument 'x'|the value"):
        take(NOT_TENSORS[name])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("majors", [(1,), (2, 1), (3, 2, 1, 0)])
def test_the_table_of_our_major_version_is_found_and_preferred(majors):
    holder = table_class(majors=majors, with_method=True)(Source())
    assert probe.sum_f32(holder) == 6
    assert (holder.calls, holder.source.counts) == ([], (1, 1))


def test_a_chain_without_our_version_leaves_the_method():
    holder = table_class(majors=(3, 2), with_method=True)(Source())
    assert (probe.sum_f32(holder), len(holder.calls)) == (6, 1)
    with pytest.raises(TypeError, match="must be a float32 tensor"):
        probe.sum_f32(table_class(majors=(2,))(Source()))


def test_a_chain_that_loops_ends():
    cls = table_class(majors=(2,), with_method=True)
    table = handmade.table_of(cls)
    table.previous = ctypes.addressof(table)
    assert probe.sum_f32(cls(Source())) == 6


def test_a_subclass_that_overrides_the_method_skips_the_table():
    class Overriding(table_class()):
        def __dlpack__(self, **_):
            return Source((2,)).capsule()

    holder = Overriding(Source())
    assert (probe.sum_f32(holder), holder.source.counts) == (1, (0, 0))


def test_a_tables_exception_arrives():
    # A ctypes callback cannot raise, but this C function does when `__bool__` does.
    class Refusing(table_class(export=handmade.FromObject(("PyObject_IsTrue", ctypes.pythonapi)))):
        def __bool__(self):
            raise KeyError("from the table")

    with pytest.raises(KeyError, match="from the table"):
        probe.sum_f32(Refusing(None))


def test_a_table_that_exports_nothing_is_an_error():
    cls = table_class(export=handmade.FromObject(lambda holder, out: 0))
    with pytest.raises(BufferError, match="exported no tensor"):
        probe.sum_f32(cls(None))


def test_results_go_out_through_the_first_arguments_table():
    cls = table_class(consume=lambda taken: taken)
    taken, address = probe.arange_like(cls(Source((2, 3))))
    assert (taken.dl.data, taken.shape, taken.strides) == (address, (2, 3), (3, 1))
    assert (taken.managed.major, taken.managed.flags, taken.dtype) == (1, 0, handmade.FLOAT32)
    taken.delete()


def test_a_table_hears_that_a_tensor_is_read_only():
    source = Source(flags=handmade.READ_ONLY)
    taken = probe.plain_as(source.capsule(), table_class(consume=lambda taken: taken))
    assert (taken.managed.flags, source.counts) == (handmade.READ_ONLY, (1, 0))
    taken.delete()
    probe.stream_on("cpu")
    assert source.counts == (1, 1)


@pytest.mark.parametrize("consume", [lambda taken: None, handmade.Taken.delete])
def test_a_failing_consumer_may_or_may_not_run_the_deleter(consume):
    source = Source()
    with pytest.raises(SystemError):
        probe.plain_as(source.capsule(), table_class(consume=consume))
    assert source.counts == (1, 1)


def test_a_class_with_from_dlpack_gets_its_own_kind():
    class Own(Producer):
        @classmethod
        def from_dlpack(cls, tensor):
            return cls(np.from_dlpack(tensor))

    result, address = probe.arange_like(Own(Source()))
    assert (type(result), result.source.ctypes.data) == (Own, address)


@pytest.mark.parametrize("first", [Producer(Source()), table_class()(Source()), bytearray(4)])
def test_a_kind_that_cannot_be_made_is_answered_with_a_native_tensor(first):
    assert type(probe.arange_like(first)[0]) is dlbridge.Tensor


@pytest.mark.parametrize("cls", [int, Producer, 5])
def test_such_a_kind_cannot_be_asked_for(cls):
    with pytest.raises(TypeError, match="tensor_cls must be"):
        probe.plain_as(Source().capsule(), cls)


@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_an_array_module_array_is_shared(code):
    numbers = array.array(code, [1, 2, 3])
    assert probe.address_of(numbers) == numbers.buffer_info()[0]
    assert (probe.layout_of(numbers)[0], probe.real_sum(numbers)) == (np.dtype(code).name, 6)


def test_a_memoryview_keeps_its_shape_and_strides():
    view = memoryview(array.array("f", range(6)))
    assert probe.elements_f32(view[::-2]) == [5, 3, 1]
    assert probe.layout_of(view.cast("B").cast("f", (2, 3)))[1:3] == ([2, 3], [3, 1])
    assert probe.elements_f32(view[4:5].cast("B").cast("f", ())) == [4]
    probe.fill_f32(view[::2], 9)
    assert view.tolist() == [9, 1, 9, 3, 9, 5]


def test_a_ctypes_array_is_shared():
    matrix = (ctypes.c_float * 2 * 2)((1, 2), (3, 4))
    assert probe.elements_f32(matrix) == [1, 2, 3, 4]
    assert probe.address_of(matrix) == ctypes.addressof(matrix)


def test_a_mapping_is_shared_and_cannot_close_while_it_is_held():
    with mmap.mmap(-1, 8) as mapping:
        tensor = dlbridge.from_dlpack(mapping)
        probe.fill_bytes(tensor, 7)
        assert mapping[:] == b"\7" * 8
        with pytest.raises(BufferError):
            mapping.close()
        del tensor


def test_a_buffer_is_released_after_success_and_failure():
    buffer = bytearray(4)
    probe.fill_bytes(buffer, 1)
    with pytest.raises(TypeError):
        probe.sum_f32(buffer)
    buffer.append(2)
    assert buffer == b"\1\1\1\1\2"


@pytest.mark.parametrize(
    "buffer",
    [bytes(4), memoryview(bytearray(4)).toreadonly(), mmap.mmap(-1, 4, access=mmap.ACCESS_READ)],
)
def test_a_read_only_buffer_stays_so(buffer):
    assert probe.bytes_of(buffer) == [0] * 4
    with pytest.raises(TypeError, match="writable"):
        probe.fill_bytes(buffer, 1)
