"""`tracing` events in Python's `logging`. A subscriber is for good, so each test has a process."""

import os
import textwrap

import pytest
from support import run_python

START = """
import logging, os, sys, threading, time
{}
probe.log_to_python()
probe.log_to_python()

records = []

class Keep(logging.Handler):
    def emit(self, record):
        records.append(record)

logging.root.addHandler(Keep())

def wait_for(count):
    while len(records) < count:
        time.sleep(0.001)
"""
EXTENSION = "import dlbridge_probe as probe"
if "DLBRIDGE_PROBE_LIBRARY" not in os.environ:
    EXTENSION = f'sys.modules["dlbridge"] = None; {EXTENSION}'
LIBRARY = (
    "import dlbridge, dlbridge_probe; probe = dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)"
)


def run(code, load=EXTENSION, **options):
    return run_python(START.format(load) + textwrap.dedent(code), **options)


@pytest.mark.parametrize("load", [EXTENSION, LIBRARY], ids=["extension", "library"])
def test_events_become_records_and_levels_apply_at_once(load):
    run(
        """
        before = time.time()
        assert probe.log_levels() == 2
        warning, error = records
        assert (warning.name, warning.levelname) == ("dlbridge_probe.logging", "WARNING")
        assert warning.getMessage() == '50% done\\0 n=1 rate=0.5 name="a b" shape=[2, 3]'
        assert warning.fields == {"n": 1, "rate": 0.5, "name": "a b", "shape": "[2, 3]"}
        assert warning.filename == "logging.rs" and warning.lineno > 1
        assert (warning.thread, warning.threadName) == (threading.get_ident(), "MainThread")
        assert before <= warning.created <= time.time()
        assert (error.name, error.levelno, error.getMessage()) == ("other", 40, "n=2")

        def levels():
            records.clear()
            assert probe.log_levels() == len(records), "an event that is off was formatted"
            return [record.levelno for record in records]

        logging.getLogger("dlbridge_probe").setLevel(5)
        assert levels() == [5, 10, 20, 30, 40]
        logging.getLogger("dlbridge_probe.logging").setLevel("INFO")
        logging.getLogger("other").setLevel("CRITICAL")
        assert levels() == [20, 30]
        logging.disable()
        assert levels() == []
        """,
        load,
    )


@pytest.mark.parametrize("load", [EXTENSION, LIBRARY], ids=["extension", "library"])
def test_each_threads_events_are_all_delivered_in_order(load):
    run(
        """
        probe.log_many(1500, 3)
        wait_for(4500)
        for index in range(3):
            own = [it.fields["n"] for it in records if it.threadName == f"worker {index}"]
            assert own == list(range(1500))
        """,
        load,
    )


def test_a_long_call_is_heard_while_it_runs(tmp_path):
    run(
        f"""
        path = {str(tmp_path / "heard")!r}
        logging.root.addHandler(logging.FileHandler(path, delay=True))
        probe.log_then_wait_for(path)
        assert records[0].threadName == "MainThread"
        """
    )


def test_logging_never_waits_for_the_gil():
    run(
        """
        for threads in 2, 0:
            records.clear()
            probe.log_on_held_thread(1100, threads)  # more than the backlog
            wait_for(1100 * max(threads, 1))
        """
    )


def test_a_handler_may_take_the_lock_that_rust_logged_under():
    run(
        """
        class Reenter(logging.Handler):
            def emit(self, record):
                probe.log_under_lock(len(records) >= 3)

        logging.root.addHandler(Reenter())
        probe.log_under_lock(False)
        wait_for(3)
        """
    )


def test_a_failing_filter_loses_only_its_record():
    run(
        """
        reports = []
        sys.unraisablehook = reports.append
        logging.getLogger("dlbridge_probe.logging").addFilter(lambda it: 1 / it.fields["n"])
        probe.log_many(3)
        wait_for(2)
        assert [report.exc_type for report in reports] == [ZeroDivisionError]
        """
    )


def test_the_exit_delivers_what_is_waiting_and_outlasts_a_flood():
    done = run(
        """
        logging.getLogger("dlbridge_probe").addHandler(logging.StreamHandler(sys.stdout))
        probe.log_forever()
        wait_for(10)
        probe.log_on_held_thread(3, 1)
        """
    )
    assert done.stdout == "n=0\nn=1\nn=2\n"


def test_the_exit_waits_for_a_slow_handler_on_another_thread():
    done = run(
        """
        class Slow(logging.Handler):
            def emit(self, record):
                records.append(record)
                time.sleep(1.5 if len(records) == 1 else 0)

        logger = logging.getLogger("dlbridge_probe")
        logger.addHandler(Slow())
        logger.addHandler(logging.StreamHandler(sys.stdout))
        threading.Thread(target=probe.log_many, args=(1, 1), daemon=True).start()
        wait_for(1)
        probe.log_on_held_thread(2, 1)
        """
    )
    assert done.stdout == "n=0\nn=0\nn=1\n"


def test_a_forked_child_logs_its_own_events_only():
    run(
        """
        import warnings
        warnings.simplefilter("ignore")  # of the fork in a process with threads
        logging.root.addHandler(logging.FileHandler(os.devnull))
        probe.log_forever()
        for _ in range(5):
            wait_for(len(records) + 1)
            if (child := os.fork()) == 0:
                records.clear()
                probe.log_many(2, 1)
                wait_for(2)
                os._exit([record.name for record in records] != ["dlbridge_probe.logging"] * 2)
            assert os.waitpid(child, 0)[1] == 0
        """
    )


def test_another_subscriber_is_not_replaced():
    code = "import dlbridge_probe as probe; probe.take_log(); probe.log_to_python()"
    assert "subscriber is installed already" in run_python(code, check=False).stderr
