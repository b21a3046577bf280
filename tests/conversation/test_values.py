import copy
import pickle

import attrs
import pytest
from hypothesis import given

from orca_trio import (
    BackendFailed,
    Cancelled,
    Err,
    Failed,
    NothingToCommit,
    Ok,
    Usage,
    err,
    match_result,
    ok,
    or_throw,
)
from orca_trio.testing import strategies


@given(strategies.errors())
def test_errors_are_values(error):
    twin = pickle.loads(pickle.dumps(error))
    assert (twin, hash(twin), str(twin)) == (error, hash(error), str(error))
    assert twin is not error
    assert error.tag == type(error).__name__
    with pytest.raises(type(error)) as caught:
        or_throw(Err(twin))
    assert caught.value is twin


@given(strategies.outcomes() | strategies.events())
def test_outcomes_and_events_are_frozen_and_pickle(value):
    assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value
    with pytest.raises(attrs.exceptions.FrozenError):
        setattr(value, attrs.fields(type(value))[0].name, None)


def test_what_a_stopped_run_cost_is_left_out_of_equality():
    known = {"usage": Usage(1), "session_id": "s"}
    assert Cancelled("why", **known) == Cancelled("why") != Cancelled("other")
    assert Failed(NothingToCommit(), **known) == Failed(NothingToCommit())


def test_result_helpers():
    assert (ok(), ok(1), err("no")) == (Ok(None), Ok(1), Err("no"))
    assert [match_result(each, str, len) for each in (ok(1), err("no"))] == ["1", 2]


def test_only_passing_failures_are_retryable():
    kinds = ("rate_limited", "timeout", "crashed", "auth", "launch", "limit", "internal")
    assert [kind for kind in kinds if BackendFailed("b", "m", kind).retryable] == list(kinds[:3])


@given(strategies.usages(), strategies.usages())
def test_usage_adds_up_and_an_unknown_cost_stays_unknown(one, other):
    assert (one + other).total == one.total + other.total
    assert one + Usage() == one
    assert (one + Usage(input=1)).cost_usd is None
