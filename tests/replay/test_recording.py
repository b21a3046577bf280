"""Recording and replaying, on somebody else's backend and on the fake Claude process."""

import json
import math

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import (
    BackendFailed,
    Cancelled,
    Denial,
    Err,
    FileSystemError,
    Limits,
    Notice,
    Ok,
    StructuredOutputValidationFailed,
    TextDelta,
    Timeouts,
    fallback,
    retry,
)
from orca_trio.adapter import Feed, Reply, TranslatingBackend, Translator, Wrapper
from orca_trio.testing import (
    FakeBackend,
    FakeClaude,
    Fault,
    HttpError,
    Say,
    Stall,
    record,
    replay,
    strategies,
)
from orca_trio.testing._replay.transcript import describe_error, error_from
from tests.kit.adapters import Brief, TriesTwice
from tests.support import collect, failure_of, first, result_of

KEY = "sk-test-0123456789abcdefghij"
NULL_MESSAGE = '{"tag": "BackendFailed", "backend": "parrot", "message": null}'


class ParrotTranslator(Translator):
    text = ""

    def feed(self, message):
        if "session" in message:
            self.start(message["session"])
        elif "text" in message:
            self.text += message["text"]
            self.events.append(TextDelta(message["text"]))
        elif "end" in message:
            self.succeed(self.text)


class Parrot(TranslatingBackend):
    """Sends `messages`, or else a number that no other turn gets."""

    tag = "parrot"
    supports = frozenset({"cwd", "env", "resume"})
    translator = ParrotTranslator

    def __init__(self, *messages, **options):
        super().__init__(**options)
        self.messages, self.turns = messages, 0

    async def drive(self, turn):
        self.turns += 1
        feed = Feed(turn, ParrotTranslator(self.tag))
        feed.push({"session": turn.options.resume or f"s{self.turns}"})
        for message in self.messages or [{"text": str(self.turns)}, {"end": 1}]:
            await trio.lowlevel.checkpoint()
            feed.push(message)
        return await feed.result()


