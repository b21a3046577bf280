"""An app server that plays the script in each prompt, and logs what it is sent.

Like the real one it wants the handshake first, loses an interrupt that comes before the turn has
started, and reports terminals for a while after it was told to clean them.
"""

import json
import os
import subprocess
import sys

import wire

QUIRK = os.environ.get("QUIRK")


class Server:
    def __init__(self):
        self.greeted = False
        self.loaded = set()
        self.running = {}
        self.environments = {}
        self.threads = self.turns = self.terminals = 0
        self.cleaning = False

    def send(self, *messages):
        print("\n".join(map(json.dumps, messages)), flush=True)

    def read(self):
        if not (line := sys.stdin.readline()):
            sys.exit(0)
        with open(os.environ["LOG"], "a") as log:
            log.write(line)
        return json.loads(line)

    def serve_until(self, wanted):
        while not wanted(message := self.read()):
            if "method" in message and "id" in message:
                self.handle(message)
        return message

    def handle(self, request):
        handler = getattr(self, request["method"].replace("/", "_"), None)
        if not self.greeted and request["method"] != "initialize":
            self.refuse(request, "Not initialized")
        elif handler is None or f"lacks {request['method']}" == QUIRK:
            self.refuse(request, f"Invalid request: unknown variant `{request['method']}`")
        else:
            handler(request, request["params"].get("threadId"))

    def reply(self, request, **result):
        self.send({"id": request["id"], "result": result})

    def refuse(self, request, message):
        self.send({"id": request["id"], "error": {"code": -32600, "message": message}})

    def initialize(self, request, _):
        self.greeted = True
        self.reply(request)
        self.send({"method": "configWarning", "params": {"summary": "no bubblewrap"}})

    def thread_start(self, request, _):
        self.threads += 1
        self.loaded.add(id := f"thread-{self.threads}")
        prefix, config = "shell_environment_policy.set.", request["params"]["config"]
        self.environments[id] = {
            key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)
        }
        if QUIRK == "slow first thread" and self.threads == 1:
            self.handle(self.read())
        self.reply(request, thread={"id": id})

    def thread_resume(self, request, thread):
        self.refuse(request, f"no rollout found for thread id {thread}")

    def config_read(self, request, _):
        self.reply(request, config={})

    def command_exec(self, request, _):
        self.reply(request, exitCode=int(QUIRK == "no sandbox"), stderr="bwrap: refused\n")

    def configRequirements_read(self, request, _):
        self.reply(request, requirements={"allowManagedHooksOnly": QUIRK == "no hooks"})

    def thread_inject_items(self, request, _):
        self.reply(request)

    def thread_unsubscribe(self, request, thread):
        if thread not in self.loaded:
            return self.reply(request, status="notLoaded")
        self.loaded.remove(thread)
        self.reply(request, status="unsubscribed")
        return self.send({"method": "thread/closed", "params": {"threadId": thread}})

    def thread_backgroundTerminals_list(self, request, _):
        self.reply(request, data=[{}] * self.terminals)
        self.terminals = max(0, self.terminals - self.cleaning)

    def thread_backgroundTerminals_clean(self, request, _):
        self.cleaning = True
        self.reply(request)

    def turn_interrupt(self, request, thread):
        if QUIRK == "deaf":
            return
        if self.running.get(thread) != request["params"]["turnId"]:
            self.refuse(request, "no active turn to interrupt")
            return
        self.reply(request)
        status = "completed" if QUIRK == "completes when interrupted" else "interrupted"
        self.send(wire.ends(status, thread=thread, turn=self.running.pop(thread)))

    def turn_start(self, request, thread):
        if thread not in self.loaded:
            self.refuse(request, "thread not found")
            return
        self.turns += 1
        turn = f"turn-{self.turns}"
        self.reply(request, turn={"id": turn})
        script = request["params"]["input"][-1]["text"]
        script = script.replace(wire.THREAD, thread).replace(wire.TURN, turn)
        for step in json.loads(script):
            self.play(step)

    def play(self, step):
        if "exit" in step:
            sys.exit(step["exit"])
        elif "await_file" in step:
            with open(step["await_file"]) as pipe:
                pipe.read()
        elif "daemon" in step:
            env = {**self.environments[step["thread"]], "DAEMON": step["daemon"]}
            subprocess.run(
                ["/bin/sh", "-c", "sleep 600 >&- &"], env=env, start_new_session=True, check=True
            )
        elif "terminals" in step:
            self.terminals = step["terminals"]
        else:
            if step["method"] == "turn/started":
                self.running[step["params"]["threadId"]] = step["params"]["turn"]["id"]
            self.send(step)
            if "id" in step:
                self.serve_until(lambda message: message.get("id") == step["id"])


if sys.argv[1:] != ["app-server"]:
    sys.exit(2)
Server().serve_until(lambda _: False)
