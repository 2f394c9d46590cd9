"""Python subclasses of Rust classes, and Python bases of them."""

import gc
import inspect
import weakref
from collections.abc import Sequence

import dlbridge
import dlbridge_twin as twin
import pytest
import torch
from support import run_python
from torch.utils.data import DataLoader, IterableDataset


def test_a_subclass_chooses_its_own_parameters(probe):
    class Named(probe.Account):
        def __init__(self, first, last):
            super().__init__(f"{first} {last}", balance=2)
            self.first = first

        def while_reading(self, f):
            return "my", super().while_reading(f)

    class Plain(probe.Account):
        pass

    named = Named("Ada", last="L")
    assert (named.owner, named.balance, named.first) == ("Ada L", 2, "Ada")
    assert named.while_reading(int) == ("my", 0)
    assert Plain("a", 3).balance == 3
    assert isinstance(named, probe.Account) and named.richer(Plain("a")) is named
    with pytest.raises(TypeError, match=r"Account\(\) is missing the required argument 'owner'"):
        Plain()
    with pytest.raises(TypeError, match="has been made already"):
        probe.Account.__init__(named, "b")
    assert named.owner == "Ada L"


def test_a_constructor_without_parameters_need_not_be_called(probe):
    class Tagged(probe.Ledger):
        def __init__(self, tag):
            self.tag = tag

    assert Tagged("t").add(1).tag == "t"
    with pytest.raises(TypeError, match=r"Ledger\(\) takes at most 0"):
        type("Plain", (probe.Ledger,), {})(1)


def test_an_instance_without_its_struct_is_refused(probe):
    class Forgetful(probe.Account):
        def __init__(self):
            pass

    empty = Forgetful()
    with pytest.raises(TypeError, match="Account"):
        empty.balance  # noqa: B018
    assert probe.echo(empty) is empty
    for attempt in [
        lambda: object.__new__(Forgetful),
        lambda: probe.Account.__new__(probe.Ledger),
        lambda: probe.Account.__new__(int),
        lambda: probe.Account.__new__(3),
        lambda: type("Both", (probe.Account, probe.Ledger), {}),
        lambda: type("Closed", (probe.Shelf,), {}),
        lambda: setattr(empty, "__class__", probe.Account),
    ]:
        with pytest.raises(TypeError):
            attempt()


def test_the_error_says_that_init_was_not_called():
    from dlbridge_probe import Account

    with pytest.raises(TypeError, match=r"Sub whose __init__ has not called that of .*Account"):
        type("Sub", (Account,), {"__init__": lambda self: None})().balance  # noqa: B018


def test_an_instance_keeps_its_identity_while_rust_holds_it(probe):
    class Tagged(probe.Ledger):
        pass

    ledger = Tagged()
    ledger.tag, watcher = "mine", weakref.ref(ledger)
    holders = [probe.Shelf(ledger), probe.Shelf(value=ledger), dlbridge.Dict({ledger: 1})]
    assert twin.echo(ledger) is probe.apply_on_thread(lambda: watcher()) is ledger
    del ledger
    gc.collect()
    assert holders[0].ledger is holders[1].value is watcher() is not None
    assert (watcher().tag, holders[2][watcher()]) == ("mine", 1)
    assert probe.add_on_thread(holders[0].ledger, 2) == watcher().total == 2
    holders.clear()
    assert watcher() is None


def test_instances_are_told_apart(probe):
    Sub = type("Sub", (probe.Ledger,), {})
    many = [Sub() for _ in range(100)]
    assert len(set(map(hash, many))) == 100 and many[0] == many[0] != many[1]


def test_subclasses_are_freed_with_their_slots_and_cycles(probe):
    finalized = []

    class Slotted(probe.Ledger):
        __slots__ = ("other",)

        def __del__(self):
            finalized.append(self.total)

    ledger = Slotted().add(4)
    ledger.other, cls = ledger, weakref.ref(Slotted)
    del ledger, Slotted
    gc.collect()
    assert (finalized, cls()) == ([4], None)


@pytest.mark.parametrize("order", [1, -1])
def test_a_subclass_is_a_dataset_too(probe, order):
    class Amounts(*[probe.Ledger, IterableDataset][::order]):
        def __iter__(self):
            return iter(self.history())

    assert [batch.tolist() for batch in DataLoader(Amounts().add(1).add(2), 2)] == [[1, 2]]


def test_the_next_base_is_initialised(probe):
    class Layer(probe.Account, torch.nn.Module):
        def __init__(self):
            super().__init__("layer", 3)
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self):
            return self.weight * self.as_tensor()

    assert Layer()().item() == 3 and len(list(Layer().parameters())) == 1


def test_a_rust_class_has_a_python_base(probe):
    descent = probe.Descent(3)
    assert isinstance(descent, Sequence) and str(inspect.signature(probe.Descent)) == "(start)"
    assert (list(reversed(descent)), descent.index(1), 2 in descent) == ([1, 2, 3], 2, True)
    made_by_rust = descent.shorter()
    made_by_rust.note = "kept"
    shelf = probe.Shelf(value=made_by_rust)
    del made_by_rust
    assert (type(shelf.value), list(shelf.value)) == (probe.Descent, [2, 1])
    assert shelf.value.note == "kept"
    assert list(type("Sub", (probe.Descent,), {})(1)) == [1]


def test_a_long_chain_is_freed_without_ending_the_stack():
    run_python(
        """
        import gc, dlbridge_probe as probe

        for is_ring in False, True:
            first = last = probe.Machine()
            for _ in range(10_000):
                last, inner = probe.Machine(), last
                last.hold_machine(inner)
            if is_ring:
                first.hold_machine(last)
            del first, inner, last
            gc.collect()
            assert probe.live_machines() == 0
        """
    )
