"""The driver, against a fake that is strict about the protocol."""

import json
import sys
from pathlib import Path

import pytest

from orca_trio import (
    Cancelled,
    Deny,
    Failed,
    Notice,
    Timeouts,
    UnsupportedFeature,
    pi,
)
from tests.agents.helpers import PNG
from tests.support import collect, failure_of, first, result_of


def fake(fault=None):
    command = [sys.executable, "-S", "-B", Path(__file__).with_name("fake_pi.py")]
    return pi(command=command, env={"FAULT": fault}, sandbox=False, timeouts=Timeouts(total=30))


def process_of(result):
    return result.session_id.split("-")[0]


async def test_a_warm_process_starts_a_new_session_and_a_session_keeps_its_own():
    async with fake().warm() as warm:
        one = result_of(await warm.run("hello"))
        async with warm.session() as session:
            two, three = [result_of(await session.run("hello")) for _ in range(2)]
    assert process_of(one) == process_of(two)
    assert one.session_id != two.session_id == three.session_id


async def test_a_process_that_keeps_its_old_session_is_replaced():
    async with fake("keeps-session").warm() as warm:
        one, two = [result_of(await warm.run("hello")) for _ in range(2)]
    assert process_of(one) != process_of(two)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("no-extension", "launch", "did not load orca_trio's extension"),
        ("old", "launch", "npm install -g @earendil-works/pi-coding-agent"),
        ("throws", "protocol", "no such API"),
        ("starts-afresh", "protocol", "wrong session"),
    ],
)
async def test_no_prompt_is_sent_unless_the_setup_worked(fault, kind, words):
    events, outcome = await collect(fake(fault), "hello", resume="earlier")
    assert words in failure_of(outcome, kind).message
    assert (events, outcome.session_id) == ([], None)


def bash(command: str) -> str:
    return command


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("effort", {"effort": "enormous"}),
        ("effort", {"effort": "high"}),
        ("images", {"images": [PNG]}),
        ("tools", {"tools": [bash]}),
        ("schema", {"schema": int}),
        ("cwd", {"resume": "earlier"}),
    ],
)
async def test_what_pi_would_drop_is_refused(feature, options):
    outcome = await fake("moves" if feature == "cwd" else None).run("hello", **options)
    assert isinstance(outcome, Failed)
    assert isinstance(outcome.error, UnsupportedFeature)
    assert outcome.error.feature == feature


async def test_pi_is_not_started_where_it_would_rename_what_the_run_may_not_change(tmp_path):
    (tmp_path / ".pi/commands").mkdir(parents=True)
    (tmp_path / "linking").mkdir()
    (tmp_path / "linking/.pi").symlink_to("../.pi")
    for options in (
        {"cwd": tmp_path, "access": "read-only"},
        {"cwd": tmp_path / "linking", "sandbox": True},
    ):
        assert ".pi/commands" in (await fake().run("hello", **options)).error.reason
    result_of(await fake().run("hello", cwd=tmp_path))
    result_of(await fake().run("hello", cwd=tmp_path, access="read-only", trust_project=True))


@pytest.mark.parametrize("text", ["", "[]", '{"sessionDir": 3}', "[" * 100_000], ids=len)
async def test_a_projects_broken_settings_are_only_named(tmp_path, text):
    (tmp_path / ".pi").mkdir()
    (tmp_path / ".pi/settings.json").write_text(text)
    events, outcome = await collect(fake(), "hello", cwd=tmp_path, resume="earlier")
    [notice] = [event for event in events if isinstance(event, Notice)]
    assert (result_of(outcome).output, ".pi/settings.json" in notice.message) == ("hi", True)


async def test_every_blocking_dialog_is_refused():
    events, outcome = await collect(fake(), "dialogs")
    assert result_of(outcome).output == "refused"
    assert sum(isinstance(event, Notice) and "Sure?" in event.message for event in events) == 4


async def test_an_approval_with_half_an_emoji_is_asked_and_its_reason_returned():
    async def refuse(request):
        return Deny(f"not {request.input['command']}")

    async with fake().interactive("approval", on_approval=refuse) as convo:
        result = result_of(await convo.await_result())
    assert json.loads(result.output) == {"ok": False, "text": "not ls \ufffd"}
    assert [denial.tool for denial in result.denials] == ["bash"]


async def test_with_nobody_to_ask_the_access_decides():
    for access, allowed in [("read-only", False), ("write", True)]:
        result = result_of(await fake().run("approval", access=access))
        assert (json.loads(result.output)["ok"], not result.denials) == (allowed, allowed)


async def test_an_early_cancel_is_not_lost_and_keeps_the_process():
    async with fake().warm() as warm:
        before = result_of(await warm.run("hello"))
        async with warm.autonomous("slow_start") as convo:
            await first(convo, Notice)
        after = result_of(await warm.run("hello"))
    assert isinstance(convo.outcome, Cancelled)
    assert (after.output, process_of(after)) == ("hi", process_of(before))


async def test_an_exit_before_the_turn_settles_is_a_crash():
    assert failure_of(await fake().run("half_a_line"), "crashed").exit_code == 0


async def test_an_exit_after_the_turn_settles_is_no_failure():
    assert result_of(await fake().run("answers_and_dies")).output == "hi"
