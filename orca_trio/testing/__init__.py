"""Stand-ins and contract checks, for testing adapters and flows without tokens."""

import importlib
from typing import Any

_MODULES = "_steps _model _fake_agent _fake_backend _store_checks _checks _machine _replay"


def __getattr__(name: str) -> Any:
    problems = []
    for part in () if name.startswith("_") else _MODULES.split():
        try:
            module = importlib.import_module(f"{__name__}.{part}")
        except Exception as error:
            problems.append(f"{part}: {error!r}")
        else:
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"{name} {problems}")
