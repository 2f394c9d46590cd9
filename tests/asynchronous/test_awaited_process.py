"""Async functions at Ctrl-C, a fork and the exit, on the user's runtime, and in other hosts."""

import dlbridge_probe as probe
import pytest
import tvm_ffi
from support import run_python

START = """
        import asyncio, os, signal, sys, threading, time, warnings
        import dlbridge, dlbridge_probe as probe
        both = probe, dlbridge.load_module(probe.PLUGIN_PATH)
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

        def in_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                check()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0

        def error_of(run, coroutine):
            try:
                run(coroutine)
            except RuntimeError as error:
                return str(error)
"""


def test_nothing_starts_before_the_first_await():
    run_python("""
        import os, sys, dlbridge_probe as probe
        probe.later(0, 1).close()
        assert "asyncio" not in sys.modules and len(os.listdir("/proc/self/task")) == 1
    """)


def test_ctrl_c():
    run_python(
        START
        + """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for rust in both:
            async def main():
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
                await rust.later(3600, None)
            try:
                asyncio.run(main())
            except KeyboardInterrupt:
                assert rust.live_futures() == 0
            else:
                raise AssertionError("it was not interrupted")
        """
    )


def test_a_forked_child_gets_a_runtime_of_its_own():
    run_python(
        START
        + """
        for rust in both:
            loop, coroutine = asyncio.new_event_loop(), rust.later(0.2, "parent")
            task = loop.create_task(coroutine)
            assert loop.run_until_complete(rust.later(0.001, 1)) == 1

            def check():
                assert asyncio.run(rust.later(0.001, 2)) == 2
                task._log_destroy_pending = False
                coroutine.close()
            in_child(check)
            assert loop.run_until_complete(task) == "parent"
            loop.close()
        """
    )


def test_the_users_own_runtime():
    run_python(
        START
        + """
        for rust in both:
            assert asyncio.run(rust.worker_name()) == "dlbridge-tokio"
            rust.use_own_runtime("mine")
            assert asyncio.run(rust.worker_name()) == "mine"

            def check():
                assert "did not survive the fork" in error_of(asyncio.run, rust.soon(1))
                rust.use_own_runtime("child's")
                assert asyncio.run(rust.worker_name()) == "child's"
            in_child(check)

            async def shut_down_meanwhile():
                asyncio.get_running_loop().call_later(0.01, rust.use_own_runtime, None)
                await rust.later(3600, None)
            for coroutine in shut_down_meanwhile(), rust.soon(1):
                assert error_of(asyncio.run, coroutine) == "the tokio runtime has shut down"
            assert rust.live_futures() == 0
        """
    )


def test_a_worker_finishes_while_another_thread_keeps_the_gil():
    run_python(
        START
        + """
        async def main(rust):
            task = asyncio.ensure_future(rust.later(0.01, 1))
            await asyncio.sleep(0)
            sys.setswitchinterval(1000)
            deadline = time.monotonic() + 20
            while probe.live_futures():
                assert time.monotonic() < deadline
            assert await task == 1
        asyncio.run(main(probe))
        """
    )


@pytest.mark.parametrize("module", ["asyncio", "uvloop"])
def test_the_exit_with_awaits_in_flight(module):
    run_python(
        START
        + f"""
        import atexit, {module}

        async def busy(rust):
            while True:
                await asyncio.gather(*(rust.soon([n]) for n in range(20)))
                await rust.later(0.001, None)

        for rust in both:
            loop = {module}.new_event_loop()
            threading.Thread(target=loop.run_forever, daemon=True).start()
            asyncio.run_coroutine_threadsafe(busy(rust), loop)
            asyncio.run_coroutine_threadsafe(rust.later(3600, None), loop)
            assert asyncio.run_coroutine_threadsafe(rust.later(0.02, 1), loop).result(30) == 1
        atexit.register(lambda: asyncio.run(probe.later(0.001, None)))
        """
    )


@pytest.mark.parametrize("before", ["last.loop.run_until_complete(probe.later(0.01, None))", ""])
def test_an_await_after_the_exit_has_begun_fails(before):
    done = run_python(f"""
        import asyncio, dlbridge_probe as probe

        class Last:
            loop, later, print = asyncio.new_event_loop(), probe.later, print

            def __del__(self):
                try:
                    self.loop.run_until_complete(self.later(3600, None))
                except RuntimeError as error:
                    self.print(error)
                self.loop.close()

        last = Last()
        {before}
    """)
    assert "shut" in done.stdout


def test_callers_that_cannot_await_get_a_clear_error():
    refusal = r"later\(\) is async, and this caller cannot await it"
    with pytest.raises(TypeError, match=refusal):
        tvm_ffi.load_module(probe.PLUGIN_PATH).later(0, 1)
    with pytest.raises(TypeError, match=refusal):
        probe.apply(probe.later, 0, 1)
