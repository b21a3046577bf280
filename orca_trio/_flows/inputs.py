"""The inputs of a stage or a loop, as a digest that is the same in every run of its program.

An *argument* counts by value, whatever it is made of. Of what a function merely *holds*, in its
closure, its defaults or its `self`, only the immutable values count, since the rest is mostly
scratch space, such as a list of results. Guards never count, and nor do the things that work is
done with and not on: backends, stores, signals and Trio's own objects.

Each value is summed up from the sums of its parts, and only once, however many ways lead to it.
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
import inspect
import io
import itertools
import numbers
import os
import re
import types
import uuid
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any, NamedTuple

import attrs
from result import Err, Ok

from .._conversation.backend import Backend, Session
from .._conversation.options import Limits, Timeouts
from .._conversation.signal import AbortController, AbortSignal
from .._stores.fidelity import field_names
from .._stores.store import StateStore
from .._values.outcomes import BackendResult
from .._workspace import Worktree

_BUDGETS = frozenset({"max_iterations", "wall_clock", "token_budget", "cost_budget"})
_GUARDS = _BUDGETS | {"limits", "timeouts", "timeout"}
_BOUNDS = (numbers.Number, types.NoneType, datetime.timedelta, Limits, Timeouts)

_MEANS = (StateStore, AbortSignal, AbortController, Limits, Timeouts, types.ModuleType)
_KNOWN_BY_TEXT = (
    *(PurePath, enum.Enum, uuid.UUID, numbers.Number, range, re.Pattern),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def is_guard(name: object, value: object, *, in_data: bool = False) -> bool:
    """Whether a variable is a guard. A `timeout` in a dict or an object may be anything's."""
    names = _BUDGETS if in_data else _GUARDS
    return type(name) is str and name.lower() in names and issubclass(type(value), _BOUNDS)


class _Sum(NamedTuple):
    """What stands for a value. It is empty for one that does not count."""

    shape: str = ""
    """All of it but its numbers."""
    numbers: str = ""


class HasInputs:
    """A base for a class of ours that knows which of its parts make it other work."""

    __slots__ = ()

    def _as_input(self) -> object:
        """Those parts. They count as if a closure held them, unless they are in a `partial`."""
        raise NotImplementedError


