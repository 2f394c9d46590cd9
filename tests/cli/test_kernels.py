"""Hugging Face's `kernels` loads what `dlbridge kernels` writes."""

import dlbridge_probe as probe
import pytest
from dlbridge._cli import main
from support import run_python


def test_the_kernel_loads_and_runs_without_dlbridge(tmp_path, capsys):
    for _ in "written", "written again":
        assert main(["kernels", probe.PLUGIN_PATH, "-o", str(tmp_path), "--license", "MIT"]) == 0
    assert "build/tvm-ffi01-cpu-" in capsys.readouterr().out
    code = f"""
        import pathlib, sys
        sys.modules["dlbridge"] = None
        import kernels, torch

        kernel = kernels.get_local_kernel(pathlib.Path({str(tmp_path)!r}), backend="cpu")
        out = torch.empty(3)
        kernel.double_into(torch.arange(3.0), out)
        [loaded] = kernels.get_loaded_kernels()
        print(out.tolist(), loaded.metadata.license, "double_into" in kernel.__all__)
    """
    done = run_python(code, env={"HF_HUB_OFFLINE": "1"}, timeout=300, check=False)
    assert done.stdout == "[0.0, 2.0, 4.0] MIT True\n", done.stderr


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["dlbridge_probe"], "is no plain library"),
        ([probe.PLUGIN_PATH, "--backend", "cuda"], "is no backend"),
    ],
)
def test_a_refusal_writes_nothing(arguments, fault, tmp_path, capsys):
    assert main(["kernels", *arguments, "-o", str(tmp_path)]) == 1
    assert fault in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_variant_that_was_made_by_hand_stays(tmp_path, capsys):
    command = ["kernels", probe.PLUGIN_PATH, "-o", str(tmp_path), "--backend", "cu128"]
    assert main(command) == 0
    [loader] = tmp_path.glob("build/tvm-ffi01-cu128-*/__init__.py")
    loader.write_text("mine")
    assert main(command) == 1
    assert "was not written by this command" in capsys.readouterr().err
    assert loader.read_text() == "mine"
