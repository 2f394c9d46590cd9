"""`dlbridge stubs` and `dlbridge inspect`: a module's members, for type checkers and for people."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from inspect import Parameter, Signature
from pathlib import Path
from textwrap import indent
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from .. import Module, _module, _native
from . import hints, tensor_types
from .hints import ANY, Annotator, Hint

HEADER = "# Written by `dlbridge stubs`, which will write over it while this line stays."

_UNKNOWN = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)
_CAN_BE_SUBCLASSED = 1 << 10
# Every class has these, with types that a stub must not contradict.
_INHERITED = {
    f"__{name}__" for name in ["eq", "ne", "hash", "repr", "str", "getattribute", "reduce_ex"]
}


@dataclass
class Routine:
    """A function or a method, with a hint as each annotation. A receiver is not in `signature`."""

    name: str
    signature: Signature
    doc: str | None
    receiver: str | None = None
    decorator: str | None = None
    tensor_class: str | None = None

    def as_written(self) -> tuple[str, Routine]:
        """The word before its `def`, if any, and the routine with the result that follows it."""
        kind, *parts = self.signature.return_annotation
        if kind != "coroutine":
            return "", self
        return "async ", replace(self, signature=self.signature.replace(return_annotation=parts[0]))


@dataclass
class Class:
    name: str
    runtime: type
    routines: list[Routine] = field(default_factory=list)
    attributes: dict[str, Hint] = field(default_factory=dict)


@dataclass
class Constant:
    name: str
    value: object


def _signature(function: Callable[..., Any], metadata: str = "", skip: int = 0) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters, skip = list(_UNKNOWN.parameters.values()), 0
    if foreign := hints.of_metadata(metadata):
        parameters = [
            Parameter(f"arg{n}", Parameter.POSITIONAL_ONLY) for n in range(len(foreign) - 2)
        ]
    _, result, *taken = foreign or _native.hints_of(function) or (None, ANY)

    def annotated(parameter: Parameter, hint: Hint | None) -> Parameter:
        is_rest = parameter.kind is Parameter.VAR_POSITIONAL and hint and hint[0] == "list"
        return parameter.replace(annotation=hint[1] if hint and is_rest else hint or ANY)

    taken = taken or [None] * len(parameters)
    parameters = list(map(annotated, parameters, taken))
    has_receiver = skip and parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL
    return Signature(parameters[1:] if has_receiver else parameters, return_annotation=result)


def _routines(cls: type, name: str, member: Any) -> Iterator[Routine]:
    """What stands in a stub for one attribute of a class."""

    def routine(function: Any, receiver: str | None, decorator: str | None, skip: int) -> Routine:
        doc = None if type(function).__name__ == "wrapper_descriptor" else function.__doc__
        signature = _signature(function, skip=skip)
        return Routine(name, signature, doc, receiver, decorator, _native.tensor_class_of(function))

    has_subclasses = "_dlbridge_rebuild" in vars(cls)
    if name == "__new__" and has_subclasses:
        new = routine(member, "cls", None, 0)  # It takes whatever a subclass's `__init__` does.
        # With `Any` as its result, a type checker may take every instance for `Any`.
        yield replace(new, signature=new.signature.replace(return_annotation=("self",)))
    elif name == "__new__":
        constructor = vars(cls).get("_dlbridge_new", cls)
        signature = _signature(constructor).replace(return_annotation=("class", cls.__name__))
        yield Routine(name, signature, None if constructor is cls else constructor.__doc__, "cls")
    elif name == "__init__" and has_subclasses:
        signature = _signature(vars(cls)["_dlbridge_new"]).replace(return_annotation=("none",))
        yield Routine(name, signature, None, "self")
    elif name == "__setstate__" and "_dlbridge_setstate" in vars(cls):
        inner = routine(vars(cls)["_dlbridge_setstate"], "self", None, 1)
        taken = [it.replace(kind=it.POSITIONAL_ONLY) for it in inner.signature.parameters.values()]
        yield replace(inner, signature=inner.signature.replace(parameters=taken))
    elif isinstance(member, property):
        yield routine(member.fget, "self", "builtins.property", 1)
        if member.fset is not None:
            setter = routine(member.fset, "self", f"{name}.setter", 1)
            yield replace(setter, signature=setter.signature.replace(return_annotation=("none",)))
    elif isinstance(member, staticmethod):
        yield routine(member.__func__, None, "builtins.staticmethod", 0)
    elif isinstance(member, (classmethod, ClassMethodDescriptorType)):
        yield routine(getattr(cls, name), "cls", "builtins.classmethod", 0)
    elif callable(member) and hasattr(member, "__get__"):
        yield routine(member, "self", None, 1)


def _exception(name: str, cls: type, fields: dict[str, Hint]) -> Class:
    """A class that `#[dlbridge::exception]` declares."""
    fields = {key: hints.as_field(hint) for key, hint in fields.items()}
    parameters = [Parameter("args", Parameter.VAR_POSITIONAL, annotation=("opaque",))]
    parameters += [
        Parameter(key, Parameter.KEYWORD_ONLY, default=..., annotation=hint)
        for key, hint in fields.items()
    ]
    init = Routine("__init__", Signature(parameters, return_annotation=("none",)), None, "self")
    # A field that hides an attribute of a base is None on the class.
    attributes = {key: ("optional", it) if hasattr(cls, key) else it for key, it in fields.items()}
    return Class(name, cls, [init], attributes)


def _class(name: str, cls: type) -> Class:
    if "_dlbridge_fields" in vars(cls):
        return _exception(name, cls, vars(cls)["_dlbridge_fields"])
    described = Class(name, cls)
    # A class with a Python base has its members from its first base.
    cls = vars(cls).get("_dlbridge_native", cls)
    for key, member in vars(cls).items():
        is_special = key.startswith("__") and key.endswith("__")
        if key in _INHERITED or keyword.iskeyword(key) or (key.startswith("_") and not is_special):
            continue
        routines = list(_routines(cls, key, member))
        described.routines += routines
        described.attributes |= {} if routines or is_special else {key: ANY}
    described.routines.sort(key=lambda routine: routine.name != "__new__")
    return described


def _members(module: ModuleType) -> Iterator[Routine | Class | Constant]:
    public = [name for name in vars(module) if not name.startswith("_")]
    for name in getattr(module, "__all__", public):
        member = getattr(module, name)
        if not name.isidentifier() or keyword.iskeyword(name):
            continue
        if isinstance(member, type):
            yield _class(name, member)
        elif inspect.isroutine(member):
            metadata = _module.metadata(module, name) if isinstance(module, Module) else ""
            signature, tensor_class = _signature(member, metadata), _native.tensor_class_of(member)
            yield Routine(name, signature, member.__doc__, tensor_class=tensor_class)
        else:
            yield Constant(name, member)


class _Text(str):
    """Shows in a signature as it is."""

    def __repr__(self) -> str:
        return self


def _spell(routine: Routine, annotate: Callable[[Hint, bool], str]) -> str:
    def spelled(parameter: Parameter) -> Parameter:
        default = parameter.default
        is_literal = default is None or isinstance(default, (bool, int, float, str, bytes))
        return parameter.replace(
            annotation=_Text(annotate(parameter.annotation, True)),
            default=default if is_literal or default is Parameter.empty else _Text("..."),
        )

    parameters = [spelled(parameter) for parameter in routine.signature.parameters.values()]
    result = _Text(annotate(routine.signature.return_annotation, False))
    text = str(Signature(parameters, return_annotation=result))
    if receiver := routine.receiver:
        receiver += "_" * (receiver in routine.signature.parameters)
        text = f"({receiver}{', ' if parameters else ''}{text[1:]}"
    return routine.name + text


def _overloads(routine: Routine, types: Annotator) -> list[str]:
    """The routine's signature, or two if its result has the class of its first tensor."""

    def spell(routine: Routine, tensors: str | None) -> str:
        return types.of_class(_spell(routine, types.annotation), tensors)

    general = spell(routine, None)
    if general == _spell(routine, types.annotation):
        return [general]
    if path := routine.tensor_class:
        if path.startswith("dlbridge."):
            return [general]
        shape_and_dtype = types.name("[typing.Any, typing.Any]") * (path == "numpy.ndarray")
        return [spell(routine, types.foreign(path) + shape_and_dtype)]
    parameters = routine.signature.parameters.values()
    marked = tensor_types.with_first_marked([parameter.annotation for parameter in parameters])
    if marked is None:
        return [general]
    retyped = [it.replace(annotation=hint) for it, hint in zip(parameters, marked, strict=True)]
    exact = replace(routine, signature=routine.signature.replace(parameters=retyped))
    # The general one is for buffers and the like, which get a `dlbridge.Tensor`.
    return [spell(exact, tensor_types.FIRST), general]


