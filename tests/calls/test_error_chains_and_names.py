"""Long chains of causes, and users' errors whose names mean something to dlbridge."""

import dlbridge
import dlbridge_probe as probe
import pytest
from support import run_python


def test_a_long_chain_of_causes_is_formatted_raised_and_dropped_on_a_small_stack():
    done = run_python(
        """
        import threading
        import dlbridge_probe as probe

        def count_causes(fail, *args):
            try:
                fail(*args)
            except Exception as error:
                count = 0
                while error.__cause__ is not None:  # taken apart, since old Pythons recurse
                    error.__cause__, error = None, error.__cause__
                    count += 1
                print(count, type(error).__name__)

        threading.stack_size(512 << 10)
        for args in (probe.fail_with_causes, 30_000), (probe.fail_with_own_source,):
            thread = threading.Thread(target=count_causes, args=args)
            thread.start()
            thread.join()
        """
    )
    assert done.stdout.splitlines() == ["30000 KeyError", "9999 RuntimeError"]


@pytest.mark.parametrize(
    "name", ["ShutdownError", "PanicError", "SystemError", "StopIteration", "KeyboardInterrupt"]
)
def test_a_users_exception_is_ordinary_whatever_its_name(name):
    error = type(name, (Exception,), {})("Python is shutting down")

    def fail():
        raise error

    for f in fail, dlbridge.py_func(fail):
        assert probe.is_worth_logging(f) and probe.status_of(f) == "UNKNOWN"
    assert dlbridge.submit(fail).exception() is error


def test_an_overflow_error_of_a_users_is_not_an_index_out_of_range():
    error = type("OverflowError", (Exception,), {})

    class Index:
        def __index__(self):
            raise error

    with pytest.raises(error):
        dlbridge.List([1])[Index()]


def test_rust_raises_a_registered_class_with_a_name_of_ours():
    run_python(
        """
        import dlbridge, dlbridge_probe as probe

        def raised(f, *args):
            try:
                f(*args)
            except Exception as error:
                return type(error)

        for name in "ShutdownError", "PanicError":
            cls = type(name, (Exception,), {})
            dlbridge.register_error(cls, "UNAVAILABLE")
            assert raised(probe.fail, name, "mine") is cls
        assert raised(probe.panic) is dlbridge.PanicError
        """,
        check=False,
    ).check_returncode()
