"""Hypothesis strategies for this library's values."""

from __future__ import annotations

import itertools
from typing import Any, get_args

from hypothesis import strategies as st

from ..._values import errors as _errors
from ..._values import events as _events
from ..._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success, Usage
from ..._values.requests import Denial, ToolKind

__all__ = ["chunkings", "errors", "events", "outcomes", "usages"]

_text = st.text(max_size=20)
_ids = st.sampled_from("abc")  # so few that a result often meets its call
_maybe_id = st.none() | _ids
_counts = st.integers(0, 10**6)
_exit_codes = st.none() | st.integers(-15, 255)
_json = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | _text


def usages() -> st.SearchStrategy[Usage]:
    """Generate `Usage` values, with or without a cost."""
    return st.builds(Usage, _counts, _counts, _counts, _counts, st.none() | st.floats(0, 1000))


def events() -> st.SearchStrategy[_events.Event]:
    """Generate events of every kind. Ids are few, so that a result often meets its call."""
    inputs = st.dictionaries(_text, _json, max_size=2)
    facts = {
        "kind": st.sampled_from(get_args(ToolKind)),
        "command": st.none() | _text,
        "paths": st.lists(_ids.map("/{}".format), max_size=2),
    }
    return st.one_of(
        st.builds(_events.TextDelta, _text, parent_id=_maybe_id, message_id=_maybe_id),
        st.builds(_events.ThinkingDelta, _text, parent_id=_maybe_id, message_id=_maybe_id),
        st.builds(_events.Started, _ids),
        st.builds(_events.ToolCall, _ids, _ids, inputs, parent_id=_maybe_id, **facts),
        st.builds(_events.ToolResult, _ids, _text, st.booleans(), parent_id=_maybe_id),
        st.builds(_events.UserMessage, _text),
        st.builds(_events.UsageUpdate, usages()),
        st.builds(_events.Retrying, st.integers(1, 9), _text, message_id=_maybe_id),
        st.builds(_events.Notice, _text),
    )


def errors() -> st.SearchStrategy[_errors.AnyError]:
    """Generate error values of every variant of `AnyError`."""
    kinds = st.sampled_from(get_args(_errors.FailureKind))
    return st.one_of(
        st.builds(_errors.BackendFailed, _ids, _text, kinds, _exit_codes, st.none() | _text),
        st.builds(_errors.StructuredOutputValidationFailed, st.lists(_text, max_size=3), _text),
        st.builds(_errors.UnsupportedFeature, _text, _text),
        st.builds(_errors.CommandFailed, _text, _exit_codes, _text, _text),
        st.builds(_errors.NothingToCommit),
        st.builds(_errors.BranchAlreadyExists, _text),
        st.builds(_errors.PushRejected, _text, _text),
        st.builds(_errors.FileSystemError, _text, _text),
    )


def outcomes() -> st.SearchStrategy[Outcome[Any]]:
    """Generate `Success`, `Cancelled` and `Failed` outcomes."""
    denials = st.lists(st.builds(Denial, _ids, _text), max_size=2)
    spent = st.none() | usages()
    return st.one_of(
        st.builds(
            Success, st.builds(BackendResult, _ids, _maybe_id, _text, _json, usages(), denials)
        ),
        st.builds(Cancelled, st.none() | _text, usage=spent, session_id=_maybe_id),
        st.builds(Failed, errors(), usage=spent, session_id=_maybe_id),
    )


def chunkings(data: bytes) -> st.SearchStrategy[list[bytes]]:
    """Generate the ways that reads could cut `data` up, as lists of pieces that join to it.

    No piece is empty, since an empty read would mean the end of the stream.
    """
    if len(data) < 2:
        return st.builds(list, st.just([data] if data else []))

    def cut(places: set[int]) -> list[bytes]:
        return [data[a:b] for a, b in itertools.pairwise([0, *sorted(places), len(data)])]

    everywhere = st.just(set(range(1, len(data))))
    return (st.sets(st.integers(1, len(data) - 1)) | everywhere).map(cut)
