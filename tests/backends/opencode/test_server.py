"""The driver, against a stand-in for `opencode serve`."""

import fnmatch
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Cancelled, Limits, Notice, Started, Timeouts, opencode
from orca_trio._backends.opencode.launch import survey
from orca_trio._backends.opencode.requests import BlockingRequest
from orca_trio._backends.opencode.tools import visibility
from orca_trio._wire.http import ConnectionLost, Exchange
from tests.agents.helpers import refusal_of
from tests.backends.opencode.fake_server import FakeServer
from tests.backends.opencode.wire import Response, event, prompted
from tests.support import collect, failure_of, first, is_alive, result_of


def stall(fake, *events, aborts=1):
    """Make each turn publish these, and go on until that many aborts have come."""

    async def on_prompt(session):
        response = Response("msg", session)
        fake.publish(prompted(session), *response.events, *events)
        await fake.received("/abort", aborts)
        fake.publish(response.ends(None, error={"name": "MessageAbortedError"}).events[-1])
        return response.info

    fake.on_prompt = on_prompt


async def test_a_prompt_is_sent_as_text_and_the_server_ends_with_the_run(fake):
    prompt = "/help @file " + "x" * 10**6
    assert result_of(await fake.backend().run(prompt)).output == "done"
    assert fake.bodies("/message")[0]["parts"] == [{"type": "text", "text": prompt}]
    assert fake.bodies("/abort") == []


async def test_each_server_has_a_password_of_its_own_that_no_error_shows(fake):
    leaky = fake.backend('echo "a $OPENCODE_SERVER_PASSWORD"; env | grep _PASSWORD >&2; exit 1')
    passwords = set()
    for _ in range(2):
        error = failure_of(await leaky.run("x"), "launch")
        assert "OPENCODE_SERVER_PASSWORD=" in error.stderr
        assert fake.password not in f"{error} {error!r}"
        passwords.add(fake.password)
    assert len(passwords) == 2


async def test_a_clash_over_the_database_is_tried_again_but_not_for_ever(fake):
    clash = "echo 'Error: database is locked' >&2; exit 1"
    assert "locked" in failure_of(await fake.backend(clash).run("x"), "launch").stderr
    assert len(fake.pids) == 5
    result_of(await fake.backend(f"[ -e again ] || {{ touch again; {clash}; }}").run("x"))
    assert len(fake.pids) == 7


async def test_a_server_that_is_not_on_loopback_is_refused(fake):
    fake.url = fake.url.replace("127.0.0.1", "0.0.0.0")
    assert "extra_args" in failure_of(await fake.backend().run("x"), "launch").message


async def test_a_missing_program_comes_with_an_install_hint(tmp_path):
    outcome = await opencode(command=tmp_path / "absent").run("x")
    assert "npm install -g opencode-ai" in failure_of(outcome, "launch").message


async def test_the_users_inline_configuration_is_kept(fake):
    theirs = {"model": "a/b", "experimental": {"mcp_timeout": 5}}
    result_of(await fake.backend(env={"OPENCODE_CONFIG_CONTENT": json.dumps(theirs)}).run("x"))
    config = json.loads((fake.folder / "config").read_text())
    assert (config["model"], config["experimental"]["mcp_timeout"]) == ("a/b", 5)


async def test_banners_and_broken_events_lose_nothing(fake):
    async def on_prompt(session):
        fake.write(b"data: {broken\n\ndata: [1]\n\n")
        fake.publish(None, {"type": []}, {"type": "permission.asked", "properties": 3})
        return await fake.answer(session, "half a pair: \ud83d")

    fake.on_prompt = on_prompt
    events, outcome = await collect(fake.backend("echo Welcome; echo '{}'"), "x")
    assert result_of(outcome).output == "half a pair: \ufffd"
    assert {Notice("Welcome"), Notice("{broken")} <= set(events)


async def test_an_abort_is_repeated_until_the_prompt_returns(fake):
    stall(fake, aborts=3)
    async with fake.backend().warm() as warm:
        async with warm.autonomous("x") as convo:
            await fake.received("/message")
        assert isinstance(convo.outcome, Cancelled)
        assert len(fake.bodies("/abort")) >= 3
        fake.on_prompt = fake.answer
        assert result_of(await warm.run("x")).output == "done"
    assert len(fake.pids) == 1


async def test_a_server_that_ignores_aborts_is_ended(fake):
    stall(fake, aborts=10**6)
    async with fake.backend().session() as session, session.autonomous("x") as convo:
        await first(convo, Started)
        await convo.cancel()
        assert not is_alive(*fake.pids)


async def test_heartbeats_are_not_progress(fake, nursery):
    async def beat():
        while True:
            fake.publish({"type": "server.heartbeat", "properties": {}})
            fake.publish(event("session.status", "ses_0", status={"type": "busy"}))
            await trio.sleep(0.01)

    stall(fake)
    nursery.start_soon(beat)
    outcome = await fake.backend().run("x", timeouts=Timeouts(idle=0.1))
    assert "idle" in failure_of(outcome, "timeout").message


