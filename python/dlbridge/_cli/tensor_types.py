"""How a stub describes tensors, without naming a framework or dlbridge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

ANY_TENSOR = "_AnyTensor"
"""Whatever a tensor parameter takes."""

COLUMN = "_SupportsArray | _SupportsDLPack"
"""What a `Vec` of numbers or text takes besides a sequence."""

CONVERTIBLE = "_Convertible"
"""Whatever a `Converted` takes."""

FIRST = "_TensorT"
"""The class of the first tensor argument, if results come back as that."""

RESULT = "_ResultT"
"""The class of the tensors in a result. Each function puts what it knows in its place."""

NAMES = {ANY_TENSOR, CONVERTIBLE, FIRST, RESULT}
NAMES |= {f"_Supports{it}" for it in ("Array", "ArrayInterface", "DLPack", "Exchange")}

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

@typing.type_check_only
class _SupportsArrayInterface(typing.Protocol):
    @builtins.property
    def __array_interface__(self) -> typing.Any: ...

{ANY_TENSOR}: typing.TypeAlias = (
    _SupportsDLPack | _SupportsExchange | _SupportsArray | _SupportsArrayInterface
    | typing_extensions.Buffer | typing_extensions.CapsuleType
)
{CONVERTIBLE}: typing.TypeAlias = (
    {ANY_TENSOR} | builtins.complex | builtins.range
    | builtins.list[typing.Any] | builtins.tuple[typing.Any, ...]
)
{FIRST} = typing_extensions.TypeVar("{FIRST}", bound=_SupportsDLPack, default=typing.Any)
{RESULT} = typing_extensions.TypeVar("{RESULT}", default=typing.Any)'''

# Their tensors are read in order, before the function runs.
_CONTAINERS = "optional", "list", "tuple", "dict"
_MAY_BE_TENSORS = "tensor", "any", "Array", "List", "Map", "Dict"


def parameter_type(kind: str, words: str) -> str:
    """The type of a tensor parameter, given the kind and the words of its hint."""
    if kind == "first tensor":
        return FIRST
    # Every release starts the words of a `Converted` so.
    return CONVERTIBLE if words.startswith("converted to ") else ANY_TENSOR


def may_be_column(element: Sequence[Any]) -> bool:
    """Whether a 1-d tensor or a column can stand for a list of such elements."""
    kind = element[1][0] if element[0] == "optional" else element[0]
    return kind in ("bool", "int", "float", "str", "bytes")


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
