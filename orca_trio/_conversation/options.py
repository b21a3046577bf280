"""The options, declared once: how users write them, and how adapters read them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import attrs

from .._values.ambient import StrPath
from .._values.arguments import require_positive
from .._values.images import Image
from .._values.schemas import Schema
from .._values.tools import Tool
from .signal import AbortSignal

_MIB = 1024 * 1024


def _positive(_: object, field: attrs.Attribute[Any], value: object) -> None:
    require_positive(field.name, value)


@attrs.frozen
class Timeouts:
    """Seconds on Trio's clock; `math.inf` turns one off. None of them touches the signal."""

    startup: float = attrs.field(default=60, validator=_positive)
    """Until the first event that is no `Notice`."""
    idle: float = attrs.field(default=300, validator=_positive)
    """Between signs of progress. Paused while a tool call or a question is open."""
    total: float = attrs.field(default=3600, validator=_positive)
    cleanup: float = attrs.field(default=10, validator=_positive)


@attrs.frozen
class Limits:
    """Past either size a run fails with `kind="limit"`."""

    line_bytes: int = attrs.field(default=128 * _MIB, validator=_positive)
    """One message from the CLI."""
    event_bytes: int = attrs.field(default=512 * _MIB, validator=_positive)
    """All of a run's events together."""
    retries: int = attrs.field(
        default=5, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)]
    )
    """Repeats of one failing model request, after which the run fails with that cause."""


Access: TypeAlias = Literal["read-only", "write", "full"]


class Options(TypedDict, total=False):
    """What a backend, a session and a run all accept. The nearest wins; None means not given."""

    cwd: StrPath | None
    env: Mapping[str, str | None] | None
    inherit_env: bool | None
    command: StrPath | Sequence[StrPath] | None
    extra_args: Sequence[str] | None
    model: str | None
    effort: str | None
    system_prompt: str | None
    access: Access | None
    timeouts: Timeouts | None
    limits: Limits | None
    tools: Sequence[Callable[..., Any]] | None
    keep_daemons: bool | None


class SessionOptions(Options, total=False):
    """What a session accepts."""

    resume: str | None
    fork: bool | None


class TurnOptions(SessionOptions, total=False):
    """What a run accepts, beside `schema`."""

    images: Sequence[StrPath | bytes] | None
    signal: AbortSignal | None


@attrs.frozen(kw_only=True)
class RunOptions:
    """The options of one run: merged, checked and with defaults filled in."""

    cwd: Path
    env: Mapping[str, str | None] = attrs.field(factory=dict, repr=False)
    inherit_env: bool = True
    command: tuple[str, ...] | None = None
    extra_args: tuple[str, ...] = attrs.field(default=(), repr=False)
    model: str | None = None
    effort: str | None = None
    system_prompt: str | None = attrs.field(default=None, repr=False)
    access: Access = "write"
    timeouts: Timeouts = attrs.field(default=Timeouts())
    limits: Limits = attrs.field(default=Limits())
    tools: tuple[Tool, ...] = ()
    keep_daemons: bool = False
    schema: Schema | None = None
    images: tuple[Image, ...] = ()
    resume: str | None = None
    fork: bool = False
    approvals: bool = False
    """Whether somebody is to be asked before each command or edit."""
    questions: bool = False
    """Whether somebody will answer the agent's questions."""

    @functools.cached_property
    def environ(self) -> Mapping[str, str]:
        """The whole environment for the agent: `env` laid over the host's."""
        return lay_over_host(self.env, inherit=self.inherit_env)

    def differences(self, other: RunOptions, names: Iterable[str]) -> list[str]:
        """Which of the named fields differ."""
        return sorted(name for name in names if getattr(self, name) != getattr(other, name))


RUNTIME_OPTIONS = frozenset({"timeouts", "limits", "schema", "signal"})
"""The runtime honours these itself, whatever the adapter."""

ADAPTER_OPTIONS = frozenset(TurnOptions.__annotations__) - RUNTIME_OPTIONS
"""Each of these is refused unless the adapter `supports` it."""

_DEFAULTS = attrs.asdict(RunOptions(cwd=Path()), recurse=False)


def lay_over_host(env: Mapping[str, str | None], *, inherit: bool = True) -> dict[str, str]:
    """The host's environment with `env` on top, where None unsets."""
    merged = {**os.environ, **env} if inherit else env
    return {name: value for name, value in merged.items() if value is not None}


