"""The ways to read one conversation. Each imports its library late, so a process holds only one.

Each takes the path of a CLI, a prompt and a function to call with every piece of text.
"""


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


def sdk():
    from claude_agent_sdk import ClaudeAgentOptions, StreamEvent, query

    async def converse(cli, prompt, on_text):
        # The same system prompt and permissions as ours, so that the CLI does the same work.
        options = ClaudeAgentOptions(
            cli_path=cli,
            include_partial_messages=True,
            system_prompt={"type": "preset", "preset": "claude_code"},
            permission_mode="acceptEdits",
            allowed_tools=["Bash", "Read"],
            max_buffer_size=2**28,
            stderr=lambda line: None,
        )
        async for message in query(prompt=prompt, options=options):
            if isinstance(message, StreamEvent) and message.event["type"] == "content_block_delta":
                on_text(message.event["delta"].get("text", ""))

    return converse


CONTENDERS = {
    "claude-agent-sdk": sdk,
    "events()": ours_events,
    "event_batches()": ours_batches,
    "run()": ours_run,
}
