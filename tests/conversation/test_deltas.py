"""Deltas have a storage of their own, and must still behave as every other event does."""

import copy
import gc
import pickle

import attrs
import pytest

from orca_trio import TextDelta, ThinkingDelta


@pytest.mark.parametrize("kind", [TextDelta, ThinkingDelta])
def test_a_delta_is_a_frozen_attrs_value_that_the_collector_skips(kind):
    delta = kind("a", message_id="m")
    assert attrs.asdict(delta) == {"text": "a", "parent_id": None, "message_id": "m"}
    assert attrs.evolve(delta, text="b") == kind(text="b", message_id="m") != delta
    assert {pickle.loads(pickle.dumps(delta)), copy.deepcopy(delta)} == {delta}
    assert repr(delta) == f"{kind.__name__}(text='a', parent_id=None, message_id='m')"
    assert kind.__match_args__ == ("text",)
    assert not gc.is_tracked(delta)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        delta.text = "b"
    with pytest.raises(TypeError):
        kind("a", "positional")


def test_the_two_kinds_differ():
    assert TextDelta("a") != ThinkingDelta("a")
