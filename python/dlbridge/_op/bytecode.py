"""A function's instructions, spelt alike in every version of Python as far as that is simple.

Names, constants, arithmetic, indexing and calls are. An instruction that is not known here keeps
its own spelling, so two functions that differ never come out the same.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from types import CodeType

Step = tuple[str, object]

_BOOKKEEPING = {
    "COPY_FREE_VARS",
    "EXTENDED_ARG",
    "MAKE_CELL",
    "NOP",
    "PRECALL",
    "PUSH_NULL",
    "RESUME",
}
_CONSTANTS = {"KW_NAMES", "LOAD_CONST", "RETURN_CONST"}
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_KW", "CALL_METHOD"}
_OPERATORS = {
    "BINARY_ADD": "+",
    "BINARY_FLOOR_DIVIDE": "//",
    "BINARY_MATRIX_MULTIPLY": "@",
    "BINARY_MODULO": "%",
    "BINARY_MULTIPLY": "*",
    "BINARY_POWER": "**",
    "BINARY_SUBSCR": "[]",
    "BINARY_SUBTRACT": "-",
    "BINARY_TRUE_DIVIDE": "/",
}


def steps_of(code: CodeType) -> Iterator[Step]:
    """The steps of `code`, with those of the functions inside it."""
    yield "parameters", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in _CONSTANTS:
            yield from _constant(code.co_consts[instruction.arg or 0])
            if name == "RETURN_CONST":
                yield "RETURN_VALUE", None
        elif name == "LOAD_SMALL_INT":
            yield from _constant(value)
        elif verbs := re.findall("(LOAD|STORE)_FAST", name):
            yield from zip(verbs, value if isinstance(value, tuple) else [value], strict=True)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            yield "attribute", value
        elif name == "BINARY_OP" or name in _OPERATORS:
            yield "operator", _OPERATORS.get(name, instruction.argrepr)
        elif name in _CALLS:
            yield "call", value
        elif name not in _BOOKKEEPING:
            yield name, value if isinstance(value, str | None) else instruction.arg


def _constant(value: object) -> Iterator[Step]:
    if isinstance(value, CodeType):
        yield from steps_of(value)
    else:
        yield "constant", sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
