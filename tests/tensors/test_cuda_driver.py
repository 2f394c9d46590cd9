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
import dlbridge, dlbridge_probe as probe
from tensors import handmade
from tensors.handmade import CUDA, Source, StreamProducer, table_class

def load():
    global log, failing
    driver = ctypes.CDLL(os.environ["MOCK_CUDA"])
    log = (ctypes.c_char * 4096).in_dll(driver, "calls")
    failing = (ctypes.c_char * 32).in_dll(driver, "failing")

def calls():
    made, log.value = log.value.decode().split(), b""
    return made

def orderings():
    return [call for call in calls() if call.startswith(("record", "wait"))]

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


def test_later_arguments_are_ordered_before_the_calls_stream(run):
    run("""
        load()
        holder = table_class(stream=0xa0)(Source(device=(CUDA, 1)))
        for later in x, holder:
            assert probe.streams_of(StreamProducer(0xb0, (CUDA, 1)), later) == [(0xb0, 0xb0)] * 2
            assert orderings() == ["record:a0", "wait:b0"]
        assert probe.stream_around(StreamProducer(0xb0, (CUDA, 1)), lambda: x) == (0xb0, 0xb0)
        assert orderings() == ["record:a0", "wait:b0"]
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
