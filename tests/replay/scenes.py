"""What the committed transcripts act out. tests/agents/test_recording.py records them."""

from pathlib import Path

import attrs

import orca_trio
from orca_trio.testing import Answer, Cut, Delegate, HttpError, Say, Shell, Think, WriteFile
from tests.support import collect

BACKENDS = ("claude", "codex", "opencode", "pi", "acp")


@attrs.frozen
class Review:
    approved: bool
    reasons: list[str]


SHELL = "Think, run a command and answer."
EDIT = "Write the notes."
SUBAGENT = "Have a helper look."
RETRY = "Answer over a bad line."
API_ERROR = "Ask for too much."
SCHEMA = "Review the change."
_SUBTASK = "Look around for me."
PROMPTS = (SHELL, EDIT, SUBAGENT, RETRY, API_ERROR, SCHEMA)


def transcript(name):
    return Path(__file__).with_name("transcripts") / f"{name}.json"


def backend(name, **options):
    command = {"command": ["opencode", "acp"]} if name == "acp" else {}
    return getattr(orca_trio, name)(**command, **options)


def teach(model):
    model.when(SHELL, Think("Let me see."), Shell("echo orca; pwd"), Say("naïve 🐋 ", repeat=3))
    model.when(EDIT, WriteFile(model.workdir / "notes.txt", "pods\n"), Say("written"))
    model.when(SUBAGENT, Delegate(_SUBTASK), Say("outer answer"))
    model.when(_SUBTASK, Shell("echo inner"), Say("inner answer"))
    model.when(RETRY, Cut("half", times=1), Say("whole"))
    model.when(API_ERROR, HttpError(400))
    model.when(SCHEMA, Answer({"approved": True, "reasons": ["small"]}))


async def play(agent, prompt):
    return await collect(agent, prompt, schema=Review if prompt == SCHEMA else None)
