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
    global log, failing, capturing
    driver = ctypes.CDLL(os.environ["MOCK_CUDA"])
    log = (ctypes.c_char * 4096).in_dll(driver, "calls")
    failing = (ctypes.c_char * 32).in_dll(driver, "failing")
    capturing = ctypes.c_int.in_dll(driver, "capturing")

def calls():
    made, log.value = log.value.decode().split(), b""
    return made

def orderings():
    return [call for call in calls() if call.startswith(("record", "wait", "sync"))]

def refusal(f):
    try:
        f()
    except BufferError as error:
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
