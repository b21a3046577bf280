"""The command line and environment of `opencode serve`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._conversation.options import RunOptions
from ..._values.errors import UnsupportedFeature
from ..._wire.decoding import listed
from ..._wire.http import LOOPBACK

ARGS = ("serve", "--hostname", LOOPBACK, "--port", "0")
USERNAME = "opencode"
_INLINE_CONFIG = "OPENCODE_CONFIG_CONTENT"


def environment(options: RunOptions, password: str) -> dict[str, str]:
    """What to lay over the run's environment."""
    return {
        "OPENCODE_SERVER_USERNAME": USERNAME,
        "OPENCODE_SERVER_PASSWORD": password,
        **_without_proxy_on_loopback(options.environ),
        **_inline_config(options),
    }


def _inline_config(options: RunOptions) -> dict[str, str]:
    config = _users_inline_config(options.environ)
    if config is None and options.approvals:
        reason = f"it needs a plugin added to {_INLINE_CONFIG}, which must be plain JSON for that"
        raise UnsupportedFeature("on_approval", reason)
    if config is None:
        return {}
    # Refusing one request also refuses those beside it, which would otherwise end the turn.
    config["experimental"] = {"continue_loop_on_deny": True, **config.get("experimental", {})}
    # A plugin makes OpenCode wait for an npm install, which stalls a new home that is offline.
    if not options.approvals:
        return {_INLINE_CONFIG: json.dumps(config)}
    plugin = Path(__file__).with_name("approvals.mjs").as_uri()
    config["plugin"] = [*listed(config.get("plugin")), plugin]
    return {_INLINE_CONFIG: json.dumps(config), "ORCA_TRIO_APPROVALS": "1"}


def _users_inline_config(environ: Mapping[str, str]) -> dict[str, Any] | None:
    """None for what only OpenCode can read, or can best say what is wrong with."""
    try:
        config = json.loads(environ.get(_INLINE_CONFIG) or "{}")
    except ValueError:
        return None
    readable = isinstance(config, dict) and isinstance(config.get("experimental", {}), dict)
    return config if readable else None


def _without_proxy_on_loopback(environ: Mapping[str, str]) -> dict[str, str]:
    # OpenCode would send its calls of Python tools, and their token, to the proxy.
    if not (environ.get("http_proxy") or environ.get("HTTP_PROXY")):
        return {}
    exempt = environ.get("no_proxy") or environ.get("NO_PROXY")
    if exempt == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}" if exempt else LOOPBACK)
