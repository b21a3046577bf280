"""A real process that is killed, by its jobs and from outside.

The full sizes are `ORCA_TRIO_DELIVERIES=1000 ORCA_TRIO_SERVER_KILLS=20`.
"""

import os
import random
import socket
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import pytest
import trio

from tests.serving.support import SECRET, signed, statuses, summaries
from tests.support import until

DELIVERIES = int(os.environ.get("ORCA_TRIO_DELIVERIES", 24))
KILLS = int(os.environ.get("ORCA_TRIO_SERVER_KILLS", 2))
HOST = [sys.executable, str(Path(__file__).with_name("host.py"))]


def logged(kind):
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    return [line.partition(" ")[2] for line in lines if line.startswith(kind)]


def deaths_until_done(*arguments):
    for deaths in range(30):
        if (code := subprocess.run([*HOST, *arguments], capture_output=True).returncode) == 0:
            return deaths
        assert code == -9
    raise AssertionError("it never ends")


@asynccontextmanager
async def doomed(*arguments, **options):
    """The host, which gets SIGKILL at the end of the block."""
    process = await trio.lowlevel.open_process([*HOST, *arguments], **options)
    try:
        yield
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            assert await process.wait() == -9


def test_a_job_that_kills_the_host_is_set_aside_and_its_neighbour_is_not(monkeypatch):
    monkeypatch.setenv("QUEUE_MOST_CATCHES", "2")
    monkeypatch.setenv("QUEUE_MOST_DEATHS", "3")
    assert deaths_until_done("2", "poison", "long") == 3  # the first try made progress
    assert statuses() == {"svc/poison": "failed", "svc/long": "finished"}
    assert "set aside: its code ended the host 2 times" in summaries()["svc/poison"].error


def test_suspects_run_alone_when_the_culprit_is_not_known(monkeypatch):
    monkeypatch.setenv("QUEUE_DEATHS_IN_COMPANY", "1")
    monkeypatch.setenv("QUEUE_MOST_DEATHS", "2")
    assert deaths_until_done("2", "slow poison", "long") == 2
    assert statuses() == {"svc/slow poison": "failed", "svc/long": "finished"}


@pytest.mark.parametrize("keys", [("thread", "blocking"), ("child", "long"), ("glutton", "long")])
def test_a_job_that_kills_the_host_from_outside_the_loop_is_set_aside_soon(keys, monkeypatch):
    monkeypatch.setenv("QUEUE_MOST_SUSPICIONS", "2")
    monkeypatch.setenv("CLUE_SECONDS", "30")
    assert deaths_until_done("2", *keys) <= 4
    assert statuses() == {f"svc/{keys[0]}": "failed", f"svc/{keys[1]}": "finished"}


async def test_a_job_that_is_well_into_a_thread_outlasts_kills_from_outside(monkeypatch):
    monkeypatch.setenv("QUEUE_MOST_SUSPICIONS", "1")
    Path("hold").touch()
    for kill in range(max(KILLS, 3)):
        # Once the thread has proved harmless, not even a kill just after its start counts.
        monkeypatch.setenv("CLUE_SECONDS", "0.01" if kill < 2 else "30")
        async with doomed("1", "busy"):
            await until(lambda kill=kill: len(logged("working")) > kill)
    Path("hold").unlink()
    await trio.run_process([*HOST, "1", "busy"])
    assert statuses() == {"svc/busy": "finished"}


def test_progress_costs_no_try_and_a_handler_that_has_returned_is_not_called_again(monkeypatch):
    monkeypatch.setenv("QUEUE_MOST_CATCHES", "1")
    assert deaths_until_done("1", "stumbling", "last breath") == 2
    assert logged("step") == ["stumbling 0"]
    assert logged("ended") == ["stumbling", "last breath"]
    assert set(statuses().values()) == {"finished"}


async def test_a_job_with_no_stages_outlasts_kills_from_outside(monkeypatch):
    if KILLS < 20:
        monkeypatch.setenv("QUEUE_MOST_CATCHES", str(KILLS))
    Path("hold").touch()
    for kill in range(KILLS):
        async with doomed("2", "long"):
            await until(lambda kill=kill: len(logged("began")) > kill)
            await trio.sleep(0.02)
    Path("hold").unlink()
    await trio.run_process([*HOST, "2", "long"])
    assert (logged("ended"), statuses()) == (["long"], {"svc/long": "finished"})


async def test_every_acknowledged_delivery_finishes_once(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    chance, acknowledged = random.Random(1), []
    keys = [f"key-{number}" for number in range(DELIVERIES)]
    sends = keys + chance.choices(keys, k=DELIVERIES // 3)
    chance.shuffle(sends)
    moments = sorted(chance.sample(range(1, len(sends)), KILLS))

    def send(share):
        with httpx.Client(trust_env=False, verify=False, timeout=60) as client:
            for key in share:
                while not is_accepted(client, key):
                    trio.from_thread.check_cancelled()
                acknowledged.append(key)

    def is_accepted(client, key):
        with suppress(httpx.TransportError):
            return client.post(url, content=b"{}", headers=signed(b"{}", key)).status_code == 202

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with trio.open_nursery() as senders:
            for first in range(4):
                senders.start_soon(trio.to_thread.run_sync, send, sends[first::4])
            for moment in moments:
                began = len(logged("began"))
                async with doomed("4", stdin=listener):
                    await until(lambda moment=moment: len(acknowledged) >= moment)
                    await until(lambda n=began: len(logged("began")) > n or not pending(keys))
                    await trio.sleep(chance.random() * 0.02)
            async with doomed("4", stdin=listener):
                await until(lambda: len(acknowledged) == len(sends), 300)
    await trio.run_process([*HOST, "4", keys[0]])
    print(len(logged("began")) - DELIVERIES, "tries were cut short")
    assert Counter(logged("ended")) == Counter(keys)
    assert statuses() == {f"svc/{key}": "finished" for key in keys}
    assert 1 < max(int(line.split()[1]) for line in logged("began")) <= 4


def pending(keys):
    return set(keys) - set(logged("ended"))
