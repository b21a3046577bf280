"""`orca-trio doctor`."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import shutil
import sys
from pathlib import Path

import attrs
import trio

from .._backends.selection import PROGRAMS
from .._display.text import BAD, GOOD, NEUTRAL, WARNING, StyledPart, one_line
from .._values.ambient import absolute
from .._values.errors import Err
from .._wire.program import Program
from .._workspace import command
from .logins import ask_aside, examine_login
from .output import show
from .sandbox_report import examine_sandbox

PROBE_SECONDS = 10.0
_VERSION = re.compile(r"\b\d{1,9}\.\d{1,9}\.\d{1,9}\b")


@attrs.frozen
class _Diagnosis:
    mark: StyledPart
    summary: str
    detail: str
    login: tuple[StyledPart, str] | None = None


def own_version() -> str:
    """The line that `--version` prints."""
    return f"orca-trio {importlib.metadata.version('orca-trio')}"


async def doctor() -> int:
    """1 if a CLI is installed but does not work. A missing CLI, login or sandbox is no fault."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    await show(f"{own_version()}, Python {platform.python_version()}, {system}\n")
    if sys.platform == "win32":
        await show(BAD, " Agents run on Linux and macOS only. On Windows, use WSL.")
        return 1
    diagnoses = await _examine_all()
    for name in PROGRAMS:
        found = diagnoses[name]
        await show(found.mark, f" {name:<9}{found.summary}\n{'':<11}{found.detail}")
        if found.login is not None:
            mark, text = found.login
            await show(mark, f" {'':<9}login: {text}")
    await show()
    for mark, text in await examine_sandbox(PROBE_SECONDS):
        await show(mark, f" {'sandbox':<9}{text}")
    await show(
        "\nA login that is found may have expired. `orca-trio demo --backend NAME` needs none."
    )
    return int(any(found.mark == BAD for found in diagnoses.values()))


async def _examine_all() -> dict[str, _Diagnosis]:
    diagnoses = {}

    async def record(name: str) -> None:
        diagnoses[name] = await _examine(PROGRAMS[name])

    async with trio.open_nursery() as nursery:
        for name in PROGRAMS:
            nursery.start_soon(record, name)
    return diagnoses


async def _examine(program: Program) -> _Diagnosis:
    path = shutil.which(program.executable)
    if path is None:
        return _Diagnosis(NEUTRAL, "not found", f"install: {program.install_command}")
    path = str(absolute(Path(path)))  # `PATH` may have a relative entry, and it is run elsewhere
    diagnosis = await _examine_version(program, path)
    if diagnosis.mark == BAD:
        return diagnosis
    login = NEUTRAL, f"unknown, as there was no answer in {PROBE_SECONDS:g} s"
    with trio.move_on_after(PROBE_SECONDS):
        login = await examine_login(program.tag, path)
    return attrs.evolve(diagnosis, login=login)


async def _examine_version(program: Program, path: str) -> _Diagnosis:
    with trio.move_on_after(PROBE_SECONDS):
        probed = await ask_aside(program.tag, [path, "--version"])
        if isinstance(probed, Err):  # a version manager may keep the CLI in the folders set aside
            probed = await command().run([path, "--version"], max_output=4096)
        if isinstance(probed, Err):
            return _broken(program, str(probed.err_value))
        if found := _VERSION.search(f"{probed.ok_value.stdout}\n{probed.ok_value.stderr}"):
            return _compare(program, found[0], one_line(path))
        return _broken(program, f"`{path} --version` printed no version")
    return _broken(program, f"`{path} --version` did not answer in {PROBE_SECONDS:g} s")


def _broken(program: Program, problem: str) -> _Diagnosis:
    return _Diagnosis(BAD, one_line(problem, 400), f"reinstall: {program.install_command}")


def _compare(program: Program, version: str, path: str) -> _Diagnosis:
    tested = program.tested_version or version
    if _numbers(version) < _numbers(tested):
        advice = f"{path}; upgrade: {program.install_command}"
        return _Diagnosis(WARNING, f"{version}, older than the tested {tested}", advice)
    if version == tested:
        return _Diagnosis(GOOD, f"{version}, the tested version", path)
    return _Diagnosis(GOOD, f"{version}, newer than the tested {tested}", path)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
