"""Many conversations on the fake agent, 100 at a time, with random faults, cancels and timeouts.

Half of them are confined, retried, steered or part of a job. Each must end in the one outcome that
its script calls for, and nothing may be left afterwards. The home is a throwaway one.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import attrs
import psutil
import trio

from orca_trio import (
    Cancelled,
    Failed,
    Limits,
    Retrying,
    Sandbox,
    Success,
    TextDelta,
    Timeouts,
    UserMessage,
    command,
    fallback,
    flow,
    retry,
    stage,
)
from orca_trio.testing import FakeClaude, Fault, HttpError, Say, Shell, Stall

AT_ONCE = 100
ALLOWED_GROWTH_MB = 6
M_ARENA_MAX = -8  # from glibc's malloc.h
# A hundred interpreters starting on a small machine can make any one cleanup wait its turn.
PATIENT = Timeouts(120, Timeouts().idle, Timeouts().total, 120)
CARRIED_ON = "carried on"
"""The answer to a prompt that has no script, such as the one that resumes a session."""


def plays(answer):
    """By name: the script, the options, what the caller does, and the right ending."""
    say, stall, daemon = Say(answer), Stall(answer), Shell("sleep 600 & (sleep 601 &)")
    deaf = Fault.ignore("interrupt", "eof", "sigterm")
    noise = [Fault.write(b"{broken\n\xff\n"), Fault.write(b"x" * 999, repeat=99, stderr=True)]
    flood = Fault.write(b"x" * 1000, repeat=200)
    return {
        "plain": ([say], {}, "wait", "success"),
        "daemons": ([daemon, say], {}, "wait", "success"),
        "noise": ([*noise, say], {}, "wait", "success"),
        "lingers": ([deaf, say], {}, "wait", "success"),
        "retries": ([HttpError(500, times=2), say], {}, "wait", "success"),
        "crash": ([say, Fault.spawn("sleep 600"), Fault.exit(1)], {}, "wait", "crashed"),
        "auth": ([HttpError(401)], {}, "wait", "auth"),
        "long line": ([flood, stall], {"limits": Limits(line_bytes=99_999)}, "wait", "limit"),
        "idle": ([stall], {"timeouts": Timeouts(idle=0.2)}, "wait", "timeout"),
        "total": ([daemon, stall], {"timeouts": Timeouts(total=0.5)}, "wait", "timeout"),
        "cancel": ([daemon, stall], {}, "cancel", "cancelled"),
        "cancel, ignored": ([deaf, stall], {}, "cancel", "cancelled"),
        "scope": ([Shell("sleep 600")], {}, "leave", "cancelled"),
    }


async def faulty(backend, dice, answer):
    name, (steps, options, behaviour, expected) = dice.choice(list(plays(answer).items()))
    if timeouts := options.get("timeouts"):
        options["timeouts"] = attrs.evolve(PATIENT, idle=timeouts.idle, total=timeouts.total)
    texts = []
    with trio.CancelScope() as scope:
        async with backend.autonomous(FakeClaude.prompt(*steps), **options) as convo:
            if behaviour == "leave":
                scope.relative_deadline = dice.expovariate(2)
            async for event in convo.events():
                if isinstance(event, TextDelta):
                    texts.append(event.text)
                    if behaviour == "cancel":
                        await convo.cancel("enough")
    assert ending(convo.outcome, answer) == expected, (name, convo.outcome)
    spoke = expected in ("success", "crashed") or behaviour == "cancel"
    assert texts == [answer] or (not texts and not spoke), (name, texts)
    assert convo.signal.aborted == (expected == "cancelled"), name
    assert await convo.await_result() is convo.outcome
    return expected


async def confined(backend, dice, answer):
    """A command changes its own folder and no other, and finds neither a key nor a token."""
    tries = f'echo {answer} >inside; echo >../outside; cat ~/.ssh/key >got; echo "$MY_TOKEN" >>got'
    is_cancelled = dice.random() < 0.3
    prompt = FakeClaude.prompt(Shell(tries), Stall(answer) if is_cancelled else Say(answer))
    with new_folder(answer) as work:
        async with backend.autonomous(prompt, cwd=work, sandbox=Sandbox()) as convo:
            async for event in convo.events():
                if is_cancelled and isinstance(event, TextDelta):
                    await convo.cancel("enough")
        expected = "cancelled" if is_cancelled else "success"
        assert ending(convo.outcome, answer) == expected, convo.outcome
        assert (work / "inside").read_text() == f"{answer}\n"
        assert (work / "got").read_text() == "\n"
        assert not (work.parent / "outside").exists()
    return expected


async def retried(backend, dice, answer):
    """An attempt fails. A command that has finished is not run again."""
    with new_folder(answer) as work:
        once, crash = Shell(f"echo ran >>'{work}/log'"), Fault.exit(1)
        broken = FakeClaude(at_launch=[crash], timeouts=PATIENT)
        quickly = retry(backend, attempts=3, max_wait=0.05)
        agent, steps, final, expected, announced = dice.choice(
            [
                (quickly, [once, crash], CARRIED_ON, "success", 1),
                (quickly, [crash], None, "crashed", 2),
                (retry(backend, attempts=99), [once, crash], None, "cancelled", 1),
                (fallback(broken, backend), [once, Say(answer)], answer, "success", 1),
            ]
        )
        retries = 0
        async with agent.autonomous(FakeClaude.prompt(*steps), cwd=work) as convo:
            async for event in convo.events():
                retries += isinstance(event, Retrying)
                if retries and expected == "cancelled":
                    await convo.cancel("enough")
        assert (ending(convo.outcome, final), retries) == (expected, announced), convo.outcome
        assert once not in steps or (work / "log").read_text() == "ran\n"
    return expected


async def steered(backend, dice, answer):
    """Messages come at any moment, also across a retry. Each one's script replaces the last."""
    steps, final, accepted = [Shell("true"), Say(answer)], answer, []
    if dice.random() < 0.3:
        backend, steps[1], final = retry(backend, max_wait=0.05), Fault.exit(1), CARRIED_ON
    async with backend.autonomous(FakeClaude.prompt(*steps)) as convo:
        events = convo.events()
        for number in range(dice.randint(1, 3)):
            for _ in range(dice.randrange(10)):
                await anext(events, None)
            message = FakeClaude.prompt(Shell("true"), Say(reply := f"{answer}.{number}"))
            if (refusal := (await convo.send(message)).err()) is None:
                accepted.append(message)
                final = reply
            else:
                assert refusal.kind == "too_late", refusal
        await convo.await_result()
    assert ending(convo.outcome, final) == "success", (final, convo.outcome)
    assert [e.text async for e in convo.events() if isinstance(e, UserMessage)] == accepted
    return "success" if accepted else "too late"


