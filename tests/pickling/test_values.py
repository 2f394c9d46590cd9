"""Everything but tensors: what pickles and copies, and what says why it cannot."""

import copy
import ctypes
import operator
import pickle

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
from support import run_python

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
plugin = dlbridge.load_module(probe.PLUGIN_PATH)


@pytest.fixture(params=PROTOCOLS)
def trip(request):
    return lambda value: pickle.loads(pickle.dumps(value, request.param))


@pytest.mark.parametrize(
    "value",
    [
        dlbridge.DataType("bfloat16"),
        dlbridge.DataType("code200_8x4"),
        dlbridge.Device("cpu"),
        dlbridge.Device("device99:3"),
        dlbridge.Spec("float32", (None, 3)),
        dlbridge.Spec("int8"),
        dlbridge.Spec(str),
        dlbridge.Spec(bytes),
        probe.echo([]),
        probe.echo([1, 2**80, 0.5, "text", b"bytes", None, [{"a": (1, 2)}], 1j]),
        probe.echo({}),
        probe.echo({"a": 1, (1, 2): [3], dlbridge.Device("cuda:1"): None}),
        dlbridge.List([1, [2], dlbridge.List([3])]),
        dlbridge.Dict(b=1, a=dlbridge.Dict()),
    ],
    ids=repr,
)
def test_a_value_comes_back_equal(trip, value):
    for back in trip(value), copy.copy(value), copy.deepcopy(value):
        assert (type(back), back, repr(back)) == (type(value), value, repr(value))


def test_a_container_keeps_the_kind_of_its_tensors(trip):
    back = trip(probe.echo({"x": [np.ones(2), probe.new_tensor()]}))
    assert [type(tensor) for tensor in back["x"]] == [np.ndarray, np.ndarray]
    assert back["x"][0].tolist() == [1, 1]
    back = trip(dlbridge.List([probe.new_tensor(), np.ones(2)]))
    assert [type(tensor) for tensor in back] == [dlbridge.Tensor, np.ndarray]


class Holder:
    def __init__(self, factor=2):
        self.factor = factor
        self.function = dlbridge.convert_func(self.scale)

    def scale(self, x):
        return self.factor * x


def test_shared_and_cyclic_containers_stay_so(trip):
    shared, holder = dlbridge.List([1]), Holder()
    shared.append(holder)
    holder.owner = shared
    for back in (way(probe.echo([shared, shared])) for way in (trip, copy.deepcopy)):
        assert back[0] is back[1] is back[0][1].owner is not shared
        back[0].clear()
    shared.clear()


def test_a_shallow_copy_shares_only_its_elements():
    inner = dlbridge.List()
    outer = dlbridge.Dict(inner=inner)
    shallow, deep = copy.copy(outer), copy.deepcopy(outer)
    inner.append(1)
    outer["more"] = 2
    assert (shallow, deep) == ({"inner": [1]}, {"inner": []})


@pytest.mark.parametrize("owner", [probe, plugin], ids=["extension", "library"])
def test_an_export_and_a_method_come_back_as_themselves(trip, owner):
    for function in owner.sum_f32, owner.Tally.add, owner.Tally.parse:
        assert trip(function) is copy.copy(function) is copy.deepcopy(function) is function
    back = trip(dlbridge.convert_func(owner.echo))
    assert (type(back), back(3)) == (dlbridge.Function, 3)


def test_a_module_keeps_its_options(trip):
    holding = dlbridge.load_module(probe.PLUGIN_PATH, hold_gil=True)
    for module in plugin, holding:
        assert trip(module) is copy.copy(module) is copy.deepcopy(module) is module
        assert trip(module.echo) is module.echo


def test_a_library_that_has_gone_is_named():
    data = pickle.dumps(plugin.echo).replace(b"plugin.so", b"absent.so")
    with pytest.raises(OSError, match=r"cannot load .*absent\.so"):
        pickle.loads(data)


