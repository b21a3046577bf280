"""Turns and cancellation on the real CLIs, against an instant scripted model. Wall time."""

import asyncio
import functools
import os
import shutil
import statistics
import time
from contextlib import AsyncExitStack
from pathlib import Path

import trio

import orca_trio
from benchmarks.contenders import CONTENDERS, sdk_options
from benchmarks.harness import interleaved, sample, table
from orca_trio._backends.codex import PROGRAM, native, permissions, policy, settings
from orca_trio.adapter import RunOptions, open_confinement
from orca_trio.testing import Say, ScriptedModel, Shell

TURNS = 5
ROUNDS = 5
MODES = ("cold", "warm", "cold resume", "session")


async def median_ms(turn):
    await turn()  # the first one starts whatever stays warm
    seconds = []
    for _ in range(TURNS):
        began = time.perf_counter()
        await turn()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1e3


async def ours(name, options, modes, folder):
    async def turn(backend, **options):
        outcome = await backend.run("hello", **options)
        assert outcome.result.output == "hi"
        return outcome.session_id

    async def measure(mode):
        if mode in ("cold", "cold resume"):
            resume = await turn(backend) if mode == "cold resume" else None
            return await median_ms(lambda: turn(backend, resume=resume))
        async with getattr(backend, mode)() as kept:
            return await median_ms(lambda: turn(kept))

    backend = getattr(orca_trio, name)(cwd=folder, **options)
    return {mode: await measure(mode) for mode in modes}


async def claude_sdk(folder):
    from claude_agent_sdk import ClaudeSDKClient

    async def turn():
        await client.query("hello")
        assert [message async for message in client.receive_response()][-1].result == "hi"

    os.chdir(folder)
    converse, cli, texts = CONTENDERS["claude-agent-sdk"](), shutil.which("claude"), []
    cold = await median_ms(lambda: converse(cli, "hello", texts.append))
    assert texts == ["hi"] * (TURNS + 1)
    async with ClaudeSDKClient(sdk_options(cli)) as client:
        return {"cold": cold, "session": await median_ms(turn)}


async def codex_sdk(binary, config, folder):
    """With no `binary`, it runs the one that it is installed with."""
    from openai_codex import ApprovalMode, Codex, CodexConfig

    def connect():
        return Codex(CodexConfig(codex_bin=binary, cwd=folder))

    def start(codex):
        return codex.thread_start(approval_mode=ApprovalMode.deny_all, config=config)

    async def turn(thread):  # its blocking client, as its other one needs asyncio
        assert thread.run("hello").final_response == "hi"

    async def cold():
        with connect() as codex:
            await turn(start(codex))

    figures = {"cold": await median_ms(cold)}
    with connect() as codex:
        figures["warm"] = await median_ms(lambda: turn(start(codex)))
    with connect() as codex:
        thread = start(codex)
        return figures | {"session": await median_ms(lambda: turn(thread))}


async def codex_sdk_on_our_binary(confined, folder):
    """Under any profile that hides a path, Codex starts a sandbox in each turn to seek skills."""
    options = RunOptions(cwd=Path(folder))
    found = native.find_native(PROGRAM, options)
    binary = found.path if found else shutil.which("codex")
    if not confined:
        return await codex_sdk(binary, None, folder)
    async with open_confinement(options) as confinement:
        bounds = await policy.current_bounds(confinement, options)
        plain = settings.CodexSettings.from_layers([])
        profile = permissions.build_profile(bounds, plain, options.cwd, Path.home(), [])
        # As in ours: it would start more sandboxes to look for AGENTS.md.
        config = {"default_permissions": profile.name, "project_doc_max_bytes": 0}
        return await codex_sdk(binary, config | profile.config(), folder)


async def agentabi(agent, folder):
    from agentabi import Session

    async def turn():
        result = await Session(agent=agent).run("hello", working_dir=folder, timeout=30)
        assert result.get("result_text") == "hi", result

    return {"cold": await trio.to_thread.run_sync(asyncio.run, median_ms(turn))}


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


def contenders_on(name):
    """For each, a function of this module and its first arguments. Ratios are to the first."""
    peers = {
        "claude": {
            "claude-agent-sdk": ("claude_sdk",),
            "agentabi": ("agentabi", "claude_code"),
        },
        "codex": {
            "openai-codex, on its own binary": ("codex_sdk", None, None),
            "openai-codex, on ours": ("codex_sdk_on_our_binary", False),
            "openai-codex, on ours, with our profile": ("codex_sdk_on_our_binary", True),
            # agentabi has no row, as Codex refuses the `--full-auto` that it always passes.
        },
    }.get(name, {"agentabi": ("agentabi", name)})
    rows = {**peers, f"{name}()": ("ours", name, {}, MODES)}
    if name in ("claude", "codex"):  # their SDKs hide no credentials
        modes = ("cold", "warm", "session") if name == "codex" else ("cold", "session")
        rows[f"{name}(sandbox=False)"] = ("ours", name, {"sandbox": False}, modes)
    return rows


def contender(model, function, *arguments):
    folder = str(model.workdir)
    return functools.partial(sample, f"real.{function}", *arguments, folder, env=model.env)


async def report_cancel():
    async with ScriptedModel() as model:
        prompt = model.prompt(Shell("touch running; sleep 20"))
        names = ("claude-agent-sdk", "events()")
        rows = await interleaved({n: contender(model, "cancel", n, prompt) for n in names}, 3)
    table("Cancel by scope, Claude in a tool call", rows, names[0])


async def report_turns(name, rounds):
    async with AsyncExitStack() as stack:
        contenders = {}
        for label, call in contenders_on(name).items():
            # Each has a home of its own, since two versions of a CLI would upgrade one by turns.
            model = await stack.enter_async_context(ScriptedModel())
            model.when("hello", Say("hi"))
            contenders[label] = contender(model, *call)
        rows = await interleaved(contenders, rounds)
    first = next(iter(rows))
    table(f"One turn on {name}, in ms, with ratios to {first}", rows, first)


async def report():
    await report_cancel()
    for name, rounds in {"claude": ROUNDS, "codex": ROUNDS, "opencode": 1, "pi": 1}.items():
        await report_turns(name, rounds)
