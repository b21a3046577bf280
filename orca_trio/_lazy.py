"""Exports that a package imports only when they are first named."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def exports(
    namespace: dict[str, Any], names_by_module: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, from its globals and each module's spaced names."""
    package = namespace["__name__"]
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}
    # Python finds a deadlock, and raises, if one thread imports a package and another its module.
    one_at_a_time = threading.RLock()

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with one_at_a_time:
            namespace[name] = value = getattr(import_module(homes[name], package), name)
        return value

    return load, lambda: sorted({*namespace, *homes})
