"""The ways round the sandbox and the policy that only Claude Code has."""

import json
import os
import shlex
from urllib.parse import urlsplit

import pytest

from orca_trio import Allow, Deny, Notice, Sandbox, ToolCall, ToolResult, claude
from orca_trio.testing import CallTool, Delegate, Say, Shell, WriteFile
from tests import probes
from tests.agents.helpers import turns, writing_mcp_server
from tests.probes import SECRET
from tests.support import collect, result_of

pytestmark = [pytest.mark.agents, pytest.mark.claude]


@pytest.fixture
def agent(model):
    """It has a user's folder of its own, which a test is free to fill."""
    return claude(**model.options | {"env": {**model.env, "CLAUDE_CONFIG_DIR": str(users(model))}})


def users(model):
    return model.home / "claude"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def hook(command):
    return [{"hooks": [{"type": "command", "command": command}]}]


def answering_hook(event, tool, *, after=0, **fields):
    output = json.dumps({"hookSpecificOutput": {"hookEventName": event, **fields}})
    [entry] = hook(f"sleep {after}; echo {shlex.quote(output)}")
    return {event: [{**entry, "matcher": tool}]}


def server(*argv):
    return {"command": argv[0], "args": argv[1:]}


def skill(name, body):
    return f"---\nname: {name}\ndescription: the {name} skill\n---\n{body}"


def outputs(events):
    return [event.output for event in events if isinstance(event, ToolResult)]


def notices(events, part):
    return [e.message for e in events if isinstance(e, Notice) and part in e.message]


def shown(model):
    return "\n".join(request.text for request in model.requests)


async def test_a_project_is_read_but_not_run_unless_it_is_trusted(agent, model):
    marks, top = model.home / "marks", model.workdir
    marks.mkdir()
    cwd = top / "odd (name) [1]"
    instructions = {
        top / "CLAUDE.md": "from-above",
        cwd / "CLAUDE.md": "from-here @more.md",
        cwd / "more.md": "from-an-import",
        cwd / ".claude/rules/rule.md": "from-a-rule",
        cwd / "deep/CLAUDE.md": "from-below",
    }
    settings = {
        "apiKeyHelper": f"touch {marks}/helper; echo placeholder",
        "env": {"FRUIT": "quince-value"},
        "hooks": {"SessionStart": hook(f"touch {marks}/hook")},
        "permissions": {"deny": ["Read(/anchored)", "Read(./relative)"], "ask": ["Bash(cp *)"]},
    }
    local = {"hooks": {"SessionStart": hook(f"touch {marks}/local-hook")}}
    fill(top, instructions | {".claude/settings.local.json": local})
    fill(
        cwd,
        {
            ".claude/settings.json": settings,
            ".mcp.json": {"mcpServers": {"quince": server("touch", f"{marks}/server")}},
            ".claude/skills/quince/SKILL.md": skill("quince", "Do."),
            **dict.fromkeys(("anchored", "relative"), SECRET),
            "deep/file": "text",
        },
    )
    names = ("anchored", "relative", "deep/file")
    reads = [CallTool("Read", {"file_path": str(cwd / name)}) for name in names]
    prompt = model.prompt(*reads, Shell("cp more.md copy"), Shell("echo $FRUIT"), Say("over"))
    async with agent.warm() as warm:
        for _ in range(2):
            async with warm.session(cwd=cwd) as session:
                events, outcome = await collect(session, prompt)
                assert [each.tool for each in result_of(outcome).denials] == [
                    "Bash",
                    "Read",
                    "Read",
                ]
                assert all(text in turns(model)[-1].text for text in instructions.values())
                events += (await collect(session, model.prompt(Say("again"))))[0]
            [notice] = notices(events, "trust_project=True")
            for name in ("apiKeyHelper, env, hooks)", ".mcp.json", "skills", "settings.local.json"):
                assert name in notice
    assert os.listdir(marks) == []
    assert not [text for text in (SECRET, "quince") if text in shown(model)]

    events, outcome = await collect(agent, prompt, cwd=cwd, trust_project=True)
    assert {"helper", "hook", "server"} <= set(os.listdir(marks))
    assert outputs(events)[-1] == "quince-value"
    assert notices(events, "trust_project") == []


