"""The state machine: all that a caller and an agent can do to a conversation, in any order.

`actions` has the rules that Hypothesis chooses from, and `draws` the agent's part. `backends`
starts runs, with `venues` for warm blocks and sessions, and `requests` for approvals. `pacing` lets
them go on, through `stepping`. A `TrackedRun` records what was done, `invariants` and `fidelity`
judge it, and `story` tells it when something is wrong.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..._values.arguments import require_positive
from .._checks.scenario import FURTHER_KINDS, MakeBackend, known_names
from . import strategies
from .actions import ConversationMachine
from .stepping import TrioMachine

__all__ = ["TrioMachine", "backend_machine", "strategies"]


def backend_machine(
    make_backend: MakeBackend,
    *,
    real_processes: bool = False,
    patience: float = 120,
    scenarios: Iterable[str] = (),
) -> type[TrioMachine]:
    """Make a Hypothesis stateful test of a backend, which may be a `Wrapper` around another.

    Hypothesis draws what the agent says and runs, where the output of an `AgentProcess` is cut,
    and what the caller does: it starts runs cold, warm and in sessions, cancels them in every way,
    answers or ignores approvals, sends messages, and moves the clock past each timeout. After each
    step the machine checks the rules of a conversation, the backend's conduct, and that nothing of
    one run has reached another.

    It runs on the test's own thread, so use it in a synchronous test. Run `check_backend` first:
    only that survives an adapter which blocks the event loop for good.

    Args:
        make_backend: As for `check_backend`. It is given scenarios with many texts and commands.
        real_processes: Set this for an adapter that uses processes, sockets or threads, which is
            refused otherwise. The machine then waits in real time, so a race may not replay.
            Without it, the machine decides every tick and second, so a failure shrinks.
        patience: With `real_processes`, how many seconds to wait for an agent to act or to stop.
        scenarios: The further kinds of `Scenario` that `make_backend` can act out, as for
            `check_backend`.

    Returns:
        A class to give to `run_state_machine_as_test`. That raises an `AssertionError` which names
        the first rule that is broken, tells what each run did, and lists steps that replay it.

    Raises:
        ValueError: If `patience` is not above zero, or a kind is unknown.

    Example:
        def test_my_backend() -> None:
            run_state_machine_as_test(backend_machine(make_backend))
    """
    require_positive("patience", patience)
    namespace = {
        "make_backend": staticmethod(make_backend),
        "real_processes": bool(real_processes),
        "patience": patience,
        "further": tuple(sorted(known_names("scenarios", scenarios, FURTHER_KINDS))),
    }
    return type("BackendMachine", (ConversationMachine,), namespace)
