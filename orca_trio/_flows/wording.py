"""Notices a changed prompt that is no input: a literal, a global, or the field of some object.

Not all such texts can be inputs, or a new log message or a debugging flag would have finished work
paid for again. So the texts within a function's reach are gathered in groups, one for each variable
and one for the literals of each function. A group that turns up in a prompt is noted with the
result, which stands for as long as that group is still there.

That finds text that has changed, but not text that has been added where there was none. So two more
things are noted of work that has prompted: the sentences of each function that starts a run, and
the variables that were blank, which must not hold a sentence on the rerun. A guard is noted only
if a prompt has both its name and its value, since any small number turns up in one by chance.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import re
import string
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any, NamedTuple

from .._conversation.backend import Backend
from .._stores.fidelity import field_names
from .inputs import Inputs, assigned_by, digest, is_guard

_MOST_ITEMS = 200  # a larger collection is passed over, as each of its items may be a stage
_MOST_FUNCTIONS = 100
_DEPTH = 3
_GAP = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[sdr]|\$\w+|\n")  # where a template is filled in
_SENTENCE = re.compile(r"[^\W\d]\W? [^\W\d]")  # two words
_STARTS_A_RUN = frozenset({"run", "autonomous", "interactive", "start_soon", "reason", "send"})


class _TextGroup(NamedTuple):
    texts: tuple[str, ...]
    needed: int = 1
    """How many of them a prompt must have for the group to be used."""


class Wording:
    """The texts that some work could put in its prompts, and those that it has."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._at_start = _Reach(inputs)
        self._used: set[_TextGroup] = set()
        self._has_prompted = False

    def note_prompt(self, prompt: str) -> None:
        """Take note of a text that the work has passed on."""
        self._has_prompted = True
        unused = self._at_start.groups - self._used
        self._used.update(group for group in unused if _is_in(prompt, group))

    def note_used(self, names: Iterable[str]) -> None:
        """Take over what `used` gave for earlier or inner work."""
        if wanted := set(names):
            self._has_prompted = True
            self._used.update(each for each in self._at_start.groups if digest(each) in wanted)

    def used(self) -> list[str]:
        """A name for each group that was used, and for each variable that was blank.

        What the work has changed by itself is its scratch space, and is left out.
        """
        start = self._at_start
        if not (self._used or (self._has_prompted and start.blank)):
            return []
        now = _Reach(self._inputs)
        blank = (f"no {name}" for name in start.blank & now.blank)
        return sorted([*map(digest, self._used & now.groups), *blank])

    def still_has(self, names: list[str]) -> bool:
        """Whether all that `used` gave in an earlier run holds in this one."""
        blank = {name.removeprefix("no ") for name in names if name.startswith("no ")}
        groups = {name for name in names if not name.startswith("no ")}
        start = self._at_start
        return blank.isdisjoint(start.with_sentences) and groups <= set(map(digest, start.groups))


def _is_in(prompt: str, group: _TextGroup) -> bool:
    found = (text for text in group.texts if any(_has(prompt, each) for each in _GAP.split(text)))
    return len(list(itertools.islice(found, group.needed))) == group.needed


