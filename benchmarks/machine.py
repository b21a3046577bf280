"""How fast `backend_machine` tests an in-memory adapter, Hypothesis's own work included."""

from __future__ import annotations

import contextlib
import time

from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

from orca_trio.testing import FakeBackend, Scenario, backend_machine

SETTINGS = settings(
    max_examples=100,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def _fake(scenario: Scenario) -> contextlib.nullcontext[FakeBackend]:
    return contextlib.nullcontext(FakeBackend(lambda call: scenario.steps))


def measure() -> dict[str, float]:
    steps = 0

    class Counted(backend_machine(_fake)):  # type: ignore[misc]
        def check_invariants(self, *arguments: object) -> None:
            nonlocal steps
            steps += bool(self.runs)  # Hypothesis calls this after each rule, and once before any
            super().check_invariants(*arguments)

    wall, cpu = time.perf_counter(), time.process_time()
    run_state_machine_as_test(Counted, settings=SETTINGS)
    return {
        "machine_steps_per_second": steps / (time.perf_counter() - wall),
        "machine_steps_per_cpu_second": steps / (time.process_time() - cpu),
    }
