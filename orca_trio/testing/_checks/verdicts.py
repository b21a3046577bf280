"""How every check in the kit says that a rule is broken."""

from __future__ import annotations

from collections.abc import Callable


class Violation(AssertionError):
    """What went wrong, before it is known which rule was being checked."""


def require(condition: object, otherwise: str) -> None:
    """Like `assert`, but `python -O` does not remove it."""
    if not condition:
        raise Violation(otherwise)


def broken(rule: Callable[..., object], cause: BaseException, where: str = "") -> AssertionError:
    """The error for a rule, which is named by its function."""
    name = rule.__name__.replace("_", " ")
    how = str(cause) if isinstance(cause, Violation) else repr(cause)
    return AssertionError(f'the rule "{name}" is broken{where}: {how}')
