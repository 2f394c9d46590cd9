"""Every way to get dlbridge works outside the checkout. `make test-install` runs these."""

import json
import shlex
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

from libraries.toolchain import c_library, package

HERE = Path(__file__).parent
LICENCES = {"LICENSE-APACHE", "LICENSE-MIT"}
EXTENSION_STEPS = """
    cd euler
    pip install ".[test]"
    pytest
"""
SMOKE = """
import array, pickle, sys
import dlbridge

assert dlbridge.__file__.startswith(sys.prefix), dlbridge.__file__
tensor = dlbridge.from_dlpack(array.array("f", [1, 2]))
print(memoryview(pickle.loads(pickle.dumps(dlbridge.convert_func(lambda x: x)(tensor)))).tolist())
"""


def check_package(shell):
    assert shell(f"python -c {shlex.quote(SMOKE)}") == "[1.0, 2.0]\n"
    assert shell("dlbridge --version") == shell("python -m dlbridge --version")


def follow(shell, instructions):
    """Runs the commands that `dlbridge new` printed, of which two follow the `cd`."""
    commands = [line for line in instructions.splitlines() if line.startswith("    ")]
    assert len(commands) == 3
    assert "3 passed" in shell("\n".join(commands))


def test_a_wheel(shell, wheel):
    shell.install(wheel)
    check_package(shell)
    with zipfile.ZipFile(wheel) as archive:
        assert {Path(name).name for name in archive.namelist()} >= {
            "py.typed",
            "_native.pyi",
            *LICENCES,
        }
    assert "--git URL or --path DIR" in shell("dlbridge new nowhere", fails=True)


# An sdist's files look old, so Cargo would take an earlier run's build for theirs, but for `wheel`.
def test_an_sdist(shell, source, wheel):
    maturin = Path(sys.executable).with_name("maturin")
    shell(f"cd '{source}'; '{maturin}' sdist --out ../dist")
    [sdist] = shell.home.glob("dist/*.tar.gz")
    shell.install(sdist)
    check_package(shell)


def test_a_git_url_for_pip_and_for_cargo(shell, source):
    shell.install(f"git+{source.as_uri()}")
    check_package(shell)
    instructions = shell("dlbridge new euler")
    assert f'git = "{source.as_uri()}", rev = "' in (shell.home / "euler/Cargo.toml").read_text()
    assert instructions.endswith(EXTENSION_STEPS)
    follow(shell, instructions)

    # The stub ships in the next build, and the extension needs nothing of ours.
    shell("cd euler; dlbridge stubs euler; pip install .; pip uninstall --yes dlbridge; pytest")
    [stub] = shell.home.glob("venv/lib/*/site-packages/euler/__init__.pyi")
    assert "def step(" in stub.read_text()


def test_a_library_that_depends_on_a_path(shell, source, wheel):
    shell.install(wheel)
    instructions = shell(f"dlbridge new --library --path '{source}' my-kernel")
    shell("cd my-kernel; cargo fmt --check")
    # It is added before the first build, so that the crate compiles only once.
    shell(f"(echo; cat '{HERE}/packaged.rs') >> my-kernel/src/lib.rs")
    follow(shell, instructions)
    assert "pyo3" not in (shell.home / "my-kernel/Cargo.lock").read_text()
    listing = shell("dlbridge inspect $CARGO_TARGET_DIR/release/libmy_kernel.so")
    assert "\naxpy(a: float, x: 1-d float64 tensor of shape (n" in listing

    # dlbridge is in no registry, so pip needs to be told where its wheel is.
    shell(f"cd my-kernel; pip wheel --find-links '{wheel.parent}' --wheel-dir ../wheels .")
    [built] = shell.home.glob("wheels/my_kernel-0.1.0-py3-none-linux_*.whl")
    auditwheel = Path(sys.executable).with_name("auditwheel")
    verdict = " ".join(shell(f"'{auditwheel}' show '{built}'").split())
    assert 'consistent with the following platform tag: "manylinux_' in verdict
    shutil.copy(HERE / "packaged.py", shell.home / "my-kernel/tests/test_packaged.py")
    shell(f"pip install --force-reinstall --no-deps '{built}'; cd my-kernel; pytest")
    assert "build/tvm-ffi01-cpu-" in shell("dlbridge kernels my_kernel --output hub")

    shell("cd my-kernel; pip install --editable .; pytest")
    (shell.home / "my-kernel/python/my_kernel/mine.py").write_text("from . import ends")
    assert shell("python -c 'from my_kernel.mine import ends; print(ends([1, 2]))'") == "(1, 2)\n"


RAISES = """
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
int __tvm_ffi_fail(void *handle, const void *args, int count, void *result) {
    TVMFFIErrorSetRaisedFromCStr("KeyError", "through libtvm_ffi");
    return -1;
}
"""


def test_the_tvm_extra(shell, wheel):
    linking = f"-L{package('tvm_ffi')}/lib", "-ltvm_ffi"
    c_library(shell.home / "libraises.so", RAISES, *linking)
    call = """python -c 'import dlbridge; dlbridge.load_module("libraises.so").fail()'"""
    shell.install(wheel)
    assert "it needs libtvm_ffi" in shell(call, fails=True)
    shell.install(f"{wheel}[tvm]")
    assert "KeyError: 'through libtvm_ffi'" in shell(call, fails=True)


def test_every_published_crate_packages_and_builds(shell, source):
    listing = shell(f"cd '{source}'; cargo metadata --quiet --no-deps --format-version 1")
    crates = [crate for crate in json.loads(listing)["packages"] if crate["publish"] != []]
    assert len(crates) == 5
    # A target folder of its own, since Cargo takes a packaged version for one that never changes.
    selection = " ".join(f"-p {crate['name']}" for crate in crates)
    shell(f"cd '{source}'; cargo package --locked --target-dir target {selection}")
    for crate in crates:
        name = f"{crate['name']}-{crate['version']}"
        assert crate["description"]
        with tarfile.open(source / f"target/package/{name}.crate") as archive:
            for file in "README.md", *LICENCES:
                assert archive.extractfile(f"{name}/{file}").read() == (source / file).read_bytes()
