"""The release's probe beside today's package and twin.

test_binaries.py runs these tests in a new process for each order of imports.
"""

import copy
import ctypes
import gc
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dlbridge
import dlbridge_probe
import dlbridge_twin as twin
import jax
import numpy as np
import pytest
from calls import exchange
from dlbridge._cli import main

RELEASED = Path(os.environ["RELEASED_SITE"], "dlbridge_probe")
X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=["extension", "library"])
def probe(request):
    if request.param == "library":
        return dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)
    return dlbridge_probe._probe


def file_that_defines(cls):
    """The binary that holds the deallocator of a native class."""
    py_tp_dealloc = 52
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cls, py_tp_dealloc)
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the file's name
    assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return Path(os.fsdecode(info[0]))


def test_the_probe_is_the_released_one_and_the_rest_is_not(probe):
    assert Path(probe.__file__).parent.samefile(RELEASED)
    for todays in dlbridge, twin:
        assert not Path(todays.__file__).is_relative_to(RELEASED.parent)


def test_the_first_import_owns_the_classes():
    package = Path(sys.modules[os.environ["FIRST_IMPORT"]].__file__).parent
    assert file_that_defines(dlbridge.Tensor).parent.samefile(package)


def test_values_and_errors_cross_to_the_twin_and_back(probe):
    exchange.exchange_without_leaks(probe, twin)


def test_values_are_of_the_packages_classes(probe):
    made = probe.new_tensor(), probe.make_adder(1), probe.new_list(), probe.new_dict()
    classes = [dlbridge.Tensor, dlbridge.Function, dlbridge.List, dlbridge.Dict]
    assert list(map(type, made)) == classes
    assert isinstance(probe.Tally(), dlbridge.Object)
    assert probe.address_of(dlbridge.from_dlpack(X)) == X.ctypes.data


def on_a_thread(f, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *arguments).result()


def is_refused(f, *arguments):
    """Whether a call is refused, which must not depend on the thread or on earlier calls."""

    def attempt():
        try:
            f(*arguments)
        except ValueError as error:
            assert "overlaps" in str(error)
            return True
        return False

    (outcome,) = {attempt(), attempt(), on_a_thread(attempt)}
    return outcome


@pytest.mark.parametrize("step", [1, 2])
def test_conflicting_views_are_refused_in_both_directions(probe, step):
    x, other = np.zeros((2, 8), np.float32)[:, ::step]
    reads = partial(probe.sum_f32, x), partial(twin.dot, 1, x, x)
    writes = partial(probe.fill_f32, x, 0), partial(twin.while_writing, x, int)

    def refusals(*_):
        assert not is_refused(probe.fill_f32, other, 0)
        assert not is_refused(twin.while_writing, other, int)
        return [is_refused(call) for call in reads + writes]

    for _ in range(2):
        assert refusals() == [False] * 4
        for while_reading in probe.while_reading, lambda x, f: twin.while_reading([x], f):
            # After a read, the next one publishes its slot without calling the table's owner.
            for read in reads:
                read()
            assert while_reading(x, refusals) == [False, False, True, True]
        for while_writing in probe.while_writing, twin.while_writing:
            assert while_writing(x, refusals) == [True] * 4


def test_many_views_of_either_copy_are_seen_until_they_end(probe):
    rows = np.zeros((100, 4), np.float32)

    def refused_by(write):
        return lambda: [i for i in range(0, 100, 7) if is_refused(write, rows[i])]

    by_twin = refused_by(lambda x: twin.while_writing(x, int))
    by_probe = refused_by(lambda x: probe.fill_f32(x, 0))
    seen = []
    probe.read_after([("", b"", x) for x in rows[:50].view("u1")], lambda: seen.extend(by_twin()))
    assert seen == list(twin.while_reading(list(rows[:50]), by_probe)) == list(range(0, 50, 7))
    assert by_twin() == by_probe() == []


def test_the_registry_is_shared(probe):
    probe.register_adder("compat.add", 2)
    assert dlbridge.get_global_func("compat.add")(1) == 3
    dlbridge.register_global_func("compat.add", twin.make_scaler(3), override=True)
    assert probe.call_global("compat.add", 2) == 6
    dlbridge.remove_global_func("compat.add")


def test_a_panic_crosses_in_both_directions(probe):
    with pytest.raises(dlbridge.PanicError, match="the probe panicked"):
        twin.apply(probe.panic)
    with pytest.raises(dlbridge.PanicError, match="the twin panicked"):
        probe.apply_on_thread(twin.panic)


