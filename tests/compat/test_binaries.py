"""The release's binaries work with today's, whichever of them owns the shared state."""

from pathlib import Path

import pytest
from support import run_python

CHECKS = Path(__file__).with_name("in_one_process.py")


@pytest.mark.parametrize("first", ["dlbridge_probe", "dlbridge", "dlbridge_twin"])
def test_released_binaries_work_with_todays(built, first):
    site = built / "probe"
    done = run_python(
        f"import {first}, pytest; raise SystemExit(pytest.main(['-q', {str(CHECKS)!r}]))",
        env={"PYTHONPATH": str(site), "RELEASED_SITE": str(site), "FIRST_IMPORT": first},
        timeout=300,
        check=False,
    )
    if done.returncode != 0:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
