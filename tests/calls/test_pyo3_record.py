"""An extension's `Python::attach` takes the GIL, whoever has released it.

In each case a plain `#[pyfunction]` of the twin is still running, so its PyO3 has on record that
the thread holds the GIL. Python would crash if the twin's code then went by that record.
"""

import pytest
from support import run_python

CASES = {
    "closure": "probe.apply(twin.make_evaluator('1'))",
    "method": "probe.apply(twin.Token.evaluate, twin.Token(0), '1')",
    "executor": "dlbridge.submit(twin.Token.evaluate, twin.Token(0), '1').result()",
    "plain library": "dlbridge.load_module(probe.PLUGIN_PATH).apply(twin.make_evaluator('1'))",
    "registry": "(dlbridge.register_global_func('f', twin.make_evaluator('1')), "
    "probe.apply(dlbridge.get_global_func('f')), dlbridge.remove_global_func('f'))[1]",
    "destructor": "probe.store(twin.make_evaluator('1')) or probe.store(None) or 1",
    "destructor in a list": "len([dlbridge.List([twin.make_evaluator('1')]).clear()])",
    "tvm_ffi": "__import__('tvm_ffi').convert(twin.make_evaluator('1'))()",
    "nested": "probe.apply(twin.apply, lambda: twin.plain_call(twin.make_evaluator('1')))",
}


@pytest.mark.parametrize("name", CASES)
def test_attach_works_under_a_plain_pyfunction(name):
    if name == "tvm_ffi":
        pytest.importorskip(name)
    run_python(f"""
        import dlbridge, dlbridge_probe as probe, dlbridge_twin as twin
        assert twin.plain_call(lambda: {CASES[name]}) == 1
        assert twin.Token(0).evaluate("2") == 2
    """)
