"""No message crashes the translator, or the reader that every conversation on a server shares."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Event
from orca_trio._backends.codex import PROGRAM
from orca_trio._backends.codex.routing import Router
from orca_trio._backends.codex.threads import Thread
from orca_trio._backends.codex.translator import DENIED, FOLLOW, REFUSED, CodexTranslator
from orca_trio.adapter import Feed, RunOptions
from tests.backends.codex import wire

CHILD = {"thread": "child", "turn": "child-turn"}
FAILURE = {"message": "no", "codexErrorInfo": {"httpConnectionFailed": {"httpStatusCode": 500}}}
TURN = [
    *wire.begins(),
    {"method": "configWarning", "params": {"summary": "a", "details": "b"}},
    wire.note("warning", message="careful"),
    wire.note(DENIED, tool="apply_patch", reason="no"),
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
DROPPED = object()

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=6,
)


def with_one_change(value, replacement):
    """Every copy of `value` that has one part replaced or dropped."""
    if isinstance(value, dict):
        for key, part in value.items():
            for changed in (replacement, *with_one_change(part, replacement)):
                yield {k: v for k, v in {**value, key: changed}.items() if v is not DROPPED}
    elif isinstance(value, list):
        for index, part in enumerate(value):
            for changed in (replacement, *with_one_change(part, replacement)):
                copy = [*value[:index], changed, *value[index + 1 :]]
                yield [member for member in copy if member is not DROPPED]


def damaged_turns(replacement):
    for index, message in enumerate(TURN):
        for changed in with_one_change(message, replacement):
            yield [*TURN[:index], changed, *TURN[index + 1 :], ENDINGS[0]]
    for ending in ENDINGS:
        for changed in with_one_change(ending, replacement):
            yield [*TURN, changed]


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
    router.threads.by_id[wire.THREAD] = thread = Thread(options, wire.THREAD)
    router.attach(thread, Feed(Inert(), CodexTranslator("codex")))
    router.receive_all([message for message in messages if isinstance(message, dict)])
    assert thread.feed._bug is None
    return translator


def test_the_undamaged_turn_succeeds():
    assert survive([*TURN, wire.ends()]).result.unwrap().output == "text"


def test_each_field_nulled_or_dropped():
    for replacement in (None, DROPPED, [{}]):
        for messages in damaged_turns(replacement):
            survive(messages)


@given(json_values, st.data())
def test_any_field_retyped(replacement, data):
    survive(data.draw(st.sampled_from(list(damaged_turns(replacement)))))


@given(json_values, st.sampled_from([*TURN, *ENDINGS]))
def test_any_json(value, real):
    survive([*TURN, value, {**real, "params": value}, {"id": value, "method": value}])
