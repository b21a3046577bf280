"""The fakes of git, files, commands and GitHub stand for a world that outlives the host.

So what one of them holds at a cut is what it holds as the rerun begins, whether the rerun makes a
new one or has the same.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeAlias

import trio

from ..._values.errors import AnyError, Ok, Result
from ..._workspace import (
    Command,
    FileSystem,
    Git,
    GitHub,
    Issue,
    PullRequest,
    command,
    fs,
    gh,
    git,
)

_FakeName: TypeAlias = tuple[str, int]
FakeStates: TypeAlias = Mapping[_FakeName, Mapping[str, Any]]
"""The attributes of each fake, by its class and its place among the fakes of that class."""

_SITE = "https://github.invalid/check/flow"


class ScratchGitHub(GitHub):
    """What `gh()` gives a flow that has no fake of its own. Every issue exists, and is open."""

    def __init__(self) -> None:
        self._comments: dict[int, list[str]] = {}
        self._pull_requests: list[str] = []

    async def create_pull_request(
        self,
        title: str,
        body: str = "",
        *,
        head: str | None = None,
        base: str | None = None,
        draft: bool = False,
    ) -> Result[PullRequest, AnyError]:
        current = await Command().run(["git", "branch", "--show-current"])
        head = head or current.map(lambda output: output.stdout.strip()).unwrap_or("")
        if is_new := head not in self._pull_requests:
            self._pull_requests.append(head)
        number = self._pull_requests.index(head) + 1
        return Ok(PullRequest(number, f"{_SITE}/pull/{number}", is_new))

    async def read_issue(self, number: int) -> Result[Issue, AnyError]:
        await trio.lowlevel.checkpoint()
        comments, url = tuple(self._comments.get(number, ())), f"{_SITE}/issues/{number}"
        return Ok(Issue(number, f"Issue {number}", "Please fix it.", "open", url, (), comments))

    async def comment(self, number: int, body: str) -> Result[str, AnyError]:
        await trio.lowlevel.checkpoint()
        (posted := self._comments.setdefault(number, [])).append(body)
        return Ok(f"{_SITE}/issues/{number}#issuecomment-{len(posted)}")


class WorkspaceFakes:
    """The fakes that one run has used."""

    def __init__(self, wanted: FakeStates) -> None:
        self.at_first: dict[_FakeName, Mapping[str, Any]] = {}
        """What each held when it was first seen."""
        self._wanted = wanted
        self._fakes: dict[_FakeName, object] = {}
        self._counts: Counter[str] = Counter()

    def adopt_new(self) -> list[object]:
        """Give those of the current task that are new, each with the state that it is to have."""
        new: list[object] = [
            fake
            for fake in (git(), fs(), command(), gh())
            if type(fake) not in (Git, FileSystem, Command, GitHub)
            and not any(fake is known for known in self._fakes.values())
        ]
        for fake in new:
            self._counts[kind := type(fake).__qualname__] += 1
            self._fakes[name := (kind, self._counts[kind])] = fake
            _give_state(fake, self._wanted.get(name, {}))
            self.at_first[name] = _state_of(fake)
        return new

    def states(self) -> FakeStates:
        """A copy of what they hold."""
        return {name: _state_of(fake) for name, fake in self._fakes.items()}

    def put_back(self, states: FakeStates) -> None:
        """Give them what they held at another time."""
        for name, fake in self._fakes.items():
            _give_state(fake, states[name])


@contextlib.contextmanager
def commenting_through(fake: GitHub, post: Callable[..., Awaitable[Any]]) -> Iterator[None]:
    """Have `post(original, number, body)` called in place of a fake's `comment`."""
    original, own = fake.comment, vars(fake).get("comment")

    @functools.wraps(original)  # `stage` reads its return annotation
    async def comment(number: int, body: str) -> Any:
        return await post(original, number, body)

    vars(fake)["comment"] = comment
    try:
        yield
    finally:
        del vars(fake)["comment"]
        vars(fake).update({} if own is None else {"comment": own})


def _state_of(fake: object) -> dict[str, Any]:
    plain = (list, dict, set, str, bytes, int, float, tuple, type(None))
    attributes = getattr(fake, "__dict__", {}).items()
    return {name: _copied(value) for name, value in attributes if isinstance(value, plain)}


def _give_state(fake: object, state: Mapping[str, Any]) -> None:
    # A container is refilled and not replaced, since the test may hold it too.
    for name, value in state.items():
        held = vars(fake).get(name)
        if isinstance(held, list) and isinstance(value, list):
            held[:] = _copied(value)
        elif isinstance(held, dict | set) and isinstance(value, type(held)):
            held.clear()
            held.update(_copied(value))
        else:
            vars(fake)[name] = _copied(value)


def _copied(value: Any) -> Any:
    """A copy of the containers, which shares all else."""
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = _copied(item)
        return copy
    return value.copy() if isinstance(value, set) else value
