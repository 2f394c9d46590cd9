"""One wrapper per object, moves, cycles and the registry."""

import concurrent.futures
import functools
import gc
import sys
import weakref

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
import torch


class Thing:
    def __init__(self):
        self.number = 7

    def method(self):
        return self.number


OBJECTS = {
    "object": Thing,
    "set": set,
    "complex": lambda: complex(1, 2),
    "exception": KeyError,
    "class": lambda: Thing,
    "numpy's class": lambda: np.float32,
    "lambda": lambda: lambda: None,
    "bound method": lambda: Thing().method,
    "partial": lambda: functools.partial(print),
    "builtin": lambda: len,
    "export": lambda: probe.echo,
    "Rust method": lambda: probe.Counter.add,
    "callback": lambda: dlbridge.convert_func(print),
    "callback with a class": lambda: dlbridge.convert_func(print, torch.Tensor),
    "closure": lambda: probe.make_adder(1),
    "instance": probe.Counter,
    "twin's instance": lambda: twin.Token(1),
    "array": lambda: probe.echo([1, [2]]),
    "map": lambda: probe.echo({1: 2}),
    "list": dlbridge.List,
    "dict": probe.new_dict,
}
objects = pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)


@objects
@pytest.mark.parametrize("apply", [probe.apply, probe.apply_on_thread, twin.apply])
def test_an_object_arrives_as_itself(make, apply):
    x, seen = make(), []
    before = sys.getrefcount(x)
    assert probe.echo(x) is x
    assert probe.echo({"a": [x]})["a"][0] is x
    assert apply(lambda y: seen.append(id(y)) or y, x) is x
    assert seen == [id(x)]
    assert sys.getrefcount(x) == before


@objects
def test_a_tensor_in_the_call_does_not_disturb_identity(make):
    x = make()
    assert probe.apply(lambda _, y: y is x, np.ones(1), x)
    assert probe.apply(lambda _, y: y, torch.ones(1), x) is x


def test_a_container_with_tensors_has_a_wrapper_for_each_class():
    array = probe.echo([np.ones(1)])
    assert probe.echo(array) is array
    assert probe.apply(lambda _, y: y, np.ones(1), array) is array
    assert type(probe.apply(lambda _, y: y, torch.ones(1), array)[0]) is torch.Tensor
    assert type(array[0]) is np.ndarray


def test_threads_that_race_for_a_wrapper_get_the_same_one():
    parent = probe.Parent()

    def check(*_):
        child = parent.child
        return child is parent.child and child.add() > 0

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        pending = pool.map(check, range(600))
        results = probe.repeat_on_threads(check, 3, 200)
        assert [*pending, *(x for row in results for x in row)] == [True] * 1200
    assert parent.child.count == 1200


def test_weak_references_do_not_survive_into_a_new_wrapper():
    parent, during = probe.Parent(), []
    child = parent.child
    plain = weakref.ref(child)
    asking = weakref.ref(child, lambda _: during.append(parent.child))
    del child
    assert (plain(), asking()) == (None, None)
    assert during[0] is parent.child


def test_wrappers_that_die_before_their_objects_leave_nothing():
    def churn():
        for _ in range(2000):
            assert probe.Parent().child.count == len(probe.echo([[]])[0])
            parent = probe.Parent()
            assert parent.child.count == 0

    churn()
    before = sys.getallocatedblocks()
    churn()
    assert sys.getallocatedblocks() - before < 200


