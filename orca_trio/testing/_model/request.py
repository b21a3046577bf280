"""One recorded request to the model, and the conversation so far that it carries."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import attrs

ApiName: TypeAlias = Literal["messages", "responses", "chat", "gemini"]

ENDPOINTS: dict[str, ApiName] = {
    "/messages": "messages",
    "/messages/count_tokens": "messages",
    "/responses": "responses",
    "/chat/completions": "chat",
    ":generateContent": "gemini",
    ":streamGenerateContent": "gemini",
    ":countTokens": "gemini",
}
"""How each path that is served ends, and the API that it belongs to."""

# The CLIs send these in the user's name, but no user wrote them.
_INJECTED = (
    "<system-reminder>",
    "<environment_context>",
    "<session_context>",
    "<turn_aborted>",
    "<subagent_notification>",
    "<task-notification>",
    "<command-name>/clear<",
    "<local-command-",
    "<image",
    "</image>",
    "# AGENTS.md instructions",
)
_CALLS = ("tool_use", "function_call", "custom_tool_call", "function")
_SYSTEM_ROLES = ("system", "developer")

_SIDE_JOB = re.compile(r"\btitle|\bsummar", re.IGNORECASE)
_COMPACTION_PROMPTS = (
    "Your task is to create a detailed summary",
    "CONTEXT CHECKPOINT COMPACTION",
    "<state_snapshot>",
)
_TIME_STAMP = re.compile(r"\A<current_datetime>.*</current_datetime>\s*")  # Copilot CLI adds it
# Claude Code passes on a message that came during a turn in this frame, with no user's role.
_MID_TURN = re.compile(
    r"The user sent a new message while you were working:\n(.*?)\n\nThis is how Claude Code", re.S
)
_OPENING = 300  # characters of a system prompt, enough to hold its statement of the job
_NOT_PROSE = {"type", "role", "id", "call_id", "tool_use_id", "signature", "cache_control"}
_NOT_PROSE |= {"tool_call_id", "thoughtSignature"}
_IMAGE_DATA = {"source", "image_url", "inlineData"}


@attrs.frozen
class UserText:
    text: str


@attrs.frozen
class ModelTurn:
    """One earlier response of the model."""

    text: str
    call_ids: tuple[str, ...]


HistoryEntry = UserText | ModelTurn


def items_of(body: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "contents" in body:
        return [_gemini_message(content) for content in body["contents"]]
    items = body.get("messages") or body.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def _gemini_message(content: Mapping[str, Any]) -> dict[str, Any]:
    """One of Gemini's contents, in the form that the other APIs give a message."""
    blocks = []
    for part in content.get("parts", ()):
        if "functionCall" in part:
            blocks.append({"type": "function_call", **part["functionCall"]})
        else:
            blocks.append({"thinking": part.get("text")} if part.get("thought") else part)
    return {"role": "assistant" if content.get("role") == "model" else "user", "content": blocks}


def texts_of(content: Any) -> list[str]:
    """The text blocks of a message's content, without tool results or reasoning."""
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content or () if "text" in block]


def read_history(body: Mapping[str, Any]) -> list[HistoryEntry]:
    return list(_entries(items_of(body)))


def _entries(items: list[dict[str, Any]]) -> Iterator[HistoryEntry]:
    # The Responses API spreads one response over several adjacent items.
    response: list[dict[str, Any]] = []
    for item in items:
        if item.get("role") == "assistant" or item.get("type") in (*_CALLS, "reasoning"):
            response.append(item)
            continue
        if response:
            yield _model_turn(response)
            response = []
        if item.get("role") == "user":
            texts = (_TIME_STAMP.sub("", text) for text in texts_of(item.get("content")))
            yield from (UserText(text) for text in texts if not text.lstrip().startswith(_INJECTED))
        elif item.get("role") == "system":
            yield from map(UserText, _MID_TURN.findall("\n".join(texts_of(item.get("content")))))
    if response:
        yield _model_turn(response)


def _model_turn(items: list[dict[str, Any]]) -> ModelTurn:
    contents = [item.get("content") for item in items if item.get("role") == "assistant"]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    blocks += [call for item in items for call in item.get("tool_calls") or ()]
    calls = [part for part in (*items, *blocks) if part.get("type") in _CALLS]
    return ModelTurn(
        text="".join(text for content in contents for text in texts_of(content)),
        call_ids=tuple(call.get("call_id") or call.get("id", "") for call in calls),
    )


@attrs.frozen
class OfferedTool:
    name: str
    namespace: str | None = None
    parameters: tuple[str, ...] = ()


