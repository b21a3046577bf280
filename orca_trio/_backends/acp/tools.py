"""Offers a run's Python tools to the agent, as an MCP server on loopback."""

from __future__ import annotations

import json

import attrs
import trio

from ...adapter import AgentProcess, HttpMcpServer, ToolOutput, ToolServer, UnsupportedFeature
from .calls import SERVER_NAME
from .quirks import Quirks
from .translator import TOOL_USE

_CONTACT_SECONDS = 5.0


class PythonTools:
    """The server lasts as long as the process, and runs each call in the turn that is live."""

    def __init__(self, agent: AgentProcess) -> None:
        self.mcp_servers: dict[str, HttpMcpServer] = {}
        """What each session is opened with."""
        self._agent = agent
        self._quirks = Quirks()
        self._server = ToolServer(agent.options.tools, self._call)

    async def start(self, quirks: Quirks) -> None:
        """Start the server if there are tools, or to learn whether the agent takes any server."""
        self._quirks, options = quirks, self._agent.options
        if options.tools or (options.mcp_servers and self._may_be_distrusted):
            url = await self._agent.nursery.start(self._server.run)
            self.mcp_servers[SERVER_NAME] = HttpMcpServer(url, self._server.headers)

    @property
    def _may_be_distrusted(self) -> bool:
        return self._quirks.tools_need_trust and not self._agent.options.trust_project

    @property
    def were_ignored(self) -> bool:
        """Whether there are tools, and the agent has not yet asked for them."""
        return bool(self.mcp_servers) and not self._server.contacted.is_set()

    async def refuse_if_ignored(self) -> None:
        """Once a session is open, raise `UnsupportedFeature` if distrust keeps the tools out."""
        if not self._may_be_distrusted:
            return
        if self.were_ignored:  # the user may have told the agent itself to trust the folder
            with trio.move_on_after(_CONTACT_SECONDS):
                await self._server.contacted.wait()
        if self.were_ignored:
            reason = "this agent takes them only in a folder that it trusts; set trust_project=True"
            raise UnsupportedFeature(
                "tools" if self._agent.options.tools else "mcp_servers", reason
            )

    async def _call(self, name: str, arguments: object) -> ToolOutput:
        if (feed := self._agent.newest_feed) is None or not feed.live:
            return ToolOutput("no conversation is running", is_error=True)
        feed.push({"method": TOOL_USE, "params": {"name": name, "arguments": arguments}})
        output = await feed.turn.call_tool(name, arguments)
        if self._quirks.parses_tool_results and _is_json_but_no_object(output.text):
            return attrs.evolve(output, text=f"Result: {output.text}")
        return output


def _is_json_but_no_object(text: str) -> bool:
    try:
        return not isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
