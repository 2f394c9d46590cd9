"""Instances that pickle and copy by their state."""

import copy
import pickle

import cloudpickle
import dlbridge_probe
import numpy as np
import pytest
from dlbridge_probe import Account, Ledger, Shelf
from support import run_python


@pytest.fixture(params=[0, 2, pickle.HIGHEST_PROTOCOL, "copy", "deepcopy"])
def again(request):
    if isinstance(request.param, str):
        return getattr(copy, request.param)
    return lambda value: pickle.loads(pickle.dumps(value, request.param))


def test_the_state_comes_back_in_a_new_instance(probe, again):
    ledger = probe.Ledger().add(2).add(3)
    back = again(ledger).add(4)
    assert (type(back), back.history().tolist(), ledger.total) == (probe.Ledger, [2, 3, 4], 5)
    for balance in 0, 7:
        back = again(probe.Account("Ada", balance))
        assert (back.owner, back.balance) == ("Ada", balance)


def test_a_class_with_a_base_keeps_its_attributes(probe, again):
    descent = probe.Descent(2)
    descent.note = "n"
    back = again(descent)
    assert (type(back), list(back), back.note) == (probe.Descent, [2, 1], "n")


class Tagged(Account):
    __slots__ = ("__dict__", "slot")

    def __init__(self, tag):
        super().__init__("Ada", 7)
        self.tag, self.slot = tag, 1


class OwnState(Tagged):
    def __getstate__(self):
        return {"tag": self.tag}

    def __setstate__(self, state):
        self.tag, self.slot = state["tag"], 1


class OwnGetState(Tagged):
    def __getstate__(self):
        return {"tag": self.tag}, {"slot": 1}


class OwnSetState(Tagged):
    def __setstate__(self, state):
        super().__setstate__(state)


class Extended(Tagged):
    def __getstate__(self):
        return super().__getstate__(), self.tag

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.tag, self.slot = state[1], 1


@pytest.mark.parametrize("cls", [Tagged, OwnState, OwnGetState, OwnSetState, Extended])
def test_a_subclass_keeps_both_the_struct_and_its_attributes(again, cls):
    original = cls(["t"])
    original.balance = 8
    back = again(original)
    assert (type(back), back.owner, back.balance, back.tag, back.slot) == (cls, "Ada", 8, ["t"], 1)
    assert (back.tag is original.tag) == (again is copy.copy)


def test_a_subclass_may_reduce_itself(again):
    class Reduced(Ledger):
        def __reduce__(self):
            return int, (self.total,)

    assert again(Reduced().add(3)) == 3


def test_cloudpickle_takes_a_local_subclass():
    class Local(Ledger):
        pass

    assert pickle.loads(cloudpickle.dumps(Local().add(4))).total == 4


class Shelved(Ledger):
    pass


def test_shared_and_cyclic_instances_stay_so():
    ledger = Shelved().add(1)
    ledger.shelves = [Shelf(ledger), Shelf(ledger)]
    for back in copy.deepcopy(ledger), pickle.loads(pickle.dumps(ledger)):
        assert back.shelves[0].ledger is back.shelves[1].ledger is back is not ledger
        assert back.total == 1
        back.shelves.clear()
    ledger.shelves.clear()


def test_a_bad_state_is_refused_and_changes_nothing(probe):
    ledger = probe.Ledger().add(1)
    with pytest.raises(TypeError, match=r"__setstate__\(\): argument 'state'\[0\]\[1\] must be"):
        ledger.__setstate__(([1, "two"],))
    assert ledger.total == 1


def test_a_tensor_in_the_state_is_copied_deeply():
    shelf = Shelf(value=dlbridge_probe.new_tensor())
    assert copy.copy(shelf).value.data_ptr() == shelf.value.data_ptr()
    deep = copy.deepcopy(shelf).value
    assert deep.data_ptr() != shelf.value.data_ptr() and np.array_equal(deep, shelf.value)


def test_an_extensions_instances_need_no_package():
    run_python(
        """
        import copy, pickle, sys
        sys.modules["dlbridge"] = None
        import dlbridge_probe as probe

        class Sub(probe.Ledger):
            pass

        for again in copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)):
            assert again(probe.Ledger().add(2)).total == again(Sub().add(2)).total == 2
            assert again(probe.Tally(2)).total == 2

        held = [probe.new_tensor(), {"a": probe.new_list()}, probe.new_dict(), probe.make_adder(1)]
        shelf = probe.Shelf(value=held)
        for back in copy.copy(shelf), copy.deepcopy(shelf):
            assert repr(back.value) == repr(shelf.value)
        assert back.value[2] is not shelf.value[2]
        """
    )