async def in_a_job(backend, dice, answer):
    """A job is cut short in its second stage. Its rerun skips the first, and resumes the second."""
    cuts = []

    async def second() -> str:
        prompt = FakeClaude.prompt(Shell("echo second >>log"), Stall("cut here"))
        async with backend.autonomous(prompt, cwd=work) as convo:
            async for event in convo.events():
                if isinstance(event, TextDelta) and event.text == "cut here":
                    cuts.pop().cancel()
        return ending(convo.outcome, CARRIED_ON)

    async def job():
        async with flow(job=answer, cwd=work):
            prompt = FakeClaude.prompt(Shell("echo first >>log"), Say(answer))
            first = await stage("first", functools.partial(backend.run, prompt, cwd=work))
            return ending(first, answer), await stage("second", second)

    with new_folder(answer) as work:
        with trio.CancelScope() as scope:
            cuts.append(scope)
            await job()
        assert scope.cancelled_caught
        for _ in range(dice.randint(1, 2)):
            assert (endings := await job()) == ("success", "success"), endings
        assert (work / "log").read_text() == "first\nsecond\n"
    return "success"


@contextlib.contextmanager
def new_folder(name):
    """One that lies alone in another, which no command has been given."""
    (work := Path.home() / name / "work").mkdir(parents=True)
    yield work
    shutil.rmtree(work.parent)


