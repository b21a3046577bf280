"""Pools and sessions over in-memory transports: start, cancel, crash and close, in any order."""

import contextlib
import itertools
import sys

import attrs
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from orca_trio import BackendFailed, Cancelled, Err, Ok, Started, Success, Timeouts
from orca_trio.adapter import Backend, Reply, Transport
from orca_trio.testing import TrioMachine

IDLE = 100
NEVER = Timeouts(startup=float("inf"), idle=float("inf"), total=float("inf"))
some = st.integers(0, 2)


class Server(Transport):
    def __init__(self, model):
        self.model = model
        self.turns = set()
        self.crashed = trio.Event()
        self.explodes = trio.Event()
        self.open = True
        self.untidy = False
        self.last_used = trio.current_time()

    @property
    def alive(self):
        return not self.crashed.is_set()

    async def tidy(self):
        assert not self.turns, "swept under a running conversation"
        await trio.lowlevel.checkpoint()
        assert not self.turns, "a conversation began during a sweep"
        self.untidy, self.last_used = False, trio.current_time()


@attrs.define(eq=False)
class Job:
    """One run, and what has been done to it."""

    prompt: str
    model: str
    session: object = None
    parent: object = None
    convo: object = None
    turn: object = None
    server: object = None
    driving: bool = False
    answered: trio.Event = attrs.Factory(trio.Event)
    may_be_cancelled: bool = False


class Agent(Backend):
    tag = "agent"
    supports = frozenset({"model", "resume", "tools"})
    fixed_at_launch = frozenset({"model"})

    def __init__(self, jobs, shared, **options):
        super().__init__(**options)
        self.shares_transport = shared
        self.jobs = jobs
        self.servers = []

    @contextlib.asynccontextmanager
    async def connect(self, options):
        self.servers.append(server := Server(options.model))

        async def read():
            await server.explodes.wait()
            raise BackendFailed(self.tag, "the reader broke", "crashed")

        try:
            await trio.lowlevel.checkpoint()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read)
                yield server
                nursery.cancel_scope.cancel()
        finally:
            server.open = False

    async def drive(self, turn):
        job = self.jobs[turn.prompt]
        job.turn, job.server, job.driving = turn, turn.transport, True
        server = turn.transport
        server.turns.add(job)
        server.untidy = True
        session_id = turn.options.resume or f"session of {turn.prompt}"
        try:
            if server.alive:
                turn.emit(Started(session_id))
            await first_of(job.answered, server.crashed)
        finally:
            job.driving = False
            server.turns.remove(job)
        if job.answered.is_set():
            return Ok(Reply(turn.prompt, session_id))
        return Err(BackendFailed(self.tag, "it died", "crashed"))


async def first_of(*events):
    async def wait(event):
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for event in events:
            nursery.start_soon(wait, event)


@attrs.define(eq=False)
class Held:
    """A warm or session block that a task keeps open."""

    value: object = None
    leave: trio.Event = attrs.Factory(trio.Event)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    closing: bool = False
    closed: bool = False
    on_pool: bool = False


