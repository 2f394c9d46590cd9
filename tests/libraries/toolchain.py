"""Builds the libraries and programs that these tests load and run."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "libraries"


def run(*command, env=None):
    """The output of a command that must succeed."""
    done = subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=900,
        cwd=ROOT,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cargo_env(**more):
    return {"CARGO_TARGET_DIR": TARGET, "CARGO_PROFILE_DEV_DEBUG": "0", **more}


def package(name):
    """An installed package's directory, without importing it."""
    return Path(find_spec(name).submodule_search_locations[0])


def install(requirement, directory):
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert uv, "install requirements/build.txt"
    options = "--quiet", "--no-deps", "--python", sys.executable, "--target", directory
    run(uv, "pip", "install", *options, requirement)


def c_library(path, source, *flags):
    path.with_suffix(".c").write_text(source)
    run("cc", "-shared", "-fPIC", path.with_suffix(".c"), "-o", path, *flags)
    return path


def against_tvm_ffi(source, output, tvm_ffi, *flags):
    """Compiles C++ against a tvm_ffi package. Without an rpath, the loader must find that."""
    linking = f"-L{tvm_ffi}/lib", "-ltvm_ffi", "-pthread"
    run("c++", "-std=c++17", f"-I{tvm_ffi}/include", HERE / source, "-o", output, *flags, *linking)
    return output


def run_alone(code, *sites, python=sys.executable, env=None):
    """Runs `code` where nothing but the standard library and `sites` can be imported."""
    start = f"import sys; sys.path += {[str(site) for site in sites]}\n"
    return run(python, "-I", "-S", "-X", "faulthandler", "-c", start + dedent(code), env=env)
