"""Programs that were written against the release compile against today's crates."""

import json
import re
import shutil

import pytest
from compat.release import AS_LIBRARY, cargo, target_of
from libraries.toolchain import ROOT

PROGRAMS = "examples", "tests/probe"


def replace_one(pattern, replacement, text):
    text, count = re.subn(pattern, lambda _: replacement, text, flags=re.MULTILINE)
    assert count == 1, f"the released Cargo.toml has {count} matches of {pattern}"
    return text


@pytest.fixture(scope="module")
def workspace(sources):
    """The released programs without the released crates, so that only today's can serve them."""
    workspace = sources.parent / "on-todays-crates"
    for folder in PROGRAMS:
        shutil.copytree(sources / folder, workspace / folder, dirs_exist_ok=True)
    manifest = (sources / "Cargo.toml").read_text()
    todays = json.dumps(str(ROOT / "crates/dlbridge"), ensure_ascii=False)
    for pattern, replacement in [
        (r"^members = \[[^]]*\]", 'members = ["examples/*", "tests/probe"]'),
        (r"^default-members = .*", ""),
        (r"^dlbridge = .*", f"dlbridge = {{ path = {todays}, default-features = false }}"),
    ]:
        manifest = replace_one(pattern, replacement, manifest)
    (workspace / "Cargo.toml").write_text(manifest)
    shutil.copy(ROOT / "Cargo.lock", workspace)
    return workspace


# Cargo unites the features of what it checks at once, so the plain libraries go apart.
@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(("--workspace", "--exclude", "dlbridge-kernel"), id="with-python"),
        pytest.param(("-p", "dlbridge-probe", *AS_LIBRARY), id="probe-as-library"),
        pytest.param(("-p", "dlbridge-kernel", "--all-targets"), id="kernel"),
    ],
)
def test_released_programs_compile(sources, workspace, selection):
    cargo("check", workspace, *selection, target=target_of(sources))