def _base(base: type, types: Annotator) -> str | None:
    """The name of a base that is not in the module, unless the stub leaves it out."""
    module, name = base.__module__, base.__name__
    if module == "builtins":
        return None if base is object else types.name(f"builtins.{name}")
    is_importable = getattr(sys.modules.get(module), name, None) is base
    return types.foreign(f"{module}.{name}") if is_importable and module != "dlbridge" else None


def stub_of(module: ModuleType) -> str:
    """The text of a `.pyi` file."""
    members = list(_members(module))
    classes = [member for member in members if isinstance(member, Class)]
    routines = [member for member in members if isinstance(member, Routine)]
    routines += [routine for cls in classes for routine in cls.routines]
    names = {member.name for member in [*members, *routines]}
    names.update(name for cls in classes for name in cls.attributes)
    for routine in routines:
        taken = [parameter.annotation for parameter in routine.signature.parameters.values()]
        names.update(hints.field_names(("function", routine.signature.return_annotation, *taken)))
    for cls in classes:
        names.update(hints.field_names(("tuple", *cls.attributes.values())))
    erased = isinstance(module, Module) and not _module.has_builtins(module)
    types = Annotator(names, [cls.name for cls in classes], erased)

    def write_routine(routine: Routine) -> str:
        qualifier, routine = routine.as_written()
        decorator = routine.decorator or ""
        decorator = types.name(decorator) if decorator.startswith("builtins.") else decorator
        body = [f"\n{indent(doc, '    ')}" for doc in hints.docstring(routine.doc)] or [" ..."]
        first, *others = _overloads(routine, types)
        decorators = [types.name("typing.overload") if others else "", decorator]
        start = "".join(f"@{it}\n" for it in decorators if it) + f"{qualifier}def "
        return "\n".join([f"{start}{first}:{body[0]}", *(f"{start}{it}: ..." for it in others)])

    def write_class(cls: Class) -> str:
        known = {other.runtime: other.name for other in classes}
        shown = cls.runtime.__bases__["_dlbridge_native" in vars(cls.runtime) :]
        named = (known.get(base) or _base(base, types) for base in shown)
        bases = list(filter(None, named))
        lines = hints.docstring(cls.runtime.__doc__)
        for name, hint in cls.attributes.items():
            lines.append(f"{name}: {types.of_class(types.annotation(hint, False))}")
        lines += map(write_routine, cls.routines)
        mark = ""
        if not cls.runtime.__flags__ & _CAN_BE_SUBCLASSED:
            mark = f"@{types.name('typing.final')}\n"
        elif "_dlbridge_rebuild" in vars(cls.runtime):
            mark = f"@{types.name('typing_extensions.disjoint_base')}\n"
        header = f"{cls.name}({', '.join(bases)})" if bases else cls.name
        return f"{mark}class {header}:\n" + indent("\n".join(lines or ["..."]), "    ")

    def write(member: Routine | Class | Constant) -> str:
        if isinstance(member, Constant):
            is_plain = type(member.value) in (bool, int, float, str, bytes)
            hint = (type(member.value).__name__,) if is_plain else ANY
            return f"{member.name}: {types.annotation(hint, False)}"
        return write_class(member) if isinstance(member, Class) else write_routine(member)

    written = [write(member) for member in members]
    listed = "".join(f'    "{member.name}",\n' for member in members)
    exported = [f"__all__ = [\n{listed}]"] if hasattr(module, "__all__") else []
    # A Rust class cannot name its base's type arguments, or match its overloads.
    has_base = any("_dlbridge_native" in vars(cls.runtime) for cls in classes)
    leniency = ['# mypy: disable-error-code="override, type-arg"'] * has_base
    top = "\n".join([HEADER, *leniency, *hints.docstring(vars(module).get("__doc__"))])
    blocks = [top, "\n".join(types.imports()), *exported, *types.definitions(), *written]
    return "\n\n".join(filter(None, blocks)) + "\n"


def save(text: str, path: Path) -> None:
    """Writes a stub, unless that would lose one that somebody wrote by hand."""
    if path.exists() and not path.read_bytes().startswith(HEADER.encode()):
        raise FileExistsError(f"{path} was not written by this command; remove it, or use --output")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def listing_of(module: ModuleType) -> str:
    """Each function and class, with the first line of its documentation."""

    def summary(doc: str | None) -> list[str]:
        return [f"    {line}" for line in (doc or "").strip().splitlines()[:1]]

    def entry(routine: Routine) -> list[str]:
        prefix = f"{routine.decorator.rpartition('.')[2]} " if routine.decorator else ""
        qualifier, routine = routine.as_written()
        return [
            prefix + qualifier + _spell(routine, lambda hint, _: hints.plainly(hint)),
            *summary(routine.doc),
        ]

    lines = []
    for member in _members(module):
        if isinstance(member, Routine):
            lines += entry(member)
        elif isinstance(member, Class):
            lines += [f"class {member.name}", *summary(member.runtime.__doc__)]
            lines += [f"    {line}" for routine in member.routines for line in entry(routine)]
    return "\n".join(lines)
