"""A git process that runs nothing which a confined agent has planted in the repository."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Collection, Mapping

import attrs
import trio

from .._logs import logger
from .._planted import bypass
from .._planted.verdicts import Verdict, judge
from .._process.descriptors import using_reserve
from .._process.lines import Tail
from .._tasks import in_thread, require_trio
from .._values.errors import CommandFailed
from .commands import Invocation


@attrs.frozen
class GitInvocation(Invocation):
    """It goes on without what is planted, and fails where that would not be right."""

    writes: bool = False
    """Only a write runs hooks."""

    async def run(self, stdout: Tail, stderr: Tail, accept: Collection[int] = (0,)) -> int:
        require_trio()
        hooks = self.writes or "core.hooksPath" in self.argv  # it runs them, or looks for them
        verdict = await self._judge(hooks)
        for objection in verdict.objections:
            if not bypass.can_be_bypassed(objection, self.argv[1]):
                raise self.failure(objection.reason)
        git = self if hooks else self._with({bypass.HOOKS_PATH: os.devnull})
        if not verdict.objections:
            return await Invocation.run(git, stdout, stderr, accept)
        note = f"git goes on without this: {verdict.objections[0].reason}"
        _warn_once(note)
        try:
            return await git._run_without(verdict, stdout, stderr, accept)
        except CommandFailed as error:
            raise attrs.evolve(error, stderr=f"{error.stderr.rstrip()}\n{note}".lstrip()) from None

    async def _judge(self, hooks: bool) -> Verdict:
        pushes_to = self.argv if self.argv[1] == "push" else None
        look = functools.partial(judge, self.cwd, hooks=hooks, pushes_to=pushes_to)
        try:
            return await in_thread(using_reserve, look)
        except OSError as error:
            raise self.failure(f"the repository's settings cannot be read: {error}") from error

    async def _run_without(
        self, verdict: Verdict, stdout: Tail, stderr: Tail, accept: Collection[int]
    ) -> int:
        argv = ["git", "config", "--list", "--show-scope", "-z"]
        _, listing = await Invocation(argv, self.cwd, self.env, self.timeout).read()
        overrides = bypass.overrides_for(verdict, os.fsdecode(bytes(listing)))
        is_offline = any(each.trap.kind == "transport" for each in verdict.objections)
        variables = {"GIT_ALLOW_PROTOCOL": ""} if is_offline else {}
        made: list[str] = []

        def choose_hooks() -> None:
            if (kept := bypass.hooks_to_keep(verdict, overrides[bypass.HOOKS_PATH])) is not None:
                made.extend([bypass.folder_that_calls(kept)] if kept else ())
                overrides[bypass.HOOKS_PATH] = made[0] if made else os.devnull

        try:
            if self.writes and bypass.HOOKS_PATH in overrides:
                try:
                    await in_thread(choose_hooks)
                except OSError as error:
                    raise self.failure(f"your own hooks cannot be run apart: {error}") from error
            return await Invocation.run(self._with(overrides, variables), stdout, stderr, accept)
        finally:
            with trio.CancelScope(shield=True):
                for folder in made:
                    await in_thread(shutil.rmtree, folder, True)

    def _with(
        self, settings: Mapping[str, str], variables: Mapping[str, str] | None = None
    ) -> GitInvocation:
        added = (f"{_quoted(key)}={_quoted(value)}" for key, value in settings.items())
        joined = " ".join((self.env.get("GIT_CONFIG_PARAMETERS", ""), *added)).strip()
        env = {**self.env, **(variables or {}), "GIT_CONFIG_PARAMETERS": joined}
        return attrs.evolve(self, env=env)


def _quoted(text: str) -> str:
    return "'{}'".format(text.replace("'", r"'\''"))


@functools.lru_cache(maxsize=256)
def _warn_once(note: str) -> None:
    logger.warning("%s", note)
