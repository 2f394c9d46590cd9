"""The command line. `import dlbridge` loads none of it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .. import Module, __version__, load_module
from . import doctor, kernels, project, stubs


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ImportError, OSError, ValueError) as error:
        print(f"dlbridge {arguments.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    about = "Starts and examines projects in which Rust and Python call each other with tensors."
    parser = argparse.ArgumentParser("dlbridge", description=about)
    parser.add_argument("--version", action="version", version=f"dlbridge {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    target = "the path of a plain library, or the name of an installed module"

    def command(name: str, run: object, about: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(run=run)
        return command

    new = command("new", _new, "write a project with a kernel, a callback and a test")
    new.add_argument("folder", metavar="NAME", type=Path, help="the project's name, or its folder")
    new.add_argument(
        "--library", action="store_true", help="a plain library, with one wheel for every Python"
    )
    source = new.add_mutually_exclusive_group()
    source.add_argument("--git", metavar="URL", help="depend on dlbridge by this git URL")
    source.add_argument("--path", metavar="DIR", type=Path, help="depend on this checkout of it")

    write = command("stubs", _stubs, "write a .pyi file from the Rust signatures and docs")
    write.add_argument("target", metavar="TARGET", help=target)
    write.add_argument("-o", "--output", metavar="FILE", help="instead of NAME.pyi; - prints it")
    write.add_argument("--builtins", action="store_true", help="for load_module(builtins=True)")

    listing = command("inspect", _inspect, "list functions and classes with their signatures")
    listing.add_argument("target", metavar="TARGET", help=target)

    hub = command("kernels", _kernels, "write a library in the layout of Hugging Face's kernels")
    hub.add_argument("target", metavar="TARGET", help=target)
    hub.add_argument("-o", "--output", metavar="DIR", type=Path, default=".", help="instead of .")
    hub.add_argument("--backend", default="cpu", help="cpu, metal, or one like cu128 or rocm64")
    hub.add_argument("--license", metavar="SPDX", default="", help="for the kernel's metadata")

    command("doctor", _doctor, "show each installed framework, its version and its route")
    return parser


def _new(arguments: argparse.Namespace) -> int:
    dependency = project.dependency(arguments.git, arguments.path)
    print(project.create(arguments.folder, dependency, arguments.library))
    return 0


def _stubs(arguments: argparse.Namespace) -> int:
    module = _open(arguments.target, arguments.builtins)
    text = stubs.stub_of(module)
    if arguments.output == "-":
        print(text, end="")
    else:
        path = Path(arguments.output or f"{module.__name__.rpartition('.')[2]}.pyi")
        stubs.save(text, path)
        print(f"Wrote {path}")
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    print(stubs.listing_of(_open(arguments.target)))
    return 0


def _kernels(arguments: argparse.Namespace) -> int:
    module = _open(arguments.target)
    library = next((it for it in (module, *vars(module).values()) if isinstance(it, Module)), None)
    if library is None:
        raise ValueError(f"{arguments.target} is no plain library; `new --library` makes one")
    print(f"Wrote {kernels.write(library, arguments.output, arguments.backend, arguments.license)}")
    return 0


def _doctor(_: argparse.Namespace) -> int:
    return 0 if doctor.report() else 1


def _open(target: str, builtins: bool = False) -> ModuleType:
    is_name = all(part.isidentifier() for part in target.split("."))
    if is_name and not os.path.isfile(target) and not target.endswith((".so", ".dylib", ".dll")):
        return import_module(target)
    module = load_module(target, builtins=builtins)
    if not module.__all__:
        raise ValueError(f"{target} exports no function; for an extension, give its module's name")
    return module
