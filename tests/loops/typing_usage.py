"""Checked by mypy, and never run: types reach the caller."""

from functools import partial
from typing import assert_type

from orca_trio._conversation import Backend
from orca_trio._flows import fan_out, stage
from orca_trio._loops import Finding, LoopOutcome, loop, review_and_fix, times
from orca_trio._values.errors import AnyError
from orca_trio._values.outcomes import Cancelled, Outcome
from orca_trio._values.results import Result, or_throw


async def plain(n: int) -> str:
    raise NotImplementedError


async def fallible() -> Result[int, KeyError]:
    raise NotImplementedError


async def answer(n: int) -> Outcome[int]:
    raise NotImplementedError


async def double(n: int) -> Result[int, AnyError]:
    raise NotImplementedError


async def flows() -> None:
    assert_type(await stage("a", plain, 1), str)
    assert_type(await stage("b", fallible), Result[int, KeyError | AnyError])
    assert_type(await stage("c", answer, 1), Outcome[int])
    assert_type(await fan_out([partial(answer, 1)]), list[Outcome[int]])
    assert_type(await fan_out([fallible], first=1), list[Result[int, KeyError] | Cancelled])
    await stage("d", plain, "one")  # type: ignore[arg-type]


async def loops(agent: Backend) -> None:
    counting = (
        loop("count", int)
        .reason(
            agent,
            lambda cycle: f"{assert_type(cycle.state, int)}",
            schema=str,
            fold=lambda n, result: n + len(assert_type(result.structured, str)),
        )
        .step("add", lambda n: assert_type(n, int) + 1)
        .step("double", double)
        .until(lambda n: 10 - n)
    )
    assert_type(or_throw(await counting.run(0)), LoopOutcome[int])
    counting.step("wrong", plain)  # type: ignore[arg-type]
    await counting.run("zero")  # type: ignore[arg-type]
    stateless = loop("x").reason(agent, "go").until(times(2))
    assert_type(or_throw(await stateless.run()), LoopOutcome[None])
    assert_type(or_throw(await review_and_fix(agent)).state, tuple[Finding, ...])
