"""Small assertions and probes that many tests share."""

import os

import psutil
import trio

from orca_trio import BackendFailed, Failed, Success


def result_of(outcome):
    assert isinstance(outcome, Success), outcome
    return outcome.result


def failure_of(outcome, kind):
    assert isinstance(outcome, Failed), outcome
    assert isinstance(outcome.error, BackendFailed), outcome
    assert outcome.error.kind == kind, outcome
    return outcome.error


async def collect(backend, prompt, **options):
    """The events and the outcome of one run."""
    async with backend.autonomous(prompt, **options) as convo:
        return [event async for event in convo.events()], await convo.await_result()


async def first(convo, kind):
    """Wait for the first event of a kind."""
    async for event in convo.events():
        if isinstance(event, kind):
            return event
    raise AssertionError(f"no {kind.__name__} came before {convo.outcome}")


def processes_with(variable, value):
    """Live processes, other than this one, whose environment holds a value that a test set."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get(variable) == value:
                found.append(process)
        except (psutil.Error, OSError):
            pass
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition, seconds=60):
    """Wait for a change in another process, which has no event to wait on."""
    with trio.fail_after(seconds):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
