"""The options, declared once: how users write them, and how adapters read them."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import attrs

from .._values.ambient import StrPath, absolute, ambient_options
from .._values.arguments import require_count, require_positive
from .._values.copies import one_copy
from .._values.errors import BackendFailed
from .._values.images import Image
from .._values.mcp_servers import McpServer, parse_mcp_servers, present_servers, secrets_of
from .._values.requests import ApprovalHandler, QuestionHandler
from .._values.sandbox import Sandbox, parse_sandbox
from .._values.schemas import Schema
from .._values.tools import Tool
from .signal import AbortSignal

_MIB = 1024 * 1024
# A host that a git hook or `git rebase --exec` started has some of these. With them, git in a child
# would work on the hook's repository, whatever its own directory.
_GIT_LOCATIONS = dict.fromkeys(
    (
        *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_PREFIX"),
        *("GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES"),
        *("GIT_CONFIG", "GIT_GRAFT_FILE", "GIT_NAMESPACE", "GIT_QUARANTINE_PATH"),
        "GIT_SHALLOW_FILE",
    )
)


def _positive(_: object, field: attrs.Attribute[Any], value: object) -> None:
    require_positive(field.name, value)


def optional_count(_: object, field: attrs.Attribute[Any], value: int | None) -> None:
    """An attrs validator for a whole number above zero, or None."""
    if value is not None:
        require_count(field.name, value)


@attrs.frozen
class Timeouts:
    """How long a run may take, in seconds on Trio's clock. `math.inf` turns one off.

    A timeout fails the run with `kind="timeout"`, and never aborts its signal. Time spent waiting
    for a place in a warm backend, for file descriptors, or by `retry`, does not count.

    Raises:
        ValueError: If one is not above zero.

    Example:
        await agent.run("Fix the failing test.", timeouts=Timeouts(total=600))
    """

    startup: float = attrs.field(default=60, validator=_positive)
    """Until the first event that is no `Notice`."""
    idle: float = attrs.field(default=300, validator=_positive)
    """Between signs of progress. Paused while a tool call or a question is open."""
    total: float = attrs.field(default=3600, validator=_positive)
    """For the whole run, but for its cleanup."""
    cleanup: float = attrs.field(default=10, validator=_positive)
    """For stopping. Past it, the run fails with `kind="cleanup"`."""


@attrs.frozen
class Limits:
    """How much a run may produce. Past a size or `requests`, it fails with `kind="limit"`.

    Raises:
        ValueError: If a size or `requests` is not above zero, or `retries` is below it.
    """

    line_bytes: int = attrs.field(default=128 * _MIB, validator=_positive)
    """One message from the CLI."""
    event_bytes: int = attrs.field(default=512 * _MIB, validator=_positive)
    """All of a run's events together."""
    retries: int = attrs.field(
        default=5, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)]
    )
    """Repeats of one failing model request, after which the run fails with that cause."""
    requests: int | None = attrs.field(default=None, validator=optional_count)
    """The model requests of the run, which other tools call turns. Those of subagents and of every
    attempt count, and the repeat of one that failed does not. The tools that the last one calls
    still run, and the session can be resumed."""


def out_of_requests(tag: str, limits: Limits) -> BackendFailed:
    """The failure of a run that needs another model request, and may make none."""
    message = f"the run has used up Limits.requests ({limits.requests}); resume it to carry on"
    return BackendFailed(tag, message, "limit")


Access: TypeAlias = Literal["read-only", "write", "full"]
"""What an agent may do: only read, also edit in `cwd` and run commands, or anything."""


