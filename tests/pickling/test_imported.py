"""A packaged library pickles by its import name, so its pickles open in another install."""

import shutil
from pathlib import Path

import pytest
from pickling.installed import install
from support import run_python

STORED = Path(__file__).parent / "stored"

# To store a new case, run WRITE with `folder` set to stored/. It leaves existing files alone.
CASES = """
import pickle, sys
from pathlib import Path
import dlbridge, numpy as np, packaged

by_path = dlbridge.load_module(packaged._native.__file__, builtins=True)
cases = {
    "imported_class": (packaged.Ledger, id),
    "imported_exception": (packaged.Diverged("why", step=3), lambda it: (it.args, it.step)),
    "imported_function": (packaged.echo, id),
    "imported_instance": (packaged.Ledger().add(2).add(3), lambda it: it.total),
    "imported_member": (packaged.Tally.parse, id),
    "imported_op": (
        dlbridge.op(packaged.copy_owned_into, packaged.echo),
        lambda op: op(np.arange(3)).tolist(),
    ),
}
"""
WRITE = """
for name, (value, _) in cases.items():
    if not (path := Path(folder, f"{name}.pickle")).exists():
        path.write_bytes(pickle.dumps(value, 5))
"""
READ = """
for name, (value, essence) in cases.items():
    opened = pickle.loads(Path(folder, f"{name}.pickle").read_bytes())
    assert (type(opened), essence(opened)) == (type(value), essence(value)), name
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


def test_new_and_stored_pickles_open_in_another_install(site, tmp_path):
    other = install(tmp_path / "other")
    run_python(f"{CASES}folder = {str(tmp_path)!r}{WRITE}", env={"PYTHONPATH": other})
    shutil.rmtree(other)
    reads = (f"folder = {str(folder)!r}{READ}" for folder in (tmp_path, STORED))
    run_python(CASES + "".join(reads), env={"PYTHONPATH": site})


def test_a_pickle_imports_its_package_even_if_that_has_reused_the_names(tmp_path):
    other = install(tmp_path)
    with open(f"{other}/packaged/__init__.py", "a") as file:
        file.write("echo = None\nclass Ledger(Ledger): ...\n")
    code = f"""
        import pickle
        def load(name):
            with open({str(STORED)!r} + f"/imported_{{name}}.pickle", "rb") as file:
                return pickle.load(file)
        assert (load("function")([1]), load("instance").total) == ([1], 5)
    """
    run_python(code, env={"PYTHONPATH": other})


def test_a_module_with_builtins_pickles_by_its_path(site):
    code = f"""
        import os, pickle, dlbridge
        os.chdir({site!r} + "/packaged/_lib")
        module = dlbridge.load_module("libpackaged.so", builtins=True)
        assert pickle.loads(pickle.dumps(module.echo)) is module.echo
        with open({str(STORED / "module_with_builtins.pickle")!r}, "rb") as file:
            assert pickle.load(file) is module
    """
    run_python(code)
