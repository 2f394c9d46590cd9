"""A user's machine: a copy of the source as a git repository, and a new virtual environment.

One environment and one target folder serve every build, so PyO3 and syn compile only once.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from libraries.toolchain import ROOT, TARGET

CHEAP_BUILDS = {
    "CARGO_TARGET_DIR": str(TARGET.with_name("install")),
    "CARGO_INCREMENTAL": "0",
    "CARGO_PROFILE_DEV_DEBUG": "0",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
}


class Shell:
    def __init__(self, home):
        self.home = home
        subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
        ours = "PYO3_", "PYTHON", "VIRTUAL_ENV", "DLBRIDGE_", "GIT_DIR", "GIT_INDEX", "GIT_WORK"
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
        self.env |= CHEAP_BUILDS
        self.env["PATH"] = f"{home / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"

    def __call__(self, script, *, fails=False):
        """What `script` prints, on either stream."""
        done = subprocess.run(
            ["bash", "-ec", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1800,
            cwd=self.home,
            env=self.env,
        )
        assert (done.returncode != 0) == fails, done.stdout
        return done.stdout

    def install(self, requirement):
        self(f"pip uninstall --yes dlbridge; pip install --no-cache-dir '{requirement}'")


@pytest.fixture(scope="session")
def shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def source(shell):
    """The working tree, uncommitted changes included."""
    source = shell.home / f"dlbridge-source-{os.getpid()}"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    git = "git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    shell(f"cd '{source}'; git init --quiet; git add --all; {git} commit --quiet -m source")
    yield source
    cargo_home = Path(os.environ.get("CARGO_HOME", "~/.cargo")).expanduser()
    for clone in cargo_home.glob(f"git/*/{source.name}-*"):
        shutil.rmtree(clone)


@pytest.fixture(scope="session")
def wheel(shell, source):
    shell(f"pip wheel --no-deps --wheel-dir dist '{source}'")
    [wheel] = shell.home.glob("dist/*.whl")
    return wheel
