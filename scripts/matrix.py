"""Runs the tests on other interpreters and other releases of the frameworks.

With no arguments it runs every row; otherwise those that are named. An interpreter that this
machine lacks is installed under the target folder, by micromamba if there is one and else by uv.
The rows whose names start with `wheel-` all install one and the same wheel of a plain library.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "matrix"
UV = Path(sys.executable).with_name("uv")
BUILDS = {"CARGO_TARGET_DIR": WORK / "cargo", "CARGO_PROFILE_DEV_DEBUG": 0}

ALWAYS = (
    "pytest==9.2.0",
    "cloudpickle==3.1.3",
    "setuptools==84.2.1",
    "anyio==4.16.0",
    "trio==0.35.0",
)
TVM_FFI = "apache-tvm-ffi==0.1.16"
OLD_DTYPES = "ml-dtypes==0.5.3"
OLDEST = "numpy==1.26.4", "torch==2.4.1", OLD_DTYPES
NEWEST = "numpy==2.5.5", "torch==2.16.0", "ml-dtypes==0.7.0"
EXTENSIONS = "dlbridge", "dlbridge_probe", "dlbridge_twin"
OPTIONAL = (
    "array_api_strict",
    "astropy",
    "greenlet",
    "jax",
    "ml_dtypes",
    "mlx",
    "pandas",
    "PIL",
    "polars",
    "pyarrow",
    "tensorflow",
    "torch",
    "transformers",
    "tvm_ffi",
    "uvloop",
    "xarray",
)
SUITES = (
    *("asynchronous", "calls", "classes", "engine", "interop", "proof", "tensors", "values"),
    *("libraries/test_our_libraries.py", "op/test_arrays.py", "op/test_torch.py"),
    "op/test_torch_graphs.py",
    *("pickling/test_format.py", "pickling/test_tensors.py", "pickling/test_values.py"),
)
ANY_RELEASE = "tensors/test_any_release.py", "proof/test_fuzz.py"
# They build programs or install packages, which no interpreter changes.
LEFT_OUT = "not an_older_release and not a_rust_host and not on_another_python"


@dataclass(frozen=True)
class Row:
    python: str | None
    """`None` is this interpreter, with the extensions that it has installed."""
    packages: tuple[str, ...]
    pyo3: str | None = None
    suites: tuple[str, ...] = SUITES


ROWS = {
    "oldest": Row(None, OLDEST, suites=("tensors",)),
    "3.10": Row("3.10", OLDEST),
    "3.10-others": Row(
        "3.10",
        (OLDEST[0], OLD_DTYPES, "jax==0.6.2", "tensorflow-cpu==2.19.1", "pyarrow==17.0.0"),
        suites=ANY_RELEASE,
    ),
    # The last torch without the exchange table, and the last NumPy without versioned capsules.
    "3.11": Row("3.11", ("numpy==2.0.2", "torch==2.9.1", OLD_DTYPES)),
    "3.11-others": Row(
        "3.11",
        ("numpy==2.0.2", OLD_DTYPES, "jax==0.8.3", "tensorflow-cpu==2.20.0", "pyarrow==21.0.0"),
        suites=ANY_RELEASE,
    ),
    "3.12": Row("3.12", NEWEST, pyo3="0.29.3"),
    "3.13": Row("3.13", ("numpy==2.2.6", OLD_DTYPES)),
    "3.14": Row("3.14", (*NEWEST, TVM_FFI)),
    "3.14t": Row("3.14t", (*NEWEST, TVM_FFI)),
    "3.15": Row("3.15", (NEWEST[0], NEWEST[2])),
}
ROWS |= {
    f"wheel-{python}": Row(python, ROWS[python].packages[:1])
    for python in ("3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "3.15")
}


def run(*command: object, cwd: Path = ROOT, **env: object) -> None:
    variables = os.environ | {name: str(value) for name, value in env.items()}
    subprocess.run([str(part) for part in command], check=True, cwd=cwd, env=variables)


def interpreter(version: str) -> str:
    """The path of CPython `version`, or else the request from which uv installs it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    name, prefix = f"python{version}", WORK / f"python{version}"
    for path in prefix / "bin" / name, *pyenv.glob(f"*/bin/{name}"), shutil.which(name):
        # pyenv's shims exist for versions that they refuse to run.
        if path and os.path.exists(path) and succeeds(path, "-V"):
            return str(path)
    if not shutil.which("micromamba"):
        return version
    # From 3.13 on, only the build string tells whether there is a GIL.
    build = f"=*_cp{version.replace('.', '')}" if version >= "3.13" else ""
    spec = f"python={version.rstrip('t')}{build}"
    run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", spec)
    return str(prefix / "bin" / name)


