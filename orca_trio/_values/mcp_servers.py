"""The caller's MCP servers: read from the shape of `.mcp.json`, into the values adapters get."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

import attrs

from .ambient import absolute
from .secrecy import secret_variables

OWN_SERVER_NAME = "orca"
"""That of the server which offers Python tools."""

# CLIs put the name in that of each tool, which APIs hold to 64 such characters. They join the two
# with one or two underscores.
_NAME = re.compile(r"[A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*")
_LONGEST_NAME = 32
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_PUBLIC_HEADERS = ("accept", "content-type", "user-agent", "mcp-protocol-version")
_GENERATED_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s/]{12,}")
_KEYS = {"command": ("command", "args", "env", "type"), "url": ("url", "headers", "type")}
_TYPES = {
    "command": ("stdio", "local"),
    "url": ("http", "streamable-http", "streamableHttp", "streamable_http"),
}
_SWITCHES = {"disabled": True, "enabled": False}
"""Each key that can turn a server off, with the value that does."""
# Other programs keep these in such files. The run's own options settle approvals and timeouts.
# A key that would restrict a server or change how it starts, such as `cwd`, is refused instead.
_IGNORED_KEYS = ("description", "autoApprove", "alwaysAllow", "alwaysLoad", "timeout", *_SWITCHES)


@attrs.frozen
class StdioMcpServer:
    """An MCP server that the agent starts, and talks to over its stdin and stdout.

    Every value is literal: an adapter must keep its CLI from expanding a variable in one.
    """

    command: str
    """An absolute path, or a name to look up on `PATH`."""
    args: tuple[str, ...] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False, hash=False)
    """Variables for the server alone. They may be secrets, so keep them off any command line."""


@attrs.frozen
class HttpMcpServer:
    """An MCP server that is already running, and speaks streamable HTTP.

    Both values are literal, and may hold secrets, so keep them off any command line.
    """

    url: str = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False, hash=False)
    """What to send with each request."""


McpServer: TypeAlias = StdioMcpServer | HttpMcpServer
"""One of `RunOptions.mcp_servers`."""


def parse_mcp_servers(option: str, given: object) -> dict[str, McpServer | None]:
    """Check what a caller passed. None stays, to remove a server of a farther layer.

    No error quotes a value, since any of them may be a secret.
    """
    servers: dict[str, McpServer | None] = {}
    for name, entry in _mapping(option, given).items():
        if name == "mcpServers":
            raise ValueError(f"{option} takes what is under 'mcpServers', not the whole file")
        if is_turned_off(entry):
            servers[name] = None
            continue
        _check_name(option, name)
        servers[name] = None if entry is None else _server(f"{option}[{name!r}]", entry)
    present_servers(servers)
    return servers


def is_turned_off(entry: object) -> bool:
    """Whether a server's entry says that it is not to be used. Nothing else in it then matters."""
    return isinstance(entry, Mapping) and any(entry.get(k) is off for k, off in _SWITCHES.items())


def present_servers(servers: Mapping[str, McpServer | None]) -> dict[str, McpServer]:
    """Those that have not been removed. Raises ValueError if a CLI would confuse two names."""
    present = {name: server for name, server in servers.items() if server is not None}
    seen: dict[str, str] = {}
    for name in present:
        if (other := seen.setdefault(_as_a_cli_sees(name), name)) != name:
            raise ValueError(f"mcp_servers has {other!r} and {name!r}, which some CLIs confuse")
    return present


def secrets_of(servers: Mapping[str, McpServer]) -> dict[str, str]:
    """What must not be shown of them, as variables whose names say that they are secret."""
    return {
        f"MCP_{_as_a_cli_sees(name).upper()}_SECRET_{number}": secret
        for name, server in servers.items()
        for number, secret in enumerate(_secrets_in(server), 1)
    }


