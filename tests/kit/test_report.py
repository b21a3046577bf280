"""Sound backends pass, and the report claims no more than was shown."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
import trio

from orca_trio import BackendFailed, TextDelta, UnsupportedFeature, fallback, retry
from orca_trio._conversation.options import _OPTION_NAMES
from orca_trio.adapter import Wrapper
from orca_trio.testing import FakeBackend, Scenario, check_backend
from orca_trio.testing._checks.rules import CLAIMS, RULES, claims_of
from tests.kit import adapters
from tests.kit.faulty import Perch, Pike, Pond, factory

DOCS = Path(__file__).parents[2] / "docs"


def fake(scenario):
    return contextlib.nullcontext(FakeBackend(lambda call: scenario.steps))


async def test_four_scenarios_show_all_of_an_adapter_with_its_own_processes():
    kinds, construct = set(), subprocess.Popen.__init__

    def make_backend(scenario):
        kinds.add(scenario.kind)
        return factory(Pike)(scenario)

    report = await check_backend(make_backend)
    assert report.unchecked == {}
    assert set(report.checked) == Pike.supports | (RULES.keys() - CLAIMS.keys())
    assert kinds == {"answer", "tool", "fail", "stall"}
    assert subprocess.Popen.__init__ is construct


async def test_wrappers_around_an_agent_process_pass():
    @contextlib.asynccontextmanager
    async def make_backend(scenario):
        async with factory(Perch)(scenario) as first, factory(Perch)(scenario) as second:
            yield fallback(retry(first), second)

    # These are the rules in which a wrapper changes the options, or meets a failure.
    only = ("model", "steers", "an exit with no result is a crash", "throttling is rate limited")
    assert (await check_backend(make_backend, only=only)).checked == only


@pytest.mark.parametrize("make_backend", [fake, factory(Pond)])
async def test_further_scenarios_show_more_of_a_backend_in_memory(make_backend):
    more = ["tools", "on_question", "throttling is rate limited", "a cut off answer is a failure"]
    without = await check_backend(make_backend, only=more)
    assert without.checked == ()
    assert all("opt in to the scenario" in without.unchecked[name] for name in more)
    report = await check_backend(make_backend, only=more, scenarios=Scenario.FURTHER)
    assert list(report.checked) == more


async def test_a_claim_that_shows_no_effect_is_unchecked_and_one_not_made_is_absent():
    report = await check_backend(adapters.Sound.make, only=["env", "model"])
    assert report.checked == ()
    assert "runs no command" in report.unchecked["env"]
    assert report.unchecked["resume"] == "it is not in `only`"
    assert "model" not in report.unchecked
    assert "unchecked  env: it starts no program" in str(report)


async def test_a_value_that_is_refused_is_unchecked():
    class Refuses(Pond):
        async def drive(self, turn):
            if turn.options.access == "read-only":
                raise UnsupportedFeature("access", "it cannot be enforced")
            return await super().drive(turn)

    report = await check_backend(
        lambda each: contextlib.nullcontext(Refuses(each)), only=["access"]
    )
    assert "cannot be enforced" in report.unchecked["access"]


async def test_a_claim_with_no_check_is_unchecked(monkeypatch):
    others = {name: rule for name, rule in RULES.items() if name != "env"}
    monkeypatch.setattr("orca_trio.testing._checks.RULES", others)
    report = await check_backend(adapters.Sound.make, only=["resume"])
    assert report.unchecked["env"] == "there is no check for it"


async def test_an_agent_that_keeps_no_sessions_may_take_any_id_unless_it_opts_in():
    only = ["an unknown session is refused"]
    assert (await check_backend(adapters.Sound.make, only=only)).checked == ()
    with pytest.raises(AssertionError, match="accepts an unknown id"):
        await check_backend(adapters.Sound.make, only=only, scenarios=["unknown_session"])


async def test_an_option_may_be_read_in_connect_or_be_replaced_by_a_wrapper():
    class ReadsInConnect(adapters.Sound):
        supports = frozenset({"model"})

        def connect(self, options):
            return contextlib.nullcontext(options.model)

    class PinsTheModel(Wrapper):
        async def drive(self, turn):
            return await super().drive(turn.replace(model="pinned"))

    for adapter, why in [
        (ReadsInConnect, "starts no program"),
        (adapters.wrapped(PinsTheModel, ReadsInConnect), "a wrapper"),
    ]:
        assert why in (await check_backend(adapter.make, only=["model"])).unchecked["model"]


async def test_a_pipe_that_the_collector_closes_is_no_leak():
    class LeavesPipesOpen(Pike):
        async def stop(self, process):
            process.kill()
            await process.wait()
            process.cycle = process

    report = await check_backend(factory(LeavesPipesOpen), only=["no descriptor or file is left"])
    assert len(report.checked) == 1


async def test_a_status_that_the_message_quotes_must_be_kept():
    class Quotes(adapters.Sound):
        def fail(self):
            raise BackendFailed(self.tag, "HTTP 400: no", "model")

    with pytest.raises(AssertionError, match="loses the HTTP status"):
        await check_backend(Quotes.make, only=["a refusal has its kind and status"])


async def test_garbled_text_is_not_called_repeated():
    class Mojibake(adapters.Sound):
        def speak(self, turn):
            turn.emit(TextDelta(self.scenario.text.encode().decode("latin-1")))

    with pytest.raises(AssertionError, match="garbles text"):
        await check_backend(Mojibake.make)


async def test_a_missing_interrupt_is_not_called_holding_text_back():
    class NeverInterrupts(adapters.Sound):
        def connect(self, options):
            return contextlib.nullcontext(trio.Semaphore(1))

        async def prepare(self, turn):
            await turn.transport.acquire()

    with pytest.raises(AssertionError, match="did not interrupt the agent"):
        await check_backend(
            NeverInterrupts.make, patience=2, only=["a cancel does not reach the next run"]
        )


@pytest.mark.parametrize("arguments", [{"only": ["modle"]}, {"scenarios": ["answer", "nap"]}])
async def test_an_unknown_name_is_refused(arguments):
    with pytest.raises(ValueError, match="there are: "):
        await check_backend(fake, **arguments)


def first_column(page, heading):
    table = re.search(rf"^\| {re.escape(heading)} \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    cells = [row.split("|")[1] for row in table.strip().splitlines()[2:]]
    return {name for cell in cells for name in re.findall(r'`"?([^`"]+)"?`', cell)}


def test_the_manual_lists_the_names_that_supports_takes_and_each_has_a_check():
    class ClaimsAll(adapters.Sound):
        supports = _OPTION_NAMES

    names = claims_of(ClaimsAll)
    assert first_column((DOCS / "write-a-backend.md").read_text(), "In `supports`") == names
    assert names <= CLAIMS.keys()


def test_the_manual_lists_every_further_scenario():
    listed = first_column((DOCS / "testing.md").read_text(), "Further `scenario.kind`")
    assert listed == set(Scenario.FURTHER)