def saying(*pieces, **options):
    return Parrot(*({"text": piece} for piece in pieces), {"end": 1}, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "runs.json"


async def recorded(path, agent, prompt="go", **options):
    async with record(path):
        await agent.run(prompt, **options)
    return await replay(path, agent)


async def test_parallel_runs_replay_in_any_order_and_each_serves_once(path):
    agent = Parrot()
    async with record(path), trio.open_nursery() as nursery:
        live = {prompt: agent.start_soon(nursery, prompt) for prompt in "abc"}
    stand_in = await replay(path, agent)
    for prompt in "cab":
        assert await stand_in.run(prompt) == live[prompt].outcome
    assert "no parrot run is left" in failure_of(await stand_in.run("a"), "protocol").message
    assert agent.turns == 3


async def test_the_same_prompt_is_told_apart_by_its_session(path):
    agent = Parrot()
    async with record(path):
        async with agent.session() as session:
            live = [await session.run("go"), await session.run("go")]
        await agent.run("go", resume="other")
    stand_in = await replay(path, agent)
    assert result_of(await stand_in.run("go", resume="other")).output == "3"
    assert "resume='x'" in failure_of(await stand_in.run("go", resume="x"), "protocol").message
    async with stand_in.session() as session:
        assert [await session.run("go"), await session.run("go")] == live


async def test_a_different_prompt_shows_the_difference(path):
    preamble = "same\n" * 50 + "x" * 5000
    stand_in = await recorded(path, Parrot(), f"{preamble} fix the bug\nplease")
    error = failure_of(await stand_in.run(f"{preamble} fix the bug \nplease"), "protocol")
    then, now = [line for line in error.message.splitlines() if "fix the" in line]
    assert (then[0], then[-6:], now[0], now[-7:]) == ("-", "bug\\n'", "+", "bug \\n'")
    assert str(path) in error.message
    assert len(error.message) < 1000


async def test_a_repair_turn_and_a_schema_that_has_changed(path):
    schema = {"type": "integer", "minimum": 2}
    stand_in = await recorded(path, Parrot(), schema=schema)
    assert result_of(await stand_in.run("go", schema=schema)).structured == 2
    outcome = await (await replay(path, Parrot())).run("go", schema={**schema, "minimum": 3})
    assert "repair prompt differs" in failure_of(outcome, "protocol").message

    outcome = await (await recorded(path, saying("prose"), schema=int)).run("go", schema=int)
    assert isinstance(outcome.error, StructuredOutputValidationFailed)
    outcome = await (await recorded(path, Parrot(), schema=int)).run("go", schema=list[int])
    assert "needed no repair" in failure_of(outcome, "protocol").message


@pytest.mark.parametrize(
    ("steps", "idle", "kind"),
    [
        ([Say("half"), Fault.exit(3)], math.inf, "crashed"),
        ([Fault.complete_on_interrupt(), Stall("half")], 0.2, "timeout"),
    ],
)
async def test_a_failure_that_is_not_on_the_wire_is_replayed(path, steps, idle, kind):
    agent = FakeClaude(*steps)
    async with record(path):
        live = await collect(agent, "go", timeouts=Timeouts(idle=idle))
    failure_of(live[1], kind)
    assert await collect(await replay(path, agent), "go") == live


@given(strategies.errors())
def test_every_error_survives_the_file(error):
    assert error_from(json.loads(json.dumps(describe_error(error)))) == error


async def test_stray_output_and_our_denials_are_replayed(path):
    request = Fault.request(subtype="can_use_tool", tool_name="Bash", input={}, tool_use_id="t")
    agent = FakeClaude(Say("a"), Fault.write(b"a banner\n"), request)
    async with record(path):
        live = await collect(agent, "go")
    assert Notice("a banner") in live[0]
    assert [type(denial) for denial in result_of(live[1]).denials] == [Denial]
    assert await collect(await replay(path, agent), "go") == live


async def test_a_cancelled_run_waits_to_be_cancelled_but_not_for_ever(path, autojump_clock):
    async def give_up(agent):
        async with agent.autonomous("go") as convo:
            await first(convo, TextDelta)
            await trio.sleep(100)
        return convo.outcome

    agent = Parrot({"text": "half"}, timeouts=Timeouts(idle=math.inf, total=math.inf))
    async with record(path):
        await give_up(agent)
    assert await give_up(await replay(path, agent)) == Cancelled("its block ended")
    outcome = await (await replay(path, agent)).run("go")
    assert "was cancelled here" in failure_of(outcome, "protocol").message


@pytest.mark.parametrize(("env", "mark"), [({"MY_KEY": KEY}, "<MY_KEY>"), ({}, "<redacted>")])
@given(st.data())
def test_a_key_is_removed_however_it_is_split_and_interleaved(tmp_path_factory, env, mark, data):
    path, text = tmp_path_factory.getbasetemp() / "split.json", f"a {KEY} b {KEY}"
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    messages = []
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        messages.append({"itemId": "mine", "text": text[start:end]})
        messages += [{"itemId": "other", "text": "#"}] * data.draw(st.integers(0, 1))

    async def main():
        stand_in = await recorded(path, Parrot(*messages, {"end": 1}, env=env))
        return result_of(await stand_in.run("go")).output

    assert trio.run(main).replace("#", "") == f"a {mark} b {mark}"


async def test_no_environment_and_no_echoed_credential_is_saved(path):
    echoes = [
        {"snapshot": f"so far {KEY[:-1]}"},
        {"headers": {"Authorization": "Bearer of-another-kind"}},
        {"output": "A=b\nSERVER_PASSWORD=made-up-by-an-adapter\n"},
    ]
    agent = Parrot(*echoes, {"end": 1}, env={"MY_KEY": KEY, "PLAIN": "a-plain-setting"})
    stand_in = await recorded(path, agent, f"use {KEY}")
    for private in (KEY[:12], "another-kind", "made-up", "a-plain-setting"):
        assert private not in path.read_text()
    result_of(await stand_in.run(f"use {KEY}"))


@pytest.mark.parametrize(
    ("prompt", "saved"),
    [
        ("thank Ann Author", "thank <GIT_AUTHOR_NAME>"),
        ("set A_KEY=abcdefghijklmnopq:rest now", "set A_KEY=<redacted>:rest now"),
        ("set A_KEY=/srv/keys/abcdefghijk now", "set A_KEY=<redacted> now"),
        ("use redis://:hunter22@db", "use redis://:hunter22@db"),
    ],
)
async def test_a_prompt_matches_a_recording_that_hides_more_or_less_of_it(path, prompt, saved):
    await recorded(path, Parrot(), "the prompt")
    path.write_text(path.read_text().replace("the prompt", saved))
    stand_in = await replay(path, Parrot(env={"GIT_AUTHOR_NAME": "Ann Author"}))
    result_of(await stand_in.run(prompt))


async def test_the_sandboxs_folder_is_neither_saved_nor_compared(path):
    then, now = "/var/tmp/orca-trio-box-a1_b2c3d/tmp/x", "/tmp/orca-trio-box-e4f5g6h7/tmp/x"
    stand_in = await recorded(path, saying(then[:20], then[20:]), f"mend {then}")
    assert "a1_b2c3d" not in path.read_text()
    assert "/var" not in path.read_text()
    assert result_of(await stand_in.run(f"mend {now}")).output.endswith("/tmp/x")


async def test_paths_are_scrubbed_and_a_replay_has_its_own(path, tmp_path):
    then, now = tmp_path / "then", tmp_path / "now"
    pieces = (f"{then}/a"[:9], f"{then}/a"[9:], " <p>/home/ann/b /home/anne src/home/ann")
    await recorded(path, saying(*pieces, cwd=then, env={"HOME": "/home/ann"}), f"edit {then}/a")
    assert tmp_path.name not in path.read_text()
    stand_in = await replay(path, Parrot(cwd=now, env={"HOME": "/home/bo"}))
    result = result_of(await stand_in.run(f"edit {now}/a"))
    assert result.output == f"{now}/a <p>/home/bo/b /home/anne src/home/ann"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_saved_again_on_windows(path, encoding):
    await recorded(path, saying("naïve\n🐋"))
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert result_of(await (await replay(path, Parrot())).run("go")).output == "naïve\n🐋"


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "not a recording"),
        (lambda text: text.replace('recording": 2', 'recording": 3'), "upgrade orca_trio"),
        (lambda text: text.replace('"prompt"', '"promt"'), "damaged.*promt"),
        (lambda text: text.replace('{"end": 1}', "7"), "damaged.*does not fit parrot"),
        (lambda text: text.replace('"turns"', '"error": {}, "turns"'), "damaged"),
        (lambda text: text.replace('"turns"', f'"error": {NULL_MESSAGE}, "turns"'), "damaged"),
    ],
)
async def test_a_bad_file_is_refused(path, damage, complaint):
    await recorded(path, Parrot())
    path.write_text(damage(path.read_text()))
    with pytest.raises(FileSystemError, match=complaint):
        await replay(path, Parrot())


