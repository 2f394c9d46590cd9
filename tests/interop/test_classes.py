"""The classes that C++ reflects, from Python and from Rust."""

import dlbridge
import dlbridge_probe as probe
import pytest
import tvm_ffi
from interop.peer import GENERATES_CONSTRUCTORS, theirs

Pair = dlbridge.get_class("testing.TestIntPair")
Base = dlbridge.get_class("testing.TestObjectBase")
Derived = dlbridge.get_class("testing.TestObjectDerived")


def test_construct_read_and_call():
    pair = Pair(1, 2)
    assert (type(pair), pair.a, pair.b, pair.sum()) == (Pair, 1, 2, 3)
    assert theirs("testing.TestIntPairSum")(pair) == 3
    assert theirs("testing.echo")(pair) == pair
    assert (Pair.__module__, Pair.__name__, Pair.a.__doc__) == (
        "testing",
        "TestIntPair",
        "Field `a`",
    )
    assert Pair.sum.__doc__ == "Method to compute sum of a and b"


def test_fields_by_name_defaults_and_inheritance():
    made = Derived(v_map={"a": 1}, v_array=[{"b": 2}], v_i64=5)
    assert isinstance(made, Base) and isinstance(made, dlbridge.Object)
    assert (made.v_map, made.v_array, made.v_str) == ({"a": 1}, [{"b": 2}], "hello")
    made.v_i64, made.v_map = 7, {"c": 3}
    assert (made.add_i64(1), made.v_map) == (8, {"c": 3})


def test_a_generated_constructor_takes_positions():
    if GENERATES_CONSTRUCTORS:
        made = dlbridge.get_class("testing.TestCxxAutoInit")(1, c=3)
        assert (made.a, made.b, made.c, made.d) == (1, 42, 3, 99)
        with pytest.raises(TypeError, match="has no constructor"):
            dlbridge.get_class("testing.TestCxxNoAutoInit")(x=1)
    else:
        assert Base(v_i64=1).v_i64 == 1


def test_a_static_method():
    cls = dlbridge.get_class("testing.SchemaAllTypes")
    assert cls.make_with(1, 2.0, "text").v_string == "text"


def test_misuse_is_an_error():
    with pytest.raises(ValueError, match="no library has registered a class named 'absent'"):
        dlbridge.get_class("absent")
    with pytest.raises(TypeError):
        Pair("one", 2)
    with pytest.raises(AttributeError, match=r"'a' of testing\.TestIntPair is read-only"):
        Pair(1, 2).a = 3
    with pytest.raises(TypeError):
        Base(v_i64=1).v_i64 = "text"
    with pytest.raises(TypeError, match=r"of testing\.TestObjectBase, got testing\.TestIntPair"):
        Base.v_str.fget(Pair(1, 2))


def test_from_rust():
    pair = probe.foreign_construct("testing.TestIntPair", [1, 2], {})
    assert probe.foreign_get(pair, "b") == ("testing.TestIntPair", 2)
    assert probe.foreign_call(pair, "sum") == 3
    assert probe.foreign_pair(pair) == (1, 2)
    made = probe.foreign_construct("testing.TestObjectDerived", [], {"v_map": {}, "v_array": []})
    probe.foreign_set(made, "v_i64", 4)
    assert probe.foreign_call(made, "add_i64", 1) == 5
    with pytest.raises(AttributeError, match="has no field 'c'"):
        probe.foreign_get(pair, "c")
    with pytest.raises(AttributeError, match="has no method 'c'"):
        probe.foreign_call(pair, "c")
    with pytest.raises(TypeError, match="must be an object of a reflected class, got int"):
        probe.foreign_get(1, "a")


def test_instances_cross_between_the_two_packages():
    their_base = tvm_ffi.get_global_func("ffi.MakeObjectFromPackedArgs")("testing.TestObjectBase")
    assert probe.foreign_call(their_base, "add_i64", 1) == 11
    assert type(probe.echo(their_base)) is Base
    assert tvm_ffi.get_global_func("testing.TestIntPairSum")(Pair(1, 2)) == 3


def test_references_balance():
    count, pair = theirs("testing.object_use_count"), Pair(1, 2)
    before = count(pair)
    for _ in range(10):
        assert probe.echo(tvm_ffi.convert([pair]))[0].sum() == pair.a + pair.b
    assert count(pair) == before
