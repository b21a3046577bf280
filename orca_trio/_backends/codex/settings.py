"""Codex's configuration as it holds in one directory, with the project's share kept apart."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

import attrs

from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import RunOptions, dig, listed, mapping, string

AskServer: TypeAlias = Callable[[str, Mapping[str, Any]], Awaitable[Any]]

_DIRECTORIES_REMEMBERED = 64


@attrs.frozen
class ProjectLayer:
    """A `.codex` folder in `cwd`, or above it within the project."""

    folder: Path
    config: Mapping[str, Any]
    enabled: bool
    """Whether the user has told Codex to trust it."""


@attrs.frozen
class CodexSettings:
    """The answer to `config/read`."""

    of_user: Mapping[str, Any]
    """All but the project's layers."""
    with_project: Mapping[str, Any]
    """All layers, trusted or not."""
    of_flags: Mapping[str, Any]
    """What `-c` in `extra_args` sets. A thread's own key replaces this layer's, and no other's."""
    project: tuple[ProjectLayer, ...]

    @classmethod
    def from_layers(cls, layers: list[Any]) -> Self:
        """Codex lists the layer that wins first."""
        typed = [(dig(layer, "name", "type"), layer) for layer in reversed(layers)]
        project = tuple(
            ProjectLayer(
                Path(string(dig(layer, "name", "dotCodexFolder"))),
                mapping(dig(layer, "config")),
                enabled=not dig(layer, "disabledReason"),
            )
            for kind, layer in typed
            if kind == "project"
        )
        return cls(
            merged(dig(layer, "config") for kind, layer in typed if kind != "project"),
            merged(dig(layer, "config") for _, layer in typed),
            merged(dig(layer, "config") for kind, layer in typed if kind == "sessionFlags"),
            project,
        )

    def in_force(self, options: RunOptions) -> Mapping[str, Any]:
        """What a thread with these options is subject to."""
        return self.with_project if options.trust_project else self.of_user


class SettingsCache:
    """Spares a warm server the request, for as long as the files stay as they are."""

    def __init__(self, ask: AskServer) -> None:
        self._ask = ask
        self._known: dict[Path, tuple[Stamp, CodexSettings]] = {}

    async def read(self, options: RunOptions) -> CodexSettings:
        """The configuration in a run's directory."""
        stamp = _stamp(options)
        if (known := self._known.pop(options.cwd, None)) is None or known[0] != stamp:
            answer = await self._ask(
                "config/read", {"cwd": str(options.cwd), "includeLayers": True}
            )
            known = stamp, CodexSettings.from_layers(listed(dig(answer, "layers")))
        if len(self._known) >= _DIRECTORIES_REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[options.cwd] = known
        return known[1]


def codex_home(environ: Mapping[str, str]) -> Path:
    """Where Codex keeps the user's configuration and sessions."""
    return Path(environ.get("CODEX_HOME") or home(environ) / ".codex")


def stamp_of_server(environ: Mapping[str, str]) -> Stamp:
    """Of the user's files that a server reads only as it starts, in whole or part. This blocks."""
    names = ("auth.json", "config.toml", ".env")
    return frozenset(stamp_files(*(codex_home(environ) / name for name in names)))


def merged(tables: Iterable[object]) -> dict[str, Any]:
    """Tables laid over each other as Codex does it: by key at every depth, and the last wins."""
    result: dict[str, Any] = {}
    for table in tables:
        for key, value in mapping(table).items():
            result[key] = merged([result.get(key), value]) if isinstance(value, dict) else value
    return result


def _stamp(options: RunOptions) -> Stamp:
    """A few stats are quicker than handing them to a worker."""
    real = Path(os.path.realpath(options.cwd))
    above = dict.fromkeys((options.cwd, *options.cwd.parents, real, *real.parents))
    marks = [path for each in above for path in (each / ".codex", each / ".git")]
    folders = [codex_home(options.environ), Path("/etc/codex"), *marks[::2]]
    files = stamp_files(*(folder / "config.toml" for folder in folders))
    return frozenset((*files, *((path,) for path in marks if os.path.lexists(path))))