class Inputs:
    """Takes values one by one, and sums them up. No value makes it raise."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        """The strings among what counts."""
        self.functions: list[types.FunctionType] = []
        self.mutable: list[object] = []
        """What is held, and does not count."""
        self.guards: list[tuple[str, object]] = []
        """The guards that were left out, with their names."""
        self.backends: list[Backend] = []
        self._sums: list[_Sum] = []
        # Each object is kept with its sum, so that no other can get its id.
        self._seen: dict[tuple[int, bool], tuple[object, _Sum]] = {}

    @classmethod
    def of(cls, functions: Iterable[object], arguments: Iterable[object]) -> Inputs:
        """The inputs of work that calls these functions, with these arguments."""
        inputs = cls()
        for function in functions:
            inputs.add(function, held=True)
        for argument in arguments:
            inputs.add(argument)
        return inputs

    @property
    def exact(self) -> str:
        """The digest."""
        return self.digests()[0]

    def digests(self) -> tuple[str, str]:
        """The exact digest, and one that stays the same if only numbers change."""
        total = _total(self._sums)
        return digest(*total), total.shape

    @property
    def sessions(self) -> list[Session]:
        """Those that the work may take turns on."""
        return [backend for backend in self.backends if isinstance(backend, Session)]

    def add(self, value: Any, *, held: bool = False) -> None:
        """Take an argument, or with `held`, a value that counts only as far as it is immutable."""
        self._sums.append(self._sum(value, held))

    def add_variables(self, variables: Mapping[str, object], *, held: bool) -> None:
        """Take the values of these, but for the guards."""
        self._sums += self._sums_of_variables(variables, held)

    def _sum(self, value: Any, held: bool) -> _Sum:
        if value is None:
            return _Sum("None")
        if type(value) is str:
            self.texts.append(value)
            return _Sum(f"'{value}")
        if type(value) in (int, float, bool):
            # A saved 1 may come back as 1.0. Unlike `repr`, `hex` takes a number of any size.
            whole = type(value) is not float or value.is_integer()
            return _Sum("number", f"{value is True}{hex(int(value)) if whole else value}")
        if (key := (id(value), held)) not in self._seen:
            self._seen[key] = value, _Sum("itself")
            try:
                self._seen[key] = value, self._sum_of_object(value, held)
            except RecursionError:
                self._seen[key] = value, _incomparable()
            except Exception:  # such as a lazy proxy, which raises when it is looked at
                self._seen[key] = value, _Sum() if held else _incomparable()
        return self._seen[key][1]

    def _sum_of_object(self, value: Any, held: bool) -> _Sum:
        kind = type(value)  # `isinstance` would believe a mock
        if kind is types.FunctionType:
            return self._sum_of_function(value, held)
        if _is_a_means(kind):
            return _Sum()
        if issubclass(kind, Backend):
            self.backends.append(value)
            return self._sum_of_keywords(_what_backend_says(value), held=True)
        if issubclass(kind, HasInputs):
            return self._sum(value._as_input(), held=True)
        if kind is Worktree:
            return self._sum(value.path, held=False)
        if kind is BackendResult:  # an answer that is replayed has cost nothing, and is the same
            return self._sum((value.session_id, value.output, value.structured), held)
        if issubclass(kind, functools.partial):
            return self._sum_of_call(value, held)
        if kind is types.MethodType:
            return _total([self._sum(value.__self__, held=True), self._sum(value.__func__, held)])
        if held and not _is_immutable(kind):
            self.mutable.append(value)
            return _Sum()
        return self._sum_of_data(value, held)

    def _sum_of_call(self, call: functools.partial[Any], held: bool) -> _Sum:
        named = zip(_parameters_of(call.func), call.args, strict=False)
        sums = [self._sum(value, held=False) for _, value in self._without_guards(named)]
        keywords = self._sum_of_keywords(call.keywords, held=False)
        return _total([self._sum(call.func, held), *sums, keywords])

    def _sum_of_function(self, function: types.FunctionType, held: bool) -> _Sum:
        self.functions.append(function)
        sums = self._sums_of_variables(_held_by(function), held=True)
        if not held:  # which function it is, is then part of the request
            code = function.__code__
            literals = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
            sums += [_Sum(digest(function.__qualname__, code.co_names)), self._sum(literals, held)]
        return _total(sums)

    def _sum_of_keywords(self, keywords: Mapping[str, object], *, held: bool) -> _Sum:
        counted = list(self._without_guards(keywords.items()))
        return self._sum_of_unordered(counted, held) if counted else _Sum()

    def _sums_of_variables(self, variables: Mapping[str, object], held: bool) -> list[_Sum]:
        named = ((name, variables[name]) for name in sorted(variables))
        return [self._sum(value, held) for _, value in self._without_guards(named)]

    def _without_guards(
        self, named: Iterable[tuple[Any, object]], *, in_data: bool = False
    ) -> Iterator[tuple[Any, object]]:
        for name, value in named:
            if is_guard(name, value, in_data=in_data):
                self.guards.append((name, value))
            else:
                yield name, value

    def _sum_of_data(self, value: Any, held: bool) -> _Sum:
        kind = type(value)
        if issubclass(kind, list | tuple):  # a saved tuple may come back as a list
            return self._sum_of_sequence(value, held)
        if issubclass(kind, Mapping):
            return self._sum_of_unordered(self._without_guards(value.items(), in_data=True), held)
        if issubclass(kind, Set):
            return self._sum_of_unordered(value, held)
        if issubclass(kind, bytes | bytearray | memoryview):
            return _Sum(hashlib.sha256(bytes(value)).hexdigest())
        if (text := _as_text(value)) is not None:
            self.texts.append(text)
            return _Sum(f"{kind.__name__} {text}")
        if issubclass(kind, Iterator | AsyncIterator):  # reading it would use it up
            return _incomparable()
        if (names := field_names(kind)) is None:
            parts = _parts_of(value)
        else:
            fields = ((name, getattr(value, name, None)) for name in names)
            parts = [field for _, field in self._without_guards(fields, in_data=True)]
        return _total([_Sum(kind.__qualname__), self._sum_of_sequence(parts, held)])

    def _sum_of_sequence(self, items: list[Any] | tuple[Any, ...], held: bool) -> _Sum:
        # Each of thousands of stages may hold the list of all their tasks, so those go in bulk.
        kinds = set(map(type, items))
        if kinds == {str}:
            self.texts += items
            return _Sum(digest(len(items), "\0".join(items)))
        if kinds == {int} and len(items) > 8:
            return _Sum("numbers", digest(",".join(map(hex, items))))
        return _total([_Sum("["), *[self._sum(item, held) for item in items]])

    def _sum_of_unordered(self, items: Iterable[object], held: bool) -> _Sum:
        return _total([_Sum("{"), *sorted([self._sum(item, held) for item in items])])


def _total(sums: list[_Sum]) -> _Sum:
    if not (sums := [each for each in sums if each.shape]):
        return _Sum()
    return _Sum(digest([each.shape for each in sums]), digest([each.numbers for each in sums]))


def _incomparable() -> _Sum:
    return _Sum(os.urandom(16).hex())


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


def _parameters_of(function: Any) -> Iterator[str]:
    """The name of each positional argument, and then no name, without end."""
    if is_plain_function(function):
        code = function.__code__
        return itertools.chain(code.co_varnames[: code.co_argcount], itertools.repeat(""))
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions do not say
        return itertools.repeat("")
    names = (each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return itertools.chain(names, itertools.repeat(""))


def is_plain_function(function: object) -> bool:
    """Whether nothing overrides its signature, so that the slow `inspect` has no more to tell."""
    return type(function) is types.FunctionType and not function.__dict__


def _is_a_means(kind: type) -> bool:
    is_trios = kind.__module__.partition(".")[0] == "trio" and not issubclass(kind, PurePath)
    return is_trios or issubclass(kind, _MEANS)


def _is_immutable(kind: Any) -> bool:
    if issubclass(kind, (str, bytes, tuple, frozenset, Ok, Err, *_KNOWN_BY_TEXT)):
        return True
    if dataclasses.is_dataclass(kind):
        return bool(kind.__dataclass_params__.frozen)  # type: ignore[union-attr]
    if attrs.has(kind):  # attrs has no public way to tell in every version that we allow
        return kind.__setattr__.__name__ == "_frozen_setattrs"
    if config := getattr(kind, "__struct_config__", None):
        return bool(config.frozen)
    return bool(getattr(kind, "model_config", {}).get("frozen"))


def _as_text(value: Any) -> str | None:
    """A text that says all there is to the value, if it is of a kind that has one."""
    kind = type(value)
    is_a_type = issubclass(kind, type | types.GenericAlias | types.UnionType)
    if issubclass(kind, enum.Enum):
        return f"{value.name} {value.value if isinstance(value.value, str) else ''}"
    if kind is re.Pattern:
        return f"{value.pattern!r} {value.flags}"
    if kind is re.Match:
        return f"{value.string!r} {value.regs}"
    if kind is os.DirEntry:
        return os.fsdecode(value)
    if issubclass(kind, (str, *_KNOWN_BY_TEXT)) or is_a_type or kind.__module__ == "typing":
        return str(value)
    if issubclass(kind, io.IOBase):
        return str(value.getvalue() if hasattr(value, "getvalue") else getattr(value, "name", ""))
    return None


def _parts_of(value: Any) -> list[object]:
    """What `pickle` would save of an object."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        # A view, such as a dict's values, has its items. The rest are means, such as a lock.
        return list(value) if isinstance(value, Collection) else []
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]
