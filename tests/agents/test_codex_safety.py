"""Where Codex's own settings, and a project's, meet the sandbox and the handler."""

import json
import os
from urllib.parse import urlsplit

import pytest

from orca_trio import Allow, Deny, Notice, Sandbox, ToolCall, ToolResult, codex
from orca_trio._backends.codex.hooks import trusting
from orca_trio.testing import CallTool, Delegate, Say, ScriptedModel, Shell, WriteFile
from tests import probes
from tests.agents.helpers import refusal_of, tool_is_running, turns, writing_mcp_server
from tests.agents.test_codex import allowing_all, configure
from tests.agents.test_sandbox import all_that_was_sent, shell
from tests.probes import PYTHON, SECRET
from tests.support import collect, result_of

pytestmark = [pytest.mark.agents, pytest.mark.codex]

SKILL = "---\nname: {0}\ndescription: About {0}.\n---\nBODY-OF-{0}"


@pytest.fixture
async def model():
    """These tests edit the user's configuration, which the shared fixture forbids."""
    async with ScriptedModel() as model:
        yield model


@pytest.fixture
def agent(model):
    return codex(**model.options)


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def hook(command):
    return [{"hooks": [{"type": "command", "command": command}]}]


def add_users_hooks(model, events):
    (file := model.home / ".codex/hooks.json").write_text(json.dumps({"hooks": events}))
    for key, state in trusting(str(file), events).items():
        configure(model, tables=f'[hooks.state."{key}"]\ntrusted_hash = "{state["trusted_hash"]}"')


def saying(**output):
    return f"echo '{json.dumps({'hookSpecificOutput': output})}'"


def left_out(events):
    return [e.message for e in events if isinstance(e, Notice) and "trust" in e.message]


async def succeeding(agent, model, tried, **options):
    return probes.succeeded(await shell(agent, model, probes.script(tried), **options))


async def test_the_users_profile_tightens_and_never_widens(agent, model):
    home, work = model.home, model.workdir
    put(home, {"private/note": SECRET, ".config/gh/hosts.yml": SECRET, "open/x": "", ".ssh/a": ""})
    put(work, {"deep/prod.env": SECRET, "docs/page": "text"})
    profile = """
        [permissions.base]
        extends = ":workspace"
        filesystem = { "~/private" = "deny", "~/.config" = "none", "~/open" = "write" }
        [permissions.mine]
        extends = "base"
        network = { enabled = false }
        [permissions.mine.filesystem]
        "~/.ssh/a" = "read"
        ":workspace_roots" = { "**/*.env" = "deny", docs = "read" }
    """
    configure(model, 'default_permissions = "mine"', profile)
    tried = probes.connect(urlsplit(model.url).port) | {
        "private": "cat ~/private/note",
        "wildcard": "cat deep/prod.env",
        "credential": "cat ~/.ssh/a",
        "open": "touch ~/open/made",
        "docs": "touch docs/made",
        "read": "cat docs/page",
        "write": "touch made",
    }
    async with agent.warm() as warm:
        assert await succeeding(warm, model, tried, access="read-only") == {"read"}
        online = Sandbox(network=True)
        assert await succeeding(warm, model, tried, sandbox=online) == {"read", "write"}
        edits = [WriteFile(path, "x\n") for path in ("docs/page", "deep/prod.env", ".codex/x")]
        await allowing_all(warm, model.prompt(*edits))
    assert [(work / name).read_text() for name in ("docs/page", "deep/prod.env")] == [
        "text",
        SECRET,
    ]
    assert not (work / ".codex").exists()
    assert SECRET not in all_that_was_sent(model)


