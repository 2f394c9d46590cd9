"""`dlbridge kernels`: a library in the layout that Hugging Face's `kernels` package loads."""

from __future__ import annotations

import hashlib
import inspect
import json
import keyword
import platform
import re
import shutil
from pathlib import Path

from .. import Module

HEADER = "# Written by `dlbridge kernels`, which will write over it while this line stays."

# How a folder's name spells a backend, and how the metadata does.
_BACKENDS = {"cpu": "cpu", "metal": "metal", r"cu\d{3,}": "cuda", r"rocm\d{2,}": "rocm"}

# A kernel on the Hub may depend on tvm-ffi, but not on dlbridge.
_LOADER = """\
{header}
import pathlib as _pathlib

import tvm_ffi as _tvm_ffi

_library = _tvm_ffi.load_module(str(_pathlib.Path(__file__).with_name({file!r})))

__all__ = {functions!r}
"""


def write(library: Module, repository: Path, backend: str, license: str) -> Path:
    """Adds the variant for `backend` and this machine to `repository`, and returns its folder."""
    kind = next((kind for form, kind in _BACKENDS.items() if re.fullmatch(form, backend)), None)
    if kind is None:
        raise ValueError(f"{backend!r} is no backend; give cpu, metal, or one like cu128 or rocm64")
    source = Path(str(library.__file__))
    stem = source.name.removeprefix("lib").partition(".")[0]
    name = stem.lower().replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name):
        raise ValueError(f"{name!r} cannot name a kernel; rename {source.name}")
    folder = repository / "build" / f"tvm-ffi01-{backend}-{_system()}"
    loader = folder / "__init__.py"
    if folder.exists():
        if not (loader.is_file() and loader.read_bytes().startswith(HEADER.encode())):
            raise FileExistsError(f"{folder} was not written by this command; remove it")
        if source.resolve().parent == folder.resolve():
            raise ValueError(f"{source} is the copy that this command wrote; give the original")

    functions = [
        it
        for it in library.__all__
        if it.isidentifier() and not keyword.iskeyword(it)
        if inspect.isbuiltin(getattr(library, it))
    ]
    text = _LOADER.format(header=HEADER, file=source.name, functions=functions)
    text += "".join(f"{it} = _library.get_function({it!r})\n" for it in functions)
    # `kernels` takes two builds with one id for the same, and loads only the first.
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    metadata = {
        "name": name,
        "id": f"_{name.replace('-', '_')}_{backend}_{digest}",
        "version": 1,
        "license": license,
        "python-depends": ["tvm-ffi"],
        "backend": {"type": kind},
    }
    folder.mkdir(parents=True, exist_ok=True)
    loader.write_text(text, encoding="utf-8")
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
    # Writing into the old file would crash any program that has it loaded.
    (folder / source.name).unlink(missing_ok=True)
    shutil.copy(source, folder)
    return folder


def _system() -> str:
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return f"{machine}-{platform.system().lower()}"
