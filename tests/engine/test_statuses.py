"""Canonical status codes, and which errors are logged."""

import dlbridge
import dlbridge_probe as probe
import pytest
from dlbridge import Spec, py_func

CODES = """CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
    INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"""


def raiser(error):
    def user_code():
        raise error

    return user_code


@pytest.mark.parametrize(
    ("cls", "status"),
    [
        (ValueError, "INVALID_ARGUMENT"),
        (TypeError, "INVALID_ARGUMENT"),
        (StopIteration, "OUT_OF_RANGE"),
        (MemoryError, "RESOURCE_EXHAUSTED"),
        (NotImplementedError, "UNIMPLEMENTED"),
        (KeyboardInterrupt, "CANCELLED"),
        (KeyError, "UNKNOWN"),
        (RuntimeError, "UNKNOWN"),
        (SystemExit, "UNKNOWN"),
        (dlbridge.PanicError, "INTERNAL"),
    ],
)
def test_an_exception_has_the_status_of_its_class_or_base(cls, status):
    for error in cls(), type("Derived", (cls,), {})():
        assert probe.status_of(raiser(error)) == dlbridge.status_of(error) == status
        assert probe.status_of(py_func(raiser(error))) == status
        with pytest.raises(cls) as caught:
            probe.apply_on_thread(py_func(raiser(error), mode="eager"))
        assert caught.value is error


def test_success_and_panics():
    assert probe.status_of(lambda: None) == "OK"
    assert probe.status_of(probe.panic) == "INTERNAL"


@pytest.mark.parametrize(("code", "name"), list(enumerate(CODES.split(), 1)))
def test_a_code_survives_nesting(code, name):
    inner = py_func(lambda: probe.fail_with_status(code))
    assert probe.status_of(py_func(lambda: probe.apply_on_thread(inner), mode="eager")) == name


def test_a_users_class_has_its_code_in_both_directions():
    class ShardMissing(ValueError):
        pass

    class Derived(ShardMissing):
        pass

    dlbridge.register_error(ShardMissing, "NOT_FOUND")
    assert probe.status_of(raiser(Derived())) == "NOT_FOUND"
    with pytest.raises(ShardMissing, match="shard 3") as caught:
        probe.fail("ShardMissing", "shard 3")
    assert dlbridge.status_of(caught.value) == "NOT_FOUND"


@pytest.mark.parametrize(
    ("cls", "status", "error"),
    [
        (int, "NOT_FOUND", TypeError),
        (KeyError, "NOT_FOUND", TypeError),
        (type("Own", (Exception,), {}), "OK", ValueError),
        (type("Own", (Exception,), {}), "LOST", ValueError),
    ],
)
def test_a_bad_registration_is_refused(cls, status, error):
    with pytest.raises(error):
        dlbridge.register_error(cls, status)


def test_stop_iteration_is_not_worth_logging():
    assert probe.is_worth_logging(raiser(StopIteration())) is False
    assert probe.is_worth_logging(raiser(KeyError())) is True


def log_of(f):
    probe.take_log()
    probe.status_of(f)
    return probe.take_log()


def test_py_func_logs_an_error_once_with_its_traceback():
    inner = py_func(raiser(KeyError("lost key")))
    log = log_of(py_func(lambda: probe.apply_on_thread(inner)))
    assert log.count("WARN") == 1
    assert "KeyError: 'lost key'" in log and "in user_code" in log and "status=UNKNOWN" in log


def test_a_mismatch_is_logged_once_too():
    inner = py_func(lambda: None, [Spec("int8")])
    assert log_of(py_func(lambda: probe.call_by_token(inner.token))).count("output 0") == 1


def test_an_inner_operation_that_python_called_is_logged_by_the_engine():
    inner = py_func(raiser(KeyError()))
    assert log_of(py_func(lambda: inner())).count("WARN") == 1


def test_the_end_of_a_sequence_and_plain_callbacks_are_not_logged():
    assert log_of(py_func(raiser(StopIteration()))) == log_of(raiser(KeyError())) == ""