class PoolMachine(TrioMachine):
    @initialize(shared=st.booleans(), limit=st.integers(1, 2), ticks=st.sampled_from([None, 1, 3]))
    def begin(self, shared, limit, ticks):
        async def nest(prompt: str) -> str:
            job = self.jobs[prompt]
            async with self.pool.value.autonomous(prompt, model=job.model) as job.convo:
                return (await job.convo.await_result()).type

        self.limit, self.ticks = limit, ticks
        self.jobs, self.sessions, self.serials = {}, [], itertools.count()
        self.agent = Agent(self.jobs, shared, timeouts=NEVER, model="a", tools=[nest])
        self.pool = self.hold(self.agent.warm(limit=limit, idle_timeout=IDLE))

    def hold(self, block):
        held = Held()

        async def keep_open():
            # A transport that breaks while it is being closed is reported by the block.
            with held.scope, contextlib.suppress(ExceptionGroup):
                async with block as held.value:
                    await held.leave.wait()
            held.closed = True
            assert all(job.convo.outcome for job in self.jobs_in(held)), "a run outlived its block"

        self.nursery.start_soon(keep_open)
        self.settle()
        return held

    def jobs_in(self, held):
        started = [job for job in self.jobs.values() if job.convo]
        if held is self.pool:
            return [job for job in started if job.session is None or job.session.on_pool]
        return [job for job in started if job.session is held]

    def new_job(self, **fields):
        job = Job(f"job {next(self.serials)}", **fields)
        self.jobs[job.prompt] = job
        return job

    def step(self):
        if self.ticks is None:
            self.rest()
        for _ in range(self.ticks or 0):
            self.tick()

    def unfinished(self):
        return [job for job in self.jobs.values() if job.convo and not job.convo.outcome]

    @rule(model=st.sampled_from("aab"))
    def start(self, model):
        job = self.new_job(model=model)
        try:
            job.convo = self.pool.value.start_soon(self.nursery, job.prompt, model=model)
        except trio.ClosedResourceError:
            assert self.pool.closing
        else:
            assert not self.pool.closed
        self.step()

    @rule(on_pool=st.booleans())
    def open_session(self, on_pool):
        if not (on_pool and self.pool.closing):
            self.sessions.append(self.hold((self.pool.value if on_pool else self.agent).session()))
            self.sessions[-1].on_pool = on_pool

    @rule(which=some)
    def take_a_turn(self, which):
        for held in pick(self.sessions, which):
            busy = any(not job.convo.outcome for job in self.jobs_in(held))
            job = self.new_job(model="a", session=held)
            try:
                job.convo = held.value.start_soon(self.nursery, job.prompt)
            except trio.ClosedResourceError:
                assert held.closing or (held.on_pool and self.pool.closing)
            except trio.BusyResourceError:
                assert busy
            else:
                assert not any([busy, held.closed, held.on_pool and self.pool.closed])
        self.step()

    @rule(which=some)
    def start_from_a_tool(self, which):
        for parent in pick([job for job in self.jobs_in(self.pool) if job.driving], which):
            job = self.new_job(model="a", parent=parent, may_be_cancelled=True)
            parent.turn.nursery.start_soon(parent.turn.call_tool, "nest", {"prompt": job.prompt})
        self.step()

    @rule(which=some)
    def answer(self, which):
        for job in pick([job for job in self.jobs.values() if job.driving], which):
            job.answered.set()
        self.step()

    @rule(which=some)
    def cancel(self, which):
        for job in pick(self.unfinished(), which):
            job.may_be_cancelled = True
            job.convo.cancel_nowait()
        self.step()

    @rule(which=some, how=st.sampled_from(["crashed", "explodes"]))
    def crash(self, which, how):
        for server in pick([server for server in self.agent.servers if server.open], which):
            getattr(server, how).set()
        self.step()

    @rule(which=st.integers(0, 4), cancelled=st.booleans())
    def close(self, which, cancelled):
        for held in [*self.sessions, self.pool][which : which + 1]:
            held.closing = True
            held.scope.cancel() if cancelled else held.leave.set()
        self.step()

    @rule(seconds=st.sampled_from([0, IDLE / 2, IDLE + 1]))
    def wait(self, seconds):
        self.advance(seconds)
        self.rest()

    @invariant()
    def transports_are_not_mixed_up(self):
        for server in self.agent.servers:
            assert self.agent.shares_transport or len(server.turns) <= 1
            assert all(job.model == server.model for job in server.turns)

    @invariant()
    def the_limit_holds(self):
        # A run from a tool may borrow the place of the run that waits for it.
        driving = [job for job in self.jobs_in(self.pool) if job.driving]
        assert sum(job.parent is None for job in driving) <= self.limit

    @invariant()
    def every_outcome_is_the_runs_own(self):
        for job in self.jobs.values():
            outcome = job.convo and job.convo.outcome
            if isinstance(outcome, Success):
                assert (outcome.result.output, job.answered.is_set()) == (job.prompt, True)
            elif isinstance(outcome, Cancelled):
                blocks = [held for held in (self.pool, *self.sessions) if held.closing]
                assert job.may_be_cancelled or any(job in self.jobs_in(held) for held in blocks)
            elif outcome:
                suspects = [job.server] if job.server else self.agent.servers
                assert any(is_broken(server) for server in suspects), outcome

    @invariant()
    def only_a_session_carries_context(self):
        for held in self.sessions:
            ids = {job.convo.session_id for job in self.jobs_in(held)} - {None}
            assert ids == {held.value.id} - {None}
        assert not any(
            j.turn.options.resume for j in self.jobs.values() if j.turn and not j.session
        )

    def rest(self):
        self.settle()
        assert all(held.closed for held in (self.pool, *self.sessions) if held.closing)
        pooled = [job for job in self.jobs_in(self.pool) if job in self.unfinished()]
        for job in self.unfinished():
            assert job.driving or job in pooled, "a run without a limit is waiting"
            assert not (job.driving and is_broken(job.server)), "a run outlived its transport"
            if not job.driving and job.parent is None:
                assert sum(each.driving for each in pooled) >= self.limit, "a place is lost"
            elif not job.driving:
                assert any(each.driving and each.parent is job.parent for each in pooled), (
                    "deadlock"
                )
        kept = {
            job.server for held in self.sessions if not held.closed for job in self.jobs_in(held)
        }
        for server in self.agent.servers:
            if server.open and server.alive and not server.turns and server not in kept:
                assert not self.pool.closed, "a transport outlived its block"
                assert not server.untidy, "an idle transport was not swept"
                if None not in kept:  # else a session may hold one that it never got to use
                    assert trio.current_time() <= server.last_used + IDLE, "it was not retired"

    def answer_everything(self):
        for job in self.jobs.values():
            job.answered.set()
        self.wait(IDLE + 1)
        assert not self.unfinished()

    def teardown(self):
        try:
            if hasattr(self, "pool") and sys.exception() is None:
                self.answer_everything()
        finally:
            super().teardown()
        if hasattr(self, "agent"):
            assert not any(server.open for server in self.agent.servers)
            assert not self.unfinished()


def pick(candidates, which):
    return [candidates[which % len(candidates)]] if candidates else []


def is_broken(server):
    return server.crashed.is_set() or server.explodes.is_set()


def test_pools_and_sessions_in_any_order():
    run_state_machine_as_test(PoolMachine, settings=settings(stateful_step_count=30))
