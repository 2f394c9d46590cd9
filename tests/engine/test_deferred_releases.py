"""Where and when Python objects are released, once a thread without the GIL has dropped them."""

import asyncio
import os
import sysconfig
import threading
import time

import dlbridge
import dlbridge_probe as probe
import pytest
from support import run_python

PATIENCE = 30

# Free-threaded Python hands an object back to the thread that made it, if that thread still runs.
# So these tests make their objects on threads that end. A task's arguments cannot be made there.
frees_on_any_thread = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="the main thread frees what it made"
)


class Watched:
    """Calls `on_release` when it is freed."""

    def __init__(self, on_release):
        self.on_release = on_release

    def __del__(self):
        self.on_release()


def drop_after_the_call(on_release):
    probe.drop_later(probe.apply_on_thread(Watched, on_release), 0.1)


def test_a_release_does_not_need_a_main_thread_that_is_blocked():
    released = threading.Event()
    drop_after_the_call(released.set)
    assert released.wait(PATIENCE)


def test_a_release_does_not_need_a_main_thread_that_is_busy():
    released, deadline = [], time.monotonic() + PATIENCE
    drop_after_the_call(lambda: released.append(True))
    while not released and time.monotonic() < deadline:
        pass
    assert released


def test_a_release_does_not_need_a_main_thread_that_is_idle_in_asyncio():
    async def main():
        loop, released = asyncio.get_running_loop(), asyncio.Event()
        drop_after_the_call(lambda: loop.call_soon_threadsafe(released.set))
        await asyncio.wait_for(released.wait(), PATIENCE)

    asyncio.run(main())


def test_a_slow_destructor_holds_up_no_later_release():
    begun, released = threading.Event(), threading.Event()
    drop_after_the_call(lambda: (begun.set(), released.wait(2 * PATIENCE)))
    assert begun.wait(PATIENCE)
    drop_after_the_call(released.set)
    assert released.wait(PATIENCE)


def test_a_destructor_may_want_a_lock_that_the_caller_holds():
    lock, released = threading.RLock(), threading.Event()

    def on_release():
        with lock:
            released.set()

    with lock:
        probe.drop_on_thread(lambda: Watched(on_release))
    assert released.wait(PATIENCE)


def after_a_call(holder):
    probe.drop_on_thread(holder.pop)


def before_a_callback(holder):
    probe.drop_on_thread_held(holder.pop)
    probe.apply_held(int)


def between_calls(holder):
    probe.drop_later(holder.pop(), 0.1)


def as_a_task(holder):
    executor, gate = dlbridge.Executor(), threading.Event()
    executor.submit(gate.wait)
    executor.submit(id, holder.pop())
    gate.set()
    executor.wait()


@pytest.mark.parametrize(
    "drop",
    [
        after_a_call,
        before_a_callback,
        between_calls,
        pytest.param(as_a_task, marks=frees_on_any_thread),
    ],
)
def test_a_workers_generator_leaves_its_blocks_outside_the_main_threads(drop):
    torch = pytest.importorskip("torch")
    closed = threading.Event()

    def batches():
        try:
            with torch.inference_mode():
                yield
        finally:
            closed.set()

    holder = [probe.apply_on_thread(batches)]
    probe.apply_on_thread(holder[0].__next__)
    with torch.inference_mode():
        drop(holder)
        assert closed.wait(PATIENCE)
        assert torch.is_inference_mode_enabled()


def test_a_thread_releases_what_it_dropped_itself():
    threads = []
    probe.store(Watched(lambda: threads.append(threading.get_ident())))
    probe.store(None)
    assert threads == [threading.get_ident()]


@pytest.mark.parametrize("wrap", ["convert", "Array", "Map"])
def test_dropping_an_object_of_tvm_ffi_never_waits_for_the_gil(wrap):
    pytest.importorskip("tvm_ffi")
    run_python(f"""
        import functools, weakref, dlbridge_probe as probe, tvm_ffi
        # Free-threaded Python would leave a module's own function to the collector.
        holder = [functools.partial(int)]
        alive = weakref.ref(holder[0])
        shape = dict(convert=lambda f: f, Array=lambda f: [f], Map=lambda f: dict(f=f))["{wrap}"]
        probe.drop_on_thread_held(lambda: tvm_ffi.{wrap}(shape(holder.pop())))
        probe.sleep(0)
        assert alive() is None
    """)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads in /proc")
def test_only_a_workers_drop_starts_a_thread_and_that_ends():
    run_python("""
        import os, threading, time, dlbridge, dlbridge_probe as probe
        threads = lambda: len(os.listdir("/proc/self/task"))
        for _ in range(100):
            probe.store(lambda: 0)
            assert threads() == 1
        probe.drop_later(lambda: 0, 0)
        while threads() > 1:
            time.sleep(0.01)
    """)


def test_a_forked_child_releases_although_its_parent_was_about_to():
    run_python("""
        import os, threading, warnings, weakref, dlbridge_probe as probe
        warnings.simplefilter("ignore", DeprecationWarning)
        probe.drop_on_thread_held(lambda: lambda: 0)
        if os.fork() == 0:
            released, holder = threading.Event(), [probe.apply_on_thread(lambda: lambda: 0)]
            weakref.finalize(holder[0], released.set)
            probe.drop_later(holder.pop(), 0.1)
            os._exit(not released.wait(30))
        assert os.wait()[1] == 0
    """)


@frees_on_any_thread
def test_an_executor_releases_a_tasks_arguments_on_its_own_thread():
    executor, gate, threads = dlbridge.Executor(), threading.Event(), []
    executor.submit(gate.wait)
    executor.submit(id, Watched(lambda: threads.append(threading.get_ident())))
    gate.set()
    worker = executor.submit(threading.get_ident).result()
    assert threads == [worker]
