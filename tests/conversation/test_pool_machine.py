"""Two pools and their sessions, over in-memory transports that crash, freeze and fail to close."""

import contextlib
import itertools
import logging
import sys
import traceback

import attrs
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from orca_trio import BackendFailed, Cancelled, Err, Failed, Ok, Started, Success, Timeouts
from orca_trio.adapter import Backend, Reply, StaleTransport, Transport
from orca_trio.testing import TrioMachine

IDLE = 100
STARTUP = 30
TIMEOUTS = Timeouts(startup=STARTUP, idle=float("inf"), total=float("inf"))
some = st.integers(0, 2)
either = st.integers(0, 1)


class Server(Transport):
    def __init__(self, model):
        self.model = model
        self.turns = set()
        self.crashed = trio.Event()
        self.explodes = trio.Event()
        self.open = True
        self.untidy = False
        self.frozen = False
        self.stale = False
        self.fails_to_close = False
        self.close_error = None
        self.open_to = None  # once it has cost a timeout, only the jobs that existed by then
        self.last_used = trio.current_time()

    @property
    def alive(self):
        return not self.crashed.is_set()

    async def release(self, session_id):
        await trio.sleep(float("inf") if self.frozen else 0)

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
    pool: object
    session: object = None
    parent: object = None
    convo: object = None
    turn: object = None
    server: object = None
    driving: bool = False
    answered: trio.Event = attrs.Factory(trio.Event)
    may_be_cancelled: bool = False
    prompted: int = 0

    @property
    def has_a_place(self):
        return self.turn is not None and self.convo.outcome is None

    @property
    def ancestors(self):
        return [self.parent, *self.parent.ancestors] if self.parent else []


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
        if server.fails_to_close:
            server.close_error = f"server {self.servers.index(server)} would not close"
            raise OSError(server.close_error)

    async def drive(self, turn):
        job = self.jobs[turn.prompt]
        server = turn.transport
        if server.stale and not turn.transport_is_new:
            raise StaleTransport("its settings have changed")
        held_it_before = job.session and any(
            other.server is server and other.session is job.session for other in self.jobs.values()
        )
        shunned = server.open_to is not None and job.prompt not in server.open_to
        assert held_it_before or not shunned, "a frozen transport was given to a later run"
        job.turn, job.server, job.driving = turn, server, True
        job.prompted += 1
        server.turns.add(job)
        server.untidy = True
        session_id = turn.options.resume or f"session of {turn.prompt}"
        try:
            if frozen := server.frozen:
                await server.crashed.wait()
                return Err(BackendFailed(self.tag, "it died", "crashed"))
            if server.alive:
                turn.emit(Started(session_id))
            await first_of(job.answered, server.crashed)
        finally:
            job.driving = False
            server.turns.remove(job)
            timed_out = frozen and not (turn.signal.aborted or is_broken(server))
            if timed_out and server.open_to is None:
                server.open_to = set(self.jobs)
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
    pool: object = None


class Complaints(logging.Handler):
    """Every error that was logged, raised by a block or given as an outcome."""

    text = ""

    def emit(self, record):
        self.text += self.format(record)

    def add(self, error):
        self.text += "".join(traceback.format_exception(error))


