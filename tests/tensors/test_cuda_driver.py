"""Where no producer can order two streams, the CUDA driver does. This one is a mock."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import run_python

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock is an ELF library")

PRELUDE = """
import ctypes, os
from concurrent.futures import ThreadPoolExecutor
import dlbridge, dlbridge_probe as probe
from tensors import handmade
from tensors.handmade import CUDA, Source, StreamProducer, table_class

def load():
    global driver, log, failing, capturing
    driver = ctypes.CDLL(os.environ["MOCK_CUDA"])
    log = (ctypes.c_char * 4096).in_dll(driver, "calls")
    failing = (ctypes.c_char * 32).in_dll(driver, "failing")
    capturing = ctypes.c_int.in_dll(driver, "capturing")

def start(context):
    load()
    ctypes.c_int.in_dll(driver, "started").value = 1
    driver.cuCtxSetCurrent(context)
    calls()

def current(*_):
    context = ctypes.c_long()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return context.value

def on_gpu(index):
    return StreamProducer(0xa0, (CUDA, index))

def calls():
    made, log.value = log.value.decode().split(), b""
    return made

def orderings():
    return [call for call in calls() if call.startswith(("record", "wait", "sync"))]

def refusal(f, kind=BufferError):
    try:
        f()
    except kind as error:
        return str(error)
    raise AssertionError("nothing was raised")

x = dlbridge.from_dlpack(StreamProducer(0xa0, (CUDA, 1)))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", driver, HERE / "mock_cuda.c"], check=True)
    env = {"MOCK_CUDA": str(driver), "PYTHONPATH": str(HERE.parent)}
    return lambda code: run_python(PRELUDE + textwrap.dedent(code), env=env)


def test_the_driver_is_never_loaded_but_is_found_once_it_is(run):
    run("""
        assert "takes the CUDA driver" in refusal(lambda: x.__dlpack__(stream=0xb0))
        load()
        x.__dlpack__(stream=0xb0)
        assert " ".join(calls()) == (
            "get:1 retain:d1 push:c0 create:2 record:a0 wait:b0 destroy:e0 pop:c0 release:d1"
        )
    """)


def test_a_consumers_stream_waits_only_if_it_must(run):
    run("""
        load()
        for stream in 0xa0, -1:
            x.__dlpack__(stream=stream)
            assert calls() == []
        for stream, handle in (None, 0), (1, 0), (2, 2):
            x.__dlpack__(stream=stream)
            assert orderings() == ["record:a0", f"wait:{handle}"]
    """)


def test_a_driver_failure_is_an_error_and_undoes_what_was_done(run):
    run("""
        load()
        undone = {
            "get": "", "retain": "", "push": "release", "create": "pop release",
            "record": "destroy pop release", "wait": "destroy pop release",
        }
        for step, cleanup in undone.items():
            failing.value = step.encode()
            assert "failed with code 999" in refusal(lambda: x.__dlpack__(stream=0xb0))
            names = [call.split(":")[0] for call in calls()]
            assert names[names.index(step) + 1 :] == cleanup.split(), names
    """)


def test_a_later_argument_visits_the_calls_stream_and_returns_to_its_own(run):
    run("""
        load()
        first = StreamProducer(0xb0, (CUDA, 1))
        there, back = ["record:a0", "wait:b0"], ["record:b0", "wait:a0"]
        for later in x, table_class(stream=0xa0)(Source(device=(CUDA, 1))):
            assert probe.streams_of(first, later) == [(0xb0, 0xb0)] * 2
            assert orderings() == there + back

        # These order the way there themselves.
        with_method = table_class(stream=0xa0, with_method=True)(Source(device=(CUDA, 1)))
        for later in StreamProducer(0xa0, (CUDA, 1)), with_method:
            probe.streams_of(first, later)
            assert (later.streams, orderings()) == ([0xb0], back)

        def fail(*tensors):
            assert orderings() == there
            raise BufferError

        refusal(lambda: probe.apply(fail, first, x))
        assert orderings() == back

        probe.streams_of(first, probe.read_only_alias(x))
        assert orderings() == there
        assert probe.stream_around(first, lambda: x) == (0xb0, 0xb0)
        assert orderings() == there
    """)


def test_a_tensor_visits_the_stream_of_a_foreign_call(run):
    run("""
        import tvm_ffi
        load()
        during = []
        kernel = tvm_ffi.convert(lambda first, rest: during.extend(orderings()))
        held = probe.echo([x])
        probe.apply(kernel, StreamProducer(0xb0, (CUDA, 1)), held)
        assert (during, orderings()) == (["record:a0", "wait:b0"], ["record:b0", "wait:a0"])
    """)


def test_the_per_thread_stream_may_have_been_another_threads(run):
    run("""
        def elsewhere(f):
            ThreadPoolExecutor().submit(f).result()
            return orderings()

        load()
        y = dlbridge.from_dlpack(StreamProducer(2))
        probe.streams_of(StreamProducer(2), StreamProducer(2))
        assert calls() == []
        # The default stream waits for the per-thread streams of all threads.
        assert elsewhere(lambda: y.__dlpack__(stream=2)) == ["record:0", "wait:2"]
        assert elsewhere(lambda: probe.cuda_view(y)) == ["record:0", "wait:2"]
        assert elsewhere(lambda: y.__dlpack__(stream=0xb0)) == ["record:0", "wait:b0"]
        assert elsewhere(lambda: y.__dlpack__(stream=1)) == []
        capturing.value = 1
        y.__dlpack__(stream=2)
        assert orderings() == []
    """)


