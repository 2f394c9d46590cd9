"""What copies of dlbridge, and C hosts, rely on in each other.

Types are read from the sources, since most of this is private. Offsets come from the compiler.
"""

import re
import sys
from pathlib import Path

from libraries.toolchain import ROOT, TARGET, cargo_env, run

# Where the manual's extension has the same dependencies.
BUILD = TARGET.with_name("manual")
CRATES = "dlbridge_core", "dlbridge_pyo3"
# Other projects' layouts, and bodies of which only the head is shared.
NOT_SHARED = re.compile(
    r"^(tvm|tensor::frameworks(?!::torch::anchor::(CountingDeleter)?$)|loader|sys::fork)::"
    r"|::(Body|Allocator)$"
)
# Modules whose numbers all pass between copies.
PROTOCOLS = "error::logging", "executor::server", "tensor::borrow"

STRUCT = re.compile(
    r"#\[repr\((?:C(?!, [ui])|transparent)\b.*?\bstruct (\w+)(<.*?>)? ?[{(](.*?)(?:\}|\);)", re.S
)
ENUM = re.compile(r"#\[repr\(C, (\w+)\)\][^{]*\benum (\w+)[^{]*\{([^}]*)\}")
NUMBER = re.compile(
    r"^\s*(?:pub\S* )?const (\w*VERSION|REVISION|KEY|\w+(?=: Self = Self\(\d+\))):.* = (.*);", re.M
)
ALIAS = re.compile(r"\btype (\w+) =\s*([^;]*extern \"C\"[^;]*);")
ANY_NUMBER = re.compile(r"^(?:(?:pub\S* )?const | +)([A-Z]\w*)(?:: \w+)? = (\d.*)[;,]", re.M)


def code_of(path):
    return re.sub(r"//.*|/\*[\s\S]*?\*/", "", path.read_text())


def one_line(code):
    return re.sub(r"(?<=\() |,? (?=\))", "", " ".join(code.split()))


def fields_of(body):
    """The names and types in a struct's body."""
    fields, depth = [""], 0
    for token in re.findall(r"->|.", one_line(re.sub(r"\bpub(\(.*?\))? |#\[.*\]", "", body))):
        depth += (token in "(<[") - (token in ")>]")
        if token == "," and depth == 0:
            fields.append("")
        else:
            fields[-1] += token
    for index, field in enumerate(filter(None, map(str.strip, fields))):
        named = re.fullmatch(r"(\w+): (.*)", field)
        yield named.groups() if named else (str(index), field)


def compile_for_layouts():
    env = cargo_env(
        CARGO_TARGET_DIR=BUILD,
        LAYOUTS=BUILD,
        PYO3_PYTHON=sys.executable,
        PYO3_BUILD_EXTENSION_MODULE=1,
        RUSTC_WORKSPACE_WRAPPER=Path(__file__).with_name("rustc-layouts"),
        CARGO_INCREMENTAL=0,  # which would leave out the types that have not changed
    )
    run(
        "cargo",
        "build",
        "--quiet",
        "--package=dlbridge",
        "--features=loader,logging,ndarray",
        env=env,
    )


def layouts(crate):
    """For each type, its size and its fields' offsets."""
    report = (BUILD / f"{crate}.txt").read_text()
    for section in report.split("print-type-size type: ")[1:]:
        name, size = re.match(r"`(.*)`: (\d+) bytes", section).groups()
        offsets, at = {}, 0
        for field, length in re.findall(r"(?:field `\.(\w+)`|padding): (\d+) bytes", section):
            offsets[field] = at
            at += int(length)
        yield re.sub(r"<('_(, )?)+>$", "", name), (size, offsets)


def rust_side(crate):
    known = dict(layouts(crate))
    sources = ROOT / "crates" / crate.replace("_", "-") / "src"
    for path in sorted(sources.rglob("*.rs")):
        module = "::".join(path.relative_to(sources).with_suffix("").parts).removesuffix("::mod")
        code = code_of(path)
        if NOT_SHARED.search(f"{module}::"):
            continue
        numbers = NUMBER.findall(code) + ALIAS.findall(code)
        if module.startswith(PROTOCOLS):
            numbers += ANY_NUMBER.findall(code)
        yield from (f"{module}::{name} = {one_line(value)}" for name, value in numbers)
        for tag, name, body in ENUM.findall(code):
            yield f"enum {module}::{name}, tagged by {tag}"
            yield from (f"{number:>8} {variant}" for number, variant in fields_of(body))
        for name, generics, body in STRUCT.findall(code):
            name = f"{module}::{name}"
            if NOT_SHARED.search(name) or re.search(r"\b[A-Z]", generics) or "$" in body:
                continue
            # The compiler lays out no type that only generic code uses.
            size, offsets = known.get(name, (None, {}))
            yield f"struct {name}" + (f", {size} bytes" if size else "")
            for field, type in fields_of(body):
                yield f"{offsets[field] if size else '':8} {field}: {type}"


def symbols():
    facade = "".join(code_of(path) for path in sorted(ROOT.glob("crates/dlbridge/src/*.rs")))
    for name, signature in re.findall(r"#\[unsafe\((.*)\)\]\s*([^{]*)", facade):
        yield one_line(f"[{name}] {signature}")
    for prefix in re.findall(r'__safe_call!\(\w+, (".*?")', facade):
        yield f"prefix of a safe call: {prefix}"


def listing():
    compile_for_layouts()
    for crate in CRATES:
        yield f"# {crate}"
        yield from rust_side(crate)
    yield "# symbols of a library"
    yield from symbols()
    yield "# dlbridge.h"
    header = code_of(ROOT / "include/dlbridge.h").splitlines()
    yield from (line.rstrip() for line in header if line.strip())