def parse_options(given: Mapping[str, object], accepted: type[Any]) -> dict[str, Any]:
    """Check and normalise what a caller passed. Raises TypeError or ValueError on misuse."""
    if unknown := sorted(given.keys() - accepted.__annotations__.keys()):
        valid = ", ".join(accepted.__annotations__)
        raise TypeError(f"unexpected option {unknown[0]!r}; the options here are: {valid}")
    return {name: _PARSERS[name](name, value) for name, value in given.items() if value is not None}


def merge_options(farther: Mapping[str, Any], nearer: Mapping[str, Any]) -> dict[str, Any]:
    """The nearer wins, and `env` merges by key."""
    merged = {**farther, **nearer}
    if "env" in farther and "env" in nearer:
        merged["env"] = {**farther["env"], **nearer["env"]}
    return merged


def unhonoured(given: Mapping[str, Any], supports: Iterable[str]) -> list[str]:
    """The options that ask for something which the adapter does not offer."""
    unsupported = given.keys() & ADAPTER_OPTIONS.difference(supports)
    return sorted(name for name in unsupported if name == "cwd" or given[name] != _DEFAULTS[name])


def _instance_of(kind: type[Any]) -> Callable[[str, Any], Any]:
    def parse(name: str, value: object) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {kind.__name__}, not {type(value).__name__}")
        return value

    return parse


def parse_text(name: str, value: object) -> str:
    """Check text that is bound for a model."""
    text: str = _instance_of(str)(name, value)
    if not text or text.isspace():
        raise ValueError(f"{name} is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at position {error.start}") from None
    return text


def _system_prompt(name: str, value: object) -> str | None:
    return None if value == "" else parse_text(name, value)


def _argument(name: str, value: object) -> str:
    text: str = _instance_of(str)(
        name, os.fspath(value) if isinstance(value, os.PathLike) else value
    )
    if "\0" in text:
        raise ValueError(f"{name} holds a NUL character")
    return text


def _word(name: str, value: object) -> str:
    word = _argument(name, parse_text(name, value))
    if word.startswith("-"):  # a CLI would read it as a flag
        raise ValueError(f"{name} cannot start with a dash: {word!r}")
    return word


def _each(parse: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    def parse_all(name: str, values: object) -> tuple[Any, ...]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list, not {type(values).__name__}")
        return tuple(parse(f"each of {name}", value) for value in values)

    return parse_all


def _command(name: str, value: object) -> tuple[str, ...]:
    argv = _each(_argument)(name, [value] if isinstance(value, str | os.PathLike) else value)
    if not argv or not argv[0]:
        raise ValueError(f"{name} is empty")
    # A relative path means the caller's directory, not the agent's.
    return (os.path.abspath(argv[0]) if os.sep in argv[0] else argv[0], *argv[1:])


def _env(name: str, value: object) -> dict[str, str | None]:
    parsed = {}
    for key, text in _instance_of(Mapping)(name, value).items():
        if not _argument(f"each name in {name}", key) or "=" in key:
            raise ValueError(f"a name in {name} is empty or holds '='")
        parsed[key] = None if text is None else _argument(f"{name}[{key!r}]", text)
    return parsed


def _access(name: str, value: object) -> object:
    if value not in get_args(Access):
        raise ValueError(f"{name} must be one of {', '.join(get_args(Access))}, not {value!r}")
    return value


def _tool(name: str, value: object) -> Tool:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    return Tool.of(value)


def _tools(name: str, value: object) -> tuple[Tool, ...]:
    tools = _each(_tool)(name, value)
    names = [tool.name for tool in tools]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise ValueError(f"two tools are named {repeated[0]!r}")
    return tools


def _image(name: str, value: object) -> Image | str:
    return Image.of(value) if isinstance(value, bytes) else _argument(name, value)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "cwd": _argument,
    "env": _env,
    "inherit_env": _instance_of(bool),
    "command": _command,
    "extra_args": _each(_argument),
    "model": _word,
    "effort": _word,
    "system_prompt": _system_prompt,
    "access": _access,
    "timeouts": _instance_of(Timeouts),
    "limits": _instance_of(Limits),
    "tools": _tools,
    "keep_daemons": _instance_of(bool),
    "resume": _word,
    "fork": _instance_of(bool),
    "images": _each(_image),
    "signal": _instance_of(AbortSignal),
}
