"""Long runs of mixed calls, and many exits with threads in mid-callback. Any fault is an error."""

import argparse
import contextlib
import ctypes
import gc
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
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapInfo
    heap, (allocated, freed) = mallinfo2().counts, twin.allocations()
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
    gc.freeze()  # so that a collection need not visit all of torch
    history, share = [], calls / ROUNDS / THREADS
    for round in range(ROUNDS):
        with only_panics_on_stderr(), ThreadPoolExecutor(THREADS) as pool:
            seeds = range(round * THREADS, (round + 1) * THREADS)
            list(pool.map(lambda seed: work(steps, seed, share), seeds))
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


def exit_once(seed):
    choose = random.Random(seed).choice
    code = EXIT.format(
        body=choose(BODIES),
        starter=choose(["probe", "library"]),
        caller=choose(["probe", "library", "twin"]),
        natives=choose([1, 2, 6]),
        daemons=choose([0, 1, 3]),
        delay=choose([0, 0.001, 0.005, 0.02]),
    )
    command = sys.executable, "-X", "faulthandler", "-c", code
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    outcome = done.returncode, done.stdout, done.stderr
    assert outcome == (7, "end\n", ""), (
        f"exit {seed} gave {done.returncode}:\n{done.stderr}\n{code}"
    )


def exits(count):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(exit_once, range(count)))
    print(f"{count} clean exits")


if __name__ == "__main__":
    os.environ["RUST_BACKTRACE"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--exits", type=int, default=1000)
    options = parser.parse_args()
    soak(options.calls)
    exits(options.exits)
