"""The manual's issue service as a process, with the real `gh` and Claude Code on stand-ins."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest
import trio

from orca_trio.testing import Say, Shell
from tests.agents.test_gh import api, checkout  # noqa: F401
from tests.serving.support import SECRET, signed, statuses, summaries
from tests.support import until
from tests.workspace.repositories import sh, write_script

pytestmark = [pytest.mark.agents, pytest.mark.claude]

PAGE = Path(__file__).parents[2] / "docs/serving.md"
[SERVICE] = re.findall(r"```py\n(.*?)```", PAGE.read_text(), flags=re.DOTALL)
TITLE = "--upload-pack=x $(touch injected) ../crash"


def labelled(number, sender="ada", label="agent", repo="acme/app", title=TITLE):
    return {
        "action": "labeled",
        "label": {"name": label},
        "sender": {"login": sender},
        "repository": {"full_name": repo},
        "issue": {"number": number, "title": title, "body": None},
    }


@asynccontextmanager
async def running(script, clone, env, *retried):
    """Gives a function that delivers a payload. The service must stop neatly on SIGTERM."""

    def deliver(key, payload):
        body = json.dumps(payload).encode()
        answer = httpx.post(url, content=body, headers=signed(body, key), trust_env=False)
        assert answer.status_code == 202

    process = await trio.lowlevel.open_process(
        [sys.executable, script, *retried], cwd=clone, env=env, stderr=subprocess.PIPE
    )
    try:
        [url] = re.findall(
            r"http://127\.0\.0\.1:\d+", (await process.stderr.receive_some()).decode()
        )
        yield partial(trio.to_thread.run_sync, deliver)
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stderr.aclose()


async def test_a_labelled_issue_becomes_one_pull_request(api, model, tmp_path, monkeypatch):  # noqa: F811
    assert len(SERVICE.splitlines()) < 55
    remote, clone, script = tmp_path / "remote.git", tmp_path / "clone", tmp_path / "service.py"
    # Its first run fails once the pull request exists.
    script.write_text(re.sub(r"return (await gh.*)", r"\1; return Err('cut short')", SERVICE))
    sh("-c", "user.name=T", "-c", "user.email=t@example.invalid", "commit", "--allow-empty", "-mA")
    sh("clone", "--bare", ".", remote)
    sh("clone", remote, clone)
    sh("config", "user.name", "T", cwd=clone)
    sh("config", "user.email", "t@example.invalid", cwd=clone)
    sh("config", "core.hooksPath", "hooks", cwd=clone)  # where the agent can write one
    write_script(clone / "hooks/pre-push", f"touch {tmp_path}/hooked")
    reach = f"import socket; socket.create_connection(('127.0.0.1', {model.url.split(':')[2]}))"
    model.when(
        TITLE,
        Shell(
            f'env > env.txt; {sys.executable} -c "{reach}" || echo offline > network.txt;'
            f"mkdir -p hooks; echo 'touch {tmp_path}/hooked' > hooks/pre-commit; chmod +x hooks/*"
        ),
        Say("Fixed."),
    )
    model.when("Nothing is wrong", Say("Agreed."))
    env = model.env | {name: value for name, value in os.environ.items() if name.startswith("GH_")}
    env |= {"HOOK_SECRET": SECRET, "REPO": "acme/app", "MAINTAINERS": "ada,bo", "PORT": "0"}
    env["XDG_STATE_HOME"] = str(tmp_path / "state")
    monkeypatch.setenv("XDG_STATE_HOME", env["XDG_STATE_HOME"])

    async with running(script, clone, env) as deliver:
        await deliver("1", labelled(1, sender="stranger"))
        await deliver("2", labelled(2, label="bug"))
        await deliver("3", labelled(3, repo="acme/other"))
        await deliver("4", {"action": "opened"})
        await deliver("5", labelled(7))
        await until(lambda: statuses().get("issues/issue-7") == "failed")
    assert "cut short" in summaries()["issues/issue-7"].error
    script.write_text(SERVICE)
    async with running(script, clone, env, "issues/issue-7") as deliver:
        await deliver("replayed", labelled(7))
        await deliver("6", labelled(8, title="Nothing is wrong"))
        await until(lambda: statuses().get("issues/issue-8") in ("finished", "failed"))
        await until(lambda: statuses()["issues/issue-7"] != "running")
    assert statuses() == {"issues/issue-7": "finished", "issues/issue-8": "failed"}, summaries()
    assert "changed nothing" in summaries()["issues/issue-8"].error
    assert "issue-8" not in sh("branch", cwd=remote)
    [pull] = api.created
    assert (pull["title"], pull["headRefName"]) == ("Fix issue #7", "agent/issue-7")
    assert pull["draft"]
    assert "crash" not in pull["body"] + sh("log", "--all", "--decorate", cwd=remote)
    assert sh("show", "agent/issue-7:network.txt", cwd=remote) == "offline"
    seen = sh("show", "agent/issue-7:env.txt", cwd=remote)
    assert ("PATH=" in seen, SECRET in seen, "placeholder-token" in seen) == (True, False, False)
    assert not (tmp_path / "hooked").exists()
