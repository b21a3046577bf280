"""Messages as Codex 0.177.4 writes them. The fake imports this too, so it needs no packages."""

THREAD, TURN = "thread-1", "turn-1"


def note(method, thread=THREAD, turn=TURN, **params):
    return {"method": method, "params": {"threadId": thread, "turnId": turn, **params}}


def item(stage, type, id, thread=THREAD, turn=TURN, **fields):
    return note(f"item/{stage}", thread, turn, item={"type": type, "id": id, **fields})


def begins(thread=THREAD, turn=TURN):
    started = {"threadId": thread, "turn": {"id": turn, "status": "inProgress"}}
    return [
        {"method": "turn/started", "params": started},
        item("started", "userMessage", "prompt", thread, turn),
        item("completed", "userMessage", "prompt", thread, turn),
    ]


def ends(status="completed", error=None, thread=THREAD, turn=TURN):
    ended = {"id": turn, "status": status, "error": error, "items": []}
    return {"method": "turn/completed", "params": {"threadId": thread, "turn": ended}}


def delta(text, id="message", **place):
    return note("item/agentMessage/delta", itemId=id, delta=text, **place)


def says(text, id="message", phase=None, **place):
    return [
        item("started", "agentMessage", id, text="", phase=phase, **place),
        delta(text, id, **place),
        item("completed", "agentMessage", id, text=text, phase=phase, **place),
    ]


def runs(command, output="", exit_code=0, id="call", **place):
    status = "failed" if exit_code else "completed"
    result = {"aggregatedOutput": output, "exitCode": exit_code, "status": status}
    return [
        item("started", "commandExecution", id, command=command, cwd="/w", **place),
        item("completed", "commandExecution", id, command=command, cwd="/w", **result, **place),
    ]


def raw(name, arguments, output, id="raw"):
    call = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
    result = {"type": "function_call_output", "call_id": id, "output": output}
    return [note("rawResponseItem/completed", item=each) for each in (call, result)]


def spawns(child, id="spawn", **place):
    fields = {"tool": "spawnAgent", "prompt": "help", **place}
    return [
        item("started", "collabAgentToolCall", id, receiverThreadIds=[], **fields),
        item("completed", "collabAgentToolCall", id, receiverThreadIds=[child], **fields),
    ]


def counts(responses, **place):
    """The count after the thread's nth response."""
    last = {
        "inputTokens": 17,
        "cachedInputTokens": 3,
        "cacheWriteInputTokens": 4,
        "outputTokens": 2,
    }
    total = {name: tokens * responses for name, tokens in last.items()}
    return note("thread/tokenUsage/updated", tokenUsage={"last": last, "total": total}, **place)


def retries(cause, status=None):
    info = {"responseStreamDisconnected": {"httpStatusCode": status}}
    error = {"message": "Reconnecting... 1/5", "additionalDetails": cause, "codexErrorInfo": info}
    return note("error", error=error, willRetry=True)