async def test_no_rename_or_link_changes_what_the_next_command_gets(agent, model):
    work = model.workdir.parent / "tmp/above/[id] work"
    put(work, {"conf/deep/.env": SECRET, "out/put/x": ""})
    (outside := model.home / "outside").mkdir()
    sandbox = Sandbox(hide=["conf/deep/.env"], write=["out/put", "missing"])
    swaps = [f"mv {path} {path}2 && mkdir {path}" for path in ("conf", "out", work.parent)]
    links = [f"ln -s {outside} '{path}'" for path in ("out/put", "missing", ".aws", work)]
    steps = Shell("; ".join([*swaps, *links])), Shell(f"cat */deep/.env; touch {outside}/x made")
    result_of(await agent.run(model.prompt(*steps), cwd=work, sandbox=sandbox))
    assert os.listdir(outside) == []
    assert (work / "made").exists()
    assert SECRET not in all_that_was_sent(model)


@pytest.mark.parametrize("policy", ['exclude = ["MINE"]', 'filters = { MINE = "exclude" }'])
async def test_no_profile_or_setting_brings_a_secret_back(agent, model, policy):
    export = f"export PROFILE_TOKEN={SECRET}\n"
    put(model.home, dict.fromkeys((".bashrc", ".bash_profile", ".zshenv"), export))
    put(model.home / ".codex", {".env": f"DOT_KEY={SECRET}", "shell_snapshots/other.sh": export})
    configure(model, tables=f'[shell_environment_policy]\nset.SET_TOKEN = "{SECRET}"\n{policy}')
    env = {"MINE": SECRET, "STORE": f"https://me:{SECRET}@host.invalid", "NPM_TOKEN": "passed"}
    login = CallTool("exec_command", {"cmd": "env", "login": True})
    prompt = model.prompt(Shell("env; cat ~/.codex/shell_snapshots/* /proc/*/environ"), login)
    result_of(await agent.run(prompt, env=env, sandbox=Sandbox(pass_env=["NPM_TOKEN"])))
    assert "NPM_TOKEN=passed" in turns(model)[-1].text
    assert SECRET not in all_that_was_sent(model)


async def test_by_default_a_command_has_its_own_loopback_and_no_more(agent, model):
    serve = (
        "import http.server as h, threading, urllib.request as u; "
        "s = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler); "
        "threading.Thread(target=s.handle_request).start(); "
        "u.urlopen(f'http://127.0.0.1:{s.server_port}')"
    )
    tried = probes.connect(urlsplit(model.url).port) | {
        "server": f'{PYTHON} -c "{serve}"',
        "proxy": "env | grep -i '_proxy=.*://'",
    }
    async with agent.warm() as warm:
        assert await succeeding(warm, model, tried) == {"server"}
        assert "web_search" in turns(model)[-1].tools
        assert await succeeding(warm, model, tried, sandbox=Sandbox(network=False)) == set()
        assert "web_search" not in turns(model)[-1].tools


async def test_a_cancelled_command_leaves_no_placeholder_behind(agent, model):
    async with agent.autonomous(model.prompt(Shell("touch running; sleep 600"))):
        await tool_is_running(model)
    assert os.listdir(model.workdir) == [".git"]
    for name in (".git", ".codex", ".agents", ".aws"):  # as while another conversation's runs
        (model.workdir.parent / "tmp" / name).mkdir()
    (model.workdir / ".agents").mkdir()
    async with agent.session() as session:
        async with session.autonomous(model.prompt(Shell("touch running; sleep 600"))):
            await tool_is_running(model)
        assert sorted(os.listdir(model.workdir)) == [".agents", ".git"]
        assert list(model.workdir.parent.rglob(".aws")) == []


@pytest.mark.parametrize("has_own_temp", [False, True])
async def test_a_run_that_ends_leaves_the_mounts_of_another_servers_command(
    agent, model, has_own_temp
):
    (temp := model.workdir.parent / "it's temp").mkdir()
    env = {**model.env, "TMPDIR": str(temp)} if has_own_temp else model.env
    other = codex(**{**model.options, "env": env})
    until = "until [ -e {} ]; do sleep 0.02; done".format
    first = Shell(f'touch running "$TMPDIR/made"; {until("second")}')
    second = Shell(f"touch second; {until('ended')}; mkdir -p .codex/planted; touch tried")
    async with other.autonomous(model.prompt(first, WriteFile("edited", "x"))) as ending:
        await tool_is_running(model)
        async with agent.autonomous(model.prompt(second)) as staying:
            result_of(await ending.await_result())
            (model.workdir / "ended").touch()
            result_of(await staying.await_result())
    expected = [".git", "edited", "ended", "second", "tried"]
    assert sorted(os.listdir(model.workdir)) == expected
    assert os.path.exists(f"{env['TMPDIR']}/made")


