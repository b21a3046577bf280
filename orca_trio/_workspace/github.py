"""GitHub, through the `gh` program and the login that it already has."""

from __future__ import annotations

import re
from collections.abc import Awaitable
from typing import TypeVar

import attrs
import msgspec

from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_count, require_string, require_text
from .._values.errors import AnyError, CommandFailed, Result
from .checkout import GIT_ENVIRONMENT, Checkout
from .commands import DEFAULT_TIMEOUT, Invocation, attempt, lay_over_flow
from .reporting import reported
from .targets import Target, target_of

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
    """An open pull request. `GitHub.create_pull_request` gives it."""

    number: int
    url: str
    created: bool
    """False if it was open already."""


@attrs.frozen
class Issue:
    """An issue and its discussion. `GitHub.read_issue` gives it."""

    number: int
    title: str
    body: str
    state: str
    """In lower case, such as `"open"`."""
    url: str
    labels: tuple[str, ...] = ()
    """The names of its labels."""
    comments: tuple[str, ...] = ()
    """The text of each comment."""


class GitHub:
    """A repository on GitHub. `gh()` gives one, and describes the arguments.

    A failure is an `Err` of `CommandFailed`. The `gh` program never prompts.

    For a fake, subclass it and pass an instance as `flow(gh=...)`. The subclass need not call
    `__init__`, and the methods that it does not override are the real ones.
    """

    # Class-level, so that a fake with an `__init__` of its own need not call this one.
    _made_with = Target()

    def __init__(
        self,
        cwd: StrPath | None = None,
        *,
        repo: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._made_with = Target(cwd, repo, timeout)

    async def create_pull_request(
        self,
        title: str,
        body: str = "",
        *,
        head: str | None = None,
        base: str | None = None,
        draft: bool = False,
    ) -> Result[PullRequest, AnyError]:
        """Open a pull request from a branch that has been pushed. It is safe to repeat.

        Args:
            title: Its title.
            body: Its description, in Markdown.
            head: The branch with the changes, by default the current one. Write `OWNER:BRANCH`
                for a fork's.
            base: The branch to merge into. By default, `gh` chooses.
            draft: Whether to open it as a draft.

        Returns:
            The new pull request. If one is open from `head` already (and to `base`, where that is
            given), then that one, unchanged and with `created` false.

        Raises:
            ValueError: If `title` is blank.
        """
        require_text("title", title)
        require_string("body", body)
        options = [f"--title={title}", *(["--draft"] if draft else [])]
        ensuring = self._ensure_pull_request(head, base, options, body)
        return await self._change(f"pr create {head}", ensuring)

    async def read_issue(self, number: int) -> Result[Issue, AnyError]:
        """Fetch the issue `number`, with its labels and the text of its comments.

        Raises:
            ValueError: If `number` is not above zero.
        """
        return await attempt(self._read_issue(_number(number)))

    async def comment(self, number: int, body: str) -> Result[str, AnyError]:
        """Post a comment. Repeating the call posts it again.

        Args:
            number: An issue or a pull request.
            body: The comment, in Markdown.

        Returns:
            The comment's URL.

        Raises:
            ValueError: If `number` is not above zero, or `body` is blank.
        """
        require_text("body", body)
        arguments = ("issue", "comment", _number(number), "--body-file=-")
        posting = _text(self._invocation(*arguments, body=body))
        return await self._change(f"issue comment {number}", posting)

    async def _change(self, verb: str, steps: Awaitable[T]) -> Result[T, AnyError]:
        return await reported(f"gh {verb}", self._invocation().cwd, attempt(steps))

    async def _ensure_pull_request(
        self, head: str | None, base: str | None, options: list[str], body: str
    ) -> PullRequest:
        head = head or await Checkout.of(target_of(self._made_with)).current_branch()
        base_option = [f"--base={base}"] if base else []
        if existing := await self._find_pull_request(head, base_option):
            return existing
        arguments = ("pr", "create", f"--head={head}", *base_option, *options, "--body-file=-")
        try:
            return await _created(self._invocation(*arguments, body=body))
        except CommandFailed as error:
            failure = error
        # Another run may have come first, or only the answer was lost.
        if existing := (await attempt(self._find_pull_request(head, base_option))).ok():
            return existing
        raise failure

    async def _find_pull_request(self, head: str, base_option: list[str]) -> PullRequest | None:
        owner, _, branch = head.rpartition(":")
        filters = ("--state=open", "--limit=1000", f"--head={branch}", *base_option)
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
        target = target_of(self._made_with)
        argv = ["gh", *arguments, *([f"--repo={target.repo}"] if target.repo else [])]
        directory, env = resolve_directory(target.cwd), lay_over_flow(_ENVIRONMENT)
        timeout = target.timeout or DEFAULT_TIMEOUT
        return Invocation(argv, directory, env, timeout, body.encode(errors="replace"))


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
