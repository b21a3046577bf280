"""A loop as it was described: its steps, its stop rule and its guards."""

from __future__ import annotations

from typing import Any

import attrs

from .._flows.meter import optional_bound
from .._values.arguments import require_count
from .rules import Rule
from .steps import Reason, Step


def _optional_count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None:
        require_count(field.name, value)


@attrs.frozen
class Plan:
    name: str
    steps: tuple[Step | Reason, ...] = ()
    rule: Rule | None = None
    max_iterations: int | None = attrs.field(default=None, validator=_optional_count)
    wall_clock: float | None = attrs.field(default=None, validator=optional_bound)
    token_budget: int | None = attrs.field(default=None, validator=optional_bound)