@pytest.mark.parametrize("dies", [True, False], ids=["the process", "only its events"])
async def test_losing_the_server_is_a_crash(fake, dies):
    stall(fake)
    async with fake.backend().autonomous("x") as convo:
        await first(convo, Started)
        fake.write(None)
        if dies:
            os.kill(*fake.pids, signal.SIGKILL)
        assert failure_of(await convo.await_result(), "crashed").exit_code == (-9 if dies else None)


async def test_an_event_past_the_limit_fails_the_run(fake):
    fake.on_prompt = lambda session: fake.answer(session, "x" * 5000)
    failure_of(await fake.backend(limits=Limits(line_bytes=4000)).run("x"), "limit")


async def test_every_blocking_request_is_refused_with_a_reason(fake):
    async def on_prompt(session):
        task = Response("msg", session).tool("task", "running", {}, metadata={"sessionId": "ses_s"})
        fake.publish(prompted(session), *task.events)
        for asker in (session, "ses_s", "ses_nobodys"):
            fake.publish(event("permission.asked", asker, id=f"per_{asker}", permission="bash"))
        fake.publish(event("question.asked", session, id="que", questions=[{"question": "?"}]))
        await fake.received("/reply", 3)
        await fake.received("/question/que/reject")
        return await fake.answer(session)

    fake.on_prompt = on_prompt
    result = result_of(await fake.backend().run("x"))
    assert [denial.tool for denial in result.denials] == ["bash", "bash"]
    assert all(body["reply"] == "reject" and body["message"] for body in fake.bodies("/reply"))


async def test_directories_are_reloaded_only_when_changed_and_dropped_when_many(fake):
    def disposed():
        return [os.path.basename(d) for path, d, _ in fake.requests if path.endswith("/dispose")]

    async with fake.backend(trust_project=True).warm() as warm:
        result_of(await warm.run("x"))
        for name in "aabcde":
            (fake.folder / name / ".git").mkdir(parents=True, exist_ok=True)
            result_of(await warm.run("x", cwd=fake.folder / name))
        await fake.received("/dispose", 2)
        assert disposed() == [fake.folder.name, "a"]
        shutil.copytree(fake.home / ".config/opencode", fake.folder / "e/.opencode")
        (fake.folder / "e/.opencode/agents").mkdir()
        (fake.folder / "e/.opencode/agents/new.md").touch()
        result_of(await warm.run("x", cwd=fake.folder / "e"))
        assert disposed()[2:] == ["e"]


async def test_python_tools_need_their_token(fake):
    def word() -> str:
        """Give a word."""
        return "quince"

    async def call(headers):
        message = {"id": 1, "method": "tools/call", "params": {"name": "word"}}
        port = int(config["url"].rpartition(":")[2])
        with Exchange() as exchange:
            status = await exchange.request(port, "POST", "/", headers, message)
            return status, b"quince" in await exchange.read_all()

    stall(fake)
    async with fake.backend().autonomous("x", tools=[word]) as convo:
        await first(convo, Started)
        config = fake.bodies("/mcp")[0]["config"]
        assert await call({}) == await call({"authorization": "Bearer é".encode()}) == (401, False)
        assert await call(config["headers"]) == (200, True)
    assert len(fake.bodies("/disconnect")) == 1


async def test_a_bug_in_answering_a_request_fails_only_its_run(fake, monkeypatch):
    monkeypatch.setattr(BlockingRequest, "tell", lambda *_: 1 / 0)
    async with fake.backend(keep_daemons=True).warm() as warm, warm.session() as idle:
        result_of(await idle.run("x"))
        stall(fake, event("permission.asked", "ses_2", id="per", permission="bash"))
        failure_of(await warm.run("x"), "internal")
        assert is_alive(*fake.pids)


async def test_one_lost_connection_fails_only_its_run(fake, monkeypatch):
    async def lose(*_):
        raise ConnectionLost("reset")

    stall(fake)
    async with fake.backend(keep_daemons=True).warm() as warm, warm.autonomous("x") as other:
        await first(other, Started)
        with monkeypatch.context() as patch:
            patch.setattr(Exchange, "request", lose)
            failure_of(await warm.run("x"), "crashed")
        assert other.outcome is None
    assert isinstance(other.outcome, Cancelled)


@pytest.mark.parametrize("harmed", ["a plugin that no file names", "a launcher that uses npm"])
async def test_a_skip_that_does_harm_gets_a_server_that_installs(fake, harmed):
    shutil.rmtree(fake.home / ".config")
    loaded = {"type": "orca.loaded", "properties": {"directory": str(fake.folder), "plugins": 2}}
    npx = '[ -z "$npm_config_registry" ] || { echo npm error code ERR_INVALID_URL >&2; exit 1; }'
    agent = fake.backend(npx) if "launcher" in harmed else fake.backend(says=loaded)
    result_of(await agent.run("x"))
    assert len(fake.pids) == 2
    assert len(fake.bodies("/message")) == 1
    assert (fake.folder / "registry").read_text() == ""


