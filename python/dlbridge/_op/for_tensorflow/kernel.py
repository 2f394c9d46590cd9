"""Runs an op's kernel, at once or from a graph.

`tf.numpy_function` numbers its functions in the order of their use, so a SavedModel would call
whichever has its number in the next process. Every op has one fixed token instead, and a record
in the graph says which op is meant.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from ... import _native
from ..arguments import Attributes
from ..definition import Definition, Inputs, alive, spec_of
from ..fingerprint import fingerprint

# TensorFlow quotes this in a process that has not registered it.
_TOKEN = "dlbridge.op (define the model's ops, and call one on a TensorFlow tensor first)"

# For good, as TensorFlow keeps the gradient function of each.
_traced: dict[str, Definition] = {}


def run(op: Definition, inputs: Inputs, attributes: Attributes) -> list[Any]:
    """The results for eager tensors or NumPy arrays, in their kind."""
    arrays = [
        np.array(x, order="C") if index in op.mutates else np.asarray(x)
        for index, x in enumerate(inputs)
    ]
    specs, _ = op.output_specs([spec_of(x) for x in arrays], attributes)
    # Unlike NumPy's, these are aligned so that TensorFlow takes them over without a copy.
    outputs = [_native.op_output(spec.dtype, spec.shape) for spec in specs]
    op.kernel(*arrays, *outputs, len(arrays), **attributes)
    like = inputs[0] if tf.is_tensor(inputs[0]) else arrays[0]
    return [_native.op_result(y, like) for y in (*(arrays[at] for at in op.mutates), *outputs)]


def add_to_graph(
    op: Definition, inputs: Inputs, attributes: Attributes, dtypes: Sequence[Any]
) -> Any:
    _traced[op.token] = op
    record = tf.constant(json.dumps([op.__name__, op.token, _forward_pass(op), attributes]))
    return tf.raw_ops.PyFuncStateless(
        input=[record, *inputs], token=_TOKEN, Tout=dtypes, name="dlbridge_op"
    )


def _run_recorded(record: bytes, *inputs: Any) -> list[Any]:
    op, attributes = _recorded(record)
    try:
        return run(op, inputs, attributes)
    except Exception as error:
        op.sign(error, inputs)
        raise


@lru_cache(maxsize=1024)
def _recorded(record: bytes) -> tuple[Definition, Attributes]:
    name, token, forward_pass, attributes = json.loads(record)
    if token in _traced:
        return _traced[token], attributes
    for reference in alive.valuerefs():
        op = reference()
        if isinstance(op, Definition) and op.__name__ == name and _forward_pass(op) == forward_pass:
            return op, attributes
    raise LookupError(
        f"{name}(): this graph calls an op that this process has not defined. Define it with the "
        "same exported function, `mutates` and `out`; that `out` must read no mutable object"
    )


def _forward_pass(op: Definition) -> list[object]:
    """What tells an op's results in any process. A saved graph has its own gradients."""
    digest, is_complete = fingerprint(op.parts[1])
    return [op.identity.hex(), list(op.mutates), digest if is_complete else op.token]


script_ops._py_funcs._funcs[_TOKEN] = _run_recorded
