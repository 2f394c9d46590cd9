"""Rust awaits Python, in what needs a process of its own: imports, other hosts, forks and exits."""

from support import run_python

START = """
import asyncio, os, signal, threading, time, warnings, dlbridge, dlbridge_probe as probe
warnings.simplefilter("ignore", DeprecationWarning)
both = probe, dlbridge.load_module(probe.PLUGIN_PATH)

async def answer():
    return 42

def error_of(f, *args):
    try:
        f(*args)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
"""


def test_an_extension_awaits_a_function_without_the_package():
    code = """
        import asyncio, sys
        sys.modules["dlbridge"] = None
        import dlbridge_probe as probe

        async def double(x):
            return 2 * x

        print(asyncio.run(probe.await_function(double, 4)))
    """
    assert run_python(code).stdout == "8\n"


def test_no_worker_takes_the_gil():
    """A thread that has taken it keeps its Python state, which only the pool's threads end."""
    code = """
import ctypes, numpy as np
python = ctypes.pythonapi
for function in python.PyInterpreterState_ThreadHead, python.PyThreadState_Next:
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_void_p
python.PyInterpreterState_Get.restype = ctypes.c_void_p

async def main(rust):
    x, out = np.ones((2, 3), "f4")
    for f in asyncio.sleep, lambda *args: asyncio.sleep(0), time.sleep:
        await rust.await_apply(f, 0)
    await rust.await_giving(lambda *args, **keywords: None, {"a": [1]})
    await rust.await_lending(np.add, x, out.copy())
    await rust.await_logits(lambda: {"logits": x})
    await asyncio.gather(rust.await_apply(divmod, 1, 0), return_exceptions=True)

for rust in both:
    asyncio.run(main(rust))
while python.PyThreadState_Next(
    python.PyInterpreterState_ThreadHead(python.PyInterpreterState_Get())
):
    time.sleep(0.2)
"""
    run_python(START + code, timeout=30)


def test_another_host_cannot_await_python():
    run_python("""
        import sys, warnings, dlbridge_probe as probe, pytest
        sys.modules.update(torch=None)
        import tvm_ffi
        warnings.filterwarnings("ignore", "coroutine")
        async def answer():
            return 42
        library = tvm_ffi.load_module(probe.PLUGIN_PATH)
        assert library.block_on_apply(lambda x: x + 1, 1) == 2
        with pytest.raises(RuntimeError, match="only dlbridge can await those"):
            library.block_on_apply(answer)
    """)


def test_a_function_from_no_loop():
    code = """
stored = dlbridge.convert_func(answer)
for rust in both:
    assert "no telling which event loop" in error_of(rust.start_awaiting(stored))

async def main(rust):
    assert await asyncio.to_thread(rust.start_awaiting(answer)) == 42
    assert await asyncio.to_thread(lambda: rust.start_awaiting(stored)()) == 42

for rust in both * 2:
    asyncio.run(main(rust))

async def leave():
    raise SystemExit(3)

probe.start_event_loop(), probe.start_event_loop()
assert [thread.name for thread in threading.enumerate()].count("dlbridge-loop") == 1
for rust in both:
    assert error_of(rust.block_on_apply, leave) == "SystemExit: 3"
    assert rust.block_on_apply(answer) == 42
running = [rust.start_awaiting(asyncio.sleep, 60) for rust in both]
"""
    run_python(START + code)


def test_awaiting_imports_nothing_that_a_fork_could_interrupt():
    code = """
        import asyncio, sys, dlbridge_probe as probe

        async def items():
            yield await probe.await_apply(asyncio.sleep, 0.001, 3)

        asyncio.run(asyncio.sleep(0))
        before = set(sys.modules)
        assert asyncio.run(probe.sum_items_async(items())) == 3
        print(sorted(set(sys.modules) - before))
    """
    assert run_python(code).stdout == "[]\n"


def test_a_fork():
    code = """
async def main(rust):
    assert await asyncio.to_thread(rust.start_awaiting(int)) == 0
    running, stored = rust.start_awaiting(asyncio.sleep, 0.05, 1), dlbridge.convert_func(answer)
    await asyncio.sleep(0.01)
    if child := os.fork():
        assert await asyncio.to_thread(running) == 1
        return os.waitpid(child, 0)[1]
    signal.alarm(20)
    assert "stayed with the parent" in error_of(running)
    assert "belongs to the parent" in error_of(rust.block_on_apply, stored)
    assert rust.block_on_apply(int) == 0
    probe.start_event_loop()
    os._exit(rust.block_on_apply(answer) - 42)

assert [asyncio.run(main(rust)) for rust in both] == [0, 0]
"""
    run_python(START + code)


def test_ctrl_c_and_the_exit():
    code = """
async def interrupt():
    signal.raise_signal(signal.SIGINT)
    await asyncio.sleep(60)

async def main(rust, f):
    futures.append(rust.start_awaiting(f))
    await asyncio.sleep(60)

for rust in both:
    futures, loop = [], asyncio.new_event_loop()
    assert error_of(asyncio.run, main(rust, interrupt)) == "KeyboardInterrupt: "
    assert error_of(futures.pop()).startswith(("CancelledError", "KeyboardInterrupt"))
    task = loop.create_task(main(rust, interrupt))
    assert error_of(loop.run_forever) == "KeyboardInterrupt: "
    task.cancel(), error_of(loop.run_until_complete, task), loop.close()
    assert error_of(futures.pop()) == "KeyboardInterrupt: "

async def leave_running():
    calls = (asyncio.sleep, 60), (lambda: asyncio.sleep(60),), (time.sleep, 0.05)
    for _ in range(3):
        futures.extend(rust.start_awaiting(*call) for rust in both for call in calls)
        await asyncio.sleep(0)

loop = asyncio.new_event_loop()
loop.run_until_complete(leave_running())
"""
    run_python(START + code)


def test_the_exit_closes_no_descriptor_that_a_loop_watches():
    code = """
class Loop(asyncio.SelectorEventLoop):
    def add_reader(self, descriptor, callback):
        witness.descriptor = descriptor
        super().add_reader(descriptor, callback)

class Witness:
    def __del__(self, fstat=os.fstat, write=os.write):
        fstat(self.descriptor), write(1, b"open")

import sys
witness = sys.witness = Witness()
loop = Loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(probe.await_apply(answer), loop).result()
del witness
"""
    assert run_python(START + code).stdout == "open"
