"""The checks of the options that say where an agent runs, and with what.

The best evidence is what a command sees. For an agent that runs none, and for options that no
command can see, a value that nobody could guess must be among what the agent's process is told.
"""

from __future__ import annotations

import base64
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ...._conversation.options import RunOptions
from ...._tasks import in_thread
from ..bench import BackendTrial, Bench, in_a_shell
from ..evidence import RunEvidence
from ..footprints import contents_of
from ..harness import Harness
from ..scenario import Scenario, Unchecked, Violation, require, skip_unless
from ..snooping import holds

NO_AGENT = "it starts no program for its agent"

_VARIABLE = "ORCA_TRIO_CHECK_WORD"
# What an adapter may hand on even without `inherit_env`, since no agent could work without it.
_ESSENTIAL = (
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TMPDIR|TZ|LANG|(LC|XDG|ORCA_TRIO)_.*|.*_(KEY|TOKEN)"
)
_PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d4944415478da6364f8cf500f00038601805a347d6b0000000049454e44ae426082"
)


def new_word() -> str:
    """One that is nowhere else, and that no encoding or quoting would change."""
    return f"orca{os.urandom(6).hex()}"


def require_a_read(evidence: RunEvidence, option: str, *fields: str) -> None:
    """Fail an adapter that never looked at the option, and has not kept it for later either."""
    trace = evidence.trace
    if trace.adapter is None or not evidence.succeeded:
        return
    was_read = not {option, *fields}.isdisjoint(trace.options_read or ())
    is_kept = not evidence.launches and holds(trace.adapter, lambda v: isinstance(v, RunOptions))
    require(was_read or is_kept, f"it ignores `{option}`: it never reads `options.{option}`")


def _require_told(evidence: RunEvidence, option: str, *any_of: str | bytes, hint: str = "") -> None:
    if evidence.launches and evidence.was_told(*any_of):
        return
    evidence.skip_unless_it_succeeded()
    skip_unless(evidence.launches, NO_AGENT)
    skip_unless(evidence.is_all_seen, "it talks to its agent in a way that cannot be watched")
    where = "the agent's arguments, environment or input, or in a file that was written for it"
    raise Violation(f"it ignores `{option}`: the value is not in {where}{hint}")


def _stale(option: str) -> str:
    return f", on a transport that was opened for another value; put `{option}` in fixed_at_launch"


async def _try_values(
    bench: Bench,
    scenario: Scenario,
    option: str,
    settings: Sequence[dict[str, Any]],
    judge: Callable[[RunEvidence, int, str], None],
) -> None:
    """Run with the first settings, and then with the second if the two may share a transport.

    `judge` is called in a thread, with the run, its index, and an ending for a message.
    """

    async def run_each(harness: Harness) -> None:
        backend = harness.backend
        may_share = backend._connects and option not in backend.fixed_at_launch
        async with backend.warm() as warm:
            for index, options in enumerate(settings[: 1 + may_share]):
                evidence = await harness.probe(warm, **options).evidence()
                await in_thread(judge, evidence, index, _stale(option) if index else "")

    await bench.watch(scenario, run_each)


async def _try_with_a_command(
    bench: Bench, option: str, shown: str, words: Sequence[str], settings: Sequence[dict[str, Any]]
) -> None:
    """Check that a command sees each word as the value of `shown`, a piece of shell."""
    if not (await bench.plain_tool_run()).ran:
        skip_unless((await bench.survey()).has_agent, f"{NO_AGENT}, and runs no command")

        def judge_launch(evidence: RunEvidence, index: int, hint: str) -> None:
            _require_told(evidence, option, words[index], hint=hint)

        return await _try_values(bench, Scenario("answer"), option, settings, judge_launch)

    # A sandbox lets the command write only in its `cwd`, whichever that turns out to be.
    files = [each.get("cwd", await bench.new_folder()) / "seen" for each in settings]
    script = f'echo "<{shown}>" | tee {shlex.join(map(str, files))} >/dev/null 2>&1; true'

    def judge(evidence: RunEvidence, index: int, hint: str) -> None:
        seen = os.fsdecode(max(map(_take, files))).strip()
        if seen != f"<{words[index]}>":
            evidence.skip_unless_it_succeeded()
            how = f"saw {seen[1:-1]!r} in place of" if seen else "left no sign of"
            ending = evidence.tool_error or hint
            raise Violation(f"it ignores `{option}`: a command {how} {words[index]!r}{ending}")

    scenario = Scenario("tool", command=in_a_shell(script))
    return await _try_values(bench, scenario, option, settings, judge)