def succeeds(*command: object) -> bool:
    return subprocess.run([str(part) for part in command], capture_output=True).returncode == 0


def link_extensions(site: Path) -> None:
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir()
    for name in EXTENSIONS:
        spec = find_spec(name)
        assert spec and spec.origin, f"{name} is not installed; run `make dev`"
        path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (site / path.name).symlink_to(path)


def checkout_with_pyo3(version: str, folder: Path) -> Path:
    """A copy of the sources whose lock file has that PyO3, as a user's would."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "target", "*.so"))
    run("cargo", "update", "--quiet", "pyo3", "--precise", version, cwd=folder)
    return folder


def build_package(python: Path, site: Path) -> None:
    """Builds only the `dlbridge` package, unoptimised, into a folder to put on PYTHONPATH."""
    env = {"PYO3_PYTHON": python, "PYO3_BUILD_EXTENSION_MODULE": 1}
    run("cargo", "build", "--quiet", "-p", "dlbridge-python", **env, **BUILDS)
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(
        ROOT / "python/dlbridge", site / "dlbridge", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copy(WORK / "cargo/debug/lib_native.so", site / "dlbridge/_native.so")


@cache
def library_project() -> Path:
    """The project of tests/install, with its wheel in `dist`. It is built once in a run."""
    project = WORK / "my-kernel"
    shutil.rmtree(project, ignore_errors=True)
    run(sys.executable, "-m", "dlbridge", "new", "--library", "--path", ROOT, project)
    with open(project / "src/lib.rs", "a") as source:
        source.write((ROOT / "tests/install/packaged.rs").read_text())
    shutil.copy(ROOT / "tests/install/packaged.py", project / "tests/test_packaged.py")
    wheel = sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", "."
    run(*wheel, cwd=project, **BUILDS)
    return project


def check_wheel(python: Path, site: Path) -> None:
    project = library_project()
    [wheel] = project.glob("dist/*.whl")
    build_package(python, site)
    run(UV, "pip", "install", "--quiet", "--python", python, "--no-deps", "--reinstall", wheel)
    run(python, "-m", "pytest", "-qrfE", "-c", "pyproject.toml", cwd=project, PYTHONPATH=site)


def check(name: str, row: Row) -> None:
    folder = WORK / name
    python, site = folder / "venv/bin/python", folder / "site"
    if not python.exists():
        base = interpreter(row.python) if row.python else sys.executable
        run(UV, "venv", "--quiet", "--python", base, folder / "venv")
    run(UV, "pip", "install", "--quiet", "--python", python, *ALWAYS, *row.packages)

    if name.startswith("wheel-"):
        return check_wheel(python, site)
    if row.python is None:
        link_extensions(site)
    else:
        sources = checkout_with_pyo3(row.pyo3, folder / "sources") if row.pyo3 else ROOT
        run(sources / "scripts/build-extensions", site, PYO3_PYTHON=python, **BUILDS)

    has = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    without = [name for name in OPTIONAL if not succeeds(python, "-c", has, name)]
    suites = [suite for suite in row.suites if suite != "interop" or "tvm_ffi" not in without]
    pytest = python, "-m", "pytest", "-qrfE", f"--without={','.join(without)}", "-k", LEFT_OUT
    if "torch" in without:
        # It lists torch's methods as it is imported.
        pytest += ("--ignore=tests/proof/test_stateful.py",)
    # torch imports modules that would turn the GIL on.
    env = {"PYTHONPATH": site, "PYTHON_GIL": "0" if name.endswith("t") else ""}
    run(*pytest, *(f"tests/{suite}" for suite in suites), **env)
    tensors = (f"tests/{suite}" for suite in suites if suite.startswith("tensors"))
    run(*pytest, *tensors, DLBRIDGE_PORTABLE=1, **env)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(ROWS):
        sys.exit(f"no such row: {', '.join(unknown)}; the rows are {', '.join(ROWS)}")
    failed = []
    for name in names or [name for name, row in ROWS.items() if row.python]:
        print(f"== {name}: {' '.join(ROWS[name].packages)}", flush=True)
        try:
            check(name, ROWS[name])
        except subprocess.CalledProcessError:
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