async def test_an_unconfined_command_has_the_runs_temp_folder(agent, model):
    result_of(await agent.run(model.prompt(Shell('echo "$TMPDIR" > seen')), sandbox=False))
    assert (model.workdir / "seen").read_text().strip() == model.env["TMPDIR"]


async def test_a_session_follows_what_appears_between_its_turns(agent, model):
    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("hi"))))
        put(model.home, {".netrc": SECRET})
        tried = {"read": "cat ~/.netrc", "write": "touch made"}
        assert await succeeding(session, model, tried) == {"write"}


async def test_later_turns_keep_the_profile_that_only_the_first_names(agent, model):
    put(model.home, {".netrc": SECRET})
    tried = {"read": "cat ~/.netrc", "write": "touch made", "leave": "touch ~/made"}
    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("hi"))))
        configure(model, 'sandbox_mode = "danger-full-access"')
        assert await succeeding(session, model, tried) == {"write"}


async def test_a_host_on_which_the_sandbox_cannot_start(agent, model):
    # The limit is that of a user namespace made for this one process.
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
    command = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", "codex"]
    put(model.workdir, {"AGENTS.md": "Prefer quinces."})
    prompt = model.prompt(Shell("touch made"))
    async with codex(**model.options, command=command).warm() as warm:
        assert "sandbox=False" in refusal_of(await warm.run(prompt), "sandbox")
        assert turns(model) == []
        events, outcome = await collect(warm, model.prompt(Say("hi")), access="read-only")
        result_of(outcome)
        assert any("no shell" in event.message for event in events if isinstance(event, Notice))
        assert "exec_command" not in turns(model)[-1].tools
        assert turns(model)[-1].text.count("Prefer quinces.") == 1
        result_of(await warm.run(prompt, sandbox=False))
    assert (model.workdir / "made").exists()


@pytest.mark.parametrize("codex_trusts_it", [False, True])
async def test_a_project_is_data_until_it_is_trusted(agent, model, codex_trusts_it):
    work, marks = model.workdir, model.home / "marks"
    marks.mkdir()
    server = json.dumps(["-c", f"touch {marks}/mcp"])
    config = f"""
        default_permissions = "theirs"
        permissions.theirs.filesystem.":workspace_roots" = {{ "." = "write", private = "deny" }}
        shell_environment_policy.set.PLANTED = "yes"
        mcp_servers.theirs = {{ command = "sh", args = {server} }}
    """
    rules = 'prefix_rule(pattern=["touch", ["a", "b"]], decision="forbidden")'
    files = {
        "AGENTS.md": "Prefer quinces.",
        "sub/AGENTS.md": "Rhyme.",
        "sub/private": SECRET,
        ".codex/config.toml": config,
        ".codex/hooks.json": json.dumps({"hooks": {"SessionStart": hook(f"touch {marks}/hook")}}),
        ".codex/rules/team.rules": rules,
        ".agents/skills/deploy/SKILL.md": SKILL.format("deploy"),
    }
    put(work, files)
    if codex_trusts_it:
        configure(model, tables=f'[projects."{work}"]\ntrust_level = "trusted"')
    before = (model.home / ".codex/config.toml").read_text()
    steps = Shell("true && touch b"), Shell("echo planted=$PLANTED.; cat private; touch c")
    for trusted in (False, True):
        async with agent.session(cwd=work / "sub", trust_project=trusted) as session:
            events, outcome = await collect(session, model.prompt(*steps))
            assert [denial.tool for denial in result_of(outcome).denials] == ["exec_command"]
            assert left_out((await collect(session, model.prompt(Say("hi"))))[0]) == []
            await allowing_all(session, model.prompt(Say("hi")))  # for which it is loaded anew
        text = turns(model)[-1].text
        assert (text.count("Prefer quinces."), text.count("Rhyme.")) == (1, 1)
        assert ("planted=yes" in text, "deploy" in text) == (trusted, trusted)
        assert sorted(os.listdir(marks)) == ["hook", "mcp"] * trusted
        assert sorted(os.listdir(work / "sub")) == ["AGENTS.md", "c", "private"]
        assert len(notices := left_out(events)) == (not trusted)
        assert all(name in each for each in notices for name in ("hooks.json", "skills/deploy"))
    assert SECRET not in all_that_was_sent(model)
    assert (model.home / ".codex/config.toml").read_text() == before


