"""Separately built extensions share one state, whichever is imported first."""

import itertools
from pathlib import Path

import pytest
from support import run_python

TESTS = Path(__file__).parents[1]
ORDERS = [
    *itertools.permutations(["dlbridge_probe", "dlbridge_twin"]),
    ("dlbridge", "dlbridge_twin", "dlbridge_probe"),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_extensions_pass_each_other_tensors_functions_and_errors(order):
    package = "" if "dlbridge" in order else "import sys; sys.modules['dlbridge'] = None"
    run_python(
        f"""
        {package}
        import {", ".join(order)}
        from calls.exchange import exchange_without_leaks
        exchange_without_leaks(dlbridge_probe, dlbridge_twin)
        """,
        env={"PYTHONPATH": str(TESTS)},
    )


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
