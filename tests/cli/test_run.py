"""`orca-trio run`, with a fake `claude` on the PATH."""

import json
import shutil
import signal
import sys

import pytest

from orca_trio import Notice, Sandbox, ToolCall, UnsupportedFeature
from orca_trio._cli import main, run_arguments
from orca_trio._sandbox.bounds import ADVICE
from orca_trio._wire.gate import notice_of_left_out
from orca_trio.testing import (
    FakeBackend,
    FakeClaude,
    Fault,
    HttpError,
    Say,
    Shell,
    Stall,
    Think,
    WriteFile,
)
from tests.cli.running import COMMAND, HOSTILE
from tests.support import until

LONG_COMMAND = Shell("setsid sleep 601 & touch running; sleep 600")


def json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_a_pipe_gets_the_exact_answer_and_stderr_a_harmless_summary(machine):
    denial = {"tool_name": "Write", "tool_use_id": "t1", "tool_input": {}}
    result = Fault.result(permission_denials=[denial])
    machine.install_claude(
        FakeClaude.command(Shell(f"touch made #{HOSTILE}"), Say(HOSTILE), result)
    )
    (machine.folder / "work").mkdir()
    done = machine.run("run", "--cwd=work", "--model=m1", "--resume=fake-7", "fix it")
    assert (done.returncode, done.stdout.decode()) == (0, f"{HOSTILE}\n")
    assert (machine.folder / "work/made").exists()
    assert "--model=m1" in (machine.folder / "arguments").read_text()
    told = done.stderr.decode()
    for part in ("using claude (the first", "Bash touch made", "denied Write", "session fake-7"):
        assert part in told
    assert told.replace("\n", "").isprintable()


def test_a_terminal_gets_a_live_view_and_a_harmless_answer(machine):
    waits = Shell("until [ -e go ]; do sleep 0.01; done")
    machine.install_claude(FakeClaude.command(waits, Say(HOSTILE)))
    with machine.on_terminal("run", "--backend=claude", HOSTILE) as (process, terminal):
        terminal.read_until("1 running")
        (machine.folder / "go").touch()
        call, answer, summary = terminal.read_all()
        assert process.wait() == 0
    assert call == f"  claude #1 Bash {waits.command}"
    assert answer == r"\u001b]0;title\u0007\u001b[2J\u009b31m\u202eevil\u000d[bold red]markup[/]"
    assert summary.startswith("✓ done")
    assert "294 tokens" in summary


def test_json_has_every_event_and_then_the_outcome(machine):
    stray_bytes = Fault.write(b"not json \xff \\ud83d\n")
    steps = (stray_bytes, Think("hm"), Shell("echo hi"), Say("é", repeat=20_000))
    machine.install_claude(FakeClaude.command(*steps))
    done = machine.run("run", "--json", "go")
    *events, outcome = json_lines(done.stdout)
    kinds = "started notice thinking_delta tool_call tool_result text_delta usage_update"
    assert {event["type"] for event in events} == set(kinds.split())
    text = "".join(event["text"] for event in events if event["type"] == "text_delta")
    assert text == outcome["output"] == "é" * 20_000
    assert (done.returncode, outcome["type"], outcome["usage"]["output"]) == (0, "success", 14)


def test_a_failure_is_exit_1_with_its_cause(machine):
    machine.install_claude(FakeClaude.command(HttpError(401)))
    done = machine.run("run", "--json", "go")
    error = json_lines(done.stdout)[-1]["error"]
    assert (done.returncode, error["tag"], error["kind"]) == (1, "BackendFailed", "auth")
    assert "failed: claude (auth)" in done.stderr.decode()


def test_stdin_is_read_as_an_editor_saved_it(machine):
    machine.install_claude(FakeClaude.command())
    claude = machine.bin / "claude"
    claude.write_text(claude.read_text().replace("exec ", 'tee "$HOME/wire" | '))
    machine.env["ORCA_BACKEND"] = "claude"
    done = machine.run("run", "-", input="\ufeffcafé\r\nau lait\r\n".encode())
    assert done.returncode == 0
    assert "named by ORCA_BACKEND" in done.stderr.decode()
    sent = json_lines((machine.folder / "wire").read_bytes())
    [prompt] = [message["message"] for message in sent if message["type"] == "user"]
    assert '"café\\nau lait\\n"' in json.dumps(prompt, ensure_ascii=False)


