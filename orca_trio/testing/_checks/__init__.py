"""The rules that every backend keeps, as checks that need no test framework.

`rules` lists them, with a check for each claim that a backend can make. They get their backends
from the `Bench`, start runs through a `Harness`, and judge by the `RunEvidence` of each run. That
comes from the spy on the seam, from the backend's footprints on the host, and from a relay that is
put in front of the agent's process, where it can also change what the agent says.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..._tasks import in_thread
from ..._values.arguments import require_positive
from .bench import Bench
from .footprints import watching_the_host
from .report import BackendReport
from .rules import CLAIMS, RULES, claims_of
from .scenario import (
    FURTHER_KINDS,
    MakeBackend,
    Scenario,
    Unchecked,
    Violation,
    broken,
    known_names,
)

__all__ = ["BackendReport", "Scenario", "check_backend"]


async def check_backend(
    make_backend: MakeBackend,
    *,
    patience: float = 120,
    scenarios: Iterable[str] = (),
    only: Iterable[str] | None = None,
) -> BackendReport:
    """Check that a backend keeps the rules of the seam, and does all that it claims to.

    The rules cover cancellation, text, tool calls, endings and kinds of failure, awkward output,
    usage, sessions and leaks. The claims are the names in `supports`, and `steers`, `reports_cost`,
    `counts_requests` and `shares_transport`. Each is tried by its effect, or else reported as
    unchecked. The backend may be a `Wrapper` around another.

    If the backend starts a program, some runs have a relay in front of it, which sees what the
    agent is told and changes what it says. In others the program is killed, or seems to be missing.

    Args:
        make_backend: A function from a `Scenario` to an async context manager, which gives a
            backend that acts the scenario out in every run. It is entered in a Trio run of its own,
            on the real clock, so that a backend which hangs can be abandoned. Open nurseries and
            servers inside it, not around it.
        patience: How many seconds one run may take.
        scenarios: The further kinds of `Scenario` that `make_backend` can act out, beside the four
            that every factory must. One that plays `scenario.steps` can take `Scenario.FURTHER`.
        only: The rules and claims to try, by their names in the report. By default, all.

    Returns:
        What was checked, and what was not and why.

    Raises:
        AssertionError: Naming the first rule or claim that is broken, and how.
        ValueError: If `patience` is not above zero, or a name is unknown.

    Example:
        @contextlib.asynccontextmanager
        async def make_backend(scenario: Scenario):
            async with ScriptedModel(*scenario.steps) as model:
                yield claude(**model.options)

        print(await check_backend(make_backend, scenarios=Scenario.FURTHER))
    """
    require_positive("patience", patience)
    further = known_names("scenarios", scenarios, FURTHER_KINDS)
    chosen = known_names("only", RULES if only is None else only, RULES)
    with tempfile.TemporaryDirectory(prefix="orca-trio-check-") as folder, watching_the_host():
        real_folder = await in_thread(Path(folder).resolve)
        return await _check(Bench(make_backend, patience, further, real_folder), chosen)


async def _check(bench: Bench, chosen: set[str]) -> BackendReport:
    checked, unchecked = [], {}
    for name in filter(chosen.__contains__, RULES):
        try:
            if name not in CLAIMS or name in claims_of((await bench.survey()).backend):
                await RULES[name](bench)
                checked.append(name)
        except Unchecked as reason:
            unchecked[name] = str(reason)
        except Violation as violation:
            rule = f"{name} is honoured" if name in CLAIMS else name
            raise broken(rule, violation) from violation
    claims = claims_of(bench.backend) if bench.backend else set()
    for name in [*RULES, *sorted(claims.difference(RULES))]:
        if name not in chosen and (name in claims or name not in CLAIMS):
            unchecked[name] = "it is not in `only`" if name in RULES else "there is no check for it"
    return BackendReport(tuple(checked), unchecked)
