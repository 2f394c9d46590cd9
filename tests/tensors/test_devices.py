"""Tensors off the host, and their streams, from producers that record their calls."""

import glob
import threading

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from greenlet import getcurrent, greenlet
from tensors import handmade
from tensors.handmade import (
    CPU,
    CUDA,
    CUDA_HOST,
    CUDA_MANAGED,
    OPENCL,
    ROCM,
    ROUTES,
    OldProducer,
    Producer,
    Source,
    StreamProducer,
    table_class,
)
from tensors.kinds import KINDS

SIDE, OTHER = 0x5000, 0x6000

pytestmark = pytest.mark.skipif(
    bool(glob.glob("/dev/nvidia[0-9]*")), reason="a real driver would follow the made-up streams"
)


def off_host(device=CUDA, index=0):
    """Its address is not mapped, so any access from the host would crash."""
    return Source(device=(device, index), data=0x1000)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("device", "name"), [(CUDA, "cuda"), (ROCM, "rocm"), (OPENCL, "opencl"), (99, "device99")]
)
def test_a_tensor_off_the_host_passes_through(route, device, name):
    source = off_host(device, 3)
    x = probe.echo(dlbridge.from_dlpack(ROUTES[route](source)))
    capsule = x.__dlpack__(max_version=(1, 0))
    dl = handmade.peek(capsule).dl
    assert (str(x.device), x.data_ptr()) == (f"{name}:3", 0x1000)
    assert (dl.data, dl.device_type, dl.device_id) == (0x1000, device, 3)
    del x, capsule
    assert source.counts == (1, 1)


@pytest.mark.parametrize("device", [CUDA, ROCM, OPENCL, 99])
@pytest.mark.parametrize(
    "access",
    [
        probe.sum_f32,
        probe.real_sum,
        probe.bytes_of,
        probe.converted_f32,
        probe.copy_of,
        lambda x: probe.fill_f32(x, 0),
        lambda x: dlbridge.from_dlpack(x).__dlpack__(copy=True),
    ],
)
def test_host_access_is_an_error(device, access):
    with pytest.raises((TypeError, BufferError), match=r"on the CPU, got|off the host"):
        access(Producer(off_host(device)))


@pytest.mark.parametrize("device", [CUDA_HOST, 11, CUDA_MANAGED])
def test_pinned_and_managed_memory_is_readable(device):
    assert probe.sum_f32(Producer(Source(device=(device, 0)))) == 6


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_pinned_memory_reaches_every_framework(kind):
    pinned = Producer(Source(device=(CUDA_HOST, 0)))
    result = probe.in_kind_of(kind.make(np.ones(1, np.float32)), pinned)
    assert (probe.sum_f32(result), type(result) is dlbridge.Tensor) == (6, False)


@pytest.mark.parametrize(("told", "exported"), [(CUDA_HOST, CPU), (CPU, CUDA_HOST)])
def test_a_producer_may_contradict_itself_about_pinning(told, exported):
    producer = Producer(Source(device=(exported, 0)))
    producer.source.device = (told, 0)
    assert (probe.sum_f32(producer), producer.streams) == (6, ["absent"])


def test_a_device_view_has_what_a_kernel_needs():
    assert probe.cuda_view(StreamProducer(SIDE, (CUDA, 2))) == (0x7000_0000, 2, SIDE)
    with pytest.raises(TypeError, match=r"on a CUDA device, got .*; move it there first"):
        probe.cuda_view(Source().capsule())


@pytest.mark.parametrize("cls", [Producer, OldProducer])
@pytest.mark.parametrize(("device", "number"), [(CUDA, 1), (CUDA_MANAGED, 1), (ROCM, 0)])
def test_the_default_stream_is_passed_by_its_number(cls, device, number):
    producer = cls(off_host(device))
    assert (probe.streams_of(producer), producer.streams) == ([(0, 0)], [number])


def test_a_device_without_streams_is_given_none():
    producer = Producer(off_host(OPENCL))
    assert (probe.streams_of(producer), producer.streams) == ([(0, 0)], ["absent"])


@pytest.mark.parametrize(("told", "handle"), [(SIDE, SIDE), (2, 2), (1, 0), (None, 0)])
def test_the_producers_current_stream_is_adopted(told, handle):
    producer = StreamProducer(told)
    assert probe.streams_of(producer) == [(handle, handle)]
    assert probe.plain_stream(producer) == handle
    assert producer.streams == [told or 1] * 2


