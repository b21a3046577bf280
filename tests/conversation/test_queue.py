"""Runs that wait for a place at a warm backend."""

import trio
import trio.testing

from orca_trio.testing import FakeBackend, Stall


async def test_runs_that_are_started_together_go_in_that_order():
    agent, prompts = FakeBackend(lambda call: "done"), [str(number) for number in range(5)]
    async with agent.warm(limit=1) as warm:
        for _ in range(8):  # Trio reverses half of its batches of tasks
            async with trio.open_nursery() as nursery:
                for prompt in prompts:
                    warm.start_soon(nursery, prompt)
    assert [call.prompt for call in agent.calls] == prompts * 8


async def test_a_queued_run_holds_one_task_and_no_nursery_and_can_be_cancelled():
    agent = FakeBackend([Stall()], "done")
    async with agent.warm(limit=1) as warm, trio.open_nursery() as nursery:
        running = warm.start_soon(nursery, "first")
        async with trio.open_nursery() as owner:
            by_hand, by_owner = (warm.start_soon(owner, "never") for _ in range(2))
            last = warm.start_soon(nursery, "last")
            await trio.testing.wait_all_tasks_blocked()
            assert [task.child_nurseries for task in owner.child_tasks] == [[], []]
            await by_hand.cancel()
            owner.cancel_scope.cancel()
        await running.cancel()
    outcomes = [convo.outcome.type for convo in (by_hand, by_owner, last)]
    assert outcomes == ["cancelled", "cancelled", "success"]
    assert [call.prompt for call in agent.calls] == ["first", "last"]
