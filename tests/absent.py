"""`pytest --without=jax,tensorflow` skips whatever uses those packages.

Without the option, a missing framework is an error, so that the full suite cannot shrink unseen.
"""

import builtins
import re
from pathlib import Path

import pytest

TESTS = str(Path(__file__).parent)


class Absent:
    """Stands for a package, and for all that tests make of it while they are collected."""

    is_collecting = False

    def __init__(self, package):
        self.__package = package

    def use(self, *_, **__):
        if not Absent.is_collecting:
            pytest.skip(f"needs {self.__package}")
        return self

    __call__ = __getitem__ = __add__ = __mul__ = __truediv__ = __neg__ = __lt__ = __ge__ = use

    def __getattr__(self, name):
        is_asked_by_tests = name == "__version__" or (name == "__file__" and not self.is_collecting)
        # pytest asks everything in a module for its marks.
        if name.startswith(("_pytest", "pytest", "__")) and not is_asked_by_tests:
            raise AttributeError(name)
        return self.use()

    def __mro_entries__(self, _):
        return (type("Base", (), {"absent": self, "__new__": self.use}),)


def absent_in(value, depth=4):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [absent for part in value if depth for absent in absent_in(part, depth - 1)]
    if isinstance(value, type):
        value = getattr(value, "absent", None)
    return [value] if issubclass(type(value), Absent) else []


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="packages to do without, separated by commas")


def packages(config):
    return set(filter(None, config.getoption("--without").split(",")))


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    real, without = builtins.__import__, packages(session.config)
    if not without:
        return (yield)

    # Only the tests get a stand-in. In `sys.modules`, dlbridge and the frameworks would see it too.
    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        package = name.partition(".")[0]
        if package in without and (globals or {}).get("__file__", "").startswith(TESTS):
            return type(f"Absent_{package}", (Absent,), {})(package)
        return real(name, globals, locals, fromlist, level)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "__import__", import_)
        patch.setattr(Absent, "is_collecting", True)
        return (yield)


def pytest_runtest_setup(item):
    if hasattr(item, "callspec") and packages(item.config):
        for absent in absent_in(item.callspec.params):
            absent.use()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A late import, one in a child process, and a stand-in that dlbridge refuses all fail."""
    try:
        return (yield)
    except (AssertionError, ModuleNotFoundError, TypeError) as error:
        for package in re.findall(r"(?:No module named '|Absent_)(\w+)", str(error)):
            if package in packages(item.config):
                pytest.skip(f"needs {package}")
        raise
