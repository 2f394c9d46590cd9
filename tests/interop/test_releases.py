"""The other tests of this folder, with older releases of apache-tvm-ffi."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "target" / "tvm-ffi" / sys.implementation.cache_tag


def install(version):
    folder = CACHE / version
    if not folder.exists():
        # An interrupted installation must not pass for a whole one.
        partial = CACHE / f"{version}.{os.getpid()}"
        uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
        where = ["--python", sys.executable, "--target", partial]
        subprocess.run([*uv, *where, f"apache-tvm-ffi=={version}"], check=True)
        partial.rename(folder)
    return folder


@pytest.mark.parametrize("version", ["0.1.9", "0.1.12"])
def test_an_older_release(version):
    run = f"""
import sys, pytest, tvm_ffi
assert tvm_ffi.__version__ == {version!r}
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {str(HERE)!r}, "--ignore", {__file__!r}]))
"""
    path = os.pathsep.join([str(install(version)), *sys.path])
    # Without the variable, an older release may compile an add-on for torch when it is imported.
    env = {"PYTHONPATH": path, "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", run],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