def test_a_producer_may_refuse_the_cuda_array_interface():
    class Refusing(Producer):
        @property
        def __cuda_array_interface__(self):
            raise TypeError("no such dtype")

    assert probe.streams_of(Refusing(off_host())) == [(0, 0)]


def test_a_tables_current_stream_is_adopted_without_synchronising():
    cls = table_class(stream=SIDE, with_method=True)
    first, second = cls(off_host()), cls(off_host())
    assert probe.streams_of(first, second) == [(SIDE, SIDE)] * 2
    assert first.calls == second.calls == []


def test_the_first_tensor_on_each_device_decides():
    first, second, elsewhere = (
        StreamProducer(SIDE),
        StreamProducer(OTHER),
        StreamProducer(OTHER, (CUDA, 1)),
    )
    assert probe.streams_of(first, second, elsewhere) == [(SIDE, SIDE)] * 2 + [(OTHER, OTHER)]
    assert (second.streams, elsewhere.streams) == ([SIDE], [OTHER])


@pytest.mark.parametrize("kinds", [(CUDA, CUDA_MANAGED), (CUDA_MANAGED, CUDA)])
def test_a_gpu_and_its_managed_memory_have_one_stream(kinds):
    first, second = StreamProducer(SIDE, (kinds[0], 0)), StreamProducer(OTHER, (kinds[1], 0))
    assert probe.streams_of(first, second) == [(SIDE, SIDE)] * 2
    assert probe.stream_around(first, lambda: second) == (SIDE, SIDE)
    assert second.streams == [SIDE] * 2
    assert probe.stream_on("cuda:0") == probe.stream_on("cuda_managed:0") == 0


def test_a_table_on_another_stream_is_asked_through_its_method():
    holder = table_class(stream=OTHER, with_method=True)(off_host())
    assert probe.streams_of(StreamProducer(SIDE), holder) == [(SIDE, SIDE)] * 2
    assert (holder.streams, holder.source.counts) == ([SIDE], (2, 2))


def test_a_stored_tensor_brings_its_stream_back():
    x = dlbridge.from_dlpack(StreamProducer(SIDE))
    assert (probe.stream_on("cuda:0"), probe.streams_of(x)) == (0, [(SIDE, SIDE)])


def test_a_callbacks_result_is_asked_for_on_the_calls_stream():
    result = StreamProducer(OTHER)
    assert probe.stream_around(StreamProducer(SIDE), lambda: result) == (SIDE, SIDE)
    assert result.streams == [SIDE]


def test_a_nested_call_has_its_own_stream_and_other_threads_theirs():
    seen = []

    def callback():
        seen.append(probe.streams_of(StreamProducer(OTHER)))
        seen.append(probe.streams_of(Producer(off_host())))
        thread = threading.Thread(target=lambda: seen.append(probe.stream_on("cuda:0")))
        thread.start()
        thread.join()

    assert probe.stream_around(StreamProducer(SIDE), callback) == (None, SIDE)
    assert seen == [[(OTHER, OTHER)], [(SIDE, SIDE)], 0]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_calls_in_two_greenlets_keep_their_streams_and_leave_none_behind(order):
    main, streams = getcurrent(), (SIDE, OTHER)

    def callback():
        main.switch()
        return Producer(off_host())

    calls = [greenlet(probe.stream_around) for _ in streams]
    for call, stream in zip(calls, streams, strict=True):
        call.switch(StreamProducer(stream), callback)
    for index in order:
        assert calls[index].switch() == (streams[index], streams[index])
    assert probe.stream_on("cuda:0") == 0


class Failing(StreamProducer):
    def __dlpack__(self, **_):
        raise BufferError


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (probe.sum_f32, TypeError),
        (probe.plain_sum, TypeError),
        (lambda x: probe.streams_of(x, "text"), TypeError),
        (lambda x: probe.streams_of(Failing(OTHER)), BufferError),
        (lambda x: probe.stream_around(x, interrupt), KeyboardInterrupt),
        (probe.panic_holding, dlbridge.PanicError),
    ],
)
def test_the_stream_is_restored_on_every_exit(call, error):
    def fail():
        with pytest.raises(error):
            call(StreamProducer(OTHER))

    assert probe.stream_around(StreamProducer(SIDE), fail) == (None, SIDE)
    assert probe.stream_on("cuda:0") == 0
    fail()
    assert probe.stream_on("cuda:0") == 0


def test_an_owned_tensor_can_be_held_until_the_device_is_done():
    producer = StreamProducer(SIDE)
    held = dlbridge.from_dlpack(producer)
    probe.cuda_view(held)
    assert producer.source.counts == (1, 0)
    del held
    assert producer.source.counts == (1, 1)
