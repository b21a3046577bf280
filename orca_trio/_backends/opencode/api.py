"""Requests to one OpenCode server."""

from __future__ import annotations

import base64
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import attrs
import trio

from ..._conversation.options import Limits
from ..._values.errors import AnyError, BackendFailed
from ..._wire.decoding import MessageDecoder, Stray, dig, listed
from ..._wire.http import BodyTooLong, ConnectionLost, Exchange, OutOfDescriptors
from .launch import USERNAME

TAG = "opencode"
_DECODER = MessageDecoder(Any)
_SHOWN_CHARS = 1000


@attrs.frozen
class Response:
    """A status, and the JSON or text that came with it."""

    status: int
    body: Any


@attrs.frozen(repr=False)
class Api:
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
    ) -> Response:
        """Make a request about a directory. Any status is a response."""
        target = f"{path}?directory={quote(directory, safe='', errors='surrogateescape')}"
        try:
            with Exchange(turn_queue) as exchange:
                status = await self.begin(exchange, method, target, body)
                data = await exchange.read_all(limit)
        except (BodyTooLong, OutOfDescriptors) as error:
            raise BackendFailed(TAG, str(error), "limit") from None
        except ConnectionLost as error:
            raise await self._explain_loss(error) from None
        decoded = _DECODER.decode(data.replace(self._password.encode(), b"<password>"))
        return Response(status, decoded.text if isinstance(decoded, Stray) else decoded)


def refusal(request: str, response: Response) -> BackendFailed:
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
