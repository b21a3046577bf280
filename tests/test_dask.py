"""Runs on Dask workers, as docs/dask.md describes."""

import os
import signal
from functools import partial

import attrs
import psutil
import pytest
import trio
from distributed import Client, LocalCluster

from orca_trio import BackendFailed, Timeouts, Usage, fallback, retry
from orca_trio.testing import Answer, FakeClaude, HttpError, Shell, Stall
from tests.support import failure_of, processes_with, result_of, until


@attrs.frozen
class Count:
    files: int


def run_agent(backend, prompt, **options):
    return trio.run(partial(backend.run, prompt, **options))


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


def test_outcomes_come_back_whole(client):
    submit = partial(client.submit, run_agent, pure=False)
    typed, refused, late = client.gather(
        [
            submit(FakeClaude(Answer({"files": 3})), "count", schema=Count),
            submit(FakeClaude(Shell("true"), HttpError(429, retry_after=7)), "go"),
            submit(FakeClaude(Stall(), timeouts=Timeouts(idle=0.05)), "go"),
        ]
    )
    assert (result_of(typed).structured, typed.usage) == (Count(3), Usage(100, 7, 40, 0, 0.001))
    assert isinstance(refused.error, BackendFailed)
    assert (refused.error.retry_after, refused.usage) == (7, Usage(100, 7, 40, 0, 0.001))
    assert refused.session_id is not None
    failure_of(late, "timeout")


def test_retry_and_fallback_run_on_a_worker(client):
    first = retry(FakeClaude(HttpError(429, retry_after=7)), max_wait=1)
    agent = fallback(first, FakeClaude(Answer({"files": 3})))
    outcome = client.submit(run_agent, agent, "count", schema=Count, pure=False).result(timeout=60)
    assert result_of(outcome).structured == Count(3)


def test_killing_a_worker_leaves_no_agent_behind(client, tmp_path):
    first_time_only = Shell("[ -e pid ] || { (sleep 601 &); echo $PPID > pid; sleep 600; }")
    backend = FakeClaude(first_time_only, cwd=tmp_path, env={"LAB": str(tmp_path)})
    future = client.submit(run_agent, backend, "go", pure=False)
    pid = tmp_path / "pid"
    trio.run(until, lambda: pid.exists() and pid.read_text().endswith("\n"))
    assert len(processes_with("LAB", str(tmp_path))) >= 3
    os.kill(psutil.Process(int(pid.read_text())).ppid(), signal.SIGKILL)
    result_of(future.result(timeout=60))  # Dask has run it again elsewhere
    trio.run(until, lambda: not processes_with("LAB", str(tmp_path)), 2)
