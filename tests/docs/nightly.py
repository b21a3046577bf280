"""The program of docs/nightly.md, and repositories for it to work on."""

import re
import types

from tests.flows.support import ROOT, make_project

[SOURCE] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), flags=re.DOTALL)
NIGHT = "nightly-2027-01-04"


def load_nightly():
    module = types.ModuleType("nightly")
    exec(compile(SOURCE, "docs/nightly.md", "exec"), vars(module))
    return module


def install(programs, name, script):
    programs.mkdir(exist_ok=True)
    (programs / name).write_text(f"#!/bin/sh\n{script}\n")
    (programs / name).chmod(0o755)


def install_make(programs):
    """A `make` that wants the answer to be 42. It names the repository, for scripts to go by."""
    failure = 'echo "wrong answer in ${PWD%/.orca-worktrees/*}."; exit 2'
    install(programs, "make", f"grep -q 42 answer.py || {{ {failure}; }}")


def make_repositories(folder, *names):
    """The tests of each fail."""
    for name in names:
        (folder / name).mkdir()
    return [make_project(folder.resolve() / name) for name in names]
