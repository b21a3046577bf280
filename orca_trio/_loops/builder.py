"""`loop`: how a loop is described and started."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, Unpack, final, overload

import attrs
import trio

from .._conversation.backend import Backend
from .._conversation.options import TurnOptions, parse_options, parse_text
from .._conversation.signal import AbortSignal
from .._stores.store import StateStore, check_store
from .._values.arguments import require_function, require_text
from .._values.errors import Err, LoopRunError, Result, TerminationContractError
from .._values.outcomes import BackendResult, Success
from .engine import Engine, Plan
from .rules import Measure, Rule
from .steps import Cycle, Eventually, Fallible, LoopOutcome, Reason, Step

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    S = TypeVar("S", default=Any)
    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    S = TypeVar("S")

_NextState: TypeAlias = Eventually[Fallible[S | Success[Any] | None]]
_Remaining: TypeAlias = Eventually[Fallible[float | tuple[float, str]]]


@final
class Loop(Generic[S]):
    """A description, made by `loop`. Each method gives a new one, and any can be run many times.

    Every function that it takes may be plain or async.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __repr__(self) -> str:
        return f"<Loop {self._plan.name!r}>"

    def reason(
        self,
        backend: Backend,
        prompt: str | Callable[[Cycle[S]], Eventually[Fallible[str]]],
        *,
        schema: type[T] | Mapping[str, Any] | None = None,
        fold: Callable[[S, BackendResult[T]], _NextState[S]] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Loop[S]:
        """Add a run of an agent. `fold(state, result)` makes the next state from its answer.

        A string prompt gets the feedback appended; a function places `cycle.feedback` itself.
        """
        check_backend(backend)
        if not callable(prompt):
            parse_text("prompt", prompt)
        if fold is not None:
            require_function("fold", fold)
        parse_options(options, TurnOptions)
        return self._with(steps=(*self._plan.steps, Reason(backend, prompt, schema, fold, options)))

    def step(self, name: str, fn: Callable[[S], _NextState[S]]) -> Loop[S]:
        """Add a function from the state to the next one. None or a `Success` keeps the state."""
        require_text("name", name)
        require_function("fn", fn)
        return self._with(steps=(*self._plan.steps, Step(name, fn)))

    def until(self, rule: Rule | Callable[[S], _Remaining]) -> Loop[S]:
        """Set the stop rule: a preset, or a measure of how much is left, done at 0.

        A measure may give `(remaining, feedback)`, and gives `math.inf` to stop as `unfixable`.
        """
        if self._plan.rule is not None:
            raise ValueError("a loop has one stop rule; combine the two in one measure")
        if isinstance(rule, Rule):
            return self._with(rule=rule)
        require_function("a measure", rule)
        return self._with(rule=Measure(rule))

    def guard(
        self,
        *,
        max_iterations: int | None = None,
        wall_clock: float | None = None,
        token_budget: int | None = None,
    ) -> Loop[S]:
        """Bound the loop. The last two interrupt a cycle, and `wall_clock` is in seconds."""
        return self._with(
            max_iterations=_given_or(max_iterations, self._plan.max_iterations),
            wall_clock=_given_or(wall_clock, self._plan.wall_clock),
            token_budget=_given_or(token_budget, self._plan.token_budget),
        )

    @overload
    async def run(
        self: Loop[None],
        *,
        store: StateStore[Any] | None = None,
        signal: AbortSignal | None = None,
        on_cycle: Callable[[Cycle[None]], object] | None = None,
    ) -> Result[LoopOutcome[None], LoopRunError]: ...
    @overload
    async def run(
        self,
        initial: S,
        *,
        store: StateStore[S] | None = None,
        signal: AbortSignal | None = None,
        on_cycle: Callable[[Cycle[S]], object] | None = None,
    ) -> Result[LoopOutcome[S], LoopRunError]: ...
    async def run(
        self,
        initial: Any = None,
        *,
        store: StateStore[Any] | None = None,
        signal: AbortSignal | None = None,
        on_cycle: Callable[[Cycle[Any]], object] | None = None,
    ) -> Result[LoopOutcome[Any], LoopRunError]:
        """Repeat the steps. With `store`, carry on from where this loop's last run got to."""
        plan = self._plan
        check_run_options(store, signal, on_cycle)
        if plan.rule is None:
            await trio.lowlevel.checkpoint()
            message = f"the loop {plan.name!r} has no stop rule; give it one with until()"
            return Err(TerminationContractError(message))
        if not plan.steps:
            raise ValueError(f"the loop {plan.name!r} has nothing to do; add reason() or step()")
        return await Engine(plan, plan.rule, store, signal or AbortSignal(), on_cycle).run(initial)

    def _with(self, **changes: Any) -> Loop[S]:
        return Loop(attrs.evolve(self._plan, **changes))


def loop(name: str, state_type: type[S] | None = None) -> Loop[S]:
    """Begin to describe a loop. `state_type` serves only the type checker."""
    require_text("name", name)
    return Loop(Plan(name))


def check_backend(backend: object) -> None:
    """Raise unless this can run a prompt."""
    if not isinstance(backend, Backend):
        raise TypeError(f"expected a backend, such as claude(), not {type(backend).__name__}")


def check_run_options(store: object, signal: AbortSignal | None, on_cycle: object) -> None:
    """Raise unless `run` can take these."""
    check_store(store)
    parse_options({"signal": signal}, TurnOptions)
    if on_cycle is not None:
        require_function("on_cycle", on_cycle)


def _given_or(given: float | None, earlier: float | None) -> float | None:
    return earlier if given is None else given
