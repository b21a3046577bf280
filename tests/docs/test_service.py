"""The manual's web service, run as a process and used over HTTP."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trio

from tests.support import processes_with, until

PAGE = Path(__file__).parents[2] / "docs/embedding.md"
[SERVICE] = re.findall(r"```py\n(.*?)```", PAGE.read_text(), flags=re.DOTALL)
TOKEN = "placeholder-token"
WITH_A_FAKE = """
import functools, runpy, orca_trio
from orca_trio.testing import FakeBackend, Say, Shell, Stall

def reply(call):
    if call.prompt == "stall":
        return Stall()
    if call.prompt.startswith("$"):
        return [Shell(call.prompt[1:]), lambda call: f"heard {call.messages}"]
    return Say("é\\n\\u2028", repeat=5)

orca_trio.select_backend = functools.partial(FakeBackend, reply)
runpy.run_path("service.py", run_name="__main__")
"""


class Service:
    def __init__(self, process, client, folder):
        self.process, self.client, self.folder = process, client, folder

    def start(self, prompt):
        response = self.client.post("/runs", content=prompt)
        assert response.status_code == 201
        return f"/runs/{response.json()['id']}"

    @contextmanager
    def watch(self, run, last=None):
        """Gives an iterator of each message's id, or None, and its data."""
        headers = {} if last is None else {"Last-Event-ID": last}
        with self.client.stream("GET", f"{run}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield messages(response.iter_lines())

    def read(self, run, last=None):
        with self.watch(run, last) as stream:
            return list(stream)

    def status(self, path, content=b""):
        return self.client.post(path, content=content).status_code


def messages(lines):
    for line in lines:
        fields = dict(each.split(": ", 1) for each in [line, *iter(lines.__next__, "")])
        yield fields.get("id"), json.loads(fields["data"])


def next_of(stream, kind):
    return next(data for _, data in stream if data["type"] == kind)


@contextmanager
def running(folder):
    (folder / "service.py").write_text(SERVICE)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "PORT": "0", "SERVICE_TOKEN": TOKEN}
    place = {"cwd": folder, "env": env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WITH_A_FAKE], **place) as process:
        try:
            [url] = re.findall(r"http://127\.0\.0\.1:\d+", process.stderr.readline())
            # The server drops a connection whose body it refused, maybe just as that is reused.
            headers = {"Authorization": f"Bearer {TOKEN}", "Connection": "close"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield Service(process, client, folder)
            process.terminate()
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running(tmp_path_factory.mktemp("service")) as service:
        yield service


def test_it_is_under_100_lines():
    assert len(SERVICE.splitlines()) < 100


def test_a_stream_resumes_after_any_event(service):
    run = service.start("talk")
    whole = service.read(run)
    assert [name for name, _ in whole] == [*map(str, range(len(whole) - 1)), "end"]
    assert whole[-1][1]["output"] == "é\n\u2028" * 5
    for position, (name, _) in enumerate(whole[:-1], 1):
        assert service.read(run, name) == whole[position:]
    assert service.read(run, "999") == whole[-1:]
    assert service.client.get(f"{run}/events", headers={"Last-Event-ID": "end"}).status_code == 204


def test_an_approval_outlives_a_connection_and_a_message_reaches_the_agent(service):
    run = service.start("$env > allowed")
    with service.watch(run) as stream:
        approval = next_of(stream, "approval")
    assert approval["command"] == "env > allowed"
    with service.watch(run, "0") as stream:
        assert next_of(stream, "approval") == approval
        assert service.status(f"{run}/messages", "be brief") == 204
        answer = f"{run}/approvals/{approval['key']}"
        assert [service.status(answer, "allow"), service.status(answer, "allow")] == [204, 404]
        assert next_of(stream, "success")["output"] == "heard ['be brief']"
    assert TOKEN not in (service.folder / "allowed").read_text()
    assert service.status(f"{run}/messages", "too late") == 409


def test_anything_but_allow_refuses(service):
    run = service.start("$touch refused")
    with service.watch(run) as stream:
        service.status(f"{run}/approvals/{next_of(stream, 'approval')['key']}", "do not allow")
        assert next_of(stream, "success")["denials"][0]["reason"] == "do not allow"
    assert not (service.folder / "refused").exists()


def test_bad_requests_are_refused(service):
    run = service.start("stall")
    for path in ("/runs", f"{run}/messages"):
        assert [service.status(path, body) for body in (b"", b" ", b"\xff")] == [400] * 3
    assert service.status("/runs", b"x" * (2**20 + 1)) == 413
    assert service.status("/runs/none/messages", "hi") == 404
    assert service.status(f"{run}/approvals/none", "allow") == 404
    for last in ("soon", "-2", "1.5"):
        assert (
            service.client.get(f"{run}/events", headers={"Last-Event-ID": last}).status_code == 400
        )
    assert service.client.delete(run).status_code == 204
    assert service.read(run)[-1][1]["reason"] == "cancelled over HTTP"


def test_a_request_needs_the_token(service):
    events = service.client.base_url.join(f"{service.start('talk')}/events")
    with httpx.Client(trust_env=False) as stranger:
        assert stranger.post(events.join("/runs"), content="talk").status_code == 401
        answers = [stranger.get(events, params={"token": each}) for each in ("", "é", TOKEN)]
    assert [answer.status_code for answer in answers] == [401, 401, 200]


def test_only_so_many_runs_are_kept(service):
    service.read(old := service.start("talk"))
    stalled = [service.start("stall") for _ in range(32)]
    assert service.status("/runs", "one more") == 429
    assert service.client.get(f"{old}/events").status_code == 404
    assert {service.client.delete(run).status_code for run in stalled} == {204}
    assert service.read(service.start("talk"))[-1][1]["type"] == "success"


def test_sigterm_ends_every_stream_and_leaves_no_process(tmp_path):
    with running(tmp_path) as service:
        busy = service.start("$setsid sleep 601 & touch running; sleep 600")
        asking = service.start("$touch never")
        with service.watch(busy) as first, service.watch(asking) as second:
            service.status(f"{busy}/approvals/{next_of(first, 'approval')['key']}", "allow")
            next_of(second, "approval")
            trio.run(until, (tmp_path / "running").exists)
            service.process.send_signal(signal.SIGTERM)
            for stream in (first, second):
                assert next_of(stream, "cancelled")["reason"] == "the service is stopping"
        assert service.process.wait(60) == 0
        assert [p for p in processes_with("HOME", str(tmp_path)) if "sleep" in p.name()] == []
    trio.run(until, lambda: not processes_with("HOME", str(tmp_path)))  # the guardian follows
