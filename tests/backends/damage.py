"""Spoils real wire messages, one part at a time."""

import copy

from hypothesis import strategies as st

DROPPED = object()
"""As a replacement, takes the part away."""

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=6,
)


def places(value, path=()):
    """The path of each message in a list, and of every part within them."""
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from places(member, (*path, key))


def damaged(value, path, replacement):
    """A copy of `value` with another part at `path`."""
    key, *rest = path
    changed = copy.copy(value)
    if rest:
        changed[key] = damaged(value[key], rest, replacement)
    elif replacement is DROPPED:
        del changed[key]
    else:
        changed[key] = replacement
    return changed
