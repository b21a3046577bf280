"""Furnishes a scripted home as a user of Pi would, and reads a run's events."""

import json
import shutil

from orca_trio import Notice, ToolResult
from tests.agents.helpers import put


def extension(body):
    return f"export default function (pi) {{ {body} }}"


def with_settings(model, **settings):
    """Options for a run whose user has these settings too, in a folder of Pi's own choosing."""
    folder = model.home / "settings"
    shutil.copytree(model.home / ".pi/agent", folder)
    put(
        folder / "settings.json", {**json.loads((folder / "settings.json").read_text()), **settings}
    )
    return {"env": {"PI_CODING_AGENT_DIR": str(folder)}}


def outputs(events):
    return [event.output for event in events if isinstance(event, ToolResult)]


def notices(events):
    return [event.message for event in events if isinstance(event, Notice)]
