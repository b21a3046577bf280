"""Pike, a small stand-in for an agent's CLI: `pike_agent.py HOME KIND TEXT COMMAND [FLAG=VALUE]`.

It reads `{"prompt": ...}` lines, and writes JSON lines. It really runs its command, keeps its
sessions in HOME, and reports the tokens of each model response by themselves.
"""

import json
import os
import subprocess
import sys

home, kind, text, command, *rest = sys.argv[1:]
flags = dict(flag.partition("=")[::2] for flag in rest)


def send(type, **fields):
    print(json.dumps({"type": type, **fields}), flush=True)


def use_tool():
    line = command or "true"
    send("call", id="c1", command=line)
    refused = flags.get("--access") == "read-only"
    if "--ask" in flags and not refused:
        send("permit", id="c1", command=line)
        refused = not json.loads(sys.stdin.readline()).get("allow")
    if refused:
        send("result", id="c1", output="refused", is_error=True)
    else:
        done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
        send("result", id="c1", output=done.stdout, is_error=done.returncode != 0)
    send("usage", input_tokens=100, output_tokens=7, total_tokens=107)


def take_turn(request):
    session = request.get("resume")
    if session and not os.path.exists(os.path.join(home, session)):
        return send("error", message="no such session", missing=True)
    if not session or request.get("fork"):
        session = os.urandom(8).hex()
        os.mkdir(os.path.join(home, session))
    send("session", id=session)
    if kind in ("tool", "late_fail"):
        use_tool()
    if kind in ("fail", "late_fail"):
        return send("error", message="the model refused", status=400)
    send("text", text=text)
    if kind != "stall":
        send("usage", input_tokens=100, output_tokens=7, total_tokens=107)
        send("end", answer=text, stop_reason="max_tokens" if kind == "cut_off" else "end_turn")
    return None


while line := sys.stdin.readline():
    if "prompt" in (request := json.loads(line)):
        take_turn(request)
    elif "stop" in request:
        send("error", message="stopped")
