"""`loop`: how a loop is described and started."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, Unpack, final, overload

import attrs
import trio

from .._conversation.backend import Backend, check_backend
from .._conversation.options import TurnOptions, parse_options, parse_text
from .._conversation.signal import AbortSignal
from .._flows.inputs import HasInputs
from .._flows.scopes import current_scope
from .._stores.store import StateStore, check_store
from .._tasks import require_trio
from .._values.arguments import require_function, require_text
from .._values.errors import AnyError, Err, LoopRunError, Result, TerminationContractError
from .._values.outcomes import BackendResult, Cancelled, Failed, Success
from .engine import Engine, LoopOutcome
from .plan import AgentStep, Cycle, FunctionStep, LoopPlan
from .resuming import SavedEngine
from .rules import Measure, Rule

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    S = TypeVar("S", default=Any)
    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    S = TypeVar("S")

V = TypeVar("V")

Fallible: TypeAlias = V | Result[V, AnyError] | Failed | Cancelled
Eventually: TypeAlias = Awaitable[V] | V
_NextState: TypeAlias = Eventually[Fallible[S | Success[Any] | None]]
_Remaining: TypeAlias = Eventually[Fallible[float | tuple[float, str]]]


@final
class Loop(HasInputs, Generic[S]):
    """The description of a loop: steps that repeat until a rule is met or a guard stops them.

    `loop` gives an empty one. Each method but `run` gives a new one, and any can be run many times.

    Every function that it takes may be plain or async, and may wrap its value in an `Ok`. If one
    gives an `Err` or `Failed`, the loop ends with that error as an `Err`, and if it gives
    `Cancelled`, the loop stops as `"cancelled"`. An exception that one raises propagates.
    """

    def __init__(self, plan: LoopPlan) -> None:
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
        """Add a step that runs an agent.

        The backend stays warm for the whole loop, and each run has a fresh context unless the
        backend is a session. A run that fails ends the loop with an `Err`.

        Args:
            backend: A backend or a session.
            prompt: A string, to which the latest feedback is appended, or a function from a `Cycle`
                to the whole prompt, which places `cycle.feedback` itself.
            schema: The type of the answer, as for `Backend.run`.
            fold: `fold(state, result)` gives the next state, from the run's `BackendResult`.
                Without it, or if it gives None, the state stays as it is.
            **options: The options of each run, as for `Backend.run`.

        Returns:
            A new loop, with this step after those that it has.
        """
        check_backend(backend)
        if not callable(prompt):
            parse_text("prompt", prompt)
        if fold is not None:
            require_function("fold", fold)
        parse_options(options, TurnOptions)
        step = AgentStep(backend, prompt, schema, fold, options)
        return self._with(steps=(*self._plan.steps, step))

    def step(self, name: str, fn: Callable[[S], _NextState[S]]) -> Loop[S]:
        """Add a step that calls a function of yours.

        Args:
            name: What the step is called in the note on an exception from it.
            fn: `fn(state)` gives the next state. None or a `Success` keeps the state. An `Ok` is
                unwrapped, so the output of a command would replace it.

        Returns:
            A new loop, with this step after those that it has.
        """
        require_text("name", name)
        require_function("fn", fn)
        return self._with(steps=(*self._plan.steps, FunctionStep(name, fn)))

    def until(self, rule: Rule | Callable[[S], _Remaining]) -> Loop[S]:
        """Set the stop rule, which is checked before the first cycle and after each one.

        Args:
            rule: `times(...)`, `until_gates_green(...)`, or a measure: a function from the state to
                how much work is left. The loop converges at 0 or less, and stops as `"unfixable"`
                at `math.inf`. A measure may give `(remaining, feedback)`, with text for the next
                prompt. If it gives a bool, `run` raises `TypeError`.

        Returns:
            A new loop, with this rule.

        Raises:
            ValueError: If the loop has a rule already.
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
        """Bound the loop. With a store, the bounds cover its earlier runs too.

        Args:
            max_iterations: The number of cycles after which it stops as `"ceiling"`. Unless set, it
                is 10, or the count of a `times` rule.
            wall_clock: The seconds after which it stops as `"timeout"`, even within a cycle.
            token_budget: The tokens after which it stops as `"budget_exhausted"`, likewise.

        Returns:
            A new loop. A bound that is not given stays as it was.

        Raises:
            ValueError: If a bound is not above zero.
        """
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
        """Repeat the steps until something stops the loop.

        Besides its rule and its guards, three cycles in a row that change neither the state, nor
        the measure, nor the files stop it, as `"stuck"`.

        Args:
            initial: The state to start from.
            store: Where each finished cycle is saved, by default in the flow's store. A rerun with
                the same name, prompts and `initial` carries on with the saved state, count, tokens
                and running time. The type of a store that is given must be the state's, unless the
                state is None.
            signal: Aborting it stops the loop as `"cancelled"`, even within a cycle.
            on_cycle: Called with a `Cycle` after each cycle has been measured.

        Returns:
            An `Ok` if the loop stopped in an orderly way, whose `converged` says whether it reached
            its goal. It is an `Err` if a run, one of your functions or the store fails, and an
            `Err` of `TerminationContractError`, with nothing run, if there is no stop rule.

        Raises:
            ValueError: If the loop has no step.
            RuntimeError: If this loop is running already with the `store` that is given.
        """
        plan = self._plan
        check_run_options(store, signal, on_cycle)
        if plan.rule is None:
            await trio.lowlevel.checkpoint()
            message = f"the loop {plan.name!r} has no stop rule; give it one with until()"
            return Err(TerminationContractError(message))
        if not plan.steps:
            raise ValueError(f"the loop {plan.name!r} has nothing to do; add reason() or step()")
        rule = plan.rule._beside(plan.sandbox_of_gates)
        signal = signal or AbortSignal()
        if (kept_in := store or current_scope().store) is None:
            return await Engine(plan, rule, signal, on_cycle).run(initial)
        return await SavedEngine(plan, rule, signal, on_cycle, kept_in, store is None).run(initial)

    def _as_input(self) -> object:
        return self._plan.name, self._plan.inputs, functools.partial(id, self._plan.rule)

    def _with(self, **changes: Any) -> Loop[S]:
        return Loop(attrs.evolve(self._plan, **changes))


def loop(name: str, state_type: type[S] | None = None) -> Loop[S]:
    """Begin to describe a loop. Add steps and a stop rule, and then run it.

    Args:
        name: What identifies the loop in a store and in the display.
        state_type: The type of the state, for the type checker and for saving it in a flow's
            store. By default it is saved as the type of `initial`, or as plain JSON.

    Returns:
        A `Loop` that has no steps yet.

    Example:
        fixing = (
            loop("fix")
            .reason(claude(), "Make the tests pass.")
            .until(until_gates_green(["pytest", "-q"]))
            .guard(max_iterations=5, wall_clock=3600)
        )
        print(or_throw(await fixing.run()).stop_reason)
    """
    require_text("name", name)
    return Loop(LoopPlan(name, state_type))


def check_run_options(store: object, signal: AbortSignal | None, on_cycle: object) -> None:
    """Raise unless `run` can be called here, and can take these."""
    require_trio()
    check_store(store)
    parse_options({"signal": signal}, TurnOptions)
    if on_cycle is not None:
        require_function("on_cycle", on_cycle)


def _given_or(given: float | None, earlier: float | None) -> float | None:
    return earlier if given is None else given
