"""How a stub describes tensors, without naming a framework or dlbridge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

ANY_TENSOR = "_AnyTensor"
"""Whatever a tensor parameter takes."""

COLUMN = "_SupportsArray | _SupportsDLPack"
"""What a `Vec` of numbers or text takes besides a sequence."""

FIRST = "_TensorT"
"""The class of the first tensor argument, if results come back as that."""

RESULT = "_ResultT"
"""The class of the tensors in a result. Each function puts what it knows in its place."""

NAMES = {ANY_TENSOR, FIRST, RESULT, "_SupportsArray", "_SupportsDLPack", "_SupportsExchange"}

# A word with a dot is a name to import.
DEFINITIONS = f'''\
@typing.type_check_only
class _SupportsDLPack(typing.Protocol):
    def __dlpack__(self, *args: typing.Any, **kwargs: typing.Any) -> typing.Any: ...

@typing.type_check_only
class _SupportsExchange(typing.Protocol):
    @builtins.property
    def __dlpack_c_exchange_api__(self) -> typing.Any: ...

@typing.type_check_only
class _SupportsArray(typing.Protocol):
    def __array__(self, *args: typing.Any, **kwargs: typing.Any) -> typing.Any: ...

{ANY_TENSOR}: typing.TypeAlias = (
    _SupportsDLPack | _SupportsExchange | _SupportsArray
    | typing_extensions.Buffer | typing_extensions.CapsuleType
)
{FIRST} = typing_extensions.TypeVar("{FIRST}", bound=_SupportsDLPack, default=typing.Any)
{RESULT} = typing_extensions.TypeVar("{RESULT}", default=typing.Any)'''

# Their tensors are read in order, before the function runs.
_CONTAINERS = "optional", "list", "tuple", "dict"
_MAY_BE_TENSORS = "tensor", "any", "Array", "List", "Map", "Dict"


def with_first_marked(hints: Sequence[Any]) -> list[Any] | None:
    """`hints` with the kind `first tensor` for the tensor whose class the results take.

    It is None if there is no such tensor, or if one may hide in an earlier value.
    """
    for index, hint in enumerate(hints):
        kind, *parts = hint
        if kind == "tensor":
            marked = ["first tensor", *parts]
        elif not _may_hold_tensors(hint):
            continue
        elif kind in _CONTAINERS and (inner := with_first_marked(parts)):
            marked = [kind, *inner]
        else:
            return None
        return [*hints[:index], marked, *hints[index + 1 :]]
    return None


def _may_hold_tensors(hint: Sequence[Any]) -> bool:
    # A derived type without its definition was defined by an earlier hint, which held none.
    parts = (part for part in hint[1:] if not isinstance(part, (str, bool)))
    return hint[0] in _MAY_BE_TENSORS or any(map(_may_hold_tensors, parts))
