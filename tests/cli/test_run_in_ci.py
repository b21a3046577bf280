"""What a CI step gives `orca-trio run`: piped input, files, caps and several backends."""

import json
import os
import socket
import subprocess
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from orca_trio import BackendFailed, Limits, Usage, UsageUpdate
from orca_trio._backends.selection import BACKENDS
from orca_trio._cli import files, main, stdin
from orca_trio._conversation.options import out_of_requests
from orca_trio.testing import Answer, FakeBackend, FakeClaude, Stall

needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it needs /proc")


@pytest.fixture
def agents(monkeypatch, tmp_path):
    """Makes each backend a fake with the given script, and gives the calls of them all."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCA_BACKEND", "claude")
    monkeypatch.delenv("ORCA_BACKEND_MODEL", raising=False)
    monkeypatch.setattr(stdin, "FIRST_SILENCE_SECONDS", 0.02)
    monkeypatch.setattr(stdin, "LATER_SILENCE_SECONDS", 0.02)
    monkeypatch.setattr(FakeBackend, "counts_requests", True)
    calls = []

    def reply(script, call):
        calls.append(call)
        return script() if callable(script) else script

    def install(**scripts):
        for name, script in scripts.items():
            monkeypatch.setitem(
                BACKENDS, name, partial(FakeBackend, partial(reply, script), tag=name)
            )
        return calls

    return install


@contextmanager
def as_stdin(file):
    before = os.dup(0)
    os.dup2(file.fileno(), 0)
    try:
        yield
    finally:
        os.dup2(before, 0)
        os.close(before)


@contextmanager
def piped_from(script):
    """A pipeline, as a shell makes one: only the producer holds the end that is written."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", script], **streams) as producer:
        try:
            with as_stdin(producer.stdout):
                yield producer
        finally:
            producer.kill()


def refusal(capfd, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments, "go"])
    return capfd.readouterr().err.splitlines()[-1]


def test_piped_input_reaches_the_cli_after_the_prompt(machine):
    machine.install_claude(FakeClaude.command())
    claude = machine.bin / "claude"
    claude.write_text(claude.read_text().replace("exec ", 'tee "$HOME/wire" | '))
    assert machine.run("run", "Review", input="\ufeff-é\r\n+e\r\n".encode()).returncode == 0
    assert r'"Review\n\n<stdin>\n-é\n+e\n</stdin>"' in (machine.folder / "wire").read_text()


@pytest.mark.parametrize(
    ("content", "prompt"),
    [("", "go"), (" \n", "go"), ("x" * 3_000_000, f"go\n\n<stdin>\n{'x' * 3_000_000}\n</stdin>")],
    ids=["empty", "blank", "large"],
)
def test_a_file_on_stdin(agents, tmp_path, capfd, content, prompt):
    calls = agents(claude="done")
    (tmp_path / "input").write_text(content)
    with open("input") as file, as_stdin(file):
        assert main(["run", "go"]) == 0
    assert calls[0].prompt == prompt
    assert "! " not in capfd.readouterr().err


@needs_proc
@pytest.mark.parametrize("first", ["", "early"])
def test_a_silent_producer_is_waited_for(agents, monkeypatch, first):
    calls, told = agents(claude="done"), []

    def release(text):
        told.append(text)
        threading.Timer(0.1, producer.stdin.close).start()  # after several more silences

    monkeypatch.setattr(stdin, "_warn", release)
    with piped_from(f"printf '{first}'; read line; echo late") as producer:
        assert main(["run", "go"]) == 0
    assert calls[0].prompt == f"go\n\n<stdin>\n{first}late\n</stdin>"
    assert told == ["waiting for sh to finish writing to stdin; to do without it, add </dev/null"]


def open_pipe():
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    return open(reading, "rb"), open(writing, "wb")


@pytest.mark.parametrize("make", [open_pipe, socket.socketpair])
@pytest.mark.parametrize(
    ("early", "prompt", "said"),
    [
        (b"", "go", "nothing from it"),
        (b"abc", "go\n\n<stdin>\nabc\n</stdin>", "the 3 bytes so far"),
    ],
)
def test_a_stdin_that_is_left_open_is_given_up_aloud(agents, capfd, make, early, prompt, said):
    reader, writer = make()
    calls = agents(claude=lambda: str(os.write(writer.fileno(), b"late")))
    with reader, writer, as_stdin(reader):
        os.write(writer.fileno(), early)
        assert main(["run", "go"]) == 0
        assert os.read(0, 9) == b"late"  # it is left whole for the next reader
    assert calls[0].prompt == prompt
    told = capfd.readouterr().err
    assert f"stdin is open but silent, so the prompt has {said}" in told
    assert "too late, and was not used" in told


