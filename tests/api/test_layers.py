"""The crates keep the layers of docs/architecture.md, and `unsafe` stays in few of their files."""

import re

import pytest
from api.abi import code_of
from libraries.toolchain import ROOT

# From the bottom up. The folders of one layer may import each other.
LAYERS = {
    "dlbridge-core": [
        "sys",
        "object error value tensor function future convert process tvm",
        "export",
        "executor",
        "op",
        "loader",
    ],
    "dlbridge-pyo3": [
        "cpython",
        "runtime",
        "error",
        "wrapper tensor convert call classes event_loop",
        "start logging",
        "package",
    ],
}


def first_names(tree):
    """`a` and `c` for `{a::{b}, c}`, and `a` for `a::b`."""
    while (flat := re.sub(r"::\{[^{}]*\}", "", tree)) != tree:
        tree = flat
    return re.findall(r"(?:^|[{,])\s*(\w+)", tree)


def homes(sources):
    """The top-level module behind each name that the crate's root re-exports."""
    uses = re.findall(r"(?m)^pub use (\w+)::([^;]*);", code_of(sources / "lib.rs"))
    return {name: home for home, names in uses for name in re.findall(r"\w+", names)}


def imports(file, sources):
    """The names at the crate's root that a file uses, through `crate::` or enough `super::`s."""
    depth = len(file.relative_to(sources).parts) - (file.name == "mod.rs")
    code = re.sub(
        r"(?ms)^mod \w+ \{$.*?^\}", lambda m: m[0].replace("super::", "", 1), code_of(file)
    )
    root = rf"(?:\bcrate::|(?<!::)\b(?:super::){{{depth}}})"
    for tree in re.findall(rf"{root}(\{{[^;]*\}}(?=;)|\w+)", code):
        yield from first_names(tree)


@pytest.mark.parametrize("crate", LAYERS)
def test_no_folder_imports_one_of_a_higher_layer(crate):
    sources = ROOT / "crates" / crate / "src"
    height = {name: at for at, layer in enumerate(LAYERS[crate]) for name in layer.split()}
    assert {path.stem for path in sources.iterdir()} - {"lib"} == set(height)
    at_root = homes(sources) | {name: name for name in height}
    edges = {
        (file.relative_to(sources), at_root[name])
        for file in sources.rglob("*.rs")
        if file != sources / "lib.rs"
        for name in imports(file, sources)
        if name in at_root
    }
    assert len(edges) > 100, "the imports were not found"
    upward = [
        f"{file} imports {target}"
        for file, target in sorted(edges)
        if height[target] > height[file.parts[0].removesuffix(".rs")]
    ]
    assert not upward


def test_tvm_is_reached_only_through_its_front():
    sources = ROOT / "crates/dlbridge-core/src"
    assert not re.findall(r"(?m)^pub\S* mod \w+;", code_of(sources / "tvm/mod.rs"))


def test_at_most_three_files_in_ten_allow_unsafe():
    files = list(ROOT.glob("crates/*/src/**/*.rs"))
    allowing = [file for file in files if "allow(unsafe_code)" in code_of(file)]
    assert 0 < len(allowing) <= 0.3 * len(files)


def test_the_facade_hides_only_what_its_macros_use():
    core = code_of(ROOT / "crates/dlbridge-core/src/lib.rs")
    hidden = re.search(r"(?s)pub mod for_macros \{(.*?)\n\}", core)[1]
    names = re.findall(r"(\w+)(?=[,;}])", hidden)
    macros = [
        *ROOT.glob("crates/dlbridge-macros/src/**/*.rs"),
        *ROOT.glob("crates/dlbridge/src/*.rs"),
    ]
    used = set(re.findall(r"\w+", "".join(map(code_of, macros))))
    assert len(names) > 10 and not set(names) - used
    assert "for_python" not in code_of(ROOT / "crates/dlbridge/src/lib.rs")
