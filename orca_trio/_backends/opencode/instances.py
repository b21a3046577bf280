"""Requests to one server, and what it has loaded for each directory, which it calls an instance.

Every request names a directory, and the server loads an instance for it if there is none. That
takes ten times as long as a turn, so an instance is kept: it is *in use* while runs work there, and
*idle* between them. It is *disposed of* when too many are idle, or when a new conversation finds
that its files have changed. A run that wants the directory meanwhile waits for the disposal.

Disposing of an instance aborts its turns, and some files are read only once by the whole server.
Where either keeps a new conversation from the current configuration, the server is stale, and the
run goes to another. A conversation that is under way keeps what it began with.
"""

from __future__ import annotations

import base64
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import attrs
import trio

from ..._tasks import in_thread
from ..._wire.decoding import MessageDecoder, Stray
from ..._wire.http import BodyTooLong, ConnectionLost, Exchange, OutOfDescriptors
from ..._wire.stamps import Stamp
from ...adapter import (
    AnyError,
    BackendFailed,
    Limits,
    RunOptions,
    StaleTransport,
    Turn,
    UnsupportedFeature,
    count,
    cwd_as_text,
    dig,
    listed,
)
from .launch import TAG, USERNAME, Survey, survey
from .project import DenyRule, UnreadableConfig

_IDLE_INSTANCES_KEPT = 4  # each holds tens of megabytes, and its language and MCP servers
_DISPOSAL_SECONDS = 10.0
_DECODER = MessageDecoder(Any)
_SHOWN_CHARS = 1000


@attrs.frozen
class ApiResponse:
    """A status, and the JSON or text that came with it."""

    status: int
    body: Any


@attrs.frozen(repr=False)
class ServerApi:
    """Every request raises an error value if the server has gone."""

    port: int
    _password: str
    _explain_loss: Callable[[ConnectionLost], Awaitable[AnyError]]

    async def begin(self, exchange: Exchange, method: str, target: str, body: object = None) -> int:
        """Send a request, and leave its response to be read."""
        credentials = base64.b64encode(f"{USERNAME}:{self._password}".encode()).decode()
        headers = {"authorization": f"Basic {credentials}"}
        return await exchange.request(self.port, method, target, headers, body)

    async def send(
        self,
        method: str,
        path: str,
        directory: str,
        body: object = None,
        limit: int = Limits().line_bytes,
        turn_queue: trio.CancelScope | None = None,
        *,
        key: str = "directory",
    ) -> ApiResponse:
        """Make a request about a directory, which `key` names. Any status is a response."""
        target = f"{path}{'&' if '?' in path else '?'}{quote(key)}={quote(directory, safe='')}"
        try:
            with Exchange(turn_queue) as exchange:
                status = await self.begin(exchange, method, target, body)
                data = await exchange.read_all(limit)
        except (BodyTooLong, OutOfDescriptors) as error:
            raise BackendFailed(TAG, str(error), "limit") from None
        except ConnectionLost as error:
            raise await self._explain_loss(error) from None
        decoded = _DECODER.decode(data.replace(self._password.encode(), b"<password>"))
        return ApiResponse(status, decoded.text if isinstance(decoded, Stray) else decoded)


