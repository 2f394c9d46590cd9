"""What ops share in JAX, TensorFlow and MLX, whose tensors are values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._py_func import Spec
from .definition import Definition, Inputs

_HALVES = "float16", "bfloat16"


def autocast(
    op: Definition, inputs: Inputs, describe: Callable[[Any], Spec], cast: Callable[[Any, str], Any]
) -> Inputs:
    """These frameworks have no autocast mode. An input of half precision is the sign of one."""
    wanted = op.options.autocast
    if wanted is None:
        return inputs
    dtypes = [str(describe(x).dtype) for x in inputs]
    if not any(dtype in _HALVES for dtype in dtypes):
        return inputs
    return [
        cast(x, wanted) if dtype in (*_HALVES, "float32") and index not in op.mutates else x
        for index, (x, dtype) in enumerate(zip(inputs, dtypes, strict=True))
    ]


def result_specs(op: Definition, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> list[Spec]:
    """A call's results are the new value of each mutated input, and then the outputs."""
    return [*(inputs[index] for index in op.mutates), *outputs]


def returned(op: Definition, results: Inputs, single: bool) -> Any:
    """The results as the caller gets them. `single` says whether `out` gave no tuple."""
    alone = len(results) == 1 if op.mutates else single
    return results[0] if alone else tuple(results)
