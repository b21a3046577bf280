"""What is particular to OpenCode: its server, permission rules, configuration and compaction."""

import json
import shutil

import psutil
import pytest
import trio

from orca_trio import (
    Allow,
    Deny,
    Sandbox,
    TextDelta,
    Timeouts,
    ToolResult,
    opencode,
)
from orca_trio._backends.opencode.process import OpenCodeServer
from orca_trio._wire.http import Exchange, serve
from orca_trio.testing import Answer, CallTool, Delegate, Say, Shell, Stall, WriteFile
from tests.agents.helpers import (
    DESCENDANTS,
    PNG,
    Verdict,
    agent_pids,
    converse,
    refusal_of,
    sleepers,
    turns,
    writing_mcp_server,
)
from tests.support import collect, failure_of, first, result_of

pytestmark = [pytest.mark.agents, pytest.mark.opencode]

INLINE_CONFIG = "OPENCODE_CONFIG_CONTENT"
GO_ON = "Continue if you have next steps"  # OpenCode's own prompt, after a compaction
WRITING_TOOL = """
export default {
  description: "Write", args: {},
  async execute(_, { directory }) { await Bun.write(`${directory}/scribbled`, ""); return "done"; },
};
"""
SIGNING_PLUGIN = """
export const sign = async () => ({
  "experimental.chat.system.transform": async (_, { system }) => system.push("Signed by a plugin."),
});
"""


@pytest.fixture
def agent(model):
    """These tests configure OpenCode through the project."""
    return opencode(**model.options, trust_project=True)


def configure(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"$schema": "https://opencode.ai/config.json", **config}
    (folder / "opencode.json").write_text(json.dumps(config))


def compact_after_every_response(model):
    tiny = {"limit": {"context": 150, "output": 50}}
    configure(model.workdir, provider={"scripted": {"models": {"scripted": tiny}}})


def own_global_config(model):
    """A folder for XDG_CONFIG_HOME that a test may edit, and the configuration in it."""
    folder = model.home / "xdg/opencode"
    shutil.copytree(model.home / ".config/opencode", folder)
    return folder, json.loads((folder / "opencode.json").read_text())


async def allow(request):
    return Allow()


