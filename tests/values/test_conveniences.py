"""Defaults of derived fields, parameters by reference, and how methods convert."""

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest

both = pytest.mark.parametrize(
    "owner", [probe, dlbridge.load_module(probe.PLUGIN_PATH)], ids=["extension", "library"]
)


@both
def test_a_missing_key_takes_the_default(owner):
    stage = {"steps": 2, "rate": 0.1}
    assert owner.plan_of([{"steps": 1, "stages": [stage]}]) == {
        "steps": 1,
        "rate": 0.5,
        "stages": [{**stage, "stages": []}],
    }


@both
def test_a_default_excuses_nothing_else(owner):
    with pytest.raises(TypeError, match="lacks the key 'steps'"):
        owner.plan_of([{"rate": 1}])
    with pytest.raises(TypeError, match=r"\[0\]\['rate'\] must be a float, got None"):
        owner.plan_of([{"steps": 1, "rate": None}])


@both
def test_a_tensor_and_a_function_can_be_taken_by_reference(owner):
    x = np.ones(2)
    assert owner.through_references(lambda a, b: a is x and b is x, x, x)
    with pytest.raises(TypeError, match="argument 'x' must be a tensor, got str"):
        owner.through_references(print, "text", None)


def test_a_method_converts_as_a_function_does():
    for result in probe.Tally(42).list(), probe.Tally.list(probe.Tally(22), base=5):
        assert repr(result) == "[(4, {'rest': 2})]"


class Reflecting:
    def __rfloordiv__(self, other):
        return "reflected"


@both
def test_an_operator_leaves_a_strange_operand_its_turn(owner):
    tally = owner.Tally(6)
    assert tally == owner.Tally(6) != 6 and tally not in [None]
    assert (tally // 2, tally // Reflecting()) == (3, "reflected")
    with pytest.raises(TypeError, match="unsupported operand"):
        tally // "two"
    with pytest.raises(TypeError, match="no parts"):
        tally // 0
    with pytest.raises(TypeError, match="argument 'amount'"):
        tally.add("two")


@both
def test_a_class_with_its_own_equality_loses_the_identity_hash(owner):
    with pytest.raises(TypeError, match="unhashable"):
        hash(owner.Tally())
    assert len({owner.Counter(), owner.Counter()}) == 2
