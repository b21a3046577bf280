"""Every other feature, small and at ten times the usual size, with the loop's longest stall."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs
import trio

from benchmarks.harness import table, timed
from orca_trio import command, or_throw
from orca_trio.testing import Answer, CallTool, FakeBackend, FakeClaude, Say, Shell


@attrs.frozen
class Finding:
    path: str
    line: int
    problem: str


FINDINGS_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "line": {"type": "integer"}},
        "required": ["path", "line"],
    },
}


async def succeed(backend, prompt="go", **options):
    outcome = await backend.run(prompt, **options)
    assert outcome.type == "success", outcome


async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def add_in_a_thread(a: int, b: int) -> int:
    """Add."""
    return a + b


def in_memory():
    yield "a run on FakeBackend", functools.partial(succeed, FakeBackend(lambda call: "ok"))
    for count in (100, 10_000):
        answer = Answer([Finding(f"src/{n}.py", n, "wrong " * 10) for n in range(count)])
        backend = FakeBackend(lambda call, answer=answer: answer)
        for name, schema in (("a type", list[Finding]), ("a dict", FINDINGS_SCHEMA)):
            work = functools.partial(succeed, backend, schema=schema)
            yield f"{count} findings, schema as {name}", work
    for tool in (add, add_in_a_thread):
        for count in (100, 1000):
            calls = [CallTool(tool.__name__, {"a": 1, "b": 2})] * count
            backend = FakeBackend(lambda call, calls=calls: calls, tools=[tool])
            yield f"{count} calls of {tool.__name__}", functools.partial(succeed, backend)
    for megabytes in (1, 10):
        text = "é of output\n" * (megabytes * 10**6 // 13)
        rows = [{"line": n, "text": "é of output"} for n in range(megabytes * 10**6 // 37)]
        for name, value in (("text", text), ("rows", rows)):
            backend = FakeBackend(lambda call: CallTool("fetch"), tools=[tool_that_gives(value)])
            yield (
                f"{megabytes} MB of {name} from a Python tool",
                functools.partial(succeed, backend),
            )


def tool_that_gives(value):
    async def fetch() -> object:
        """Fetch."""
        return value

    return fetch


def on_a_process(session):
    for megabytes in (1, 10):
        prompt = FakeClaude.prompt(Shell(f"yes 'é of output' | head -c {megabytes}000000"))
        yield f"a {megabytes} MB result of a command", functools.partial(succeed, session, prompt)
        prompt = "words " * (megabytes * 10**6 // 6)
        yield f"a {megabytes} MB prompt", functools.partial(succeed, session, prompt)
    for count in (20_000, 200_000):
        prompt = FakeClaude.prompt(Say("token", repeat=count))
        yield f"{count} deltas, read late", functools.partial(read_late, session, prompt)


async def read_late(backend, prompt):
    async with backend.autonomous(prompt) as convo:
        await convo.await_result()
        async for _ in convo.events():
            pass


async def run_true():
    or_throw(await command().run(["true"]))


@contextlib.contextmanager
def crowd(size):
    """So many other processes, all of which end when the pipe that they read is closed."""
    script = f"exec 3<&0; for n in $(seq {size}); do cat <&3 & done; echo up; wait"
    with subprocess.Popen(script, shell=True, stdin=-1, stdout=-1) as parent:
        parent.stdout.readline()
        yield


async def command_line(folder, count, *flags):
    cli = Path(folder, "claude")
    script = "'" + "' '".join(FakeClaude.command(Say("token", repeat=count))) + "'"
    await trio.Path(cli).write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    await trio.Path(cli).chmod(0o755)
    argv = [sys.executable, "-m", "orca_trio", "run", "--backend=claude", *flags, "go"]
    env = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    await trio.run_process(argv, env=env, capture_stdout=True, capture_stderr=True)


async def report():
    rows = {name: await timed(work) for name, work in in_memory()}
    async with FakeClaude().session() as session:
        await succeed(session)
        rows |= {name: await timed(work) for name, work in on_a_process(session)}
    for size in (0, 2000):
        with crowd(size):
            rows[f"command(), among {size} more processes"] = await timed(run_true, 15)
    with tempfile.TemporaryDirectory() as folder:
        for count in (20_000, 200_000):
            for flags in ((), ("--json",)):
                work = functools.partial(command_line, folder, count, *flags)
                name = " ".join(["orca-trio run", *flags]) + f", {count} deltas"
                rows[name] = {"ms": (await timed(work, 3))["ms"]}
    table("Features, small and large", rows)