class PoolMachine(TrioMachine):
    @initialize(shared=st.booleans(), limit=st.integers(1, 2), ticks=st.sampled_from([None, 1, 3]))
    def begin(self, shared, limit, ticks):
        async def nest(prompt: str, detached: bool) -> str:
            job = self.jobs[prompt]
            if detached:  # it goes on if the run that started it ends first
                job.convo = job.pool.value.start_soon(self.nursery, prompt)
                return (await job.convo.await_result()).type
            async with job.pool.value.autonomous(prompt) as job.convo:
                return (await job.convo.await_result()).type

        self.limit, self.ticks = limit, ticks
        self.jobs, self.sessions, self.serials = {}, [], itertools.count()
        self.complaints = Complaints()
        logging.getLogger("orca_trio").addHandler(self.complaints)
        self.agent = Agent(self.jobs, shared, timeouts=TIMEOUTS, model="a", tools=[nest])
        self.pools = []
        self.pools += [self.hold(self.agent.warm(limit=limit, idle_timeout=IDLE)) for _ in "ab"]

    def hold(self, block):
        held = Held()

        async def keep_open():
            try:
                with held.scope:
                    async with block as held.value:
                        await held.leave.wait()
            except (ExceptionGroup, OSError, trio.TooSlowError) as error:
                assert any(map(is_faulty, self.agent.servers)), error  # noqa: PT017
                self.complaints.add(error)
            held.closed = True
            assert all(job.convo.outcome for job in self.jobs_in(held)), "a run outlived its block"

        self.nursery.start_soon(keep_open)
        self.settle()
        return held

    def jobs_in(self, held):
        return [job for job in self.jobs.values() if job.convo and held in (job.pool, job.session)]

    def new_job(self, **fields):
        job = Job(f"job {next(self.serials)}", **fields)
        self.jobs[job.prompt] = job
        return job

    def call_tool(self, parent, pool, detached):
        if not parent.driving:
            return
        job = self.new_job(model="a", pool=pool, parent=parent, may_be_cancelled=not detached)
        arguments = {"prompt": job.prompt, "detached": detached}
        parent.turn.nursery.start_soon(parent.turn.call_tool, "nest", arguments)

    def step(self):
        if self.ticks is None:
            self.rest()
        for _ in range(self.ticks or 0):
            self.tick()

    def unfinished(self):
        return [job for job in self.jobs.values() if job.convo and not job.convo.outcome]

    @rule(model=st.sampled_from("aab"), which=either)
    def start(self, model, which):
        job = self.new_job(model=model, pool=self.pools[which])
        try:
            job.convo = job.pool.value.start_soon(self.nursery, job.prompt, model=model)
        except trio.ClosedResourceError:
            assert job.pool.closing
        else:
            assert not job.pool.closed
        self.step()

    @rule(which=some)
    def open_session(self, which):
        pool = [*self.pools, None][which]
        if not (pool and pool.closing):
            self.sessions.append(self.hold((pool.value if pool else self.agent).session()))
            self.sessions[-1].pool = pool

    @rule(which=some)
    def take_a_turn(self, which):
        for held in pick(self.sessions, which):
            busy = any(not job.convo.outcome for job in self.jobs_in(held))
            job = self.new_job(model="a", pool=held.pool, session=held)
            try:
                job.convo = held.value.start_soon(self.nursery, job.prompt)
            except trio.ClosedResourceError:
                assert held.closing or (held.pool and held.pool.closing)
            except trio.BusyResourceError:
                assert busy
            else:
                assert not any([busy, held.closed, held.pool and held.pool.closed])
        self.step()

    @rule(which=some, pools=st.lists(either, min_size=1, max_size=3), detached=st.booleans())
    def start_from_a_tool(self, which, pools, detached):
        for parent in pick([job for job in self.jobs.values() if job.driving and job.pool], which):
            for index in pools:
                self.call_tool(parent, self.pools[index], detached)
        self.step()

    # These take several steps at once, to reach states that single steps seldom do.

    @rule(callers=st.sampled_from([[0], [1], [0, 1]]), detached=st.booleans())
    def fill_both_pools_and_call_across(self, callers, detached):
        for which in [0, 1] * self.limit:
            self.start("a", which)
        self.rest()
        for caller in callers:
            for job in [job for job in self.jobs_in(self.pools[caller]) if job.driving]:
                self.call_tool(job, self.pools[1 - caller], detached)
        self.rest()

    @rule(which=either)
    def end_a_lender_first(self, which):
        self.start("a", which)
        self.rest()
        for lender in [job for job in self.jobs_in(self.pools[which]) if job.driving]:
            self.call_tool(lender, lender.pool, detached=True)
            self.rest()
            lender.answered.set()
        self.start("a", which)

    @rule(which=either)
    def freeze_every_transport_and_try_twice(self, which):
        for job in self.jobs.values():
            job.answered.set()
        self.rest()
        for server in self.agent.servers:
            server.frozen |= server.open
        for _ in range(2):
            self.start("a", which)
            self.wait(STARTUP + 1)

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

    @rule(which=some, how=st.sampled_from(["frozen", "stale", "fails_to_close"]))
    def spoil(self, which, how):
        for server in pick([server for server in self.agent.servers if server.open], which):
            setattr(server, how, True)
        self.step()

    @rule()
    def make_every_close_fail(self):
        for server in self.agent.servers:
            server.fails_to_close |= server.open

    @rule(which=st.integers(0, 4), cancelled=st.booleans())
    def close(self, which, cancelled):
        for held in [*self.sessions, *self.pools][which : which + 1]:
            held.closing = True
            held.scope.cancel() if cancelled else held.leave.set()
        self.step()

    @rule(seconds=st.sampled_from([0, STARTUP, IDLE / 2, IDLE + 1]))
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
        for pool in self.pools:
            driving = [job for job in self.jobs_in(pool) if job.driving]
            assert sum(job.parent is None for job in driving) <= self.limit
            lenders = [job for job in self.jobs_in(pool) if job.has_a_place and self.may_lend(job)]
            assert len(driving) <= self.limit + len(lenders)

    def may_lend(self, job):
        """To a run that it started, or because one of those has queued at the other pool."""
        started = [each for each in self.jobs.values() if each.convo and job in each.ancestors]
        return any(each.pool is not job.pool or not each.convo.outcome for each in started)

    @invariant()
    def no_prompt_is_sent_twice(self):
        assert all(job.prompted <= 1 for job in self.jobs.values())

    @invariant()
    def every_outcome_is_the_runs_own(self):
        for job in self.jobs.values():
            outcome = job.convo and job.convo.outcome
            if isinstance(outcome, Success):
                assert (outcome.result.output, job.answered.is_set()) == (job.prompt, True)
            elif isinstance(outcome, Cancelled):
                blocks = [held for held in (*self.pools, *self.sessions) if held.closing]
                assert job.may_be_cancelled or any(job in self.jobs_in(held) for held in blocks)
            elif outcome:
                # Closing a stale transport is a part of the run that found it so.
                blameless = job.server is None or outcome.error.kind == "cleanup"
                suspects = self.agent.servers if blameless else [job.server]
                assert any(map(is_faulty, suspects)), outcome
                assert outcome.error.kind != "internal" or any(map(is_broken, suspects)), outcome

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
        blocks, servers = (*self.pools, *self.sessions), self.agent.servers
        waits_for_a_frozen_one = any(server.frozen and server.open for server in servers)
        assert waits_for_a_frozen_one or all(held.closed for held in blocks if held.closing)
        for job in self.unfinished():
            assert not (job.driving and is_broken(job.server)), "a run outlived its transport"
            if not (job.has_a_place or waits_for_a_frozen_one):
                self.check_wait(job)
        kept = {
            job.server for held in self.sessions if not held.closed for job in self.jobs_in(held)
        }
        for server in self.agent.servers:
            if server.open and server.alive and not server.turns and server not in kept:
                assert not all(pool.closed for pool in self.pools), "a transport outlived its block"
                if server.frozen:
                    continue
                assert not server.untidy, "an idle transport was not swept"
                if None not in kept:  # else a session may hold one that it never got to use
                    assert trio.current_time() <= server.last_used + IDLE, "it was not retired"

    def check_wait(self, job):
        assert job.pool, "a run without a limit is waiting"
        placed = [each for each in self.unfinished() if each.has_a_place]
        here = [each for each in placed if each.pool is job.pool]
        assert len(here) >= self.limit, "a place is lost"
        if job.parent in here:
            assert any(each.parent and each is not job.parent for each in here), "nothing was lent"
        waiting = [each for each in self.unfinished() if not each.has_a_place]
        blocked = {ancestor for each in waiting for ancestor in each.ancestors}
        assert not blocked.issuperset(placed), "deadlock"

    def answer_everything(self):
        for job in self.jobs.values():
            job.answered.set()
        self.wait(IDLE + 1)
        assert not self.unfinished() or any(server.frozen for server in self.agent.servers)
        self.wait(2 * STARTUP * len(self.jobs))
        assert not self.unfinished()
        for held in (*self.sessions, *self.pools):
            held.closing = True
            held.leave.set()
        self.wait(IDLE)

    def teardown(self):
        try:
            if hasattr(self, "pools") and sys.exception() is None:
                self.answer_everything()
        finally:
            super().teardown()
        if hasattr(self, "agent"):
            logging.getLogger("orca_trio").removeHandler(self.complaints)
            assert not any(server.open for server in self.agent.servers)
            assert not self.unfinished()
            self.check_that_no_error_vanished()

    def check_that_no_error_vanished(self):
        for job in self.jobs.values():
            if job.convo and isinstance(job.convo.outcome, Failed):
                self.complaints.add(job.convo.outcome.error)
        for server in self.agent.servers:
            assert (server.close_error or "") in self.complaints.text


def pick(candidates, which):
    return [candidates[which % len(candidates)]] if candidates else []


def is_broken(server):
    return server.crashed.is_set() or server.explodes.is_set()


def is_faulty(server):
    return is_broken(server) or server.frozen or server.fails_to_close


def test_pools_and_sessions_in_any_order():
    run_state_machine_as_test(PoolMachine, settings=settings(stateful_step_count=30))
