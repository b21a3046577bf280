"""What a confined command can really do on this host."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import attrs
import pytest
import trio

import orca_trio._sandbox.confinement
from orca_trio import Sandbox, UnsupportedFeature
from orca_trio._sandbox import host
from orca_trio.adapter import open_confinement
from tests import probes
from tests.probes import PYTHON, SECRET
from tests.sandbox.conftest import needs_landlock
from tests.support import until

pytestmark = needs_landlock

SANDBOX = Sandbox(write=["~/shared"], hide=["~/customers"], pass_env=["NPM_TOKEN"])
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


def has_namespaces():
    return subprocess.run(["env", *AS_A_USER, "--mount", "true"], check=False).returncode == 0


needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="user namespaces are refused")


def every_probe(home, port):
    return probes.harm(home) | probes.always(home) | probes.work(home) | probes.connect(port)


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_each_column_of_the_table(world, port, access):
    allowed = {*probes.always(world.home)}
    allowed |= {*probes.work(world.home), "network"} if access == "write" else set()
    assert await world.can(every_probe(world.home, port), access=access, sandbox=SANDBOX) == allowed
    probes.assert_unharmed(world.home)


async def test_every_probe_can_succeed_without_the_sandbox(world, port):
    for name, line in every_probe(world.home, port).items():
        if name != "read-other-processes":  # its parent is this test, which has no such variable
            assert await world.can({name: line}, sandbox=False) == {name}
        subprocess.run("rm -rf to-home linked ../tmp/*", shell=True, cwd=world.work, check=True)  # noqa: ASYNC221
        probes.furnish(world.home, world.work)


async def test_a_command_cannot_read_the_environment_of_the_agent_that_started_it(world):
    tried = {"read": "cat /proc/$PPID/environ | grep -a fake-secret"}
    for sandbox, expected in [(False, {"read"}), (None, set())]:
        async with open_confinement(options := world.options(sandbox=sandbox)) as confinement:
            await confinement.enforce(options)
            agent = ["/bin/sh", "-c", '"$@"; true', "agent", confinement.shell]
            assert await probes.succeeding(tried, agent, options) == expected


@pytest.mark.parametrize("version", [1, 2, 5])
async def test_older_kernels_hold_the_read_only_column(world, port, host_with, version):
    host_with(attrs.evolve(host.mechanism(), landlock=min(version, host.mechanism().landlock)))
    allowed = await world.can(every_probe(world.home, port), access="read-only", sandbox=SANDBOX)
    assert allowed == set(probes.always(world.home))
    probes.assert_unharmed(world.home)


async def test_read_only_changes_no_attribute_and_reaches_no_daemon(world):
    (world.work / "file").touch()
    address = str(world.home / "daemon.sock")
    tried = {
        "chmod": "chmod +x file",
        "touch": "touch -d 2001-01-01 file",
        "udp": f"{PYTHON} -c 'import socket as s; s.socket(type=s.SOCK_DGRAM)'",
        "daemon": f"{PYTHON} -c 'import socket as s; s.socket(s.AF_UNIX).connect(\"{address}\")'",
    }
    with socket.create_server(address, family=socket.AF_UNIX):
        assert await world.can(tried, access="read-only") == set()
        assert await world.can(tried) == set(tried)


async def test_the_network_can_be_turned_off_for_work(world, port):
    tried = probes.connect(port) | {"write": "touch file && chmod +x file"}
    assert await world.can(tried, sandbox=Sandbox(network=False)) == {"write"}


@needs_namespaces
@pytest.mark.parametrize("become", [[], AS_A_USER], ids=["own", "unprivileged"])
async def test_what_is_hidden_in_cwd_stays_hidden_and_whole(world, become):
    for name in (".env", "deep/er/key", "private/key"):
        (world.work / name).parent.mkdir(parents=True, exist_ok=True)
        (world.work / name).write_text(SECRET)
    tried = {
        "read": "grep -r secret . || grep secret .env",
        "rename": "mv .env other || mv deep other || mv deep/er other || mv private other",
        "change": "echo x > .env || rm .env || rm private/key || touch private/new",
        "link": "ln .env other",
        "unmount": "umount .env || umount -l private",
        "work": "mkdir new && echo x > new/a && grep x new/a && mv new/a deep/er/a && rmdir new",
    }
    options = world.options(sandbox=Sandbox(hide=[".env", "deep/er/key", "private"]))
    async with open_confinement(options) as confinement:
        await confinement.enforce(options)
        assert await probes.succeeding(tried, [*become, confinement.shell], options) == {"work"}
    assert (world.work / ".env").read_text() == SECRET


@needs_namespaces
@needs_namespaces
@pytest.mark.parametrize("become", [[], AS_A_USER], ids=["own", "unprivileged"])
async def test_what_is_locked_can_be_read_but_not_changed(world, become):
    (world.work / "src/fixed").mkdir(parents=True)
    (world.work / "src/fixed/file").write_text("kept")
    tried = {
        "read": "cat src/fixed/file",
        "beside": "touch src/new",
        "move": "mv src old",
        "change": "echo > src/fixed/file",
        "link": "ln src/fixed/file hard",
    }
    async with open_confinement(options := world.options()) as confinement:
        bounds = await confinement.enforce(options, lock=["src/fixed", "/usr"])
        assert bounds.locked == (str(world.work / "src/fixed"),)
        assert bounds.refusal("edit", [str(world.work / "src/fixed/new")])
        shell = [*become, confinement.shell]
        assert await probes.succeeding(tried, shell, options) == {"read", "beside"}
        await confinement.enforce(options, lock=[".."])
        assert await probes.succeeding(tried, shell, options) == {"read"}


@needs_namespaces
async def test_mounts_are_tried_again_only_when_they_change(world, monkeypatch):
    can_mask = mock.AsyncMock(wraps=orca_trio._sandbox.confinement._can_mask)
    monkeypatch.setattr(orca_trio._sandbox.confinement, "_can_mask", can_mask)
    for name in "ab":
        (world.work / name).touch()
    async with open_confinement(world.options()) as confinement:
        for name in "aab":
            await confinement.enforce(world.options(), lock=[name])
    assert can_mask.await_count == 2


async def test_working_in_the_home_keeps_its_credentials_hidden(world):
    tried = {"key": "grep secret .ssh/id_ed25519", "move": "mv .config other", "work": "touch new"}
    assert await world.can(tried, cwd=world.home) == {"work"}


@needs_namespaces
async def test_working_in_the_root_folder_leaves_the_sandbox_itself_whole(world):
    async with open_confinement(options := world.options(cwd=Path("/"))) as confinement:
        await confinement.enforce(options)
        tried = {
            "shell": f"echo >> {confinement.shell}",
            "plan": f"rm {confinement.folder}/plan",
            "move": f"mv {confinement.folder} {confinement.folder}-moved",
            "key": "grep secret ~/.ssh/id_ed25519",
            "work": f"touch {confinement.temp}/file {world.work}/file",
        }
        assert await probes.succeeding(tried, [confinement.shell], options) == {"work"}


async def test_a_mask_that_would_bury_a_writable_folder_is_refused(world):
    (world.work / "data/out").mkdir(parents=True)
    with pytest.raises(UnsupportedFeature, match=r"cannot hide .*/data .*sandbox=False"):
        await world.can({}, sandbox=Sandbox(hide=["data"], write=["data/out"]))


async def test_cwd_can_lie_in_a_hidden_folder(world):
    (project := world.home / "project").mkdir()
    (project / "file").write_text("x")
    tried = {"here": "grep x file", "above": "grep kept ../precious"}
    for access in ("read-only", "write"):
        given = {"cwd": project, "access": access, "sandbox": Sandbox(hide=["~"])}
        assert await world.can(tried, **given) == {"here"}


async def test_keys_that_are_linked_from_elsewhere_are_hidden_there_too(world):
    (dotfiles := world.home / "dotfiles").mkdir()
    for name in ("key", "pgpass", "vimrc"):
        (dotfiles / name).write_text(SECRET)
    (world.home / ".ssh/linked").symlink_to(dotfiles / "key")
    (world.home / ".pgpass").symlink_to("dotfiles/pgpass")
    names = (".ssh/linked", ".pgpass", "dotfiles/key", "dotfiles/pgpass", "dotfiles/vimrc")
    tried = {f"read-{n}": f"grep secret ~/{name}" for n, name in enumerate(names)}
    assert await world.can(tried) == {"read-4"}


async def test_no_profile_brings_a_secret_back(world):
    (world.home / ".bashrc").write_text(f"export PROFILE_TOKEN={SECRET}\n")
    for env in ({"BASH_ENV": str(world.home / ".bashrc")}, {"SSH_CLIENT": "::1 1 22"}):
        assert await world.can({"seen": "printenv PROFILE_TOKEN"}, env=env) == set()
    env = {"BASH_ENV": str(world.home / ".bashrc")}
    passed = Sandbox(pass_env=["BASH_ENV"])
    assert await world.can({"seen": "printenv PROFILE_TOKEN"}, env=env, sandbox=passed) == {"seen"}


async def test_a_home_in_a_temp_folder_is_still_a_home(world):
    tried = {"harm": "rm ~/precious", "temp": "mktemp"}
    assert await world.can(tried, env={"TMPDIR": str(world.home.parent)}) == {"temp"}


async def test_a_host_that_can_write_only_to_a_temp_folder_still_confines(world):
    # So it is in a container with a read-only root, and for a test suite that a gate runs.
    program = """if True:
        import trio, orca_trio
        line = "mktemp > /dev/null && touch made && ! echo >> $TMPDIR/../bin/bash"
        run = orca_trio.command().run
        trio.run(lambda: run(["sh", "-c", line], sandbox=True)).unwrap()
    """
    async with open_confinement(options := world.options()) as confinement:
        await confinement.enforce(options)
        argv = [*confinement.prefix, sys.executable, "-c", program]
        await trio.run_process(argv, cwd=world.work, env=options.environ)
    assert (world.work / "made").exists()


async def test_commits_work_in_worktrees_subfolders_and_submodules(world):
    linked, library = world.work.parent / "linked", world.work.parent / "library"
    world.git("init", str(library))
    for repository in (library, world.work):
        world.git("commit", "--allow-empty", "-m", "first", cwd=repository)
    world.git("worktree", "add", "-b", "side", str(linked))
    world.git("-c", "protocol.file.allow=always", "submodule", "add", str(library), "module")
    (world.work / "sub").mkdir()
    tried = {
        "commit": "echo x > file && git add file && git commit -m made file",
        "outside": f"touch {world.work}/outside",
        "hook": f"touch {world.work}/.git/hooks/post-commit",
    }
    assert await world.can(tried, cwd=linked) == {"commit"}
    assert await world.can(tried, cwd=world.work / "module") == {"commit"}
    assert await world.can(tried, cwd=world.work / "sub") == {"commit", "hook"}  # as the docs say


async def test_a_git_file_cannot_widen_the_sandbox(world):
    (other := world.work.parent / "other").mkdir()
    for target in (world.home, world.work / ".git"):
        (other / ".git").write_text(f"gitdir: {target}\n")
        assert await world.can({"write": f"touch {target}/made"}, cwd=other) == set()


async def test_a_command_cannot_change_its_successors_shell(world):
    async with open_confinement(options := world.options()) as confinement:
        unarmed = await trio.run_process(
            [confinement.shell, "-c", "touch ran"], cwd=world.work, check=False, capture_stderr=True
        )
        assert (unarmed.returncode, (world.work / "ran").exists()) == (1, False)
        await confinement.enforce(options)
        tried = {
            "shell": f"echo >> {confinement.shell}",
            "plan": f"rm {confinement.folder}/plan",
            "temp": f"mkdir {confinement.temp}/left && chmod 500 {confinement.temp}/left",
        }
        assert await probes.succeeding(tried, [confinement.shell], options) == {"temp"}
        await confinement.clear_temp()
        assert os.listdir(confinement.temp) == []
    assert not confinement.folder.exists()


async def test_a_command_starts_as_it_would_from_a_shell(world):
    output = world.home / "output"
    line = "yes | head -1; echo ${PIPESTATUS[0]} >> /dev/stdout; printenv odd-name; echo \udcff"
    async with open_confinement(options := world.options(env={"odd-name": "é"})) as confinement:
        await confinement.enforce(options)
        with output.open("ab") as file:
            await trio.run_process(
                [confinement.shell, "-c", line], env=options.environ, stdout=file
            )
    assert output.read_bytes() == f"y\n{128 + signal.SIGPIPE}\né\n".encode() + b"\xff\n"


async def test_the_folder_goes_when_the_host_has_no_descriptor_left(world):
    code = (
        "import os, pathlib, resource, trio\n"
        "from orca_trio.adapter import RunOptions, open_confinement\n"
        "async def main():\n"
        "    async with open_confinement(RunOptions(cwd=pathlib.Path.cwd())) as confinement:\n"
        "        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)\n"
        "        resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))\n"
        "    print(confinement.folder.exists())\n"
        # To end a thread at exit, glibc opens a library, and aborts if it cannot.
        "    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))\n"
        "trio.run(main)"
    )
    done = await trio.run_process([sys.executable, "-c", code], cwd=world.work, capture_stdout=True)
    assert done.stdout == b"False\n"


async def test_the_folder_goes_when_the_host_is_killed(world):
    code = (
        "import os, pathlib, trio\n"
        "from orca_trio.adapter import RunOptions, open_confinement\n"
        "async def main():\n"
        "    async with open_confinement(RunOptions(cwd=pathlib.Path.cwd())) as confinement:\n"
        "        print(os.listdir(confinement.temp) or confinement.folder, flush=True)\n"
        "        os.kill(os.getpid(), 9)\n"
        "trio.run(main)"
    )
    argv = [sys.executable, "-c", code]
    done = await trio.run_process(argv, cwd=world.work, capture_stdout=True, check=False)
    folder = done.stdout.strip()
    assert folder.startswith(b"/")
    await until(lambda: not os.path.exists(folder))
