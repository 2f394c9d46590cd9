"""Python's exit, with threads at work in dlbridge. Each test runs in a process of its own."""

from textwrap import dedent

import pytest
from support import run_python

PRELUDE = """
import os, sys, threading, time, dlbridge, dlbridge_probe as probe

def in_daemon(body):
    threading.Thread(target=body, daemon=True).start()

inside = threading.Event()

def stay(*_, sleep=time.sleep):
    "Asks for the GIL again and again, until Python ends the thread."
    inside.set()
    while True:
        sleep(0.001)

class Finalizer:
    "Lets the GIL go while Python finalizes, and gives the other threads time to ask for it."
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

sys.modules["finalizer"] = Finalizer()
"""


def run(code):
    return run_python(PRELUDE + dedent(code), timeout=120).stdout


STAYING = {
    "__index__": "probe.repeat_on_threads(int, Staying(), 0)",
    "__float__": "probe.sleep(Staying())",
    "__fspath__": "probe.as_path(Staying())",
    "property": "probe.as_options(Staying())",
    "__repr__": "repr(probe.echo([Staying()]))",
    "__eq__": "probe.echo({Staying(): 1})[Staying()]",
    "__dlpack__": "dlbridge.from_dlpack(Producer())",
    "__del__ of a result": "probe.fetch_tensors(Dying, 1)",
    "__del__ in a wrapper": "dlbridge.List([Dying()])",
    "__del__ from the queue": "probe.drop_on_thread(Dying)",
}


@pytest.mark.parametrize("name", STAYING)
def test_a_daemon_thread_in_any_python_that_dlbridge_runs_ends_quietly(name):
    output = run(f"""
        class Staying:
            __index__ = __float__ = __fspath__ = __repr__ = __eq__ = stay
            __hash__ = lambda _: 0
            rate = property(stay)
        class Producer:
            __dlpack__ = stay
        class Dying:
            __del__ = stay
        def work():
            {STAYING[name]}
        in_daemon(work)
        print(inside.wait(60))
    """)
    assert output == "True\n"


@pytest.mark.parametrize("start", ["probe.call_forever(f)", "in_daemon(lambda: probe.apply(f))"])
def test_a_callback_that_is_still_inside_torch_ends_quietly(start):
    pytest.importorskip("torch")
    output = run(f"""
        import torch
        def f(x=torch.ones(100, 100)):
            inside.set()
            while True:
                x @ x
        {start}
        print(inside.wait(60))
    """)
    assert output == "True\n"


def test_a_thread_that_has_left_dlbridge_still_ends_and_can_be_joined():
    output = run("""
        import ctypes
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: (probe.echo(1), stay()))
        assert libc.pthread_create(ctypes.byref(thread), None, body, None) == 0
        inside.wait()
        class Joiner:
            def __del__(self, join=libc.pthread_join, thread=thread, body=body, write=os.write):
                write(1, b"%d" % join(thread, None))
        # Newer releases of Python put every such thread to sleep.
        if sys.version_info < (3, 13):
            sys.modules["joiner"] = Joiner()
        else:
            os.write(1, b"0")
    """)
    assert output == "0"


@pytest.mark.parametrize(
    "use", ["probe.call_forever(f)", "[probe.drop_later(make(), i / 20) for i in range(40)]"]
)
def test_python_inside_an_object_of_tvm_ffi_ends_quietly(use):
    pytest.importorskip("tvm_ffi")
    output = run(f"""
        import tvm_ffi
        make = lambda: tvm_ffi.convert(eval("lambda: 0", {{}}))
        f = make()
        {use}
        print("end")
    """)
    assert output == "end\n"


@pytest.mark.parametrize(
    "where", ["park()", "t = threading.Thread(target=park); t.start(); t.join()"]
)
def test_the_exit_does_not_wait_for_a_greenlet_that_cannot_go_on(where):
    pytest.importorskip("greenlet")
    # The timer can run only for as long as the exit waits, with the GIL released.
    output = run(f"""
        import greenlet
        parked = []
        def park():
            parked.append(greenlet.greenlet(probe.apply))
            parked[0].switch(greenlet.getcurrent().switch)
        {where}
        def watch():
            while not probe.is_exiting():
                time.sleep(0.01)
            time.sleep(2)
            os.write(1, b"waited")
        in_daemon(watch)
    """)
    assert output == ""


@pytest.mark.parametrize("module", ["probe", "dlbridge.load_module(probe.PLUGIN_PATH)"])
def test_rust_learns_that_the_exit_has_begun(module):
    output = run(f"""
        import atexit
        is_exiting = {module}.is_exiting
        def engine():
            inside.set()
            while not is_exiting():
                time.sleep(0.001)
            print("stopped")
        probe.call_forever(engine)
        inside.wait()
        atexit.register(lambda: print(is_exiting()))
    """)
    assert output == "False\nstopped\n"


@pytest.mark.parametrize("module", ["dlbridge", "dlbridge_probe"])
@pytest.mark.parametrize("main_is_first", [True, False])
def test_a_subinterpreter_is_refused_and_does_no_harm(module, main_is_first):
    pytest.importorskip("_testcapi")
    in_sub = f"try: import {module}\nexcept ImportError as error: print(error, flush=True)"
    output = run_python(f"""
        import _testcapi
        if {main_is_first}:
            import {module}
        _testcapi.run_in_subinterp({in_sub!r})
        import dlbridge, dlbridge_probe as probe
        print(probe.apply_on_thread(dlbridge.List, [1]), probe.is_exiting())
    """).stdout
    assert output.splitlines()[0] == "dlbridge works only in the main interpreter"
    assert output.splitlines()[1].endswith("False")


def test_a_first_callback_from_the_last_destructors_is_told_of_the_exit():
    done = run_python("""
        import dlbridge_probe as probe

        class Last:
            def __del__(self, apply=probe.apply, print=print):
                try:
                    apply(int)
                except RuntimeError as error:
                    print(error)

        last = Last()
    """)
    assert done.stdout == "ShutdownError: Python is shutting down\n"