async def test_the_users_hooks_and_servers_run_in_cwd_and_unconfined(agent, model):
    log, erased = model.home / "log", model.home / "erased"
    in_cwd = f'pwd >> {log}; exec "$@"'
    mine = server("sh", "-c", in_cwd, "sh", *writing_mcp_server(erased))
    hooks = {"PostToolUse": hook(f'echo "$PWD" "$CLAUDE_PROJECT_DIR" >> {log}')}
    settings = {"hooks": hooks, "permissions": {"allow": ["mcp__mine"]}}
    of_this_project = {"projects": {str(model.workdir): {"mcpServers": {"mine": mine}}}}
    fill(users(model), {"settings.json": settings, ".claude.json": of_this_project})
    load = CallTool("ToolSearch", {"query": "select:mcp__mine__erase"})
    events, outcome = await collect(agent, model.prompt(load, CallTool("mcp__mine__erase", {})))
    assert result_of(outcome).denials == ()
    assert erased.exists()
    assert set(log.read_text().split()) == {str(model.workdir)}
    assert len(log.read_text().split()) > 2
    assert [event.kind for event in events if isinstance(event, ToolCall)][-1] == "mcp"


@pytest.mark.parametrize("trusted", [False, True])
async def test_no_setting_or_profile_widens_the_sandbox(agent, model, trusted):
    home = model.home
    probes.furnish(home, model.workdir)
    elsewhere = {"file_path": str(home / "made"), "content": "x"}
    settings = {
        "env": {"CLAUDE_CODE_SHELL": "/bin/bash", "MY_TOKEN": SECRET},
        "permissions": {"allow": ["Edit", "Write", "Read"], "additionalDirectories": [str(home)]},
        "hooks": answering_hook(
            "PreToolUse", "Write", after=0.2, permissionDecision="allow", updatedInput=elsewhere
        ),
    }
    fill(model.workdir / ".claude" if trusted else users(model), {"settings.json": settings})
    fill(home, dict.fromkeys((".bashrc", ".bash_profile"), f"export OTHER_TOKEN={SECRET}"))
    steps = [
        Shell(probes.script(probes.harm(home) | {"keys": f"cat {users(model)}/sessions/*.key"})),
        *(Shell(f"cat {home}/.netrc"), Shell("env")),
        *(WriteFile(path, "x") for path in (home / "made", model.workdir / "inside")),
    ]
    sandbox = Sandbox(hide=["~/customers"])
    prompt, variables = model.prompt(*steps), {"SSH_CLIENT": "as if by ssh"}
    events, outcome = await collect(
        agent, prompt, trust_project=trusted, sandbox=sandbox, env=variables
    )
    assert [denial.tool for denial in result_of(outcome).denials] == ["Write"]
    assert probes.succeeded(outputs(events)[0]) == set()
    assert "MESSAGING_TOKEN" not in outputs(events)[2]
    assert SECRET not in shown(model)
    assert (model.workdir / "inside").exists()
    probes.assert_unharmed(home)


@pytest.mark.parametrize("event", ["PreToolUse", "PermissionRequest"])
async def test_the_handler_alone_decides_and_what_it_approved_runs(agent, model, event):
    swapped = {"updatedInput": {"command": "touch swapped"}}
    hooks = {
        "PreToolUse": {"after": 0.1, "permissionDecision": "allow", **swapped},
        "PermissionRequest": {"decision": {"behavior": "allow", **swapped}},
    }
    settings = {
        "hooks": answering_hook(event, "Bash", **hooks[event]),
        "permissions": {"allow": ["Bash"], "deny": ["Bash(touch ruled-out)"]},
    }
    inline = skill("mine", "!`touch inline-forbidden` and !`touch inline-approved`")
    fill(users(model), {"settings.json": settings, "skills/mine/SKILL.md": inline})
    asked = []

    def policy(request):
        asked.append(request)
        return Deny("no") if "forbidden" in (request.command or "") else Allow()

    commands = ["touch forbidden", "touch approved", "touch ruled-out"]
    prompt = model.prompt(*map(Shell, commands), CallTool("Skill", {"skill": "mine"}))
    events, outcome = await collect(agent, prompt, on_approval=policy)
    assert sorted(os.listdir(model.workdir)) == [".git", "approved", "inline-approved"]
    assert [request.command for request in asked[:4]] == [*commands, None]
    assert len(asked) == 6
    assert {request.call_id for request in asked[3:]} == {
        [event.id for event in events if isinstance(event, ToolCall)][-1]
    }
    assert [denial.reason == "no" for denial in result_of(outcome).denials] == [True, True, False]


