"""Executors, on their own and inside eager calls."""

import gc
import os
import threading
import time
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge import Executor, Spec, py_func, submit


def fail(error):
    raise error


def executor_threads():
    names = []
    for task in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{task}/comm") as name:
                names.append(name.read())
        except OSError:  # the thread has just ended
            continue
    return sum(name.startswith("dlbridge-exec") for name in names)


def wait_until_no_executor_thread():
    gc.collect()
    deadline = time.monotonic() + 30
    while executor_threads():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_synchronous_executor_runs_the_task_at_once():
    future = Executor(asynchronous=False).submit(threading.get_ident)
    assert future.done() and future.result() == threading.get_ident()


def test_a_future_returns_its_exception():
    executor, go, error = Executor(), threading.Event(), KeyError("why")
    waiting, failing = executor.submit(go.wait), executor.submit(fail, error)
    with pytest.raises(TimeoutError):
        failing.exception(timeout=0)
    go.set()
    assert waiting.exception() is None and failing.exception() is error


def test_an_asynchronous_executor_runs_tasks_in_order_on_one_other_thread():
    executor, go, seen = Executor(), threading.Event(), []
    first = executor.submit(go.wait)
    futures = [
        executor.submit(lambda i: seen.append(i) or threading.get_ident(), i) for i in range(50)
    ]
    assert not first.done() and not seen
    with pytest.raises(TimeoutError):
        first.result(timeout=0.01)
    go.set()
    executor.wait()
    assert seen == list(range(50))
    (thread,) = {future.result() for future in futures}
    assert thread != threading.get_ident()


def test_the_thread_starts_with_the_first_task_and_ends_with_the_executor():
    wait_until_no_executor_thread()
    executor = Executor()
    executor.wait()
    assert executor_threads() == 0
    executor.submit(int).result()
    assert executor_threads() == 1
    last = executor.submit(time.sleep, 0.05)
    del executor
    assert last.result() is None
    wait_until_no_executor_thread()


def test_native_functions_and_tensors():
    executor, x, out = Executor(), torch.ones(3), torch.zeros(3)
    executor.submit(probe.double_into, x, out)
    assert executor.submit(probe.sum_f32, out).result() == 6
    assert executor.submit(lambda y: y, x).result() is x


@pytest.mark.parametrize("value", [[1], {"a": (1,)}, np.ones(2), np.array(["a"]), 2**80, None])
def test_a_python_task_takes_and_gives_python_objects_untouched(value):
    executor = Executor()
    assert executor.submit(lambda: value).result() is value
    assert executor.submit(lambda x, *, y: x is y is value, value, y=value).result()


def test_a_native_task_takes_keywords():
    assert Executor().submit(probe.sum_f32, x=np.ones(3, np.float32)).result() == 3


def test_a_failure_cancels_what_is_queued_behind_it():
    executor, go, ran, first = Executor(), threading.Event(), [], KeyError("first")
    before = executor.submit(go.wait)
    failed = executor.submit(fail, first)
    behind = [executor.submit(ran.append, 1), executor.submit(fail, ValueError("second"))]
    go.set()
    for wait in failed.result, behind[0].result, behind[1].result, executor.wait:
        with pytest.raises(KeyError) as caught:
            wait()
        assert caught.value is first
    assert [f.cancelled() for f in (before, failed, *behind)] == [False, False, True, True]
    assert not ran and before.result() is True
    assert executor.submit(lambda: "again").result() == "again"
    executor.wait()


def test_each_thread_has_a_current_executor():
    assert not Executor.current().asynchronous
    with Executor() as outer:
        assert Executor.current() == outer and probe.executor_is_asynchronous()
        assert not probe.apply_on_thread(probe.executor_is_asynchronous)
        with Executor() as inner:
            assert Executor.current() == inner != outer
        future = submit(time.sleep, 0.02)
    assert future.done() and not Executor.current().asynchronous


def test_a_failure_outside_any_executor_does_not_stop_later_tasks():
    failed = submit(fail, KeyError())
    assert submit(lambda: 1).result() == 1
    with pytest.raises(KeyError):
        failed.result()


def test_a_with_block_reports_its_own_exception_first():
    with pytest.raises(KeyError), Executor():
        submit(fail, KeyError())
    with pytest.raises(ValueError), Executor():
        submit(fail, KeyError())
        raise ValueError


def test_a_task_that_waits_for_its_own_executor_fails_instead_of_hanging():
    executor = Executor()
    with pytest.raises(RuntimeError, match="cannot wait for the executor that runs it"):
        executor.submit(executor.wait).result(timeout=30)
    with pytest.raises(RuntimeError):
        executor.wait()


def test_a_future_whose_traceback_leads_back_to_it_is_collected():
    def read():
        future, marker = submit(fail, KeyError()), np.ones(1)
        with pytest.raises(KeyError):
            future.result()
        return weakref.ref(marker)

    alive = read()
    gc.collect()
    assert alive() is None


def test_bad_submissions():
    with pytest.raises(TypeError, match="argument 'f' must be callable"):
        submit(3)
    with pytest.raises(RuntimeError, match="entered last"):
        Executor().__exit__(None, None, None)


def eager(f, out=(), **options):
    return py_func(f, out, "eager", **options)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_an_eager_call_has_a_fresh_executor_and_restores_the_old_one(asynchronous):
    seen = []

    def record(raises):
        seen.append(Executor.current())
        if raises:
            raise KeyError

    op = eager(record, asynchronous=asynchronous)
    with Executor() as outer:
        op(False)
        with pytest.raises(KeyError):
            op(True)
        assert Executor.current() == outer
    assert len({outer, *seen}) == 3
    assert [executor.asynchronous for executor in seen] == [asynchronous] * 2


def test_an_eager_call_waits_for_native_and_python_work():
    def f():
        out = np.zeros(2, np.float32)
        probe.submit_natively(out)
        submit(lambda: (time.sleep(0.02), np.add(out, 1, out=out), None)[2])
        return out

    assert np.asarray(probe.apply_on_thread(eager(f, Spec("float32")))).tolist() == [8, 8]


def test_it_waits_after_an_exception_which_comes_first():
    done = []

    def f():
        submit(lambda: (time.sleep(0.05), done.append(1)))
        submit(fail, ValueError("task"))
        raise KeyError("own")

    with pytest.raises(KeyError):
        eager(f)()
    assert done == [1]


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_failed_task_fails_the_call_unread(asynchronous):
    op = eager(lambda: probe.submit_natively(None), asynchronous=asynchronous)
    assert probe.status_of(op) == "NOT_FOUND"


def test_callbacks_on_executors_submit_and_wait_at_any_depth():
    def descend(depth):
        return 0 if depth == 0 else 1 + np.asarray(submit(op, depth - 1).result()).item()

    op = eager(descend, Spec("int64"))
    assert np.asarray(Executor().submit(op, 30).result(timeout=60)) == 30

    def plain(depth):
        return 0 if depth == 0 else 1 + submit(plain, depth - 1).result()

    assert Executor().submit(plain, 30).result(timeout=60) == 30


def test_a_call_that_submits_nothing_starts_no_thread():
    wait_until_no_executor_thread()
    assert np.asarray(eager(executor_threads, Spec("int64"))()) == 0
    assert np.asarray(eager(lambda: submit(executor_threads).result(), Spec("int64"))()) == 1
    assert isinstance(submit(int), dlbridge.Future)
