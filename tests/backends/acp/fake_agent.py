"""A strict ACP agent: it exits with a complaint on anything that the protocol forbids.

Its argument is JSON: `script` for every prompt, `capabilities`, `version`, `name`, and `refuse`,
which maps methods to errors. Each step of a script is a list, of a method below and its arguments.
"""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

CONFIG = json.loads(sys.argv[1])
CAPABILITIES = CONFIG["capabilities"]
MODELS = ["small", "large"]


class Cancelled(Exception):
    pass


def require(condition, complaint):
    if not condition:
        sys.exit(f"protocol violation: {complaint}")


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def receive():
    if not (line := sys.stdin.readline()):
        sys.exit(0)
    message = json.loads(line)
    require(message.get("jsonrpc") == "2.0", "no jsonrpc field")
    return message


def start_server(server):
    """Wait for its first line, and say nothing if there is none, as real agents do."""
    env = os.environ | {each["name"]: each["value"] for each in server["env"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([server["command"], *server["args"]], env=env, **pipes)
    process.stdout.readline()
    return process


class Agent:
    greeted = False
    deaf = False
    wakes = False

    def __init__(self):
        self.sessions = {}
        self.opened = 0
        self.servers = []

    def serve(self):
        while True:
            message = receive()
            method, params = message["method"], message["params"]
            require(self.greeted != (method == "initialize"), f"{method} is out of order")
            if method in CONFIG.get("refuse", {}):
                send(id=message["id"], error=CONFIG["refuse"][method])
            elif method != "session/cancel":
                handle = getattr(self, method.replace("/", "_"))
                send(id=message["id"], **handle(**params))
            if self.wakes:
                self.wakes = False
                self.say("a job has finished")
                require(receive()["method"] == "session/cancel", "late work was not cancelled")
                Path(CONFIG["stopped"]).touch()
            if self.deaf:
                select.select([sys.stdin], [], [])
                sys.exit(3)

    def initialize(self, protocolVersion, clientCapabilities):
        require(protocolVersion == 1, "unknown version")
        self.greeted = True
        version = CONFIG.get("version", 1)
        greeting = {"protocolVersion": version, "agentCapabilities": CAPABILITIES}
        return {"result": {**greeting, "agentInfo": {"name": CONFIG.get("name", "fake")}}}

    def session_new(self, cwd, mcpServers, systemPrompt=None, history=(), id=None):
        require(os.path.isabs(cwd), "the directory is not absolute")
        for server in mcpServers:
            require("command" in server or "mcpCapabilities" in CAPABILITIES, "HTTP not offered")
            if "command" in server and not CONFIG.get("drops_servers"):
                self.servers.append(start_server(server))
        if systemPrompt is not None:
            self.require_offered("systemPrompt")
        self.opened += 1
        self.id = id or f"s-{os.getpid()}-{self.opened}"
        self.sessions[self.id] = {"history": list(history), "model": MODELS[0]}
        self.sessions[self.id] |= {"system": systemPrompt, "servers": mcpServers}
        return {"result": {**self.settings(), **({} if id else {"sessionId": self.id})}}

    def session_load(self, sessionId, **place):
        require(CAPABILITIES.get("loadSession"), "load was not offered")
        self.id = sessionId
        self.say("an old answer")
        return self.session_new(**place, history=["loaded"], id=sessionId)

    def session_resume(self, sessionId, **place):
        self.require_offered("resume")
        return self.session_new(**place, history=["resumed"], id=sessionId)

    def session_fork(self, sessionId, **place):
        self.require_offered("fork")
        return self.session_new(**place, history=["forked"])

    def session_close(self, sessionId):
        self.require_offered("close")
        del self.sessions[sessionId]
        return {"result": {}}

    def session_set_config_option(self, sessionId, configId, value):
        require(configId == "llm", "unknown setting")
        if value not in MODELS:
            return {"error": {"code": -32602, "message": "Invalid params"}}
        self.sessions[sessionId]["model"] = value
        return {"result": self.settings()}

    def session_prompt(self, sessionId, prompt):
        images = CAPABILITIES.get("promptCapabilities", {}).get("image")
        require(images or all(block["type"] == "text" for block in prompt), "images not offered")
        self.id, self.prompt = sessionId, prompt
        self.sessions[sessionId]["history"].append(text := prompt[0]["text"])
        self.response = {"result": {"stopReason": "end_turn"}}
        script = json.loads(text) if text.startswith("[[") else CONFIG["script"]
        try:
            for name, *arguments in () if text.strip().startswith("/") else script:
                getattr(self, name)(*arguments)
        except Cancelled:
            return {"result": {"stopReason": "cancelled"}}
        return self.response

    def require_offered(self, action):
        require(action in CAPABILITIES.get("sessionCapabilities", {}), f"{action} was not offered")

    def settings(self):
        group = {"group": "all", "options": [{"value": model} for model in MODELS]}
        current = self.sessions[self.id]["model"]
        setting = {"id": "llm", "category": "model", "currentValue": current, "options": [group]}
        return {"configOptions": [setting]}

    # The steps of a script.

    def update(self, kind, fields):
        update = {"sessionUpdate": kind, **fields}
        send(method="session/update", params={"sessionId": self.id, "update": update})

    def say(self, text):
        self.update("agent_message_chunk", {"content": {"type": "text", "text": text}})

    def report(self):
        facts = {"pid": os.getpid(), "prompt": self.prompt, "env": dict(os.environ)}
        self.say(json.dumps({**self.sessions[self.id], **facts}))

    def shell(self, command):
        call = {"toolCallId": command, "title": "sh", "kind": "execute"}
        self.update(
            "tool_call", {**call, "status": "in_progress", "rawInput": {"command": command}}
        )
        output = subprocess.run(command, shell=True, capture_output=True, text=True).stdout
        content = [{"type": "content", "content": {"type": "text", "text": output}}]
        self.update("tool_call_update", {**call, "status": "completed", "content": content})

    def request(self, method, params):
        send(id=0, method=method, params={"sessionId": self.id, **params})
        while (answer := receive()).get("method") == "session/cancel":
            pass
        require(answer.get("id") == 0, "a request went unanswered")
        self.say(json.dumps(answer.get("result") or answer["error"]))

    def stall(self, cancels_lost=0):
        for _ in range(cancels_lost + 1):
            require(receive().get("method") == "session/cancel", "a request came during a turn")
        raise Cancelled

    def respond(self, response):
        self.response = response

    def wake_later(self):
        """After this turn, speak unprompted, and touch the file `stopped` once cancelled."""
        self.wakes = True

    def go_deaf(self):
        """After this turn, exit without reading as soon as more is sent."""
        self.deaf = True

    def exit(self, code):
        sys.exit(code)


if __name__ == "__main__":
    Agent().serve()
