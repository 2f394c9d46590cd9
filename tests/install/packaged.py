"""Tests of the project that `dlbridge new --library my-kernel` wrote, with packaged.rs added.

They are copied into that project, and run where its wheel is installed.
"""

import pickle
import pydoc
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import dlbridge
import my_kernel
import numpy as np
import pytest

NAMES = {"Empty", "Total", "axpy", "ends", "negate_into", "step"}


def test_it_is_an_ordinary_module():
    imported = {}
    exec("from my_kernel import *", imported)
    assert set(imported) - {"__builtins__"} == NAMES
    assert {name for name in dir(my_kernel) if not name.startswith("_")} == NAMES
    assert {getattr(my_kernel, name).__module__ for name in NAMES} == {"my_kernel"}
    text = pydoc.render_doc(my_kernel, renderer=pydoc.plaintext)
    assert "step(f, y, dt=0.1)" in text and "class Total" in text


def test_it_has_its_stub_and_one_dependency():
    package = Path(my_kernel.__file__).parent
    assert "def ends(" in (package / "_native.pyi").read_text()
    assert "def terms(self) -> list[int]" in (package / "_native.pyi").read_text()
    assert (package / "py.typed").exists()
    [requirement] = [it for it in metadata.requires("my-kernel") if "extra" not in it]
    assert requirement == f"dlbridge>={dlbridge.__version__}"


def test_its_values_are_pythons_own():
    total = my_kernel.Total([5, 7])
    assert repr([my_kernel.ends([1, 2, 3]), total.terms, *total.pairs()]) == repr(
        [(1, 3), [5, 7], (0, 5), (1, 7)]
    )


def test_it_pickles_without_its_path():
    with pytest.raises(my_kernel.Empty) as raised:
        my_kernel.ends([])
    negate = dlbridge.op(my_kernel.negate_into)
    data = pickle.dumps(
        [my_kernel.ends, my_kernel.Total, my_kernel.Total([1]), raised.value, negate]
    )
    assert b"_lib" not in data
    ends, cls, total, error, negate = pickle.loads(data)
    assert (ends, cls, total.terms) == (my_kernel.ends, my_kernel.Total, [1])
    assert (type(error), error.size) == (my_kernel.Empty, 0)
    assert negate(np.ones(2)).tolist() == [-1, -1]


def test_the_gil_is_as_python_started():
    is_enabled = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert is_enabled != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