@attrs.frozen(repr=False)
class ModelRequest:
    """One request that a CLI sent to a `ScriptedModel`, in the form of the API that it speaks.

    Example:
        request = await model.wait_for_request()
        assert "Be brief." in request.text
    """

    path: str
    """The URL's path, without a query string."""
    body: dict[str, Any]
    """The JSON, as it was sent."""
    headers: Mapping[str, str] = attrs.field(factory=dict)
    """The HTTP headers, with their names in lower case."""

    @property
    def model(self) -> str:
        """The model asked for."""
        named_in_path = re.search(r"/models/([^:]+):", self.path)
        return named_in_path[1] if named_in_path else str(self.body.get("model", ""))

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of the tools on offer, without their namespaces."""
        return tuple(tool.name for tool in offered_tools(self))

    @property
    def text(self) -> str:
        """All the text that the model was shown: system prompt, messages, calls and results."""
        return "\n".join([*self._system_texts(), *_prose(items_of(self.body))])

    @property
    def prompt(self) -> str:
        """The newest text from the user, leaving out context that the CLI injected."""
        entries = reversed(read_history(self.body))
        return next((entry.text for entry in entries if isinstance(entry, UserText)), "")

    @property
    def side(self) -> bool:
        """Whether this is housekeeping (a title, a summary, a token count) and not a turn."""
        if counts_tokens(self) or self.body.get("max_tokens") == 1:
            return True
        if self.tools == ("respond_in_schema",):  # how Qwen Code asks for a verdict
            return True
        prompt = self.prompt
        if any(marker in prompt for marker in _COMPACTION_PROMPTS):
            return True
        # Having no tools is not enough to tell: a real turn may have them all turned off.
        texts = self._system_texts()
        if self.path.endswith("/chat/completions"):  # its system prompt is its first message
            first = [item for item in items_of(self.body)[:1] if item.get("role") in _SYSTEM_ROLES]
            texts = [text for item in first for text in texts_of(item.get("content"))]
        openings = (text[:_OPENING] for text in texts)
        return not self.body.get("tools") and any(map(_SIDE_JOB.search, openings))

    def _system_texts(self) -> list[str]:
        for_gemini = (self.body.get("systemInstruction") or {}).get("parts")
        return texts_of(self.body.get("system") or self.body.get("instructions") or for_gemini)

    def __repr__(self) -> str:
        return f"<ModelRequest {self.path} model={self.model!r} prompt={self.prompt[:80]!r}>"


def api_of(request: ModelRequest) -> ApiName:
    return next(api for ending, api in ENDPOINTS.items() if request.path.endswith(ending))


def counts_tokens(request: ModelRequest) -> bool:
    return request.path.endswith(("/count_tokens", ":countTokens"))


def wants_stream(request: ModelRequest) -> bool:
    return bool(request.body.get("stream")) or request.path.endswith(":streamGenerateContent")


def offered_tools(request: ModelRequest) -> list[OfferedTool]:
    offered = []
    for entry in request.body.get("tools") or ():
        if entry.get("type") == "namespace":
            offered += [_offered(tool, entry["name"]) for tool in entry["tools"]]
        elif api_of(request) == "gemini":
            offered += [_offered(tool, None) for tool in entry.get("functionDeclarations", ())]
        else:
            offered.append(_offered(entry.get("function") or entry.get("custom") or entry, None))
    if any(tool.name == "tool_call" for tool in offered):
        offered += map(OfferedTool, deferred_tools(request))
    return offered


def deferred_tools(request: ModelRequest) -> list[str]:
    """The tools that Qwen Code only lists in a reminder, to be reached through `tool_call`."""
    reminders = (text for text in _prose(items_of(request.body)) if text.startswith("<system-"))
    lists = (text for text in reminders if "reachable through `tool_search`" in text)
    return [name for text in lists for name in re.findall(r'^- "([^"]+)"', text, re.MULTILINE)]


def conversation_key(request: ModelRequest) -> str:
    """What tells this conversation from others; each CLI puts its session id somewhere else.

    Gemini CLI, Copilot CLI and Qwen Code send none, so all their conversations count as one.
    """
    return str(
        request.body.get("prompt_cache_key")
        or request.headers.get("x-session-affinity")
        or request.body.get("metadata")
    )


def _offered(tool: Mapping[str, Any], namespace: str | None) -> OfferedTool:
    schema = (
        tool.get("input_schema") or tool.get("parameters") or tool.get("parametersJsonSchema") or {}
    )
    name = tool.get("name") or tool["type"]
    return OfferedTool(name, namespace, tuple(schema.get("properties", ())))


def _prose(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for member in value:
            yield from _prose(member)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key not in _NOT_PROSE and key not in _IMAGE_DATA:
                yield from _prose(member)
