"""The manual is true: its code runs, its links lead somewhere, and its reference is current."""

import ast
import inspect
import os
import pydoc
import re
import shlex
import subprocess
import sys
import tomllib
import types
from collections import Counter
from pathlib import Path

import pytest
import trio
from sybil import Sybil
from sybil.parsers.markdown import PythonCodeBlockParser

from orca_trio import Backend, TurnOptions, flow, stage
from orca_trio._sandbox.host import mechanism
from orca_trio.testing import Answer, FakeBackend, FakeClaude, Say, Shell
from tests.docs import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX, TUTORIAL = ROOT / "docs/index.md", ROOT / "docs/tutorial.md"
OTHER_PAGES = [page for page in PAGES if page != TUTORIAL]
REVIEW = {"approved": True, "reasons": ["the test passes"]}
# The tutorial's bug is mended wherever there is one, if the run may write.
FIX = "if grep -qs 'a - b' sums.py; then echo 'def add(a, b): return a + b' > sums.py; fi"


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty repository, where `claude` is the fake one and no other agent can be reached."""
    programs, work = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    work.mkdir()
    fake = shlex.join(FakeClaude.command(Shell(FIX), Say("Fixed it."), Answer(REVIEW)))
    for name in ("claude", "codex", "opencode", "pi"):
        body = f'exec {fake} "$@"' if name == "claude" else "exit 127"
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    (tmp_path / "gitconfig").write_text("[user]\nname = Docs\nemail = docs@example.invalid\n")
    path = [str(programs), os.environ["PATH"], str(Path(sys.executable).parent)]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.delenv("ORCA_BACKEND", raising=False)
    monkeypatch.chdir(work)
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main"], check=True)


def new_script(monkeypatch):
    """A real `__main__`, as a reader's script has: type hints and pickling find classes there."""
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    return vars(script)


def run_shell(block):
    if mechanism().lack:
        block = block.replace("orca-trio run", "orca-trio run --no-sandbox")
    subprocess.run(["bash", "-eo", "pipefail", "-c", block], check=True)


@pytest.mark.usefixtures("sandbox")
def test_the_tutorial_leads_to_a_committed_fix(monkeypatch, capfd):
    """Its blocks run in order, and each program stands alone."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "sh":
            run_shell(block)
        else:
            exec(compile(block, TUTORIAL.name, "exec"), new_script(monkeypatch))
    printed = capfd.readouterr().out
    for expected in ("['the test passes']", "converged", "committed", "asked: Why does check.py"):
        assert expected in printed
    last_commit = subprocess.check_output(["git", "show", "--format=%s"], text=True)
    assert last_commit.startswith("Fix add")
    assert "+def add(a, b): return a + b" in last_commit


@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("sandbox")
def test_every_python_block_runs(page, monkeypatch):
    document = Sybil(parsers=[PythonCodeBlockParser()]).parse(page)
    document.namespace = new_script(monkeypatch)
    examples = list(document.examples())
    assert len(examples) == page.read_text().count("```python")
    for example in examples:
        example.evaluate()


async def leave_a_job(name):
    async with flow(job=name):
        await stage("bump", FakeBackend("done").run, "Bump the dependencies.")


@pytest.mark.usefixtures("sandbox")
def test_every_shell_block_runs():
    """But for the README's, which install the package and run these very tests."""
    manual = "".join(page.read_text() for page in OTHER_PAGES[1:])
    blocks = re.findall(r"```sh\n(.*?)```", manual, flags=re.DOTALL)
    assert blocks
    trio.run(leave_a_job, "bump-deps")
    for block in blocks:
        run_shell(block)


def anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = {INDEX.name, *re.findall(r"\]\(([\w-]+\.md)\)", INDEX.read_text())}
    assert {page.name for page in PAGES[1:]} == listed


def test_the_changelog_describes_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_reference_matches_the_real_exports_and_signatures():
    assert reference.PAGE.read_text() == reference.render(), "run: python -m tests.docs.reference"


def test_every_public_name_and_method_has_a_docstring_of_its_own():
    bare = []
    for module, names in reference.exports().items():
        for name in set(names) - {"Ok", "Err", "Result"}:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                calls = (each for each in reference.members(thing) if reference.is_method(each[1]))
                bare += [f"{name}.{node.name}" for _, node, docstring in calls if not docstring]
            defined = inspect.isclass(thing) or inspect.isroutine(thing) or inspect.ismodule(thing)
            bare += [] if (thing.__doc__ if defined else reference.constant(name)[1]) else [name]
    assert [name for name in bare if not name.endswith(".__init__")] == []


def test_the_docstrings_examples_are_python():
    examples = re.findall(r"```py\n(.*?)```", reference.render(), flags=re.DOTALL)
    assert len(examples) > 20
    for example in examples:
        ast.parse(example)


def test_help_on_run_names_every_option():
    shown = pydoc.render_doc(Backend.run)
    assert [name for name in TurnOptions.__annotations__ if f"`{name}`" not in shown] == []
