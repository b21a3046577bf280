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
    """The agent's refusal of a request."""

    code: int | None
    message: str
    data: Any = None


class JsonRpcProcess(AgentProcess):
    """Override `on_notification` and `on_request`. Neither may block."""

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
        """Send a request. `on_response` sees the raw response before any later message."""
        response = await self.requests.ask(
            lambda id: self._write(id=id, method=method, params=params), on_response
        )
        if (error := response.get("error")) is None:
            return Ok(response.get("result"))
        code = dig(error, "code")
        text = str(dig(error, "message") or error)
        return Err(RpcError(code if isinstance(code, int) else None, text, dig(error, "data")))

    def notify(self, method: str, params: object) -> None:
        """Send a message that has no response."""
        self._write(method=method, params=params)

    def respond(self, request: dict[str, Any], result: object) -> None:
        """Answer one of the agent's requests."""
        self._write(id=request["id"], result=result)

    def reject(self, request: dict[str, Any], message: str, code: int = _METHOD_NOT_FOUND) -> None:
        """Refuse one of the agent's requests."""
        self._write(id=request["id"], error={"code": code, "message": message})

    def receive(self, message: dict[str, Any]) -> None:
        if not isinstance(message.get("method"), str):
            self.requests.resolve(message.get("id"), message)
        elif message.get("id") is None:
            self.on_notification(message)
        else:
            self.on_request(message)

    def _write(self, **fields: object) -> None:
        self.send({"jsonrpc": "2.0", **fields})
