"""The names and signatures of the package, from its sources and stubs."""

import ast
from pathlib import Path

import dlbridge

PACKAGE = Path(dlbridge.__file__).parent


def name_of(node):
    return ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else node.name


def definitions(body):
    for node in body:
        if isinstance(node, ast.If):
            yield from definitions(node.body + node.orelse)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign):
            yield node


def describe(node, owner):
    name = f"{owner}.{name_of(node)}"
    if isinstance(node, ast.AnnAssign):
        yield f"{name}: {ast.unparse(node.annotation)}"
        return
    marks = "".join(f"  @{ast.unparse(mark)}" for mark in node.decorator_list)
    if isinstance(node, ast.FunctionDef):
        yield f"{name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}{marks}"
        return
    yield f"class {name}({', '.join(map(ast.unparse, node.bases))}){marks}"
    for member in sorted(definitions(node.body), key=name_of):
        if not name_of(member).startswith("_") or name_of(member).endswith("__"):
            yield from describe(member, name)


def find(name, module):
    """The definitions of `name`, which `module` holds or imports from a neighbour."""
    choices = module / "__init__.py", module.with_suffix(".pyi"), module.with_suffix(".py")
    file = next(file for file in choices if file.exists())
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        is_relative = isinstance(node, ast.ImportFrom) and node.level
        if is_relative and name in (alias.name for alias in node.names):
            return find(name, file.parents[node.level - 1].joinpath(*node.module.split(".")))
    nodes = [node for node in definitions(tree.body) if name_of(node) == name]
    assert nodes, f"{file} has no annotated definition of {name}"
    return nodes


def listing():
    for name in sorted(dlbridge.__all__):
        for node in find(name, PACKAGE):
            yield from (line.replace("_native.", "") for line in describe(node, "dlbridge"))
