"""Everything needed to write a backend. The built-in ones are written on it too."""

from ._conversation.adapter import StaleTransport, Transport
from ._conversation.backend import Backend, Wrapper
from ._conversation.options import Limits, Options, RunOptions, Timeouts, all_but
from ._conversation.sink import RunSoFar
from ._conversation.turn import Turn
from ._process.descendants import CONVERSATION_VARIABLE
from ._sandbox.bounds import Bounds
from ._sandbox.confinement import Confinement, open_confinement, write_private
from ._values.errors import (
    AnyError,
    BackendFailed,
    Err,
    FailureKind,
    Ok,
    OrcaError,
    Result,
    UnsupportedFeature,
)
from ._values.events import (
    Event,
    Notice,
    Retrying,
    Started,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
    UserMessage,
)
from ._values.images import Image
from ._values.mcp_servers import HttpMcpServer, McpServer, StdioMcpServer
from ._values.outcomes import Reply, Usage
from ._values.requests import Allow, ApprovalRequest, Denial, Deny, Question, ToolKind
from ._values.schemas import Schema
from ._values.tools import Tool, ToolOutput
from ._wire.agent import AgentProcess, TranslatingBackend
from ._wire.decoding import amount, count, dig, listed, mapping, string, text_of
from ._wire.failures import describe_failure, seconds_until
from ._wire.feed import Feed
from ._wire.gate import follow_links, judge, notice_of_left_out
from ._wire.mcp import ToolServer, answer_mcp, refuse_mcp
from ._wire.mcp_watch import watch_mcp_servers
from ._wire.prices import load_prices, priced
from ._wire.program import PROCESS_OPTIONS, Program, cwd_as_text
from ._wire.rpc import JsonRpcProcess, RpcError
from ._wire.translator import CallFacts, Translator, tools_of_kind

__all__ = [
    "CONVERSATION_VARIABLE",
    "PROCESS_OPTIONS",
    "AgentProcess",
    "Allow",
    "AnyError",
    "ApprovalRequest",
    "Backend",
    "BackendFailed",
    "Bounds",
    "CallFacts",
    "Confinement",
    "Denial",
    "Deny",
    "Err",
    "Event",
    "FailureKind",
    "Feed",
    "HttpMcpServer",
    "Image",
    "JsonRpcProcess",
    "Limits",
    "McpServer",
    "Notice",
    "Ok",
    "Options",
    "OrcaError",
    "Program",
    "Question",
    "Reply",
    "Result",
    "Retrying",
    "RpcError",
    "RunOptions",
    "RunSoFar",
    "Schema",
    "StaleTransport",
    "Started",
    "StdioMcpServer",
    "TextDelta",
    "ThinkingDelta",
    "Timeouts",
    "Tool",
    "ToolCall",
    "ToolKind",
    "ToolOutput",
    "ToolResult",
    "ToolServer",
    "TranslatingBackend",
    "Translator",
    "Transport",
    "Turn",
    "UnsupportedFeature",
    "Usage",
    "UsageUpdate",
    "UserMessage",
    "Wrapper",
    "all_but",
    "amount",
    "answer_mcp",
    "count",
    "cwd_as_text",
    "describe_failure",
    "dig",
    "follow_links",
    "judge",
    "listed",
    "load_prices",
    "mapping",
    "notice_of_left_out",
    "open_confinement",
    "priced",
    "refuse_mcp",
    "seconds_until",
    "string",
    "text_of",
    "tools_of_kind",
    "watch_mcp_servers",
    "write_private",
]
