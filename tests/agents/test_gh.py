"""The real `gh`, against a stand-in for GitHub's API on a socket of the test's own."""

import http.server
import json
import os
import re
import socketserver
import subprocess
import tempfile
import threading

import pytest

from orca_trio import CommandFailed, Issue, Ok, PullRequest, gh, or_throw
from tests.workspace.repositories import error_of

pytestmark = pytest.mark.agents

SITE = "http://github.localhost/acme/app"
BODY = "--web @file $(é)\n\n" + "long " * 50_000


class Api(socketserver.ThreadingUnixStreamServer):
    """Just enough GraphQL: each operation is answered by the method of its name."""

    def __init__(self, path):
        super().__init__(path, Handler)
        self.pulls, self.created, self.comments = [], [], []
        self.refusal = None
        self.loses_answers = False

    def add_pull(self, head, base="main", owner="acme"):
        number = len(self.pulls) + 1
        self.pulls.append(
            {
                "id": f"PR_{number}",
                "number": number,
                "url": f"{SITE}/pull/{number}",
                "state": "OPEN",
                "headRefName": head,
                "baseRefName": base,
                "isCrossRepository": owner != "acme",
                "headRepositoryOwner": {"login": owner},
            }
        )
        return self.pulls[-1]

    def RepositoryInfo(self, _):
        names = {"id": "R", "name": "app", "owner": {"login": "acme"}}
        details = {"defaultBranchRef": {"name": "main"}, "viewerPermission": "WRITE"}
        return {"data": {"repository": names | details}}

    def PullRequestList(self, variables):
        head = variables.get("headBranch") or variables["headRefName"]
        nodes = [
            pull
            for pull in self.pulls
            if pull["headRefName"] == head
            and variables.get("baseBranch") in (None, pull["baseRefName"])
        ]
        return {"data": {"repository": {"pullRequests": {"nodes": nodes}}}}

    PullRequestForBranch = PullRequestList

    def PullRequestCreate(self, variables):
        if self.refusal:
            return {"errors": [{"message": self.refusal}]}
        given = variables["input"]
        self.created.append(given)
        pull = self.add_pull(given["headRefName"], given["baseRefName"])
        if self.loses_answers:
            return {"errors": [{"message": "Something went wrong"}]}
        return {"data": {"createPullRequest": {"pullRequest": pull}}}

    def IssueByNumber(self, variables):
        if variables["number"] != 7:
            return {"errors": [{"message": "Could not resolve to an issue"}]}
        issue = {
            "__typename": "Issue",
            "id": "I_7",
            "number": 7,
            "title": "Crash",
            "body": "It fails: é",
            "state": "OPEN",
            "url": f"{SITE}/issues/7",
            "labels": {"nodes": [{"name": "bug"}]},
            "comments": {"nodes": [{"body": body} for body in self.comments]},
        }
        return {"data": {"repository": {"hasIssuesEnabled": True, "issue": issue}}}

    def CommentCreate(self, variables):
        self.comments.append(variables["input"]["body"])
        node = {"url": f"{SITE}/issues/7#issuecomment-1"}
        return {"data": {"addComment": {"commentEdge": {"node": node}}}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "token placeholder-token":
            self.send_error(401)
            return
        operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        answer = getattr(self.server, operation)(request.get("variables"))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository on the branch `fix`, in an environment made from nothing."""
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in {
        "HOME": str(tmp_path),
        "GH_CONFIG_DIR": str(tmp_path),
        "GH_HOST": "github.localhost",
        "GH_TOKEN": "placeholder-token",
        "GH_TELEMETRY": "false",
        "DO_NOT_TRACK": "1",
        "GIT_CONFIG_NOSYSTEM": "1",
        # Left in place, these would put colour codes in the JSON.
        "GH_FORCE_TTY": "1",
        "CLICOLOR_FORCE": "1",
    }.items():
        monkeypatch.setenv(name, value)
    subprocess.run(["git", "init", "-q", "--initial-branch=fix", tmp_path / "app"], check=True)
    monkeypatch.chdir(tmp_path / "app")
    subprocess.run(["git", "remote", "add", "origin", f"{SITE}.git"], check=True)


@pytest.fixture
def api(checkout, tmp_path):
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder, Api(f"{folder}/api") as server:
        (tmp_path / "config.yml").write_text(f'version: "1"\nhttp_unix_socket: {folder}/api\n')
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def test_creating_a_pull_request_twice_makes_one(api):
    first = await gh().create_pull_request("--fill é", BODY, draft=True)
    second = await gh().create_pull_request("Another title")
    assert first == Ok(PullRequest(1, f"{SITE}/pull/1", created=True))
    assert second == Ok(PullRequest(1, f"{SITE}/pull/1", created=False))
    [sent] = api.created
    assert (sent["title"], sent["body"], sent["draft"]) == ("--fill é", BODY, True)
    assert (sent["headRefName"], sent["baseRefName"]) == ("fix", "main")


async def test_a_fork_or_another_base_is_another_pull_request(api):
    api.add_pull("topic", "release", owner="stranger")
    api.add_pull("topic", "main")
    tool = gh(repo="acme/app")
    ours = or_throw(await tool.create_pull_request("Title", head="topic", base="release"))
    theirs = or_throw(await tool.create_pull_request("Title", head="stranger:topic"))
    assert (ours.number, ours.created, theirs.number, theirs.created) == (3, True, 1, False)


async def test_a_lost_answer_still_finds_the_pull_request(api):
    api.loses_answers = True
    assert or_throw(await gh().create_pull_request("Title")).number == 1


async def test_a_refusal_is_an_error_without_the_token(api):
    api.refusal = "No commits between main and fix for placeholder-token"
    error = error_of(await gh().create_pull_request("Title"), CommandFailed)
    assert "No commits between main and fix for <GH_TOKEN>" in error.stderr


async def test_commenting_on_an_issue_and_reading_it(api):
    assert await gh().comment(7, BODY) == Ok(f"{SITE}/issues/7#issuecomment-1")
    expected = Issue(7, "Crash", "It fails: é", "open", f"{SITE}/issues/7", ("bug",), (BODY,))
    assert await gh().read_issue(7) == Ok(expected)
    assert "Could not resolve" in error_of(await gh().read_issue(8), CommandFailed).stderr


async def test_no_login_is_an_error_and_not_a_prompt(api, monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    assert "gh auth login" in error_of(await gh().read_issue(7), CommandFailed).stderr
