"""GitHub, through the `gh` program and the login that it already has."""

from __future__ import annotations

import re
from typing import TypeVar

import attrs
import msgspec

from .._conversation.options import lay_over_host
from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_count, require_positive, require_string, require_text
from .._values.errors import AnyError, CommandFailed, Result
from .checkout import GIT_ENVIRONMENT, Checkout
from .commands import DEFAULT_TIMEOUT, Invocation, attempt

T = TypeVar("T")

_ENVIRONMENT = {
    **GIT_ENVIRONMENT,  # gh runs git
    "CLICOLOR_FORCE": None,
    "GH_FORCE_TTY": None,
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GH_PROMPT_DISABLED": "1",
    "NO_COLOR": "1",
}
_PULL_REQUEST_URL = re.compile(r"^https?://\S+/pull/(\d+)$", re.MULTILINE)


@attrs.frozen
class PullRequest:
    """An open pull request. `created` is false if it was there already."""

    number: int
    url: str
    created: bool


@attrs.frozen
class Issue:
    """An issue. `state` is in lower case, such as "open"."""

    number: int
    title: str
    body: str
    state: str
    url: str
    labels: tuple[str, ...] = ()
    comments: tuple[str, ...] = ()


class _Owner(msgspec.Struct):
    login: str = ""


class _Label(msgspec.Struct):
    name: str


class _Comment(msgspec.Struct):
    body: str


class _ListedPullRequest(msgspec.Struct, rename="camel"):
    number: int
    url: str
    is_cross_repository: bool
    head_repository_owner: _Owner | None

    def comes_from(self, owner: str) -> bool:
        # Anybody's fork may have a branch of the same name.
        if not owner:
            return not self.is_cross_repository
        return (self.head_repository_owner or _Owner()).login.lower() == owner.lower()


class _ViewedIssue(msgspec.Struct):
    number: int
    title: str
    body: str
    state: str
    url: str
    labels: list[_Label]
    comments: list[_Comment]


class GitHub:
    """What `gh()` gives. Subclass it for a fake. `timeout` bounds each `gh` process."""

    # Class-level, so that a fake with an `__init__` of its own need not call this one.
    _cwd: StrPath | None = None
    _repo: str | None = None
    _timeout = DEFAULT_TIMEOUT

    def __init__(
        self,
        cwd: StrPath | None = None,
        *,
        repo: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        require_positive("timeout", timeout)
        self._cwd = cwd
        self._repo = repo
        self._timeout = timeout

    async def create_pull_request(
        self,
        title: str,
        body: str = "",
        *,
        head: str | None = None,
        base: str | None = None,
        draft: bool = False,
    ) -> Result[PullRequest, AnyError]:
        """Open a pull request from a pushed branch, or give the one that is open, unchanged.

        `head` is the current branch unless given; write `OWNER:BRANCH` for a fork's.
        """
        require_text("title", title)
        require_string("body", body)
        options = [f"--title={title}", *(["--draft"] if draft else [])]
        return await attempt(self._ensure_pull_request(head, base, options, body))

    async def read_issue(self, number: int) -> Result[Issue, AnyError]:
        """An issue, with its labels and the text of its comments."""
        return await attempt(self._read_issue(_number(number)))

    async def comment(self, number: int, body: str) -> Result[str, AnyError]:
        """Comment on an issue or a pull request, and give the comment's URL."""
        require_text("body", body)
        arguments = ("issue", "comment", _number(number), "--body-file=-")
        return await attempt(_text(self._invocation(*arguments, body=body)))

    async def _ensure_pull_request(
        self, head: str | None, base: str | None, options: list[str], body: str
    ) -> PullRequest:
        head = head or await Checkout(resolve_directory(self._cwd), self._timeout).current_branch()
        target = [f"--base={base}"] if base else []
        if existing := await self._find_pull_request(head, target):
            return existing
        arguments = ("pr", "create", f"--head={head}", *target, *options, "--body-file=-")
        try:
            return await _created(self._invocation(*arguments, body=body))
        except CommandFailed as error:
            failure = error
        # Another run may have come first, or only the answer was lost.
        if existing := (await attempt(self._find_pull_request(head, target))).ok():
            return existing
        raise failure

    async def _find_pull_request(self, head: str, target: list[str]) -> PullRequest | None:
        owner, _, branch = head.rpartition(":")
        filters = ("--state=open", "--limit=1000", f"--head={branch}", *target)
        listing = self._invocation("pr", "list", *filters, _json_option(_ListedPullRequest))
        for listed in await _decoded(listing, list[_ListedPullRequest]):
            if listed.comes_from(owner):
                return PullRequest(listed.number, listed.url, created=False)
        return None

    async def _read_issue(self, number: str) -> Issue:
        viewing = self._invocation("issue", "view", number, _json_option(_ViewedIssue))
        seen = await _decoded(viewing, _ViewedIssue)
        labels = tuple(label.name for label in seen.labels)
        comments = tuple(comment.body for comment in seen.comments)
        state = seen.state.lower()
        return Issue(seen.number, seen.title, seen.body, state, seen.url, labels, comments)

    def _invocation(self, *arguments: str, body: str = "") -> Invocation:
        argv = ["gh", *arguments, *([f"--repo={self._repo}"] if self._repo else [])]
        directory, env = resolve_directory(self._cwd), lay_over_host(_ENVIRONMENT)
        return Invocation(argv, directory, env, self._timeout, body.encode(errors="replace"))


def _number(number: int) -> str:
    require_count("number", number)
    return str(number)


def _json_option(shape: type[msgspec.Struct]) -> str:
    return f"--json={','.join(shape.__struct_encode_fields__)}"


async def _text(invocation: Invocation) -> str:
    _, output = await invocation.read()
    return output.decode(errors="replace").strip()


async def _decoded(invocation: Invocation, shape: type[T]) -> T:
    output = await _text(invocation)
    try:
        return msgspec.json.decode(output, type=shape)
    except msgspec.DecodeError as error:
        raise invocation.failure(f"its answer was not understood: {error}", 0, output) from error


async def _created(invocation: Invocation) -> PullRequest:
    output = await _text(invocation)
    if url := _PULL_REQUEST_URL.search(output):
        return PullRequest(int(url[1]), url[0], created=True)
    raise invocation.failure("its answer names no pull request", 0, output)
