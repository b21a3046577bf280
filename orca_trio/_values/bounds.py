"""How long a run may take, and how much it may produce."""

from __future__ import annotations

from typing import Any

import attrs

from .arguments import require_positive

_MIB = 1024 * 1024


def _positive(_: object, field: attrs.Attribute[Any], value: object) -> None:
    require_positive(field.name, value)


@attrs.frozen
class Timeouts:
    """Seconds on Trio's clock; `math.inf` turns one off. None of them touches the signal."""

    startup: float = attrs.field(default=60, validator=_positive)
    """Until the first event that is no `Notice`."""
    idle: float = attrs.field(default=300, validator=_positive)
    """Between signs of progress. Paused while a tool call or a question is open."""
    total: float = attrs.field(default=3600, validator=_positive)
    cleanup: float = attrs.field(default=10, validator=_positive)


@attrs.frozen
class Limits:
    """Past either size a run fails with `kind="limit"`."""

    line_bytes: int = attrs.field(default=128 * _MIB, validator=_positive)
    """One message from the CLI."""
    event_bytes: int = attrs.field(default=512 * _MIB, validator=_positive)
    """All of a run's events together."""
    retries: int = attrs.field(
        default=5, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)]
    )
    """Repeats of one failing model request, after which the run fails with that cause."""
