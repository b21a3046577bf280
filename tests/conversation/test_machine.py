from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.conversation.puppet import PuppetMachine


def test_the_runtime_keeps_the_nine_rules():
    examples = settings().max_examples * 3
    run_state_machine_as_test(
        PuppetMachine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
