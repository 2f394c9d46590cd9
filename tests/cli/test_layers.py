"""The package's modules do not import each other in a circle, not even inside functions."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import dlbridge

PACKAGE = Path(dlbridge.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]
    if "_cli" not in file.relative_to(PACKAGE).parts
}


def imports_of(file):
    package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in FILES else source


def test_no_module_leads_back_to_itself():
    graph = {name: FILES.keys() & imports_of(file) for name, file in FILES.items()}
    assert "dlbridge._pickle" in graph["dlbridge._module"], "an import in a function was missed"
    TopologicalSorter(graph).prepare()  # its CycleError names the modules
