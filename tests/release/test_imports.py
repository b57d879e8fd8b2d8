"""The package's modules import one another in no circle."""

import ast
import graphlib
from pathlib import Path

import epifuse

PACKAGE = Path(epifuse.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(node):
    if isinstance(node, ast.ImportFrom):
        yield from (name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names)
    elif isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


def test_they_have_an_order():
    imports = {name: MODULES.keys() & imported_by(ast.parse(path.read_bytes())) for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("epifuse._ops.proofs") < order.index("epifuse._pipeline") < order.index("epifuse._fuse")