def _has(prompt: str, piece: str) -> bool:
    """A short piece counts only as whole words."""
    if (piece := piece.strip()) not in prompt or not any(map(str.isalnum, piece)):
        return False
    return len(piece) > 40 or bool(re.search(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", prompt))


class _Reach:
    """The texts that some functions can get at, at one moment."""

    def __init__(self, inputs: Inputs) -> None:
        self.groups: set[_TextGroup] = set()
        self.blank: set[str] = set()
        """The names of the variables and fields that they read, and that hold nothing."""
        self.with_sentences: set[str] = set()
        self._names: set[str] = set()
        variables = [*inputs.guards, *(("", value) for value in inputs.mutable)]
        functions = list(inputs.functions)
        for function in functions:  # it grows by the functions that these call
            for name, value in self._read(function, inputs.mutable):
                if type(value) is not types.FunctionType:
                    variables.append((name, value))
                elif value not in functions and len(functions) < _MOST_FUNCTIONS:
                    functions.append(value)
        for name, value in variables:
            with contextlib.suppress(Exception):  # a lazy proxy may raise when it is looked at
                for field_name, field in _apart(name, value):
                    self._add(field_name, field)

    def _read(self, function: types.FunctionType, held: list[object]) -> Iterable[tuple[str, Any]]:
        if _is_ours(function):
            return ()
        literals, names = _read_code(function.__code__)
        self.groups.update(literals)
        self._names |= names
        return _named(names, function, held)

    def _add(self, name: str, value: object) -> None:
        if is_guard(name, value):
            self.groups.add(_TextGroup((name.lower(), str(value)), needed=2))
            return
        if texts := tuple(_texts_in(value, _DEPTH)):
            self.groups.add(_TextGroup(texts))
        # An empty list or dict is more likely to be scratch space.
        if name in self._names and isinstance(value, str | tuple | None) and not value:
            self.blank.add(name)
        elif any(map(_SENTENCE.search, texts)):
            self.with_sentences.add(name)


def _is_ours(function: types.FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in ("orca_trio", "trio")


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> tuple[list[_TextGroup], frozenset[str]]:
    """The literals of a function and of those inside it, and the names that they read."""
    texts = tuple(each for each in code.co_consts if isinstance(each, str))
    tuples = (tuple(_texts_in(each, 1)) for each in code.co_consts if isinstance(each, tuple))
    groups = [_TextGroup(each) for each in (texts, *tuples) if each]
    names = frozenset(code.co_names)
    if names & _STARTS_A_RUN:
        groups.append(_TextGroup((code.co_name, *_sentences_of(code)), needed=0))
    for inner in (_read_code(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        groups += inner[0]
        names |= inner[1]
    return groups, names - assigned_by(code)


def _sentences_of(code: types.CodeType) -> Iterator[str]:
    """Those that it loads, which leaves out its docstring."""
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_CONST")
    return (text for text in loaded if isinstance(text, str) and _SENTENCE.search(text))


def _named(
    names: Set[str], function: types.FunctionType, held: list[object]
) -> Iterator[tuple[str, object]]:
    """What these names may mean: globals, and attributes of modules and of held objects."""
    own = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for name, value in own.items():
        # A library's functions are not followed, but a module of prompts is read.
        if type(value) is not types.FunctionType or _shares_package(value, function):
            yield name, value
    for owner in (*own.values(), *held):
        has_members = issubclass(type(owner), types.ModuleType | type)
        members = vars(owner if has_members else type(owner))
        for name in sorted(names & members.keys()):
            member = members[name]
            is_function = type(member) is types.FunctionType
            if issubclass(type(member), str) or (is_function and _shares_package(member, function)):
                yield name, member


def _shares_package(one: types.FunctionType, other: types.FunctionType) -> bool:
    # A script's own modules are in no package, and lie beside it.
    files = (PurePath(each.__code__.co_filename).parent for each in (one, other))
    packages = {(each.__module__ or "").partition(".")[0] for each in (one, other)}
    return len(packages) == 1 or len(set(files)) == 1


def _apart(name: str, value: object) -> Iterable[tuple[str, object]]:
    """An object's fields, each on its own, since they need not have to do with each other."""
    if isinstance(value, string.Template):
        return [(name, value.template)]
    if isinstance(value, Backend):
        return [("", value._usual_given.get("system_prompt"))]
    is_trios = type(value).__module__.partition(".")[0] == "trio"
    if isinstance(value, PurePath):
        return [(name, value)]
    if is_trios or callable(value) or isinstance(value, types.ModuleType):
        return []
    return _fields(value).items() or [(name, value)]


def _fields(value: object) -> dict[str, object]:
    if (names := field_names(type(value))) is not None:
        return {name: getattr(value, name, None) for name in names}
    return dict(getattr(value, "__dict__", {}))


def _texts_in(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | PurePath) or type(value) in (int, float):
        yield str(value)
    elif depth and isinstance(value, dict | list | tuple | Set):
        if len(value) <= _MOST_ITEMS:
            parts = _unguarded(value) if isinstance(value, Mapping) else value
            texts = [text for part in parts for text in _texts_in(part, depth - 1)]
            yield from sorted(texts) if isinstance(value, Set) else texts
    elif depth and field_names(type(value)) is not None:
        yield from _texts_in(_fields(value), depth)


def _unguarded(named: Mapping[object, object]) -> list[object]:
    return [value for name, value in named.items() if not is_guard(name, value, in_data=True)]
