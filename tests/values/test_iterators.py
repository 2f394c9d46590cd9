"""Rust's iterators are lazy in Python, and Python's iterables are lazy in Rust."""

import collections.abc
import inspect
import io
import itertools
import operator
import os
import signal
import sys
import sysconfig
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from support import run_python


@pytest.fixture(params=["extension", "library"])
def module(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


def counting(log):
    """Notes each item, and at the end the thread that closed it."""
    try:
        for index in itertools.count():
            log.append(index)
            yield index
    finally:
        log.append(threading.current_thread())


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def test_a_rust_iterator_is_a_python_iterator(module):
    numbers = module.count_up(3)
    assert isinstance(numbers, collections.abc.Iterator) and iter(numbers) is numbers
    assert (next(numbers), list(numbers), list(numbers)) == (0, [1, 2], [])
    assert list(itertools.islice(module.count_up(2**62), 2)) == [0, 1]
    assert list(module.count_up(-1)) == []
    assert list(module.count_up_held(2, 0)) == [0, 1]


def test_an_item_is_made_when_it_is_asked_for_and_an_error_ends_nothing(module):
    error, calls = LookupError(), []

    def f(index):
        calls.append(index)
        if index == 1:
            raise error
        return index

    results = module.results_of(f, 3)
    assert (list(calls), next(results), calls) == ([], 0, [0])
    with pytest.raises(LookupError) as caught:
        next(results)
    assert (caught.value, list(results)) == (error, [2])


@pytest.mark.parametrize("error", [StopIteration, type("Stop", (StopIteration,), {})])
def test_an_items_stop_iteration_does_not_pass_for_the_end(module, error):
    def f(_):
        raise error

    with pytest.raises(RuntimeError, match="failed with StopIteration") as caught:
        list(module.results_of(f, 3))
    assert type(caught.value.__cause__) is error


def test_a_panic_ends_the_iteration(module):
    results = module.results_of(lambda _: None, 3)
    with pytest.raises(dlbridge.PanicError):
        next(results)
    assert list(results) == []


def test_an_iterator_that_advances_itself_is_an_error(module):
    results = module.results_of(lambda _: next(results), 1)
    with pytest.raises(ValueError, match="already running"):
        next(results)


@pytest.mark.parametrize("like", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_items_convert_as_the_calls_result_does(module, like):
    pairs = list(module.numbered_zeros(like)[0])
    assert [(index, type(x), len(x)) for index, x in pairs] == [(n, type(like), n) for n in (0, 1)]
    assert type(pairs[0]) is (tuple if module is probe else dlbridge.Array)


def test_threads_that_share_an_iterator_get_each_item_once(module):
    for numbers in module.results_of(lambda x: time.sleep(0) or x, 500), module.count_up(500):
        with ThreadPoolExecutor(4) as pool:
            parts = pool.map(list, [numbers] * 4)
        assert sorted(itertools.chain(*parts)) == list(range(500))


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="there is no GIL")
def test_a_step_lets_the_gil_go_unless_the_function_holds_it():
    run_python("""
        import sys, threading, time, dlbridge_probe as probe
        sys.setswitchinterval(1000)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: (go.wait(), ran.append(1))).start()
        held = probe.count_up_held(5, 0.01)
        go.set()
        assert [len(ran) for _ in held] == [0] * 5
        assert any(ran for _ in probe.count_up(10**9))
    """)


@pytest.mark.parametrize("end", [list, operator.methodcaller("close")], ids=["end", "close"])
def test_the_rust_iterator_is_dropped_when_it_ends_or_is_closed(module, end):
    def f(index):
        return index

    results, f = module.results_of(f, 3), weakref.ref(f)
    assert f() is not None
    end(results)
    assert (f(), list(results)) == (None, [])


class Indexed:
    def __getitem__(self, index):
        return [1, 2, 3][index]


@pytest.mark.parametrize(
    "make",
    [list, tuple, set, iter, np.array, torch.tensor, bytes, dict.fromkeys, dlbridge.List],
    ids=lambda make: getattr(make, "__name__", None),
)
def test_any_iterable_arrives(module, make):
    assert module.sum_items(make([1, 2, 3])) == module.sum_items(items=make([1, 2, 3])) == 6


def test_generators_old_sequences_and_rusts_own_iterators_arrive(module):
    for items in (x for x in range(4)), Indexed(), module.count_up(4), probe.count_up(4):
        assert module.sum_items(items) == 6
    assert module.first_items("ab", 5) == ["a", "b"]


def test_native_callers_pass_sequences_and_iterators(module):
    assert probe.apply(module.sum_items, [1, 2]) == probe.apply(module.sum_items, range(3)) == 3
    assert probe.apply(probe.sum_items, np.arange(3)) == 3
    assert list(probe.apply(module.count_up, 2)) == [0, 1]


@pytest.mark.parametrize(("x", "name"), [(3, "int"), (None, "None"), (print, "builtin")])
def test_what_is_not_iterable_is_refused_at_once(module, x, name):
    with pytest.raises(
        TypeError, match=rf"items\(\): argument 'items' must be iterable, got {name}"
    ):
        module.doubled_items(x)


def test_an_item_that_does_not_fit_names_the_argument_and_ends_nothing(module):
    assert module.item_outcomes(iter([1, "2", 3])) == [
        1,
        "TypeError: item_outcomes(): argument 'items'[1] must be an int, got str",
        3,
    ]
    assert module.item_outcomes(None) == []


@pytest.mark.parametrize("method", ["__iter__", "__next__"])
def test_an_iterables_exception_arrives_as_itself(module, method):
    error = TypeError()

    def fail(_):
        raise error

    members = {"__iter__": lambda self: self, "__next__": None, method: fail}
    with pytest.raises(TypeError) as caught:
        module.sum_items(type("Failing", (), members)())
    assert caught.value is error


def test_a_pipeline_is_lazy_and_its_end_closes_the_generator(module):
    generator = counting(log := [])
    doubled = module.doubled_items(generator)
    assert (list(log), next(doubled), next(doubled), log) == ([], 0, 2, [0, 1])
    del doubled
    assert log == [0, 1, threading.current_thread()]


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_generator_is_closed_on_the_thread_that_ran_and_dropped_it(module, on_thread):
    def without_grad():
        with torch.no_grad():
            yield from counting(log)

    log = []
    generator = without_grad()

    def then():
        log.append((threading.current_thread(), torch.is_grad_enabled()))

    assert module.first_items(generator, 2, on_thread, then) == [0, 1]
    assert log[2:] == [log[2], (log[2], True)]
    assert (log[2] is not threading.current_thread()) == on_thread and torch.is_grad_enabled()


def test_a_generator_that_rust_never_ran_is_closed_too(module):
    generator = counting([])
    module.first_items(generator, 0)
    assert inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED


def test_a_thread_that_did_not_run_a_generator_drops_it_without_the_gil(module):
    generator = counting(log := [])
    module.drop_items_elsewhere(generator)
    assert eventually(lambda: len(log) == 2)


def test_dropping_an_iterator_may_join_the_thread_that_closes_its_generator(module):
    generator = counting(log := [])
    items = module.prefetched(generator)
    assert next(items) == 0
    del items
    assert isinstance(log[-1], threading.Thread) and log[-1] is not threading.current_thread()


def test_only_a_generator_is_closed_and_only_by_a_parameter_that_iterates(module):
    lines, generator = io.StringIO("a\nb"), counting([])
    assert (module.first_items(lines, 1), lines.read()) == (["a\n"], "b")
    assert (module.items_of(generator, 1), next(generator)) == ([0], 1)


def test_an_exception_from_closing_is_reported_and_replaces_no_other(module, monkeypatch):
    def failing():
        try:
            yield "no int"
        finally:
            raise LookupError

    monkeypatch.setattr(sys, "unraisablehook", (reports := []).append)
    with pytest.raises(TypeError, match="must be an int"):
        module.sum_items(failing())
    assert [report.exc_type for report in reports] == [LookupError]


def test_none_from_next_ends_the_iteration(module):
    assert list(iter(module.Countdown(2).__next__, "no item")) == [2, 1]
    titles = module.Playlist(["a", None])
    assert [next(titles, "end") for _ in range(3)] == ["a", None, "end"]
    assert list(titles) == [0, 1]


def test_ctrl_c_stops_loops_that_run_no_bytecode():
    run_python("""
        import itertools, signal, dlbridge_probe as probe
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for loop in lambda: sum(probe.count_up(2**62)), lambda: probe.sum_items(itertools.count()):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                loop()
                raise AssertionError
            except KeyboardInterrupt:
                pass
    """)


def test_a_long_chain_of_iterators_overflows_no_stack():
    run_python("""
        import dlbridge_probe as probe
        items = probe.count_up(1)
        for _ in range(50_000):
            items = probe.doubled_items(items)
        try:
            next(items)
            raise AssertionError
        except RecursionError:
            del items
    """)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_forked_child_does_not_wait_for_the_step_of_its_parents_thread(module):
    inside, may_end = threading.Event(), threading.Event()
    busy = module.results_of(lambda index: (inside.set(), may_end.wait(), index)[2], 2)
    free = module.count_up(8)
    thread = threading.Thread(target=next, args=[busy])
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            next(busy)
        except RuntimeError as error:
            os._exit(sum(free) if "when this process was forked" in str(error) else 1)
        finally:
            os._exit(2)
    may_end.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 28
    assert list(busy) == [1]


def test_python_exits_while_threads_iterate():
    run_python("""
        import itertools, threading, time, dlbridge_probe as probe
        fetching = probe.prefetched(x for x in itertools.count())
        threading.Thread(target=sum, args=[probe.count_up(2**62)], daemon=True).start()
        time.sleep(0.05)
    """)
