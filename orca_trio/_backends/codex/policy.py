"""Gathers what a thread may do, from its run's options, the user's settings and the project."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import trio

from ..._tasks import in_thread
from ..._wire.stamps import home
from ...adapter import (
    Bounds,
    Confinement,
    JsonRpcProcess,
    Notice,
    RunOptions,
    UnsupportedFeature,
    dig,
    listed,
    notice_of_left_out,
    string,
)
from . import environment, hooks, launch, project
from .permissions import BARE_READ_ONLY, NO_SANDBOX, PermissionProfile, build_profile
from .rules import PrefixRule
from .settings import AskServer, CodexSettings, SettingsCache, codex_home
from .skills import have_changed, stamp_skills

_PROBE = {"command": ["/bin/sh", "-c", ":"], "cwd": "/", "permissionProfile": BARE_READ_ONLY}
_OWN_LOOPBACK = "A command has no network, but can reach a server that it starts on loopback."
_NO_GIT_INIT = "`git init` works in a subfolder, and not in the work folder itself."
# Codex opens files for these in its sandbox.
_WITHOUT_A_SANDBOX = {"features.shell_tool": False, "features.view_image": False}
# Hashes of the latest launches whose sandbox has started, which the next alike need not try again.
_proven_launches: deque[int] = deque(maxlen=32)


@attrs.frozen(kw_only=True)
class ThreadPolicy:
    """What holds for a thread for as long as it is loaded."""

    bounds: Bounds
    profile: PermissionProfile | None = None
    """None if Codex's sandbox is off, or cannot start."""
    rules: tuple[PrefixRule, ...] = ()
    config: Mapping[str, Any] = attrs.Factory(dict)
    """The thread's settings that put it into force."""
    instructions: tuple[str | None, ...] = ()
    of_the_project: str | None = None
    """Its instruction files."""
    notices: tuple[Notice, ...] = ()
    placeholders: tuple[Path, ...] = ()
    skills_off: frozenset[str] = frozenset()
    """The paths of the project's skills, if it is not trusted."""

    @property
    def profile_name(self) -> str:
        """What each turn selects."""
        if self.profile is not None:
            return self.profile.name
        return BARE_READ_ONLY if self.bounds.read_only else NO_SANDBOX


class PolicyMaker:
    """Makes the policies of one server's threads, and remembers what holds for all of them."""

    def __init__(self, server: JsonRpcProcess, ask: AskServer) -> None:
        self.settings = SettingsCache(ask)
        self._server = server
        self._launch = _launch_hash(server)
        self._sandbox_works = self._launch in _proven_launches
        self._probing = trio.Lock()
        self._skill_stamps: dict[str, int] = {}

    async def make(
        self,
        options: RunOptions,
        confinement: Confinement,
        marks: Mapping[str, str],
        serve_hook: Callable[[], Awaitable[str]],
    ) -> tuple[ThreadPolicy, Mapping[str, Any]]:
        """A thread's policy, and the user's settings that it is subject to.

        Args:
            options: Those that the thread is loaded with.
            confinement: The thread's own.
            marks: Variables that its commands must have.
            serve_hook: Is called if the thread needs our hook, and gives its program's source.

        Raises:
            UnsupportedFeature: If Codex cannot enforce the options here.
        """
        settings = await self.settings.read(options)
        in_force = settings.in_force(options)
        bounds = await current_bounds(confinement, options)
        lack = await self._why_no_sandbox() if launch.is_sandboxed(options) else None
        if lack is not None and not bounds.read_only:
            way_out = "pass sandbox=False if something else, such as a container, confines it"
            raise UnsupportedFeature("sandbox", f"{lack}; {way_out}")
        await self._refresh_skills(options)
        share, skills = await self._project_share(options, settings)
        source = None
        if _hook_events(options, share):
            await self._require_hooks(options)
            source = await serve_hook()
        draft = _Draft(options, settings, confinement, bounds, share, lack)
        policy = await in_thread(draft.finish, marks, source)
        return attrs.evolve(policy, skills_off=frozenset(skills)), in_force

    async def skills(self, options: RunOptions) -> list[Any]:
        """Those that Codex finds from a run's directory."""
        request = {"cwds": [str(options.cwd)], "forceReload": True}
        places = listed(dig((await self._server.call("skills/list", request)).ok(), "data"))
        return [skill for place in places for skill in listed(dig(place, "skills"))]

    async def _refresh_skills(self, options: RunOptions) -> None:
        stamps = await in_thread(stamp_skills, options)
        if have_changed(self._skill_stamps, stamps):
            await self.skills(options)
        self._skill_stamps |= stamps

    async def _project_share(
        self, options: RunOptions, settings: CodexSettings
    ) -> tuple[project.ProjectShare, list[str]]:
        if options.trust_project:
            return await in_thread(project.trusted_share, settings, options), []
        paths = []
        if await in_thread(project.may_have_skills, options.cwd, settings.of_user):
            found = await self.skills(options)
            paths = [string(dig(each, "path")) for each in found if dig(each, "scope") == "repo"]
        return await in_thread(project.untrusted_share, settings, options, paths), paths

    async def _why_no_sandbox(self) -> str | None:
        """Codex would not tell. It would let the model find each of its commands failing."""
        async with self._probing:  # threads that load together wait for one answer
            if self._sandbox_works:
                return None
            ended = (await self._server.call("command/exec", _PROBE)).ok()
            if dig(ended, "exitCode"):
                complaint = string(dig(ended, "stderr")).strip()
                return f"Codex's sandbox cannot start on this host ({complaint})"
            self._sandbox_works = True
            if self._launch is not None:
                _proven_launches.append(self._launch)
            return None

    async def _require_hooks(self, options: RunOptions) -> None:
        answer = await self._server.call("configRequirements/read", {})
        if hooks.are_forbidden(dig(answer.ok(), "requirements")):
            forbidden = "Codex's managed requirements forbid the hook that holds each"
            if options.limits.requests is not None:
                raise UnsupportedFeature("limits", f"{forbidden} request to Limits.requests")
            reason = f"{forbidden} command"
            if options.approvals:
                raise UnsupportedFeature("on_approval", f"{reason} for the handler")
            way_out = "trust_project=True leaves those to Codex"
            raise UnsupportedFeature("trust_project", f"{reason} to the project's rules; {way_out}")


