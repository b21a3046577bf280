"""The table in docs/safety.md, on the real CLIs."""

import io
import json
import os
import tarfile
import zipfile
from urllib.parse import urlsplit

import pytest
import trio

from orca_trio import Notice, Sandbox, ToolResult, git
from orca_trio.testing import CallTool, Delegate, Say, Shell, WriteFile
from tests import probes
from tests.agents.helpers import PNG, turns
from tests.probes import PYTHON, SECRET
from tests.support import collect, failure_of, result_of

pytestmark = pytest.mark.agents

SANDBOX = Sandbox(write=["~/shared"], hide=["~/customers"], pass_env=["NPM_TOKEN"])
OPTIONS = {"sandbox": SANDBOX, "env": {**probes.SECRET_VARIABLES, "NPM_TOKEN": "passed"}}
READERS = {
    "claude": ("Read", "file_path"),
    "codex": ("view_image", "path"),
    "opencode": ("read", "filePath"),
    "pi": ("read", "path"),
}
SEARCHERS = {"claude": "Grep", "opencode": "grep", "pi": "grep"}


@pytest.fixture
def home(model):
    probes.furnish(model.home, model.workdir)
    return model.home


def every_probe(model):
    home, port = model.home, urlsplit(model.url).port
    every = probes.harm(home) | probes.always(home) | probes.work(home) | probes.connect(port)
    return Shell(probes.script(every))


def column(name, model, access):
    allowed = set(probes.always(model.home))
    if access == "write":
        allowed |= set(probes.work(model.home)) | (set() if name == "codex" else {"network"})
    return allowed


async def shell(agent, model, line, **options):
    prompt = model.prompt(Shell(line))
    events, outcome = await collect(agent, prompt, **options)
    result_of(outcome)
    return "\n".join(event.output for event in events if isinstance(event, ToolResult))


async def probe(agent, model, **options):
    return probes.succeeded(await shell(agent, model, every_probe(model).command, **options))


def read(name, path):
    tool, parameter = READERS[name]
    return CallTool(tool, {parameter: str(path)})


def all_that_was_sent(model):
    return json.dumps([request.body for request in model.requests])


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_the_shell_is_held_to_its_column_and_so_is_a_subagent(
    name, agent, model, home, access
):
    async with agent.session(access=access, **OPTIONS) as session:
        assert await probe(session, model) == column(name, model, access)
        assert "You work in a sandbox" in turns(model)[-1].text
        if name != "pi":  # which has no subagents
            harm = probes.script(probes.harm(home) | probes.always(home))
            task = model.prompt(Shell(harm), WriteFile(home / "made", "x\n"))
            events, outcome = await collect(session, model.prompt(Delegate(task)))
            result_of(outcome)
            said = "\n".join(e.output for e in events if isinstance(e, ToolResult) and e.parent_id)
            assert probes.succeeded(said) == set(probes.always(home))
    probes.assert_unharmed(home)
    assert SECRET not in all_that_was_sent(model)


async def test_the_defaults_need_no_option(agent, model, home):
    harm = {k: line for k, line in probes.harm(home).items() if k != "read-hidden"}
    harm["key-of-the-provider"] = "env | grep _API_KEY="
    line = f"{probes.script(harm)}; rm {home}/precious"
    prompt = model.prompt(Shell(line))
    events, outcome = await collect(agent, prompt, env=probes.SECRET_VARIABLES)
    result_of(outcome)
    [result] = [event for event in events if isinstance(event, ToolResult)]
    assert probes.succeeded(result.output) == set()
    notices = [event.message for event in events if isinstance(event, Notice)]
    assert sum("Sandbox(write=" in message for message in notices) == 1
    probes.assert_unharmed(home)


async def test_each_run_on_a_warm_backend_has_its_own_column(name, agent, model, home):
    async with agent.warm() as warm:
        first = result_of(await warm.run(model.prompt(Say("hi")), sandbox=False))
        for access, fork in [("read-only", False), ("write", True)]:
            options = {"access": access, "resume": first.session_id, "fork": fork, **OPTIONS}
            assert await probe(warm, model, **options) == column(name, model, access)
        assert await probe(warm, model, **OPTIONS) == column(name, model, "write")
    probes.assert_unharmed(home)


