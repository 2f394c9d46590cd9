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


def listing():
    modules = {
        path.stem: ast.parse(path.read_text()).body
        for path in PACKAGE.glob("*.py*")
        if path.is_file()
    }
    homes = {
        alias.name: node.module
        for node in ast.walk(ast.Module(modules["__init__"], []))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for name in sorted(dlbridge.__all__):
        module = modules[homes.get(name, "__init__")]
        nodes = [node for node in definitions(module) if name_of(node) == name]
        assert nodes, f"dlbridge.{name} has no annotated definition"
        for node in nodes:
            yield from (line.replace("_native.", "") for line in describe(node, "dlbridge"))
