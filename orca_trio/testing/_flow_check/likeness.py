"""A result and a repository as texts, without what differs harmlessly from one run to the next."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import attrs

from ..._stores.fidelity import field_names
from ..._values.errors import Err, Ok
from ..._values.outcomes import BackendResult, Usage
from ..._workspace import CommandOutput
from ..._workspace.linked import CHECKOUTS_FOLDER
from .scratch import Scratch

RESULT = "the result"

_HASH = re.compile(r"\b[0-9a-f]{7,64}\b")
_RANDOM_NAMES = [
    (re.compile(r"\bfake-[0-9a-f]{8}\b"), "<session>"),
    (re.compile(r"\b(call|message)-[0-9a-f]{8}-\d+"), r"<\1>"),
    (re.compile(r"\borca/[0-9a-f]{8,}(-[0-9a-f]{4})?"), "orca/<branch>"),
    (re.compile(rf"{re.escape(CHECKOUTS_FOLDER)}/[\w-]+"), "<worktree>"),
    (re.compile(r" at 0x[0-9a-f]+"), ""),
    (re.compile(r"\b(in|after|took) \d+\.\d+ ?(s|ms|seconds)\b"), r"\1 <time>"),
]
# A run that is resumed tells only of the denials since.
_UNSTEADY_FIELDS = {(CommandOutput, "duration"), (BackendResult, "denials")}
_DEEPEST = 20


def without_random_names(text: str) -> str:
    """The text without the ids, paths and durations that each run makes up anew."""
    for pattern, replacement in _RANDOM_NAMES:
        text = pattern.sub(replacement, text)
    return text


def without_hashes(text: str) -> str:
    """The same, and without all that looks like a hash, for when the commits are not known."""
    steady = without_random_names(text)
    return _HASH.sub(lambda match: match[0] if match[0].isdigit() else "<hash>", steady)


def lines_of(value: Any, label: str = "result", depth: int = 0) -> Iterator[str]:
    """A line for each plain value inside this one, with the way to it. Usage is left out."""
    if isinstance(value, Usage):
        return
    if isinstance(value, Set):
        yield from sorted(line for item in value for line in lines_of(item, f"{label}{{}}", depth))
    elif depth < _DEEPEST and (parts := _parts_of(value)):
        for step, part in parts:
            yield from lines_of(part, label + step, depth + 1)
    else:
        yield f"{label} = {value!r}"


def _parts_of(value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if isinstance(value, Ok | Err):
        return [(f".{kind.__name__}", value.ok() if isinstance(value, Ok) else value.err())]
    if isinstance(value, Mapping):
        return sorted(((f"[{key!r}]", item) for key, item in value.items()), key=lambda p: p[0])
    if isinstance(value, list | tuple):
        return [("[]", item) for item in value]
    if attrs.has(kind):
        names = [field.name for field in attrs.fields(kind) if field.eq]
    elif (declared := field_names(kind)) is not None:
        names = declared
    else:
        has_no_repr = all("__repr__" not in vars(base) for base in kind.__mro__[:-1])
        names = list(getattr(value, "__dict__", ())) if has_no_repr else []
    steady = (name for name in names if (kind, name) not in _UNSTEADY_FIELDS)
    return [(f".{kind.__name__}.{name}", getattr(value, name, None)) for name in steady]


@attrs.frozen
class _LoggedCommit:
    tree: str
    parents: list[str]
    subject: str


class Describer:
    """Describes what runs leave. It blocks, and remembers the commits of earlier runs."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._commits: dict[str, _LoggedCommit] = {}

    def aspects(self, result: str) -> dict[str, str]:
        """The result, each file that git does not ignore, and each branch and tag, by name."""
        tips = self._read_log()
        found = {RESULT: result, **self._files()}
        for ref, tip in tips.items():
            found[f"the history of {ref}"] = "\n".join(self._subjects_from(tip))
            if tip != tips.get("HEAD"):
                found[f"the content of {ref}"] = f"tree {self._commits[tip].tree}"
        found["`git status`"] = self._scratch.git("status", "--porcelain", "--branch")
        return {name: self._steady(text) for name, text in found.items()}

    def _read_log(self) -> dict[str, str]:
        """Take note of every commit, and give the tips of the refs that the flow has named."""
        layout = "--format=%H%x00%T%x00%P%x00%D%x00%s"
        tips: dict[str, str] = {}
        for line in self._scratch.git("log", "--all", "--reflog", layout).split("\n")[:-1]:
            commit, tree, parents, refs, subject = line.split("\0")
            self._commits[commit] = _LoggedCommit(tree, parents.split(), subject)
            names = refs.replace(" -> ", ", ").split(", ")
            tips |= {name: commit for name in names if name and "orca/" not in name}
        return tips

    def _subjects_from(self, tip: str) -> list[str]:
        found = [tip]
        for commit in found:  # it grows meanwhile
            found += [parent for parent in self._commits[commit].parents if parent not in found]
        return [self._commits[commit].subject for commit in found]

    def _files(self) -> dict[str, str]:
        listing = self._scratch.git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        paths = {name: self._scratch.repository / name for name in listing.split("\0") if name}
        present = {
            name: path for name, path in paths.items() if path.is_symlink() or path.is_file()
        }
        return {f"the file {name!r}": _text_of(path) for name, path in present.items()}

    def _steady(self, text: str) -> str:
        def name_commit(match: re.Match[str]) -> str:
            commits = (each for hash, each in self._commits.items() if hash.startswith(match[0]))
            return next((f"<commit: {each.subject}>" for each in commits), match[0])

        # A subject may itself name a commit.
        named = _HASH.sub(name_commit, without_random_names(text))
        return without_random_names(_HASH.sub(name_commit, named))


def _text_of(path: Path) -> str:
    if path.is_symlink():
        return f"a link to {os.readlink(path)}"
    mark = "(executable)\n" if os.access(path, os.X_OK) else ""
    return mark + path.read_bytes().decode(errors="backslashreplace")
