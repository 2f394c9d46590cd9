"""Separately built extensions share one state, whichever is imported first."""

import itertools

import pytest
from support import run_python

ORDERS = [
    *itertools.permutations(["dlbridge_probe", "dlbridge_twin"]),
    ("dlbridge", "dlbridge_twin", "dlbridge_probe"),
]

EXCHANGE = """
import dlbridge_probe as probe, dlbridge_twin as twin, numpy as np

def error_of(call):
    try:
        call()
    except Exception as error:
        return error

def exchange():
    # Tensors, with their flags and their identity.
    ours, theirs = probe.lend(lambda x: x), twin.ones(4)
    assert type(ours) is type(theirs)
    assert twin.dot(1, ours, theirs) == 6 and probe.sum_f32(theirs) == 4
    assert twin.echo(ours) is ours and probe.echo(theirs) is theirs
    assert "writable" in str(error_of(lambda: probe.double_into(ours, twin.ones(4, True))))

    # One borrow table.
    x = np.ones(4, np.float32)
    assert "borrowed" in str(error_of(lambda: twin.while_writing(x, lambda: probe.sum_f32(x))))
    assert twin.while_writing(x[:2], lambda: probe.sum_f32(x[2:])) == 0

    # Functions, called and dropped on native threads.
    assert probe.apply_on_thread(twin.make_scaler(3), 2) == 6
    assert twin.apply(probe.make_adder(1), 2) == 3
    assert probe.apply_on_thread(twin.dot, 2, theirs, theirs) == 8
    assert twin.echo(probe.sum_f32) is probe.sum_f32
    probe.drop_on_thread(lambda: [twin.ones(3), twin.make_scaler(1), twin.Token(1)])

    # Containers and classes.
    entries, items = twin.make_dict(), twin.make_list()
    entries.update({i: "a long enough value" for i in range(50)})
    items.extend(range(50))
    assert probe.echo(entries) is entries and len(entries) == len(items) == 51
    assert probe.apply(lambda token: token.number, twin.Token(5)) == 5

    # Errors.
    original = ValueError("same")
    def fail():
        raise original
    assert error_of(lambda: probe.apply_on_thread(twin.apply, fail)) is original
    assert probe.status_of(twin.fail) == probe.status_of(lambda: twin.fail()) == "NOT_FOUND"
    assert probe.describe_error(twin.fail)[:2] == ["KeyError", "from the twin"]
    assert type(error_of(lambda: twin.apply(probe.make_failing("why")))) is ValueError

def live_blocks():
    import gc
    exchange()
    gc.collect()
    allocated, freed = twin.allocations()
    return allocated - freed

counts = [live_blocks() for _ in range(4)]
assert counts[1] == counts[3], counts
"""


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_extensions_pass_each_other_tensors_functions_and_errors(order):
    package = "" if "dlbridge" in order else "import sys; sys.modules['dlbridge'] = None\n"
    run_python(f"{package}import {', '.join(order)}\n{EXCHANGE}")


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_the_package_has_the_classes_of_the_first_extension(order):
    done = run_python(
        f"""
        import {", ".join(order)}
        import dlbridge
        assert type(dlbridge_twin.ones(1)) is dlbridge.Tensor
        assert type(dlbridge_probe.make_adder(1)) is dlbridge.Function
        op = dlbridge.py_func(lambda: 1, [dlbridge.Spec("int8")], "eager")
        assert dlbridge_probe.call_by_token(op.token).dtype == dlbridge_twin.apply(op).dtype
        for module in dlbridge_probe, dlbridge_twin:
            try:
                module.panic()
            except dlbridge.PanicError as error:
                print(error)
        """,
        check=False,
    )
    assert done.stdout == "the probe panicked\nthe twin panicked\n", done.stderr


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_pyo3_takes_the_gil_back_in_a_method_that_another_copy_entered(order):
    run_python(f"""
        import {", ".join(order)}
        check = "__import__('ctypes').pythonapi.PyGILState_Check()"
        assert dlbridge_twin.plain_call(lambda: dlbridge_twin.Token(0).evaluate(check)) == 1
    """)
