"""Reads Codex's items as tool calls and their results, off the wire or out of a transcript."""

from __future__ import annotations

import mmap
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from ..._values.shapes import UNREADABLE
from ..._wire.decoding import MessageDecoder
from ...adapter import Denial, Tool, dig, listed, mapping, string, text_of, tools_of_kind
from .launch import EDIT, SCRIPT, SHELL, TOOL_KINDS, VIEW

RAW_CALLS = ("function_call", "custom_tool_call")
RAW_OUTPUTS = ("function_call_output", "custom_tool_call_output")

_SANDBOXED = tools_of_kind(TOOL_KINDS, "shell", "edit")
_SIMPLE_TOOLS = {
    "webSearch": ("web_search", "query"),
    "imageView": (VIEW, "path"),
    "imageGeneration": ("image_generation", "revisedPrompt"),
    "sleep": ("sleep", "durationMs"),
}
_WORD_START = re.compile(r"(?=[A-Z])")
_EXIT_CODE = re.compile(r"^Process exited with code (-?\d+)$", re.MULTILINE)
_REJECTED = re.compile(
    r"patch rejected|\w+ failed|apply_patch verification failed|unsupported |Script failed"
    r"|unable to \w+ image|Exit code: [1-9]"
)
_BY_POLICY = re.compile(r"(patch rejected: |\w+ failed.*Rejected\((?!..rejected by user)).*")
_PATCH_REJECTED = re.compile(r"^patch rejected: .*", re.MULTILINE)
_BY_SANDBOX = re.compile(r"^.*: (Read-only file system|Operation not permitted).*", re.MULTILINE)
# Its sandbox stops these tools too, and Codex then reports no more than a failure.
_FILE_REFUSED = re.compile(
    r"^(Failed to (write|delete|create|remove) .*"
    r"|(apply_patch verification failed|unable to \w+ image).*Permission denied.*)",
    re.MULTILINE,
)
_PATCHED_FILE = re.compile(r"^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)", re.MULTILINE)
# After a command, a `Notice` names the options.
_ADVICE = {
    EDIT: '; a change needs access="write", and Sandbox(write=[...]) outside the work folder',
    VIEW: "; the sandbox hides credentials, and what Sandbox(hide=...) names",
}
_LONGEST_REASON = 500

NamedInput: TypeAlias = tuple[str, Mapping[str, Any]]


def script_of(command: object) -> str:
    """The command as the model wrote it, without the shell that Codex puts around it."""
    try:
        words = shlex.split(string(command))
    except ValueError:
        words = []
    return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else string(command)


def shell_call(item: Mapping[str, Any]) -> NamedInput:
    """The call behind a command's item, or a request to approve it."""
    return SHELL, {"command": script_of(item.get("command")), "cwd": item.get("cwd")}


def call_in(item: Mapping[str, Any]) -> NamedInput | None:
    """The tool's name and input, if the item is a tool call."""
    match kind := string(item.get("type")):
        case "commandExecution":
            return shell_call(item)
        case "fileChange":
            return EDIT, {"changes": listed(item.get("changes"))}
        case "dynamicToolCall" | "mcpToolCall":
            return string(item.get("tool")), mapping(item.get("arguments"))
        case "collabAgentToolCall":
            name = _WORD_START.sub("_", string(item.get("tool"))).lower()
            given = {"message": item.get("prompt"), "targets": item.get("receiverThreadIds")}
            return "wait_agent" if name == "wait" else name, {k: v for k, v in given.items() if v}
        case "subAgentActivity" if item.get("kind") == "started":
            return "spawn_agent", {"path": item.get("agentPath")}
        case _ if kind in _SIMPLE_TOOLS:
            name, field = _SIMPLE_TOOLS[kind]
            return name, {field: item.get(field)}
    return None


def lacks_input(item: Mapping[str, Any]) -> bool:
    """Whether it is a call that the provider runs itself, whose input comes only with its end."""
    kind = item.get("type")
    return kind in ("webSearch", "imageGeneration") and not item.get(_SIMPLE_TOOLS[kind][1])


def edited_by(input: Mapping[str, Any]) -> list[str]:
    """The files that an edit names, in its item's changes or in the model's own patch."""
    changes = listed(input.get("changes"))
    named = [path for c in changes for path in (dig(c, "path"), dig(c, "kind", "move_path"))]
    written = map(str.strip, _PATCHED_FILE.findall(string(input.get("input"))))
    return list(dict.fromkeys(filter(None, (*map(string, named), *written))))


def result_in(item: Mapping[str, Any]) -> tuple[str, bool]:
    """The output of a finished call, and whether it is an error."""
    status = item.get("status")
    failed = status in ("failed", "declined") or item.get("success") is False
    output = (
        string(item.get("aggregatedOutput"))
        or text_of(item.get("contentItems"))
        or text_of(dig(item, "result", "content"))
        or string(dig(item, "error", "message"))
        or _reports(item.get("agentsStates"))
    )
    if status == "declined":
        output = output or "the call was denied"
    return output, failed or item.get("exitCode") not in (None, 0)


