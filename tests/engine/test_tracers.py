"""Tracers and profilers see Python on threads that `threading` did not start."""

import json
import subprocess
import sys

import pytest
from support import run_python

PRELUDE = """
import dlbridge, dlbridge_probe as probe
seen = set()
def hook(frame, event, argument):
    seen.add(frame.f_code.co_name)
def early(): pass
def during(): pass
def late(): pass
"""


@pytest.mark.parametrize("setter", ["settrace", "setprofile"])
def test_a_new_native_thread_gets_the_hook(setter):
    code = f"""
import threading
threading.{setter}(hook)
probe.apply_on_thread(during)
assert seen == {{"during"}}, seen
"""
    run_python(PRELUDE + code)


@pytest.mark.parametrize("setter", ["settrace", "setprofile"])
@pytest.mark.parametrize("first", ["import threading", "sys.modules.pop('threading', None)"])
def test_a_lasting_native_thread_follows_the_hook(setter, first):
    code = f"""
import sys
{first}
executor = dlbridge.Executor()
executor.submit(early).result()
import threading
executor.submit(early).result()
threading.{setter}(hook)
executor.submit(during).result()
threading.{setter}(None)
executor.submit(late).result()
assert seen == {{"during"}}, seen
"""
    run_python(PRELUDE + code)


def test_a_python_thread_keeps_its_own_hook():
    code = """
import threading
probe.apply_on_thread(early)
threading.settrace(hook)
probe.apply(during)
assert not seen, seen
"""
    run_python(PRELUDE + code)


@pytest.mark.parametrize("options", [[], ["--timid"]])
def test_coverage_sees_callbacks(tmp_path, options):
    pytest.importorskip("coverage")
    (tmp_path / "program.py").write_text(
        "import dlbridge, dlbridge_probe as probe\n"
        "def on_a_thread():\n    return 1\n"
        "def on_an_executor():\n    return 2\n"
        "def never():\n    return 3\n"
        "probe.apply_on_thread(on_a_thread)\n"
        "dlbridge.Executor().submit(on_an_executor).result()\n"
    )
    for command in ["run", *options, "program.py"], ["json", "--quiet"]:
        subprocess.run([sys.executable, "-m", "coverage", *command], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["program.py"]["missing_lines"] == [7]