def test_stdin_that_is_not_utf8_is_refused(machine):
    done = machine.run("run", "-", input="café".encode("utf-16"))
    assert done.returncode == 2
    assert b"save it as UTF-8" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a command"),
        (["run", " "], "PROMPT is empty"),
        (["run", "\udcff"], "not valid Unicode"),
        (["run", "--backend=gpt", "go"], "invalid choice"),
        (["run", "--backend=pi", "--backend=gpt:5", "go"], "invalid choice: 'gpt'"),
        (["run", "--backend=pi:", "go"], "model is empty"),
        (["run", "--backend=pi:a", "--model=b", "go"], "leave one model out"),
        (["run", "--backend=pi:a", "--backend=pi", "--model=b", "go"], "leave one model out"),
        (["run", "--max-requests=0", "go"], "whole number above 0"),
        (["run", "--max-requests=1.5", "go"], "whole number above 0"),
        (["run", "--cost-budget=$1", "go"], "dollars above 0"),
        (["run", "--cost-budget=nan", "go"], "dollars above 0"),
        (["run", "--timeout=nan", "go"], "seconds above 0"),
        (["run", "--cwd=/no/such/folder", "go"], "not a directory"),
        (["run", "--resume=--help", "go"], "cannot start with a dash"),
        (["run", "--write=/no/such/folder", "go"], "does not exist"),
        (["run", "--write=", "go"], "does not exist"),
        (["run", "--write=.", "--no-sandbox", "go"], "--no-sandbox lifts it"),
        (["run", "--write=.", "--access=full", "go"], "--access full lifts it"),
        (["run", "--write=.", "--access=read-only", "go"], "contradicts"),
        (["run", "go", "\x1b[2J"], r"\u001b[2J"),
    ],
)
def test_a_mistake_is_exit_2_with_a_message(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err


@pytest.fixture
def run_a_fake(monkeypatch, tmp_path):
    """Runs the command in `tmp_path` with a `FakeBackend`, and gives the options that it got."""

    def run(script, *flags):
        fake = FakeBackend(script)
        (tmp_path / ".git").mkdir(exist_ok=True)
        (tmp_path / ".git/HEAD").touch()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(run_arguments, "_choose_backend", lambda named: (fake, None))
        main(["run", *flags, "go"])
        return fake.calls[0].options

    return run


@pytest.mark.default_sandbox
def test_the_safety_flags_become_options(run_a_fake, tmp_path, monkeypatch, capfd):
    for name in ("work", "a", "b"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    plain = run_a_fake("done")
    assert (plain.sandbox, plain.trust_project) == (None, False)
    wider = run_a_fake("done", "--cwd=work", "--write", "a", "--write=~/b", "--trust-project")
    assert (wider.sandbox, wider.trust_project) == (
        Sandbox(write=[tmp_path / "a", tmp_path / "b"]),
        True,
    )
    assert run_a_fake("done", "--no-sandbox").sandbox is False
    assert "on the command line" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("step", "flag"),
    [
        (WriteFile(".git/hooks/pre-commit", ""), "--write PATH"),
        (Notice(ADVICE), "--write PATH; sandbox=False is --no-sandbox"),
        (notice_of_left_out([".mcp.json"]), "--trust-project"),
        (UnsupportedFeature("sandbox", "pass sandbox=False"), "--no-sandbox"),
    ],
)
@pytest.mark.default_sandbox
def test_advice_that_names_an_option_is_followed_by_its_flag(run_a_fake, step, flag, capfd):
    run_a_fake(step)
    assert capfd.readouterr().err.endswith(f" is {flag}\n")


def test_json_and_the_display_say_what_a_call_does(run_a_fake, tmp_path, capfd):
    paths = ["a.py", "/elsewhere/\udcff"]
    edit = ToolCall("1", "patch", {"command": "*** Begin"}, kind="edit", paths=paths)
    shell = ToolCall("2", "exec", {"why": "to see"}, kind="shell", command="ls")
    run_a_fake([edit, shell], "--json")
    printed, told = capfd.readouterr()
    calls = [line for line in json_lines(printed) if line["type"] == "tool_call"]
    assert [(call["kind"], call["command"], call["paths"]) for call in calls] == [
        ("edit", None, [str(tmp_path / "a.py"), "/elsewhere/?"]),
        ("shell", "ls", []),
    ]
    assert "#1 patch a.py, /elsewhere/\\udcff\n" in told
    assert "#1 exec ls\n" in told


def test_without_any_agent_it_points_to_doctor(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("ORCA_BACKEND", raising=False)
    assert main(["run", "go"]) == 1
    assert "orca-trio doctor" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_cleans_up_before_the_exit(machine, stop):
    machine.install_claude(FakeClaude.command(LONG_COMMAND))
    with machine.start("run", "--json", "go") as process:
        await until((machine.folder / "running").exists)
        process.send_signal(stop)
        process.send_signal(stop)
        stdout, stderr = process.communicate()
    assert process.returncode == 128 + stop
    assert json_lines(stdout)[-1]["reason"] == stop.name
    assert b"session fake-" in stderr
    assert b"Traceback" not in stderr


async def test_under_nohup_a_hangup_does_not_stop_the_run(machine):
    waits = Shell("touch running; until [ -e hung-up ]; do sleep 0.01; done")
    machine.install_claude(FakeClaude.command(waits, Say("finished")))
    with machine.start("run", "go", command=[shutil.which("nohup"), *COMMAND]) as process:
        await until((machine.folder / "running").exists)
        process.send_signal(signal.SIGHUP)
        (machine.folder / "hung-up").touch()
        stdout, _ = process.communicate()
    assert process.returncode == 0
    assert b"finished" in stdout


async def test_a_closed_pipe_stops_even_a_silent_agent(machine):
    machine.install_claude(FakeClaude.command(LONG_COMMAND))
    with machine.start("run", "--json", "go") as process:
        await until((machine.folder / "running").exists)
        process.stdout.close()
        assert process.wait(30) == 1
        told = process.stderr.read()
    assert b"cancelled" in told
    assert b"Traceback" not in told


def test_a_pipe_that_nobody_reads_does_not_block_the_timeout(machine, full_pipe):
    machine.install_claude(FakeClaude.command(Stall("so far")))
    with machine.start("run", "--json", "--timeout=0.5", "go", stdout=full_pipe) as process:
        assert process.wait(30) == 1
        told = process.stderr.read()
    assert b"total timeout" in told
    assert b"the output is incomplete" in told


def test_a_closed_stderr_does_not_fail_the_run(machine):
    machine.install_claude(FakeClaude.command(Shell("true"), Say("fine")))
    done = machine.run("run", "go", command=["/bin/sh", "-c", 'exec "$@" 2>&-', "sh", *COMMAND])
    assert (done.returncode, done.stdout) == (0, b"fine\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_an_answer_that_cannot_be_written_is_no_success(machine):
    machine.install_claude(FakeClaude.command(Say("fine")))
    with open("/dev/full", "wb") as full, machine.start("run", "go", stdout=full) as process:
        assert b"cannot write to stdout: No space left" in process.communicate()[1]
    assert process.returncode == 1
