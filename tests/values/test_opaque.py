"""`Opaque` holds any Python object untouched, in an extension and in a plain library."""

import collections
import gc
import itertools
import types
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch


@pytest.fixture(scope="module", params=["extension", "library"])
def rust(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


def odd_objects():
    cycle = []
    cycle.append(cycle)
    return [
        *(None, True, 10**5, 10**50, 0.5, "text", "\ud800", b"bytes", [1], (1,), {1: 2}, cycle),
        *(np.ones(2), np.array(["a"]), torch.ones(1, requires_grad=True), np.float32(1)),
        *(len, int, object(), dlbridge.List(), probe.make_adder(1)),
    ]


def test_any_object_comes_back_as_itself(rust):
    for x in odd_objects():
        assert rust.keep(x) is x
        assert rust.keep(x=x) is x
        assert rust.pass_opaque(lambda got, x=x: got is x, x) is True


def test_only_the_opaque_parameter_is_left_unconverted(rust):
    objects = odd_objects()
    first, kept = rust.keep_all([1], [2], [3], objects=objects)
    assert type(first) is dlbridge.Array
    # A library gets the plain numbers and strings within a container by value.
    by_value = () if rust is probe else (int, float, str)
    for got, given in zip(kept, objects, strict=True):
        assert got is given or (type(got) in by_value and got == given)


def test_a_capsule_is_not_consumed(rust):
    capsule = np.ones(3, "f").__dlpack__()
    assert probe.sum_f32(rust.keep(capsule)) == 3


def test_it_keeps_no_reference(rust):
    x = collections.OrderedDict(a=[])
    alive = weakref.ref(x)
    rust.keep(x), rust.attribute_of(x, "keys"), rust.opaque_as_table(x), rust.items_of(x, 1)
    del x
    gc.collect()
    assert alive() is None


def test_attributes_are_read_on_any_thread(rust):
    x = types.SimpleNamespace(weights=[1, 2], nothing=None)
    assert rust.attribute_of(x, "weights") is x.weights
    assert rust.attribute_of(x, "nothing") is None
    with pytest.raises(AttributeError, match="has no attribute 'bias'"):
        rust.attribute_of(x, "bias")


def test_methods_get_builtins_and_their_exceptions_survive(rust):
    error = KeyError("mine")

    def fail(*_):
        raise error

    x = types.SimpleNamespace(show=lambda *args: repr(args), fail=fail, size=3)
    assert rust.method_of(x, "show") == "((1, 2), ['a'])"
    with pytest.raises(KeyError) as caught:
        rust.method_of(x, "fail")
    assert caught.value is error
    with pytest.raises(TypeError, match="the attribute 'size' must be callable, got int"):
        rust.method_of(x, "size")


@pytest.mark.parametrize("like", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_methods_get_tensors_of_the_calls_kind(rust, like):
    assert rust.method_with_zeros(types.SimpleNamespace(kind=type), "kind", like) is type(like)


def test_iteration_is_lazy_and_ends_at_an_exception(rust):
    def failing():
        yield from (1, "two", np.int8(3))
        raise ValueError("enough")

    counter = itertools.count()
    assert list(rust.items_of(counter, 3)) == [0, 1, 2] and next(counter) == 3
    assert list(rust.items_of(failing(), 9)) == [
        1,
        "TypeError: item 1 must be an int, got str",
        3,
        "ValueError: enough",
    ]
    with pytest.raises(TypeError, match="the object must be iterable, got float"):
        rust.items_of(0.5, 1)


def test_it_converts_later_as_an_argument_would(rust):
    table = rust.opaque_as_table({"a": [(np.uint8(1), None), [2, np.array(0.5)]]})
    assert [list(pair) for pair in table["a"]] == [[1, None], [2, 0.5]]
    assert rust.opaque_as_total([np.ones(2, "f"), torch.ones(3)]) == 5


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        ({1}, TypeError, " must be a dict, got set"),
        ({"a": [(1, np.ones(2))]}, TypeError, "['a'][0][1] must be a float, got numpy.ndarray"),
        ({"a": [(256, None)]}, OverflowError, "['a'][0][0] is out of the range of u8 (0 to 255)"),
        ({(): []}, TypeError, " has a key that must be a str, got tuple"),
    ],
)
def test_a_later_conversion_says_what_came_and_where(rust, x, kind, message):
    with pytest.raises(kind) as caught:
        rust.opaque_as_table(x)
    assert str(caught.value) == f"the object{message}"


def test_a_refused_tensor_keeps_its_place_in_the_message(rust):
    with pytest.raises(ValueError, match=r"^the object\[1\] requires grad"):
        rust.opaque_as_total([torch.ones(1), torch.ones(1, requires_grad=True)])


def test_the_type_name_is_the_classes(rust):
    assert [rust.opaque_type_name(x) for x in ([], None, np.ones(1))] == [
        "list",
        "None",
        "numpy.ndarray",
    ]