@pytest.mark.parametrize(
    ("name", "text", "is_code"),
    [
        ("project/opencode.json", '{"plugin": ["theirs"]}', True),
        ("project/opencode.json", '{"plugin": [ ], "model": "plugin"}', False),
        ("project/opencode.jsonc", '{\n  // "plugin": ["theirs"]\n}', False),
        ("project/.opencode/opencode.jsonc", '{"plugin": [\n  // why\n  "theirs"]}', True),
        ("project/.opencode/plugins/mine.ts", "", True),
        ("project/.opencode/skills/tools/helper.js", "", False),
        ("project/tools/build.js", "", False),
        (".config/opencode/tool/mine.js", "", True),
        (".config/opencode/config.json", '{"plugin": [["theirs", {}]]}', True),
    ],
)
def test_only_the_users_own_code_needs_the_install(tmp_path, name, text, is_code):
    root = tmp_path.resolve()
    (root / "project/.git").mkdir(parents=True)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)
    assert survey(root / "project", {"HOME": str(root)}).has_users_code is is_code


@pytest.mark.parametrize(
    ("package", "pending"),
    [
        ('{"dependencies": {"@opencode-ai/plugin": "1"}}', False),
        ('{"dependencies": {"leftpad": "*"}}', True),
        ('{"devDependencies": {"leftpad": "*"}}', True),
        ('{"dependencies": [', False),
    ],
)
def test_dependencies_that_the_lock_lacks_need_the_install(tmp_path, package, pending):
    home = FakeServer(tmp_path).home
    (home / ".config/opencode/package.json").write_text(package)
    found = survey(tmp_path, {"HOME": str(home)})
    assert found.installs_pending is found.users_packages_pending is pending


async def test_requests_cannot_be_capped_without_the_plugin(fake):
    async with fake.backend(env={"OPENCODE_PURE": "1"}).warm() as warm:
        result_of(await warm.run("hi"))
        assert "--pure" in refusal_of(await warm.run("hi", limits=Limits(requests=3)), "limits")


async def test_one_run_without_plugins_does_not_stop_the_sharing(fake):
    agent = fake.backend()
    result_of(await agent.run("x", env={"OPENCODE_PURE": "1"}))
    async with agent.warm() as warm:
        async with warm.session(keep_daemons=True) as idle:
            result_of(await idle.run("x"))
            result_of(await warm.run("x", keep_daemons=True))
    assert len(fake.pids) == 2


@pytest.mark.parametrize("env", [{}, {"OPENCODE_PURE": "1"}], ids=["found out", "foreseen"])
async def test_what_needs_the_plugin_is_refused_by_a_server_without_it(fake, env, monkeypatch):
    monkeypatch.setattr("orca_trio._backends.opencode.process._PLUGIN_SECONDS", 0.01)
    async with fake.backend(env=env).warm() as warm:
        for access in ("write", "read-only"):
            outcome = await warm.run("x", sandbox=True, access=access)
            assert "sandbox=False" in refusal_of(outcome, "sandbox")
        (fake.folder / "opencode.json").write_text('{"permission": {"bash": "deny"}}')
        assert "trust_project=True" in refusal_of(await warm.run("x"), "trust_project")
        assert fake.bodies("/message") == []
        (fake.folder / "opencode.json").unlink()
        (fake.folder / "AGENTS.md").write_text("Mind the medlars.")
        result_of(await warm.run("x"))
    assert "Mind the medlars." in fake.bodies("/message")[0]["system"]


@pytest.mark.parametrize("holder", ["dead", "alive", "elsewhere"])
def test_an_install_lock_is_expired_only_if_its_holder_has_died(tmp_path, holder):
    key = hashlib.sha1(f"npm-install:{tmp_path}/.config/opencode".encode()).hexdigest()
    (lock := tmp_path / f".local/state/opencode/locks/{key}.lock").mkdir(parents=True)
    pid = (
        os.getpid() if holder == "alive" else int(subprocess.check_output(["sh", "-c", "echo $$"]))
    )
    hostname = "another" if holder == "elsewhere" else socket.gethostname()
    (lock / "meta.json").write_text(json.dumps({"pid": pid, "hostname": hostname}))
    (lock / "heartbeat").touch()
    survey(tmp_path, {"HOME": str(tmp_path)})
    assert ((lock / "heartbeat").stat().st_mtime == 0) == (holder == "dead")


SERVERS = st.integers(0, 2**11 - 1).map(lambda number: f"orca{number:011b}")


@given(st.none() | SERVERS, SERVERS)
def test_denials_alone_hide_every_tool_server_but_a_sessions_own(own, other):
    def hidden(server):
        denials = [pattern for pattern, allowed in visibility(own).items() if not allowed]
        return any(fnmatch.fnmatchcase(f"{server}_add", pattern) for pattern in denials)

    assert hidden(other) == (other != own)
    assert own is None or not hidden(own)


def test_the_http_client_is_loaded_only_when_it_is_used():
    code = "import sys, orca_trio; orca_trio.opencode(); sys.exit('h11' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
