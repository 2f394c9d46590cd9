import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from compat.release import AS_LIBRARY, cargo, target_of
from libraries.toolchain import ROOT

NO_HISTORY = 3
SUFFIX = "dylib" if sys.platform == "darwin" else "so"


@pytest.fixture(scope="session")
def sources():
    """The released commit's files. What is built from them belongs in the folder above."""
    done = subprocess.run([ROOT / "scripts/released-sources"], capture_output=True, text=True)
    if done.returncode == NO_HISTORY:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


@pytest.fixture(scope="session")
def built(sources):
    """The release's `probe` and `package`, as two folders for Python's path."""
    built = sources.parent / f"built-{sysconfig.get_config_var('SOABI')}"
    if not built.exists():
        partial, target = built.with_name("built-partial"), target_of(sources)
        shutil.rmtree(partial, ignore_errors=True)
        probe, package = partial / "probe/dlbridge_probe", partial / "package/dlbridge"
        shutil.copytree(sources / "tests/probe/dlbridge_probe", probe)
        shutil.copytree(sources / "python/dlbridge", package)
        # Both builds of the probe write the same file.
        for name, more in ("_probe.so", ("-p", "dlbridge-python")), ("plugin.so", AS_LIBRARY):
            cargo("build", sources, "--locked", "-p", "dlbridge-probe", *more, target=target)
            shutil.copy(target / f"debug/libdlbridge_probe.{SUFFIX}", probe / name)
        shutil.copy(target / f"debug/lib_native.{SUFFIX}", package / "_native.so")
        partial.rename(built)
    return built