def _secrets_in(server: McpServer) -> Iterator[str]:
    if isinstance(server, StdioMcpServer):
        named = secret_variables(dict(server.env))
        yield from (v for k, v in server.env.items() if k in named or _GENERATED_WORD.fullmatch(v))
        return
    for name, value in server.headers.items():
        if name.lower() not in _PUBLIC_HEADERS:
            yield from (value.partition(" ")[2], value)  # a scheme such as "Bearer" may come first
    url = urlsplit(server.url)
    yield from map(unquote, (url.password or url.username or "", url.fragment))
    yield from (unquote(field.partition("=")[2] or field) for field in url.query.split("&"))
    yield from filter(_GENERATED_WORD.fullmatch, map(unquote, url.path.split("/")))


def _as_a_cli_sees(name: str) -> str:
    return name.lower().replace("-", "_")


def _check_name(option: str, name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{option} cannot have a server named {name!r}: use at most {_LONGEST_NAME} letters "
            "and digits, with single hyphens or underscores between them"
        )
    if _as_a_cli_sees(name).partition("_")[0] == OWN_SERVER_NAME:
        raise ValueError(
            f"{option} cannot have a server named {name!r}: a first word of "
            f"{OWN_SERVER_NAME!r} is kept for the server of Python tools"
        )


def _server(where: str, given: object) -> McpServer:
    if isinstance(given, McpServer):  # a wrapper may pass on those of its turn
        return given
    entry = {key: value for key, value in _mapping(where, given).items() if value is not None}
    if len(ways := entry.keys() & _KEYS.keys()) != 1:
        raise ValueError(f"{where} needs either a 'command' or a 'url'")
    way = ways.pop()
    for key in _SWITCHES:
        if not isinstance(entry.get(key, False), bool):
            raise TypeError(f"{where}[{key!r}] must be true or false")
    if unknown := entry.keys() - {*_KEYS[way], *_IGNORED_KEYS}:
        valid = ", ".join(_KEYS[way])
        raise ValueError(f"{where} has the key {min(unknown)!r}; with a {way}, there are: {valid}")
    if entry.get("type", _TYPES[way][0]) not in _TYPES[way]:
        rule = f"{where}['type'] must be {_TYPES[way][0]!r} for a server with a {way}"
        advice = ": SSE is not supported, so give its address for streamable HTTP, often /mcp"
        raise ValueError(rule + advice if entry["type"] == "sse" else rule)
    return _stdio_server(where, entry) if way == "command" else _http_server(where, entry)


def _stdio_server(where: str, entry: Mapping[str, Any]) -> StdioMcpServer:
    if not (command := _text(f"{where}['command']", entry["command"])).strip():
        raise ValueError(f"{where}['command'] is empty")
    if os.sep in command:  # a relative path means the caller's directory, not the agent's
        command = os.path.normpath(absolute(Path(command)))
    if isinstance(args := entry.get("args", ()), str | bytes) or not isinstance(args, Sequence):
        raise TypeError(f"{where}['args'] must be a list, not {type(args).__name__}")
    env = _texts(f"{where}['env']", entry.get("env", {}))
    if any(not name or "=" in name for name in env):
        raise ValueError(f"a name in {where}['env'] is empty or holds '='")
    return StdioMcpServer(command, tuple(_text(f"each of {where}['args']", a) for a in args), env)


def _http_server(where: str, entry: Mapping[str, Any]) -> HttpMcpServer:
    if not _is_a_web_address(url := _text(f"{where}['url']", entry["url"])):
        raise ValueError(f"{where}['url'] must be an http:// or https:// address")
    headers = _texts(f"{where}['headers']", entry.get("headers", {}))
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"a name in {where}['headers'] is not that of an HTTP header")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"{where}['headers'][{name!r}] must be one line of ASCII")
    return HttpMcpServer(url, headers)


def _is_a_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_a_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_a_host and parts.scheme in ("http", "https") and not re.search(r"\s", url)


def _mapping(where: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{where} must be a mapping, not {type(given).__name__}")
    return {_text(f"each key of {where}", key): value for key, value in given.items()}


def _texts(where: str, given: object) -> dict[str, str]:
    # A name with "=" is most likely a whole assignment, whose value must not be quoted.
    return {
        name: _text(f"{where}[{name.partition('=')[0]!r}]", value)
        for name, value in _mapping(where, given).items()
    }


def _text(where: str, given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise TypeError(f"{where} must be str, not {type(given).__name__}")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{where} holds a NUL character, or is not valid Unicode")
    return text