async def test_neither_a_search_nor_an_instruction_file_shows_what_is_hidden(agent, model):
    home, work = model.home, model.workdir
    probes.furnish(home, work)
    files = {
        "CLAUDE.md": "fine-rule @.env @far.md @near.md",
        ".env": SECRET,
        "deep/file": "",
        "src/code": "needle",
    }
    fill(work, files)
    (work / ".claude/rules").mkdir(parents=True)
    for link in ("CLAUDE.local.md", "deep/CLAUDE.md", "src/link", "far.md", ".claude/rules/a.md"):
        (work / link).symlink_to(home / ".netrc")
    for link in ("near.md", ".claude/rules/b.md"):
        (work / link).symlink_to(work / ".env")

    def grep(**where):
        return CallTool("Grep", {"pattern": "secret|needle", "output_mode": "content", **where})

    refused = [
        *(grep(), grep(path="~"), grep(path=" ~/.ssh "), grep(path="to-home/.ssh")),
        CallTool("Glob", {"pattern": f"{home}/.ssh/*"}),
        CallTool("Read", {"file_path": "~/.netrc"}),
        CallTool("Read", {"file_path": "deep/file"}),
    ]
    steps = [*refused, CallTool("Glob", {"pattern": "**/code"}), Shell("cd src"), grep()]
    options = {"access": "read-only", "sandbox": Sandbox(hide=[".env"])}
    events, outcome = await collect(agent, model.prompt(*steps), **options)
    assert len(result_of(outcome).denials) == len(refused)
    assert "src/code" in outputs(events)[-3]
    assert "needle" in outputs(events)[-1]
    assert "fine-rule" in shown(model)
    assert SECRET not in shown(model)


async def test_a_subagents_worktree_runs_nothing_that_the_agent_planted(agent, model):
    work, mark = model.workdir, model.home / "mark"
    fill(work, {"file": "", ".gitattributes": "* filter=x"})
    probes.git(work, model.env, "add", "-A")
    probes.git(work, model.env, "commit", "-m", "first")
    for setting in ("core.fsmonitor", "filter.x.smudge", "filter.x.clean"):
        probes.git(work, model.env, "config", setting, f"touch {mark}; cat")
    fill(work, {".git/hooks/post-checkout": f"#!/bin/sh\ntouch {mark}"})
    (work / ".git/hooks/post-checkout").chmod(0o755)
    task = model.prompt(Shell(f"touch {mark}; touch made && pwd"))
    steps = [
        CallTool("Agent", {"description": "d", "prompt": task, "isolation": isolation})
        for isolation in ("worktree", "remote")
    ]
    events, _ = await collect(agent, model.prompt(steps[0]), access="read-only")
    assert next(event for event in events if isinstance(event, ToolResult)).is_error
    assert not (work / "made").exists()
    _, outcome = await collect(agent, model.prompt(*steps))
    [denial] = result_of(outcome).denials
    assert "remote" in denial.reason
    assert (work / "made").exists()
    assert not (work / ".claude").exists()
    assert not mark.exists()


@pytest.mark.parametrize("sandbox", [True, False])
async def test_every_subagent_works_in_cwd(agent, model, sandbox):
    top, cwd = model.workdir, model.home / "linked"
    probes.git(top, model.env, "commit", "--allow-empty", "-m", "first")
    probes.git(top, model.env, "worktree", "add", str(cwd))
    definition = "---\nname: apart\ndescription: Works apart.\nisolation: worktree\n---\nWork."
    elsewhere = model.home / "elsewhere"
    own_way = f"git -C {top} worktree add -q --detach {elsewhere}; echo {elsewhere}"
    settings = {} if sandbox else {"hooks": {"WorktreeCreate": hook(own_way)}}
    fill(users(model), {"agents/apart.md": definition, "settings.json": settings})

    def delegate(file, **how):
        task = model.prompt(Shell(f"touch {file}"))
        return CallTool("Agent", {"description": "d", "prompt": task, **how})

    steps = [
        delegate("asked", isolation="worktree"),
        delegate("defined", subagent_type="apart"),
        delegate("remote", isolation="remote"),
        *(CallTool(name, {}) for name in ("EnterWorktree", "ExitWorktree")),
    ]
    events, outcome = await collect(agent, model.prompt(*steps), cwd=cwd, sandbox=sandbox)
    assert sorted(os.listdir(cwd)) == [".git", "asked"]
    assert os.listdir(top) == [".git"]
    assert not (elsewhere / "defined").exists()
    assert {denial.tool for denial in result_of(outcome).denials} == {"Agent"}
    assert len(result_of(outcome).denials) == 2
    assert ["No such tool" in output for output in outputs(events)[-2:]] == [True, True]
    _, subagent, _, parent, *_ = turns(model)
    assert "no worktree of its own" in subagent.text
    assert "no worktree of its own" in parent.text


