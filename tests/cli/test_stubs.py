"""The stubs of real extensions and libraries satisfy mypy and stubtest, and catch mistakes."""

import ast
import json
import os
import re
import subprocess
import sys

import dlbridge
import dlbridge_probe as probe
import pytest
from dlbridge._cli import hints, main

# `assert_type` holds each result, and each `ignore` is an error unless it is needed.
USER = """
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from typing_extensions import assert_type

import numpy as np
import numpy.typing as npt
import plugin
from dlbridge_probe import _probe as probe

@dataclass
class Settings:
    steps: int
    rate: float
    stages: list["Settings"]

assert_type(probe.greet("you", times=2), str)
assert_type(probe.as_table({"a": (1, 2)}), dict[str, list[int]])
assert_type(probe.as_pair(("a", 1)), tuple[str, float])
assert_type(probe.as_path("a"), Path)
assert_type(probe.chance_of("any value", 1, 2), float)
assert_type(probe.percent_of([1]), str | None)
assert_type(probe.tagged({"lambda": 1})[1]["lambda"], str)
assert_type(probe.Tally.parse("3").list(), list[tuple[int, dict[str, int]]])
assert_type(probe.Parent().child.count, int)
probe.Counter().count = 3
probe.as_tree([[], [[]]])
probe.as_sorted({1: b""})
probe.as_options({"rate": 1, "method": "runge_kutta", "span": (0, 1)})
assert_type(probe.as_set({1} | set(range(3))), set[int])
assert_type(probe.as_duration(0.5), timedelta)
counts: Iterator[int] = probe.count_up(3)
assert_type(next(probe.results_of(print, probe.sum_items(x for x in range(3)))), int)
assert_type(list(plugin.count_up(3)), list[int])
probe.count_up(3).close()
ticks: AsyncIterator[int] = plugin.count_up_async(3)
coroutines = probe.sum_items_async(ticks), probe.count_up_async(3).aclose()
assert_type(probe.Ledger.__new__(probe.Ledger), probe.Ledger)
assert_type(next(probe.Countdown(3)), int)
probe.as_nullable_strings(np.array(["a"]))
probe.as_figure({"box": {"side-length": 1}})
probe.as_figure({"group": ["point", {"circle": 1.0}, {"line": (1, 2)}]})
probe.as_size({"width": probe.as_i32(1), "height": 2})
probe.as_size(probe.as_size("auto"))
if plan := probe.plan_of([{"steps": 1}, Settings(1, 0.1, [])]):
    assert_type(plan["stages"][0]["rate"], float)
    probe.plan_of([plan])

assert_type(plugin.as_ints([1]), Sequence[int])
assert_type(plugin.as_path("a"), str)
assert_type(plugin.plan_of([]), Mapping[str, Any] | None)
assert_type(plugin.total_of(plugin.Tally(start=1)), int)

async def awaiting(x: npt.NDArray[np.float32]) -> None:
    assert_type(await probe.Turnstile(1).count(0), int)
    assert_type(await plugin.Turnstile.open(1), plugin.Turnstile)
    assert_type(await probe.add_later(0, x, x), npt.NDArray[np.float32])
    probe.later(0, 1)  # type: ignore[unused-coroutine]

def with_tensors(x: npt.NDArray[np.float32], y: npt.NDArray[np.int8]) -> None:
    assert_type(probe.cdist(x, y), npt.NDArray[np.float32])
    assert_type(plugin.cdist(b=x, a=y), npt.NDArray[np.int8])
    assert_type(probe.cdist(memoryview(b""), x), Any)
    assert_type(probe.ends_of([x, x])["last"], npt.NDArray[np.float32])
    assert_type(probe.lend_as_numpy(print, x)[1], np.ndarray[Any, Any])
    probe.as_ints(y), probe.converted_f32([[1.0]]), probe.converted_f32(2)
    probe.converted_f32("a")  # type: ignore[arg-type]
    probe.cdist("a", 3)  # type: ignore[call-overload]
    probe.cdist(x, [1.0])  # type: ignore[call-overload]
    plugin.sum_f32(None)  # type: ignore[arg-type]

try:
    raise probe.Diverged("why", step=1)
except (probe.Diverged, plugin.Diverged) as error:
    assert_type(error.step, int)
    base: ArithmeticError = error
assert_type(probe.Diverged().residuals, list[float])
assert_type(probe.Locked().filename, str | None)
probe.Diverged(step="one")  # type: ignore[arg-type]

probe.greet()  # type: ignore[call-arg]
probe.percent_of([0.5])  # type: ignore[list-item]
probe.as_i32(0.5)  # type: ignore[arg-type]
probe.as_tree([1])  # type: ignore[list-item]
probe.as_figure("circle")  # type: ignore[arg-type]
probe.as_size(0.5)  # type: ignore[arg-type]
probe.sum_items([0.5])  # type: ignore[list-item]
probe.apply(3)  # type: ignore[arg-type]
probe.total_of(probe.Counter())  # type: ignore[arg-type]
probe.plan_of([{"rate": 0.1}])  # type: ignore[list-item]
probe.as_options({"rate": 1, "method": "heun", "span": (0, 1)})  # type: ignore[arg-type]
probe.nested_options(1, 2.0, 3)  # type: ignore[call-arg]
probe.Tally().total = 3  # type: ignore[misc]
"""


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    for target, file in [
        ("dlbridge_probe._probe", "dlbridge_probe/_probe.pyi"),
        (probe.PLUGIN_PATH, "plugin.pyi"),
    ]:
        assert main(["stubs", target, "-o", str(folder / file)]) == 0
    (folder / "dlbridge_probe/__init__.pyi").touch()
    return folder


