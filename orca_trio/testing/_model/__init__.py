"""A scripted model API on loopback, against which real agent CLIs run with no account."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, Self

import trio

from ..._tasks import open_plain_nursery
from ..._values.outcomes import Usage
from ..._wire.http import Client, HttpRequest, serve
from .._steps import Step
from . import reply
from .home import Home, HomeSetup, open_home
from .playback import Responder
from .request import ENDPOINTS, ModelRequest
from .scripts import ModelScripts

__all__ = ["ModelRequest", "ScriptedModel"]


class ScriptedModel:
    """A model API on loopback that follows scripts, for testing with real CLIs and no account.

    For the length of an `async with` block it serves four APIs (Anthropic's Messages, OpenAI's
    Responses and chat completions, and Gemini's), and keeps a throwaway home and working directory.
    `options` points a backend at them: Claude Code, Codex, OpenCode or Pi, or `acp()` with Gemini
    CLI, Copilot CLI or Qwen Code. It can be entered once, and what describes the server or the
    home raises `RuntimeError` before that.

    The default sandbox applies as it does in production: commands can change `workdir` and their
    temp folder but not `home`, and get no placeholder key. On a host that cannot confine, add
    `sandbox=False`.

    A follow-up message that names no script continues the current one, and past a script's end
    the model says "done".

    Args:
        *default_steps: The script of conversations that have none from `prompt` or `when`.
        subscription: Whether Claude Code gets a placeholder for a plan's token, and not for an API
            key. It then meets a `UsageLimit` as a subscriber does.
        chat_completions: Whether OpenCode and Pi are set up to speak chat completions, and not
            Anthropic's API.
        repeat_call_ids: Whether every tool call has the same id, as with some providers.

    Raises:
        TypeError: For anything that is no `Step`.

    Example:
        async with ScriptedModel() as model:
            prompt = model.prompt(Shell("touch made"), Say("made it"))
            outcome = await claude(**model.options).run(prompt)
            assert (model.workdir / "made").exists()
    """

    USAGE: ClassVar[Usage] = reply.USAGE
    """What every response reports."""

    def __init__(
        self,
        *default_steps: Step,
        subscription: bool = False,
        chat_completions: bool = False,
        repeat_call_ids: bool = False,
    ) -> None:
        self.requests: list[ModelRequest] = []
        """All that the CLIs have sent, oldest first."""
        self._scripts = ModelScripts(default_steps)
        self._setup = HomeSetup(subscription, chat_completions)
        self._repeat_call_ids = repeat_call_ids
        self._arrival = trio.Event()
        self._block: AbstractAsyncContextManager[None] | None = None
        self._opened: tuple[str, Home] | None = None
        self._closed = False

    def prompt(self, *steps: Step, text: str = "do the task") -> str:
        """Make a prompt that has a script of its own.

        Args:
            *steps: What the model answers it with.
            text: What it starts with. A tag that names the script follows.
        """
        return f"{text} [{self._scripts.add_tagged(steps)}]"

    def when(self, substring: str, *steps: Step) -> None:
        """Give a script to the prompts that hold some text, for code that writes its own prompts.

        Args:
            substring: What to look for. A tag from `prompt` wins over it, and so does a later call.
            *steps: What the model answers those prompts with.
        """
        if not isinstance(substring, str):
            raise TypeError(f"expected the text to look for, got {substring!r}")
        self._scripts.add_matching(substring, steps)

    async def wait_for_request(
        self, predicate: Callable[[ModelRequest], object] | None = None
    ) -> ModelRequest:
        """Wait for a request, and return the first that matches, even if it came earlier.

        Args:
            predicate: Says whether a request matches. By default, any that is not `side` does.

        Raises:
            trio.ClosedResourceError: If the model's block ends first.
        """
        await trio.lowlevel.checkpoint()
        seen = 0
        while True:
            for request in self.requests[seen:]:
                if predicate(request) if predicate is not None else not request.side:
                    return request
            if self._closed:
                raise trio.ClosedResourceError("the model stopped before such a request came")
            seen = len(self.requests)
            await self._arrival.wait()

    @property
    def url(self) -> str:
        """The server's address, without `/v1`."""
        return self._address_and_home()[0]

    @property
    def home(self) -> Path:
        """The throwaway home folder."""
        return self._address_and_home()[1].path

    @property
    def workdir(self) -> Path:
        """An empty git repository, outside the home."""
        return self._address_and_home()[1].workdir

    @property
    def env(self) -> dict[str, str]:
        """A whole environment for the CLIs. Only `PATH` comes from the host's."""
        return self._address_and_home()[1].env

    @property
    def config_files(self) -> tuple[Path, ...]:
        """The CLI configuration files in the home."""
        return self._address_and_home()[1].config_files

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments that point a backend at this model: `claude(**model.options)`."""
        return {"env": dict(self.env), "inherit_env": False, "cwd": self.workdir}

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("a ScriptedModel can be entered only once")
        self._block = self._serving()
        await self._block.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        assert self._block is not None
        return await self._block.__aexit__(kind, error, traceback)  # noqa: ASYNC102  # it shields itself

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        async with open_plain_nursery() as nursery:
            try:
                url = await nursery.start(serve, self._handle)
                async with open_home(url, self._setup) as home:
                    self._opened = (url, home)
                    yield
            finally:
                self._closed = True
                self._arrival.set()
                nursery.cancel_scope.cancel()

    def _address_and_home(self) -> tuple[str, Home]:
        if self._opened is None:
            raise RuntimeError("enter the model first: `async with ScriptedModel() as model`")
        return self._opened

    async def _handle(self, http: HttpRequest, client: Client) -> None:
        if http.method != "POST" or not http.path.endswith(tuple(ENDPOINTS)):
            await client.send_nothing(404)
        elif (body := _json_object(http.body)) is None:
            await client.send_nothing(400)
        else:
            request = ModelRequest(http.path, body, http.headers)
            self.requests.append(request)
            self._arrival.set()
            self._arrival = trio.Event()
            await Responder(request, client, self._repeat_call_ids).respond(self._scripts)


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
