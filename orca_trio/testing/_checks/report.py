"""What `check_backend` returns."""

from __future__ import annotations

from collections.abc import Mapping

import attrs


@attrs.frozen
class BackendReport:
    """What `check_backend` has shown of a backend, and what it could not try. Print it to read it.

    A rule goes by its name, such as `"cancel stops the agent"`. A claim goes by the name that the
    backend declares, such as `"cwd"` or `"steers"`. Each claim that the backend makes is in one of
    the two fields, and one that it does not make is in neither.

    Example:
        report = await check_backend(make_backend)
        assert "access" in report.checked, report.unchecked["access"]
    """

    checked: tuple[str, ...]
    """The rules and claims that were tried, and held."""
    unchecked: Mapping[str, str]
    """The others, each with the reason. Nothing is known of these."""

    def __str__(self) -> str:
        lines = [f"checked    {name}" for name in self.checked]
        lines += [f"unchecked  {name}: {why}" for name, why in self.unchecked.items()]
        return "\n".join(lines)