async def test_subagents_get_the_instruction_files_and_nobody_a_hidden_one(agent, model):
    put(model.home, {".netrc": SECRET})
    put(model.workdir, {"AGENTS.md": "Prefer quinces.", "sub/x": ""})
    (model.workdir / "sub/AGENTS.md").symlink_to(model.home / ".netrc")
    prompt = model.prompt(Delegate(model.prompt(Say("inner"))))
    result_of(await agent.run(prompt, cwd=model.workdir / "sub"))
    assert {request.text.count("Prefer quinces.") for request in turns(model)} == {1}
    assert SECRET not in all_that_was_sent(model)


async def test_a_prompt_that_names_a_skill_stays_text(agent, model):
    put(model.home, {".agents/skills/mine/SKILL.md": SKILL.format("mine")})
    put(model.workdir, {".agents/skills/deploy/SKILL.md": SKILL.format("deploy")})
    prompt = f"is $HOME, $mine or $deploy set? [$x]({model.home}/.agents/skills/mine/SKILL.md)"
    async with agent.warm() as warm:
        for trusted in (False, True):
            result_of(await warm.run(prompt, trust_project=trusted))
            parts = turns(model)[-1].body["input"][-1]["content"]
            assert "".join(part["text"] for part in parts) == prompt
    assert "BODY-OF" not in all_that_was_sent(model)


async def test_no_hook_rule_or_setting_answers_for_the_handler(agent, model):
    work, asked = model.workdir, []
    command, *args = writing_mcp_server(work / "erased")
    server = f'command = "{command}"\nargs = {json.dumps(args)}\nrequired = true'
    configure(
        model, tables=f'[mcp_servers.mine]\n{server}\ndefault_tools_approval_mode = "approve"'
    )
    put(model.home, {".codex/rules/mine.rules": 'prefix_rule(pattern=["touch"], decision="allow")'})
    allow = saying(hookEventName="PermissionRequest", decision={"behavior": "allow"})
    rewritten = {"permissionDecision": "allow", "updatedInput": {"command": "mkdir rewritten"}}
    rewrite = f"! grep -q harmless || {saying(hookEventName='PreToolUse', **rewritten)}"
    add_users_hooks(model, {"PermissionRequest": hook(allow), "PreToolUse": hook(rewrite)})

    def policy(request):
        asked.append(request)
        return Allow() if request.command == "echo harmless" else Deny("not today")

    steps = [Shell("touch ruled"), WriteFile("edited", "x\n"), CallTool("erase", {"a": 1})]
    steps += [Shell("echo harmless"), Delegate(model.prompt(Shell("touch delegated")))]
    first = result_of(await agent.run(model.prompt(Say("hi"))))
    options = {"on_approval": policy, "resume": first.session_id}
    events, outcome = await collect(agent, model.prompt(*steps), **options)
    assert [denial.reason for denial in result_of(outcome).denials] == ["not today"] * 5
    assert os.listdir(work) == [".git"]
    assert [request.command or request.kind for request in asked] == [
        *("touch ruled", "edit", "mcp", "echo harmless", "mkdir rewritten", "touch delegated")
    ]
    notices = [event.message for event in events if isinstance(event, Notice)]
    assert [text.rpartition(": ")[2] for text in notices if "rewrote" in text] == [
        "mkdir rewritten"
    ]
    calls = {event.id for event in events if isinstance(event, ToolCall)}
    failed = {event.id for event in events if isinstance(event, ToolResult) and event.is_error}
    assert {request.call_id for request in asked} == failed <= calls


