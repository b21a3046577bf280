"""`orca-trio jobs`, `jobs show` and `jobs forget`."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from .._display.streams import is_terminal, shows_styles
from .._display.text import StyledText, harmless, plain
from .._flows.history.entries import JobSummary
from .._flows.history.folders import JobFolder, all_job_folders
from .._flows.history.tree import read_history, summary_of
from .._flows.jobs import forget_job
from .._tasks import in_thread
from .._values.ambient import absolute
from .._values.errors import OrcaError
from .._workspace.ownership import WorktreeNoteFile, checkouts_of
from .._workspace.survey import root_around
from . import jobs_json, jobs_text
from .output import emit, show, tell


class NoSuchJob(Exception):
    """The arguments do not name a job, or name several where one is needed."""


def add_jobs_arguments(listing: argparse.ArgumentParser) -> None:
    """An option may stand before or after `show` or `forget`."""
    actions = listing.add_subparsers(dest="action", metavar="ACTION", help="default: list them")
    showing = actions.add_parser("show", help="show a job's stages, cycles and runs")
    forgetting = actions.add_parser("forget", help="remove a job's saved results and its history")
    for parser in (showing, forgetting):
        parser.add_argument("name", metavar="NAME", help="as given to flow(job=...), or as listed")
    showing.add_argument("--all", action="store_true", help="leave out no step of any run")
    for parser in (listing, showing, forgetting):
        parser.add_argument(
            "--repo", metavar="DIR", default=argparse.SUPPRESS, help="only in this repository"
        )
        parser.set_defaults(parser=parser)
    for parser in (listing, showing):
        parser.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="a JSON line for each job",
        )
    listing.set_defaults(repo=None, json=False)


async def jobs(arguments: argparse.Namespace) -> int:
    """The exit code, which does not depend on how any job went."""
    work = {None: _list, "show": _show, "forget": _forget}[arguments.action]
    try:
        await work(arguments)
    except (NoSuchJob, OrcaError) as problem:
        await tell(f"orca-trio: {problem}")
        return 1
    return 0


async def _list(arguments: argparse.Namespace) -> None:
    found = await in_thread(lambda: _newest_first(_jobs_in(arguments.repo)))
    if arguments.json:
        await emit(b"".join(jobs_json.summary_line(*job) for job in found))
    elif found:
        await show(await in_thread(lambda: _as_text(jobs_text.table(found, _width()))))
    else:
        await tell("There are no jobs here. A program makes one with flow(job=NAME).")


async def _show(arguments: argparse.Namespace) -> None:
    def describe(folder: JobFolder) -> bytes | str:
        summary = summary_of(folder)
        history = read_history(folder, summary)
        checkouts = checkouts_of(WorktreeNoteFile(folder.worktrees))
        if arguments.json:
            return jobs_json.history_line(folder, summary, history, checkouts)
        lines = jobs_text.report(folder, summary, history, _width(), checkouts, whole=arguments.all)
        return _as_text(lines)

    found = await in_thread(lambda: _newest_first(_named(arguments.name, arguments.repo)))
    for place, (folder, _) in enumerate(reversed(found)):
        output = await in_thread(describe, folder, abandon_on_cancel=True)
        await (emit(output) if isinstance(output, bytes) else show("\n" if place else "", output))
    if len(found) > 1 and not arguments.json:
        lines = await in_thread(lambda: _as_text(jobs_text.table(found, _width())))
        await show(f"\n{len(found)} repositories have this job; --repo DIR shows one.\n\n", lines)


async def _forget(arguments: argparse.Namespace) -> None:
    folder = await in_thread(_only_one, arguments.name, arguments.repo)
    checkouts, branches = await forget_job(folder)
    await show(harmless(f"Forgot {folder.name!r} in {folder.repository}."))
    for heading, kept in (
        ("These checkouts stay, as they hold unsaved work:", checkouts),
        ("These branches stay:", branches),
    ):
        if kept:
            await show("\n".join([heading, *(f"  {harmless(str(each))}" for each in kept)]))


def _jobs_in(repo: str | None) -> list[JobFolder]:
    folders = all_job_folders()
    return folders if repo is None else _belonging_to(Path(repo), folders)


def _belonging_to(directory: Path, folders: list[JobFolder]) -> list[JobFolder]:
    """A repository that has been deleted can still be named."""
    real = Path(os.path.realpath(absolute(directory)))
    exactly = [folder for folder in folders if folder.repository == real]
    root = root_around(real) if real.is_dir() else None
    return exactly or [folder for folder in folders if folder.repository == root]


def _named(name: str, repo: str | None) -> list[JobFolder]:
    """The current repository's job of that name, or else those of all others."""
    folders = _jobs_in(repo)
    found = [folder for folder in folders if folder.name == name]
    found = found or [folder for folder in folders if jobs_text.listed_name(folder.name) == name]
    if not found:
        where = "" if repo is None else f" in {repo}"
        raise NoSuchJob(f"there is no job {name!r}{where}; `orca-trio jobs` lists them")
    return _belonging_to(Path(), found) or found


def _only_one(name: str, repo: str | None) -> JobFolder:
    found = _named(name, repo)
    # Otherwise, forgetting twice in one repository would go on to the job of another.
    here = root_around(absolute(Path()))
    if len(found) == 1 and (repo is not None or here is None or _belonging_to(Path(), found)):
        return found[0]
    options = sorted(f"  --repo {shlex.quote(str(folder.repository))}" for folder in found)
    raise NoSuchJob("\n".join([f"the job {name!r} is not here; say which to forget:", *options]))


def _newest_first(folders: Iterable[JobFolder]) -> list[tuple[JobFolder, JobSummary]]:
    found = [(folder, summary_of(folder)) for folder in folders]
    return sorted(found, key=lambda job: job[1].began, reverse=True)


def _width() -> int | None:
    """None where lines may have any length."""
    return (os.get_terminal_size(1).columns or None) if is_terminal(sys.stdout) else None


def _as_text(lines: Iterable[StyledText]) -> str:
    if not shows_styles(sys.stdout):
        return "\n".join(map(plain, lines))
    from .._display.view import in_color

    return "\n".join(map(in_color, lines))
