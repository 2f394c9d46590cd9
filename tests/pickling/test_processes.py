"""Real workers get dlbridge's objects, and send them back."""

import subprocess
import sys
from pathlib import Path

import pytest

START_METHODS = ["fork", "spawn"]


def run_workers(*arguments):
    command = [sys.executable, Path(__file__).with_name("workers.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.parametrize("method", START_METHODS)
def test_a_process_pool(method):
    run_workers("pool", method)


@pytest.mark.parametrize("method", START_METHODS)
def test_the_workers_of_a_data_loader(method):
    run_workers("data_loader", method)


def test_a_dask_cluster_maps_a_kernel_over_a_chunked_array():
    run_workers("cluster")
