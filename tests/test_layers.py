"""Imports point downward, backends keep to the seam, and `import orca_trio` stays light."""

import ast
import importlib.util
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import orca_trio.adapter

PACKAGE = Path(orca_trio.__file__).parent
LAYERS = [
    ["_lazy"],
    ["_values"],
    ["_files", "_from_asyncio", "_logs", "_tasks"],
    ["_process"],
    ["_planted"],
    ["_conversation"],
    ["_sandbox"],
    ["_wire"],
    ["adapter"],
    ["_backends"],
    ["_stores", "_workspace"],
    ["_flows"],
    ["_loops"],
    ["_display", "serving", "testing"],
    ["_cli"],
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
TOP = "__init__"

# All that a built-in backend may import from outside its folder, beside `orca_trio.adapter`.
WIRE_HELPERS = {
    "_conversation.callbacks": {"NOBODY_TO_ASK"},
    "_logs": {"redact_error"},
    "_sandbox.host": {"PLAIN_SHELL", "PYTHON", "real_bash"},
    "_tasks": {"in_thread", "open_plain_nursery"},
    "_values.errors": {"FileSystemError"},
    "_values.sandbox": {"Sandbox"},
    "_values.json_schemas": {
        *("DEFINITIONS", "SchemaNode", "map_schemas", "put_in_words", "type_of_choices"),
        "without_tuple",
    },
    "_values.schemas": {"answer_json"},
    "_values.shapes": {"UNREADABLE"},
    "_values.tools": {"MAX_OUTPUT_BYTES"},
    "_wire.decoding": {"EventStream", "MessageDecoder", "Stray", "encode_message"},
    "_wire.failures": {"kind_named_in", "session_in_use"},
    "_wire.feed": {"ask_questions"},
    "_wire.http": {"LOOPBACK", "BodyTooLong", "ConnectionLost", "Exchange", "OutOfDescriptors"},
    "_wire.mcp": {
        "SERVER_NAME",
        "image_blocks",
        "server_command",
        "server_failure",
        "server_patience",
    },
    "_wire.program": {"cwd_as_text", "shipped_text"},
    "_wire.stamps": {"Stamp", "home", "stamp_files"},
}


def sources():
    """The text of each module, by its path inside the package."""
    return {file.relative_to(PACKAGE): file.read_text() for file in PACKAGE.rglob("*.py")}


def imports(path, source):
    """The dotted name, inside the package, of all that a module imports from it anywhere."""
    package = ".".join(("orca_trio", *path.parts[:-1]))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, _, inside in (name.partition(".") for name in names):
            if top == "orca_trio":
                yield inside


def part_of(name):
    first = name.partition(".")[0]
    return first if first in HEIGHT else TOP


def upward_imports(path, source):
    if path.name in ("__init__.py", "__main__.py") and len(path.parts) == 1:
        return []
    own = path.parts[0].removesuffix(".py")
    parts = {part_of(name) for name in imports(path, source)} - {own}
    return sorted(part for part in parts if part == TOP or HEIGHT[part] >= HEIGHT[own])


def imports_past_the_seam(path, source):
    def allowed(name):
        module, _, last = name.rpartition(".")
        if module == "adapter":
            return last in orca_trio.adapter.__all__
        at_home = f"{name}.".startswith(f"_backends.{path.parts[1]}.")
        return at_home or last in WIRE_HELPERS.get(module, ())

    return [name for name in imports(path, source) if not allowed(name)]


def borrowed_private_names(folder):
    """The private attributes that a backend's modules use, and that are not theirs alone."""
    nodes = [node for source in folder for node in ast.walk(ast.parse(source))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    used = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)}
    return sorted(used - own)


def backends():
    found = defaultdict(dict)
    for path, source in sources().items():
        if path.parts[0] == "_backends" and len(path.parts) > 2:
            found[path.parts[1]][path] = source
    return found


def test_imports_point_downward():
    found = {str(path): upward_imports(path, source) for path, source in sources().items()}
    assert len(found) > 100
    assert {path: parts for path, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("from .._process.child import Child", []),
        ("from .feed import Feed", []),
        ("import os, trio.testing", []),
        ("from ..adapter import Turn", ["adapter"]),
        ("from .. import _flows", ["_flows"]),
        ("from orca_trio._loops.engine import Loop", ["_loops"]),
        ("import orca_trio._stores.sqlite as sqlite", ["_stores"]),
        ("def later():\n    from ..testing import Say", ["testing"]),
        ("from .. import Ok", [TOP]),
        ("from orca_trio import Ok", [TOP]),
        ("import orca_trio", [TOP]),
    ],
)
def test_an_upward_import_is_seen_however_it_is_written(source, parts):
    assert upward_imports(Path("_wire/agent.py"), source) == parts