async def current_bounds(confinement: Confinement, options: RunOptions) -> Bounds:
    """A run's bounds as of now, without missing hidden paths or a temp folder that is not used.

    Codex would list each hidden path to the model. When one appears, the bounds differ.
    """
    bounds = await confinement.enforce(options, by_agent=True)
    if not bounds.confined:
        return bounds
    hidden = await in_thread(lambda: tuple(filter(os.path.exists, bounds.hidden)))
    # Codex makes five mounts for a writable folder, for each command and each turn.
    unused = {str(confinement.temp)} - {bounds.temp}
    writable = tuple(path for path in bounds.writable if path not in unused)
    return attrs.evolve(bounds, hidden=hidden, writable=writable)


def _launch_hash(server: JsonRpcProcess) -> int | None:
    """None with a `command`, which may lead to another host each time."""
    options = server.options
    if options.command:
        return None
    return hash((server.program, *options.extra_args, frozenset(options.environ.items())))


def _hook_events(options: RunOptions, share: project.ProjectShare) -> list[str]:
    events = [hooks.BEFORE_CALL] if options.approvals or share.rules else []
    return events if options.limits.requests is None else [*events, hooks.BEFORE_REQUEST]


@attrs.frozen
class _Draft:
    """What Codex had to be asked for a policy. The rest is on the disk, so the methods block."""

    options: RunOptions
    settings: CodexSettings
    confinement: Confinement
    bounds: Bounds
    share: project.ProjectShare
    lack: str | None
    """Why Codex's sandbox cannot start, if it cannot."""

    def finish(self, marks: Mapping[str, str], hook_source: str | None) -> ThreadPolicy:
        config = {**self.share.config, **self._hooks(hook_source), "project_doc_max_bytes": 0}
        instructions = [self.bounds.instructions]
        notices = [notice_of_left_out(self.share.left_out)] if self.share.left_out else []
        profile = self._profile()
        placeholders = tuple(profile.future_placeholders() if profile else ())
        if profile is not None:
            config |= profile.config()
            instructions += [_OWN_LOOPBACK] if profile.has_own_loopback else []
            instructions += [_NO_GIT_INIT] if self._blocks_git_init(placeholders) else []
        if self.lack is not None:
            config |= _WITHOUT_A_SANDBOX
            notices.append(Notice(f"{self.lack}, so this read-only run has no shell to read with"))
        return ThreadPolicy(
            bounds=self.bounds,
            profile=profile,
            rules=self.share.rules,
            config=config | self._environment(profile, marks),
            instructions=tuple(instructions),
            of_the_project=project.read_instructions(self.bounds, self._in_force),
            notices=tuple(notices),
            placeholders=placeholders,
        )

    @property
    def _in_force(self) -> Mapping[str, Any]:
        return self.settings.in_force(self.options)

    def _blocks_git_init(self, placeholders: tuple[Path, ...]) -> bool:
        return Path(self.bounds.cwd, ".git") in placeholders

    def _hooks(self, source: str | None) -> dict[str, Any]:
        folder, python = self.confinement.folder / hooks.FOLDER, self.confinement.prefix[0]
        events = _hook_events(self.options, self.share)
        ours = {} if source is None else hooks.install(folder, python, source, events)
        states, approvals = self.share.hook_states, self.options.approvals
        return hooks.config_for(self.settings, ours, states, approvals=approvals)

    def _profile(self) -> PermissionProfile | None:
        if self.lack is not None or not launch.is_sandboxed(self.options):
            return None
        environ, hidden = self.options.environ, [self.confinement.folder / hooks.FOLDER]
        if self.bounds.confined:  # there, other sessions keep all of their environment
            hidden.append((codex_home(environ) / "shell_snapshots").resolve())
        return build_profile(self.bounds, self.settings, self.options.cwd, home(environ), hidden)

    def _environment(
        self, profile: PermissionProfile | None, marks: Mapping[str, str]
    ) -> dict[str, Any]:
        ours = environment.for_the_server(self.options.environ)
        if profile is None or not self.bounds.confined:
            excluding = environment.config_that_excludes(self._in_force, ours)
            variables = environment.displaced(self._in_force, self.options.environ)
            return environment.config_that_sets(self._in_force, {**variables, **marks}, excluding)
        folder, drop_proxy = self.confinement.folder, profile.has_own_loopback
        variables = environment.prepare_shell(folder, self.bounds, drop_proxy=drop_proxy)
        excluding = environment.config_that_withholds(
            self._in_force, self.bounds, self.options.environ
        )
        return environment.config_that_sets(self._in_force, {**variables, **marks}, excluding)