class Options(TypedDict, total=False):
    """What a backend, a session and a run all accept as keyword arguments.

    The nearest wins, `env` and `mcp_servers` merge by key, and None means not given. A run with an
    option that its backend cannot honour fails as `UnsupportedFeature`.
    """

    cwd: StrPath | None
    """Where the agent works. By default the flow's directory, else the process's."""
    env: Mapping[str, str | None] | None
    """Variables to lay over the host's environment. None unsets one."""
    inherit_env: bool | None
    """False starts from an empty environment instead of the host's."""
    command: StrPath | Sequence[StrPath] | None
    """The CLI's path, or the start of its argv. By default it is looked up on `PATH`."""
    extra_args: Sequence[str] | None
    """More flags for the CLI."""
    model: str | None
    """The model, as the CLI names it."""
    effort: str | None
    """How hard the model should think, in the CLI's terms."""
    system_prompt: str | None
    """Text to append to the CLI's own system prompt."""
    access: Access | None
    """`"read-only"`, `"write"` (the default) or `"full"`."""
    sandbox: Sandbox | bool | None
    """What commands and tools are held to. By default it is the flow's, else `Sandbox()`. False
    confines nothing, as suits a container. A backend that cannot confine refuses a `Sandbox`."""
    trust_project: bool | None
    """True loads the project's own hooks, plugins, MCP servers and settings, which run unconfined.
    By default only its instruction files and deny rules are read."""
    on_approval: ApprovalHandler | None
    """Asked before each command, each edit, and each read outside `cwd`. It can refuse what the
    sandbox allows, but cannot allow more."""
    timeouts: Timeouts | None
    """How long a run may take."""
    limits: Limits | None
    """How much a run may produce."""
    tools: Sequence[Callable[..., Any]] | None
    """Python functions, plain or async, that the agent may call. It sees their names, docstrings
    and annotated parameters."""
    mcp_servers: Mapping[str, Mapping[str, Any] | McpServer | None] | None
    """MCP servers by name, as under `mcpServers` in `.mcp.json`: each has a `command`, with `args`
    and `env`, or a `url`, with `headers`. None removes one that the backend has. They run
    unconfined, even if `access` is `"read-only"`, and only `on_approval` can refuse a call."""
    keep_daemons: bool | None
    """True spares the processes that finished commands left running."""


class SessionOptions(Options, total=False):
    """What `Backend.session` accepts: `Options`, and an earlier context to begin from."""

    resume: str | None
    """The `session_id` of an earlier run, to carry on from."""
    fork: bool | None
    """With `resume`, True carries on in a copy, and leaves the original as it is."""


class TurnOptions(SessionOptions, total=False):
    """What a run accepts beside `schema`: `SessionOptions`, and what concerns one prompt."""

    images: Sequence[StrPath | bytes | Image] | None
    """PNG, JPEG, GIF or WebP pictures to send with the prompt, as paths, bytes or `Image`s.

    One that is cut short or damaged fails the run with `FileSystemError`.
    """
    signal: AbortSignal | None
    """Cancels the run when it aborts."""


class Handlers(TypedDict, total=False):
    """What `Backend.interactive` adds. An adapter names it in `supports`, like any option."""

    on_question: QuestionHandler | None


@attrs.frozen(kw_only=True)
class RunOptions:
    """The options of one run, as an adapter reads them: merged, checked and with defaults.

    Each field is the one of that name in `TurnOptions`. `cwd` is absolute, and images are loaded.
    """

    cwd: Path
    env: Mapping[str, str | None] = attrs.field(factory=dict, repr=False)
    inherit_env: bool = True
    command: tuple[str, ...] | None = None
    extra_args: tuple[str, ...] = attrs.field(default=(), repr=False)
    model: str | None = None
    effort: str | None = None
    system_prompt: str | None = attrs.field(default=None, repr=False)
    access: Access = "write"
    sandbox: Sandbox | Literal[False] | None = None
    """None if it was not given, which means `Sandbox()` to a backend that can confine."""
    trust_project: bool = False
    timeouts: Timeouts = attrs.field(default=Timeouts())
    limits: Limits = attrs.field(default=Limits())
    tools: tuple[Tool, ...] = ()
    mcp_servers: Mapping[str, McpServer] = attrs.field(factory=dict, converter=present_servers)
    keep_daemons: bool = False
    schema: Schema | None = None
    """The answer that the run must give. The runtime checks it."""
    images: tuple[Image, ...] = ()
    resume: str | None = None
    fork: bool = False
    approvals: bool = False
    """Whether there is an `on_approval`, which is to be asked before each command or edit."""
    questions: bool = False
    """Whether there is an `on_question`, which will answer the agent's questions."""

    @property
    def confined(self) -> bool:
        """Whether a sandbox applies, on a backend that names `"sandbox"` in its `supports`."""
        return self.sandbox is not False and self.access != "full"

    @functools.cached_property
    def environ(self) -> Mapping[str, str]:
        """The whole environment for the agent: `env` laid over the host's."""
        return lay_over_host(self.env, inherit=self.inherit_env)

    @property
    def secrets(self) -> Mapping[str, str]:
        """`environ`, and the credentials of `mcp_servers` as further variables, for redaction."""
        return {**self.environ, **secrets_of(self.mcp_servers)}

    def differences(self, other: RunOptions, names: Iterable[str]) -> list[str]:
        """Which of the named options have another value in `other`, in alphabetical order."""
        return sorted(name for name in names if self._fixed(name) != other._fixed(name))

    def _fixed(self, name: str) -> object:
        if name == "limits":  # an adapter learns of `requests` from each turn
            return self.limits.line_bytes, self.limits.event_bytes, self.limits.retries
        return getattr(self, _HANDLER_FIELDS.get(name, name), None)


