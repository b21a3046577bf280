"""`serve` in one process: acknowledgement, order, failures, restarts and pruning.

The full size of the test of memory is `ORCA_TRIO_SERVED_JOBS=10000`.
"""

import gc
import json
import math
import os
import shutil
import stat
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import attrs
import pytest
import trio

from orca_trio import (
    BackendFailed,
    Cancelled,
    Err,
    Failed,
    FileSystemError,
    Ok,
    Sandbox,
    WorkEnded,
    flow,
    fs,
    git,
    loop,
    or_throw,
    stage,
    until_gates_green,
)
from orca_trio._flows.history.folders import JobFolder, jobs_folder
from orca_trio._values.ambient import ambient_options, resolve_directory
from orca_trio.serving import Trigger, _queue, serve
from orca_trio.testing import FakeBackend, Stall
from tests.serving.support import Handler, given, serving, statuses, summaries
from tests.workspace.repositories import sh

MANY_JOBS = int(os.environ.get("ORCA_TRIO_SERVED_JOBS", 42))
CRASH = BackendFailed("fake", "it fell over", "crashed")
DAY = 24 * 3600


async def test_each_key_runs_once_across_sources_and_restarts():
    handler = Handler()
    first = Trigger("a", {"n": [1, 2.5, None, "\ud800"]}, event="push")
    await serve(handler, given(first, "b", "a"), given(first), name="svc")
    await serve(handler, given("b", "c"), name="svc")
    assert handler.triggers == [first, Trigger("b"), Trigger("c")]
    assert statuses() == {"svc/a": "finished", "svc/b": "finished", "svc/c": "finished"}
    await serve(handler, given("a"), name="another")
    assert handler.keys[3:] == ["a"]


async def test_jobs_start_in_order_and_within_the_limit_under_a_mock_clock(autojump_clock):
    began = []

    async def handle(trigger):
        began.append((trigger.key, trio.current_time()))
        await trio.sleep(100)

    await serve(handle, given(*"abcdefg"), name="svc", limit=3)
    assert began == list(zip("abcdefg", [0, 0, 0, 100, 100, 100, 200], strict=True))


async def test_a_full_queue_holds_up_a_source_and_what_was_acknowledged_survives(autojump_clock):
    acknowledged = []

    async def source():
        for key in "abcaef":
            yield Trigger(key)
            acknowledged.append(key)

    async with serving(Handler("a"), source(), backlog=2):
        await trio.sleep(1)
        assert acknowledged == list("abca")
    assert statuses() == {"svc/a": "cancelled"}
    await serve(handler := Handler(), given("z"), name="svc", backlog=2)
    assert handler.keys == list("abcz")


async def test_a_trigger_that_a_channel_gave_as_serve_was_cancelled_is_saved(autojump_clock):
    sending, source = trio.open_memory_channel(0)
    async with serving(Handler(), source):
        await trio.sleep(1)
        sending.send_nowait(Trigger("last"))
    await serve(handler := Handler(), name="svc")
    assert handler.keys == ["last"]


async def test_a_source_that_raises_stops_the_service_and_loses_nothing():
    handler, closed = Handler("a"), []

    async def broken():
        yield Trigger("a")
        await handler.called(1)
        raise OSError("the broker is down")

    async def endless():
        try:
            while True:
                yield Trigger("a")
        finally:
            closed.append(True)

    with pytest.raises(OSError, match="the broker is down"):
        await serve(handler, broken(), endless(), name="svc")
    assert closed == [True]
    await serve(again := Handler(), name="svc")
    assert again.keys == ["a"]


def circular():
    payload = []
    payload.append(payload)
    return payload


@pytest.mark.parametrize(
    "payload", [object(), {1: "one"}, Path("x"), math.nan, b"x", {"a": {1}}, circular()], ids=type
)
def test_a_payload_that_would_not_come_back_is_refused_at_once(payload):
    with pytest.raises(TypeError, match="payload"):
        Trigger("key", payload)


async def test_the_handler_gets_the_payload_as_it_was_given():
    trigger = Trigger("a", payload := {"n": 1})
    payload["n"] = object()
    await serve(handler := Handler(), given(trigger), name="svc")
    assert handler.triggers == [Trigger("a", {"n": 1})]


