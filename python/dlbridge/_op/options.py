"""The keyword options of `dlbridge.op`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from .. import _native
from .arguments import type_name

_SAVES = "both", "inputs", "output", "none"


class Options(NamedTuple):
    """Each option in one plain spelling, so that equal options compare and pickle alike."""

    saves: str = "both"
    batched: bool = False
    mutates: tuple[int, ...] = ()
    """In ascending order."""
    autocast: str | None = None
    """The name of a dtype."""

    @classmethod
    def checked(cls, saves: object, batched: object, mutates: object, autocast: object) -> Options:
        if not (isinstance(saves, str) and saves in _SAVES):
            error = ValueError if isinstance(saves, str) else TypeError
            raise error(f"op(): argument 'saves' must be one of {_SAVES}, got {saves!r}")
        if not isinstance(batched, bool):
            raise TypeError(f"op(): argument 'batched' must be a bool, got {type_name(batched)}")
        return cls(str.__str__(saves), batched, _positions(mutates), _floating_dtype(autocast))

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if value != defaults[name]}


def _positions(mutates: Any) -> tuple[int, ...]:
    subject = "op(): argument 'mutates'"
    try:
        given = list(mutates)
        positions = sorted(map(operator.index, given))
    except TypeError:
        given = [False]
    if any(isinstance(it, bool) for it in given):
        raise TypeError(f"{subject} must hold positions of inputs, such as (0,), got {mutates!r}")
    if positions and positions[0] < 0:
        raise ValueError(f"{subject} must count inputs from 0, got {positions[0]}")
    if len(set(positions)) < len(positions):
        raise ValueError(f"{subject} must name each input once, got {given}")
    return tuple(positions)


def _floating_dtype(autocast: Any) -> str | None:
    if autocast is None:
        return None
    wanted = "op(): argument 'autocast' must be a floating dtype, such as 'float32', or None"
    try:
        name = str(_native.DataType(autocast))
    except (TypeError, ValueError):
        raise TypeError(f"{wanted}, got {autocast!r}") from None
    if "float" not in name:
        raise ValueError(f"{wanted}, got {name}")
    return name
