"""Whether each agent CLI has a login, found without a request and without a change to the home.

Each CLI writes to its folder even when it is only asked about its login, and a copy of a login that
a CLI refreshed would spoil the original. So saved logins are looked for here, in the files. Which
variables count as one is left to the CLI, which is asked with an empty folder in place of its own.

No value from a file, a variable or a CLI's answer is ever shown, since any may be a key.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from .._display.text import GOOD, NEUTRAL, WARNING, StyledPart, one_line
from .._tasks import in_thread
from .._values.errors import AnyError, CommandFailed, Result
from .._wire.stamps import home
from .._workspace import CommandOutput, command

_FOLDER_VARIABLES = {
    "claude": ("CLAUDE_CONFIG_DIR",),
    "codex": ("CODEX_HOME",),
    "opencode": (
        *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
        "OPENCODE_CONFIG_DIR",
    ),
    "pi": ("PI_CODING_AGENT_DIR",),
}
_OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "PI_OFFLINE": "1",
}
# OpenCode and Pi allow comments in their settings, so those are searched and not parsed.
_COMMENT_LINE = re.compile(r"^[ \t]*//.*", re.MULTILINE)
_API_KEY = re.compile(r'"apiKey"\s*:\s*"([^"]+)"')
_KEY_FROM_VARIABLE = re.compile(r"\{env:(\w+)\}|\$\{?(\w+)\}?")


async def ask_aside(
    name: str, argv: Sequence[str], env: Mapping[str, str] | None = None
) -> Result[CommandOutput, AnyError]:
    """Run a CLI with a scratch folder as its own. `HOME` stays, since a launcher may need it."""
    with tempfile.TemporaryDirectory(prefix="orca-trio-", ignore_cleanup_errors=True) as scratch:
        aside = dict.fromkeys(_FOLDER_VARIABLES[name], scratch)
        return await command().run(argv, cwd=scratch, env={**(env or {}), **_OFFLINE, **aside})


async def examine_login(name: str, path: str) -> tuple[StyledPart, str]:
    """A mark and a line about the login of the CLI at `path`."""
    probe = _PROBES[name]
    try:
        if (saved := await in_thread(probe.find_saved, abandon_on_cancel=True)) is not None:
            return GOOD, saved
        if probe.question is not None and await probe.question.ask(name, path):
            return GOOD, "found in the environment"
    except _CannotTell as doubt:
        return NEUTRAL, f"unknown, as {doubt}"
    return WARNING, f"none found; {probe.advice}"


class _CannotTell(Exception):
    """The message says why."""


@attrs.frozen
class _LoginQuestion:
    """How to ask a CLI whether its variables give it a login, and its two answers, as patterns."""

    arguments: tuple[str, ...]
    yes: str
    no: str
    more_variables: Callable[[], Mapping[str, str]] = dict

    async def ask(self, name: str, path: str) -> bool:
        env = await in_thread(self.more_variables, abandon_on_cancel=True)
        result = await ask_aside(name, [path, *self.arguments], env)
        if isinstance(answer := result.ok() or result.err(), CommandOutput | CommandFailed):
            for pattern, verdict in ((self.yes, True), (self.no, False)):
                if re.search(pattern, f"{answer.stdout}\n{answer.stderr}", re.MULTILINE):
                    return verdict
        raise _CannotTell(f"`{name} {' '.join(self.arguments)}` gave no clear answer")


@attrs.frozen
class _LoginProbe:
    find_saved: Callable[[], str | None]
    """Says where a login is, if the CLI's files show one. It blocks."""
    question: _LoginQuestion | None
    advice: str


def _saved_by_claude() -> str | None:
    folder = _claude_folder()
    state = _folder("CLAUDE_CONFIG_DIR", "") / ".claude.json"
    places = [
        (folder / ".credentials.json", "claudeAiOauth"),
        (state, "primaryApiKey"),
        (folder / "settings.json", "apiKeyHelper"),
    ]
    if sys.platform == "darwin":  # there the token is in the keychain, and this names its account
        places.append((state, "oauthAccount"))
    return next((_found_in(file) for file, key in places if _table(file).get(key)), None)