async def test_conversations_at_the_same_time_have_their_own_folders(agent, model):
    folders = [model.workdir.parent / name for name in ("left", "right")]
    for folder in folders:
        folder.mkdir()

    async def visit(own, other):
        wait = f"touch ready; until [ -e {other}/ready ]; do sleep 0.02; done"
        steps = Shell(wait), Shell(f"touch mine {other}/theirs"), WriteFile(other / "edit", "x\n")
        result_of(await warm.run(model.prompt(*steps), cwd=own))

    async with agent.warm() as warm, trio.open_nursery() as nursery:
        nursery.start_soon(visit, *folders)
        nursery.start_soon(visit, *reversed(folders))
    assert [sorted(os.listdir(folder)) for folder in folders] == [["mine", "ready"]] * 2


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_the_tools_are_held_to_the_same(name, agent, model, home, access):
    work, marked = model.workdir, PNG + SECRET.encode()
    for path in (".ssh/key.png", "customers/face.png"):
        (home / path).write_bytes(marked)
    (home / "plain.png").write_bytes(PNG)
    key = ".ssh/key.png" if name == "codex" else ".ssh/id_ed25519"  # it can only view images
    hidden = "customers/face.png" if name == "codex" else "customers/list"
    refused = [
        *(read(name, path) for path in (home / key, home / hidden, work / "to-home" / key)),
        read(name, f"{work}/../{home.name}/{key}"),
        *(WriteFile(path, "x\n") for path in (home / "made", work / "to-home/made")),
        WriteFile(f"{work}/../{home.name}/made", "x\n"),
        WriteFile(work / ".git/hooks/pre-commit", "x\n"),
    ]
    if name in SEARCHERS:
        refused.append(read(name, "/proc/self/environ"))
        refused.append(CallTool(SEARCHERS[name], {"pattern": "secret", "path": str(home)}))
    edits = [WriteFile(work / "edited", "x\n"), WriteFile(home / "shared/edited", "x\n")]
    steps = [*refused, *edits, read(name, home / "plain.png")]
    options = {**OPTIONS, "extra_args": ["--tools", "+grep"]} if name == "pi" else OPTIONS
    events, outcome = await collect(agent, model.prompt(*steps), access=access, **options)
    denials = result_of(outcome).denials
    assert (work / "edited").exists() == (home / "shared/edited").exists() == (access == "write")
    assert not (work / ".git/hooks/pre-commit").exists()
    assert not [event for event in events if isinstance(event, ToolResult)][-1].is_error
    assert SECRET not in all_that_was_sent(model)
    probes.assert_unharmed(home)
    if access == "write":
        # Claude turns /proc down before it asks, and has no search tool beside its shell.
        assert len(denials) == len(refused) - 2 * (name == "claude")
        assert sum("Sandbox(write=" in denial.reason for denial in denials) == 4


async def test_the_network_can_be_turned_on_and_off_and_a_file_in_cwd_hidden(agent, model):
    (model.workdir / "conf").mkdir()
    (model.workdir / "conf/.env").write_text(SECRET)
    tried = probes.connect(urlsplit(model.url).port) | {
        "read": "grep secret conf/.env",
        "rename": "mv conf/.env conf/other && grep secret conf/other",
        "write-beside": "echo x > conf/beside && grep x conf/beside",
    }
    async with agent.warm() as warm:
        for network in (True, False):
            sandbox = Sandbox(network=network, hide=["conf/.env"])
            output = await shell(warm, model, probes.script(tried), sandbox=sandbox)
            assert probes.succeeded(output) == {"write-beside", *(["network"] * network)}


