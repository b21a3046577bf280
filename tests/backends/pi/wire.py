"""Records as Pi 1.12.0 writes them. Only the standard library, as the fake uses them too."""

import json

USAGE = {"input": 10, "output": 2, "cacheRead": 3, "cacheWrite": 4, "cost": {"total": 0.5}}
SETTLED = {"type": "agent_settled", "aborted": False}
BEGUN = [
    {"type": "response", "command": "prompt", "success": True, "data": {"disposition": "started"}},
    {"type": "agent_start"},
    {"type": "message_end", "message": {"role": "user", "content": "hello"}},
]


def delta(text, kind="text_delta"):
    update = {"type": kind, "contentIndex": 0, "delta": text}
    return {"type": "message_update", "usage": USAGE, "assistantMessageEvent": update}


def response(*content, stop="stop", **fields):
    message = {"role": "assistant", "timestamp": 1, "usage": USAGE, **fields}
    return [
        {"type": "message_start", "message": {**message, "content": [], "stopReason": "pending"}},
        *(delta(block["text"]) for block in content if block["type"] == "text"),
        {"type": "message_end", "message": {**message, "content": [*content], "stopReason": stop}},
    ]


def says(text, **fields):
    return response({"type": "text", "text": text}, **fields)


def calls(name, arguments, output="", *, failed=False, id="call-1"):
    block = {"type": "toolCall", "id": id, "name": name, "arguments": arguments}
    call = {"toolCallId": id, "toolName": name}
    result = {"content": [{"type": "text", "text": output}], "details": {}}
    return [
        *response(block, stop="toolUse"),
        {"type": "tool_execution_start", **call, "args": arguments},
        {"type": "tool_execution_end", **call, "result": result, "isError": failed},
    ]


def retries(error, text=""):
    return [
        *says(text, stop="error", errorMessage=error),
        {"type": "agent_end", "willRetry": True},
        {"type": "auto_retry_start", "attempt": 1, "delayMs": 2000, "errorMessage": error},
    ]


def compacts(*, will_retry):
    result = {"summary": "so far", "usage": USAGE}
    return [
        {"type": "agent_end", "willRetry": False},
        {"type": "compaction_start", "reason": "overflow"},
        {"type": "compaction_end", "result": result, "aborted": False, "willRetry": will_retry},
    ]


def facts(**told):
    return ui("setStatus", statusKey="orca-trio-facts", statusText=json.dumps(told))


def ui(method, **fields):
    return {"type": "extension_ui_request", "id": f"ui-{method}", "method": method, **fields}
