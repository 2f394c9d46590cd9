"""The public items of the crates. `dlbridge` names what it re-exports; the others describe it."""

import json
import re
from pathlib import Path

import pytest
from libraries.toolchain import TARGET, run

CRATES = "dlbridge", "dlbridge-core", "dlbridge-pyo3", "dlbridge-macros", "dlbridge-abi"
# Where `make lint` has already checked the dependencies.
CHECKS = TARGET.with_name("checks")
# The formats of rustdoc's JSON that the locked `public-api` is known to read.
FORMATS = range(57, 60)
# Traits that come and go with toolchains, and the C types that `dlbridge` does not re-export.
UNSTABLE = re.compile(r"(Freeze|Unpin|UnwindSafe|Structural\w+|TrivialClone) for |_abi::(?!dlpack)")
PATH = re.compile(r"\b(?:[a-z_0-9]+::)+")
PUBLIC_MODULES = {
    "io",
    "dlpack",
    "device_type",
    "type_code",
    "element",
    "layout",
    "place",
    "tvm_ffi",
}


def shorten(path):
    """Leaves out the modules that are private, here or in other crates, since those move."""
    if path[0].startswith("dlbridge::"):
        return path[0]
    return "".join(f"{part}::" for part in path[0].split("::") if part in PUBLIC_MODULES)


def listing():
    env = {"CARGO_TARGET_DIR": CHECKS}
    as_json = {
        "RUSTDOC": Path(__file__).with_name("unstable-rustdoc"),
        "RUSTDOCFLAGS": "-Z unstable-options --output-format json",
    }
    packages = [f"--package={crate}" for crate in CRATES]
    run("cargo", "doc", "--quiet", "--no-deps", "--all-features", *packages, env=env | as_json)
    files = [CHECKS / "doc" / f"{crate.replace('-', '_')}.json" for crate in CRATES]
    version = json.loads(files[0].read_text())["format_version"]
    if version not in FORMATS:
        pytest.skip(f"this rustdoc writes format {version}; update public-api and {__file__}")

    items = run("cargo", "run", "--quiet", "--package=dlbridge-api", *files, env=env)
    lines = (PATH.sub(shorten, line) for line in items.splitlines() if not UNSTABLE.search(line))
    return dict.fromkeys(lines)
