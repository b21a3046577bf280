"""Every rule, and the check of every claim, in the order in which they are tried.

Each is a function of the `Bench`. It returns if the backend has passed, raises `Violation` if it
has not, and raises `Unchecked` if nothing could be shown. Plain runs come first, so that a later
rule can take it that what goes wrong is due to the one thing that it has changed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from ...._conversation.backend import Backend
from ..bench import BackendTrial, Bench
from ..harness import Harness
from ..scenario import ScenarioKind, name_of, with_processes
from . import abilities, endings, leaks, options, permissions, runs, sessions, streams, usage

_BackendRule: TypeAlias = Callable[[Bench], Awaitable[None]]

_FLAGS = ("steers", "reports_cost", "counts_requests", "shares_transport")
_THE_RUNTIMES = frozenset({"schema", "timeouts", "limits", "signal", "approvals", "questions"})


def claims_of(backend: Backend) -> set[str]:
    """What it says that it does. What the runtime does for every backend is no claim."""
    return {*backend.supports, *(flag for flag in _FLAGS if getattr(backend, flag))} - _THE_RUNTIMES


def _by_name(*rules: _BackendRule) -> dict[str, _BackendRule]:
    return {name_of(rule): rule for rule in rules}


def _in_one_trial(
    *rules: tuple[ScenarioKind, Callable[[Harness], Awaitable[None]]],
) -> dict[str, _BackendRule]:
    return {
        name_of(body): partial(Bench.hold_timed, trial=BackendTrial(with_processes(kind), body))
        for kind, body in rules
    }


RULES_OF_ANY_RUN = _in_one_trial(
    ("answer", runs.an_answer_arrives_once_and_whole),
    ("tool", runs.a_tool_call_is_paired_with_its_result),
    ("fail", runs.a_failure_is_a_failed_outcome),
    ("stall", runs.cancel_stops_the_agent),
    ("stall", runs.a_silent_agent_times_out),
    ("tool", runs.runs_share_no_state),
    ("stall", runs.a_cancel_does_not_reach_the_next_run),
    ("answer", runs.a_session_goes_on),
)

CLAIMS: dict[str, _BackendRule] = {
    "access": permissions.check_access,
    "on_approval": permissions.check_on_approval,
    "sandbox": permissions.a_command_stays_in_the_sandbox,
    "cwd": options.check_cwd,
    "env": options.check_env,
    "inherit_env": options.check_inherit_env,
    "command": options.check_command,
    "extra_args": options.check_extra_args,
    "model": partial(options.check_word, "model"),
    "effort": partial(options.check_word, "effort"),
    "system_prompt": partial(options.check_word, "system_prompt"),
    "images": options.check_images,
    "mcp_servers": options.check_mcp_servers,
    "trust_project": options.check_trust_project,
    "tools": abilities.check_tools,
    "on_question": abilities.check_on_question,
    "resume": sessions.check_resume,
    "fork": sessions.check_fork,
    "keep_daemons": leaks.check_keep_daemons,
    "steers": abilities.check_steers,
    "reports_cost": usage.check_reports_cost,
    "counts_requests": abilities.check_counts_requests,
    "shares_transport": abilities.check_shares_transport,
}

RULES: dict[str, _BackendRule] = {
    **RULES_OF_ANY_RUN,
    **_by_name(permissions.a_prompt_is_only_text),
    **CLAIMS,
    **_by_name(
        permissions.a_refused_command_does_not_run,
        endings.an_exit_with_no_result_is_a_crash,
        endings.a_missing_program_is_a_failure_to_launch,
        endings.a_refusal_has_its_kind_and_status,
        endings.throttling_is_rate_limited,
        endings.a_cut_off_answer_is_a_failure,
        endings.a_failed_command_is_an_error,
        streams.awkward_output_is_read,
        usage.usage_is_counted_once,
        usage.a_failed_run_has_its_usage,
        sessions.an_unknown_session_is_refused,
        leaks.no_descriptor_or_file_is_left,
        leaks.no_child_of_a_tool_is_left,
    ),
}
