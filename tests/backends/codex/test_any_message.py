"""No message crashes the translator, or the reader that every conversation on a server shares."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Event
from orca_trio._backends.codex import PROGRAM
from orca_trio._backends.codex.process import Router
from orca_trio._backends.codex.threads import CodexThread
from orca_trio._backends.codex.translator import DENIED, FOLLOW, HELD, REFUSED, CodexTranslator
from orca_trio.adapter import Feed, RunOptions
from tests.backends.codex import wire
from tests.backends.damage import DROPPED, damaged, json_values, places

CHILD = {"thread": "child", "turn": "child-turn"}
FAILURE = {"message": "no", "codexErrorInfo": {"httpConnectionFailed": {"httpStatusCode": 500}}}
TURN = [
    *wire.begins(),
    {"method": "configWarning", "params": {"summary": "a", "details": "b"}},
    wire.note("warning", message="careful"),
    wire.note(DENIED, tool="apply_patch", reason="no"),
    wire.note("hook/started", run={"id": "pre-tool-use:0:/a/config.toml:held"}),
    wire.note(HELD, id="held", name="view_image", input={"path": "a"}),
    wire.note(HELD, id="held", refusal="no"),
    *wire.runs("sh -c ls", "out", 1),
    {"id": 0, **wire.note("item/fileChange/requestApproval", itemId="edit")},
    {"id": "orca-1", "result": {}},
    wire.item("completed", "fileChange", "edit", changes=[{"path": "a"}], status="declined"),
    wire.item("completed", "dynamicToolCall", "d", tool="t", contentItems=[{"text": "a"}]),
    wire.item("completed", "mcpToolCall", "m", arguments={}, result={"content": [{"text": "a"}]}),
    wire.item("completed", "collabAgentToolCall", "w", agentsStates={"a": {"message": "b"}}),
    wire.item("completed", "subAgentActivity", "s", kind="started", agentThreadId="second"),
    wire.item("completed", "webSearch", "q", query="a"),
    *wire.raw("exec_command", '{"cmd": "a"}', "Process exited with code 1\nOutput:\nb"),
    *wire.spawns("child"),
    *wire.begins(**CHILD),
    wire.ends("failed", FAILURE, **CHILD),
    wire.retries("cut", 500),
    *wire.says("text"),
    wire.counts(1),
    {"method": "thread/closed", "params": {"threadId": "child"}},
]
ENDINGS = [wire.ends(), wire.ends("failed", FAILURE), wire.note(REFUSED, message="no")]
# Each part of the turn with its good ending, and each part of the other endings.
CASES = [
    (turn, path)
    for turn in ([*TURN, ending] for ending in ENDINGS)
    for path in places(turn)
    if turn[-1] is ENDINGS[0] or path[0] == len(TURN)
]


class Inert:
    """Stands for a turn, a nursery and a child process, at a fraction of a mock's cost."""

    def __getattr__(self, _):
        return self

    def __call__(self, *_):
        pass


def survive(messages):
    translator = CodexTranslator("codex")
    translator.feed_all([wire.note(FOLLOW, sandboxed=True), *messages])
    assert all(isinstance(event, Event) for event in translator.events)
    options = RunOptions(cwd=Path())
    router = Router(PROGRAM, options)
    router.nursery = router.send = Inert()
    router.threads.by_id[wire.THREAD] = thread = CodexThread(options, wire.THREAD)
    router.attach(thread, Feed(Inert(), CodexTranslator("codex")))
    router.receive_all([message for message in messages if isinstance(message, dict)])
    assert thread.feed._bug is None
    return translator


def test_the_undamaged_turn_succeeds():
    assert survive([*TURN, wire.ends()]).result.unwrap().output == "text"


def test_each_field_nulled_or_dropped():
    for replacement in (None, DROPPED, [{}]):
        for turn, path in CASES:
            survive(damaged(turn, path, replacement))


@given(json_values, st.sampled_from(CASES))
def test_any_field_retyped(replacement, case):
    survive(damaged(*case, replacement))


@given(json_values, st.sampled_from([*TURN, *ENDINGS]))
def test_any_json(value, real):
    survive([*TURN, value, {**real, "params": value}, {"id": value, "method": value}])