def test_backends_keep_to_the_seam():
    assert backends().keys() >= {"acp", "claude", "codex", "opencode", "pi"}
    breaches = {
        name: found
        for name, folder in backends().items()
        if (
            found := [each for item in folder.items() for each in imports_past_the_seam(*item)]
            + borrowed_private_names(folder.values())
        )
    }
    assert breaches == {}


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("from ...adapter import Turn", True),
        ("from . import launch", True),
        ("from ..._wire.http import Exchange", True),
        ("from ..._wire.http import serve", False),
        ("from ..._wire import http", False),
        ("from ..._conversation.turn import Turn", False),
        ("from ..claude.launch import QUESTION_TOOL", False),
        ("from .. import pilot", False),
        ("import orca_trio._process.child", False),
        ("def later():\n    from orca_trio import Ok", False),
    ],
)
def test_an_import_past_the_seam_is_seen(source, allowed):
    assert (imports_past_the_seam(Path("_backends/pi/process.py"), source) == []) is allowed


def test_a_reach_into_the_seams_objects_is_seen():
    source = "self._mine = turn._sink; self._child.stop(); self._mine.x; self.__class__"
    assert borrowed_private_names([source]) == ["_child", "_sink"]


def loaded_by(statement):
    code = f"{statement}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_the_package_loads_nothing_that_most_programs_do_not_need():
    heavy = {"orca_trio.testing", "hypothesis", "rich", "jsonschema_rs", "sqlite3", "psutil", "h11"}
    heavy |= {"pydantic", "annotated_types", "opentelemetry", "asyncio"}
    heavy |= {"orca_trio.serving", "cronsim"}
    assert heavy & loaded_by("from orca_trio import *") == set()


def test_a_program_loads_only_the_backend_that_it_names():
    loaded = loaded_by("from orca_trio import claude")
    parts = {".".join(name.split(".")[1:3]) for name in loaded}
    assert {part for part in parts if part.startswith("_backends.")} == {"_backends.claude"}
    assert parts & {"_flows", "_loops", "_stores", "_workspace", "_display"} == set()
    assert "orca_trio._values.reading.readers" not in loaded


def test_each_export_is_what_a_type_checker_takes_it_for():
    statements = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
    homes = {
        alias.name: importlib.import_module(f"orca_trio.{node.module}")
        for node in statements
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }
    assert sorted(homes) == sorted(orca_trio.__all__)
    assert all(getattr(orca_trio, name) is getattr(home, name) for name, home in homes.items())


def test_exports_are_listed_before_they_are_loaded_and_a_misspelt_one_is_named():
    listing = "import orca_trio as o; assert set(o.__all__) <= set(dir(o))"
    assert "orca_trio._flows" not in loaded_by(listing)
    with pytest.raises(AttributeError, match="'orca_trio' has no attribute 'flwo'"):
        orca_trio.flwo  # noqa: B018


NAMING_EXPORTS_TOGETHER = """
import threading, orca_trio
from importlib.machinery import SourceFileLoader

def let_the_other_thread_in(loader, spec):  # when the package is locked, and is not yet listed
    if spec.name == "orca_trio._flows":
        other.start()
        other.join(0.1)

other = threading.Thread(target=lambda: orca_trio.WorkEnded)
SourceFileLoader.create_module = let_the_other_thread_in
orca_trio.flow
other.join()
assert "WorkEnded" in vars(orca_trio)"""


def test_two_threads_can_name_exports_of_one_package_at_once():
    assert "orca_trio._flows.watching" in loaded_by(NAMING_EXPORTS_TOGETHER)


def test_the_testing_kit_needs_neither_pytest_nor_its_extra():
    absent = "import sys; sys.modules.update(pytest=None, hypothesis=None)"
    assert "orca_trio.testing" in loaded_by(
        f"{absent}; from orca_trio.testing import check_backend"
    )


def types_defined_in(source):
    """A module's classes and type aliases, private ones too."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            yield node.name.lstrip("_")
        elif isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias":
            yield node.target.id.lstrip("_")


def test_no_type_name_has_two_meanings():
    names = Counter(name for source in sources().values() for name in types_defined_in(source))
    assert names["Conversation"] == 1
    assert [name for name, times in names.items() if times > 1] == []
