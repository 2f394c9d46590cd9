"""Ops in pickles. `out` and `backward` are usually lambdas, so they travel by value."""

from __future__ import annotations

import io
import pickle
from typing import Any

from .. import _pickle
from .definition import Op, alive


def reduce(op: Op) -> _pickle.Reduced:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if not isinstance(value, Op):
                return super().reducer_override(value)
            # The parts follow the op, since its `backward` may refer to it.
            backward = value.backward and value.backward.function
            return *_pickle.record("blank op"), (value.fn, value.out.function, backward)

    parts = io.BytesIO()
    Pickler(parts, protocol=4).dump(op)
    return _pickle.record("op", op.token, parts.getvalue())


def restore(token: str, parts: bytes) -> Op:
    """A worker gets one op with every task. It makes and registers it once."""
    return alive.get(token) or alive.setdefault(token, pickle.loads(parts))


def blank() -> Op:
    return Op.__new__(Op)
