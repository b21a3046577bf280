"""Turns and cancellation on the real CLIs, against an instant scripted model. Wall time."""

import functools
import os
import shutil
import statistics
import time

import trio

import orca_trio
from benchmarks.contenders import CONTENDERS, sdk_options
from benchmarks.harness import interleaved, sample, table
from orca_trio.testing import Say, ScriptedModel, Shell

TURNS = 5


async def median_ms(turn):
    await turn()  # the first one starts whatever stays warm
    seconds = []
    for _ in range(TURNS):
        began = time.perf_counter()
        await turn()
        seconds.append(time.perf_counter() - began)
    return {"ms": statistics.median(seconds) * 1e3}


async def ours(name, mode, folder):
    async def turn(backend, **options):
        outcome = await backend.run("hello", **options)
        assert outcome.result.output == "hi"
        return outcome.session_id

    backend = getattr(orca_trio, name)(cwd=folder)
    if mode in ("cold", "cold resume"):
        resume = await turn(backend) if mode == "cold resume" else None
        return await median_ms(lambda: turn(backend, resume=resume))
    async with getattr(backend, mode)() as kept:
        return await median_ms(lambda: turn(kept))


async def claude_sdk(folder):
    os.chdir(folder)
    converse, texts = CONTENDERS["claude-agent-sdk"](), []
    figures = await median_ms(lambda: converse(shutil.which("claude"), "hello", texts.append))
    assert texts == ["hi"] * (TURNS + 1)
    return figures


async def claude_sdk_session(folder):
    from claude_agent_sdk import ClaudeSDKClient

    async def turn():
        await client.query("hello")
        assert [message async for message in client.receive_response()][-1].result == "hi"

    os.chdir(folder)
    async with ClaudeSDKClient(sdk_options(shutil.which("claude"))) as client:
        return await median_ms(turn)


async def codex_sdk(mode, folder):
    from openai_codex import ApprovalMode, Codex, CodexConfig

    def connect():
        return Codex(CodexConfig(codex_bin=shutil.which("codex"), cwd=folder))

    def start(codex):
        return codex.thread_start(approval_mode=ApprovalMode.deny_all)

    async def turn(thread):  # its blocking client, as its other one needs asyncio
        assert thread.run("hello").final_response == "hi"

    async def cold():
        with connect() as codex:
            await turn(start(codex))

    if mode == "cold":
        return await median_ms(cold)
    with connect() as codex:
        thread = start(codex) if mode == "session" else None
        return await median_ms(lambda: turn(thread or start(codex)))


async def cancel(name, prompt, folder):
    os.chdir(folder)
    converse, flag = CONTENDERS[name](), trio.Path("running")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(converse, shutil.which("claude"), prompt, str)
        while not await flag.exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
        await flag.unlink()
        began = time.perf_counter()
        nursery.cancel_scope.cancel()
    return {"ms": (time.perf_counter() - began) * 1e3}


async def report():
    async with ScriptedModel() as model:
        model.when("hello", Say("hi"))

        def contender(function, *arguments):
            folder = str(model.workdir)
            return functools.partial(sample, f"real.{function}", *arguments, folder, env=model.env)

        prompt = model.prompt(Shell("touch running; sleep 20"))
        names = ("claude-agent-sdk", "events()")
        rows = await interleaved({name: contender("cancel", name, prompt) for name in names}, 3)
        table("Cancel by scope, Claude in a tool call", rows, names[0])

        peers = {
            "claude": {
                "claude-agent-sdk query()": contender("claude_sdk"),
                "claude-agent-sdk session": contender("claude_sdk_session"),
            },
            "codex": {
                f"openai-codex {mode}": contender("codex_sdk", mode)
                for mode in ("cold", "warm", "session")
            },
        }
        for name in ("claude", "codex", "opencode", "pi"):
            modes = ("cold", "warm", "cold resume", "session")
            contenders = peers.get(name, {}) | {m: contender("ours", name, m) for m in modes}
            rows = await interleaved(contenders, 7 if name in peers else 1)
            first = next(iter(contenders))
            table(f"One turn on {name}, with ratios to {first}", rows, first)
