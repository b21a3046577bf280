"""Notices a changed prompt that is no input: a literal, a global, or the field of some object.

Not all such texts can be inputs, or a new log message or a debugging flag would have finished work
paid for again. So the texts within a function's reach are gathered in groups, one for each variable
and one for the literals of each function. A group that turns up in a prompt is noted with the
result, which stands for as long as that group is still there.
"""

from __future__ import annotations

import functools
import re
import string
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import TypeAlias

from .._stores.fidelity import field_names
from .inputs import GUARDS, Inputs, assigned_by, digest

_TextGroup: TypeAlias = tuple[str, ...]

_MOST_ITEMS = 200  # a larger collection is passed over, as each of its items may be a stage
_MOST_FUNCTIONS = 100
_DEPTH = 3
_GAP = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[sdr]|\$\w+|\n")  # where a template is filled in


class Wording:
    """The texts that some work could put in its prompts, and those that it has."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._at_start = set(_groups(inputs))
        self._used: set[_TextGroup] = set()

    def note_prompt(self, prompt: str) -> None:
        """Take note of a text that the work has passed on."""
        self._used.update(each for each in self._at_start - self._used if _is_in(prompt, each))

    def note_used(self, names: Iterable[str]) -> None:
        """Take over what `used` gave for earlier or inner work."""
        if wanted := set(names):
            self._used.update(each for each in self._at_start if digest(each) in wanted)

    def used(self) -> list[str]:
        """A name for each group that was used, unless the work itself has changed that group."""
        kept = self._used.intersection(_groups(self._inputs)) if self._used else ()
        return sorted(map(digest, kept))

    def still_has(self, names: list[str]) -> bool:
        """Whether the groups that an earlier run used are all unchanged."""
        return not names or set(names) <= set(map(digest, self._at_start))


def _is_in(prompt: str, group: _TextGroup) -> bool:
    pieces = (piece.strip() for text in group for piece in _GAP.split(text))
    return any(
        piece in prompt
        and any(map(str.isalnum, piece))
        and (len(piece) > 40 or re.search(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", prompt))
        for piece in pieces
    )


def _groups(inputs: Inputs) -> Iterator[_TextGroup]:
    functions, variables = list(inputs.functions), list(inputs.mutable)
    for function in functions:  # it grows by the functions that these call
        if _is_ours(function):
            continue
        literals, names = _read_code(function.__code__)
        yield from literals
        for value in _named(names, function, inputs.mutable):
            if not isinstance(value, types.FunctionType):
                variables.append(value)
            elif value not in functions and len(functions) < _MOST_FUNCTIONS:
                functions.append(value)
    for value in variables:
        yield from filter(None, (tuple(_texts_in(part, _DEPTH)) for part in _apart(value)))


def _is_ours(function: types.FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in ("orca_trio", "trio")


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> tuple[list[_TextGroup], frozenset[str]]:
    """The literals of a function and of those inside it, and the names that they read."""
    groups = [tuple(each for each in code.co_consts if isinstance(each, str))]
    groups += (tuple(_texts_in(each, 1)) for each in code.co_consts if isinstance(each, tuple))
    names = frozenset(code.co_names)
    for inner in (_read_code(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        groups += inner[0]
        names |= inner[1]
    return list(filter(None, groups)), frozenset(
        n for n in names - assigned_by(code) if n.lower() not in GUARDS
    )


def _named(names: Set[str], function: types.FunctionType, held: list[object]) -> Iterator[object]:
    """What these names may mean: globals, and attributes of modules and of held objects."""
    own = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in own:  # a library's functions are not followed, but a module of prompts is read
        if not isinstance(value, types.FunctionType) or _shares_package(value, function):
            yield value
    for owner in (*own, *held):
        is_module = isinstance(owner, types.ModuleType)
        members = vars(owner if is_module or isinstance(owner, type) else type(owner))
        for member in (members[name] for name in names if name in members):
            is_function = isinstance(member, types.FunctionType)
            if isinstance(member, str) or (is_function and _shares_package(member, function)):
                yield member


def _shares_package(one: types.FunctionType, other: types.FunctionType) -> bool:
    # A script's own modules are in no package, and lie beside it.
    files = (PurePath(each.__code__.co_filename).parent for each in (one, other))
    packages = {(each.__module__ or "").partition(".")[0] for each in (one, other)}
    return len(packages) == 1 or len(set(files)) == 1


def _apart(value: object) -> list[object]:
    """An object's fields, each on its own, since they need not have to do with each other."""
    is_opaque = callable(value) or isinstance(value, types.ModuleType | string.Template)
    if is_opaque or type(value).__module__.partition(".")[0] == "trio":
        return [getattr(value, "template", None)] if isinstance(value, string.Template) else []
    if hasattr(value, "_usual_given"):  # a backend
        return [value._usual_given.get("system_prompt")]
    return _fields(value) or [value]


def _fields(value: object) -> list[object]:
    if (names := field_names(type(value))) is not None:
        return [getattr(value, name, None) for name in names]
    return list(getattr(value, "__dict__", {}).values())


def _texts_in(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | PurePath) or type(value) in (int, float):
        yield str(value)
    elif depth and isinstance(value, dict | list | tuple | Set):
        if len(value) <= _MOST_ITEMS:
            parts = value.values() if isinstance(value, Mapping) else value
            texts = [text for part in parts for text in _texts_in(part, depth - 1)]
            yield from sorted(texts) if isinstance(value, Set) else texts
    elif depth and field_names(type(value)) is not None:
        yield from _texts_in(_fields(value), depth)