@attrs.define(eq=False)
class Instance:
    """The server's API, as seen from one directory."""

    api: ServerApi
    directory: str
    stamp: Stamp
    needs_npm: bool = False
    """Whether the user's own code or packages may be installed as it loads."""
    deny_rules: tuple[DenyRule, ...] = ()
    """Those of a project that is not trusted, for our plugin to apply."""
    users: int = 0
    has_plugin: trio.Event = attrs.Factory(trio.Event)
    """Set once our plugin has loaded here."""
    report: dict[str, Any] = attrs.Factory(dict)
    """What our plugin said of the configuration here."""
    _settings: dict[str, Any] = attrs.Factory(dict)

    @property
    def has_other_plugins(self) -> bool:
        """Whether ours found others. An organisation can add plugins that no local file names."""
        return count(self.report.get("plugins")) > 1

    def reported(self, key: str) -> list[str]:
        """One of the lists in our plugin's report."""
        return [each for each in listed(self.report.get(key)) if isinstance(each, str)]

    async def send(self, method: str, path: str, body: object = None) -> ApiResponse:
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

    def __init__(self, api: ServerApi, nursery: trio.Nursery) -> None:
        self.stale: str | None = None
        """Why the server should take no new conversation, if it should not."""
        self._api = api
        self._stamp: Stamp | None = None  # the server reads nothing before its first directory
        self._nursery = nursery
        self._loaded: dict[str, Instance] = {}  # least recently used first
        self._disposals: dict[str, trio.Event] = {}

    @property
    def may_be_installing(self) -> bool:
        """Whether a directory that needs npm is still loading."""
        loading = (each for each in self._loaded.values() if not each.has_plugin.is_set())
        return any(instance.needs_npm for instance in loading)

    def instance_for(self, found: Survey) -> Instance:
        """The directory's instance, which becomes the most recently used."""
        self._stamp = found.server_stamp if self._stamp is None else self._stamp
        instance = self._loaded.pop(found.directory, None)
        instance = instance or Instance(
            self._api, found.directory, found.stamp, found.needs_npm, found.project.deny_rules
        )
        self._loaded[found.directory] = instance
        return instance

    async def enter(self, turn: Turn[Any], found: Survey, *, refresh: bool) -> Instance:
        """Use a directory until the turn's cleanup.

        Raises:
            StaleTransport: With `refresh`, if this server cannot have the current configuration.
        """
        directory, stamp = found.directory, found.stamp
        if self._stamp not in (None, found.server_stamp):
            self.stale = "the user's configuration has changed"
        if refresh:
            self._drop_if_changed(directory, stamp)
        while (disposal := self._disposals.get(directory)) is not None:
            await disposal.wait()
        if refresh and self.stale is not None:
            raise StaleTransport(self.stale)
        instance = self.instance_for(found)
        instance.users += 1
        turn.on_cleanup(lambda: self._leave(instance))
        return instance

    def drop_unused(self, directory: str) -> None:
        """The server has loaded a directory of its own accord."""
        if directory not in self._loaded and directory not in self._disposals:
            self._drop(Instance(self._api, directory, frozenset()))

    def note_plugin(self, report: dict[str, Any]) -> tuple[DenyRule, ...]:
        """Our plugin has announced itself in a directory. Gives the rules that it is to apply."""
        directory = report.get("directory")
        if not isinstance(directory, str) or (instance := self._loaded.get(directory)) is None:
            return ()
        instance.report = report
        instance.has_plugin.set()
        return instance.deny_rules

    def note_disposed(self, directory: object) -> None:
        """The server has dropped an instance, which it does only after saying that it will."""
        if isinstance(directory, str) and directory in self._disposals:
            self._disposals.pop(directory).set()

    def _drop_if_changed(self, directory: str, stamp: Stamp) -> None:
        if (instance := self._loaded.get(directory)) is not None and instance.stamp != stamp:
            if instance.users:
                raise StaleTransport("the configuration of a directory in use has changed")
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
            # No run waits for this, and a failure of any kind must not end the server's runs.
            with trio.move_on_after(_DISPOSAL_SECONDS), suppress(Exception):
                await instance.call("POST", "/instance/dispose")
                await done.wait()
        finally:
            if not done.is_set():  # as when its configuration was too broken to load
                self.stale = "it did not dispose of a directory"
                self.note_disposed(instance.directory)


async def look_at_directory(options: RunOptions) -> Survey:
    """Survey a run's directory, and refuse one that OpenCode cannot work in."""
    look = functools.partial(survey, trust_project=options.trust_project)
    try:
        found = await in_thread(look, options.cwd, options.environ, abandon_on_cancel=True)
    except UnreadableConfig as error:  # its text is not quoted, since it may hold API keys
        message = f"cannot read the deny rules in {error}, which is not valid JSON; correct it"
        raise BackendFailed(TAG, message, "launch") from None
    except OSError as error:
        message = f"cannot work in the directory {str(options.cwd)!r}: {error.strerror}"
        raise BackendFailed(TAG, message, "launch") from error
    cwd_as_text(TAG, attrs.evolve(options, cwd=Path(found.directory)))
    if unquote(found.directory) != found.directory:
        reason = f"OpenCode decodes the % escapes in {found.directory!r}, and would work elsewhere"
        raise UnsupportedFeature("cwd", reason)
    if found.planted_link is not None and options.confined:
        message = f"opencode would write through the link {found.planted_link}; remove it"
        raise BackendFailed(TAG, message, "launch")
    return found


def refusal(request: str, response: ApiResponse) -> BackendFailed:
    """The failure that an unexpected status stands for."""
    name, data = dig(response.body, "name"), dig(response.body, "data")
    if isinstance(name, str) and name.startswith("Config"):
        # Not its message: that quotes the whole file, API keys and all.
        issues = "".join(f"; {dig(issue, 'message')}" for issue in listed(dig(data, "issues")))
        where = dig(data, "path") or "its configuration"
        message = f"opencode cannot load {where} ({name}{issues[:_SHOWN_CHARS]}); correct it"
        return BackendFailed(TAG, message, "launch")
    detail = str(dig(data, "message") or response.body)[:_SHOWN_CHARS]
    return BackendFailed(TAG, f"{request} gave HTTP {response.status}: {detail}", "protocol")
