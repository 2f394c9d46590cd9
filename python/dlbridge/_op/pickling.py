"""Ops in pickles. `out` and `backward` are usually lambdas, so they travel by value."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import _pickle
from .definition import Definition, alive


def reduce(value: Definition, maker: Callable[..., Any]) -> _pickle.Reduced:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        # One pickler sees all the ops that this one uses, since a `backward` may use its own.
        def reducer_override(self, part: object) -> Any:
            if not isinstance(part, Definition):
                return super().reducer_override(part)
            options = part.options.given()
            return partial(maker, **options) if options else maker, part.parts

    definition = io.BytesIO()
    Pickler(definition, protocol=4).dump(value)
    return _pickle.record("op", value.token, definition.getvalue())


def restore(token: str, definition: bytes) -> Callable[..., Any]:
    """A worker gets an op with every task. While it has one, it does not register another."""
    op: Callable[..., Any] = alive.get(token) or alive.setdefault(token, pickle.loads(definition))
    return op
