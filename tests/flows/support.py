"""A store with faults on demand, a small repository, and the code of docs/examples.md."""

import re
import subprocess
import types
from pathlib import Path

from orca_trio import StateStorage, StateStore, or_throw

ROOT = Path(__file__).parents[2]

FAILING_TEST = """\
import unittest, answer

class Answer(unittest.TestCase):
    def test_value(self):
        self.assertEqual(answer.VALUE, 42)
"""


class Memory(StateStorage):
    """Refuses every write while `full`, and those that hold the text `refusing`."""

    def __init__(self, records=()):
        self.records = dict(records)
        self.full = False
        self.refusing = None

    def read(self, key):
        return self.records.get(key)

    def write(self, records):
        if self.full or (self.refusing and self.refusing in "".join(records.values())):
            raise OSError(28, "No space left on device")
        self.records.update(records)

    async def open(self, state_type=int):
        return or_throw(await StateStore.open(lambda: self, state_type))


def run_git(folder, *arguments):
    done = subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


def make_project(folder):
    """One commit, whose test passes once answer.py says `VALUE = 42`."""
    (folder / "test_answer.py").write_text(FAILING_TEST)
    (folder / "answer.py").write_text("VALUE = 0\n")
    run_git(folder, "init", "--quiet")
    run_git(folder, "config", "user.name", "Tester")
    run_git(folder, "config", "user.email", "tester@example.com")
    run_git(folder, "config", "commit.gpgSign", "false")
    run_git(folder, "add", "answer.py", "test_answer.py")
    run_git(folder, "commit", "--quiet", "--message", "Start")
    return folder


def examples_source():
    """The blocks of the page that define things, without the one that tries them out."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
    return "\n".join(block for block in blocks if "trio.run(" not in block)


def load_examples():
    module = types.ModuleType("examples")
    exec(compile(examples_source(), "docs/examples.md", "exec"), vars(module))
    return module