def check(*command, cwd):
    env = {**os.environ, "MYPYPATH": str(cwd)}
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, cwd=cwd, env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy_accepts_right_calls_and_refuses_wrong_ones(stubs):
    (stubs / "user.py").write_text(USER)
    check("-m", "mypy", "--strict", ".", cwd=stubs)


def test_a_result_is_a_torch_tensor_if_the_first_argument_is(stubs, tmp_path):
    # Reading all of torch's sources takes minutes, so its imports are followed only this far.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nwarn_unused_ignores = True\n[mypy-torch.*]\nfollow_imports = skip\n"
        "follow_imports_for_stubs = True\n[mypy-torch,torch._tensor,torch._C]\n"
        "follow_imports = silent\n"
    )
    (tmp_path / "user.py").write_text(
        "import plugin, torch\n"
        "def f(x: torch.Tensor) -> None:\n"
        "    same: torch.Tensor = plugin.cdist(x, b'')\n"
        "    other: str = plugin.cdist(x, x)  # type: ignore[assignment]\n"
    )
    check("-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "user.py", cwd=stubs)


def test_a_stub_does_not_import_dlbridge(stubs):
    for file in stubs.rglob("*.pyi"):
        assert not re.search(r"(?m)^(from|import) dlbridge\b", file.read_text(encoding="utf-8"))


def test_stubtest_agrees_with_an_extension(stubs):
    check("-m", "mypy.stubtest", "dlbridge_probe._probe", cwd=stubs)


def test_docs_and_defaults_arrive_intact(stubs):
    tree = ast.parse((stubs / "dlbridge_probe/_probe.pyi").read_text(encoding="utf-8"))
    nodes = {getattr(node, "name", None): node for node in tree.body}
    for name in "greet", "plan_of", "Tally":
        assert ast.get_docstring(nodes[name]) == getattr(probe, name).__doc__
    assert ast.get_docstring(nodes["Plan"]) == "How to train."
    assert list(map(ast.literal_eval, nodes["greet"].args.defaults)) == ["héllo 'you'", 1]


def test_a_stub_is_renewed_but_one_by_hand_is_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["stubs", probe.PLUGIN_PATH]) == main(["stubs", probe.PLUGIN_PATH]) == 0
    (tmp_path / "plugin.pyi").write_text("mine")
    assert main(["stubs", probe.PLUGIN_PATH]) == 1
    assert "plugin.pyi was not written by this command" in capsys.readouterr().err
    assert (tmp_path / "plugin.pyi").read_text() == "mine"


def test_inspect_lists_signatures_and_docs(capsys):
    assert main(["inspect", probe.PLUGIN_PATH]) == 0
    lines = capsys.readouterr().out.splitlines()
    listed = [line.partition("(")[0].split()[-1] for line in lines if line[0] != " "]
    assert listed == dir(dlbridge.load_module(probe.PLUGIN_PATH))
    assert "axpy(a: float, x: 1-d float32 tensor, y: writable 1-d float32 tensor) -> None" in lines
    assert "cuda_view(x: float32 tensor on a CUDA device) -> tuple[int, int, int]" in lines
    assert "async worker_name() -> str | None" in lines
    assert lines[lines.index("    staticmethod parse(text: str) -> Tally") + 1] == (
        "        Reads a total from text."
    )


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("absent.so", "cannot load"),
        ("no_such_extension", "No module named 'no_such_extension'"),
        (__file__, "not a shared library"),
        (probe._probe.__file__, "for an extension, give its module's name"),
    ],
)
def test_a_bad_target_is_one_line(target, fault, capsys):
    assert main(["inspect", target]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert fault in line


def test_the_metadata_of_older_releases_is_read():
    sizes = {"type": "ffi.Array", "args": [{"type": "int"}]}
    schema = {"type": "ffi.Function", "args": [{"type": "None"}, sizes, {"type": "their.Class"}]}
    hint = hints.of_metadata(json.dumps({"type_schema": json.dumps(schema)}))
    assert list(map(hints.plainly, hint[1:])) == ["None", "list[int]", "Any"]


@pytest.mark.parametrize(
    "metadata",
    ["", "[]", '{"type_schema": 3}', '{"type_schema": "{\\"args\\": [3]}"}', "[" * 100_000],
    ids=lambda text: text[:20],
)
def test_broken_metadata_is_no_metadata(metadata):
    assert hints.of_metadata(metadata) is None
