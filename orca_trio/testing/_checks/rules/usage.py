"""The rules on usage.

No scenario says what a response costs. So a run's usage is compared with the counts in the agent's
own messages, with the adapter's `UsageUpdate`s, and with the usage of another scenario. An agent
may count each response by itself or keep a running total, and only what fits neither is a fault.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import TypeAlias

from ...._values.events import UsageUpdate
from ...._values.outcomes import Usage
from ..bench import Bench
from ..evidence import RunEvidence, leaves
from ..footprints import Mischief
from ..scenario import Scenario, Unchecked, require, skip_unless, with_processes
from .endings import first_failure

_COUNT_KEY = r"(?i)tokens?(_?(in|out|count|used))?$|^tokens?_|^(in|out|input|output|usage)$"
_NO_COUNT = r"(?i)max|limit|window|budget|estimate|remaining|cost|_ms$"
_TOTAL_KEY = r"(?i)total(_?tokens?(count)?)?"

_Counts: TypeAlias = dict[tuple[str, ...], int]
"""The token counts in one message, by the message's type and the keys that lead to each."""


def _counts_in(evidence: RunEvidence) -> list[_Counts]:
    reports = (
        {
            (str(message.get("type", message.get("method"))), *path): value
            for path, value in leaves(message)
            if type(value) is int and value > 0 and _is_a_count(path)
        }
        for message in evidence.messages
    )
    return [_without_its_total(report) for report in reports if report]


def _without_its_total(counts: _Counts) -> _Counts:
    parts = {
        path: count for path, count in counts.items() if not re.fullmatch(_TOTAL_KEY, path[-1])
    }
    return parts or counts


def _is_a_count(path: tuple[str, ...]) -> bool:
    is_named_so = re.search(_COUNT_KEY, path[-1]) or path[-2:-1] in (("tokens",), ("usage",))
    return bool(is_named_so) and not re.search(_NO_COUNT, " ".join(path))


def _updates_in(evidence: RunEvidence) -> list[Usage]:
    return [event.usage for event in evidence.trace.events if isinstance(event, UsageUpdate)]


async def usage_is_counted_once(bench: Bench) -> None:
    answer, tool = await bench.plain_answer(), (await bench.plain_tool_run()).evidence
    for evidence in (answer, tool):
        evidence.skip_unless_it_succeeded()
        counts = _counts_in(evidence)
        message = f"it reports no usage, though the agent told of {_shown(counts)}"
        require(evidence.usage.total or not counts, message)
    skip_unless(answer.usage.total, "it reports no usage, and the agent is not seen to tell any")
    for evidence in (answer, tool):
        require(
            not _is_doubled(evidence, has_one_response=evidence is answer),
            f"it counts usage twice: the run has {evidence.usage}, after {_sources(evidence)}",
        )
    require(
        not _is_only_the_last(tool, answer),
        f"it reports only the last response's usage, and not the total: a run with a tool call "
        f"has {tool.usage}, after {_sources(tool)}",
    )
    skip_unless(_counts_in(answer), "it adds up, but the agent's own counts cannot be seen")


def _shown(counts: list[_Counts]) -> str:
    return f"{[{path[-1]: value for path, value in each.items()} for each in counts]!r:.300}"


def _sources(evidence: RunEvidence) -> str:
    if counts := _counts_in(evidence):
        return f"the agent's counts {_shown(counts)}"
    return f"updates with the totals {[each.total for each in _updates_in(evidence)]}"


def _is_doubled(evidence: RunEvidence, *, has_one_response: bool) -> bool:
    usage, updates, counts = evidence.usage, _updates_in(evidence), _counts_in(evidence)
    if not counts:
        return has_one_response and bool(updates) and usage == updates[-1] + updates[-1]
    sums = [sum(each.values()) for each in counts]
    if usage.total in (2 * sum(sums), 2 * sums[-1]) and usage.total > sum(sums):
        return True
    by_key = sum(map(Counter, counts), Counter[tuple[str, ...]]()).values()
    if max(usage.input, usage.output) == 2 * max(by_key) > sum(sums):
        return True
    # The last message may give the total of those before it, and is then no further response.
    is_summed_up = sums[-1] == sum(sums[:-1]) and counts[-1].keys() != counts[0].keys()
    return is_summed_up and (has_one_response or len(sums) > 2) and usage.total == 2 * sums[-1]


def _is_only_the_last(tool: RunEvidence, answer: RunEvidence) -> bool:
    totals = [each.total for each in _updates_in(tool)]
    if totals and tool.usage.total < max(totals):
        return True
    counts, is_no_dearer = _counts_in(tool), tool.usage.total <= answer.usage.total
    if not counts:
        has_more_updates = len(totals) > max(1, len(_updates_in(answer)))
        return has_more_updates and set(totals) == {answer.usage.total}
    if len(counts) <= len(_counts_in(answer)):
        return False
    pairs = itertools.combinations(counts, 2)
    is_no_running_total = any(
        b.get(key, value) < value for a, b in pairs for key, value in a.items()
    )
    return is_no_dearer or (is_no_running_total and tool.usage.total == sum(counts[-1].values()))


async def a_failed_run_has_its_usage(bench: Bench) -> None:
    how = "it reports no usage for a run that fails, though"
    if "late_fail" in bench.scenarios:
        skip_unless((await bench.plain_answer()).usage.total, "it reports no usage at all")
        evidence = await first_failure(bench, with_processes("late_fail"), None)
        require(evidence.usage.total, f"{how} a response with a tool call came first")
        return
    if (await bench.survey()).speaks_json:
        attempts = [
            (Scenario("fail"), None),
            (with_processes("tool"), Mischief(exit_before_text=True)),
        ]
        has_shown_it = False
        for scenario, mischief in attempts:
            evidence = await first_failure(bench, scenario, mischief)
            if counts := _counts_in(evidence):
                require(evidence.usage.total, f"{how} the agent told of {_shown(counts)}")
                has_shown_it = True
        if has_shown_it:
            return
    bench.skip_unless_offered("late_fail", "the agent is not seen to tell of usage before it fails")


async def check_reports_cost(bench: Bench) -> None:
    evidence = await bench.plain_answer()
    if evidence.usage.cost_usd is not None:
        return
    is_told = any("cost" in " ".join(path).lower() for path, _ in leaves(evidence.messages))
    # The price may depend on the model, and a stand-in's has none.
    knows_no_price = (
        evidence.launches and not is_told and "model" in (evidence.trace.options_read or ())
    )
    require(knows_no_price, f"reports_cost is set, but an answer has {evidence.usage}")
    raise Unchecked("an answer has no cost, which may be for lack of a price for this model")
