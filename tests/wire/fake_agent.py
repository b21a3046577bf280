"""An agent that serves several turns at once. A prompt names a method below, and its arguments.

Every prompt that it reads is added to the file that `LOG` names.
"""

import json
import os
import queue
import select
import subprocess
import sys
import threading
import time

writing = threading.Lock()


class Work:
    def __init__(self, order):
        self.order = order
        self.inbox = queue.SimpleQueue()

    def run(self):
        name, *arguments = self.order["prompt"].split()
        answer = getattr(self, name)(*arguments)
        self.send(end=json.dumps(answer))

    def send(self, **fields):
        with writing:
            print(json.dumps({"run": self.order["run"], **fields}), flush=True)

    def spawn(self, **how):
        env = {**os.environ, "ORCA_TRIO_CONVERSATION": self.order["run"]}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.Popen(["sleep", "600"], env=env, **quiet, **how).pid

    def pid(self):
        return os.getpid()

    def long(self, size):
        self.send(text="x" * int(size))
        return os.getpid()

    def echo(self):
        return self.order["note"]

    def die(self):
        os._exit(3)

    def go_deaf(self):
        """Answer, and exit without reading as soon as more is sent."""
        self.send(end=str(os.getpid()))
        select.select([sys.stdin], [], [])
        os._exit(3)

    def daemon(self):
        pid = self.spawn(start_new_session=True)
        time.sleep(0.03)  # start times are in hundredths of a second
        return pid

    def stall(self, stop_takes="0"):
        """Start a command and a helper, and leave both running when told to stop."""
        command, helper = self.spawn(start_new_session=True), self.spawn()
        self.send(text=json.dumps({"agent": os.getpid(), "command": command, "helper": helper}))
        self.inbox.get()
        time.sleep(float(stop_takes))

    def ask(self):
        self.send(request="may I?")
        while "response" not in (message := self.inbox.get()):
            pass
        self.send(text=message["response"])
        return message["response"]

    def ask_for_nobody(self):
        self.send(request="may I?", owner="nobody")
        return self.inbox.get()["response"]

    def call_tool(self):
        import http.client

        server = self.order["mcp"]
        call = {"name": "double", "arguments": {"number": 21}}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
        replies = []
        for headers in ({}, server["headers"]):
            connection = http.client.HTTPConnection(server["url"].removeprefix("http://"))
            connection.request("POST", "/", body, headers)
            response = connection.getresponse()
            replies.append([response.status, response.read().decode()])
        return replies


def serve():
    works = {}
    for line in sys.stdin.buffer.raw:
        message = json.loads(line.decode())
        if "reset" in message:
            if os.path.exists(fuse := os.environ["LOG"] + ".fuse"):
                os.remove(fuse)
                os._exit(3)
            Work(message).send(was_reset=True)
        elif "prompt" not in message:
            works[message["run"]].inbox.put(message)
        else:
            with open(os.environ["LOG"], "a") as log:
                print(message["prompt"], file=log)
            works[message["run"]] = work = Work(message)
            if message["prompt"] == "go_deaf":
                work.run()
            threading.Thread(target=work.run, daemon=True).start()


if __name__ == "__main__":
    serve()
