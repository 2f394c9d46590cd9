"""Methods that take `&mut self`, and the lock that keeps them apart."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import dlbridge
import dlbridge_probe
import numpy as np
import pytest
import torch
from support import run_python

AGAIN = "argument 'self' is already in use by this thread"


@contextmanager
def in_use(method):
    """Keeps another thread inside `method` until the block ends."""
    entered, may_leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(method, lambda: (entered.set(), may_leave.wait(30)))
        assert entered.wait(30)
        try:
            yield
        finally:
            may_leave.set()
        call.result()


def test_the_ledger(probe):
    ledger = probe.Ledger()
    assert ledger.add(2).add(n=3) is ledger
    with pytest.raises(OverflowError):
        ledger.add(2**63 - 1)
    history = ledger.history()
    assert (ledger.total, type(history), history.tolist()) == (5, np.ndarray, [2, 3])


def test_a_members_options_come_before_the_classes(probe):
    assert torch.equal(probe.Account("a", 4).as_tensor(), torch.tensor([4]))


def test_a_method_returns_its_own_instance_and_no_other(probe):
    rich = before = probe.Account("a", 2)
    poor = probe.Account("b", 1)
    rich += poor
    assert rich is before is rich.richer(poor) is rich.introduce(lambda this: this)
    assert (rich.balance, rich.richer(rich)) == (3, None)
    with pytest.raises(TypeError, match=r"richer\(\) returned a reference to another Account"):
        poor.richer(rich)


def test_no_change_is_lost_between_threads(probe):
    account, ledger = probe.Account("a"), probe.Ledger()

    def work(_):
        for _ in range(100):
            account.while_changing(lambda: time.sleep(0))
            probe.apply_on_thread(lambda: ledger.add(1).total)
            assert account.balance > 0  # This getter keeps the GIL, except to wait.
        return probe.add_on_thread(ledger, 1)

    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(work, range(4)))
    assert (account.balance, max(totals)) == (400, 404)


def test_readers_share_and_a_writer_waits_its_turn(probe):
    account = probe.Account("a")
    with ThreadPoolExecutor(1) as pool:
        with in_use(account.while_reading):
            assert account.while_reading(lambda: account.owner) == "a"
            change = pool.submit(account.while_changing, int)
            assert wait([change], 0.05).not_done
            assert probe.apply_on_thread(lambda: account.balance) == 0
        change.result(30)
    assert account.balance == 1


def test_a_loop_of_changes_does_not_starve_a_reader(probe):
    account, done = probe.Account("a"), threading.Event()

    def change():
        while not done.is_set():
            account.while_changing(lambda: time.sleep(0.001))

    with ThreadPoolExecutor(2) as pool:
        pool.submit(change)
        try:
            seen = pool.submit(lambda: [account.balance for _ in range(20)]).result(30)
        finally:
            done.set()
    assert seen == sorted(seen)


def test_a_panic_leaves_the_instance_usable(probe):
    account = probe.Account("a")
    with pytest.raises(dlbridge.PanicError):
        account.panic()
    account.balance += 1
    assert account.balance == 2


def test_a_bad_argument_releases_the_lock(probe):
    ledger = probe.Ledger()
    with pytest.raises(TypeError, match="argument 'target' must be an instance of Ledger, got"):
        probe.transfer(ledger, 1, probe.Account("a"))
    assert probe.add_on_thread(ledger, 1) == 1


def test_reentry_is_an_error(probe):
    account, ledger = probe.Account("a"), probe.Ledger()
    for outer, inner in [
        (account.while_changing, lambda: account.balance),
        (account.while_changing, lambda: account.while_changing(int)),
        (account.while_reading, lambda: account.while_changing(int)),
    ]:
        with pytest.raises(RuntimeError, match=AGAIN):
            outer(inner)
    with pytest.raises(RuntimeError, match="argument 'other' is already in use"):
        account += account
    with pytest.raises(RuntimeError, match=r"transfer\(\): argument 'target' is already in use"):
        probe.transfer(ledger, 1, ledger)
    assert (account.balance, ledger.total) == (0, 0)


def test_two_threads_that_wait_for_each_other_get_one_error(probe):
    a, b, both_inside = probe.Account("a"), probe.Account("b"), threading.Barrier(2)

    def cross(own, other):
        return own.while_changing(lambda: (both_inside.wait(30), other.balance))

    with ThreadPoolExecutor(2) as pool:
        calls = pool.submit(cross, a, b), pool.submit(cross, b, a)
        (error,) = filter(None, (call.exception(30) for call in calls))
    assert "in use by a thread that waits for an instance" in str(error)
    assert a.balance + b.balance == 1


def test_reentry_through_a_thread_that_the_method_joins_is_an_error():
    # In a process of its own, which is idle while it waits.
    done = run_python(
        """
        import dlbridge, dlbridge_probe
        from concurrent.futures import ThreadPoolExecutor

        def attempt(probe):
            account = probe.Account("a")
            assert account.while_reading(lambda: account.balance, on_thread=True) == 0
            try:
                account.while_changing(lambda: account.balance, on_thread=True)
            except RuntimeError as error:
                return "seems to be waiting for the callback" in str(error), account.balance

        probes = dlbridge_probe, dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)
        print(*ThreadPoolExecutor(2).map(attempt, probes))
        """
    )
    assert done.stdout == "(True, 0) (True, 0)\n"


def test_ctrl_c_ends_a_wait():
    run_python(
        """
        import dlbridge, dlbridge_probe, os, signal, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        for probe in dlbridge_probe, dlbridge.load_module(dlbridge_probe.PLUGIN_PATH):
            account, inside, done = probe.Account("a"), threading.Event(), threading.Event()
            hold = lambda: (inside.set(), done.wait())
            holder = threading.Thread(target=account.while_changing, args=[hold])
            holder.start()
            inside.wait()
            try:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                account.balance
            except KeyboardInterrupt:
                done.set()
            assert done.is_set() and account.balance == 1
        """
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread():
    busy, free = dlbridge_probe.Account("a"), dlbridge_probe.Account("b")
    with in_use(busy.while_changing):
        if (child := os.fork()) == 0:
            try:
                free.balance = 7
                busy.owner  # noqa: B018
            except RuntimeError as error:
                os._exit(free.balance if "when this process was forked" in str(error) else 1)
            finally:
                os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_exit_does_not_wait_for_a_daemon_threads_lock():
    done = run_python(
        """
        import dlbridge_probe as probe, os, threading, time

        class Closer:
            def __del__(self, write=os.write):
                try:
                    self.account.balance = 1
                except Exception:
                    write(1, b"refused")

        closer, inside = Closer(), threading.Event()
        closer.account = probe.Account("a")
        # With globals of its own, the thread does not keep `closer` alive.
        hold = eval("lambda: (inside.set(), sleep(60))", {"inside": inside, "sleep": time.sleep})
        threading.Thread(target=closer.account.while_changing, args=[hold], daemon=True).start()
        inside.wait()
        """,
        timeout=30,
    )
    assert done.stdout == "refused"
