"""`new` and `doctor`. The tests in install/ build what `new` writes."""

import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from dlbridge import _native
from dlbridge._cli import doctor, main
from libraries.toolchain import ROOT
from support import run_python


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_import_loads_neither_commands_nor_pickles():
    loaded = run_python("import sys, dlbridge; print(*sys.modules)").stdout.split()
    assert not {"dlbridge._cli", "dlbridge._pickle", "pickle", "argparse"} & set(loaded)


@pytest.mark.parametrize(
    ("option", "source"),
    [
        (["--git", "git+https://example.invalid/d"], 'git = "https://example.invalid/d"'),
        (["--git", "git@example.invalid:us/d.git"], 'git = "ssh://git@example.invalid/us/d.git"'),
        (["--path", str(ROOT)], f'path = "{ROOT.resolve()}/crates/dlbridge"'),
    ],
)
def test_new_names_the_dependency(tmp_path, option, source):
    assert main(["new", "apps/my-solver", *option]) == 0
    project = tmp_path / "apps/my-solver"
    assert f"dlbridge = {{ {source} }}\n" in (project / "Cargo.toml").read_text()
    assert "mod my_solver {" in (project / "src/lib.rs").read_text()
    assert (project / ".gitignore").exists()


def test_a_name_is_not_mistaken_for_a_template_s(tmp_path):
    assert main(["new", "dot_product", "--path", str(ROOT)]) == 0
    assert (tmp_path / "dot_product/tests/test_dot_product.py").exists()


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["2fast"], "cannot name a project"),
        (["my solver"], "cannot name a project"),
        (["lambda"], "already means something"),
        (["impl"], "already means something"),
        (["json"], "already means something"),
        (["step"], "already means something"),
        (["solver", "--path", "."], "is not a checkout of dlbridge"),
        (["solver", "--git", "../dlbridge"], "is not a git URL"),
    ],
)
def test_new_refuses_and_writes_nothing(arguments, fault, capsys):
    source = ["--path", str(ROOT)] if len(arguments) == 1 else []
    assert main(["new", *arguments, *source]) == 1
    assert fault in capsys.readouterr().err
    assert os.listdir() == []


def test_new_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "solver").mkdir()
    (tmp_path / "solver/pyproject.toml").write_text("mine")
    assert main(["new", "solver", "--path", str(ROOT)]) == 1
    assert "pyproject.toml" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "solver").iterdir()] == ["mine"]


def rows(output):
    return {name: rest for name, *rest in (it.split(None, 2) for it in output.splitlines() if it)}


def test_doctor_tries_every_framework():
    command = [sys.executable, "-m", "dlbridge", "doctor"]
    found = rows(subprocess.check_output(command, text=True))
    assert found["numpy"] == [np.__version__, _native._route_of(np.ones(3))]
    for name in "torch", "jax", "pyarrow", "mlx":
        assert found[name][0].startswith(version(name))
    assert all(found[name][0] != "-" for name in ("tensorflow", "tvm_ffi", "rustc"))


def test_doctor_tells_the_route_in_use_and_survives_broken_frameworks(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "raises.py").write_text("raise ImportError('libcudart is missing')")
    (tmp_path / "crashes.py").write_text("import os; os.kill(os.getpid(), 9)")
    (tmp_path / "leftover").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        doctor, "_FRAMEWORKS", dict.fromkeys(["raises", "crashes", "leftover", "numpy"])
    )
    routes = []
    for portable in "0", "1":
        monkeypatch.setenv("DLBRIDGE_PORTABLE", portable)
        assert main(["doctor"]) == 1
        found = rows(capsys.readouterr().out)
        assert found["raises"] == ["?", "FAILED: ImportError: libcudart is missing"]
        assert found["crashes"] == ["?", "FAILED: exit status -9"]
        assert found["leftover"] == ["-", "not installed"]
        routes.append(found["numpy"][1])
    assert routes[0] != routes[1] and "FAILED" not in str(routes)
