"""Long runs of calls and of awaits, and many exits in the middle of them. Any fault is an error."""

import argparse
import asyncio
import contextlib
import contextvars
import ctypes
import gc
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import torch

THREADS, ROUNDS = 8, 10
SETTLED = 2
"""The rounds in which caches fill."""

library = dlbridge.load_module(probe.PLUGIN_PATH)
alive = weakref.WeakValueDictionary()


def watched(thing):
    alive[id(thing)] = thing
    return thing


class Injected(Exception):
    pass


def fail(*_):
    raise watched(Injected())


def array():
    return watched(np.ones(4, "f4"))


def tensor():
    return watched(torch.ones(4))


def refused(kind, function, *args):
    try:
        function(*args)
    except kind:
        return True
    return False


def registered(name):
    x = array()
    dlbridge.register_global_func(name, lambda: len(x), override=True)
    length = probe.call_global(name)
    dlbridge.remove_global_func(name)
    return length == 4


def shared_containers():
    elements, entries = twin.make_list(), probe.new_dict()
    library.list_push(elements, array())
    probe.dict_insert(entries, "a key on the heap", elements)
    return len(entries["a key on the heap"]) == 2


def twice(function):
    x = array()
    return function(x, x)


def echoed(x):
    return probe.echo(x) is x


# The tensors of the first serve again, and those of the second cannot.
sum_in_torch = dlbridge.convert_func(lambda x: x.sum().item(), torch.Tensor)
same_in_torch = dlbridge.convert_func(lambda x: x.mul_(1), torch.Tensor)
watch_in_torch = dlbridge.convert_func(lambda x: len(watched(x)), torch.Tensor)

# How often each step comes, how many calls and callbacks it makes, and whether it went right.
STEPS = [
    (20, 1, lambda: probe.sum_f32(array()) == 4),
    (10, 1, lambda: probe.sum_f32(tensor()) == 4),
    (10, 1, lambda: library.sum_f32(array().__dlpack__()) == 4),
    (10, 1, lambda: probe.sum_f32(memoryview(array())) == 4),
    (10, 1, lambda: echoed(watched(Injected()))),
    (10, 1, lambda: len(twin.echo([array(), {"key": (2**70, "a text on the heap")}])) == 2),
    (10, 1, lambda: type(watched(probe.copy_of(tensor()))) is torch.Tensor),
    (10, 2, lambda: probe.sum_f32(watched(twin.ones(4))) == 4),
    (10, 2, lambda: watched(library.Counter(1)).add(2) == 3),
    (10, 2, lambda: watched(twin.make_scaler(2))(2) == 4),
    (20, 2, lambda: probe.lend(lambda x: watched(x).shape) == (4,)),
    (20, 2, lambda: probe.lend_as_numpy(lambda x: len(watched(x)))[0] == 2),
    (10, 2, lambda: probe.apply(sum_in_torch, watched(np.ones(random.randint(1, 40)))) > 0),
    (5, 2, lambda: probe.apply(same_in_torch, array()).shape == (4,)),
    (5, 2, lambda: probe.apply(watch_in_torch, array()) == 4),
    (10, 2, lambda: probe.while_writing(tensor(), len) == 4),
    (10, 4, lambda: twin.apply(lambda x: library.apply(len, x), array()) == 4),
    (10, 9, lambda: twin.call_with_ints(watched(lambda i, _: i), 8) == 28),
    (10, 5, lambda: probe.fetch_tensors(array, 4) is None),
    (5, 4, shared_containers),
    (5, 2, lambda: probe.is_sole_owner(dlbridge.move(probe.new_tensor()))),
    (5, 2, lambda: dlbridge.py_func(np.negative, dlbridge.Spec("float32"))(array())[0] == -1),
    (2, 4, lambda: registered(f"soak.{random.random()}")),
    (1, 2, lambda: probe.apply_on_thread(len, array()) == 4),
    (1, 2, lambda: probe.drop_on_thread(tensor) is None),
    (1, 2, lambda: dlbridge.Executor().submit(len, array()).result() == 4),
    (5, 2, lambda: refused(Injected, probe.apply, fail, array())),
    (5, 4, lambda: refused(Injected, twin.apply, lambda: library.lend(fail))),
    (5, 2, lambda: probe.describe_error(fail)[0] == "Injected"),
    (1, 2, lambda: refused(Injected, probe.apply_on_thread, fail, tensor())),
    (5, 1, lambda: refused(KeyError, twin.fail)),
    (5, 1, lambda: refused(TypeError, probe.double_into, array().__dlpack__(), "no tensor")),
    (5, 1, lambda: refused(ValueError, twice, probe.double_into)),
    (5, 2, lambda: refused(TypeError, probe.fetch_tensors, lambda: [array()], 1)),
    (0.1, 1, lambda: refused(dlbridge.PanicError, probe.panic_holding, array())),
]


def work(steps, seed, calls):
    choose, weights = random.Random(seed).choices, [step[0] for step in steps]
    while calls > 0:
        for _, count, step in choose(steps, weights, k=50):
            assert step(), f"the step on line {step.__code__.co_firstlineno} went wrong"
            calls -= count


class HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def usage():
    """What is in use, each with the growth that noise can explain."""
    gc.collect()
    libc = ctypes.CDLL(None)
    # Each arena of malloc keeps the pages that it has freed, and new threads take other arenas.
    libc.malloc_trim(0)
    libc.mallinfo2.restype = HeapInfo
    heap, (allocated, freed) = libc.mallinfo2().counts, twin.allocations()
    with open("/proc/self/statm") as pages:
        resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "resident KiB": (resident >> 10, 4096),
        "malloc KiB": ((heap[4] + heap[7]) >> 10, 512),
        "Python blocks": (sys.getallocatedblocks(), 1500),
        "blocks of one extension": (allocated - freed, 64),
    }


@contextlib.contextmanager
def only_panics_on_stderr():
    real = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real, 2)
            os.close(real)
        log.seek(0)
        noise = [line for line in log if line.strip() and "panicked" not in line]
    assert all("RUST_BACKTRACE" in line for line in noise), noise[:9]


def soak(calls, steps=STEPS):
    in_rounds(lambda seed, share: work(steps, seed, share), calls, THREADS)


def in_rounds(work, total, threads):
    """Shares `total` among rounds of threads, after which memory must be back where it was."""
    gc.freeze()  # so that a collection need not visit all of torch
    history, share = [], total / ROUNDS / threads
    for round in range(ROUNDS):
        with only_panics_on_stderr(), ThreadPoolExecutor(threads) as pool:
            seeds = range(round * threads, (round + 1) * threads)
            list(pool.map(lambda seed: work(seed, share), seeds))
        # An executor's thread lets go of its last task a moment after the result is out.
        for _ in range(100):
            history[round:] = [usage()]
            if not alive:
                break
            time.sleep(0.01)
        assert not alive, f"left alive: {list(alive.values())[:9]}"
        print(", ".join(f"{now} {name}" for name, (now, _) in history[-1].items()), flush=True)
    for name, (_, noise) in history[-1].items():
        # Threads that are still ending, and the allocator's caches, make single rounds stand out.
        figures = [then[name][0] for then in history]
        growth = min(figures[-2:]) - max(figures[SETTLED : SETTLED + 2])
        assert growth <= noise, f"{name} grew by {growth}"


REQUEST = contextvars.ContextVar("request")


async def length(x):
    return len(x)


async def length_later(x):
    await asyncio.sleep(0)
    return len(x) if REQUEST.get() is x else None


async def fail_later(*_):
    await asyncio.sleep(0)
    fail()


async def numbers(x):
    for _ in x:
        await asyncio.sleep(0)
        yield 1


async def count(items):
    return len([item async for item in items])


async def has_length(awaitable):
    return len(await awaitable)


async def injected(awaitable):
    with contextlib.suppress(Injected):
        return await awaitable
    return 4


async def given_up(awaitable):
    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(awaitable, 0.001)
    return 4


# How often each comes, and what is awaited, given a module and a tensor. Each must give 4.
AWAITS = [
    (20, lambda rust, x: has_length(rust.later(0, x))),
    (5, lambda rust, x: has_length(rust.later(0.001, x))),
    (20, lambda rust, x: rust.await_apply(length, x)),
    (10, lambda rust, x: rust.await_apply(length_later, x)),
    (10, lambda rust, x: rust.await_apply(watched(lambda x: len(x)), x)),
    (10, lambda rust, x: rust.await_apply(lambda: length_later(x))),
    (5, lambda rust, x: rust.await_apply(probe.await_apply, length, x)),
    (5, lambda rust, x: has_length(rust.await_apply(lambda: library.later(0, x)))),
    (3, lambda rust, x: injected(rust.await_apply(fail, x))),
    (3, lambda rust, x: injected(rust.await_apply(fail_later, x))),
    (2, lambda rust, x: given_up(rust.later(60, x))),
    (2, lambda rust, x: given_up(rust.await_apply(asyncio.sleep, 60, x))),
    (3, lambda rust, x: count(rust.count_up_async(len(x)))),
    (3, lambda rust, x: rust.sum_items_async(numbers(x))),
]
IN_FLIGHT = 50


async def await_once(rust, step, x):
    REQUEST.set(x)
    assert await step(rust, x) == 4, f"the await on line {step.__code__.co_firstlineno} went wrong"


