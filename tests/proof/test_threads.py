"""Many threads use the shared state at once. It means most on a free-threaded interpreter."""

import gc
import shutil
import sys
import sysconfig
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
from support import run_python

THREADS, ROUNDS = 8, 400


def hammer(step, rounds=ROUNDS):
    """Runs `step(thread, round)` on all threads at once, and returns each thread's results."""
    start = threading.Barrier(THREADS)

    def work(thread):
        start.wait()
        return [step(thread, round) for round in range(rounds)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(work, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it has a GIL")
def test_importing_leaves_the_gil_off():
    code = """
        import sys, dlbridge, dlbridge_probe as probe, dlbridge_twin
        assert dlbridge.load_module(probe.PLUGIN_PATH).apply_on_thread(sys._is_gil_enabled) is False
    """
    run_python(code, env={"PYTHON_GIL": ""})


def test_every_first_use_can_race():
    code = """
        import importlib, sys, threading, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        start = threading.Barrier(9)

        def work(name):
            start.wait()
            first = importlib.import_module(name)
            import dlbridge, dlbridge_probe as probe, dlbridge_twin as twin
            library = dlbridge.load_module(probe.PLUGIN_PATH)
            x = np.ones(3, "f4")
            assert twin.dot(1, x, x) == library.sum_f32(x) == probe.apply_on_thread(len, x) == 3
            classes = twin.ones(1), twin.make_list(), probe.make_counter(1), library.Counter()
            return library, dlbridge.Tensor, *map(type, classes)

        with ThreadPoolExecutor(9) as pool:
            seen = set(pool.map(work, ["dlbridge", "dlbridge_probe", "dlbridge_twin"] * 3))
        assert len(seen) == 1, seen
    """
    for _ in range(5):
        run_python(code)


def test_the_cache_of_routes_follows_classes_that_come_change_and_go():
    x = np.ones(3, "f4")

    def step(thread, round):
        cls = type("Fickle", (), {})
        with pytest.raises(TypeError):
            probe.sum_f32(cls())
        cls.__dlpack__ = lambda _, **keywords: x.__dlpack__(**keywords)
        assert probe.sum_f32(cls()) == 3
        assert probe.echo(type("Number", (int,), {})(round)) == round

    hammer(step, 150)


@pytest.mark.parametrize(
    "make", [probe.new_tensor, probe.new_list, probe.Counter, lambda: probe.make_adder(1)]
)
def test_wrappers_are_dropped_and_remade_while_others_ask_for_them(make):
    holder = dlbridge.List([make()])
    cls = type(holder[0])

    def step(thread, round):
        first = holder[0]
        reference = weakref.ref(first)
        assert type(first) is cls and twin.echo(first) is first and reference() is first
        if round % 50 == thread:
            holder[0] = make()
        if (thread, round % 200) == (0, 99):
            gc.collect(0)

    hammer(step)


def test_a_callback_keeps_its_own_arguments_while_others_come_and_go():
    def step(thread, round):
        kept = []
        probe.lend_as_numpy(kept.append)
        kept[0][:] = thread
        probe.lend_as_numpy(lambda x: x.fill(-1))
        probe.lend(lambda x: np.asarray(x).fill(-1))
        assert kept[0].tolist() == [thread] * 2

    hammer(step)


def test_the_borrow_table_admits_one_writer_and_every_disjoint_view():
    shared, rows = np.zeros(64, "f4"), np.zeros((64, THREADS), "f4")
    inside = []

    def alone(thread):
        inside.append(thread)
        company = len(inside)
        inside.remove(thread)
        return company

    def step(thread, round):
        probe.fill_f32(rows[:, thread], round)
        assert probe.sum_f32(rows[:, thread]) == 64 * round
        try:
            if round % 4 == 0:
                return twin.while_writing(shared, lambda: alone(thread)) == 1
            if round % 4 == 1:
                return probe.fill_f32(shared, thread) is None
            return len(set(probe.elements_f32(shared))) == 1
        except ValueError as error:
            assert "overlaps" in str(error)

    outcomes = {outcome for results in hammer(step) for outcome in results}
    assert True in outcomes and False not in outcomes
    probe.fill_both(shared, rows)


def test_one_thread_gets_each_capsule():
    capsules = [np.ones(1, "f4").__dlpack__() for _ in range(ROUNDS)]

    def step(thread, round):
        try:
            return probe.sum_f32(capsules[round])
        except ValueError as error:
            assert "used already" in str(error)
            return 0

    assert np.sum(hammer(step), axis=0).tolist() == [1] * ROUNDS


def test_the_registry_gives_a_name_to_one_thread_and_loses_no_function():
    def step(thread, round):
        dlbridge.register_global_func("hammered", lambda: thread, override=True)
        assert probe.call_global("hammered") in range(THREADS)
        try:
            probe.register_adder(f"hammered.{round}", thread)
        except ValueError:
            return 0
        assert dlbridge.get_global_func(f"hammered.{round}")(0) == thread
        return 1

    try:
        assert np.sum(hammer(step, 100), axis=0).tolist() == [1] * 100
    finally:
        for name in dlbridge.list_global_funcs():
            if name.startswith("hammered"):
                dlbridge.remove_global_func(name)


def test_each_library_is_loaded_once(tmp_path):
    paths = [shutil.copy(probe.PLUGIN_PATH, tmp_path / f"{number}.so") for number in range(2)]

    def step(thread, round):
        library = dlbridge.load_module(paths[round % 2])
        assert library.count_of(library.Counter(thread)) == thread
        return library, library.Counter, library.echo

    assert len({seen for results in hammer(step, 4) for seen in results}) == 2


def test_an_argument_may_be_changed_while_it_is_read():
    numbers, table, text = [2**40] * 9, {}, bytearray(9)

    def step(thread, round):
        if thread % 2:
            numbers[:] = [2**40 + round - round for _ in range(round % 20)]
            table.clear()
            table[str(round)] = [7]
            text[:] = bytes(round % 300)
            return
        assert all(value == [7] for value in probe.as_table(table).values())
        assert not any(probe.as_bytes(text))
        try:
            assert set(probe.as_ints(numbers)) | set(probe.echo(numbers)) <= {2**40}
        except ValueError as error:
            assert "shrank" in str(error)

    hammer(step)


def test_one_exception_and_one_executor_serve_all_threads():
    executor, error = dlbridge.Executor(), KeyError("shared")

    def fail():
        raise error.with_traceback(None)

    def step(thread, round):
        assert executor.submit(int, round).result() == round
        assert probe.describe_error(fail)[0] == "KeyError"
        with pytest.raises(KeyError) as raised:
            twin.apply(probe.apply, fail)
        assert raised.value is error

    hammer(step, 60)