@pytest.mark.parametrize("holder", ["sleep 600", "tail -f /dev/null"])
def test_a_program_that_only_holds_the_pipe_open_is_not_waited_for(agents, capfd, holder):
    calls = agents(claude="done")
    with piped_from(f"exec {holder}"):
        assert main(["run", "go"]) == 0
    assert calls[0].prompt == "go"
    assert "too late" not in capfd.readouterr().err


def test_a_dash_waits_whoever_holds_the_pipe(agents):
    calls, (reader, writer) = agents(claude="done"), open_pipe()
    writer.write(b"all of it")
    threading.Timer(0.1, writer.close).start()
    with reader, as_stdin(reader):
        assert main(["run", "-"]) == 0
    assert calls[0].prompt == "all of it"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        pytest.param("read line", "did not end within the --timeout of 0.3 s", marks=needs_proc),
        ("exec yes", "stdin is larger than 64 MiB"),
        (r"printf 'caf\351'", "stdin is not UTF-8 (at byte 3)"),
        (r"printf 'a\0b'", "stdin holds a NUL"),
    ],
)
def test_input_that_cannot_be_used_is_exit_2(agents, capfd, monkeypatch, script, cause):
    calls = agents(claude="done")
    timeout = ["--timeout=0.3"] if "timeout" in cause else []
    monkeypatch.setattr(stdin, "LATER_SILENCE_SECONDS", 60)
    monkeypatch.setattr(stdin, "FIRST_SILENCE_SECONDS", 0.02 if timeout else 60)
    with piped_from(script):
        assert cause in refusal(capfd, *timeout)
    assert calls == []


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        (
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "string"}}},
            {"a": "é"},
        ),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]]),
        ({"type": "null"}, None),
    ],
)
def test_a_schema_gives_json_on_stdout(agents, tmp_path, capfd, schema, answer):
    agents(claude=f"Here it is:\n```json\n{json.dumps(answer, indent=2)}\n```")
    (tmp_path / "s.json").write_text(json.dumps(schema, indent=2), "utf-8-sig", newline="\r\n")
    assert main(["run", "--schema=s.json", "go"]) == 0
    [line] = capfd.readouterr().out.splitlines()
    assert json.loads(line) == answer
    assert main(["run", "--schema=s.json", "--json", "go"]) == 0
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["structured"] == answer


def test_an_answer_that_does_not_fit_is_exit_1_and_prints_nothing(agents, tmp_path, capfd):
    agents(claude=Answer({"a": 1}))
    (tmp_path / "s.json").write_text('{"type": "object", "required": ["b"]}')
    assert main(["run", "--schema=s.json", "go"]) == 1
    printed, told = capfd.readouterr()
    assert (printed, "does not fit the schema" in told) == ("", True)


