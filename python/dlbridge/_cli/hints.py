"""Python's annotations for the hints that describe Rust's types."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any

from .. import _native
from . import tensor_types
from .tensor_types import RESULT

Hint = Sequence[Any]
"""A kind and its parts, such as `("list", ("int",))`."""

ANY: Hint = ("any",)

_KINDS = _native.hint_kinds()
# The annotations of results, parameters and a loaded library's results. A word with a dot is a
# name to import, and braces stand for the parts.
_GIVEN, _TAKEN, _ERASED = (
    {kind: forms[role] for kind, _, forms in _KINDS if forms[role]} for role in range(3)
)
_TVM_KINDS = {name: kind for kind, tvm_names, _ in _KINDS for name in tvm_names}
_RESULT = re.compile(rf"\b{RESULT}\b")
_DOTTED = re.compile(r"([a-z_]+(?:\.abc)?)\.(\w+)")
_ITEM = '_ItemT_co = typing_extensions.TypeVar("_ItemT_co", covariant=True)'
_ITERATORS = {
    "iterator": ("Iterator", "def close"),
    "async_iterator": ("AsyncIterator", "async def aclose"),
}
_CLOSABLE = """\
@typing.type_check_only
class _Closable{0}(collections.abc.{0}[_ItemT_co], typing.Protocol[_ItemT_co]):
    {1}(self) -> None: ..."""


class Annotator:
    """Writes the annotations of one stub, and gathers the imports and definitions they need."""

    def __init__(self, members: Collection[str], classes: Collection[str], erased: bool) -> None:
        self._members, self._classes = members, classes
        self._given = _ERASED if erased else _GIVEN
        self._imports: dict[str, set[str]] = {}
        self._names: dict[tuple[str, bool], str] = {}
        self._definitions: list[str] = []
        self._modules: set[str] = set()
        self._generic: set[str] = set()
        self._has_tensors = False

    def name(self, text: str) -> str:
        """`text` with its dotted names imported, in a way that no member of the module hides."""

        def imported(match: re.Match[str]) -> str:
            module, name = match.groups()
            is_hidden = name in self._members
            if is_hidden or module != "builtins":
                spelled = f"{name} as _{name}" if is_hidden else name
                self._imports.setdefault(module, set()).add(spelled)
            return f"_{name}" if is_hidden else name

        return _DOTTED.sub(imported, text)

    def foreign(self, path: str) -> str:
        """A class of another package, which may have no types."""
        module, _, name = path.rpartition(".")
        is_hidden = module.partition(".")[0] in self._members
        alias = f"_{module.replace('.', '_')}" if is_hidden else module
        self._modules.add(f"{module} as {alias}" if is_hidden else module)
        return f"{alias}.{name}"

    def imports(self) -> list[str]:
        untyped = "# type: ignore[import-not-found, import-untyped, unused-ignore]"
        return [f"import {module}  {untyped}" for module in sorted(self._modules)] + [
            f"from {module} import {', '.join(sorted(names))}"
            for module, names in sorted(self._imports.items())
        ]

    def definitions(self) -> list[str]:
        return self._definitions

    def annotation(self, hint: Hint, taken: bool) -> str:
        """The type of a parameter if `taken`, or else of a result, with RESULT for tensors."""
        forms = _TAKEN if taken else self._given
        match list(hint):
            case ["tensor" | "first tensor" as kind, *about]:
                self._define_tensor_types()
                if not taken:
                    return RESULT
                words = about[0] if about else "tensor"
                name = tensor_types.parameter_type(kind, words)
                return f"{self.name('typing.Annotated')}[{name}, {json.dumps(words)}]"
            case ["list", element] if taken and tensor_types.may_be_column(element):
                self._define_tensor_types()
                sequence = self.name(forms["list"]).format(self.annotation(element, taken))
                return f"{sequence} | {tensor_types.COLUMN}"
            case ["class", name] if name in self._classes:
                return str(name)
            case ["choice", *names]:
                literal = f"{self.name('typing.Literal')}[{', '.join(map(_quoted, names))}]"
                return f"{literal} | {self.name('enum.Enum')}" if taken else literal
            case ["union", *parts]:
                return " | ".join(self.annotation(part, taken) for part in parts)
            case ["named", path, *definition]:
                if (path, taken) not in self._names:
                    self._define(path, taken, *definition)
                name = self._names[path, taken]
                return f"{name}[{RESULT}]" if name in self._generic else name
            case ["self"]:
                return self.name("typing_extensions.Self")
            case [("iterator" | "async_iterator") as kind, item] if not taken:
                for text in map(self.name, [_ITEM, _CLOSABLE.format(*_ITERATORS[kind])]):
                    if text not in self._definitions:
                        self._definitions.append(text)
                return f"_Closable{_ITERATORS[kind][0]}[{self.annotation(item, taken)}]"
            case ["dict", key, value] if taken:
                # A Mapping's keys must be of just the stated type, which a wide one seldom is.
                is_exact = key[0] in ("str", "int", "bool")
                key = self.annotation(key if is_exact else ANY, False)
                return self.name(forms["dict"]).format(key, self.annotation(value, True))
            case [kind, *parts] if kind in forms:
                form = self.name(forms[kind])
                parts = [self.annotation(part, taken) for part in parts] if "{" in form else []
                return form.format(*parts, all=", ".join(parts))
        return self.name("typing.Any")

    def of_class(self, annotation: str, tensors: str | None = None) -> str:
        """The annotation of a result, with `tensors` or else Any as the class of its tensors."""
        return _RESULT.sub(lambda _: tensors or self.name("typing.Any"), annotation)

    def _define_tensor_types(self) -> None:
        if not self._has_tensors:
            self._has_tensors = True
            self._definitions.insert(0, self.name(tensor_types.DEFINITIONS))

    def _define(self, path: str, taken: bool, doc: str = "", body: Hint = ANY) -> None:
        if body[0] in ("tagged", "untagged"):
            body = _as_union(path, body)
        is_record = body[0] in ("record", "tag") and (taken or self._given is not _ERASED)
        fields = [Field(*field[1:]) for field in body[1:]] if is_record else []
        is_plain = all(field.is_identifier for field in fields)
        # Only a class can say that it is missing at run time; anything else must be private.
        is_public = is_record and is_plain and not taken
        name = self._unused(("" if is_public else "_") + short_name(path) + "Like" * taken)
        self._names[path, taken] = name
        fields = [replace(it, annotation=self.annotation(it.hint, taken)) for it in fields]
        if not is_record:
            self._alias(name, self.annotation(body, taken))
        elif taken and is_plain and body[0] == "record":
            self._typed_dict(f"{name}Dict", doc, fields, taken)
            self._protocol(f"{name}Object", fields)
            self._alias(name, f"{name}Dict | {name}Object")
        else:
            self._typed_dict(name, doc, fields, taken)

    def _unused(self, name: str) -> str:
        reserved = _DOTTED.findall(" ".join([*_TAKEN.values(), *_GIVEN.values()]))
        used = {*self._members, *self._names.values(), *(name for _, name in reserved)}
        used |= {"Enum", "Literal", "NotRequired", "Protocol", "ReadOnly", "TypeAlias", "TypedDict"}
        used |= {*tensor_types.NAMES, "Buffer", "CapsuleType", "Generic", "TypeVar"}
        used |= {"Self", "_ClosableAsyncIterator", "_ClosableIterator", "_ItemT_co"}
        while name in used:
            name += "_"
        return name

    def _alias(self, name: str, annotation: str) -> None:
        if _RESULT.search(annotation):
            self._generic.add(name)
        self._definitions.append(f"{name}: {self.name('typing.TypeAlias')} = {annotation}")

    def _typed_dict(self, name: str, doc: str, fields: list[Field], taken: bool) -> None:
        def item(field: Field) -> str:
            if not taken:
                return field.annotation
            text = field.annotation
            if field.has_default or field.hint[0] == "optional":
                text = f"{self.name('typing_extensions.NotRequired')}[{text}]"
            return f"{self.name('typing_extensions.ReadOnly')}[{text}]"

        base = self.name("typing_extensions.TypedDict")
        if all(field.is_identifier for field in fields):
            lines = [f"{field.name}: {item(field)}" for field in fields]
            if any(map(_RESULT.search, lines)):
                self._generic.add(name)
                base += f", {self.name('typing.Generic')}[{RESULT}]"
            self._class(f"{name}({base})", [*docstring(doc), *lines])
        else:
            items = ", ".join(f"{_quoted(field.name)}: {item(field)}" for field in fields)
            # This form cannot be generic.
            self._definitions.append(f'{name} = {base}("{name}", {{{self.of_class(items)}}})')

    def _protocol(self, name: str, fields: list[Field]) -> None:
        lines = [
            f"@{self.name('builtins.property')}\ndef {field.name}(self) -> {field.annotation}: ..."
            for field in fields
        ]
        self._class(f"{name}({self.name('typing.Protocol')})", lines)

    def _class(self, header: str, lines: list[str]) -> None:
        body = indent("\n".join(lines), "    ")
        self._definitions.append(f"@{self.name('typing.type_check_only')}\nclass {header}:\n{body}")


@dataclass(frozen=True)
class Field:
    name: str
    hint: Hint
    has_default: bool
    annotation: str = ""

    @property
    def is_identifier(self) -> bool:
        return self.name.isidentifier() and not keyword.iskeyword(self.name)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_union(path: str, enum: Hint) -> Hint:
    """An enum with fields as a union, in which each dict has a type with a name of its own."""
    kind, *variants = enum
    names = [variant for variant in variants if isinstance(variant, str)]
    parts: list[Hint] = [("choice", *names)] if names else []
    for index, (_, name, fields, _) in enumerate(it for it in variants if not isinstance(it, str)):
        title = short_name(path) + "".join(map(str.capitalize, re.findall(r"[^\W_]+", name)))
        if fields[0] == "record":
            fields = ("named", f"{title}<{path}, {index}>", "", fields)
        if kind == "tagged":
            tag = ("tag", ("field", name, fields, False))
            fields = ("named", f"{title}Variant<{path}, {index}>", "", tag)
        parts.append(fields)
    return ("union", *parts)


def as_field(hint: Hint) -> Hint:
    """`hint` for an exception's field, which is made without Python and has only plain values."""
    kind, *parts = hint
    if kind == "named":
        parts[0] += "<field>"
    plain = {"path": "str", "duration": "float", "set": "list"}.get(kind, kind)
    return (plain, *(it if isinstance(it, (str, bool)) else as_field(it) for it in parts))