def ending(outcome, answer):
    match outcome:
        case Success(result):
            return "success" if result.output == answer else "another's answer"
        case Cancelled():
            return "cancelled"
        case Failed(error):
            return getattr(error, "kind", error.tag)


async def run_all(numbers, stories, endings):
    cold = FakeClaude(Say(CARRIED_ON), cwd=tempfile.gettempdir(), timeouts=PATIENT)

    async def worker():
        for number in numbers:
            story = (dice := random.Random(number)).choice(stories)
            try:
                end = await story(cold if number % 2 else warm, dice, f"answer {number}")
            except Exception as error:
                error.add_note(f"in conversation {number}, which was {story.__name__}")
                raise
            endings[story.__name__][end] += 1

    async with cold.warm(limit=AT_ONCE) as warm, trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(worker)


def leftovers(home, made):
    marked = [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("HOME") == home
    ]
    return {
        "processes": marked + [child.pid for child in psutil.Process().children()],
        "descriptors": psutil.Process().num_fds(),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "files": os.listdir(tempfile.gettempdir()),
        "folders": list(filter(os.path.exists, made)),
    }


def use_one_heap():
    """glibc gives threads heaps of their own, whose free ends `malloc_trim` cannot give back."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_ARENA_MAX, 1)


def megabytes_held():
    gc.collect()
    # glibc keeps memory that has been freed, which would look like a leak.
    if give_back := getattr(ctypes.CDLL(None), "malloc_trim", None):
        give_back(0)
    return psutil.Process().memory_info().rss / 2**20


def move_into(home):
    """Give this process and its children that home, with a key in it, and no other variables."""
    for folder in (".ssh", "state", "tmp"):
        Path(home, folder).mkdir()
    Path(home, ".ssh/key").write_text("a placeholder key")
    os.environ.clear()
    os.environ.update(HOME=home, XDG_STATE_HOME=f"{home}/state", TMPDIR=f"{home}/tmp")
    os.environ.update(PATH=os.defpath, MY_TOKEN="a-placeholder-token")
    tempfile.tempdir = None


def note_temporary_folders():
    """A list that gets each one that this process makes. A sandbox's is among other people's."""
    made = []
    sys.addaudithook(lambda event, given: event == "tempfile.mkdtemp" and made.append(given[0]))
    return made


async def choose_stories():
    stories = [*[faulty] * 4, retried, steered, in_a_job]
    if (refusal := (await command().run(["true"], sandbox=True)).err()) is None:
        return [*stories, confined]
    print(f"NOTHING IS CONFINED: {refusal}")
    return stories


async def main(total, home):
    endings, memory, began = collections.defaultdict(collections.Counter), [], time.monotonic()
    made = note_temporary_folders()
    before, stories = leftovers(home, made), await choose_stories()
    for part in range(4):
        await run_all(iter(range(total * part // 4, total * (part + 1) // 4)), stories, endings)
        assert leftovers(home, made) == before, leftovers(home, made)
        made.clear()
        memory.append(megabytes_held())
    assert sum(map(collections.Counter.total, endings.values())) == total
    print(f"{total} conversations in {time.monotonic() - began:.0f} s")
    for story, counts in endings.items():
        print(f"  {story}: {dict(counts)}")
    print("host MB after each quarter:", *(f"{megabytes:.1f}" for megabytes in memory))
    assert memory[-1] - memory[0] < ALLOWED_GROWTH_MB


if __name__ == "__main__":
    use_one_heap()
    # Not in /tmp, where any command may write.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        move_into(home)
        trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 10_000, home)
