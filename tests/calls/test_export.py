"""Signatures, arguments and the GIL in exported functions."""

import inspect
import pydoc
import sysconfig
import threading
import types

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
import torch
from support import run_python


def test_an_export_is_a_real_builtin_beside_plain_pyfunctions():
    assert type(twin.dot) is type(twin.allocations) is types.BuiltinFunctionType
    assert (twin.dot.__name__, twin.dot.__module__) == ("dot", twin.allocations.__module__)


def test_signature_and_docs():
    assert str(inspect.signature(probe.greet)) == "(name, greeting=\"héllo 'you'\", times=1)"
    assert str(inspect.signature(probe.nested_options)) == (
        "(type, scale=-1.5, *extra, limit=None, sizes=Ellipsis, flag)"
    )
    assert probe.greet.__doc__ == 'Greets someone.\n\nA second paragraph, with "quotes".'
    shown = pydoc.render_doc(probe.axpy, renderer=pydoc.plaintext)
    assert "axpy(a, x, y)\n    Writes `a * x + y` into `y`." in shown


def test_keywords_and_defaults():
    assert probe.greet("a") == "héllo 'you', a"
    assert probe.greet(times=2, greeting="hi", name="b") == "hi, bhi, b"
    assert probe.greet("a", **{"".join(["gree", "ting"]): "yo"}) == "yo, a"
    assert probe.nested_options(1, flag=True) == (1, -1.5, [], None, [1, 2], True)
    assert probe.nested_options(1, 2, 3, 4, flag=False, limit=5, sizes=()) == (
        (1, 2.0, [3, 4], 5, [], False)
    )


def test_any_number_of_arguments():
    assert probe.sum_of_twenty(*range(20)) == 190
    assert probe.sum_of_twenty(*range(18), t=100, s=1000) == 1253


def test_a_function_can_be_renamed():
    assert probe.renamed() is True
    assert not hasattr(probe, "renamed_in_rust")


def direct(f, *args, **keywords):
    return f(*args, **keywords)


def erased(f, *args, **keywords):
    return probe.apply_with_keywords(f, *args, keywords=list(keywords.items()))


@pytest.mark.parametrize("call", [direct, erased])
@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((), {}, "greet() is missing the required argument 'name'"),
        ((1, 2, 3, 4), {}, "greet() takes at most 3 positional arguments, got 4"),
        (("a",), {"name": "b"}, "greet() got multiple values for argument 'name'"),
        (("a",), {"time": 1}, "greet() got an unexpected keyword argument 'time'"),
        ((1,), {}, "greet(): argument 'name' must be a str, got int"),
        (("a",), {"times": 1.0}, "greet(): argument 'times' must be an int, got float"),
    ],
)
def test_both_entries_refuse_bad_arguments_alike(call, args, keywords, message):
    with pytest.raises(TypeError) as caught:
        call(probe.greet, *args, **keywords)
    assert str(caught.value) == message


def test_a_bad_surplus_argument_is_named():
    with pytest.raises(TypeError, match=r"argument 'extra'\[1\] must be an int, got str"):
        probe.nested_options(1, 2, 3, "4", flag=True)


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="there is no GIL")
@pytest.mark.parametrize(("apply", "keeps_gil"), [(probe.apply, False), (probe.apply_held, True)])
def test_the_gil_is_released_unless_held(apply, keeps_gil):
    # The switch interval outlasts the test, so the other thread runs only if the call lets it.
    done = run_python(f"""
        import sys, threading, dlbridge_probe as probe
        sys.setswitchinterval(1000)
        go, ran = threading.Lock(), []
        go.acquire()
        threading.Thread(target=lambda: (go.acquire(), ran.append(1))).start()
        go.release()
        probe.{apply.__name__}(probe.sleep, 0.5)
        print(bool(ran))
    """)
    assert done.stdout.strip() == str(not keeps_gil)


def test_two_python_threads_are_inside_native_calls_at_once():
    both_inside = threading.Barrier(2, timeout=30)
    other = threading.Thread(target=probe.apply, args=(both_inside.wait,))
    other.start()
    assert probe.apply(both_inside.wait) in (0, 1)
    other.join()


def test_an_export_can_name_its_tensor_class():
    seen, result = probe.lend_as_numpy(type, torch.ones(1))
    assert seen is type(result) is np.ndarray
    with pytest.raises(TypeError, match="tensors cannot be made as int"):
        probe.lend_as_nonsense()


def allocations(call):
    call()  # the first call of a kind sets its route up
    before, _ = twin.allocations()
    call()
    return twin.allocations()[0] - before


HAS_SHIM = pytest.mark.skipif(torch.__version__ < (2, 16), reason="this torch takes the slow route")


@pytest.mark.parametrize("ones", [np.ones, pytest.param(torch.ones, marks=HAS_SHIM)])
def test_scalars_and_views_take_no_heap_allocation(ones):
    x = ones((2, 2, 2, 2, 2), dtype=np.float32 if ones is np.ones else torch.float32)
    assert allocations(lambda: twin.dot(2.0, x, y=x)) == 0
    assert allocations(lambda: twin.ones(1)) > 0


@pytest.mark.parametrize("ones", [np.ones, pytest.param(torch.ones, marks=HAS_SHIM)])
def test_a_borrowed_result_takes_no_heap_allocation(ones):
    x = ones(2, dtype=np.float32 if ones is np.ones else torch.float32)
    # Taking the callable allocates, but each of its ten results does not.
    assert allocations(lambda: twin.first_of_result(lambda: x)) < 10


def test_views_of_native_and_jax_tensors_take_no_heap_allocation():
    for x in twin.ones(4), pytest.importorskip("jax.numpy").ones((2, 2)):
        assert allocations(lambda x=x: twin.dot(2.0, x, x)) == 0


def test_a_mutable_view_takes_no_heap_allocation():
    x = np.ones(4, np.float32)
    wrapped = dlbridge.convert_func(int, tensor_cls=np.ndarray)
    assert allocations(lambda: twin.while_writing(x, wrapped)) == 0


def test_a_scalar_callback_takes_no_heap_allocation():
    def count(times):
        return allocations(lambda: twin.call_with_ints(lambda i, half: i, times))

    assert count(1000) == count(1)


def test_importing_has_no_side_effects():
    run_python("""
        import os, signal, sys
        def state():
            with open("/proc/self/status") as status:
                caught = [line for line in status if line.startswith(("SigCgt", "Threads"))]
            return caught, [signal.getsignal(number) for number in signal.valid_signals()]
        before = state()
        import dlbridge, dlbridge_probe
        assert state() == before
        assert not {"numpy", "torch", "jax", "tensorflow", "tvm_ffi"} & sys.modules.keys()
    """)
