"""The package's modules import each other in one direction only."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import moekern
import pytest


def import_statements(node):
    """Those inside functions too, but none that only a type checker runs."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_typing = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_typing else ast.iter_child_nodes(node):
        yield from import_statements(child)


def import_graph(package):
    """For each module in the folder `package`, those that it imports."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for name, file in files.items():
        imported = graph[name.removesuffix(".__init__")]
        for statement in import_statements(ast.parse(file.read_text())):
            if isinstance(statement, ast.Import):
                imported.update(alias.name for alias in statement.names)
                continue
            relative = "." * statement.level + (statement.module or "")
            source = resolve_name(relative, name.rpartition(".")[0])
            members = (f"{source}.{alias.name}" for alias in statement.names)
            imported.update(member if member in graph else source for member in members)
    return graph


def test_the_package_has_no_import_cycle():
    graph = import_graph(Path(moekern.__file__).parent)
    assert "moekern._compiled" in graph["moekern._layer"]  # a deferred import
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "closing",
    [
        "from .. import first",
        "import package.first",
        "from .. import name",
        "def later():\n    from ..first import name",
        "if TYPE_CHECKING:\n    pass\nelse:\n    from package import first",
    ],
)
def test_a_cycle_is_found(closing, tmp_path):
    (tmp_path / "package/inner").mkdir(parents=True)
    (tmp_path / "package/__init__.py").write_text("from .first import name")
    (tmp_path / "package/first.py").write_text("from .inner import name")
    (tmp_path / "package/inner/__init__.py").write_text(closing)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path / "package")).prepare()