async def test_tuples_and_records_are_given_as_lists_and_dictionaries():
    @attrs.frozen
    class Item:
        sizes: tuple[int, ...]

    @dataclass
    class Order:
        items: list[Item]

    trigger = Trigger("a", (Order([Item((1, 2))]), None))
    await serve(handler := Handler(), given(trigger), name="svc")
    assert handler.triggers == [trigger]
    assert trigger.payload == [{"items": [{"sizes": [1, 2]}]}, None]


async def test_misuse_raises():
    async def strings():
        yield "key"

    for sources, options, kind in [
        ([], {"name": " "}, ValueError),
        ([], {"limit": 0}, ValueError),
        ([], {"backlog": 1.5}, TypeError),
        ([], {"retry": "svc/a"}, TypeError),
        ([[Trigger("a")]], {}, TypeError),
        ([strings()], {}, TypeError),
    ]:
        with pytest.raises(kind):
            await serve(Handler(), *sources, **{"name": "svc"} | options)
    with pytest.raises(TypeError, match="key"):
        Trigger(7)


async def test_a_key_is_any_text_and_is_harmless(tmp_path, caplog):
    long = "x" * 1_000_000
    keys = [
        "",
        " ",
        "../../up",
        "a\0b",
        "a\0c",
        "\x1b[2J\n",
        "\ud83d\ude00",
        "😀",
        long,
        f"{long}y",
    ]
    seen = []

    async def handle(trigger):
        seen.append(trigger.key)
        return Err("no")

    await serve(handle, given(*keys, *keys), name="a/b\n", limit=4)
    assert seen == keys
    assert len(names := statuses()) == len(keys)
    assert all(name.isascii() and name.isprintable() and len(name) < 200 for name in names)
    assert all(line.isprintable() and len(line) < 300 for line in caplog.messages)
    assert list(tmp_path.iterdir()) == []


async def test_a_slash_does_not_join_the_jobs_of_two_services():
    await serve(Handler(), given("c"), name="a/b")
    await serve(Handler(), given("b/c"), name="a")
    assert len(statuses()) == 2


async def test_every_kind_of_failure_is_recorded_and_stops_no_other(monkeypatch, caplog):
    monkeypatch.setenv("SERVICE_TOKEN", "placeholder-0123456789")

    async def failing() -> Ok[None] | Err[str]:
        return Err("unseen")

    async def handle(trigger):
        match trigger.key:
            case "raises":
                raise KeyError("placeholder-0123456789")
            case "loop":
                never = loop("mend").step("nothing", lambda _: None)
                return await never.until(until_gates_green(["false"])).guard(max_iterations=1).run()
            case "stage":
                await stage("inner", failing)
        return {
            "err": Err("no luck"),
            "failed": Failed(CRASH),
            "cancelled": Cancelled("bored"),
        }.get(trigger.key)

    causes = {"raises": "KeyError: '<SERVICE_TOKEN>'", "err": "no luck", "failed": "it fell over"}
    causes |= {"cancelled": "bored", "loop": "ceiling", "stage": "stage inner: unseen"}
    await serve(handle, given(*causes, "fine"), name="svc", limit=2)
    listing = await trio.run_process(
        [sys.executable, "-m", "orca_trio", "jobs", "--json"], capture_stdout=True
    )
    shown = {job["name"]: job for job in map(json.loads, listing.stdout.splitlines())}
    assert shown.pop("svc/fine")["status"] == "finished"
    for key, cause in causes.items():
        assert shown[f"svc/{key}"]["status"] == "failed"
        assert cause in shown[f"svc/{key}"]["error"]
        assert any(f"svc/{key} failed" in line and cause in line for line in caplog.messages)
    assert "placeholder-0123456789" not in caplog.text


