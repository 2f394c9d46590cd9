"""Deadlocks, Ctrl-C, fork and the end of the process. Each test runs in a process of its own."""

from textwrap import dedent

import pytest
from support import run_python

PRELUDE = "import atexit, os, signal, sys, threading, time, dlbridge, dlbridge_probe as probe\n"


def run(code):
    return run_python(PRELUDE + dedent(code), timeout=40).stdout


DAEMON = "threading.Thread(target=lambda: {}, daemon=True).start()"
FOREVER = DAEMON.format("[None for _ in iter(lambda: ({}, 0)[1], 1)]")
BUSY_AT_EXIT = {
    "native threads": "[probe.call_forever(lambda: [0] * 9) for _ in range(4)]",
    "native thread, sleeping": "probe.call_forever(lambda: time.sleep(0.01))",
    "native thread, nested": "probe.call_forever(lambda: probe.apply_on_thread(lambda: None))",
    "daemon, detached": FOREVER.format("probe.sleep(0.0001)"),
    "daemon, calling back": FOREVER.format("probe.apply(lambda: sum(range(999)))"),
    "daemon, holding": FOREVER.format("probe.apply_held(lambda: time.sleep(0.0001))"),
    "daemon, converting": "from fractions import Fraction; "
    + FOREVER.format("probe.sleep_held(Fraction(0))"),
    "daemon, importing": "import numpy as np; x = type('P', (), dict(__dlpack__=lambda _, **k: "
    "(time.sleep(0.001), np.ones(1, 'f4').__dlpack__())[1]))(); "
    + FOREVER.format("probe.sum_f32(x)"),
    "daemon, spinning": DAEMON.format("probe.spin()"),
    "executor": "e = dlbridge.Executor(); [e.submit(time.sleep, 0.01) for _ in range(9999)]",
    "late drops": "[probe.drop_later(object(), i / 2000) for i in range(200)]",
}


@pytest.mark.parametrize("name", BUSY_AT_EXIT)
def test_exit_is_clean_with_threads_at_work(name):
    for _ in range(5):
        assert run(f"{BUSY_AT_EXIT[name]}\ntime.sleep(0.03)\nprint('end')") == "end\n"


def test_exit_lets_a_callback_in_flight_finish():
    output = run("""
        started = threading.Event()
        def callback():
            started.set()
            time.sleep(0.3)
            print("finished")
        probe.call_forever(callback)
        started.wait()
    """)
    assert output == "finished\n"


def test_exit_does_not_wait_for_ever_for_a_callback():
    output = run("""
        def busy():
            while True:
                time.sleep(0.001)
        probe.call_forever(threading.Event().wait)
        probe.call_forever(busy)
        time.sleep(0.05)
        print("end")
    """)
    assert output == "end\n"


def test_values_in_native_statics_outlive_python():
    output = run("""
        import numpy as np
        probe.store([np.ones(3), np.ones(3).__dlpack__(), lambda: 0, ValueError(), bytearray(9)])
        print("end")
    """)
    assert output == "end\n"


def test_exit_handlers_can_still_use_callbacks():
    done = run_python("""
        import atexit
        atexit.register(lambda: print(probe.apply_on_thread(lambda: "works")))
        import dlbridge_probe as probe
    """)
    assert done.stdout == "works\n"


def test_a_destructor_that_calls_python_after_the_gate_gets_a_distinct_error():
    assert run("owner = probe.call_when_dropped(int)") == "refused at shutdown\n"


