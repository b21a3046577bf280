"""What goes wrong at the model's API ends in bounded time, with the right kind."""

import pytest
import trio

import orca_trio
from orca_trio import Limits, Retrying, TextDelta
from orca_trio.testing import Cut, HttpError, Say
from tests.support import collect, failure_of, result_of

pytestmark = pytest.mark.agents

ONE_RETRY = Limits(retries=1)


async def test_refusals_have_the_right_kind_and_leave_a_warm_backend_usable(agent, model):
    async with agent.warm() as warm:
        error = failure_of(await warm.run(model.prompt(HttpError(400))), "model")
        assert not error.retryable
        with trio.fail_after(10):
            error = failure_of(await warm.run(model.prompt(HttpError(401))), "auth")
        assert not error.retryable
        assert result_of(await warm.run(model.prompt(Say("fine")))).output == "fine"


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (HttpError(429), "rate_limited"),
        (HttpError(500), "model"),
        (Cut("half"), "model"),
        (Cut("half", cleanly=True), "model"),
    ],
    ids=["429", "500", "cut", "cut-cleanly"],
)
async def test_an_endless_fault_is_retried_a_bounded_number_of_times(agent, model, step, kind):
    with trio.fail_after(60):
        events, outcome = await collect(agent, model.prompt(step), limits=ONE_RETRY)
    assert failure_of(outcome, kind).retryable
    assert sum(isinstance(event, Retrying) for event in events) <= 1


async def test_a_retry_voids_the_text_before_it(agent, model):
    events, outcome = await collect(agent, model.prompt(Cut("half", times=1), Say("whole")))
    assert result_of(outcome).output == "whole"
    void = {event.message_id for event in events if isinstance(event, Retrying)}
    assert void
    standing = [e.text for e in events if isinstance(e, TextDelta) and e.message_id not in void]
    assert "".join(standing) == "whole"


async def test_an_answer_cut_off_at_the_token_limit_is_no_success(agent, model):
    failure_of(await agent.run(model.prompt(*[Say("and then", truncated=True)] * 12)), "limit")


async def test_no_credentials(name, model):
    """A home with no configuration and no keys, as on a new machine."""
    home = model.home / "new"
    home.mkdir()
    env = {"HOME": str(home), **{key: None for key in model.env if "KEY" in key}}
    options = {"env": env}
    if name == "opencode":  # with no provider named, it would pick a free hosted one
        options["model"] = "anthropic/claude-sonnet-4-5"
    if name == "codex":  # with no provider named, it would go to the vendor's
        options["env"] = {**env, "HOME": str(model.home)}
    with trio.fail_after(90):
        outcome = await getattr(orca_trio, name)(**model.options).run("hello", **options)
    failure_of(outcome, "auth")
    assert [request for request in model.requests if not request.side] == []


async def test_an_unknown_flag_is_a_launch_failure(agent):
    error = failure_of(await agent.run("hello", extra_args=["--no-such-flag"]), "launch")
    assert error.exit_code
    assert error.stderr
