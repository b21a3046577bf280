"""The files that `orca-trio run` is given. Each fault is a `ValueError` for the user."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

from .._conversation.options import Options, parse_options
from .._values.mcp_servers import is_turned_off
from .._values.schemas import Schema

MOST_BYTES = 64 * 1024 * 1024
"""Far more than any model reads. It is what stops an input that has no end."""

# Claude Code writes `${NAME}`. Editors write `${env:NAME}`, and `${input:NAME}` to ask their user.
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_INPUT = re.compile(r"\$\{input:\w[^}]*\}")


def as_text(name: str, data: bytes) -> str:
    """UTF-8 as an editor saves it: a byte order mark is dropped, and line ends become newlines."""
    if len(data) > MOST_BYTES:
        raise ValueError(f"{name} is larger than {MOST_BYTES >> 20} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds a NUL character, so it is not text; save it as UTF-8")
    return text


def read_schema(path: str) -> dict[str, Any]:
    """The JSON Schema in the file of `--schema`."""
    return _read_object("--schema", path, _checked_schema)


def read_mcp_servers(path: str) -> dict[str, Any]:
    """The servers in the file of `--mcp-config`, as the option `mcp_servers` takes them."""
    return _read_object("--mcp-config", path, _servers_in)


def _read_object(
    flag: str, path: str, convert: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    try:
        return convert(_json_object(path))
    except OSError as error:
        cause = error.strerror
    except json.JSONDecodeError as error:
        cause = f"it is not JSON: {error}"
    except RecursionError:
        cause = "it is nested too deeply"
    except (TypeError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"{flag} {path}: {cause}")


def _json_object(path: str) -> dict[str, Any]:
    # A shell leaves the tilde of `--schema=~/answer.json` alone.
    with open(os.path.expanduser(path), "rb") as file:
        text = as_text("it", file.read(MOST_BYTES + 1))
    if not text.strip():
        raise ValueError("it is empty")
    value = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
    if not isinstance(value, dict):
        raise ValueError("it must hold one JSON object, in braces")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"an object in it has the key {key!r} twice")
        fields[key] = value
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it is not JSON, which has no {name}")


def _checked_schema(schema: dict[str, Any]) -> dict[str, Any]:
    Schema.of(schema)
    return schema


def _servers_in(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("mcpServers"), dict):
        raise ValueError('it must have the shape of .mcp.json: {"mcpServers": {"NAME": {...}}}')
    entries = config["mcpServers"].items()
    servers = {name: _expanded(entry) for name, entry in entries if not is_turned_off(entry)}
    parse_options({"mcp_servers": servers}, Options)
    return servers


def _expanded(value: Any) -> Any:
    """With each `${NAME}` or `${NAME:-default}` filled in, which keeps secrets out of the file."""
    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    if not isinstance(value, str):
        return value
    if asked := _INPUT.search(value):
        raise ValueError(f"only an editor can fill in {asked[0]}; use a variable, as ${{NAME}}")
    return _VARIABLE.sub(_value_of_variable, value)


def _value_of_variable(mention: re.Match[str]) -> str:
    name, default = mention.groups()
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise ValueError(f"it uses the variable {name}, which is not set")
    return os.environ[name]
