"""What the process knows by name: global functions, loaded libraries and readers of pickles."""

from __future__ import annotations

from . import _native

# Importing `typing` would take longer than all the rest of the package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, TypeVar, overload

    _F = TypeVar("_F", bound=Callable[..., Any])

libraries: dict[tuple[str, bool, bool] | str, ModuleType] = {}
"""The loaded libraries: by path and options, or by the name under which they were imported."""

pickle_readers: dict[str, Callable[..., Any]] = {}
"""What makes each kind of pickled value that is not native.

The modules of those values write records with `_pickle`, so it cannot import them. They enter
their readers here as the package is imported, which leaves `_pickle` unloaded until it is needed.
"""

# mypy joins overloads to their function only from a block that holds nothing else.
if TYPE_CHECKING:

    @overload
    def register_global_func(name: str, f: _F, *, override: bool = False) -> _F: ...
    @overload
    def register_global_func(
        name: str, f: None = None, *, override: bool = False
    ) -> Callable[[_F], _F]: ...


def register_global_func(
    name: str, f: _F | None = None, *, override: bool = False
) -> _F | Callable[[_F], _F]:
    """Makes `f` known to the whole process as `name`, and returns it.

    Without `f` this is a decorator. A name that is taken is a ValueError, unless `override`.
    """
    if not isinstance(name, str):
        raise TypeError(f"the name of a global function must be a str, got {type(name).__name__}")

    def register(f: _F) -> _F:
        _native.set_global(name, f, override)
        return f

    return register if f is None else register(f)


def get_global_func(name: str) -> Callable[..., Any]:
    """The function registered as `name`. An unknown name is a ValueError."""
    function = _native.get_global(name)
    if function is None:
        raise _unknown(name)
    return function


def remove_global_func(name: str) -> None:
    """Unregisters `name`. An unknown name is a ValueError."""
    if not _native.remove_global(name):
        raise _unknown(name)


def _unknown(name: str) -> ValueError:
    return ValueError(f"no global function is named {name!r}")
