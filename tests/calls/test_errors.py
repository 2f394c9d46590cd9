"""Exceptions through Rust, and Rust's errors in Python."""

import multiprocessing
import pickle
import traceback
from concurrent.futures import ProcessPoolExecutor

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import pytest
from support import run_python


class Custom(ValueError):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")


def raiser(error):
    def innermost():
        raise error

    return innermost


ERRORS = [
    ValueError("plain"),
    Custom(1, "two"),
    FileNotFoundError(2, "gone", "name"),
    StopIteration(5),
    SystemExit(3),
    KeyboardInterrupt(),
]


@pytest.mark.parametrize("apply", [probe.apply, probe.apply_held, probe.apply_on_thread])
@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_an_exception_comes_back_as_the_same_object(apply, error):
    error.__traceback__, error.__cause__ = None, KeyError("cause")
    cause = error.__cause__
    with pytest.raises(BaseException) as caught:
        apply(lambda: probe.apply_on_thread(raiser(error)))
    assert caught.value is error and error.__cause__ is cause
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert frames[-2:] == ["<lambda>", "innermost"]


def test_rust_sees_kind_message_and_traceback():
    kind, message, frames = probe.describe_error(lambda: raiser(Custom(1, "é"))())
    assert (kind, message) == ("Custom", "1: é")
    assert [line.rsplit(" ", 1)[1] for line in frames.splitlines()] == ["innermost", "<lambda>"]


def test_text_is_made_only_when_rust_asks():
    class Counted(Exception):
        formatted = 0

        def __str__(self):
            Counted.formatted += 1
            return "text"

    assert probe.status_of(raiser(Counted())) == "UNKNOWN"
    with pytest.raises(Counted):
        probe.apply_on_thread(raiser(Counted()))
    assert Counted.formatted == 0
    assert probe.describe_error(raiser(Counted()))[1] == "text"
    assert Counted.formatted == 1


def test_an_exception_that_cannot_be_printed_is_still_described():
    class Broken(Exception):
        def __str__(self):
            raise self

    assert probe.describe_error(raiser(Broken()))[:2] == [
        "Broken",
        "<the exception's str() failed>",
    ]
    assert probe.describe_error(raiser(ValueError("\ud800")))[1] == "\\ud800"


@pytest.mark.parametrize("cls", [ValueError, KeyError, OverflowError, StopIteration, MemoryError])
def test_a_rust_error_becomes_the_builtin_of_its_kind(cls):
    with pytest.raises(cls) as caught:
        probe.fail(cls.__name__, "why")
    assert type(caught.value) is cls and caught.value.args == ("why",)


@pytest.mark.parametrize("kind", ["Unheard", "print", "int", "UnicodeDecodeError", ""])
def test_any_other_kind_is_a_runtime_error(kind):
    with pytest.raises(RuntimeError, match=f"^{kind}: why$"):
        probe.fail(kind, "why")


def test_a_rust_error_gets_the_exception_being_handled_as_context():
    try:
        raise KeyError("first")
    except KeyError as first:
        with pytest.raises(ValueError) as caught:
            probe.fail("ValueError", "second")
        assert caught.value.__context__ is first


def test_an_io_error_becomes_the_fitting_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        probe.read_file(tmp_path / "missing")
    with pytest.raises(IsADirectoryError):
        probe.read_file(tmp_path)


def test_sources_become_causes():
    with pytest.raises(RuntimeError, match=r"^bad setting$") as caught:
        probe.parse_setting(lambda: "x")
    assert repr(caught.value.__cause__) == "ValueError('invalid digit found in string')"

    original = Custom(1, 2)
    with pytest.raises(RuntimeError) as caught:
        probe.parse_setting(raiser(original))
    assert caught.value.__cause__ is original


def test_a_pyo3_error_stays_what_it_is():
    with pytest.raises(ZeroDivisionError):
        twin.Token(0).evaluate("1 // 0")


@pytest.mark.parametrize(
    "call",
    [
        probe.panic,
        probe.make_panicking(),
        lambda: probe.apply(probe.panic),
        lambda: probe.apply_on_thread(lambda: probe.panic()),
    ],
)
def test_a_panic_is_an_ordinary_exception(call):
    with pytest.raises(Exception, match=r"^the probe panicked$") as caught:
        call()
    assert type(caught.value) is dlbridge.PanicError
    assert probe.echo(1) == 1


def test_a_panic_survives_a_process_pool():
    copy = pickle.loads(pickle.dumps(dlbridge.PanicError("why")))
    assert (type(copy), copy.args) == (dlbridge.PanicError, ("why",))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert type(pool.submit(probe.panic).exception(60)) is dlbridge.PanicError


def test_a_panic_pickles_without_the_package():
    done = run_python(
        """
        import pickle, sys
        sys.modules["dlbridge"] = None
        import dlbridge_probe as probe
        try:
            probe.panic()
        except Exception as error:
            print(type(error).__name__, repr(pickle.loads(pickle.dumps(error))))
        """,
        check=False,
    )
    assert done.stdout == "PanicError RuntimeError('the probe panicked')\n"


class Interrupting:
    def __index__(self):
        raise KeyboardInterrupt


class InterruptingProducer:
    def __dlpack__(self, **keywords):
        raise KeyboardInterrupt


def test_conversion_never_swallows_an_interrupt():
    with pytest.raises(KeyboardInterrupt):
        probe.greet("a", times=Interrupting())
    for call in probe.sum_f32, probe.echo, lambda x: probe.apply(lambda: x):
        with pytest.raises(KeyboardInterrupt):
            call(InterruptingProducer())