def field_names(hint: Hint) -> Iterator[str]:
    """The fields of the records in `hint`, which can hide a type's name as members can."""
    if hint[0] == "field":
        yield hint[1]
    for part in hint[1:]:
        if not isinstance(part, (str, bool)):
            yield from field_names(part)


def short_name(path: str) -> str:
    """`Pair` for `solver::Pair<f32>`."""
    return path.partition("<")[0].rpartition("::")[2]


def docstring(doc: str | None) -> list[str]:
    """`doc` as the one string literal of a list, or else no literal."""
    if not doc or not doc.strip():
        return []
    text = re.sub(r'\\|"(?="|\Z)', r"\\\g<0>", doc.strip())
    return [f'"""{text}\n"""' if "\n" in text else f'"""{text}"""']


def plainly(hint: Hint) -> str:
    """A type in few words, for people to read."""
    match list(hint):
        case ["tensor", *about]:
            return str(about[0]) if about else "tensor"
        case ["named" | "class", path, *_]:
            return short_name(path)
        case ["dtype" | "device" as kind]:
            return str(kind)
        case [kind, *parts] if kind in _GIVEN:
            parts = [plainly(part) for part in parts]
            return _DOTTED.sub(r"\2", _GIVEN[kind]).format(*parts, all=", ".join(parts))
    return "Any"


def of_metadata(metadata: str) -> Hint | None:
    """The hint of a function that has TVM FFI's metadata, unless that says nothing usable."""

    def convert(node: dict[str, Any]) -> Hint:
        kind, parts = _TVM_KINDS.get(node["type"], "any"), node.get("args", [])
        form = _GIVEN.get(kind, "")
        if "{" not in form:
            return (kind,)
        fits = bool(parts) if "{all}" in form else len(parts) == form.count("{")
        return (kind, *map(convert, parts)) if fits else ANY

    try:
        schema = json.loads(json.loads(metadata)["type_schema"])
        # Older releases list the result and then the parameters; newer ones name the two.
        named = schema.get("named_args")
        parts = [named["return"][0], *named["params"]] if named else schema["args"]
        return ("function", *map(convert, parts)) if parts else None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