@pytest.mark.parametrize(
    "drop",
    [
        "x = make(); del x",
        "x = probe.echo([[make()]]); del x",
        "x = dlbridge.List([make()]); del x[0]",
        "x = dlbridge.List([make()]); x[0] = 1",
        "x = dlbridge.List([make()]); del x[:]",
        "x = dlbridge.Dict(a=make()); x['a'] = 1",
        "x = dlbridge.Dict(a=make()); del x['a']",
        "x = dlbridge.Dict(a=make()); x.clear()",
        "x = dlbridge.submit(make); del x",
        "dlbridge.register_global_func('f', make()); dlbridge.remove_global_func('f')",
        "dlbridge.register_global_func('f', make()); "
        "dlbridge.register_global_func('f', int, override=True)",
    ],
)
def test_a_destructor_may_join_a_worker_that_needs_the_gil(drop):
    make = "make = lambda: probe.call_when_dropped(lambda: print('called'))"
    assert run(f"{make}\n{drop}\nprint('end')") == "called\nend\n"


def test_dropping_under_a_users_lock_never_waits_for_the_gil():
    # One thread drops arrays under the mutex, while the other asks for it with the GIL.
    output = run("""
        import numpy as np
        def churn():
            for _ in range(3000):
                probe.store(np.ones(3).__dlpack__())
        thread = threading.Thread(target=churn)
        thread.start()
        while thread.is_alive():
            probe.apply_held(probe.stored)
        print("end")
    """)
    assert output == "end\n"


def test_no_python_runs_under_the_registrys_lock():
    output = run("""
        class Reentrant:
            def __call__(self): pass
            def __del__(self): print(dlbridge.list_global_funcs())
        dlbridge.register_global_func("f", Reentrant())
        dlbridge.register_global_func("f", int, override=True)
    """)
    assert output == "['f']\n"


@pytest.mark.parametrize(
    "call",
    [
        "probe.spin()",
        "probe.apply(probe.spin)",
        "probe.apply_held(probe.spin)",
        "probe.apply(lambda: time.sleep(30))",
        "dlbridge.Executor().submit(release.wait).result()",
        "dlbridge.py_func(lambda: (dlbridge.submit(release.wait), None)[1], mode='eager')()",
    ],
)
def test_ctrl_c_interrupts(call):
    output = run(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        release = threading.Event()
        os.system(f"(sleep 0.3; kill -INT {{os.getpid()}}) &")
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        release.set()
    """)
    assert output == "interrupted\n"


FORK = """
import numpy as np, warnings
warnings.simplefilter("ignore", DeprecationWarning)

def in_child(body):
    pid = os.fork()
    if pid == 0:
        signal.alarm(20)
        body()
        sys.exit(7)  # a full exit, through the gate
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
"""


def test_a_forked_child_goes_on_while_the_parents_threads_are_inside():
    output = run(
        FORK
        + """
import dlbridge_twin as twin
x, inside, release = np.ones(4, np.float32), threading.Event(), threading.Event()
stay = lambda: (inside.set(), release.wait())
thread = threading.Thread(target=twin.while_writing, args=(x, stay))
thread.start()
inside.wait()
probe.call_forever(lambda: dlbridge.register_global_func("f", int, override=True))
executor = dlbridge.Executor()
blocked = executor.submit(release.wait)

def child():
    assert probe.sum_f32(x) == 0
    assert probe.apply_on_thread(lambda: 1) == executor.submit(lambda: 1).result() == 1
    executor.wait()
    dlbridge.register_global_func("g", int)
    try:
        blocked.result()
    except RuntimeError as error:
        assert "parent" in str(error)
    else:
        raise AssertionError

for _ in range(10):
    in_child(child)
release.set()
print(blocked.result())
"""
    )
    assert output == "True\n"


def test_a_child_forked_inside_a_callback_returns_through_it():
    output = run(
        FORK
        + """
pid = probe.apply(os.fork)
if pid == 0:
    sys.exit(probe.apply_on_thread(lambda: 7))
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    )
    assert output == "7\n"


def test_a_multiprocessing_child_keeps_its_gate_open():
    output = run("""
        import multiprocessing
        def work():
            atexit._clear()  # as newer releases of multiprocessing do
            print(probe.apply_on_thread(lambda: "works"), flush=True)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """)
    assert output == "works\n"
