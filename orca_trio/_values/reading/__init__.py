"""Builds typed values from JSON data, and writes the JSON Schema of that data.

An annotation becomes a tree of readers that has the annotation's own shape: `list[A | B]` is a
reader of collections, over a reader of unions, over one for each class. A reader both reads and
describes, so what a model is shown cannot drift from what is enforced. msgspec reads the scalars.
pydantic reads its own models and validators, and is imported only when one of those turns up.
"""

from typing import TYPE_CHECKING

from ... import _lazy

__all__ = [
    "MAX_ISSUES",
    "REQUIRED",
    "Definitions",
    "Field",
    "Layout",
    "Misfit",
    "Reader",
    "reader_for",
]

# A run with no schema, tool or store needs none of these, so they load when they are first named.
if TYPE_CHECKING:
    from .annotations import reader_for
    from .fields import REQUIRED, Field, Layout
    from .readers import MAX_ISSUES, Definitions, Misfit, Reader
else:
    __getattr__, __dir__ = _lazy.exports(
        globals(),
        {
            ".annotations": "reader_for",
            ".fields": "REQUIRED Field Layout",
            ".readers": "MAX_ISSUES Definitions Misfit Reader",
        },
    )
