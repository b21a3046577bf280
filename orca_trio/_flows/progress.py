"""How a display sees the stages and loops beneath it, beside their runs."""

from __future__ import annotations

from typing import Literal, TypeAlias

from .._conversation.watchers import Watcher, current_watchers

StageEnding: TypeAlias = Literal["done", "skipped", "failed"]
StopReason: TypeAlias = Literal[
    "converged", "unfixable", "stuck", "timeout", "ceiling", "budget_exhausted", "cancelled"
]


class FlowWatcher(Watcher):
    """A `Watcher` that also hears of stages and loops. Install it with `watching`.

    Each hook is called synchronously, in the task that runs the stage or loop, and must not raise.
    Whatever is reported as started is reported as ended, however it ends.
    """

    def stage_started(self, name: str) -> None:
        """A stage was reached; it may yet be skipped. A nested one is named `outer/inner`."""

    def stage_ended(self, name: str, ending: StageEnding) -> None:
        """`skipped` means that it was saved earlier, and `failed` includes cancellation."""

    def cycle_started(self, loop: str, iteration: int) -> None:
        """Iterations count from 1, and a resumed loop carries on from its saved count."""

    def cycle_ended(self, loop: str, iteration: int, remaining: float | None) -> None:
        """`remaining` is the loop's measure, done at 0; None if the cycle did not finish."""

    def loop_stopped(self, loop: str, reason: StopReason | None, iterations: int) -> None:
        """`reason` is None after an `Err` or an exception. A loop may stop without any cycle."""


def flow_watchers() -> list[FlowWatcher]:
    """Those in force, outermost first."""
    return [watcher for watcher in current_watchers() if isinstance(watcher, FlowWatcher)]
