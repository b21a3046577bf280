"""What a server has loaded for each directory, which OpenCode calls an instance.

Loading one takes ten times as long as a turn does, so it is kept until its files change.

AGENTS.md is not among them: OpenCode reads it for every request to the model.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import trio

from ..._conversation.turn import Turn
from ..._tasks import in_thread
from ..._values.errors import BackendFailed, OrcaError, UnsupportedFeature
from ..._wire.stamps import Stamp, home, stamp_files
from .api import TAG, Api, Response, refusal

_IDLE_INSTANCES_KEPT = 4  # each holds tens of megabytes, and its language and MCP servers
_DISPOSAL_SECONDS = 10.0

_CONFIG_FILES = ("opencode.json", "opencode.jsonc")
_SKILL_FOLDERS = (".claude/skills", ".agents/skills")
# OpenCode writes these into its configuration folders itself, as it loads them.
_INSTALLED = frozenset(
    {"node_modules", "package.json", "package-lock.json", "bun.lock", ".gitignore", ".git", "plans"}
)


class Outdated(Exception):
    """The server holds old configuration, and cannot drop it now."""


@attrs.define(eq=False)
class Instance:
    """The server's API, as seen from one directory."""

    api: Api
    directory: str
    stamp: Stamp
    users: int = 0
    guarded: trio.Event = attrs.Factory(trio.Event)
    """Set once the approvals plugin has loaded here."""
    _settings: dict[str, Any] = attrs.Factory(dict)

    async def send(self, method: str, path: str, body: object = None) -> Response:
        """Make a request."""
        return await self.api.send(method, path, self.directory, body)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """The body of a response that has to be a success."""
        response = await self.send(method, path, body)
        if response.status != 200:
            self.stamp = frozenset()  # the server would remember a failure to load
            raise refusal(f"{method} {path}", response)
        return response.body

    async def setting(self, path: str) -> Any:
        """Get something that stays the same for as long as the instance is loaded."""
        if path not in self._settings:
            self._settings[path] = await self.call("GET", path)
        return self._settings[path]


class Instances:
    """The directories of one server."""

    def __init__(self, api: Api, nursery: trio.Nursery) -> None:
        self.outdated = False
        """Whether it holds old configuration that only a new server would be rid of."""
        self._api = api
        self._stamp: Stamp | None = None  # the server reads nothing before its first turn
        self._nursery = nursery
        self._loaded: dict[str, Instance] = {}  # least recently used first
        self._disposals: dict[str, trio.Event] = {}

    async def enter(self, turn: Turn[Any], *, refresh: bool) -> Instance:
        """Use the turn's directory until its cleanup. With `refresh`, may raise `Outdated`."""
        options = turn.options
        directory, stamp, of_server = await in_thread(
            _survey, options.cwd, options.environ, abandon_on_cancel=True
        )
        if unquote(directory) != directory:
            reason = f"OpenCode decodes the % escapes in {directory!r}, and would work elsewhere"
            raise UnsupportedFeature("cwd", reason)
        self._stamp = of_server if self._stamp is None else self._stamp
        self.outdated |= of_server != self._stamp
        if refresh:
            self._drop_if_changed(directory, stamp)
        while (disposal := self._disposals.get(directory)) is not None:
            await disposal.wait()
        if refresh and self.outdated:
            raise Outdated
        instance = self._loaded.pop(directory, None) or Instance(self._api, directory, stamp)
        self._loaded[directory] = instance
        instance.users += 1
        turn.on_cleanup(lambda: self._leave(instance))
        return instance

    def drop_unused(self, directory: str) -> None:
        """The server has loaded a directory of its own accord."""
        if directory not in self._loaded and directory not in self._disposals:
            self._drop(Instance(self._api, directory, frozenset()))

    def note_guarded(self, directory: object) -> None:
        """The approvals plugin has announced itself."""
        if isinstance(directory, str) and (instance := self._loaded.get(directory)):
            instance.guarded.set()

    def note_disposed(self, directory: object) -> None:
        """The server has dropped an instance, which it does only after saying that it will."""
        if isinstance(directory, str) and directory in self._disposals:
            self._disposals.pop(directory).set()

    def _drop_if_changed(self, directory: str, stamp: Stamp) -> None:
        if (instance := self._loaded.get(directory)) is not None and instance.stamp != stamp:
            if instance.users:
                raise Outdated
            self._drop(instance)

    async def _leave(self, instance: Instance) -> None:
        instance.users -= 1
        idle = [each for each in self._loaded.values() if not each.users]
        for surplus in idle[:-_IDLE_INSTANCES_KEPT]:
            self._drop(surplus)
        await trio.lowlevel.checkpoint()

    def _drop(self, instance: Instance) -> None:
        self._loaded.pop(instance.directory, None)
        self._disposals[instance.directory] = done = trio.Event()
        # Not in the turn's task: if that gave up, the disposal could hit the directory's next user.
        try:
            self._nursery.start_soon(self._dispose, instance, done)
        except RuntimeError:  # the server has been closed
            self.note_disposed(instance.directory)

    async def _dispose(self, instance: Instance, done: trio.Event) -> None:
        try:
            with trio.move_on_after(_DISPOSAL_SECONDS), suppress(OrcaError):
                await instance.call("POST", "/instance/dispose")
                await done.wait()
        finally:
            if not done.is_set():  # as when its configuration was too broken to load
                self.outdated = True
                self.note_disposed(instance.directory)


def _survey(cwd: Path, environ: Mapping[str, str]) -> tuple[str, Stamp, Stamp]:
    try:
        directory = os.path.realpath(cwd, strict=True)
        os.scandir(directory).close()
        return directory, directory_stamp(Path(directory), environ), server_stamp(environ)
    except OSError as error:
        message = f"cannot work in the directory {str(cwd)!r}: {error.strerror}"
        raise BackendFailed(TAG, message, "launch") from error


def server_stamp(environ: Mapping[str, str]) -> Stamp:
    """Of what a server keeps for as long as it runs."""
    folder = _folder(environ, "XDG_CONFIG_HOME", ".config")
    return frozenset(stamp_files(*(folder / name for name in ("config.json", *_CONFIG_FILES))))


def directory_stamp(directory: Path, environ: Mapping[str, str]) -> Stamp:
    """Of what a server keeps for one directory, until that is disposed of."""
    paths = [
        _folder(environ, "XDG_CONFIG_HOME", ".config"),
        _folder(environ, "XDG_DATA_HOME", ".local/share") / "auth.json",
        *(
            Path(p)
            for name in ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
            if (p := environ.get(name))
        ),
    ]
    project = _up_to_repository(directory)
    for folder in (*project, home(environ)):
        paths += (folder / name for name in (*_CONFIG_FILES, ".opencode", *_SKILL_FOLDERS))
    repository = project[-1] if os.path.exists(project[-1] / ".git") else None
    return frozenset({(directory.stat().st_ino, repository), *stamp_files(*paths, skip=_INSTALLED)})


def _up_to_repository(directory: Path) -> list[Path]:
    folders = []
    for folder in (directory, *directory.parents):
        folders.append(folder)
        if os.path.exists(folder / ".git"):
            break
    return folders


def _folder(environ: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(environ.get(variable) or home(environ) / default, "opencode")