def test_an_operator_declines_an_operand_that_does_not_convert(probe):
    tally = probe.Tally(6)
    assert (tally == probe.Tally(6), tally // 2) == (True, 3)
    for operand in "two", None, twin.Token(6), probe.Counter(6):
        assert tally.__eq__(operand) is NotImplemented
        assert tally.__floordiv__(operand) is NotImplemented


def test_other_type_errors_of_a_class_stay_errors(probe):
    with pytest.raises(TypeError, match="no parts"):
        probe.Tally(6) // 0
    with pytest.raises(TypeError, match="argument 'amount'"):
        probe.Tally(6).add("two")
    with pytest.raises(TypeError, match="argument 'self'"):
        probe.Tally.__floordiv__("six", 2)


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        ("sum_f32", TypeError, r"sum_f32\(\) takes at most .*; an op passes its inputs"),
        ("fill_both", ValueError, "argument 'a' is written, but it is an input of the op"),
    ],
)
def test_an_op_explains_a_kernel_that_does_not_fit(probe, kernel, error, words):
    op = dlbridge.op(getattr(probe, kernel), lambda x: x)
    with pytest.raises(error, match=words):
        op(X.copy())
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        jax.jit(op)(X).block_until_ready()


def test_an_op_that_owns_its_tensors_runs_under_jit(probe):
    copy = dlbridge.op(probe.copy_owned_into, lambda x: x)
    assert jax.jit(lambda x: copy(x + 1) * 2)(X).tolist() == [2, 4, 6, 8]


def test_an_export_keeps_its_tensor_cls(probe):
    seen = []
    _, result = probe.lend_as_numpy(seen.append, twin.ones(1))
    assert type(seen[0]) is type(result) is np.ndarray
    with pytest.raises(TypeError, match="tensor_cls must be"):
        probe.lend_as_nonsense()


def test_a_callback_keeps_its_tensor_cls(probe):
    seen = []
    probe.lend(dlbridge.convert_func(seen.append, tensor_cls=np.ndarray))
    assert type(seen[0]) is np.ndarray and seen[0].tolist() == [0, 1, 2, 3]


def test_stubs_have_types(probe, capsys):
    target = probe.__file__ if isinstance(probe, dlbridge.Module) else probe.__name__
    assert main(["stubs", target, "-o", "-"]) == 0
    stub = capsys.readouterr().out
    for line in [
        "def total_of(tally: Tally) -> int:",
        "def make_counter(start: SupportsIndex) -> Counter:",
        "def add(self, amount: SupportsIndex = 1) -> int:",
        "def total(self) -> int:",
    ]:
        assert line in stub


def test_a_py_func_is_called_and_checked(probe):
    negate = dlbridge.py_func(np.negative, dlbridge.Spec("float32", (4,)))
    for result in probe.apply(negate, X), probe.call_by_token_on_thread(negate.token, X):
        assert np.from_dlpack(result).tolist() == [0, -1, -2, -3]
    with pytest.raises(ValueError, match=r"output 0 must be float32\[4\]"):
        probe.call_by_token(negate.token, X[:2])


def test_an_eager_py_func_waits_for_the_probes_tasks(probe):
    out = np.zeros(2, np.float32)
    probe.apply(dlbridge.py_func(lambda: probe.submit_natively(out), mode="eager"))
    assert out.tolist() == [7, 7]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_values_are_pickled(probe, protocol):
    negate = dlbridge.py_func(np.negative, dlbridge.Spec("float32"))
    values = probe.lend(lambda x: x), probe.Tally(6), negate
    tensor, tally, negate = pickle.loads(pickle.dumps(values, protocol))
    assert type(tensor) is dlbridge.Tensor and list(probe.elements_f32(tensor)) == [0, 1, 2, 3]
    assert type(tally) is probe.Tally and probe.total_of(tally) == 6
    assert probe.sum_f32(probe.apply(negate, X)) == -6


def test_todays_classes_have_subclasses_states_and_cycles(probe):
    memo = type("Sub", (twin.Memo,), {})()
    memo.__setstate__(5)
    assert probe.echo([memo])[0] is memo and copy.deepcopy(memo).__getstate__() == 5
    assert isinstance(memo, Sized) and type(twin.Memo.fresh()) is twin.Memo
    memo.__setstate__(memo)
    watcher = weakref.ref(memo)
    del memo
    gc.collect()
    assert watcher() is None


def test_the_twins_pyo3_knows_that_the_release_let_the_gil_go(probe):
    assert twin.plain_call(lambda: probe.apply(twin.make_evaluator("1"))) == 1


def test_a_release_does_not_wait_for_the_main_thread(probe):
    released, holder = threading.Event(), [probe.apply_on_thread(lambda: lambda: 0)]
    weakref.finalize(holder[0], released.set)
    probe.drop_later(twin.echo([holder.pop()]), 0.1)
    assert released.wait(30)


def test_the_release_can_drop_todays_container_of_tvm_ffis_function(probe):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    assert probe.drop_on_thread_held(lambda: twin.echo([tvm_ffi.convert(lambda: 0)])) is None
