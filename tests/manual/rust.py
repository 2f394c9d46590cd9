"""Builds the Rust blocks: all into one extension, but for those that are a library."""

import re
import sys

from libraries.toolchain import TARGET, cargo_env, run
from manual.pages import ROOT, blocks

SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
HOME = TARGET.with_name("manual")

MANIFEST = """
[workspace]

[package]
name = "{name}"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
dlbridge = {{ path = '{root}/crates/dlbridge', default-features = false, features = {features} }}
{dependencies}
"""

FILL = """
#[pyo3::pyfunction]
pub fn {name}(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {{
    dlbridge::python::initialize(module.py())?;
    {steps}
    Ok(())
}}
"""

EXTENSION = """
#![deny(warnings)]
{modules}

#[pyo3::pymodule]
mod manual_blocks {{
    #[pymodule_export]
    use super::{{{fills}}};
}}
"""


def marked(attribute, block):
    """The names of the items that have this attribute."""
    pattern = rf"#\[(?:\w+::)?{attribute}\b.*?^\s*(?:pub )?(?:async )?(?:fn|impl|mod|struct) (\w+)"
    return re.findall(pattern, block.code, re.DOTALL | re.MULTILINE)


def exports(block):
    return marked("export", block) + marked("class", block) + marked("exception", block)


def main_of(block):
    """The block from its `main` on, or nothing if it has none."""
    return "".join(block.code.partition("fn main()")[1:])


def filling(block):
    """A function that adds the block's items to a Python module, and runs its `main`."""
    steps = [f"dlbridge::add_to_module!(module, {name})?;" for name in exports(block)]
    steps += [
        f"pyo3::types::PyModuleMethods::add_function(module, pyo3::wrap_pyfunction!({name}, module)?)?;"  # noqa: E501
        for name in marked("pyfunction", block)
    ]
    if main_of(block):
        steps.append("dlbridge::python::to_python(module.py(), module.py().detach(main))?;")
    return FILL.format(name=block.name, steps="\n    ".join(steps))


def of_workspace(*crates):
    workspace = (ROOT / "Cargo.toml").read_text()
    return [re.search(rf"^{crate} = .*", workspace, re.MULTILINE)[0] for crate in crates]


def of_page(page):
    """The crates that the page lists, at exactly the versions that it names."""
    listed = [block.code for block in blocks(page) if "dependencies" in block.options]
    return [code.replace('version = "', 'version = "=') for code in listed]


def write_crate(name, files, features, dependencies):
    """Writes a crate on the versions that the workspace has locked, and gives its manifest."""
    manifest = MANIFEST.format(
        name=name,
        root=ROOT,
        features=[*features, "loader", "logging", "ndarray", "rayon", "tokio"],
        dependencies="\n".join(dependencies),
    )
    crate = HOME / "crates" / name
    crate.mkdir(parents=True, exist_ok=True)
    lock = (ROOT / "Cargo.lock").read_text()
    for file, text in {"Cargo.toml": manifest, "Cargo.lock": lock, **files}.items():
        if not (crate / file).exists() or (crate / file).read_text() != text:
            (crate / file).write_text(text)
    return crate / "Cargo.toml"


def cargo(command, manifest, *more):
    env = cargo_env(
        CARGO_TARGET_DIR=HOME, PYO3_PYTHON=sys.executable, PYO3_BUILD_EXTENSION_MODULE=1
    )
    return run("cargo", command, "--quiet", "--manifest-path", manifest, *more, env=env)


def build_crate(name, files, features, dependencies):
    """Builds a crate, and gives its library."""
    cargo("build", write_crate(name, files, features, dependencies))
    return HOME / "debug" / f"lib{name}{SUFFIX}"


def build_extension(blocks):
    files = {f"{block.name}.rs": block.code_in_place + filling(block) for block in blocks}
    files["lib.rs"] = EXTENSION.format(
        modules="\n".join(f"mod {block.name};" for block in blocks),
        fills=", ".join(f"{block.name}::{block.name} as fill_{block.name}" for block in blocks),
    )
    listed = [code for page in sorted({block.page for block in blocks}) for code in of_page(page)]
    dependencies = of_workspace("ndarray", "pyo3", "rayon", "thiserror", "tracing") + listed
    return build_crate("manual_blocks", files, ["python"], dependencies)


def build_library(block):
    files = {"lib.rs": "#![deny(warnings)]" + block.code_in_place}
    return build_crate(block.options["library"], files, ["library"], of_workspace("ndarray"))