def _claude_folder() -> Path:
    return _folder("CLAUDE_CONFIG_DIR", ".claude")


def _variables_in_claudes_settings() -> dict[str, str]:
    variables = _part(_table(_claude_folder() / "settings.json"), "env")
    texts = {name: str(value) for name, value in variables.items() if name.isidentifier()}
    return {name: text for name, text in texts.items() if text.isprintable()}


def _saved_by_codex() -> str | None:
    folder = _folder("CODEX_HOME", ".codex")
    settings = _table(folder / "config.toml")
    chosen = str(settings.get("model_provider", "openai"))
    provider = _part(_part(settings, "model_providers"), chosen)
    if variable := provider.get("env_key"):
        return "found in the environment" if os.environ.get(str(variable)) else None
    if chosen != "openai" and not provider.get("requires_openai_auth"):
        return f"left to the provider in {one_line(str(folder / 'config.toml'))}"
    saved = _table(folder / "auth.json")
    if any(value for key, value in saved.items() if key not in ("auth_mode", "last_refresh")):
        return _found_in(folder / "auth.json")
    if settings.get("cli_auth_credentials_store") in ("keyring", "auto"):
        raise _CannotTell("it is kept in the system's keyring; `codex login status` tells")
    return None


def _saved_by_opencode() -> str | None:
    folder = _folder("XDG_CONFIG_HOME", ".config") / "opencode"
    settings = [folder / name for name in ("opencode.json", "opencode.jsonc", "config.json")]
    settings += map(Path, filter(None, [os.environ.get("OPENCODE_CONFIG")]))
    return _login_or_key(_folder("XDG_DATA_HOME", ".local/share") / "opencode/auth.json", settings)


def _saved_by_pi() -> str | None:
    folder = _folder("PI_CODING_AGENT_DIR", ".pi/agent")
    return _login_or_key(folder / "auth.json", [folder / "models.json"])


def _login_or_key(logins: Path, settings: Sequence[Path]) -> str | None:
    if any(_table(logins).values()):
        return _found_in(logins)
    for file in settings:
        if any(map(_has_a_value, _API_KEY.findall(_COMMENT_LINE.sub("", _text(file))))):
            return _found_in(file)
    return None


def _has_a_value(key: str) -> bool:
    mention = _KEY_FROM_VARIABLE.fullmatch(key)
    return mention is None or bool(os.environ.get(mention[1] or mention[2]))


def _folder(variable: str, in_home: str) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or home(os.environ) / in_home))


def _found_in(file: Path) -> str:
    return f"found in {one_line(str(file))}"


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise _CannotTell(f"{one_line(str(file))} cannot be read: {error.strerror}") from None


def _table(file: Path) -> Mapping[str, Any]:
    """What a JSON or TOML file holds, which is nothing if it is missing or empty."""
    text = _text(file).strip()
    try:
        table = tomllib.loads(text) if file.suffix == ".toml" else json.loads(text or "{}")
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise _CannotTell(f"{one_line(str(file))} is damaged")
    return table


def _part(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return part if isinstance(part := table.get(key), dict) else {}


_PROBES = {
    "claude": _LoginProbe(
        _saved_by_claude,
        _LoginQuestion(
            ("auth", "status"),
            yes=r'"loggedIn":\s*true',
            no=r'"loggedIn":\s*false',
            more_variables=_variables_in_claudes_settings,
        ),
        "run `claude auth login`, or set ANTHROPIC_API_KEY",
    ),
    # Its app server, which a run uses, takes no OpenAI key from the environment.
    "codex": _LoginProbe(
        _saved_by_codex,
        None,
        "run `codex login`, or set a custom provider's env_key",
    ),
    "opencode": _LoginProbe(
        _saved_by_opencode,
        _LoginQuestion(
            ("auth", "list"), yes=r"\b[1-9]\d* (credential|environment var)", no=r"\b0 credentials"
        ),
        "run `opencode auth login`, or set a provider's key",
    ),
    "pi": _LoginProbe(
        _saved_by_pi,
        _LoginQuestion(("--list-models",), yes=r"^provider\s+model", no="^No models available"),
        "run `pi auth login PROVIDER`, or set a provider's key",
    ),
}