async def await_many(dice, count):
    """A third of the awaits are cancelled, each after a random number of the loop's rounds."""
    weights = [weight for weight, _ in AWAITS]
    for _, step in dice.choices(AWAITS, weights, k=count):
        rust, make = dice.choice([probe, library]), dice.choice([array, array, tensor])
        task = asyncio.ensure_future(await_once(rust, step, make()))
        if dice.random() < 1 / 3:
            for _ in range(dice.randrange(8)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None
        else:
            await task


def awaits(total):
    import uvloop

    async def main(seed, share):
        dice, count = random.Random(seed), math.ceil(share / IN_FLIGHT)
        await asyncio.gather(*(await_many(dice, count) for _ in range(IN_FLIGHT)))
        # A task that missed its cancellation would sleep for a minute.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        assert not (others and (await asyncio.wait(others, timeout=30))[1]), others

    def on_a_loop(seed, share):
        (uvloop.run if seed % 2 else asyncio.run)(main(seed, share))

    in_rounds(on_a_loop, total, 2)
    assert probe.live_futures() == library.live_futures() == 0
    print(f"{total} awaits")


EXIT = """
import sys, threading, time, dlbridge, dlbridge_probe as probe, dlbridge_twin as twin
library = dlbridge.load_module(probe.PLUGIN_PATH)
inside = threading.Semaphore(0)

def callback():
    inside.release()
    return {body}

def daemon():
    while True:
        {caller}.apply(callback)

for _ in range({natives}):
    {starter}.call_forever(callback)
for _ in range({daemons}):
    threading.Thread(target=daemon, daemon=True).start()
probe.store([callback, bytearray(9), memoryview(bytearray(9)), ValueError()])
probe.drop_later(memoryview(bytearray(9)), {delay})
inside.acquire()
time.sleep({delay})
print("end")
sys.exit(7)
"""
BODIES = [
    "[0] * 9",
    "sum(range(9999))",
    "time.sleep(0.001)",
    "probe.sleep(0.001)",
    "probe.apply_on_thread(lambda: memoryview(bytearray(9)))",
    "twin.apply(lambda: library.lend(memoryview))",
    "probe.describe_error(lambda: 1 / 0)",
    "twin.Token(1).evaluate('1')",
    "dlbridge.Executor().submit(int).result()",
]


EXIT_AWAITING = """
import asyncio, sys, threading, time, dlbridge, dlbridge_probe as probe, {loop}
library = dlbridge.load_module(probe.PLUGIN_PATH)
begun = threading.Event()

async def numbers():
    while True:
        yield await asyncio.sleep(0, 1)

async def drain(items):
    async for _ in items:
        await asyncio.sleep(0)

async def forever(rust, start):
    while True:
        await start(rust)
        await asyncio.sleep(0)  # since an await that is ready at once lets no other task run

async def main(linger):
    global tasks
    starts = [{starts}] * {copies}
    tasks = [asyncio.ensure_future(forever(rust, it)) for it in starts for rust in ({modules},)]
    await asyncio.sleep({delay})
    begun.set()
    await asyncio.sleep(linger)

def keep(tasks):
    # asyncio itself complains of the program's own pending tasks, whatever they await.
    for task in tasks:
        task._log_destroy_pending = False

{ending}
print("end")
sys.exit(7)
"""
STARTS = [
    "rust.later(0, bytearray(9))",
    "rust.later(0.001, memoryview(bytearray(9)))",
    "rust.later(60, ValueError())",
    "rust.await_apply(asyncio.sleep, 0)",
    "rust.await_apply(asyncio.sleep, 60)",
    "rust.await_apply(lambda: asyncio.sleep(0.001))",
    "rust.await_apply(time.sleep, 0.001)",
    "rust.await_apply(sum, range(9999))",
    "rust.await_apply(probe.await_apply, lambda: library.later(0, 1))",
    "rust.sum_items_async(numbers())",
    "drain(rust.count_up_async(2**62))",
]
# The loop cancels its tasks and closes, is only stopped, or is still running.
ENDINGS = [
    "{loop}.run(main(0))",
    "loop = {loop}.new_event_loop(); loop.run_until_complete(main(0)); keep(tasks)",
    "threading.Thread(target={loop}.run, args=[main(60)], daemon=True).start(); begun.wait()",
]


def with_awaits(dice):
    loop = dice.choice(["asyncio", "uvloop"])
    return EXIT_AWAITING.format(
        loop=loop,
        starts=", ".join(f"lambda rust: {start}" for start in dice.sample(STARTS, 3)),
        copies=dice.choice([1, 10]),
        modules=dice.choice(["probe", "library", "probe, library"]),
        delay=dice.choice([0, 0.001, 0.005, 0.02]),
        ending=dice.choice(ENDINGS).format(loop=loop),
    )


def with_callbacks(dice):
    choose = dice.choice
    return EXIT.format(
        body=choose(BODIES),
        starter=choose(["probe", "library"]),
        caller=choose(["probe", "library", "twin"]),
        natives=choose([1, 2, 6]),
        daemons=choose([0, 1, 3]),
        delay=choose([0, 0.001, 0.005, 0.02]),
    )


def exit_once(program, seed):
    code = program(random.Random(seed))
    command = sys.executable, "-X", "faulthandler", "-c", code
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    outcome = done.returncode, done.stdout, done.stderr
    assert outcome == (7, "end\n", ""), (
        f"exit {seed} gave {done.returncode}:\n{done.stderr}\n{code}"
    )


def exits(count, program=with_callbacks):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(exit_once, [program] * count, range(count)))
    print(f"{count} clean exits")


if __name__ == "__main__":
    os.environ["RUST_BACKTRACE"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--exits", type=int, default=1000)
    parser.add_argument("--awaits", type=int, default=1_000_000)
    options = parser.parse_args()
    soak(options.calls)
    exits(options.exits)
    awaits(options.awaits)
    exits(options.exits, with_awaits)
