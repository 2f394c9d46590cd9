"""The release's binaries work with today's, whichever of them owns the shared state."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from compat.release import AS_LIBRARY, cargo, target_of
from support import run_python

CHECKS = Path(__file__).with_name("in_one_process.py")
SUFFIX = "dylib" if sys.platform == "darwin" else "so"


@pytest.fixture(scope="module")
def site(sources):
    """A folder of packages with the released probe alone in it."""
    site = sources.parent / f"site-{sysconfig.get_config_var('SOABI')}"
    if not site.exists():
        partial, target = site.with_name("site-partial"), target_of(sources)
        shutil.rmtree(partial, ignore_errors=True)
        package = partial / "dlbridge_probe"
        shutil.copytree(sources / "tests/probe/dlbridge_probe", package)
        # Both builds write the same file.
        for name, features in ("_probe.so", ()), ("plugin.so", AS_LIBRARY):
            cargo("build", sources, "--locked", "-p", "dlbridge-probe", *features, target=target)
            shutil.copy(target / f"debug/libdlbridge_probe.{SUFFIX}", package / name)
        partial.rename(site)
    return site


@pytest.mark.parametrize("first", ["dlbridge_probe", "dlbridge", "dlbridge_twin"])
def test_released_binaries_work_with_todays(site, first):
    done = run_python(
        f"import {first}, pytest; raise SystemExit(pytest.main(['-q', {str(CHECKS)!r}]))",
        env={"PYTHONPATH": str(site), "RELEASED_SITE": str(site), "FIRST_IMPORT": first},
        timeout=300,
        check=False,
    )
    if done.returncode != 0:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