async def test_a_failed_job_runs_again_only_when_asked_and_keeps_its_stages(caplog):
    agent, calls = FakeBackend(lambda call: "done"), []

    async def handle(trigger):
        calls.append(trigger.payload)
        await stage("plan", agent.run, "Plan it.")
        return Err("not yet") if len(calls) == 1 else None

    await serve(handle, given(Trigger("a", 1)), name="svc")
    await serve(handle, given(Trigger("a", 2)), name="svc")
    assert (calls, statuses()) == ([1], {"svc/a": "failed"})
    for _ in range(2):
        await serve(handle, name="svc", retry=["svc/a"])
    assert (calls, len(agent.calls), statuses()) == ([1, 1], 1, {"svc/a": "finished"})
    assert "no failed job 'svc/a'" in caplog.messages[-1]


async def test_a_job_that_cannot_be_opened_fails_alone(tmp_path, caplog):
    async with flow(job="svc/b"):
        await serve(handler := Handler(), given(*"abc"), name="svc", limit=3)
    assert handler.keys == ["a", "c"]
    assert "svc/b failed" in caplog.text
    assert "running already" in caplog.text
    await serve(handler, name="svc", retry=["svc/b"])
    assert handler.keys == ["a", "c", "b"]


@pytest.mark.parametrize("way", ["cancel", "cancelled value", "bad cleanup", "interrupt"])
async def test_stopping_is_no_failure_and_costs_no_try(way, monkeypatch):
    monkeypatch.setattr(_queue, "MOST_CATCHES", 1)
    monkeypatch.setattr(_queue, "MOST_DEATHS", 1)

    async def handle(trigger):
        if way == "interrupt":
            raise KeyboardInterrupt
        scope.cancel()
        if way == "cancelled value":
            return Cancelled("stopping")
        try:
            await FakeBackend(Stall()).run("Work.")
        finally:
            if way == "bad cleanup":
                raise OSError("untidy")

    with trio.CancelScope() as scope:
        try:
            await serve(handle, given("a"), name="svc")
        except KeyboardInterrupt:
            assert way == "interrupt"
    assert statuses() == {"svc/a": "cancelled"}
    await serve(handler := Handler(), name="svc")
    assert (handler.keys, statuses()) == (["a"], {"svc/a": "finished"})


async def test_a_handler_that_succeeds_as_serve_is_cancelled_has_finished():
    async def handle(trigger):
        scope.cancel()

    with trio.CancelScope() as scope:
        await serve(handle, given("a"), name="svc")
    assert statuses() == {"svc/a": "finished"}
    await serve(handler := Handler(), name="svc")
    assert handler.keys == []


async def test_a_handler_that_keeps_exiting_is_set_aside():
    async def handle(trigger):
        sys.exit(3)

    for _ in range(3):
        with pytest.raises(SystemExit):
            await serve(handle, given("a"), name="svc")
    await serve(handle, given("a"), name="svc")
    assert "set aside" in summaries()["svc/a"].error


async def test_a_second_serve_of_the_name_is_refused():
    sending, source = trio.open_memory_channel(0)
    program = "import trio; from orca_trio.serving import serve as s\n"
    program += "trio.run(lambda: s(print, name='svc'))"
    async with serving(handler := Handler(), source):
        with pytest.raises(FileSystemError, match="'svc' is running already"):
            await serve(Handler(), name="svc")
        other = await trio.run_process(
            [sys.executable, "-c", program], check=False, capture_stderr=True
        )
        assert b"is running already" in other.stderr
        await sending.send(Trigger("a"))
        await handler.called(1)


async def test_the_queue_is_private_and_lies_where_agents_cannot_read():
    async with serving(handler := Handler("a"), given("a")):
        await handler.called(1)
        [folder] = jobs_folder().glob("*.queue")
        for path in (folder, *folder.parents[:2], *folder.glob("queue.db*"), folder / "traces"):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


async def test_nothing_is_acknowledged_once_the_queue_has_been_removed():
    acknowledged = []

    async def source():
        shutil.rmtree(jobs_folder())
        yield Trigger("a")
        acknowledged.append("a")

    with pytest.raises((FileSystemError, ExceptionGroup)):
        await serve(Handler(), source(), name="svc")
    assert acknowledged == []