@pytest.mark.parametrize("owner", [probe, plugin], ids=["extension", "library"])
def test_an_instance_is_made_again_from_its_arguments(trip, owner):
    tally = owner.Tally(5)
    for back in trip(tally), copy.copy(tally), copy.deepcopy(tally):
        assert (type(back), back.add(1), tally.total) == (owner.Tally, 6, 5)
    assert trip(tally.add)(2) == 7


def test_a_wrapped_function_keeps_its_tensor_class(trip):
    assert probe.lend(trip(dlbridge.convert_func(type, np.ndarray))) is np.ndarray
    assert probe.lend(trip(dlbridge.convert_func(type))) is dlbridge.Tensor


def test_a_wrapped_method_follows_its_object(trip):
    holder = Holder()
    for back in trip(holder), copy.deepcopy(holder):
        back.factor = 10
        assert (back.function(1), holder.function(1)) == (10, 2)
    assert trip(holder.function)(4) == 8


def is_asynchronous():
    return dlbridge.Executor.current().asynchronous


def test_a_py_func_keeps_its_declarations_and_gets_a_new_token(trip):
    negate = dlbridge.py_func(operator.neg, dlbridge.Spec("float64", (None,)))
    back = trip(negate)
    assert back.token not in (None, negate.token)
    assert back(np.ones(2)).tolist() == [-1, -1]
    with pytest.raises(ValueError, match=r"must be float64\[None\]"):
        back(np.ones((2, 2)))
    assert trip(dlbridge.py_func(str.upper, dlbridge.Spec(str)))("a") == "A"
    for wanted in False, True:
        eager = dlbridge.py_func(
            is_asynchronous, dlbridge.Spec("bool"), "eager", asynchronous=wanted
        )
        assert np.asarray(trip(eager)()) == wanted


class Missing(Exception):
    pass


def raised_by(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def test_an_error_keeps_its_class_text_status_and_attributes(trip):
    dlbridge.register_error(Missing, "NOT_FOUND")
    for error, status in [
        (raised_by(probe.panic), "INTERNAL"),
        (raised_by(plugin.panic), "INTERNAL"),
        (raised_by(probe.fail_with_status, 14), "UNAVAILABLE"),
        (raised_by(probe.fail, "Missing", "gone"), "NOT_FOUND"),
        (raised_by(probe.sum_f32, "text"), "INVALID_ARGUMENT"),
        (raised_by(getattr, plugin, "absent"), "UNKNOWN"),
    ]:
        error.shard = 3
        for back in trip(error), copy.copy(error), copy.deepcopy(error):
            assert (type(back), back.args, back.shard) == (type(error), error.args, 3)
            assert dlbridge.status_of(back) == status


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: probe.make_adder(1), "native code made it at run time"),
        (probe.make_parent, r"Parent, whose state is native; .* `__getnewargs__`"),
        (lambda: dlbridge.move([1]), "Moved, which is meant for one call"),
        (dlbridge.Executor, "Executor, which runs the tasks of this process"),
        (lambda: dlbridge.submit(int), "Future, which waits for a task of this process"),
    ],
)
def test_what_belongs_to_one_process_says_so(trip, make, reason):
    with pytest.raises(TypeError, match=f"cannot pickle .*{reason}"):
        trip(make())


def test_a_loaded_class_cannot_go_by_name(trip):
    with pytest.raises(pickle.PicklingError, match=r"plugin\.Tally"):
        trip(plugin.Tally)


def test_a_pointer_in_a_container_is_refused(trip):
    with pytest.raises(ValueError, match="pointers cannot be pickled"):
        trip(probe.echo([ctypes.c_void_p(8)]))


def test_a_native_closure_is_its_own_copy():
    adder = probe.make_adder(1)
    assert copy.copy(adder) is copy.deepcopy(adder) is adder


def test_without_the_package_exports_pickle_and_objects_name_the_cure():
    done = run_python(
        """
        import pickle, sys
        sys.modules["dlbridge"] = None
        import dlbridge_probe as probe
        assert pickle.loads(pickle.dumps(probe.echo)) is probe.echo
        try:
            pickle.dumps(probe.new_tensor())
        except TypeError as error:
            print(error)
        """
    )
    assert done.stdout == "pickling a native object needs the dlbridge package\n"
