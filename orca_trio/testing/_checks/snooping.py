"""Looks at an adapter from within, for claims whose effect no scenario can show.

An option that is never read and never stored cannot be honoured. That is all that can be learnt of
an adapter with no process, so these give grounds to fail a claim, and never grounds to pass one.
"""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import attrs

from ..._conversation.options import RunOptions

_RUNTIME = ("orca_trio._conversation", "orca_trio.testing._checks")
_NOT_THE_ADAPTERS = ("builtins", "trio", "_pytest", "threading", "logging", *_RUNTIME)
_CONTAINERS = (dict, list, set, frozenset, tuple)
_MOST_OBJECTS = 20_000


def noting_reads(options: RunOptions, names: set[str]) -> RunOptions:
    """A copy that adds to `names` each attribute that is read by anybody but the runtime."""

    class NotingOptions(RunOptions):
        def __getattribute__(self, name: str) -> Any:
            if not _module_behind(sys._getframe(1)).startswith(_RUNTIME):
                names.add(name)
            return super().__getattribute__(name)

    return NotingOptions(**attrs.asdict(options, recurse=False))


def _module_behind(frame: FrameType) -> str:
    # `attrs.evolve` and `attrs.asdict` read on behalf of their caller.
    while (name := frame.f_globals.get("__name__", "")).startswith("attr") and frame.f_back:
        frame = frame.f_back
    return str(name)


def calls_which(error: object) -> bool:
    """Whether a function that this exception passed through uses `shutil.which`."""
    frames = traceback.walk_tb(error.__traceback__) if isinstance(error, Exception) else ()
    return any("which" in frame.f_code.co_names for frame, _ in frames)


def holds(adapter: object, is_sought: Callable[[object], bool]) -> bool:
    """Whether such a value is among the data of the adapter, of its class or of its module."""
    module = vars(sys.modules.get(type(adapter).__module__, sys))
    shared = [*vars(type(adapter)).values(), *module.values()]
    queue = [adapter, *(each for each in shared if isinstance(each, _CONTAINERS))]
    seen = set(map(id, queue))
    for value in queue:  # it grows as it goes
        if is_sought(value):
            return True
        if len(queue) < _MOST_OBJECTS and (value is adapter or _is_data(value)):
            # The collector does not list the keys of a dict if all of them are strings.
            parts = [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]
            queue += [part for part in parts if id(part) not in seen]
            seen.update(map(id, parts))
    return False


def _is_data(value: object) -> bool:
    if isinstance(value, _CONTAINERS):
        return True
    return not isinstance(value, type) and not type(value).__module__.startswith(_NOT_THE_ADAPTERS)