def test_the_host_waits_for_what_goes_to_tensorflow(run):
    run("""
        import sys, types
        # A real TensorFlow takes no tensor of a GPU that it lacks.
        tf = sys.modules["tensorflow"] = types.ModuleType("tensorflow")
        tf.Tensor = type("Tensor", (), {"__module__": "tensorflow"})
        dlpack = types.SimpleNamespace(from_dlpack=lambda capsule: orderings())
        tf.experimental = types.SimpleNamespace(dlpack=dlpack)
        load()
        assert probe.plain_as(x, tf.Tensor) == ["synchronize:a0"]
        assert probe.plain_as(StreamProducer(1), tf.Tensor) == ["synchronize:0"]
    """)


def test_a_tensor_that_leaves_through_a_table_is_ordered(run):
    run("""
        load()
        probe.plain_as(x, table_class(stream=0xb0, consume=lambda taken: taken)).delete()
        assert orderings() == ["record:a0", "wait:b0"]
        handmade.table_of(dlbridge.Tensor).describe(x, handmade.DLTensor())
        assert orderings() == ["record:a0", "wait:0"]
    """)


def test_rocm_streams_are_never_given_to_the_cuda_driver(run):
    run("""
        load()
        amd = dlbridge.from_dlpack(StreamProducer(0xa0, (handmade.ROCM, 0)))
        assert "use one stream" in refusal(lambda: amd.__dlpack__(stream=0xb0))
        assert calls() == []
    """)


def test_the_first_gpu_among_the_arguments_is_current_during_the_call(run):
    run("""
        import asyncio
        library = dlbridge.load_module(probe.PLUGIN_PATH)
        start(0xc0)
        for side in probe, library:
            assert side.apply(current, Source().capsule(), on_gpu(1), on_gpu(2)) == 0xc1
            assert calls() == ["get:1", "retain:d1", "set:c1", "set:c0", "release:d1"]
            assert side.apply(current, [StreamProducer(0xa0, (handmade.CUDA_MANAGED, 2))]) == 0xc2
            assert side.apply(current, x) == 0xc1
            seen, pooled = [], table_class(allocate=handmade.Pool())(Source(device=(CUDA, 3)))
            side.Workspace().filled(pooled, lambda *_: seen.append(current()))
            assert (seen, current()) == ([0xc3], 0xc0)
            assert (asyncio.run(side.look_when_polled(x, current)), current()) == (0xc1, 0xc0)
            calls()

        # A thread that has not used CUDA is left without a context.
        fresh = ThreadPoolExecutor().submit(lambda: (probe.apply(current, x), current()))
        assert fresh.result() == (0xc1, 0)

        # The caller's own context on the right GPU stays, and a call on the CPU asks nothing.
        start(0xf1)
        assert (probe.apply(current, x), calls()) == (0xf1, ["get:1"])
        assert (probe.apply(current, Source().capsule()), calls()) == (0xf1, [])
    """)


def test_the_earlier_gpu_is_restored_on_every_exit(run):
    run("""
        from greenlet import getcurrent, greenlet

        def nested(_):
            assert probe.apply(current, on_gpu(2)) == 0xc2
            assert current() == 0xc1
            driver.cuCtxSetCurrent(0xc3)
            raise BufferError

        start(0xc0)
        refusal(lambda: probe.apply(nested, x))
        refusal(lambda: probe.streams_of(x, "text"), TypeError)
        probe.apply(lambda _: driver.cuCtxSetCurrent(0xc3), on_gpu(0))
        assert current() == 0xc0

        main = getcurrent()
        for order in (0, 1), (1, 0):
            waiting = [greenlet(probe.apply) for _ in order]
            for index, call in enumerate(waiting):
                call.switch(lambda _: main.switch(), on_gpu(index + 1))
            for index in order:
                waiting[index].switch()
            assert current() == 0xc0

        calls()
        for step, cleanup in ("retain", []), ("set", ["release:d1"]):
            failing.value = step.encode()
            why = refusal(lambda: probe.apply(lambda _: 1 / 0, x), RuntimeError)
            assert why.startswith("cannot make cuda:1 the current GPU"), why
            assert (calls()[2 + len(cleanup) :], current()) == (cleanup, 0xc0)
        # No kernel can run on a GPU that the driver does not know.
        failing.value = b"get"
        assert probe.apply(current, x) == 0xc0
    """)


def test_a_foreign_function_has_its_gpu_current_whoever_calls_it(run):
    run("""
        import sys
        sys.modules["torch"] = None  # tvm_ffi would take seconds to import it.
        import tvm_ffi
        start(0xc0)
        kernel = tvm_ffi.convert(current)
        assert dlbridge.convert_func(kernel)(on_gpu(2)) == 0xc2
        assert dlbridge.Executor().submit(kernel, [x]).result() == 0xc1
        assert current() == 0xc0
    """)


def test_a_new_tensor_follows_its_allocators_stream(run):
    run("""
        load()
        pool = handmade.Pool()
        pooled = table_class(stream=0xa0, allocate=pool)
        held = dlbridge.from_dlpack(pooled(Source(device=(CUDA, 1))))
        first = dlbridge.from_dlpack(StreamProducer(0xb0, (CUDA, 1)))
        layouts = probe.apply(lambda _, y: probe.new_empty_layout(y, "float32"), first, held)
        assert layouts == [(made.address, 0xb0, True) for made in pool.made]
        assert orderings() == ["record:a0", "wait:b0"] * 3 + ["record:b0", "wait:a0"]

        # Managed memory is cleared from the host, once the kernels that had it before are done.
        new = probe.new_empty(pooled(Source(device=(handmade.CUDA_MANAGED, 1))), "float32", [4])
        assert (pool.made[-1].memory[:5], orderings()) == ([0, 0, 0, 0, 4], ["synchronize:a0"])
    """)
