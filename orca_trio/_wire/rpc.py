"""An agent process that speaks JSON-RPC."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from .._values.errors import Err, Ok, Result
from .agent import AgentProcess
from .decoding import dig

_METHOD_NOT_FOUND = -32601


@attrs.frozen
class RpcError:
    """The agent's refusal of a request, as `JsonRpcProcess.call` returns it."""

    code: int | None
    """JSON-RPC's code, or None if the agent gave none."""
    message: str
    """The agent's own words."""
    data: Any = None
    """Any details that came with it."""


class JsonRpcProcess(AgentProcess):
    """An `AgentProcess` whose lines are JSON-RPC 2.0 messages.

    Responses go to the `call` that waits for them. Override `on_notification` and `on_request` for
    the rest. The reader calls those, so neither may block: hand a request that takes time to
    `answer`.
    """

    def on_notification(self, message: dict[str, Any]) -> None:
        """Handle a message with a `method` and no `id`. By default, the newest turn gets it."""
        super().receive(message)

    def on_request(self, message: dict[str, Any]) -> None:
        """Answer with `respond` or `reject`, now or from a task. By default it is rejected."""
        self.reject(message, f"{message['method']} is not supported by this client")

    async def call(
        self,
        method: str,
        params: object,
        on_response: Callable[[dict[str, Any]], object] | None = None,
    ) -> Result[Any, RpcError]:
        """Send a request, and wait for its response.

        Args:
            method: The request's method.
            params: Its parameters, as JSON data.
            on_response: Is given the raw response before any later message is read, even if this
                call has been cancelled by then.

        Returns:
            `Ok` with the response's `result`, or `Err` with its `error`.

        Raises:
            BackendFailed: If the process goes first.
        """
        response = await self.requests.ask(
            lambda id: self._write(id=id, method=method, params=params), on_response
        )
        if (error := response.get("error")) is None:
            return Ok(response.get("result"))
        code = dig(error, "code")
        text = str(dig(error, "message") or error)
        return Err(RpcError(code if isinstance(code, int) else None, text, dig(error, "data")))

    def notify(self, method: str, params: object) -> None:
        """Send a notification, which has no response. Never blocks."""
        self._write(method=method, params=params)

    def respond(self, request: dict[str, Any], result: object) -> None:
        """Send the result for a request that `on_request` was given. Never blocks."""
        self._write(id=request["id"], result=result)

    def reject(self, request: dict[str, Any], message: str, code: int = _METHOD_NOT_FOUND) -> None:
        """Send an error for such a request. The default code says that the method is unknown."""
        self._write(id=request["id"], error={"code": code, "message": message})

    def receive(self, message: dict[str, Any]) -> None:
        """Sort a message into a response, a notification or a request."""
        if not isinstance(message.get("method"), str):
            self.requests.resolve(message.get("id"), message)
        elif message.get("id") is None:
            self.on_notification(message)
        else:
            self.on_request(message)

    def _write(self, **fields: object) -> None:
        self.send({"jsonrpc": "2.0", **fields})