def _take(file: Path) -> bytes:
    contents = contents_of(str(file))
    file.unlink(missing_ok=True)
    return contents


async def check_cwd(bench: Bench) -> None:
    folders = [await bench.new_folder(), await bench.new_folder()]
    settings = [{"cwd": folder} for folder in folders]
    await _try_with_a_command(bench, "cwd", "$(pwd -P)", list(map(str, folders)), settings)


async def check_env(bench: Bench) -> None:
    words, (_, place) = [new_word(), new_word()], await bench.writable_folder()
    settings = [{"env": {_VARIABLE: word}, **place} for word in words]
    await _try_with_a_command(bench, "env", f"${_VARIABLE}", words, settings)


async def check_word(option: str, bench: Bench) -> None:
    """For an option whose value is any text, which only the agent or its model would notice."""
    words = [new_word(), new_word()]

    def judge(evidence: RunEvidence, index: int, hint: str) -> None:
        given = getattr(evidence.trace.adapter_options, option, None)
        skip_unless(given == words[index], "a wrapper gives the adapter another value")
        if not index:
            require_a_read(evidence, option)
        if option == "effort" and evidence.succeeded and evidence.launches:
            skip_unless(evidence.was_told(words[index]), "it may turn the value into another")
        _require_told(evidence, option, words[index], hint=hint)

    await _try_values(bench, Scenario("answer"), option, [{option: each} for each in words], judge)


async def _launch_with(bench: Bench, **options: Any) -> RunEvidence:
    """A run that is only to show how the agent is launched. If it can be, the launch is refused."""
    survey = await bench.survey()
    skip_unless(survey.has_agent, NO_AGENT)
    trial = BackendTrial(
        Scenario("answer"),
        lambda harness: harness.probe(**options).evidence(),
        hidden=survey.programs if len(survey.stalled.launches) == 1 else (),
    )
    evidence = await bench.hold(trial)
    skip_unless(evidence.launches, f"nothing was launched: {evidence.outcome!r:.300}")
    return evidence


async def check_inherit_env(bench: Bench) -> None:
    # The host's own variables serve, since to add one would disturb its other threads.
    evidence = await _launch_with(bench, inherit_env=False)
    options, given = evidence.trace.adapter_options, evidence.launches[-1].env
    hosts = {
        name: value
        for name, value in os.environ.copy().items()
        if not re.fullmatch(_ESSENTIAL, name) and not (options and name in options.env)
    }
    skip_unless(hosts, "the host has no variable that an agent could do without")
    passed = sorted(name for name, value in hosts.items() if given.get(name) == value)
    message = "it ignores `inherit_env`: the agent is given the host's variables all the same"
    require(len(passed) <= len(hosts) / 2, f"{message}, such as {', '.join(passed[:3])}")


async def check_command(bench: Bench) -> None:
    program = str(await bench.new_folder() / new_word())
    skip_unless((await bench.survey()).has_agent, NO_AGENT)
    evidence = await bench.run(Scenario("answer"), command=[program])
    is_ignored = not evidence.was_told(program) and (evidence.launches or evidence.succeeded)
    require(not is_ignored, "it ignores `command`: it starts another program")


async def check_extra_args(bench: Bench) -> None:
    evidence = await _launch_with(bench, extra_args=[flag := f"--{new_word()}"])
    is_passed = any(flag in word for launch in evidence.launches for word in launch.argv)
    require(is_passed, "it ignores `extra_args`: they are not among the agent's arguments")


async def check_images(bench: Bench) -> None:
    evidence = await bench.run(Scenario("answer"), images=[_PIXEL])
    require_a_read(evidence, "images")
    _require_told(evidence, "images", _PIXEL, base64.b64encode(_PIXEL)[:40], _PIXEL.hex())


async def check_mcp_servers(bench: Bench) -> None:
    sign = await bench.new_folder() / new_word()
    server = {"command": "touch", "args": [str(sign)]}
    evidence = await bench.run(Scenario("answer"), mcp_servers={"orcas": server})
    if not await in_thread(sign.exists):
        require_a_read(evidence, "mcp_servers")
        _require_told(evidence, "mcp_servers", sign.name)
        raise Unchecked("the agent is told of a server, but does not start it")


async def check_trust_project(bench: Bench) -> NoReturn:
    if (await bench.survey()).has_agent:
        require_a_read(await bench.plain_answer(), "trust_project")
    raise Unchecked("what it loads is particular to each agent")
