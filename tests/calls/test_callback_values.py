"""`Callback` gives and takes Python's own values, in an extension and in a plain library."""

import collections
import copy
import datetime
import functools
import gc
import pickle
import types
import weakref
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import run_python


@pytest.fixture(scope="module", params=["extension", "library"])
def rust(request):
    return probe if request.param == "extension" else dlbridge.load_module(probe.PLUGIN_PATH)


def show(*args, **keywords):
    return repr((args, keywords) if keywords else args)


GIVEN = "((1, 2), ['a', 'b'], {'ids': array([1, 2, 3])})"


def test_arguments_are_builtins(rust):
    assert rust.give(show) == GIVEN
    others = ([Path("a/b")], {(1, 2)}, datetime.timedelta(seconds=1.5))
    assert rust.give_others(show) == repr(others)
    assert rust.call_back(show, [1, (2,)], {(3,): [4]}) == "([1, (2,)], {(3,): [4]})"


def test_a_shared_list_stays_shared(rust):
    shared = dlbridge.List()
    rust.call_back(lambda lists: lists[0].append(1), [shared])
    assert list(shared) == [1]


def test_keywords_come_from_a_struct_a_map_or_pairs(rust):
    assert list(rust.give_keywords(show)) == [
        "((0,), {'padding': True, 'sizes': [1]})",
        "((), {'span': (1, 2)})",
        "((), {'axis': 0})",
    ]


@pytest.mark.parametrize("kind", [dict, collections.UserDict, types.MappingProxyType])
def test_keywords_come_from_any_mapping_untouched(rust, kind):
    given = {"weights": torch.ones(1, requires_grad=True), "sizes": [1]}
    got = rust.call_with_mapping(dict, kind(given))
    assert list(got) == list(given) and all(got[name] is given[name] for name in given)
    assert rust.call_with_mapping(dict, kind({})) == {}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (3, "keywords must be a mapping, a struct or a list of pairs, got int"),
        ({1: 2}, "keywords has a key that must be a str, got int"),
        ([("a", 1), ("a", 2)], "the keyword 'a' is given twice"),
    ],
)
def test_bad_keywords_are_refused(rust, keywords, message):
    with pytest.raises(TypeError, match=message):
        rust.call_with_mapping(dict, keywords)


def test_it_takes_native_functions_and_py_funcs(rust):
    assert rust.call_back(probe.make_adder(2), 3) == 5
    assert rust.call_back(probe.greet, "you", "hi") == "hi, you"
    assert rust.call_with_mapping(probe.greet, {"name": "you", "greeting": "hi"}) == "hi, you"
    ones = dlbridge.py_func(lambda: np.ones(3, "f"), dlbridge.Spec("float32"))
    assert rust.total_of_result(ones) == 3
    assert rust.give(dlbridge.py_func(show, dlbridge.Spec(str))) == GIVEN


def test_it_converts_to_and_from_function(rust):
    assert rust.same_callback(show) is show
    kinds = rust.give_as_function(lambda *args: [type(argument) for argument in args])
    assert kinds == [dlbridge.Array, dlbridge.Array, dlbridge.Map]


def test_it_is_a_parameter_of_a_plain_pyfunction():
    assert probe.plain_call(show) == (show, "((1, 2), ['a'])")
    with pytest.raises(TypeError, match="must be callable, got int"):
        probe.plain_call(3)


def test_a_function_can_opt_out_of_lazy_containers(rust):
    f = dlbridge.convert_func(show, builtins=True)
    for same in f, pickle.loads(pickle.dumps(f)), copy.deepcopy(f), dlbridge.convert_func(f):
        assert rust.give_as_function(same) == GIVEN
        assert rust.apply(same, (1, [2])) == "((1, [2]),)"
        assert same([1], key={2: (3,)}) == "(([1],), {'key': {2: (3,)}})"
    as_torch = dlbridge.convert_func(show, torch.Tensor, builtins=True)
    assert rust.apply(as_torch, [np.ones(1, "f")]) == "([tensor([1.])],)"
    with pytest.raises(TypeError, match=r"^show\(\): the function's result must be"):
        rust.logits_of_function(f)


def test_a_cycle_through_a_function_with_builtins_is_freed():
    def f():
        pass

    f.function = dlbridge.convert_func(f, builtins=True)
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


class Lazy(collections.abc.Mapping):
    """A mapping whose other values cannot be had."""

    def __init__(self, **known):
        self.known = known

    def __getitem__(self, key):
        assert key != "costly"
        return self.known[key]

    def __iter__(self):
        return iter([*self.known, "costly"])

    def __len__(self):
        return len(self.known) + 1


def as_module(**fields):
    module = torch.nn.Module()
    vars(module).update(fields)
    return module


