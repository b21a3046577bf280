"""Jobs to run in a test, and their histories as the command line gives them."""

import json
import os
import time

from orca_trio import BackendFailed, ToolCall, ToolResult, flow
from orca_trio._cli import jobs_json, jobs_text
from orca_trio._display.text import plain
from orca_trio._flows.history.folders import all_job_folders
from orca_trio._flows.history.tree import read_history, summary_of

CRASH = BackendFailed("fake", "it fell over", "crashed")


def job(place, name="nightly", **options):
    return flow(job=name, cwd=place, **options)


def ran(command, output="", *, failed=False):
    """The events of a command, without running one."""
    call = ToolCall(os.urandom(4).hex(), "Bash", {}, kind="shell", command=command)
    return [call, ToolResult(call.id, output, failed)]


def the_folder():
    [folder] = all_job_folders()
    return folder


def _read():
    summary = summary_of(folder := the_folder())
    return folder, summary, read_history(folder, summary)


def shown():
    """What `jobs show --json` gives for the only job."""
    return json.loads(jobs_json.history_line(*_read()))


def page(width=None, *, whole=False):
    """The lines of `jobs show`."""
    return [plain(line) for line in jobs_text.report(*_read(), width, whole=whole)]


def outline(piece=None, depth=0):
    """A line for each piece of the tree: its name, its status and its start."""
    lines = []
    for child in (piece or shown())["children"]:
        number = f" #{child['number']}" if child["kind"] == "cycle" else ""
        lines += [f"{'  ' * depth}{child['name']}{number} {child['status']} {child['start']}"]
        lines += outline(child, depth + 1)
    return lines


def on_disk():
    """All that the only job has written, but for its store."""
    folder = the_folder()
    return folder.history.read_text() + folder.summary.read_text()


def eventually(condition):
    """Wait for the writer's thread, which sets no event."""
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found
