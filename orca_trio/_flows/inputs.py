"""The inputs of a stage or a loop, as a digest that is the same in every run of its program.

An *argument* counts by value, whatever it is made of. Of what a function merely *holds*, in its
closure, its defaults or its `self`, only the immutable values count, since the rest is mostly
scratch space, such as a list of results. Guards never count, and nor do the things that work is
done with and not on: backends, stores, signals and Trio's own objects.

Numbers are summed up apart from the rest. A number that reaches a stage is often a guard for the
work inside it, so that work is not thrown away for a change of numbers alone.
"""

from __future__ import annotations

import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import io
import numbers
import os
import re
import types
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any

import attrs
from result import Err, Ok

from .._conversation.backend import Backend, Session
from .._conversation.options import Limits, Timeouts
from .._conversation.signal import AbortController, AbortSignal
from .._stores.fidelity import field_names
from .._stores.store import StateStore
from .._workspace import Worktree

GUARDS = frozenset(
    {"max_iterations", "wall_clock", "token_budget", "cost_budget", "limits", "timeouts", "timeout"}
)
"""The names of the keywords and variables that are no inputs."""

_MEANS = (StateStore, AbortSignal, AbortController, Limits, Timeouts, types.ModuleType)
_KNOWN_BY_TEXT = (
    *(PurePath, enum.Enum, uuid.UUID, numbers.Number, range, re.Pattern),
    *(datetime.date, datetime.time, datetime.timedelta),
)


class HasInputs:
    """A base for a class of ours that knows which of its parts make it other work."""

    def _as_input(self) -> object:
        """Those parts. They count as if a closure held them, unless they are in a `partial`."""
        raise NotImplementedError


class Inputs:
    """Takes values one by one, and sums them up."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        """All that counts, but for the numbers."""
        self.functions: list[types.FunctionType] = []
        self.mutable: list[object] = []
        """What is held, and does not count."""
        self.backends: list[Backend] = []
        self._numbers: list[str] = []
        self._visiting: set[int] = set()

    @classmethod
    def of(cls, functions: Iterable[object], arguments: Iterable[object]) -> Inputs:
        """The inputs of work that calls these functions, with these arguments."""
        inputs = cls()
        try:
            for function in functions:
                inputs.add(function, held=True)
            for argument in arguments:
                inputs.add(argument)
        except RecursionError:
            inputs._add_incomparable()
        return inputs

    @property
    def exact(self) -> str:
        """The digest."""
        return digest(self.texts, self._numbers)

    @property
    def without_numbers(self) -> str:
        """A digest that stays the same if only numbers change."""
        return digest(self.texts)

    @property
    def sessions(self) -> list[Session]:
        """Those that the work may take turns on."""
        return [backend for backend in self.backends if isinstance(backend, Session)]

    def add(self, value: Any, *, held: bool = False) -> None:
        """Take an argument, or with `held`, a value that counts only as far as it is immutable."""
        if type(value) is str or value is None:
            self.texts.append("None" if value is None else f"'{value}")
        elif type(value) in (int, float, bool):
            # A saved 1 may come back as 1.0. Unlike `repr`, `hex` takes a number of any size.
            whole = type(value) is not float or value.is_integer()
            self._numbers.append(f"{value is True}{hex(int(value)) if whole else value}")
            self.texts.append("number")
        elif id(value) not in self._visiting and not _is_a_means(value):
            self._visiting.add(id(value))
            self._add_object(value, held)
            self._visiting.remove(id(value))

    def add_variables(self, variables: Mapping[str, object], *, held: bool) -> None:
        """Take the values of these, but for the guards."""
        for name in sorted(variables.keys() - GUARDS):
            self.add(variables[name], held=held)

    def _add_object(self, value: Any, held: bool) -> None:
        if isinstance(value, Backend):
            self.backends.append(value)
            self._add_keywords(_what_backend_says(value), held=True)
        elif isinstance(value, HasInputs):
            self.add(value._as_input(), held=True)
        elif isinstance(value, Worktree):
            self.add(value.path)
        elif isinstance(value, functools.partial):
            self.add(value.func, held=held)
            for argument in value.args:
                self.add(argument)
            self._add_keywords(value.keywords, held=False)
        elif isinstance(value, types.MethodType):
            self.add(value.__self__, held=True)
            self.add(value.__func__, held=held)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, held)
        elif held and not _is_immutable(value):
            self.mutable.append(value)
        else:
            self._add_data(value, held)

    def _add_keywords(self, keywords: Mapping[str, object], *, held: bool) -> None:
        self.texts += sorted(keywords.keys() - GUARDS)
        self.add_variables(keywords, held=held)

    def _add_function(self, function: types.FunctionType, held: bool) -> None:
        self.functions.append(function)
        code = function.__code__
        if not held:  # which function it is, is then part of the request
            self.texts += [function.__qualname__, *code.co_names]
            self.add([each for each in code.co_consts if not isinstance(each, types.CodeType)])
        self.add_variables(_held_by(function), held=True)

    def _add_data(self, value: Any, held: bool) -> None:
        kind = type(value)
        if isinstance(value, list | tuple):  # a saved tuple may come back as a list
            self._add_sequence(value, held)
        elif isinstance(value, Mapping | Set):
            self._add_unordered(value.items() if isinstance(value, Mapping) else value, held)
        elif isinstance(value, bytes | bytearray):
            self.texts.append(hashlib.sha256(value).hexdigest())
        elif isinstance(value, str | re.Pattern):
            self.texts.append(f"{kind.__name__} {getattr(value, 'pattern', value)!r}")
        elif isinstance(value, _KNOWN_BY_TEXT) or _is_a_type(value):
            self.texts.append(f"{type(value).__name__} {value}")
        elif isinstance(value, io.IOBase):
            self.texts.append(str(getattr(value, "getvalue", lambda: getattr(value, "name", ""))()))
        elif isinstance(value, Iterator | AsyncIterator):  # reading it would use it up
            self._add_incomparable()
        else:
            self.texts.append(kind.__qualname__)
            self._add_sequence(_parts_of(value), held)

    def _add_sequence(self, items: list[Any] | tuple[Any, ...], held: bool) -> None:
        self.texts.append("[")
        kinds = set(map(type, items))
        if kinds == {str}:  # each of thousands of stages may hold the list of all their tasks
            self.texts += [str(len(items)), "\0".join(items)]
        elif kinds == {int} and len(items) > 8:
            self._numbers.append(",".join(map(hex, items)))
        else:
            for item in items:
                self.add(item, held=held)
        self.texts.append("]")

    def _add_unordered(self, items: Iterable[object], held: bool) -> None:
        parts = []
        for item in items:
            part = Inputs()
            part._visiting, part.backends = self._visiting, self.backends
            part.add(item, held=held)
            parts.append((part.texts, part._numbers))
        self.texts.append("{")
        for texts, numbers_in_it in sorted(parts):
            self.texts += texts
            self._numbers += numbers_in_it
        self.texts.append("}")

    def _add_incomparable(self) -> None:
        self.texts.append(os.urandom(16).hex())


def digest(*parts: object) -> str:
    """A short name for texts, numbers and lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


