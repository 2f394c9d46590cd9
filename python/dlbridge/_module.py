"""Plain shared libraries as modules."""

from __future__ import annotations

import copyreg
import os
import sys
from types import ModuleType

from . import _native
from ._registry import libraries, pickle_readers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Module(ModuleType):
    """The functions and classes of a loaded library, as attributes. `dir` lists them."""

    def __getattr__(self, name: str) -> Any:
        path = vars(self).get("__file__")
        raise AttributeError(
            f"{path} has no function {name!r}: no symbol __tvm_ffi_{name} is exported",
            name=name,
            obj=self,
        )

    def __dir__(self) -> list[str]:
        return list(self.__all__)

    def __repr__(self) -> str:
        return f"<dlbridge.Module {self.__name__!r} from {self.__file__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from ._pickle import record

        if self.__spec__ is not None:
            return record("imported", self.__spec__.name)
        *options, builtins = self.__dlbridge_options__
        return record("module_with_builtins" if builtins else "module", self.__file__, *options)

    def __copy__(self) -> Module:
        return self

    def __deepcopy__(self, memo: object) -> Module:
        return self


Module.__module__ = "dlbridge"


class LibraryExceptionType(type):
    """The metaclass of a library's exceptions. Pickle could not import them by their names."""


def _reduce_exception_class(cls: type) -> str | tuple[Any, ...]:
    from ._pickle import locate

    module, name = locate(cls)
    return cls.__qualname__ if module is None else (getattr, (module, name))


copyreg.pickle(LibraryExceptionType, _reduce_exception_class)


def load_module(
    path: str | os.PathLike[str],
    *,
    libtvm_ffi: str | os.PathLike[str] | None = None,
    hold_gil: bool = False,
    builtins: bool = False,
) -> Module:
    """Loads a shared library that exports `__tvm_ffi_<name>` symbols. It is never unloaded.

    A library that needs libtvm_ffi gets the one already in the process, or else the file that
    `libtvm_ffi` or DLBRIDGE_LIBTVM_FFI names, or else the one in the apache-tvm-ffi package.

    `hold_gil` keeps the GIL during calls to C and C++ functions, which suits those that are brief
    and wait for no thread. Rust functions decide that for themselves.

    With `builtins`, a Rust library takes and returns what it would as an extension. C and C++
    functions give real lists, tuples and dicts, as results and to their callbacks.
    """
    library = _native.Library(path, libtvm_ffi, _sites())
    key = library.path, hold_gil, builtins
    if key not in libraries:
        name = os.path.basename(library.path).removeprefix("lib").partition(".")[0]
        libraries.setdefault(key, _wrap(library, name, libtvm_ffi, hold_gil, builtins))
    module = libraries[key]
    assert isinstance(module, Module)
    return module


def load_as_module(name: str, path: str | os.PathLike[str]) -> None:
    """Puts a library, loaded with `builtins=True`, in the place of a module that is being imported.

    A module calls this with its own `__name__`. The library's members then pickle by that name,
    and not by the path. If the module is private, as `package._native` is, they have the package
    as their `__module__`, and the package should import them all.
    """
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        raise ImportError(f"load_as_module(): no module named {name!r} is being imported")
    package, _, last = name.rpartition(".")
    home = package if package and last.startswith("_") else name
    module = _wrap(_native.Library(path, None, _sites()), home, None, False, True)
    vars(module).update(__name__=name, __package__=package, __spec__=spec, __loader__=spec.loader)
    libraries[name] = sys.modules[name] = module


def _wrap(
    library: _native.Library,
    name: str,
    libtvm_ffi: str | os.PathLike[str] | None,
    hold_gil: bool,
    builtins: bool,
) -> Module:
    module = Module(name)
    members = library.members(module, hold_gil, builtins)
    members |= library.exceptions(module, LibraryExceptionType)
    vars(module).update(members, __file__=library.path, __all__=sorted(members))
    options = None if libtvm_ffi is None else os.path.abspath(libtvm_ffi), hold_gil, builtins
    vars(module).update(__dlbridge_library__=library, __dlbridge_options__=options)
    return module


def _restore(path: str, libtvm_ffi: str | None, hold_gil: bool, builtins: bool = False) -> Module:
    return load_module(path, libtvm_ffi=libtvm_ffi, hold_gil=hold_gil, builtins=builtins)


def _import(name: str) -> ModuleType:
    from importlib import import_module

    return import_module(name)


pickle_readers.update(
    imported=_import,
    module=_restore,
    module_with_builtins=lambda path, libtvm_ffi, hold_gil: _restore(
        path, libtvm_ffi, hold_gil, True
    ),
)


def has_builtins(module: Module) -> bool:
    """Whether the module was loaded with `builtins=True`."""
    return bool(module.__dlbridge_options__[-1])


def metadata(module: Module, name: str) -> str:
    """The JSON in which a C or C++ function describes its types, or nothing."""
    library: _native.Library = module.__dlbridge_library__
    return library.metadata(name)


def _sites() -> list[str]:
    """The directories that hold TVM's packages. Importing those would import torch too."""
    from importlib.util import find_spec

    sites = []
    for package in "tvm_ffi", "tvm":
        try:
            spec = find_spec(package)
        except (ImportError, ValueError):  # an import hook or a stand-in hides it
            continue
        if spec is not None:
            sites += [os.path.dirname(place) for place in spec.submodule_search_locations or ()]
    return sites
