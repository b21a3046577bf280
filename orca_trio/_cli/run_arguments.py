"""The arguments of `orca-trio run`, checked before anything starts."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._backends.selection import BACKENDS, PROGRAMS, select_backend
from .._conversation.backend import Backend
from .._conversation.options import Limits, Timeouts, TurnOptions, parse_options, parse_text
from .._conversation.recovery import fallback
from .._values.sandbox import Sandbox
from . import files, stdin


@attrs.frozen(kw_only=True)
class RunArguments:
    """One prompt, for one backend or a chain of them."""

    backend: Backend | None
    """None if none was named and none is installed."""
    choice: str | None
    """Which backend or model is used and why, if the arguments do not make that plain."""
    is_chain: bool
    prompt: str
    schema: Mapping[str, Any] | None
    options: TurnOptions
    cost_budget: float | None
    timeout: float
    json: bool

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> RunArguments:
        """Raises ValueError, with a message for the user."""
        options = _options(arguments)
        schema = None if arguments.schema is None else files.read_schema(arguments.schema)
        named = arguments.backend or []
        if is_chain := len(named) > 1:
            # A model's name means nothing to another CLI, so it cannot be an option of the run.
            backend, choice = _chain(named, options.pop("model"))
        else:
            _check_one_model(named, arguments.model)
            backend, choice = _choose_backend(named[0] if named else None)
        return cls(
            backend=backend,
            choice=choice,
            is_chain=is_chain,
            prompt=_prompt(arguments),  # last, so that no other mistake has to wait for stdin
            schema=schema,
            options=options,
            cost_budget=arguments.cost_budget,
            timeout=arguments.timeout,
            json=arguments.json,
        )


def _options(arguments: argparse.Namespace) -> TurnOptions:
    if arguments.cwd is not None and not os.path.isdir(arguments.cwd):
        raise ValueError(f"--cwd: {arguments.cwd!r} is not a directory")
    options = TurnOptions(
        access=arguments.access,
        sandbox=_sandbox(arguments),
        trust_project=arguments.trust_project,
        cwd=arguments.cwd,
        model=arguments.model,
        system_prompt=arguments.system_prompt,
        resume=arguments.resume,
        timeouts=Timeouts(total=arguments.timeout),
        limits=Limits(requests=arguments.max_requests),
    )
    if arguments.mcp_config is not None:
        options["mcp_servers"] = files.read_mcp_servers(arguments.mcp_config)
    parse_options(options, TurnOptions)
    return options


def _prompt(arguments: argparse.Namespace) -> str:
    if arguments.prompt == "-":
        return parse_text("PROMPT", stdin.read_prompt())
    prompt = parse_text("PROMPT", arguments.prompt)
    piped = stdin.read_piped(arguments.timeout).removesuffix("\n")
    return f"{prompt}\n\n<stdin>\n{piped}\n</stdin>" if piped.strip() else prompt


def _sandbox(arguments: argparse.Namespace) -> Sandbox | bool | None:
    if not arguments.write:
        return False if arguments.no_sandbox else None
    if arguments.access == "read-only":
        raise ValueError("--write contradicts --access read-only; leave one out")
    if arguments.no_sandbox or arguments.access == "full":
        lifted_by = "--no-sandbox" if arguments.no_sandbox else "--access full"
        raise ValueError(f"--write widens the sandbox, but {lifted_by} lifts it; leave one out")
    return Sandbox(write=[_path_to_write(typed) for typed in arguments.write])


def _path_to_write(typed: str) -> str:
    # A shell leaves the tilde of `--write=~/notes` alone.
    if not os.path.exists(path := os.path.expanduser(typed)):
        raise ValueError(f"--write: {typed!r} does not exist; create it first")
    return os.path.realpath(path)  # from here, whereas a `Sandbox` would start at `--cwd`


def _chain(named: Sequence[str], model: str | None) -> tuple[Backend | None, str | None]:
    _check_one_model(named, model)
    first, *others = named
    model = None if ":" in first else model or _model_in_environment()
    advice = f"the model {model} is for {first} alone; name another's as --backend NAME:MODEL"
    return fallback(_backend(first, model), *map(_backend, others)), advice if model else None


def _check_one_model(named: Sequence[str], model: str | None) -> None:
    if model is not None and named and ":" in named[0]:
        raise ValueError(f"--model contradicts --backend {named[0]}; leave one model out")


def _choose_backend(named: str | None) -> tuple[Backend | None, str | None]:
    if named is not None:
        return _backend(named, _model_in_environment()), None
    if os.environ.get("ORCA_BACKEND", "").strip():
        backend = select_backend()
        return backend, f"using {backend.tag} (named by ORCA_BACKEND)"
    for name, program in PROGRAMS.items():
        if shutil.which(program.executable):
            because = "the first one installed; --backend picks another"
            return select_backend(name), f"using {name} ({because})"
    return None, None


def _backend(named: str, default_model: str | None = None) -> Backend:
    """From `NAME` or `NAME:MODEL`."""
    name, has_model, model = named.partition(":")
    if name not in BACKENDS:
        raise ValueError(f"--backend: invalid choice: {name!r} (choose from {', '.join(BACKENDS)})")
    return BACKENDS[name](model=model if has_model else default_model)


def _model_in_environment() -> str | None:
    return os.environ.get("ORCA_BACKEND_MODEL", "").strip() or None
