"""What a release promises stays as it is, unless someone changes it on purpose."""

import difflib
import os
from pathlib import Path

import pytest
from api import abi, python_api, rust_api
from support import run_python

LISTINGS = {"rust": rust_api.listing, "python": python_api.listing, "abi": abi.listing}


@pytest.mark.parametrize("name", LISTINGS)
def test_snapshot(name):
    snapshot = Path(__file__).parent / "snapshots" / f"{name}.txt"
    now = list(LISTINGS[name]())
    if os.environ.get("RENEW_SNAPSHOTS"):
        snapshot.write_text("".join(f"{line}\n" for line in now))
    before = snapshot.read_text().splitlines()
    if now != before:
        changes = "\n".join(difflib.unified_diff(before, now, str(snapshot), "now", lineterm=""))
        advice = "If CONTRIBUTING.md allows this change, run `make snapshots`."
        pytest.fail(f"{changes}\n\n{advice}", pytrace=False)


def test_the_package_shows_no_name_that_it_does_not_list():
    run_python("""
        import dlbridge
        shown = {name for name in dir(dlbridge) if not name.startswith("_")}
        assert shown == set(dlbridge.__all__) - {"__version__"}, shown ^ set(dlbridge.__all__)
    """)
