"""`pytest --library` runs the tests on the probe as a plain library, loaded with `builtins=True`.

Child processes inherit the switch. docs/libraries.md has a line for each entry of `DIFFERENCES`.
"""

import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

DIFFERENCES = {
    "a library needs the dlbridge package": [
        "calls/test_errors.py::test_a_panic_pickles_without_the_package",
        "calls/test_exception_classes.py::test_it_needs_no_package",
        *(
            "calls/test_two_extensions.py::"
            f"test_extensions_pass_each_other_tensors_functions_and_errors[{order}]"
            for order in ["dlbridge_probe-dlbridge_twin", "dlbridge_twin-dlbridge_probe"]
        ),
        "classes/test_state.py::test_an_extensions_instances_need_no_package",
        "asynchronous/test_call_async_process.py::"
        "test_an_extension_awaits_a_function_without_the_package",
    ],
    "a library offers every exception class, since it has no list of members": [
        "calls/test_exception_classes.py::test_a_class_that_is_in_no_module_arrives_as_its_base",
    ],
    "help() calls a library's function a method of its module": [
        "calls/test_export.py::test_signature_and_docs",
    ],
    "the members of a private module have its package as their __module__": [
        "values/test_classes.py::test_names_docs_and_signatures",
    ],
}
"""Each way in which a library still differs, with the tests that show it."""


def pytest_addoption(parser):
    parser.addoption("--library", action="store_true", help="test the probe as a plain library")


def pytest_configure(config):
    if config.getoption("--library"):
        assert "dlbridge_probe" not in sys.modules, "a conftest.py has imported the probe too early"
        # The tests load `plugin.so` without builtins too, and one file has one set of classes.
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        plugin = Path(find_spec("dlbridge_probe").origin).with_name("plugin.so")
        os.environ["DLBRIDGE_PROBE_LIBRARY"] = shutil.copy(plugin, folder.name)


def pytest_collection_modifyitems(config, items):
    for item in items if config.getoption("--library") else []:
        for reason, tests in DIFFERENCES.items():
            if item.nodeid.removeprefix("tests/") in tests:
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