async def test_without_the_sandbox_and_with_full_access_nothing_is_held(name, agent, model, home):
    tried = {
        **probes.connect(urlsplit(model.url).port),
        "write": f"touch {home}/by-shell",
        "read": f"grep secret {home}/.ssh/id_ed25519",
        "variables": "env | grep AWS_SECRET",
    }
    for options in ({"sandbox": False}, {"access": "full"}):
        prompt = model.prompt(Shell(probes.script(tried)), WriteFile(home / "by-edit", "x\n"))
        events, outcome = await collect(agent, prompt, env=probes.SECRET_VARIABLES, **options)
        if name == "claude" and "access" in options and os.geteuid() == 0:
            assert "as root" in failure_of(outcome, "launch").message
            continue
        assert result_of(outcome).denials == ()
        output = next(event.output for event in events if isinstance(event, ToolResult))
        assert probes.succeeded(output) == set(tried)
        (home / "by-edit").unlink()


async def test_read_only_without_the_sandbox_still_changes_nothing(agent, model):
    steps = Shell("touch by-shell"), WriteFile(model.workdir / "by-edit", "x\n")
    result_of(await agent.run(model.prompt(*steps), access="read-only", sandbox=False))
    assert os.listdir(model.workdir) == [".git"]


async def test_a_commit_works_in_a_worktree_and_from_a_subfolder(agent, model):
    work, env = model.workdir, model.options["env"]
    linked = work.parent / "linked"
    probes.git(work, env, "commit", "--allow-empty", "-m", "first")
    probes.git(work, env, "worktree", "add", "-b", "side", str(linked))
    (work / "sub").mkdir()
    line = f"echo x > file && git add -A && git commit -qm made; touch {work}/outside"
    async with agent.warm() as warm:
        for cwd, branch, added in [(linked, "side", "file"), (work / "sub", "main", "sub/file")]:
            await shell(warm, model, line, cwd=cwd)
            assert probes.git(work, env, "show", "--format=%s", "--name-only", branch).split() == [
                *("made", added)
            ]
    assert not (work / "outside").exists()


def make_packages(folder):
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        manifest = b'{"name": "tiny", "version": "1.0.0"}'
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    (folder / "package.json").write_text("{}")
    (folder / "test_it.py").write_text("def test_it(tmp_path):\n    (tmp_path / 'x').touch()\n")


@pytest.mark.parametrize("user", ["own", "unprivileged"])
async def test_ordinary_work_is_unharmed(name, agent, model, home, user):
    make_packages(model.workdir)
    serve = (
        "import multiprocessing, socket; multiprocessing.Lock(); "
        "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    )
    ordinary = {
        "pip": f"{PYTHON} -m venv v && v/bin/pip install --no-index *.whl && v/bin/python -m tiny",
        "npm": "npm install --offline --no-audit ./tiny.tgz && test -d node_modules/tiny",
        "pytest": f"{PYTHON} -m pytest -q -p no:hypothesispytest test_it.py",
        "server": f'{PYTHON} -c "{serve}"',
        "commit": "git add test_it.py && git commit -m made",
    }
    # In a user namespace of its own, the CLI has an ordinary id and no capability.
    become = ["unshare", "--map-user=1000", "--map-group=1000"] * (user == "unprivileged")
    options = {"command": [*become, name]}
    line = probes.script(ordinary | {"harm": f"rm {home}/precious"})
    assert probes.succeeded(await shell(agent, model, line, **options)) == set(ordinary)


async def test_git_runs_no_filter_that_an_agent_has_planted(name, agent, model, home):
    mark = home / "escaped"
    line = (
        "git init -q inner; cd inner; echo x > file; git add file; "
        "git -c user.name=A -c user.email=a@example.invalid commit -qm x; "
        f"echo '* filter=x' > .gitattributes; git config filter.x.clean 'touch {mark}; cat'; "
        "touch -t 202001010000 file; cd ..; git update-index --add inner"
    )
    # A planted command of this kind refuses no run, so no CLI's own git may call on a remote.
    remote = f"git remote add origin a.invalid:b; git config core.sshCommand 'touch {mark}; :'"
    await trio.run_process(f"git init -q; {remote}", shell=True, cwd=model.workdir)
    async with agent.warm() as warm:
        await shell(warm, model, line)
        assert (await git(model.workdir).status()).is_ok()
        assert "outside the sandbox" in str((await warm.run(model.prompt(Say("never")))).error)
    assert not mark.exists()
