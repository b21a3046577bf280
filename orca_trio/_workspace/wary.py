"""A git process that runs nothing which a confined agent has planted in the repository."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection

import attrs

from .._logs import logger
from .._planted.verdicts import Objection, find_objections
from .._process.descriptors import using_reserve
from .._process.lines import Tail
from .._tasks import in_thread, require_trio
from .commands import Invocation

_OF_THE_REPOSITORY = ("local", "worktree")


@attrs.frozen
class GitInvocation(Invocation):
    """It fails rather than run a planted command. A planted hook is skipped, if that loses none."""

    writes: bool = False
    """Only a write runs hooks."""

    async def run(self, stdout: Tail, stderr: Tail, accept: Collection[int] = (0,)) -> int:
        require_trio()
        hooks = self.writes or "core.hooksPath" in self.argv  # it runs them, or looks for them
        objections = await self._objections(hooks)
        for objection in objections:
            if not objection.can_be_skipped:
                raise self.failure(objection.reason)
        if objections:
            _warn_once(objections[0].reason)
            allowed = self._with_hooks_in(await self._users_hooks())
        else:
            allowed = self if hooks else self._with_hooks_in(os.devnull)
        return await Invocation.run(allowed, stdout, stderr, accept)

    async def _objections(self, hooks: bool) -> list[Objection]:
        pushes_to = self.argv if self.argv[1] == "push" else None
        look = functools.partial(find_objections, self.cwd, hooks=hooks, pushes_to=pushes_to)
        try:
            return await in_thread(using_reserve, look)
        except OSError as error:
            raise self.failure(f"the repository's settings cannot be read: {error}") from error

    async def _users_hooks(self) -> str:
        """The folder of hooks that is set outside the repository, or else one that has none."""
        argv = ["git", "config", "-z", "--show-scope", "--get-all", "core.hooksPath"]
        _, output = await Invocation(argv, self.cwd, self.env, self.timeout).read(accept=(0, 1))
        fields = os.fsdecode(bytes(output)).split("\0")
        found = zip(fields[::2], fields[1::2], strict=False)
        return [os.devnull, *(path for scope, path in found if scope not in _OF_THE_REPOSITORY)][-1]

    def _with_hooks_in(self, folder: str) -> Invocation:
        setting = "'core.hooksPath={}'".format(folder.replace("'", r"'\''"))
        settings = f"{self.env.get('GIT_CONFIG_PARAMETERS', '')} {setting}".lstrip()
        return attrs.evolve(self, env={**self.env, "GIT_CONFIG_PARAMETERS": settings})


@functools.lru_cache(maxsize=256)
def _warn_once(reason: str) -> None:
    logger.warning("git runs without the repository's hooks: %s", reason)