async def test_an_outer_flow_reaches_every_job(tmp_path):
    (place := tmp_path / "place").mkdir()
    agent, seen, records = FakeBackend(lambda call: "done"), [], []
    sandbox = Sandbox(network=False)

    async def handle(trigger):
        options = ambient_options()
        seen.append((resolve_directory(), options["env"]["WHO"], options["sandbox"].network))
        return await agent.run("Work.", sandbox=False)

    options = {"env": {"WHO": "me"}, "sandbox": sandbox, "on_event": records.append}
    async with flow(cwd=place, token_budget=200, **options) as outer:
        await serve(handle, given(*"abc"), name="svc")
    assert seen == [(place, "me", False)] * 3
    assert (outer.usage.total, len(agent.calls)) == (220, 2)
    assert "spent its budget" in summaries()["svc/c"].error
    runs = [each for each in records if isinstance(each.what, WorkEnded) and each.run_id]
    assert [record.job for record in runs] == ["svc/a", "svc/b", "svc/c"]
    assert JobFolder.of("svc/a", place.resolve()).path.exists()


async def test_pruning_keeps_the_newest_jobs_and_remembers_keys_for_thirty_days(monkeypatch):
    monkeypatch.setattr(_queue, "KEPT_JOBS", 2)
    real_time, ran = time.time, []

    async def handle(trigger):
        ran.append(trigger.key)
        return Err("no") if trigger.key == "bad" else None

    async def on_day(day, *keys):
        monkeypatch.setattr(time, "time", lambda: real_time() + day * DAY)
        await serve(handle, given(*keys), name="svc")

    await on_day(0, "bad", *"abcd")
    assert statuses().keys() == {"svc/bad", "svc/c", "svc/d"}
    await on_day(29.9)
    await on_day(29.9, "a")
    await on_day(31)
    assert statuses() == {}
    await on_day(31, "a", "b", "bad")
    assert ran == ["bad", *"abcd", "b", "bad"]


async def test_pruning_leaves_unsaved_work(monkeypatch, caplog):
    monkeypatch.setattr(_queue, "KEPT_JOBS", 0)
    sh("init", "-q")
    sh("-c", "user.name=T", "-c", "user.email=t@example.invalid", "commit", "--allow-empty", "-mA")
    drafts = []

    async def handle(trigger):
        async with git().worktree() as made:
            drafts.append(or_throw(made).path / "draft")
            or_throw(await fs().write_text("draft", "precious"))

    await serve(handle, given("a"), name="svc")
    await serve(handle, given("a"), name="svc")
    assert [draft.read_text() for draft in drafts] == ["precious"]
    assert statuses() == {}
    assert f"unsaved work stays in {drafts[0].parent}" in caplog.text


async def test_a_job_that_cannot_be_pruned_is_left_for_the_next_start(monkeypatch, caplog):
    await serve(Handler(), given("a"), name="svc")
    monkeypatch.setattr(_queue, "KEPT_JOBS", 0)
    async with flow(job="svc/a"):
        await serve(Handler(), given("b", "c"), name="svc")
    assert (list(statuses()), caplog.text.count("could not prune")) == (["svc/a"], 1)
    await serve(Handler(), name="svc")
    assert statuses() == {}


async def test_memory_and_disk_are_flat(monkeypatch):
    monkeypatch.setattr(_queue, "KEPT_JOBS", min(_queue.KEPT_JOBS, MANY_JOBS // 10))
    sizes = []

    async def handle(trigger):
        await FakeBackend("done").run("Work.")  # a shared one would keep every call and session
        if trigger.key in (str(MANY_JOBS // 3), str(MANY_JOBS - 1)):
            gc.collect()
            # sqlite3 clears out its weak references to cursors only after every 200.
            objects = sum(type(each) is not weakref.ref for each in gc.get_objects())
            sizes.append((objects, sys.getallocatedblocks()))

    async def source():
        for number in range(MANY_JOBS):
            yield Trigger(str(number), "x" * 1000)

    async with flow(token_budget=10**12):
        await serve(handle, source(), name="svc", backlog=4)
    [(objects, blocks), (later_objects, later_blocks)] = sizes
    print(sizes, sum(file.stat().st_size for file in jobs_folder().glob("*.queue/*")))
    assert later_objects - objects < 75
    assert later_blocks - blocks < 2000
    assert len(statuses()) == _queue.KEPT_JOBS
