"""The settings that decide which variables a thread's commands get."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...adapter import Bounds, dig, listed, mapping, string, write_private
from .errors import LOG_FILTER, LOG_VARIABLE
from .placeholders import common_temp
from .settings import codex_home

_POLICY = "shell_environment_policy"
_ASSIGNMENT = re.compile(r"^\s*(?:export\s+)?([\w.]+)\s*=(.*)$", re.MULTILINE)
_PROXY_VARIABLES = [
    *(f"{name}_PROXY" for name in ("ALL", "FTP", "WS", "WSS", "PIP", "NPM_CONFIG")),
    *(
        f"{program}{scheme}_PROXY"
        for program in ("", "NPM_CONFIG_", "YARN_", "BUNDLE_", "DOCKER_")
        for scheme in ("HTTP", "HTTPS")
    ),
]


def for_the_server(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that we give Codex itself, and that its commands are not to get."""
    ours = {} if LOG_VARIABLE in environ else {LOG_VARIABLE: LOG_FILTER}
    if (temp := common_temp()) and temp != (environ.get("TMPDIR") or "/tmp"):
        ours["TMPDIR"] = temp  # its edits sign the registry of placeholders there
    return ours


def displaced(config: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """The run's variables that commands would inherit, had Codex not been given others."""
    names = for_the_server(environ).keys() - mapping(dig(config, _POLICY, "set")).keys()
    return {name: environ[name] for name in names if name in environ}


def config_that_sets(
    config: Mapping[str, Any], variables: Mapping[str, str], excluding: Mapping[str, Any]
) -> dict[str, Any]:
    """Add to `excluding` what gives commands these variables, and keeps the user's own."""
    ours = {**excluding, **{f"{_POLICY}.set.{name}": value for name, value in variables.items()}}
    # Codex applies a list of what to include last, even to the variables that it has just set.
    if only := listed(dig(config, _POLICY, "include_only")):
        ours[f"{_POLICY}.include_only"] = [*only, *variables]
    elif "include" in mapping(dig(config, _POLICY, "filters")).values():
        # In the one table: overrides apply in no set order, so it could replace dotted keys.
        ours[f"{_POLICY}.filters"] = ours[f"{_POLICY}.filters"] | dict.fromkeys(
            variables, "include"
        )
    return ours


def config_that_withholds(
    config: Mapping[str, Any], bounds: Bounds, environ: Mapping[str, str]
) -> dict[str, Any]:
    """Keep secrets from commands, wherever Codex would get them. This blocks."""
    provider_keys = {
        string(dig(provider, "env_key"))
        for provider in mapping(config.get("model_providers")).values()
    }
    withheld = bounds.withheld({**_dotenv(environ), **environ})
    names = {*withheld, *provider_keys.difference(bounds.pass_env, [""]), *for_the_server(environ)}
    configured = {
        name: string(value) for name, value in mapping(dig(config, _POLICY, "set")).items()
    }
    return {
        # Each of these would run the user's profile, which may export what was just taken out.
        "allow_login_shell": False,
        "features.shell_snapshot": False,
        "features.shell_snapshot_v2": False,
        f"{_POLICY}.experimental_use_profile": False,
        **{f"{_POLICY}.set.{name}": "" for name in bounds.withheld(configured)},
        **config_that_excludes(config, sorted(names)),
    }


def config_that_excludes(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Keep these variables of Codex's own from commands, along with those that the user names."""
    if not (filters := mapping(dig(config, _POLICY, "filters"))):
        return {f"{_POLICY}.exclude": [*listed(dig(config, _POLICY, "exclude")), *names]}
    # Codex refuses two filters that differ only in case.
    spelling = {name.upper(): name for name in (*names, *filters)}
    excluded = dict.fromkeys((spelling[name.upper()] for name in names), "exclude")
    return {f"{_POLICY}.filters": {**filters, **excluded}}


def prepare_shell(folder: Path, bounds: Bounds, *, drop_proxy: bool) -> dict[str, str]:
    """Write the file that bash and zsh start with, and give the variables for it. This blocks.

    Args:
        folder: One that commands can read and cannot change.
        bounds: The run's.
        drop_proxy: Codex kills a command at its first request to a proxy that allows no host, be it
            only pip's check for a new version. Without the variables, such a request merely fails.
    """
    proxies = [*_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES)] if drop_proxy else []
    script, temp = f"unset BASH_ENV ZDOTDIR {' '.join(proxies)}\n", bounds.temp
    # The sandbox starts with the common temp folder, for its registry of placeholders, and the
    # shell then takes the run's. A read-only run shares no writable folder.
    if temp and not bounds.read_only and _shell_reads_our_file():
        script += f"export TMPDIR={shlex.quote(temp)}\n"
        temp = common_temp() or temp
    return {
        "BASH_ENV": write_private(folder / ".zshenv", script),
        "ZDOTDIR": str(folder),
        "SHLVL": "1",  # the outermost bash reads ~/.bashrc if its input is a socket, as it is here
        **({"TMPDIR": temp} if temp else {}),
    }


def _shell_reads_our_file() -> bool:
    """Codex takes the account's shell if it knows that kind, and otherwise bash or zsh."""
    import pwd  # Windows lacks it

    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_shell).stem not in ("sh", "pwsh", "powershell")
    return True


def _dotenv(environ: Mapping[str, str]) -> dict[str, str]:
    """What Codex adds to its own environment as it starts."""
    with suppress(OSError):
        text = (codex_home(environ) / ".env").read_text(errors="replace")
        return dict(_ASSIGNMENT.findall(text))
    return {}
