"""Imports point downward, and `import orca_trio` stays light."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import orca_trio

PACKAGE = Path(orca_trio.__file__).parent
LAYERS = [
    ["_values"],
    ["_files", "_logs", "_tasks"],
    ["_conversation", "_process"],
    ["_wire"],
    ["adapter"],
    ["_backends"],
    ["_stores", "_workspace"],
    ["_flows"],
    ["_loops"],
    ["_display", "testing"],
    ["_cli"],
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def parts_imported_by(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{module}.{alias.name}".split(".") for alias in node.names):
                if name[0] == "orca_trio" and name[1] in HEIGHT:
                    yield name[1]


def test_imports_point_downward():
    edges = {
        (part, imported)
        for file in PACKAGE.rglob("*.py")
        if (part := file.relative_to(PACKAGE).parts[0].removesuffix(".py")) in HEIGHT
        for imported in parts_imported_by(file)
    }
    assert ("_wire", "_process") in edges
    assert [(a, b) for a, b in edges if a != b and HEIGHT[b] >= HEIGHT[a]] == []


def loaded_by(statement):
    code = f"{statement}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_package_loads_nothing_that_most_programs_do_not_need():
    heavy = {"orca_trio.testing", "hypothesis", "rich", "jsonschema", "sqlite3", "psutil"}
    assert heavy & loaded_by("import orca_trio") == set()


def test_the_testing_kit_needs_neither_pytest_nor_its_extra():
    absent = "import sys; sys.modules.update(pytest=None, hypothesis=None)"
    assert "orca_trio.testing" in loaded_by(
        f"{absent}; from orca_trio.testing import check_backend"
    )