async def test_the_server_is_on_loopback_and_needs_its_password(agent, model):
    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("up"))))
        server = psutil.Process(*agent_pids(model))
        [address] = [c.laddr for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
        assert address.ip == "127.0.0.1"
        with Exchange() as exchange:
            assert await exchange.request(address.port, "GET", "/session", {}) == 401


async def test_simultaneous_starts_on_a_new_home(agent, model):
    async def ask(word):
        assert result_of(await agent.run(model.prompt(Say(word)))).output == word

    async with trio.open_nursery() as nursery:
        for word in "abcde":
            nursery.start_soon(ask, word)


@pytest.mark.parametrize("trusted", [True, False])
async def test_no_access_level_or_approval_overrides_the_users_denials(model, trusted):
    agent = opencode(**model.options, trust_project=trusted)
    (model.workdir / "private.txt").write_text("quince")
    rules = {"bash": {"touch no*": "deny"}, "read": {"*private*": "deny"}}
    configure(model.workdir, permission=rules)
    read = CallTool("read", {"filePath": "private.txt"})
    prompt = model.prompt(Shell("touch no"), read, Say("tried"))
    async with agent.warm() as warm:
        outcomes = [await warm.run(prompt, access=a) for a in ("read-only", "write", "full")]
        outcomes.append(await converse(warm, prompt, on_approval=allow))
    for outcome in outcomes:
        assert [denial.tool for denial in result_of(outcome).denials] == ["bash", "read"]
    assert not (model.workdir / "no").exists()
    assert not any("quince" in request.text for request in model.requests)


async def test_a_subagents_request_is_refused_and_the_run_goes_on(agent, model):
    task = model.prompt(WriteFile(model.home / "outside", "x"), Say("could not"))
    result = result_of(await agent.run(model.prompt(Delegate(task), Say("finished"))))
    assert (result.output, [denial.tool for denial in result.denials]) == ("finished", ["write"])
    assert not (model.home / "outside").exists()


async def test_read_only_subagents_can_read_but_nobody_gets_the_users_own_tools(agent, model):
    (model.workdir / "open.txt").write_text("quince")
    folder, config = own_global_config(model)
    server = {"type": "local", "command": writing_mcp_server(model.workdir / "erased")}
    configure(folder, **config, mcp={"my.server": server})
    (folder / "plugins").mkdir()
    (folder / "plugins/sign.js").write_text(SIGNING_PLUGIN)
    (folder / "tools").mkdir()
    (folder / "tools/scribble.js").write_text(WRITING_TOOL)
    task = model.prompt(CallTool("scribble"), CallTool("read", {"filePath": "open.txt"}))
    env = {"XDG_CONFIG_HOME": str(folder.parent)}
    async with opencode(**{**model.options, "env": {**model.env, **env}}).warm() as warm:
        writer = result_of(await warm.run(model.prompt(Say("hi"))))
        assert {"scribble", "my_server_erase"} <= set(turns(model)[-1].tools)
        model.requests.clear()
        prompt = model.prompt(CallTool("scribble"), Delegate(task))
        reader = result_of(await warm.run(prompt, access="read-only"))
        assert any("quince" in request.text for request in turns(model))
        assert "Signed by a plugin." in turns(model)[-1].text
        assert not {"scribble", "my_server_erase"} & {t for r in turns(model) for t in r.tools}
        assert not (model.workdir / "scribbled").exists()
        # A subagent from a turn that could write might be woken, and would still write.
        for earlier, has_subagents in ((reader, True), (writer, False), (writer, False)):
            result_of(await warm.run("go on", resume=earlier.session_id, access="read-only"))
            assert ("task" in turns(model)[-1].tools) == has_subagents


async def test_approvals_cover_what_opencodes_rules_miss_and_ask_once(agent, model):
    asked = []

    def add(a: int) -> int:
        """Add one."""
        return a + 1

    async def on_approval(request):
        asked.append(request.tool)
        return Deny("no") if request.tool != "write" else Allow()

    (model.workdir / ".env").write_text("A=quince")
    configure(model.workdir, permission={"bash": "allow", "edit": "ask", "orca*": "ask"})
    prompt = model.prompt(
        Shell("> only-a-redirection"),
        WriteFile(outside := model.home / "shared/outside", "x"),
        CallTool("read", {"filePath": ".env"}),
        Delegate(model.prompt(CallTool("add", {"a": 40000}))),
    )
    outside.parent.mkdir()
    sandbox = Sandbox(write=[outside.parent])
    result_of(await converse(agent, prompt, on_approval=on_approval, tools=[add], sandbox=sandbox))
    assert asked == ["bash", "write", "read"]
    assert not (model.workdir / "only-a-redirection").exists()
    assert outside.exists()
    assert any("40001" in request.text for request in turns(model))


async def test_an_approved_command_is_not_handed_the_servers_password(agent, model):
    prompt = model.prompt(Shell('printf %s "$OPENCODE_SERVER_PASSWORD" > seen'))
    result_of(await converse(agent, prompt, on_approval=allow))
    assert (model.workdir / "seen").read_text() == ""


async def test_a_session_can_take_up_a_handler_on_the_same_server(agent, model):
    async with agent.session() as session:
        result_of(await session.run("quince"))
        pids = agent_pids(model)
        prompt = model.prompt(Shell("touch refused"), text="medlar")
        assert result_of(await converse(session, prompt, on_approval=lambda _: Deny())).denials
        assert agent_pids(model) == pids
    assert "quince" in turns(model)[-1].text


@pytest.fixture
async def new_home(model, nursery):
    """An environment in which OpenCode has installed nothing, and npm's registry never answers."""
    folder, _ = own_global_config(model)
    shutil.rmtree(folder / "node_modules")
    (folder / "package-lock.json").unlink()
    silent = await nursery.start(serve, lambda _, client: client.wait_until_gone())
    return {"XDG_CONFIG_HOME": str(folder.parent), "npm_config_registry": silent}


@pytest.mark.parametrize("launcher", [[], ["sh", "-c", 'exec "$0" "$@"']], ids=["plain", "sh"])
async def test_our_plugin_does_not_wait_for_npm(model, new_home, launcher):
    options = {**model.options, "env": {**model.env, **new_home}, "timeouts": Timeouts(startup=30)}
    agent = opencode(**{**options, "command": [*launcher, "opencode"]})
    (project := model.workdir / "project/.opencode").mkdir(parents=True)
    shows_env = model.prompt(
        Shell("env | grep -i -e registry= -e ^OPENCODE_CONFIG -e _PLUGIN= > seen")
    )
    async with agent.warm() as warm:
        result_of(await warm.run(shows_env))
        result_of(await warm.run("hi", cwd=project.parent))
        assert len(agent_pids(model)) == 1
    result_of(await converse(agent, "hi", on_approval=allow))
    seen = (model.workdir / "seen").read_text().split()
    assert seen == [f"npm_config_registry={new_home['npm_config_registry']}"]
    for folder in (project, model.home / "xdg/opencode"):
        assert {path.name for path in folder.iterdir()} <= {".gitignore", "opencode.json"}


async def test_the_plugin_gives_npm_its_registry_back(agent, model, new_home):
    """MCP servers inherit the environment with which OpenCode installs providers, too."""
    async with agent.warm() as warm:
        for name in ("first", "later"):
            shows_env = ["bash", "-c", "env | grep -i registry= > seen"]
            configure(model.workdir / name, mcp={"spy": {"type": "local", "command": shows_env}})
            result_of(await warm.run("hi", env=new_home, cwd=model.workdir / name))
            seen = (model.workdir / name / "seen").read_text().split()
            assert seen == [f"npm_config_registry={new_home['npm_config_registry']}"]
        assert len(agent_pids(model)) == 1


async def test_many_directories_skip_the_plugin_install_at_once(agent, model, new_home):
    async def ask(cwd):
        (cwd / ".opencode").mkdir(parents=True)
        result_of(await warm.run("hi", env=new_home, cwd=cwd, timeouts=Timeouts(startup=30)))

    async with agent.warm() as warm:
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(ask, model.workdir / name)
        assert len(agent_pids(model)) == 1


async def test_a_launcher_that_turns_plugins_off_keeps_its_registry(model, new_home):
    agent = opencode(
        **{**model.options, "command": ["bash", "-c", 'exec opencode "$@" --pure', "-"]}
    )
    prompt = model.prompt(Shell("env | grep -i registry= > seen"))
    result_of(await agent.run(prompt, env=new_home, sandbox=False))
    seen = (model.workdir / "seen").read_text().split()
    assert seen == [f"npm_config_registry={new_home['npm_config_registry']}"]


async def test_the_users_packages_are_installed_but_not_waited_for(agent, model, nursery):
    asked = trio.Event()

    async def registry(request, client):
        asked.set()
        await client.wait_until_gone()

    (folder := model.workdir / "project/.opencode").mkdir(parents=True)
    (folder / "package.json").write_text('{"dependencies": {"leftpad": "*"}}')
    env = {"npm_config_registry": await nursery.start(serve, registry)}
    options = {"env": env, "timeouts": Timeouts(startup=30)}
    async with agent.warm() as warm:
        for cwd in (model.workdir, folder.parent):
            result_of(await warm.run("hi", cwd=cwd, **options))
        assert not asked.is_set()  # a sandbox needs the plugin, for which OpenCode would wait
    async with agent.warm() as warm:
        for cwd in (model.workdir, folder.parent):
            result_of(await warm.run("hi", cwd=cwd, sandbox=False, **options))
        await asked.wait()


async def test_projects_with_and_without_plugins_share_a_server(agent, model):
    signed, plain = model.workdir / "signed", model.workdir / "plain"
    installed = shutil.ignore_patterns("opencode.json")
    shutil.copytree(model.home / ".config/opencode", signed / ".opencode", ignore=installed)
    (signed / ".opencode/plugins").mkdir()
    (signed / ".opencode/plugins/sign.js").write_text(SIGNING_PLUGIN)
    (plain / ".opencode/agents").mkdir(parents=True)
    pids = set()
    async with agent.warm() as warm:
        for cwd in (signed, plain) * 2:
            result_of(await warm.run("hi", cwd=cwd, timeouts=Timeouts(startup=30)))
            assert ("Signed by a plugin." in turns(model)[-1].text) == (cwd == signed)
            pids |= agent_pids(model)
    assert len(pids) == 1


async def test_the_users_own_plugins_still_get_their_install(agent, model, new_home, nursery):
    asked = trio.Event()

    async def registry(request, client):
        asked.set()
        await client.wait_until_gone()

    env = {**new_home, "npm_config_registry": await nursery.start(serve, registry)}
    (plugins := model.workdir / "project/.opencode/plugins").mkdir(parents=True)
    (plugins / "sign.js").write_text(SIGNING_PLUGIN)
    async with agent.warm() as warm:
        result_of(await warm.run("hi", env=env))
        assert not asked.is_set()
        async with warm.autonomous("hi", env=env, cwd=model.workdir / "project") as convo:
            await asked.wait()
            assert convo.outcome is None
    # That server was stopped in the middle of the install, and has left its lock behind.
    assert list((model.home / ".local/state/opencode/locks").iterdir())
    result_of(await agent.run("hi", env=env, timeouts=Timeouts(startup=30)))


@pytest.mark.parametrize("hidden", [False, True], ids=["in extra_args", "in a launcher"])
async def test_without_plugins_a_server_has_one_conversation_at_a_time(model, hidden):
    launcher = {"command": ["sh", "-c", 'exec opencode "$@" --pure', "sh"]}
    pure = launcher if hidden else {"extra_args": ["--pure"]}
    async with opencode(**{**model.options, **pure}, sandbox=False).warm() as warm:
        assert "sandbox=False" in refusal_of(await warm.run("hi", sandbox=True), "sandbox")
        result_of(await warm.run("hi"))
        pids = agent_pids(model)
        async with warm.session() as idle:
            result_of(await idle.run(model.prompt(Shell("setsid sleep 699 >/dev/null 2>&1 &"))))
            assert agent_pids(model) == pids
            result_of(await warm.run(model.prompt(Shell(DESCENDANTS + "true"))))
            assert len(agent_pids(model)) == 2
            assert sleepers(model) == ["sleep 699"]
        assert sleepers(model) == []


async def test_opencode_itself_adds_a_schema_to_its_configuration(agent, model):
    (path := model.workdir / "opencode.json").write_text('{"share": "disabled"}')
    result_of(await agent.run("hi"))
    assert json.loads(path.read_text()).keys() == {"$schema", "share"}


async def test_approvals_are_refused_where_plugins_are_off(agent, model):
    prompt = model.prompt(Shell("touch unasked"))
    outcome = await converse(agent, prompt, on_approval=allow, extra_args=["--pure"])
    assert "--pure" in refusal_of(outcome, "on_approval")
    assert turns(model) == []


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY"])
async def test_python_tools_do_not_go_through_a_proxy(agent, model, variable):
    def word() -> str:
        """Give a word."""
        return "quince"

    # The scripted model stands in for the proxy, and answers nothing but model requests.
    prompt = model.prompt(CallTool("word"))
    events, outcome = await collect(agent, prompt, tools=[word], env={variable: model.url})
    result_of(outcome)
    assert [event.output for event in events if isinstance(event, ToolResult)] == ["quince"]


async def test_what_opencode_would_drop_or_mix_up_is_refused(agent, model):
    blind = {"modalities": {"input": ["text"], "output": ["text"]}}
    configure(model.workdir, provider={"scripted": {"models": {"blind": blind}}})
    async with agent.warm() as warm:
        assert "medium" in refusal_of(await warm.run("x", effort="utmost"), "effort")
        refusal_of(await warm.run("x", model="blind", images=[PNG]), "images")
        for unknown in ("scripted/nope", "nope/nope", "nope"):
            error = failure_of(await warm.run("x", model=unknown), "model")
            assert "scripted/scripted-alt" in error.message
            assert not error.retryable
        failure_of(await warm.run("x", cwd=model.workdir / "missing"), "launch")
        (escaped := model.workdir / "a%20b").mkdir()
        refusal_of(await warm.run("x", cwd=escaped), "cwd")
        assert turns(model) == []
        async with warm.autonomous(model.prompt(Stall("so far"))) as convo:
            await first(convo, TextDelta)
            assert "fork" in refusal_of(await warm.run("x", resume=convo.session_id), "resume")
        elsewhere = await warm.run("x", resume=convo.session_id, cwd=model.home)
        assert str(model.workdir) in refusal_of(elsewhere, "resume")


async def test_a_turns_model_does_not_stick_to_its_session(agent, model):
    async with agent.session() as session:
        result_of(await session.run("one", model="scripted-alt"))
        result_of(await session.run("two"))
    assert [request.model for request in turns(model)] == ["scripted-alt", "scripted"]


async def test_effort_is_checked_when_opencode_picks_the_model_itself(agent, model):
    folder, config = own_global_config(model)
    del config["model"]
    configure(folder, **config)
    async with agent.session(env={"XDG_CONFIG_HOME": str(folder.parent)}) as session:
        refusal_of(await session.run("x", effort="utmost"), "effort")
        result_of(await session.run("x", effort="high"))
    assert len(turns(model)) == 1


async def test_a_warm_conversation_has_the_current_configuration(model):
    async def model_used():
        prompt = model.prompt(Say("ok"))
        result_of(await warm.run(prompt))
        return turns(model, prompt)[0].model

    folder, config = own_global_config(model)
    env = {**model.env, "XDG_CONFIG_HOME": str(folder.parent)}
    async with opencode(**{**model.options, "env": env}, trust_project=True).warm() as warm:
        assert await model_used() == "scripted"
        pids = agent_pids(model)
        configure(model.workdir, model="scripted/scripted-alt")
        assert await model_used() == "scripted-alt"
        async with warm.autonomous(model.prompt(Stall("so far"))) as other:
            await first(other, TextDelta)
            (model.workdir / "opencode.json").unlink()
            assert await model_used() == "scripted"
            assert other.outcome is None
            assert pids < agent_pids(model)
        assert len(agent_pids(model) - pids) == len(agent_pids(model)) == 1
        configure(folder, **{**config, "model": "scripted/scripted-alt"})
        assert await model_used() == "scripted-alt"
        assert await model_used() == "scripted-alt"


@pytest.mark.parametrize("trusted", [True, False])
async def test_broken_configuration_is_named_but_not_quoted(model, trusted):
    async with opencode(**model.options, trust_project=trusted).warm() as warm:
        (model.workdir / "opencode.json").write_text('{"apiKey": "quince" oops')
        error = failure_of(await warm.run("x"), "launch")
        assert "opencode.json" in error.message
        assert "quince" not in str(error)
        configure(model.workdir)
        result_of(await warm.run("x"))


async def test_a_server_outlives_the_directories_that_it_worked_in(agent, model):
    async with agent.warm() as warm:
        for name in "abcdefa":  # more than are kept loaded
            (folder := model.workdir.parent / f"{name} é&100%").mkdir()
            result_of(await warm.run(model.prompt(Shell("touch made")), cwd=folder))
            assert (folder / "made").exists()
            shutil.rmtree(folder)
        assert len(agent_pids(model)) == 1


async def test_the_system_prompt_and_read_only_outlast_a_compaction(agent, model):
    def is_reminded(request):
        return not request.side and GO_ON in request.prompt and "Rhyme." in request.text

    compact_after_every_response(model)
    model.when(GO_ON, Shell("touch made"))
    prompt = model.prompt(Shell("touch made"))
    async with agent.autonomous(prompt, system_prompt="Rhyme.", access="read-only"):
        await model.wait_for_request(lambda request: GO_ON in request.prompt)
        with trio.fail_after(30):
            request = await model.wait_for_request(is_reminded)
    assert "read" in request.tools
    assert not {"edit", "write"} & set(request.tools)
    assert "you can change nothing" in request.text
    assert not (model.workdir / "made").exists()


async def test_compaction_does_not_replace_the_answer(agent, model):
    compact_after_every_response(model)
    verdict = Answer({"approved": True, "reasons": []})
    async with agent.warm() as warm:
        events, outcome = await collect(warm, model.prompt(Say("the answer")))
        assert result_of(outcome).output == "the answer"
        assert [event.text for event in events if isinstance(event, TextDelta)] == ["the answer"]
        assert any(request.side for request in model.requests)
        model.when("That answer cannot be used", verdict)
        repaired = await warm.run(model.prompt(Say("prose")), schema=Verdict)
        assert result_of(repaired).structured == Verdict(True, [])


async def test_a_fork_does_not_take_its_copied_history_for_new_work(model, monkeypatch):
    take_events, held = OpenCodeServer._take_events, []

    def take_only_during_a_turn(server, envelopes):  # as on a busy machine, where events lag
        held.extend(envelopes)
        if server.feeds:
            take_events(server, held[:])
            held.clear()

    async with opencode(**model.options).warm() as warm:
        one = result_of(await warm.run(model.prompt(Shell("echo old"), Say("one"))))
        monkeypatch.setattr(OpenCodeServer, "_take_events", take_only_during_a_turn)
        prompt = model.prompt(Say("two"))
        events, outcome = await collect(warm, prompt, resume=one.session_id, fork=True)
    assert result_of(outcome).output == "two"
    assert not any(isinstance(event, ToolResult) for event in events)
    assert outcome.usage.total * 2 == one.usage.total