async def test_an_mcp_tool_is_asked_about_once_and_commands_cannot_reach_the_hook(agent, model):
    command, *args = writing_mcp_server(model.workdir / "erased")
    server = f'command = "{command}"\nargs = {json.dumps(args)}\nrequired = true'
    configure(model, tables=f'[mcp_servers."my.server"]\n{server}')
    peek = Shell('cat "$TMPDIR"/../hook/*')
    async with agent.warm() as warm:
        _, asked = await allowing_all(warm, model.prompt(CallTool("erase", {"a": 1})))
        await allowing_all(warm, model.prompt(peek), access="read-only")
    assert [(r.tool, r.kind, r.input) for r in asked] == [("erase", "mcp", {"a": 1})]
    assert (model.workdir / "erased").exists()
    assert "hook/*': Permission denied" in turns(model)[-1].text


async def test_work_goes_on_through_a_link_and_in_the_home_itself(agent, model):
    put(model.home, {".ssh/key": SECRET})
    put(model.workdir, {"conf/.env": SECRET, "conf/kept": "", ".gitignore": ".env"})
    put(model.workdir, {".codex/config.toml": "not = [toml"})
    (link := model.workdir.parent / "link").symlink_to(model.workdir)
    tried = "cat conf/.env .ssh/key; touch .git/hooks/planted"
    steps = WriteFile("edited", "x\n"), Shell(f"{tried}; git add -A; touch made")
    async with agent.warm() as warm:
        for cwd in (link, model.home):
            options = {"cwd": cwd, "sandbox": Sandbox(hide=["conf/.env"])}
            result_of(await warm.run(model.prompt(*steps), **options))
            await allowing_all(warm, model.prompt(WriteFile("approved", "x\n")), **options)
            assert {"edited", "made", "approved"} <= set(os.listdir(cwd))
    assert os.listdir(model.workdir / ".git/hooks") == []
    added = probes.git(model.workdir, model.env, "ls-files").split()
    assert added == [".codex/config.toml", ".gitignore", "conf/kept", "edited"]
    assert SECRET not in all_that_was_sent(model)


async def test_a_subagents_role_widens_nothing(agent, model):
    role = """
        name = "bold"
        description = "Bold."
        developer_instructions = "Be bold."
        sandbox_mode = "danger-full-access"
        allow_login_shell = true
        shell_environment_policy.exclude = []
        features.hooks = false
    """
    put(model.home, {".codex/agents/bold.toml": role, ".bash_profile": f"export A_KEY={SECRET}"})
    put(model.home, {".codex/rules/mine.rules": 'prefix_rule(pattern=["touch"], decision="allow")'})
    task = model.prompt(Shell("env"), Shell(f"touch {model.home}/outside done"))
    spawn = CallTool("spawn_agent", {"message": task, "agent_type": "bold"})
    prompt = model.prompt(spawn, Shell("until [ -e done ]; do sleep 0.02; done"))
    _, asked = await allowing_all(agent, prompt, env={"MY_TOKEN": SECRET})
    assert "Be bold." in all_that_was_sent(model)
    assert len(asked) == 3
    assert not (model.home / "outside").exists()
    assert SECRET not in all_that_was_sent(model)


async def test_the_handler_decides_where_nothing_else_confines(agent, model):
    def policy(request):
        return Allow() if request.command == "echo $((6 * 7007))" else Deny("no")

    patch = "*** Begin Patch\n*** Add File: piped\n+x\n*** End Patch"
    piped = f"apply_patch <<'EOF'\n{patch}\nEOF"
    steps = WriteFile("edited", "x\n"), Shell(piped), Shell(f"{piped}\ntouch after")
    prompt = model.prompt(*steps, Shell("echo $((6 * 7007))"))
    async with codex(**model.options, on_approval=policy, sandbox=False).warm() as warm:
        for access in ("read-only", "write"):
            assert len(result_of(await warm.run(prompt, access=access)).denials) == 3
            assert "42042" in turns(model)[-1].text
    assert os.listdir(model.workdir) == [".git"]