async def test_a_turn_whose_last_message_was_deleted_fails(path):
    await recorded(path, Parrot())
    document = json.loads(path.read_text())
    document["runs"][0]["turns"][0]["messages"].pop()
    path.write_text(json.dumps(document))
    failure_of(await (await replay(path, Parrot())).run("go"), "protocol")


async def test_a_block_that_raises_keeps_the_old_file(path):
    await recorded(path, Parrot())
    before = path.read_bytes()
    with pytest.raises(KeyError):
        async with record(path):
            raise KeyError
    assert path.read_bytes() == before


async def test_misuse_is_refused_before_anything_runs(path, tmp_path):
    with pytest.raises(FileSystemError, match="cannot be written"):
        async with record(tmp_path):
            pytest.fail("tokens would have been spent")
    with pytest.raises(FileSystemError, match="No such file"):
        await replay(path, Parrot())
    with pytest.raises(TypeError, match="TranslatingBackend"):
        await replay(path, FakeBackend())


class Shouts(Wrapper):
    tag = "shouter"

    async def drive(self, turn):
        match await super().drive(turn):
            case Ok(reply):
                return Ok(Reply(reply.output.upper(), denials=reply.denials))
            case Err(error):
                return Err(BackendFailed(self.tag, f"{error.message}!", error.kind))


class PlansFirst(Wrapper):
    """Its first turn is the script in the prompt, and its second the agent's usual one."""

    async def drive(self, turn):
        plan = await super().drive(turn)
        return await super().drive(turn.replace(f"carry on from {type(plan).__name__}"))


class ConsultsFirst(Wrapper):
    async def drive(self, turn):
        advice = result_of(await self.inner.run("any advice?")).output
        return await super().drive(turn.replace(f"{turn.prompt} {advice}"))


