"""`dlbridge new`: a project from the templates."""

from __future__ import annotations

import json
import keyword
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path
from string import Template
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .. import __version__

TEMPLATES = Path(__file__).with_name("templates")

_RUST_KEYWORDS = """abstract become box const crate do dyn enum extern false final fn gen impl let
    loop macro match mod move mut override priv pub ref self static struct super trait true type
    typeof unsafe unsized use virtual where"""
# What Cargo reserves, and what the templates name themselves.
_TAKEN = "alloc axpy build core deps dlbridge examples incremental numpy pyo3 pytest std step test"


def dependency(git: str | None, path: Path | None) -> dict[str, str]:
    """Where Cargo finds dlbridge. By default, that is where this package was installed from."""
    if git is not None:
        return {"git": _git_url(git)}
    if path is None:
        origin = _origin()
        if isinstance(vcs := origin.get("vcs_info"), dict) and vcs.get("vcs") == "git":
            return {"git": str(origin["url"]), "rev": vcs["commit_id"]}
        installed_from = Path(url2pathname(urlsplit(str(origin.get("url", "/"))).path))
        places = installed_from, Path(__file__).parents[3]
        path = next((place for place in places if _crate_in(place).is_dir()), None)
        if path is None:
            raise ValueError("say where dlbridge's source is, with --git URL or --path DIR")
    if not (_crate_in(path) / "Cargo.toml").is_file():
        raise ValueError(f"{path} is not a checkout of dlbridge: it has no crates/dlbridge")
    return {"path": _crate_in(path).resolve().as_posix()}


def _crate_in(checkout: Path) -> Path:
    return checkout / "crates" / "dlbridge"


def _git_url(url: str) -> str:
    """Cargo takes neither pip's prefix nor git's short form for ssh."""
    url = url.removeprefix("git+")
    if "://" in url:
        return url
    if short := re.fullmatch(r"([^/@]+@[^/:]+):/?(.+)", url):
        return f"ssh://{short[1]}/{short[2]}"
    raise ValueError(f"{url!r} is not a git URL; for a folder, use --path")


def _origin() -> dict[str, object]:
    """What the installer recorded of this package's source (PEP 610)."""
    try:
        return dict(
            json.loads(metadata.distribution("dlbridge").read_text("direct_url.json") or "{}")
        )
    except metadata.PackageNotFoundError:
        return {}


def _module_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise ValueError(
            f"{name!r} cannot name a project: start with a letter, and use a-z, 0-9, - and _"
        )
    module = name.replace("-", "_")
    taken = *keyword.kwlist, *_RUST_KEYWORDS.split(), *_TAKEN.split(), *sys.stdlib_module_names
    if module in taken:
        raise ValueError(f"{name!r} already means something in Rust or Python; choose another name")
    return module


def create(folder: Path, source: dict[str, str], is_library: bool) -> str:
    """Writes the project, and returns what to tell the user."""
    name = folder.resolve().name
    fields = {
        "name": name,
        "module": _module_name(name),
        "version": __version__,
        # A JSON string is also one of TOML.
        "source": ", ".join(
            f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in source.items()
        ),
    }
    kind = "library" if is_library else "extension"
    files: dict[Path, str] = {}
    # A file that both have is the common part followed by this kind's.
    for templates in TEMPLATES / "common", TEMPLATES / kind:
        for template in sorted(templates.rglob("*.in")):
            relative = template.relative_to(templates).with_suffix("").as_posix()
            path = folder / relative.replace("DOT", ".").replace("MODULE", fields["module"])
            files[path] = files.get(path, "") + Template(template.read_text()).substitute(fields)
    if clashes := [str(path) for path in files if path.exists()]:
        raise FileExistsError(f"nothing was written, because these exist: {', '.join(clashes)}")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return (
        f"Wrote the {kind} {name}. To build and test it:\n\n"
        f'    cd {shlex.quote(str(folder))}\n    pip install ".[test]"\n    pytest'
    )
