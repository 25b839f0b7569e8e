"""bench/ uses only the package's public names."""

import ast
import re
from pathlib import Path

import pytest


def private_names(source):
    """Those that it imports, reaches through an import, or names in a string."""
    nodes = list(ast.walk(ast.parse(source)))
    imported, names = {}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
            names += [prefix + each.name for each in node.names]
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.append(f"{imported.get(first, first)}.{rest}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    return [name for name in names if re.match(r"moekern(\.\w+)*\._(?!_)", name)]


def test_no_file_reaches_a_private_name():
    here = Path(__file__)
    files = set(here.parents[1].rglob("*.py")) - {here}
    found = {file.name: names for file in files if (names := private_names(file.read_text()))}
    assert here.parents[1] / "peers/deepgemm.py" in files
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "import moekern._abi",
        "from moekern import _abi",
        "from moekern._check.oracle import wide",
        "def late():\n from moekern.bench.timing import _RUNS as runs",
        "import moekern\nmoekern._abi.MAX_TOKENS",
        "from moekern.bench import timing as t\nt._RUNS",
        "importlib.import_module('moekern._abi')",
    ],
)
def test_each_way_to_reach_one_is_seen(source):
    assert private_names(source)
