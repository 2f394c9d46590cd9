"""What Rust can ask of an error, what context does to it, and `?` beside PyO3."""

import builtins
import dataclasses
import json
import sys

import dlbridge
import dlbridge_probe as probe
import pytest
from calls.test_errors import raiser
from calls.test_exception_classes import plugin, raised
from support import run_python

BUILTINS = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, BaseException) and not name.startswith("_")
}


@pytest.fixture(params=[probe, plugin], ids=["extension", "library"])
def module(request):
    return request.param


def test_every_builtin_is_an_instance_of_what_python_says(module):
    names = list(BUILTINS)
    for kind in BUILTINS:
        with pytest.raises(BaseException) as caught:
            probe.fail(kind, "why")
        expected = [name for name, cls in BUILTINS.items() if isinstance(caught.value, cls)]
        assert module.is_instance_of(names, raiser(caught.value)) == expected
        if type(caught.value) is BUILTINS[kind]:
            assert module.is_instance_of(names, probe.fail, kind, "why") == expected


def test_other_classes_go_by_name_or_path(module):
    class Mine(json.JSONDecodeError, KeyError):
        pass

    fitting = ["Mine", "JSONDecodeError", "json.JSONDecodeError", "ValueError", "LookupError"]
    others = ["IndexError", "wave.Error", "no.such.Class", "int", "print", "", ".", "a\0b"]
    assert module.is_instance_of(fitting + others, raiser(Mine("why", "", 0))) == fitting
    assert "wave" not in sys.modules


def test_a_users_class_is_not_the_builtin_of_its_name():
    error = type("KeyError", (Exception,), {})()
    assert probe.is_instance_of(["KeyError", "Exception"], raiser(error)) == ["Exception"]


def test_a_declared_error_is_the_same_before_and_after_python(module):
    path = f"{module.Diverged.__module__}.SolverError"
    fitting = ["Diverged", "SolverError", path, "ArithmeticError", "Exception"]
    for call in (module.diverge, 3), (lambda: module.diverge(3),):
        assert module.is_instance_of([*fitting, "BadSetting", "OverflowError"], *call) == fitting
        assert module.error_attribute("step", *call) == 3
    assert module.is_instance_of(["struct.error", "ValueError"], module.refuse) == ["struct.error"]


def test_a_kind_follows_the_class_that_python_will_raise():
    dlbridge.register_error(type("MissingShard", (KeyError,), {}), "NOT_FOUND")
    names = ["LookupError", "RuntimeError"]
    assert probe.is_instance_of(names, probe.fail, "MissingShard", "") == ["LookupError"]
    assert probe.is_instance_of(names, probe.fail, "Unheard", "") == ["RuntimeError"]


def test_attributes_are_checked(module):
    fail = raiser(FileNotFoundError(2, "gone"))
    assert module.error_attribute("errno", fail) == 2
    with pytest.raises(TypeError, match="'strerror' must be an int"):
        module.error_attribute("strerror", fail)
    for call in (fail,), (module.diverge, 1), (module.fail, "KeyError", ""):
        with pytest.raises(AttributeError, match="has no attribute 'size'"):
            module.error_attribute("size", *call)


def test_cause_follows_dunder_cause_until_it_repeats(module):
    first, second, third = KeyError(1), OSError("two"), ValueError("three")
    first.__cause__, second.__cause__, third.__context__ = second, third, TypeError()
    expected = ["OSError: two", "ValueError: three"]
    assert module.causes_of(raiser(first)) == expected
    for start in first, second, third:
        third.__cause__ = start
        assert module.causes_of(raiser(first)) == expected


def test_a_long_chain_of_python_causes_fits_a_small_stack():
    done = run_python(
        """
        import threading
        import dlbridge_probe as probe

        errors = [ValueError(n) for n in range(30_000)]
        for effect, cause in zip(errors, errors[1:]):
            effect.__cause__ = cause

        def fail():
            raise errors[0]

        threading.stack_size(512 << 10)
        threading.Thread(target=lambda: print(len(probe.causes_of(fail)))).start()
        """
    )
    assert done.stdout == "29999\n"


def test_context_keeps_a_rust_errors_class_and_fields(module):
    error = raised(module.in_context, "solving", module.diverge, 3)
    assert (type(error), str(error)) == (module.Diverged, "solving: diverged at step 3")
    assert error.step == 3
    error = raised(module.parse_in_context, "x")
    assert repr(error) == """ValueError('parsing "x": invalid digit found in string')"""
    assert module.in_context("unused", lambda: 1) == 1


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize("cls", [KeyError, Frozen])
def test_context_is_a_note_on_a_python_exception(module, cls):
    error = cls(7)
    arguments = module.in_context, "outer", module.in_context, "inner", raiser(error)
    assert raised(*arguments) is error
    assert (error.args, error.__notes__, error.__cause__) == ((7,), ["inner", "outer"], None)


def test_either_error_passes_the_question_mark():
    error = KeyError()
    assert probe.plain_either_error(lambda: "3") == 3
    assert raised(probe.plain_either_error, raiser(error)) is error
    assert type(raised(probe.plain_either_error, lambda: 3)) is TypeError
    assert type(raised(probe.plain_either_error, lambda: "x")) is ValueError
    assert type(raised(probe.plain_either_error, lambda: str(2**58))) is MemoryError