def unapproved(item: Mapping[str, Any]) -> Denial | None:
    """Codex's refusal of an MCP tool that needs approval, where it has nobody to ask."""
    reason = string(dig(item, "error", "message"))
    refused = item.get("type") == "mcpToolCall" and "approval policy is never" in reason
    return Denial(string(item.get("tool")), reason) if refused else None


def subagents_in(item: Mapping[str, Any]) -> list[str]:
    """The threads that an item starts or speaks to."""
    named = [*listed(item.get("receiverThreadIds")), item.get("agentThreadId")]
    return [thread for thread in named if isinstance(thread, str)]


def raw_call(item: Mapping[str, Any]) -> NamedInput:
    """The tool's name and input, from the model's own words."""
    try:
        arguments = mapping(msgspec.json.decode(string(item.get("arguments"))))
    except UNREADABLE:
        arguments = {"input": item.get("input") or item.get("arguments")}
    if (name := string(item.get("name"))) == SHELL:
        return name, {"command": string(arguments.get("cmd")), "cwd": arguments.get("workdir")}
    return name, arguments


def raw_result(item: Mapping[str, Any]) -> tuple[str, bool]:
    """What the model was told of a call, and whether that is an error."""
    text = text_of(item.get("output"))
    header, _, output = text.partition("\nOutput:\n")
    if exited := _EXIT_CODE.search(header):
        return output, exited[1] != "0"
    return text, _REJECTED.match(text) is not None


def blocked(tool: str, raw_output: Mapping[str, Any]) -> Denial | None:
    """The refusal by Codex's sandbox or rules that an output shows. It has no event for these."""
    if tool == SCRIPT:
        return _blocked_in_script(text_of(raw_output.get("output")))
    output, is_error = raw_result(raw_output)
    if tool not in (*_SANDBOXED, VIEW) or not is_error:
        return None
    found = _BY_POLICY.match(output) or _BY_SANDBOX.search(output)
    found = found or (None if tool == SHELL else _FILE_REFUSED.search(output))
    return _denial(tool, found) if found else None


def all_blocked(raw_items: Iterable[Mapping[str, Any]]) -> Iterator[Denial]:
    """The same, for a stretch of the transcript."""
    tools: dict[str, str] = {}
    for item in raw_items:
        id = string(item.get("call_id"))
        if item.get("type") in RAW_CALLS:
            tools[id] = string(item.get("name"))
        elif denial := blocked(tools.get(id, ""), item):
            yield denial


def tools_missing_from(path: str, tools: Sequence[Tool]) -> list[Tool]:
    """The tools that a thread lacks, or knows with other arguments. It keeps its first for life."""
    try:
        with open(path, "rb") as file:
            header = next(_payloads([file.readline()]), None)
    except (OSError, ValueError):
        header = None
    recorded = listed(dig(header, "dynamic_tools"))
    schemas = {string(dig(tool, "name")): dig(tool, "inputSchema") for tool in recorded}
    return [tool for tool in tools if schemas.get(tool.name) != tool.input_schema]


def call_behind(path: str, turn_id: str, item_id: str) -> dict[str, Any] | None:
    """The pending call with an item's id, as the model wrote it. A script's calls are not there.

    Some providers repeat ids, so a call that has had its output is an earlier one.
    """
    entries = reversed(entries_since(path, turn_id))
    alike = (entry for entry in entries if entry.get("type") in (*RAW_CALLS, *RAW_OUTPUTS))
    latest: dict[str, Any] = next((entry for entry in alike if entry.get("call_id") == item_id), {})
    return latest if latest.get("type") in RAW_CALLS else None


def transcript_holds(path: str, text: str) -> bool:
    """Whether a message in the transcript has this text in it."""
    return bool(_lines_from(path, msgspec.json.encode(text)[1:-1]))


def entries_since(path: str, id: str) -> list[dict[str, Any]]:
    """The entries from the first that names `id`. Empty if the file cannot be read."""
    return list(_payloads(_lines_from(path, f'"{id}"'.encode()).split(b"\n")))


def _lines_from(path: str, wanted: bytes) -> bytes:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            found = data.find(wanted)
            return data[data.rfind(b"\n", 0, found) + 1 :] if found >= 0 else b""
    except (OSError, ValueError):
        return b""


def _blocked_in_script(printed: str) -> Denial | None:
    """A script prints what it likes, which is mostly its calls' results as JSON."""
    if rejected := _PATCH_REJECTED.search(printed):
        return _denial(EDIT, rejected)
    failures = (line for line in printed.split("\n") if '"exit_code":0' not in line)
    found = _BY_SANDBOX.search("\n".join(failures).replace("\\n", "\n").replace('"', "\n"))
    return _denial(SHELL, found) if found else None


def _denial(tool: str, complaint: re.Match[str]) -> Denial:
    return Denial(tool, complaint[0][:_LONGEST_REASON] + _ADVICE.get(tool, ""))


def _reports(states: object) -> str:
    return "\n".join(filter(None, (string(dig(s, "message")) for s in mapping(states).values())))


def _payloads(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for entry in map(MessageDecoder().decode, lines):
        if isinstance(payload := dig(entry, "payload"), dict):
            yield payload
