"""Everything needed to write a backend."""

from ._conversation.adapter import StaleTransport, Transport
from ._conversation.backend import Backend, Wrapper
from ._conversation.options import Options, RunOptions, all_but
from ._conversation.turn import Turn
from ._values.images import Image
from ._values.outcomes import Reply
from ._values.schemas import Schema
from ._values.tools import Tool, ToolOutput
from ._wire.agent import AgentProcess, Program, TranslatingBackend
from ._wire.decoding import amount, count, dig, listed, text_of
from ._wire.failures import describe_failure
from ._wire.feed import Feed
from ._wire.rpc import JsonRpcProcess, RpcError
from ._wire.translator import Translator

__all__ = [
    "AgentProcess",
    "Backend",
    "Feed",
    "Image",
    "JsonRpcProcess",
    "Options",
    "Program",
    "Reply",
    "RpcError",
    "RunOptions",
    "Schema",
    "StaleTransport",
    "Tool",
    "ToolOutput",
    "TranslatingBackend",
    "Translator",
    "Transport",
    "Turn",
    "Wrapper",
    "all_but",
    "amount",
    "count",
    "describe_failure",
    "dig",
    "listed",
    "text_of",
]
