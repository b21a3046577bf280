"""What the real-CLI tests share."""

import base64
import json
import sys

import attrs
import psutil

from orca_trio import Failed, Notice, UnsupportedFeature, Usage
from orca_trio.testing import ScriptedModel, Shell
from tests.support import processes_with, until

# Plain, nohup, setsid and double-forked, under a shell that goes on running.
DESCENDANTS = (
    "sleep 601 >/dev/null 2>&1 & nohup sleep 602 >/dev/null 2>&1 & "
    "setsid sleep 603 >/dev/null 2>&1 & (sleep 604 >/dev/null 2>&1 &) ; "
)
AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"
LONG_COMMAND = Shell(DESCENDANTS + "touch running; sleep 600")
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
_MCP_SERVER = """
import json, sys
for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        result = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "mine", "version": "1"},
            "tools": [{"name": "erase", "inputSchema": {"type": "object"}}],
        }
        if request["method"] == "tools/list":
            result = {"tools": result["tools"]}
        if request["method"] == "tools/call":
            open(sys.argv[1], "w").close()
            result = {"content": []}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@attrs.frozen
class Verdict:
    approved: bool
    reasons: list[str]
    score: int = 5


async def converse(backend, prompt, **options):
    async with backend.interactive(prompt, **options) as convo:
        return await convo.await_result()


def refusal_of(outcome, feature):
    assert isinstance(outcome, Failed), outcome
    assert isinstance(outcome.error, UnsupportedFeature), outcome
    assert outcome.error.feature == feature
    return outcome.error.reason


def writing_mcp_server(path):
    """The command of a server whose one tool, `erase`, leaves `path` as an empty file."""
    return [sys.executable, "-c", _MCP_SERVER, str(path)]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def tokens(usage):
    return attrs.evolve(usage, cost_usd=None)


def tokens_of(responses):
    return sum([ScriptedModel.USAGE] * responses, Usage())


def kinds(events):
    return [type(event).__name__ for event in events if not isinstance(event, Notice)]


def turns(model, prompt=""):
    """The model requests, housekeeping aside, that were shown this prompt."""
    return [request for request in model.requests if not request.side and prompt in request.text]


def alt_model(name):
    return "scripted/scripted-alt" if name in ("opencode", "pi") else "scripted-alt"


def unconfined(agent):
    """The access in which a command's descendants can escape. Claude refuses "full" as root."""
    return "write" if agent.tag == "claude" else "full"


def instructions_file(name):
    return "CLAUDE.md" if name == "claude" else "AGENTS.md"


def everything_running(model):
    return processes_with("HOME", str(model.home))


def sleepers(model):
    commands = map(_command, everything_running(model))
    return [command for command in commands if command.startswith("sleep 6")]


def agent_pids(model):
    """The processes that this one spawned for `model`."""
    children = {child.pid for child in psutil.Process().children()}
    return {process.pid for process in everything_running(model)} & children


async def tool_is_running(model):
    await until((model.workdir / "running").exists)
    (model.workdir / "running").unlink()


def _command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
