"""The command line, with each real CLI."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
import trio

from orca_trio._backends.selection import PROGRAMS
from orca_trio.testing import Answer, Say, Shell, WriteFile
from tests.agents.helpers import LONG_COMMAND, everything_running, put, sleepers, tool_is_running
from tests.agents.test_mcp import call, small_server
from tests.agents.test_recovery import PRICED_MODELS, note, notes
from tests.cli.running import COMMAND
from tests.mcp_servers import TOKEN
from tests.support import is_alive, until

pytestmark = pytest.mark.agents


async def orca_trio(model, *arguments):
    """The stdout of a command that succeeds."""
    streams = {"capture_stdout": True, "capture_stderr": True, "check": False}
    argv = [*COMMAND, *arguments]
    done = await trio.run_process(argv, env=model.env, cwd=model.workdir, **streams)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    await until(lambda: not everything_running(model), seconds=5)  # the guardian follows its host
    return done.stdout.decode()


async def test_demo(name, model):
    shown = await orca_trio(model, "demo", "--backend", name)
    assert f"the real {name} CLI" in shown
    assert shown.count("✓") == 13


async def test_run_and_resume(name, model):
    prompt = model.prompt(Shell("touch made"), Say("made it"), text="quince")
    printed = await orca_trio(model, "run", "--backend", name, "--json", prompt)
    *events, outcome = map(json.loads, printed.splitlines())
    assert {"started", "tool_call", "tool_result", "text_delta"} <= {e["type"] for e in events}
    assert (outcome["type"], outcome["output"]) == ("success", "made it")
    assert (model.workdir / "made").exists()
    again = ("--resume", outcome["session_id"], model.prompt(Say("back")))
    assert await orca_trio(model, "run", "--backend", name, *again) == "back\n"
    assert "quince" in [request for request in model.requests if not request.side][-1].text


async def test_write_opens_one_folder_and_json_says_what_each_call_does(name, model):
    for folder in ("opened", "closed"):
        (model.home / folder).mkdir()
    line, file = "touch ~/opened/a ~/closed/a", model.home / "opened/b"
    prompt = model.prompt(Shell(line), WriteFile(file, "x\n"))
    flags = ("--backend", name, "--json", "--write", "../home/opened")
    printed = map(json.loads, (await orca_trio(model, "run", *flags, prompt)).splitlines())
    calls = [(e["kind"], e["command"], e["paths"]) for e in printed if e["type"] == "tool_call"]
    assert calls == [("shell", line, []), ("edit", None, [str(file)])]
    assert sorted(path.name for path in (model.home / "opened").iterdir()) == ["a", "b"]
    assert list((model.home / "closed").iterdir()) == []


async def test_ctrl_c(name, model):
    argv = [*COMMAND, "run", "--backend", name, model.prompt(LONG_COMMAND)]
    place = {"env": model.env, "cwd": model.workdir, "stdout": subprocess.DEVNULL}
    process = await trio.lowlevel.open_process(argv, **place)
    try:
        await tool_is_running(model)
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130
    finally:
        process.kill()
    assert sleepers(model) == []
    await until(lambda: not everything_running(model), seconds=5)


async def test_doctor(name, model):
    shown = await orca_trio(model, "doctor")
    assert f"{name:<9}{PROGRAMS[name].tested_version}, the tested version" in shown


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def test_doctor_finds_each_login_and_changes_nothing(model, tmp_path):
    async def logins(env):
        before = contents(Path(env["HOME"]))
        done = await trio.run_process([*COMMAND, "doctor"], env=env, capture_stdout=True)
        assert contents(Path(env["HOME"])) == before
        assert b"placeholder" not in done.stdout
        return re.findall(r"login: (\w+)", done.stdout.decode())

    bare = {"PATH": model.env["PATH"], "HOME": str(tmp_path)}
    assert await logins(model.env) == ["found"] * 4
    assert await logins(bare) == ["none"] * 4
    await trio.run_process(["codex", "login", "--with-api-key"], env=bare, stdin=b"placeholder")
    assert await logins({**bare, "ANTHROPIC_API_KEY": "placeholder"}) == ["found"] * 4


async def test_a_ci_step(name, model):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (model.workdir / "verdict.json").write_text(json.dumps(schema))
    flags = ["--schema=verdict.json", "--system-prompt=Mind the medlar.", "--max-requests=5"]
    argv = [*COMMAND, "run", f"--backend={name}", *flags, model.prompt(Answer({"ok": True}))]
    place = {"env": model.env, "cwd": model.workdir}
    done = await trio.run_process(argv, stdin=b"+quince\n", capture_stdout=True, **place)
    assert done.stdout == b'{"ok":true}\n'
    request = next(request for request in model.requests if not request.side)
    assert "+quince" in request.text
    assert "medlar" in request.text
    await until(lambda: not everything_running(model), seconds=5)


async def test_a_chain_has_its_servers_and_a_killed_host_leaves_none(name, model, tmp_path):
    first = "codex" if name == "pi" else "pi"
    put(tmp_path / "bin" / first, "#!/bin/sh\nexit 1\n").chmod(0o755)
    docs = small_server(
        tmp_path / "docs.log", args=["lingers"], env={"LOOKUP_TOKEN": "${DOCS_KEY}"}
    )
    config = put(tmp_path / "mcp.json", {"mcpServers": {"docs": docs.entry}})
    flags = [f"--backend={first}", f"--backend={name}", f"--mcp-config={config}"]
    prompt = model.prompt(call(name, "docs", "quince"), Shell("env > seen"), LONG_COMMAND)
    env = {**model.env, "PATH": f"{tmp_path}/bin:{model.env['PATH']}", "DOCS_KEY": TOKEN}
    place = {"env": env, "cwd": model.workdir, "stdin": subprocess.DEVNULL}
    process = await trio.lowlevel.open_process([*COMMAND, "run", *flags, prompt], **place)
    try:
        await tool_is_running(model)
    finally:
        process.kill()
    await process.wait()
    assert docs.calls == [("quince", TOKEN)]
    await until(lambda: not (any(map(is_alive, docs.pids)) or everything_running(model)))
    files = {**contents(model.home), **contents(model.workdir)}
    assert [path for path, data in files.items() if data and TOKEN.encode() in data] == []


@pytest.mark.parametrize("cap", ["--max-requests=2", "--cost-budget=1e-9"])
async def test_a_cap_stops_the_run_with_exit_1(name, model, cap):
    chosen = f"{name}:{PRICED_MODELS[name]}" if name in PRICED_MODELS else name
    prompt = model.prompt(*map(note, range(9)))
    argv = [*COMMAND, "run", f"--backend={chosen}", cap, "--json", prompt]
    place = {"env": model.env, "cwd": model.workdir, "stdin": subprocess.DEVNULL}
    done = await trio.run_process(argv, capture_stdout=True, check=False, **place)
    outcome = json.loads(done.stdout.splitlines()[-1])
    if "requests" in cap:
        assert (outcome["error"]["kind"], notes(model)) == ("limit", ["0", "1"])
    else:
        assert ("budget" in outcome["reason"], len(notes(model)) < 9) == (True, True)
    assert (done.returncode, outcome["backend"]) == (1, name)
    await until(lambda: not everything_running(model), seconds=5)