BAD_FOR_BOTH = [
    (None, "No such file"),
    (b" \n", "it is empty"),
    (b'{\n"a": 1,\n}', "line 3 column 1"),
    (b"[]", "one JSON object"),
    (b'{"a": NaN}', "has no NaN"),
    (b'{"a": 1, "a": 2}', "the key 'a' twice"),
    ("{}".encode("utf-16"), "save it as UTF-8"),
    (b"[" * 50_000, "nested too deeply"),
    (b" " * 60_001, "is larger than"),
]
BAD_FILES = [
    *((flag, *case) for flag in ("--schema", "--mcp-config") for case in BAD_FOR_BOTH),
    ("--schema", b'{"type": "text"}', "not a valid JSON Schema"),
    ("--schema", b'{"$schema": 3}', "must be a string"),
    ("--schema", b'{"items": {"$ref": "#/$defs/gone"}}', "nothing in it: Pointer '/$defs/gone'"),
    ("--schema", b'{"items": {"$ref": "other.json"}}', "nothing in it: Resource 'other.json'"),
    ("--mcp-config", b'{"servers": {}}', "mcpServers"),
    ("--mcp-config", b'{"mcpServers": {"a": {}}}', "'command' or a 'url'"),
    ("--mcp-config", b'{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "must be a list"),
    ("--mcp-config", b'{"mcpServers": {"a": {"command": "${NOT_SET}"}}}', "NOT_SET, which is not"),
    ("--mcp-config", b'{"mcpServers": {"a": {"command": "${input:key}"}}}', "${input:key}"),
]


@pytest.mark.parametrize(("flag", "content", "cause"), BAD_FILES, ids=lambda part: repr(part)[:20])
def test_a_bad_file_is_exit_2_with_its_name_and_the_cause(
    agents, tmp_path, capfd, monkeypatch, flag, content, cause
):
    calls = agents(claude="done")
    monkeypatch.setattr(files, "MOST_BYTES", 60_000)
    if content is not None:
        (tmp_path / "given.json").write_bytes(content)
    told = refusal(capfd, flag, "given.json")
    assert f"{flag} given.json: " in told
    assert cause in told
    assert calls == []


def test_the_flags_become_options(agents, tmp_path, monkeypatch):
    calls = agents(claude="done")
    monkeypatch.setenv("WIKI_KEY", "${placeholder}")
    docs = {"command": "docs", "args": ["${NOT_SET:-v2}", "$1"], "env": {"KEY": "a ${WIKI_KEY}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"docs": docs}}))
    flags = ["--system-prompt=Be brief.", "--max-requests=7", "--mcp-config=mcp.json"]
    assert main(["run", *flags, "go"]) == 0
    options = calls[0].options
    assert (options.system_prompt, options.limits.requests) == ("Be brief.", 7)
    server = options.mcp_servers["docs"]
    assert (server.args, server.env) == (("v2", "$1"), {"KEY": "a ${placeholder}"})


def test_an_editors_mcp_file_can_be_used_as_it_is(agents, tmp_path, monkeypatch):
    calls = agents(claude="done")
    monkeypatch.setenv("WIKI_KEY", "placeholder")
    servers = {
        "docs": {"command": "sh", "args": ["-c", "exec ${0%.js}"], "env": {"K": "${env:WIKI_KEY}"}},
        "old": {"command": "${NOT_SET}", "disabled": True},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    assert main(["run", "--mcp-config=mcp.json", "go"]) == 0
    [server] = calls[0].options.mcp_servers.values()
    assert (server.args[1], server.env) == ("exec ${0%.js}", {"K": "placeholder"})


def test_a_run_past_its_requests_is_exit_1_and_names_the_flag(agents, capfd):
    agents(claude=out_of_requests("claude", Limits(requests=1)))
    assert main(["run", "--max-requests=1", "go"]) == 1
    assert capfd.readouterr().err.endswith("Limits.requests is --max-requests N\n")


def test_a_budget_stops_the_run_that_spends_it_and_no_other(agents, capfd):
    agents(claude="cheap", pi=[UsageUpdate(Usage(1, cost_usd=0.6)), Stall("more")])
    assert main(["run", "--cost-budget=0.5", "go"]) == 0
    assert main(["run", "--cost-budget=0.5", "--backend=pi", "go"]) == 1
    printed, told = capfd.readouterr()
    assert (printed, "its budget of $0.5" in told) == ("cheap\n", True)


@pytest.mark.parametrize("by_flag", [True, False])
def test_backends_fall_back_in_order_each_with_its_own_model(agents, capfd, monkeypatch, by_flag):
    refused = BackendFailed("any", "not logged in", "auth")
    calls = agents(claude=refused, codex=refused, pi="from pi", opencode="never")
    monkeypatch.setenv("ORCA_BACKEND_MODEL", "haiku" if by_flag else "opus")
    chain = [f"--backend={each}" for each in ("claude", "codex", "pi:p/m:high", "opencode")]
    assert main(["run", *chain, *(["--model=opus"] if by_flag else []), "go"]) == 0
    assert [call.options.model for call in calls] == ["opus", None, "p/m:high"]
    printed, told = capfd.readouterr()
    assert printed == "from pi\n"
    assert "the model opus is for claude alone" in told
    assert " · pi · session " in told
