"""Rust structs as Python classes."""

import copy
import inspect
import pydoc

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import pytest
import torch
from dlbridge_probe import Counter, Parent
from support import run_python


def test_constructors_methods_and_statics():
    assert [Counter().count, Counter(2).count, Counter(start=3).count] == [0, 2, 3]
    counter = Counter.parse("5")
    bound = counter.add
    assert [counter.add(), bound(amount=2), Counter.add(counter, 2)] == [6, 8, 10]
    assert counter.parse("1").count == 1
    assert not hasattr(counter, "describe")
    with pytest.raises(ValueError, match="invalid digit"):
        Counter.parse("x")


def test_properties():
    counter = Counter()
    counter.count = 4
    with pytest.raises(TypeError, match="must be an int, got str"):
        counter.count = "5"
    assert counter.count == 4
    with pytest.raises(AttributeError):
        Parent().child = counter
    with pytest.raises(AttributeError):
        counter.other = 1


def test_special_methods():
    counter = Counter(1)
    assert (counter(2), probe.apply(counter, 3), repr(counter)) == (3, 6, "Counter(6)")


def test_a_method_answers_in_the_callers_tensor_class():
    assert torch.equal(Counter(3).filled(torch.ones(2)), torch.tensor([3, 3]))


def test_names_docs_and_signatures():
    assert (Counter.__module__, Counter.__name__) == ("dlbridge_probe._probe", "Counter")
    assert (Counter.add.__name__, Counter.add.__qualname__) == ("add", "Counter.add")
    docs = [x.__doc__ for x in (Counter, Counter.add, Counter.parse, Counter.count)]
    assert docs == [
        "Counts.",
        "Adds `amount`, and returns the new count.",
        "Reads a count from text.",
        "The count so far.",
    ]
    signatures = [
        inspect.signature(x) for x in (Counter, Counter.add, Counter().add, Counter.parse)
    ]
    assert list(map(str, signatures)) == [
        "(start=0)",
        "(self, amount=1)",
        "(amount=1)",
        "(text)",
    ]
    assert "add(self, amount=1)" in pydoc.render_doc(Counter, renderer=pydoc.plaintext)


def test_instances_as_arguments_and_results():
    counter = probe.make_counter(3)
    assert (type(counter), probe.count_of(counter)) == (Counter, 3)
    assert isinstance(counter, dlbridge.Object)
    assert Parent(counter).child is counter
    assert counter != Counter(3)
    parent = probe.make_parent()
    assert parent.child is parent.child
    parent.child.add(2)
    assert parent.child.count == 2


@pytest.mark.parametrize("other", [3, Parent(), twin.Token(1), Counter])
def test_another_object_is_refused(other):
    for call in probe.count_of, Counter.add, Parent:
        with pytest.raises(TypeError, match="must be an instance of Counter, got"):
            call(other)


def test_wrong_calls_name_the_member():
    with pytest.raises(TypeError, match=r"Counter\(\).*'begin'"):
        Counter(begin=1)
    with pytest.raises(TypeError, match=r"Counter\.add\(\): argument 'amount' must be an int"):
        Counter().add("1")


def test_no_instance_exists_without_its_rust_value():
    class Derived(dlbridge.Object):
        def __new__(cls):
            return object.__new__(cls)

    counter = Counter()
    for attempt in [
        probe.Witness,
        dlbridge.Object,
        dlbridge.Array,
        Derived,
        lambda: object.__new__(Counter),
        lambda: type("Sub", (Counter,), {}),
        lambda: copy.copy(counter),
        lambda: setattr(counter, "__class__", Parent),
        lambda: setattr(Counter, "add", None),
    ]:
        with pytest.raises(TypeError):
            attempt()


def test_the_destructor_runs_once_when_the_last_holder_goes():
    drops = []
    witness = probe.make_witness(lambda: drops.append(1))
    holder = probe.echo([witness])
    del witness
    assert (type(holder[0]), drops) == (probe.Witness, [])
    del holder
    assert drops == [1]


def test_a_destructor_never_runs_under_the_gil():
    """A witness joins a thread that needs the GIL, so a fault here is a hang."""
    run_python(
        """
        import contextlib, numpy
        from dlbridge import Dict, List, move
        import dlbridge_probe as probe

        drops = []
        new = lambda: probe.make_witness(lambda: drops.append(1))

        def check(edit, x):
            assert not drops
            with contextlib.suppress(TypeError):
                edit(x)
            assert drops.pop()

        for edit in "del x[0]", "del x[:]", "x[0] = 1", "x[:] = []", "x.pop()", "x.clear()":
            check(lambda x: exec(edit), List([[new()]]))
        for edit in "del x[0]", "x[0] = 1", "x.pop(0)", "x.popitem()", "x.clear()":
            check(lambda x: exec(edit), Dict({0: new()}))
        for callee in probe.echo, probe.count_of, probe.as_ints, probe.make_adder(1):
            check(callee, move(new()))
        for callee in probe.is_sole_owner, probe.Parent, probe.apply:
            check(callee, move(new()))
        for callee in probe.apply_on_thread, probe.make_adder(1):
            check(lambda x: callee(x, 1), move(new()))
        check(lambda x: probe.dict_insert(Dict(), x, numpy.ma.ones(1)), move(new()))
        """,
        timeout=20,
    )