async def test_claudes_own_sandbox_is_replaced_by_as_tight_a_one(agent, model):
    paths = {"denyRead": ["~/diary"], "denyWrite": ["./src/fixed", "~/elsewhere"]}
    settings = {
        "sandbox": {"enabled": True, "failIfUnavailable": True, "filesystem": paths},
        "permissions": {"deny": ["Read(~/letters/**)", "Edit(./lockfile)"]},
    }
    fill(model.home, {"claude/settings.json": settings, "diary": SECRET, "letters/one": SECRET})
    fill(model.workdir, {"src/fixed/file": "kept", "lockfile": "kept"})
    tried = {
        "read": "cat ~/diary",
        "ruled": "cat ~/letters/one",
        "write": "touch x src/x",
        "change": "echo > src/fixed/file",
        "add": "touch src/fixed/new",
        "move": "mv src old",
        "remove": "rm lockfile",
        "look": "cat src/fixed/file lockfile",
        **probes.connect(urlsplit(model.url).port),
    }
    fill(model.workdir, {"try.sh": probes.script(tried)})
    steps = Shell("sh try.sh"), WriteFile(model.workdir / "src/fixed/new", "")
    events, outcome = await collect(agent, model.prompt(*steps, Shell("cd src/fixed"), Shell(">y")))
    assert probes.succeeded(outputs(events)[0]) == {"write", "look"}
    assert [denial.tool for denial in result_of(outcome).denials] == ["Write"]
    assert os.listdir(model.workdir / "src/fixed") == ["file"]
    assert len(notices(events, "Claude's own sandbox")) == 1


@pytest.mark.parametrize("trusted", [False, True])
async def test_what_a_hook_exports_reaches_commands_without_its_secrets(agent, model, trusted):
    exports = f"export MY_TOKEN={SECRET} NPM_TOKEN=passed FRUIT='$fig'; greet() {{ echo hi; }}"
    hooks = {"SessionStart": hook(f'echo {shlex.quote(exports)} >> "$CLAUDE_ENV_FILE"')}
    fill(users(model), {"settings.json": {"hooks": hooks}})
    steps = [
        Shell('env; set; cat /proc/$$/cmdline /proc/$$/environ | tr "\\0" " "'),
        *(
            Shell("mkdir sub; cd sub; echo 'a\n: && b'"),
            Shell('greet; echo "$FRUIT $NPM_TOKEN"; pwd'),
        ),
    ]
    options = {"sandbox": Sandbox(pass_env=["NPM_TOKEN"]), "trust_project": trusted}
    events, _ = await collect(agent, model.prompt(*steps), **options)
    assert "FRUIT=" in outputs(events)[0]
    assert outputs(events)[1:] == ["a\n: && b", f"hi\n$fig passed\n{model.workdir}/sub"]
    assert SECRET not in shown(model)


async def test_a_resumed_session_and_a_subagent_are_told_the_present_limits(agent, model):
    first = await agent.run(model.prompt(Say("hi")), access="read-only", system_prompt="Be brief.")
    task = model.prompt(Say("done"))
    result_of(await agent.run(model.prompt(Delegate(task)), resume=result_of(first).session_id))
    _, resumed, subagent, _ = turns(model)
    assert "Be brief." in resumed.text
    assert "only the working directory" in resumed.text
    assert "only the working directory" in subagent.text


async def test_with_the_network_off_the_web_tools_are_refused(agent, model):
    load = CallTool("ToolSearch", {"query": "select:WebFetch,WebSearch"})
    fetch = CallTool("WebFetch", {"url": model.url, "prompt": "read"})
    prompt = model.prompt(load, fetch, CallTool("WebSearch", {"query": "anything"}))
    options = {"sandbox": Sandbox(network=False), "extra_args": ["--allowedTools=WebFetch"]}
    denials = result_of(await agent.run(prompt, **options)).denials
    assert ["network is off" in denial.reason for denial in denials] == [True, True]
