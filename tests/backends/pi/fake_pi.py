"""Pi's RPC mode with our extension loaded. The prompt names a scene; FAULT names a defect."""

import json
import os
import sys

import wire

FAULT = os.environ.get("FAULT")
COMMAND = "/orca-trio "


def write(*records):
    print("\n".join(map(json.dumps, records)), flush=True)


def read():
    line = sys.stdin.readline()
    return json.loads(line) if line else sys.exit(0)


def respond(command, data=None):
    fields = {"id": command.get("id"), "command": command["type"], "data": data}
    write({"type": "response", "success": True, **fields})


def ask(dialog):
    write(dialog)
    reply = read()
    assert (reply["type"], reply["id"]) == ("extension_ui_response", dialog["id"]), reply
    return reply


class Pi:
    def __init__(self):
        self.sessions = 1
        self.id = f"{os.getpid()}-1"

    def get_commands(self, command):
        respond(command, {"commands": [] if FAULT == "no-extension" else [{"name": "orca-trio"}]})

    def new_session(self, command):
        if FAULT != "keeps-session":
            self.sessions += 1
            self.id = f"{os.getpid()}-{self.sessions}"
        respond(command, {"cancelled": FAULT == "keeps-session"})

    def abort(self, command):
        respond(command)

    def prompt(self, command):
        assert FAULT != "no-extension", "this would have gone to the model"
        if command["message"].startswith(COMMAND):
            self.extension(json.loads(command["message"].removeprefix(COMMAND)))
            respond(command, None if FAULT == "old" else {"disposition": "handled"})
        else:
            SCENES[command["message"]]()

    def extension(self, request):
        if FAULT == "throws":
            return write({"type": "extension_error", "event": "command", "error": "no such API"})
        if request["action"] == "resume" and FAULT != "starts-afresh":
            self.id = request["id"]
        cwd = "/" if FAULT == "moves" else os.getcwd()
        facts = {
            "sessionId": self.id,
            "cwd": cwd,
            "model": "m",
            "inputs": ["text"],
            "effort": "off",
        }
        return write(wire.ui("setStatus", statusKey="orca-trio", statusText=json.dumps(facts)))


def hello():
    write(*wire.BEGUN, *wire.says("hi"), wire.SETTLED)


def dialogs():
    write(*wire.BEGUN)
    for method in ("select", "confirm", "input", "editor"):
        assert ask(wire.ui(method, title="Sure?"))["cancelled"] is True
    write(*wire.says("refused"), wire.SETTLED)


def approval():
    write(*wire.BEGUN)
    request = json.dumps({"action": "approve", "name": "bash", "input": {"command": "ls \ud83d"}})
    reply = ask(wire.ui("input", title="orca-trio", placeholder=request))
    write(*wire.says(reply["value"]), wire.SETTLED)


def slow_start():
    """Like Pi, it would lose an abort that came before the run began."""
    write(wire.ui("notify", message="preparing"))
    ask(wire.ui("confirm", title="Ready?"))
    write(*wire.BEGUN)
    abort = read()
    assert abort["type"] == "abort"
    write(*wire.says("an ordinary end"), wire.SETTLED)
    respond(abort)


def half_a_line():
    write(*wire.BEGUN, *wire.says("hi"), {"type": "agent_end", "willRetry": False})
    sys.stdout.write('{"type": "agent_sett')
    sys.exit(0)


def answers_and_dies():
    hello()
    sys.exit(1)


SCENES = {
    scene.__name__: scene
    for scene in (hello, dialogs, approval, slow_start, half_a_line, answers_and_dies)
}

if __name__ == "__main__":
    assert sys.argv[1:4] == ["--mode", "rpc", "--extension"]
    assert os.path.isfile(sys.argv[4])
    pi = Pi()
    while True:
        command = read()
        getattr(pi, command["type"])(command)
