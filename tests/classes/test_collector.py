"""Cycles through a Rust struct are freed, and nothing that is in use is."""

import gc
import sys
import threading
import weakref

import dlbridge
import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def only_explicit_collections(probe):
    """A collection looks only at what the test has made, which spares it the frameworks."""
    gc.freeze()
    gc.disable()
    before = probe.live_machines()
    yield
    gc.enable()
    gc.collect()
    gc.unfreeze()
    assert probe.live_machines() == before


class Owner:
    def __init__(self, probe):
        self.machine = probe.Machine()

    def step(self):
        return len(vars(self))


def tied(tensor, owner):
    tensor.owner = owner
    return tensor


class Array(np.ndarray):
    pass


CYCLES = {
    "function": lambda o, p: setattr(o, "machine", p.Machine(o.step)),
    "twice": lambda o, p: (setattr(o, "machine", p.Machine(o.step)), o.machine.copy_step()),
    "object": lambda o, p: o.machine.hold(o),
    "opaque": lambda o, p: o.machine.hold_opaque([o]),
    "containers": lambda o, p: o.machine.hold([{"step": (o.step, o)}, dlbridge.List([o])]),
    "torch": lambda o, p: o.machine.hold_tensor(tied(torch.ones(2), o)),
    "numpy": lambda o, p: o.machine.hold_tensor(tied(np.ones(2).view(Array), o)),
    "held machine": lambda o, p: o.machine.hold_machine(p.Machine(o.step)),
    "built machine": lambda o, p: o.machine.build_machine(o.step),
    "shared machine": lambda o, p: (
        setattr(o, "inner", p.Machine(o.step)),
        o.machine.hold_machine(o.inner),
    ),
    "subclass": lambda o, p: o.machine.hold(tied(type("Sub", (p.Ledger,), {})(), o)),
    "destructor": lambda o, p: o.machine.on_drop(o.step),
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_a_cycle_is_freed_once_nothing_else_holds_it(probe, cycle):
    owner = Owner(probe)
    CYCLES[cycle](owner, probe)
    machine, watcher, size = owner.machine, weakref.ref(owner), owner.step()
    del owner
    gc.collect()
    assert watcher().step() == size
    live = probe.live_machines()
    del machine
    gc.collect()
    assert watcher() is None and probe.live_machines() < live


def test_cycles_of_rust_objects_alone_are_freed(probe):
    live = probe.live_machines()
    a, b, c = probe.Machine(), probe.Machine(), type("Sub", (probe.Machine,), {})()
    a.hold_machine(b), b.hold_machine(a), c.hold(c.run)
    del a, b, c
    assert probe.live_machines() == live + 3
    gc.collect()
    assert probe.live_machines() == live


def test_what_rust_holds_elsewhere_stays_whole(probe):
    for keep in probe.Machine.share_step, lambda machine: probe.Shelf(value=machine):
        owner = Owner(probe)
        owner.machine = probe.Machine(owner.step)
        kept, watcher = keep(owner.machine), weakref.ref(owner)
        del owner
        gc.collect()
        assert watcher().machine.run() == 1
        del kept
        gc.collect()
        assert watcher() is None


@pytest.mark.parametrize("has_del", [False, True])
def test_a_destructor_finds_its_callback_whole(probe, has_del):
    seen = []

    def make():
        def farewell():
            seen.append((type(machine).__name__, len(data)))

        namespace = {"__del__": lambda self: seen.append(self.run())} if has_del else {}
        data, machine = [1, 2], type("Sub", (probe.Machine,), namespace)(lambda: "del")
        machine.on_drop(farewell)

    make()
    gc.collect()
    assert seen == ["del"] * has_del + [("Sub", 2)]


def test_a_revived_instance_works_unless_its_destructor_has_run(probe):
    revived = []

    class Reviver(Owner):
        def __del__(self):
            revived.append(self)

    for hold in probe.Machine.hold, probe.Machine.on_drop:
        owner = Reviver(probe)
        hold(owner.machine, owner.step)
        del owner
        gc.collect()
    assert revived[0].machine.run() is None
    with pytest.raises(ReferenceError, match="the collector has dropped its Rust struct"):
        revived[1].machine.run()
    revived.clear()


def test_a_collection_during_a_method_frees_nothing_of_its_instance(probe):
    owner = Owner(probe)
    owner.machine = probe.Machine(lambda owner=owner: (gc.collect(), owner.step())[1])
    holder = [owner.machine]
    del owner
    assert holder.pop().run() == 1


def test_a_thread_that_moves_a_callback_does_not_mislead_the_collector(probe):
    data = [1]
    machine = probe.Machine(lambda data=data: len(data))
    del data
    juggler = threading.Thread(target=probe.Machine.juggle, args=[machine, 200_000])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        juggler.start()
        while juggler.is_alive():
            gc.collect()
    finally:
        sys.setswitchinterval(interval)
    assert machine.run() == 1


def test_after_a_collection_the_lock_is_taken_without_the_gil(probe):
    machine = probe.Machine()
    for count in 1, 2:
        machine.hold(count)
        gc.collect()
        assert probe.Machine.count_on_thread(machine) == count


def test_a_revived_instance_shows_no_less_when_another_owner_lets_go(probe):
    """Another thread can do that between the collector's two looks."""
    revived = []

    class Reviver(Owner):
        def __del__(self):
            revived.append(self)

    owner = Reviver(probe)
    owner.machine.hold(owner.step)
    del owner
    gc.collect()
    machine = revived.pop().machine
    (contents,) = (it for it in gc.get_referents(machine) if not isinstance(it, type))
    other_owner = machine.share_farewell(lambda: None)
    first_look = gc.get_referents(contents)
    del other_owner
    assert gc.is_finalized(contents)
    assert len(first_look) > 1
    assert gc.get_referents(contents) == first_look