@functools.lru_cache(maxsize=1024)
def assigned_by(code: types.CodeType) -> frozenset[str]:
    """The globals and closure variables that a function assigns to, and so uses as scratch."""
    own = (
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("STORE_DEREF", "STORE_GLOBAL")
    )
    inner = (assigned_by(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(own).union(*inner)


def _held_by(function: types.FunctionType) -> dict[str, object]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    held = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    held |= function.__kwdefaults__ or {}
    if function.__module__ and function.__module__.startswith("orca_trio."):
        held = {}  # a new option in a later release must not make all saved work stale
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned_by(code) and cell != _EMPTY_CELL:
            held[name] = cell.cell_contents
    return held


_EMPTY_CELL = types.CellType()


def _what_backend_says(backend: Backend) -> dict[str, object]:
    # Which agent does the work is left out, so that a job can go on with another.
    given = backend._usual_given
    return {name: given[name] for name in ("system_prompt", "cwd") if name in given}


def _is_a_means(value: object) -> bool:
    return isinstance(value, _MEANS) or type(value).__module__.partition(".")[0] == "trio"


def _is_a_type(value: object) -> bool:
    aliases = types.GenericAlias | types.UnionType
    return isinstance(value, type | aliases) or type(value).__module__ == "typing"


def _is_immutable(value: Any) -> bool:
    if isinstance(value, (str, bytes, tuple, frozenset, Ok, Err, *_KNOWN_BY_TEXT)):
        return True
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind):
        return bool(kind.__dataclass_params__.frozen)  # type: ignore[union-attr]
    if attrs.has(kind):  # attrs has no public way to tell in every version that we allow
        return kind.__setattr__.__name__ == "_frozen_setattrs"
    if config := getattr(kind, "__struct_config__", None):
        return bool(config.frozen)
    return bool(getattr(kind, "model_config", {}).get("frozen"))


def _parts_of(value: Any) -> list[object]:
    if (names := field_names(type(value))) is not None:
        return [getattr(value, name, None) for name in names]
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # what cannot be pickled, such as a socket or a lock, is a means
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]