_HANDLER_FIELDS = {"on_approval": "approvals", "on_question": "questions"}
_OPTION_NAMES = frozenset({*TurnOptions.__annotations__, *Handlers.__annotations__, "schema"})
_NEVER_THE_ADAPTERS = frozenset({"timeouts", "signal"})
_HONOURED_BY_THE_RUNTIME = _NEVER_THE_ADAPTERS | {"limits", "schema"}
_ASKS_FOR_NOTHING = attrs.asdict(
    RunOptions(cwd=Path(), sandbox=False),
    recurse=False,
    filter=lambda field, _: field.name != "cwd",
)


def all_but(*names: str) -> frozenset[str]:
    """Every option except these, for an adapter's `fixed_at_launch`.

    Name what `drive` sets for each turn. All else is then fixed, options that are added to this
    library later included, so no run is given a transport that was launched for other values.

    Raises:
        ValueError: If a name is no option.

    Example:
        fixed_at_launch = all_but("images", "schema", "limits", "model", "resume")
    """
    check_option_names("all_but", names)
    named = {*names, *(handler for handler, field in _HANDLER_FIELDS.items() if field in names)}
    return _OPTION_NAMES - _NEVER_THE_ADAPTERS - named


def check_option_names(where: str, names: Iterable[str]) -> None:
    """Raise unless each names an option, a handler or a field of `RunOptions`."""
    if unknown := set(names).difference(_OPTION_NAMES, _HANDLER_FIELDS.values()):
        valid = ", ".join(sorted(_OPTION_NAMES))
        raise ValueError(f"{where} names {min(unknown)!r}, which is no option; there are: {valid}")


def lay_over_host(env: Mapping[str, str | None], *, inherit: bool = True) -> dict[str, str]:
    """The host's environment with `env` on top, where None unsets. Git's locations are left out."""
    merged = {**_host_variables(), **_GIT_LOCATIONS, **env} if inherit else env
    return {name: value for name, value in merged.items() if value is not None}


def _host_variables() -> dict[str, str]:
    return dict(one_copy(tuple(os.environ.items())))  # `os.environ` decodes them afresh each time


def parse_options(given: Mapping[str, object], accepted: type[Any]) -> dict[str, Any]:
    """Check and normalise what a caller passed. Raises TypeError or ValueError on misuse."""
    if unknown := sorted(given.keys() - accepted.__annotations__.keys()):
        valid = ", ".join(accepted.__annotations__)
        raise TypeError(f"unexpected option {unknown[0]!r}; the options here are: {valid}")
    return {
        name: _PARSERS[name](name, value) if name in _PARSERS else value
        for name, value in given.items()
        if value is not None
    }


def check_fork(fork: object, resume: object) -> None:
    """Raise if there is nothing to fork."""
    if fork and resume is None:
        raise ValueError("fork=True needs resume=, the id of the session to fork")


def unhonoured(given: Mapping[str, Any], supports: Iterable[str]) -> list[str]:
    """The options that ask for something which the adapter does not offer, the flow's too."""
    given = {**ambient_options(), **given}
    given["mcp_servers"] = present_servers(given.get("mcp_servers", {}))
    unnamed = (given.keys() - _HONOURED_BY_THE_RUNTIME).difference(supports)
    return sorted(name for name in unnamed if given[name] != _ASKS_FOR_NOTHING.get(name))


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
    return (os.path.normpath(absolute(Path(argv[0]))) if os.sep in argv[0] else argv[0], *argv[1:])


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


def _handler(name: str, value: object) -> object:
    if not callable(value) or inspect.isclass(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    return value


def _image(name: str, value: object) -> Image | str:
    if isinstance(value, Image):
        return value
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
    "sandbox": parse_sandbox,
    "trust_project": _instance_of(bool),
    "timeouts": _instance_of(Timeouts),
    "limits": _instance_of(Limits),
    "tools": _tools,
    "mcp_servers": parse_mcp_servers,
    "keep_daemons": _instance_of(bool),
    "resume": _word,
    "fork": _instance_of(bool),
    "images": _each(_image),
    "signal": _instance_of(AbortSignal),
    "on_approval": _handler,
    "on_question": _handler,
}