@pytest.mark.parametrize("tensor_cls", [None, np.ndarray])
def test_a_cycle_through_a_callback_is_collected(tensor_cls):
    thing = Thing()
    thing.f = dlbridge.convert_func(thing.method, tensor_cls)
    assert probe.apply(thing.f) == thing.f() == 7
    alive = weakref.ref(thing)
    del thing
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("tensor_cls", [None, np.ndarray])
def test_a_cycle_lives_while_rust_holds_its_callback(tensor_cls):
    thing = Thing()
    thing.f = dlbridge.convert_func(thing.method, tensor_cls)
    alive, holder = weakref.ref(thing), dlbridge.List([thing.f])
    del thing
    gc.collect()
    assert holder[0]() == 7
    assert holder[0] is alive().f
    holder.clear()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "callee", [probe.is_sole_owner, dlbridge.convert_func(probe.is_sole_owner)]
)
def test_a_move_from_python_leaves_the_callee_sole_owner(callee):
    kept = probe.new_tensor()
    # Outside the assertion, which would keep the temporaries.
    moved, shared = callee(dlbridge.move(probe.new_tensor())), callee(probe.new_tensor())
    assert (moved, shared, callee(dlbridge.move(kept))) == (True, False, False)


def test_a_move_from_rust_leaves_the_callee_sole_owner():
    kept = []
    assert probe.move_tensor_into(probe.is_sole_owner)
    assert not probe.lend(probe.is_sole_owner)
    assert probe.result_is_sole_owner(lambda x: x)
    assert not probe.result_is_sole_owner(lambda x: kept.append(x) or x)


def test_a_moved_value_goes_to_one_callee():
    moved = dlbridge.move(probe.Counter(3))
    assert dlbridge.DataType("int8") != moved
    assert probe.count_of(moved) == 3
    with pytest.raises(ValueError, match="already been moved"):
        probe.count_of(moved)


@pytest.mark.parametrize(
    ("callee", "x"),
    [
        (probe.as_str, "some long text"),
        (probe.as_bytes, b"a"),
        (probe.as_i32, 1),
        (probe.as_ints, [1]),
        (probe.as_device, "cpu"),
        (probe.as_path, "a"),
        (probe.echo, np.ones(1)),
        (probe.apply, int),
    ],
)
def test_a_moved_value_is_read_like_the_value(callee, x):
    assert repr(callee(dlbridge.move(x))) == repr(callee(x))


@pytest.fixture
def name():
    yield "values.test"
    probe.unregister("values.test")


def test_rust_calls_what_python_registers(name):
    @dlbridge.register_global_func(name)
    def double(x):
        return 2 * x

    assert dlbridge.get_global_func(name) is double
    assert probe.call_global(name, 4) == 8
    assert name in probe.global_names()
    assert probe.unregister(name) is double
    assert name not in dlbridge.list_global_funcs()


def test_python_calls_what_rust_registers(name):
    probe.register_adder(name, 2)
    assert dlbridge.get_global_func(name)(1) == 3
    assert dlbridge.get_global_func(name) is dlbridge.get_global_func(name)
    dlbridge.remove_global_func(name)
    assert probe.call_global(name, 1) is None
    for function in dlbridge.get_global_func, dlbridge.remove_global_func:
        with pytest.raises(ValueError, match=f"no global function is named '{name}'"):
            function(name)


def test_a_duplicate_is_an_error_unless_it_overrides(name):
    first = dlbridge.register_global_func(name, lambda: 1)
    with pytest.raises(ValueError, match="already registered"):
        dlbridge.register_global_func(name, lambda: 2)
    with pytest.raises(ValueError, match="already registered"):
        probe.register_adder(name, 1)
    assert probe.call_global(name) == 1
    first = weakref.ref(first)
    dlbridge.register_global_func(name, override=True)(lambda: 3)
    assert (probe.call_global(name), first()) == (3, None)


def test_a_replaced_functions_destructor_can_use_the_registry(name):
    seen = []
    dlbridge.register_global_func(
        name, probe.call_when_dropped(lambda: seen.append(probe.call_global(name)))
    )
    dlbridge.register_global_func(name, lambda: "new", override=True)
    assert seen == ["new"]


def test_the_registry_refuses_what_is_no_name_or_no_function(name):
    with pytest.raises(TypeError, match="must be callable, got int"):
        dlbridge.register_global_func(name, 3)
    with pytest.raises(TypeError, match="must be a str, got builtin_function"):
        dlbridge.register_global_func(print)
    assert name not in dlbridge.list_global_funcs()
