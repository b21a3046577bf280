"""What `run` was asked to do, checked before anything starts."""

from __future__ import annotations

import argparse
import os
import shutil

import attrs

from .._backends.select import BACKENDS, PROGRAMS, select_backend
from .._conversation.backend import Backend
from .._conversation.options import Options, TurnOptions, parse_options, parse_text
from .._values.bounds import Timeouts


@attrs.frozen
class Job:
    """One prompt for one backend."""

    backend: Backend | None
    """None if none was named and none is installed."""
    chosen_because: str | None
    prompt: str
    options: TurnOptions
    timeout: float
    json: bool

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Job:
        """Raises ValueError, with a message for the user."""
        if arguments.cwd is not None and not os.path.isdir(arguments.cwd):
            raise ValueError(f"--cwd: {arguments.cwd!r} is not a directory")
        options = TurnOptions(
            access=arguments.access,
            cwd=arguments.cwd,
            model=arguments.model,
            resume=arguments.resume,
            timeouts=Timeouts(total=arguments.timeout),
        )
        parse_options(options, TurnOptions)
        backend, because = _choose_backend(arguments.backend)
        prompt = parse_text(
            "PROMPT", _read_stdin() if arguments.prompt == "-" else arguments.prompt
        )
        return cls(backend, because, prompt, options, arguments.timeout, arguments.json)


def _choose_backend(named: str | None) -> tuple[Backend | None, str | None]:
    if named is not None:
        options = Options(model=os.environ.get("ORCA_BACKEND_MODEL", "").strip() or None)
        return BACKENDS[named](**options), None
    if os.environ.get("ORCA_BACKEND", "").strip():
        return select_backend(), "named by ORCA_BACKEND"
    for name, program in PROGRAMS.items():
        if shutil.which(program.executable):
            return select_backend(name), "the first one installed; --backend picks another"
    return None, None


def _read_stdin() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read stdin: {error.strerror}") from None
    if "\0" in text:
        raise ValueError("stdin holds a NUL character, so it is not text; save it as UTF-8")
    return text