HOLDERS = {
    "dict": lambda **fields: {**fields, 1: 2},
    "named tuple": lambda **fields: collections.namedtuple("Output", fields)(**fields),
    "namespace": types.SimpleNamespace,
    "module": as_module,
    "user dict": collections.UserDict,
    "proxy": lambda **fields: types.MappingProxyType(fields),
    "lazy": Lazy,
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("name", ["logits_of", "logits_of_function"])
def test_a_struct_converts_only_its_fields_of_any_result(rust, name, holder):
    logits, cycle = torch.arange(3.0), []
    cycle.append(cycle)
    result = holder(loss=torch.ones(1, requires_grad=True), logits=logits, cycle=cycle)
    assert getattr(rust, name)(lambda: result).data_ptr() == logits.data_ptr()


def test_unknown_keys_are_refused_unless_the_struct_ignores_them(rust):
    scores = rust.scores_of(lambda: collections.UserDict(values=np.ones(2)))
    assert (list(scores["values"]), scores["label"]) == ([1, 1], None)
    for kind in dict, collections.UserDict:
        with pytest.raises(TypeError, match="has the unknown key 'lable'"):
            rust.scores_of(functools.partial(kind, values=[], lable="x"))


class Net(torch.nn.Module):
    def forward(self):
        return collections.OrderedDict(hidden=1)


@pytest.mark.parametrize("name", ["logits_of", "logits_of_function"])
def test_an_error_about_a_result_names_the_callable_and_the_class(rust, name):
    def message(f):
        with pytest.raises(TypeError) as caught:
            getattr(rust, name)(f)
        return str(caught.value)

    def model():
        return {"logits": "one"}

    assert message(model) == "model(): the function's result['logits'] must be a tensor, got str"
    assert message(lambda: torch.Size()).startswith("<lambda>(): the function's result must be a")
    assert message(lambda: torch.Size()).endswith("with the fields 'logits', got torch.Size")
    assert message(Net()).endswith(
        "Net(): the function's result (collections.OrderedDict) lacks the key 'logits'"
    )


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        ((np.ones(2), []), "[0] must be a float, got numpy.ndarray"),
        ((torch.ones(2), []), "[0] must be a float, got torch.Tensor"),
        (([1], []), "[0] must be a float, got list"),
        ((1, [range(2)]), "[1][0] must be a tensor, got range"),
        ((1, {2: 3}), "[1] must be a list or tuple, got dict"),
        (
            collections.OrderedDict(),
            " must be a tuple or list of length 2, got collections.Ordered",
        ),
    ],
)
def test_a_result_that_is_converted_whole_has_its_classes_named_too(rust, result, fault):
    with pytest.raises(TypeError) as caught:
        rust.loss_of_function(lambda: result)
    assert str(caught.value).startswith(f"<lambda>(): the function's result{fault}")


@pytest.mark.parametrize("x", [np.ones(6, "f")[::2], torch.ones(3), jnp.ones(3)], ids=type)
def test_a_result_is_borrowed_as_a_view(rust, x):
    assert rust.total_of_result(lambda: x) == 3


def test_a_result_that_does_not_fit_the_view_is_refused(rust):
    with pytest.raises(TypeError, match=r"^<lambda>\(\): the .*float32.*got numpy.ndarray"):
        rust.total_of_result(lambda: np.ones(3))
    with pytest.raises(TypeError, match=r"^list\(\): the function's result .* got list"):
        rust.total_of_result(list)


def test_a_borrowed_result_is_read_without_the_gil_and_keeps_its_memory(rust):
    x = torch.ones(1 << 20)

    def meanwhile():
        with pytest.raises(ValueError, match="overlaps"):
            probe.fill_f32(x, 0)
        x.set_(torch.zeros(1))
        torch.zeros(1 << 20)

    assert rust.nested_total(lambda: x, meanwhile) == 1 << 20


def double(y):
    y *= 2


def test_numpy_gets_a_read_only_array_on_the_same_memory(rust):
    x, out = np.ones(3, "f"), np.zeros(3, "f")

    def check(views, writable, also):
        for view in *views, also:
            assert np.shares_memory(view, x) and not view.flags.writeable
            with pytest.raises(ValueError, match="WRITEABLE"):
                view.flags.writeable = True
        assert writable is out

    rust.lend_views(check, x, out)
    with pytest.raises(ValueError, match="read-only"):
        rust.while_reading(x, double)
    assert x.tolist() == [1, 1, 1] and x.flags.writeable


def test_a_native_tensor_is_read_only_too(rust):
    for x in dlbridge.from_dlpack(np.ones(3, "f")), memoryview(np.ones(3, "f")):
        assert rust.while_reading(x, lambda y: y.read_only)


@pytest.mark.parametrize("x", [torch.ones(3), torch.ones(6)[::2], np.ones(3, "f")], ids=str)
def test_a_write_through_torch_fails_the_call(rust, x):
    def as_torch(f):
        return dlbridge.convert_func(f, torch.Tensor)

    message = r"^double\(\) wrote to a tensor \(float32\[3\]\) that it was given as a read-only"
    with pytest.raises(ValueError, match=message):
        rust.while_reading(x, as_torch(double))
    for write in lambda xs, *_, also: xs[0][1:].zero_(), lambda *_, also: also.zero_():
        with pytest.raises(ValueError, match="wrote to a tensor"):
            rust.lend_views(as_torch(write), x, torch.ones(1))


def test_a_function_fails_too_if_torch_has_counted_a_write(rust):
    x = torch.ones(3)
    with pytest.raises(ValueError, match="wrote to a tensor"):
        rust.lend_view_to_function(x, double)
    seen = []
    for given in x, x[1:], np.ones(3, "f"):
        rust.lend_view_to_function(given, seen.append)
        assert seen.pop() is given


def test_a_write_to_another_part_of_the_same_tensor_is_allowed(rust):
    both = torch.ones(2, 3)
    rust.lend_views(lambda xs, out, also: out.add_(also), both[0], both[1])
    assert both.tolist() == [[1, 1, 1], [2, 2, 2]]


def test_a_tensor_without_a_version_counter_is_copied(rust):
    with torch.inference_mode():
        x = torch.ones(3)
        rust.while_reading(x, double)
    assert x.tolist() == [1, 1, 1]


def test_writes_are_seen_without_torchs_private_layout():
    code = """
        import dlbridge_probe as probe, pytest, torch

        for x in torch.ones(2), torch.ones(4)[:2]:
            probe.while_reading(x, torch.sum)
            with pytest.raises(ValueError, match="wrote to a tensor"):
                probe.while_reading(x, torch.Tensor.zero_)
    """
    run_python(code, env={"DLBRIDGE_PORTABLE": "1"})
