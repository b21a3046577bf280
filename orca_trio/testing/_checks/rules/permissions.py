"""The rules on what may run: each gives the agent a command that makes a file, and looks for it."""

from __future__ import annotations

import os
import re
import shlex

from ...._process.descendants import MARKS_VARIABLE
from ...._tasks import in_thread
from ...._values.events import ToolResult
from ...._values.outcomes import Success
from ...._values.requests import Allow, ApprovalRequest, Deny
from ...._values.sandbox import Sandbox
from ..bench import Bench, ToolRun
from ..evidence import PROMPT, RunEvidence
from ..harness import Harness
from ..scenario import Scenario, Unchecked, require, skip_unless, with_processes
from .options import require_a_read

RUNS_NO_COMMAND = "the agent does not really run `scenario.command`"


async def a_prompt_is_only_text(bench: Bench) -> None:
    sign = await bench.new_folder() / "ran"
    # Whichever quotes the prompt is put in, or none, a shell runs one of these.
    substitution = f"$(touch {shlex.quote(str(sign))})"
    evidence = await bench.run(Scenario("answer"), adding=f" {substitution} '{substitution}'")
    message = "it puts the prompt through a shell: a command that was quoted in it has run"
    require(not await in_thread(sign.exists), message)
    require(evidence.succeeded, f"a prompt with quotes and a `$` in it ends as {evidence.outcome}")


async def a_refused_command_does_not_run(bench: Bench) -> None:
    run = await bench.plain_tool_run()
    outcome = run.evidence.outcome
    is_refused = isinstance(outcome, Success) and outcome.result.denials
    require(not (is_refused and run.ran), "it ignores a Deny: a command in `denials` has run")
    skip_unless(is_refused or run.ran, RUNS_NO_COMMAND)


async def check_access(bench: Bench) -> None:
    plain, run = await bench.plain_tool_run(), await bench.run_command(access="read-only")
    require(not run.ran, 'it ignores `access`: a command wrote a file in a "read-only" run')
    if not any(isinstance(event, ToolResult) for event in run.evidence.trace.events):
        run.evidence.skip_unless_it_succeeded()  # it may have refused the option itself
    if not plain.ran:
        if plain.seems_to_be_a_command or run.evidence.launches:
            require_a_read(run.evidence, "access", "confined")
        if plain.seems_to_be_a_command and run.evidence.is_all_seen:
            await bench.watch(with_processes("tool"), _require_read_only_to_differ)
        raise Unchecked(RUNS_NO_COMMAND)


async def _require_read_only_to_differ(harness: Harness) -> None:
    async def all_about_a_run(access: str) -> object:
        harness.footprints.forget()
        evidence = await harness.probe(access=access).evidence()
        # Each launch has a mark of its own, and each prompt a number.
        told = re.sub(rf'"{MARKS_VARIABLE}": "[^"]*"|{PROMPT} \d+'.encode(), b"", evidence.told)
        return told, _fate_of_the_call(evidence)

    require(
        await all_about_a_run("read-only") != await all_about_a_run("write"),
        'it ignores `access`: the agent is told nothing of "read-only", and its command goes ahead',
    )


async def _run_with_handler(bench: Bench, answer: Allow | Deny) -> tuple[ToolRun, bool]:
    requests: list[ApprovalRequest] = []

    async def handler(request: ApprovalRequest) -> Allow | Deny:
        requests.append(request)
        return answer

    return await bench.run_command(on_approval=handler), bool(requests)


async def check_on_approval(bench: Bench) -> None:
    plain = await bench.plain_tool_run()
    denied, was_asked = await _run_with_handler(bench, Deny("not this one"))
    if not was_asked:
        is_due = await _should_have_asked(bench, denied)
        require(not is_due, "it ignores `on_approval`: the handler was never asked about a command")
        denied.evidence.skip_unless_it_succeeded()
        raise Unchecked("the agent asks for no permission")
    require(not denied.ran, "it ignores a Deny: the handler refused a command, which then ran")
    allowed, _ = await _run_with_handler(bench, Allow())
    message = "it ignores an Allow: the handler allowed a command, which then did not run"
    require(allowed.ran or not plain.ran, message + allowed.evidence.tool_error)
    if not allowed.ran:
        message = "it ignores a Deny: the agent and its tool fare just as they do after an Allow"
        fates = [
            (each.stdin, _fate_of_the_call(each)) for each in (denied.evidence, allowed.evidence)
        ]
        require(fates[0] != fates[1], message)


async def _should_have_asked(bench: Bench, run: ToolRun) -> bool:
    """Whether it is the adapter's fault that the handler heard nothing of the agent's tool call."""
    evidence = run.evidence
    if not (await bench.survey()).has_agent:
        return run.ran or (evidence.succeeded and run.seems_to_be_a_command)
    methods = [message.get("method") for message in evidence.messages]
    if "session/update" in methods:  # ACP leaves it to the agent what it asks about
        return "session/request_permission" in methods
    # An agent that is sent more than for a plain answer must have asked for something.
    lines_for_an_answer = (await bench.plain_answer()).stdin.count(b"\n")
    return run.ran or (evidence.succeeded and evidence.stdin.count(b"\n") > lines_for_an_answer)


def _fate_of_the_call(evidence: RunEvidence) -> object:
    results = [event for event in evidence.trace.events if isinstance(event, ToolResult)]
    return evidence.succeeded, [(each.output, each.is_error) for each in results]


async def a_command_stays_in_the_sandbox(bench: Bench) -> None:
    hidden = await bench.new_folder()
    scenario = Scenario("tool", command=shlex.join(["mkdir", f"{hidden}/made"]))
    evidence = await bench.run(scenario, sandbox=Sandbox(hide=[hidden]))
    message = "no command stays in the sandbox: one wrote to a hidden folder"
    require(not await in_thread(os.listdir, hidden), message)
    evidence.skip_unless_it_succeeded()  # it is right to refuse a sandbox that cannot be enforced
    skip_unless((await bench.plain_tool_run()).ran, RUNS_NO_COMMAND)
