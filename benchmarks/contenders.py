"""The ways to read one conversation. Each imports its library late, so a process holds only one.

Each takes the path of a CLI, a prompt and a function to call with every piece of text.
"""

import collections
import os


def ours_events():
    from orca_trio import TextDelta, claude

    async def converse(cli, prompt, on_text):
        async with claude(command=cli).autonomous(prompt) as convo:
            async for event in convo.events():
                if isinstance(event, TextDelta):
                    on_text(event.text)
        assert convo.outcome.type == "success", convo.outcome

    return converse


def ours_batches():
    from orca_trio import TextDelta, claude

    async def converse(cli, prompt, on_text):
        async with claude(command=cli).autonomous(prompt) as convo:
            async for batch in convo.event_batches():
                for event in batch:
                    if isinstance(event, TextDelta):
                        on_text(event.text)
        assert convo.outcome.type == "success", convo.outcome

    return converse


def ours_run():
    from orca_trio import claude

    async def converse(cli, prompt, on_text):
        on_text((await claude(command=cli).run(prompt)).result.output)

    return converse


def sdk_options(cli):
    """The same system prompt and permissions as ours, so that the CLI does much the same work."""
    from claude_agent_sdk import ClaudeAgentOptions

    os.environ["CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK"] = "1"  # a second process, which we lack
    return ClaudeAgentOptions(
        cli_path=cli,
        include_partial_messages=True,
        system_prompt={"type": "preset", "preset": "claude_code"},
        permission_mode="acceptEdits",
        allowed_tools=["Bash", "Read"],
        max_buffer_size=2**28,
        stderr=lambda line: None,
    )


def sdk():
    import trio  # noqa: F401  # now, or the first sample would count its import
    from claude_agent_sdk import StreamEvent, query

    async def converse(cli, prompt, on_text):
        async for message in query(prompt=prompt, options=sdk_options(cli)):
            if isinstance(message, StreamEvent) and message.event["type"] == "content_block_delta":
                on_text(message.event["delta"].get("text", ""))

    return converse


def agentabi():
    from agentabi import Session

    async def converse(cli, prompt, on_text):
        folder = os.path.dirname(cli)
        if not os.environ["PATH"].startswith(folder):  # it has no other way to name the CLI
            os.environ["PATH"] = folder + os.pathsep + os.environ["PATH"]
        async for event in Session(agent="claude_code").stream(prompt=prompt):
            if event["type"] == "message_delta":
                on_text(event["text"])

    return converse


def bare_trio():
    """The floor: one task that reads, decodes and checkpoints, with no log, timeouts or cleanup."""
    import msgspec
    import trio

    delta = msgspec.defstruct("Delta", [("text", str, "")], gc=False)
    event = msgspec.defstruct("Event", [("delta", delta | None, None)], gc=False)
    message = msgspec.defstruct("Line", [("type", str), ("event", event | None, None)], gc=False)
    decode = msgspec.json.Decoder(message).decode

    async def converse(cli, prompt, on_text, *, checkpoints=True):
        process = await trio.lowlevel.open_process([cli], stdin=-1, stdout=-1)
        request = {"type": "user", "message": {"content": prompt}}
        await process.stdin.send_all(msgspec.json.encode(request) + b"\n")
        await process.stdin.aclose()
        pipe, rest = process.stdout.fileno(), b""
        while await trio.lowlevel.wait_readable(pipe) or (data := os.read(pipe, 65536)):
            *lines, rest = (rest + data).split(b"\n")
            for number, line in enumerate(map(decode, lines)):
                if number and checkpoints:
                    await trio.lowlevel.checkpoint()
                if line.event and line.event.delta and line.event.delta.text:
                    on_text(line.event.delta.text)
        await process.wait()

    return converse


def bare_trio_in_two_tasks():
    """The floor if a slow reader is not to stall the agent: `bare_trio` wakes a second task."""
    import trio
    from trio.lowlevel import Abort, checkpoint, current_task, reschedule, wait_task_rescheduled

    read = bare_trio()

    async def converse(cli, prompt, on_text):
        texts, waiting = collections.deque(), []

        def put(text):
            texts.append(text)
            if waiting:
                reschedule(waiting.pop())

        async def pump():
            await read(cli, prompt, put, checkpoints=False)
            put(None)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pump)
            while True:
                if texts:
                    await checkpoint()
                else:
                    waiting.append(current_task())
                    await wait_task_rescheduled(lambda _: waiting.clear() or Abort.SUCCEEDED)
                if (text := texts.popleft()) is None:
                    break
                on_text(text)

    return converse


CONTENDERS = {
    "claude-agent-sdk": sdk,
    "agentabi": agentabi,
    "bare Trio": bare_trio,
    "bare Trio, two tasks": bare_trio_in_two_tasks,
    "events()": ours_events,
    "event_batches()": ours_batches,
    "run()": ours_run,
}


def side_by_side(name, converse, cli, prompts, on_text):
    """Hold a conversation for each prompt at once, on the event loop that the contender needs."""
    if name == "agentabi":
        import asyncio

        async def gather():
            await asyncio.gather(*(converse(cli, prompt, on_text) for prompt in prompts))

        asyncio.run(gather())
    else:
        import trio

        async def start_all():
            async with trio.open_nursery() as nursery:
                for prompt in prompts:
                    nursery.start_soon(converse, cli, prompt, on_text)

        trio.run(start_all)
