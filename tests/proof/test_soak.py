"""A short run of `make soak`, and proof that it notices what it looks for."""

import pytest
import torch
from support import run_python

START = f"import sys; sys.path.append({__file__.rpartition('/')[0]!r}); import soak\n"
pytestmark = pytest.mark.parametrize("_needs", [torch.Tensor], ids=[""])


def test_a_short_soak(_needs):
    done = run_python(START + "soak.soak(60_000); soak.exits(20)", timeout=600)
    assert done.stdout.endswith("20 clean exits\n")


def test_a_short_soak_of_awaits(_needs):
    done = run_python(START + "soak.awaits(4000); soak.exits(12, soak.with_awaits)", timeout=600)
    assert done.stdout.endswith("4000 awaits\n12 clean exits\n")


def test_each_kind_of_leak_is_noticed(_needs):
    code = """
import ctypes, mmap
malloc, kept = ctypes.CDLL(None).malloc, []
for leak in [
    lambda: kept.append(soak.array()),
    lambda: malloc(999) and None,
    lambda: kept.append(object()),
    lambda: kept.append(mmap.mmap(-1, 16384, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)),
]:
    try:
        soak.soak(1, [(1, 1, lambda: leak() is None)])
    except AssertionError as error:
        print(error, file=sys.stderr)
    kept.clear()
"""
    said = run_python(START + code, timeout=600, check=False).stderr.splitlines()
    noticed = ["left alive", "malloc KiB", "Python blo", "resident K"]
    assert [line[:10] for line in said] == noticed, said