@pytest.mark.parametrize("wrapper", [Brief, Shouts, TriesTwice, PlansFirst])
@pytest.mark.parametrize(
    "steps",
    [
        [
            Say("a"),
            Fault.write(b"a banner\n"),
            Fault.request(subtype="can_use_tool", tool_name="B"),
        ],
        [Say("a"), HttpError(400)],
        [Say("half"), Fault.exit(3)],
    ],
    ids=["answers", "fails", "crashes"],
)
async def test_a_wrapper_does_in_a_replay_what_it_did_live(path, wrapper, steps):
    agent, prompt = wrapper(FakeClaude(Say("the usual"))), FakeClaude.prompt(*steps)
    async with record(path):
        live = await collect(agent, prompt)
    replayed = await collect(await replay(path, agent), prompt)
    assert replayed == live
    assert replayed[1].usage == live[1].usage


async def test_a_wrapper_that_has_changed_shows_in_a_replay(path):
    await recorded(path, Brief(saying("fine")))
    error = failure_of(await (await replay(path, Parrot())).run("go"), "protocol")
    assert "-'go Be brief.'\n+'go'" in error.message
    louder = await replay(path, Shouts(Brief(Parrot())))
    assert result_of(await louder.run("go")).output == "FINE"
    assert result_of(await Brief(await replay(path, Parrot())).run("go")).output == "fine"

    await recorded(path, Parrot())
    outcome = await (await replay(path, PlansFirst(Parrot()))).run("go")
    assert "no further turn" in failure_of(outcome, "protocol").message


async def test_a_wrapped_run_that_never_reached_its_agent_is_replayed(path):
    agent = Shouts(Brief(FakeClaude(at_launch=[Fault.exit(1)])))
    async with record(path):
        live = await agent.run("go")
    failure_of(live, "launch")
    assert await (await replay(path, agent)).run("go") == live


async def test_the_runs_that_a_wrapper_starts_are_replayed_too(path):
    agent = ConsultsFirst(parrot := Parrot())
    stand_in = await recorded(path, agent)
    assert result_of(await stand_in.run("go")).output == "2"
    assert (parrot.turns, agent.inner) == (2, parrot)


async def test_what_cannot_be_replayed_is_refused_through_a_wrapper_too(path):
    await recorded(path, Parrot())
    with pytest.raises(TypeError, match="TranslatingBackend"):
        await replay(path, Brief(FakeBackend()))
    async with Parrot().session() as session:
        with pytest.raises(TypeError, match="session"):
            await replay(path, Brief(session))


class Macaw(Parrot):
    tag = "macaw"


class BreaksOff(Parrot):
    """Its first turn crashes after a word."""

    counts_requests = True

    async def drive(self, turn):
        if self.turns:
            return await super().drive(turn)
        self.turns += 1
        Feed(turn, ParrotTranslator(self.tag)).push_all([{"session": "s"}, {"text": "half"}])
        raise BackendFailed(self.tag, "it died", "crashed")


class NotInstalled(Parrot):
    async def drive(self, turn):
        self.turns += 1
        raise BackendFailed(self.tag, "not found", "launch")


@pytest.mark.parametrize(
    "kinds",
    [
        (Parrot, Macaw),
        (BreaksOff, Macaw),
        (NotInstalled, Parrot),
        (BreaksOff, NotInstalled, Macaw),
        (BreaksOff, NotInstalled),
    ],
)
async def test_a_fallback_is_replayed_and_starts_none_of_its_backends(path, kinds):
    async def two_turns(agent):
        async with agent.session() as session:
            return [await session.run(prompt) for prompt in ("one", "two")]

    backends = [kind() for kind in kinds]
    async with record(path):
        live = await two_turns(fallback(*backends))
    turns = [backend.turns for backend in backends]
    assert await two_turns(stand_in := await replay(path, fallback(*backends))) == live
    assert "no parrot run is left" in failure_of(await stand_in.run("more"), "protocol").message
    assert [backend.turns for backend in backends] == turns


async def test_a_retry_is_replayed_under_a_cap_on_requests(path, autojump_clock):
    agent = retry(BreaksOff(limits=Limits(requests=5)))
    async with record(path):
        live = result_of(await agent.run("go"))
    assert result_of(await (await replay(path, agent)).run("go")) == live


async def test_what_a_fallbacks_backends_were_given_is_left_out(path, tmp_path):
    secret, cwd = "correct horse battery", tmp_path / "private-project"
    spare = saying(f"{secret} in {cwd}", env={"SPARE_PASSWORD": secret}, cwd=cwd)
    async with record(path):
        result_of(await fallback(NotInstalled(), spare).run("go"))
    assert "<SPARE_PASSWORD> in <orca:cwd>" in path.read_text()
