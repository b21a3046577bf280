"""The commands that a new user runs first."""

import importlib.metadata
import os
import shutil
from unittest import mock

import pytest

from orca_trio._backends.selection import PROGRAMS
from orca_trio._cli import doctor, main
from orca_trio._sandbox import host, linux
from tests.cli.running import COMMAND, WITH_NO_SANDBOX

WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(pytest=None, hypothesis=None, pydantic=None);"
    "from orca_trio._cli import main; sys.exit(main())"
)


@pytest.fixture(autouse=True)
def throwaway_home(tmp_path):
    """Keeps a doctor that runs in this process away from the developer's own logins."""
    with mock.patch.dict(
        os.environ, {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}, clear=True
    ):
        yield


def provide(machine, *programs):
    for name in programs:
        (machine.bin / name).symlink_to(shutil.which(name))


def test_the_demo_needs_no_agent_no_git_and_no_test_tools(machine):
    provide(machine, "cat", "sed", "sleep")
    done = machine.run("demo", command=[COMMAND[0], "-c", WITHOUT_EXTRAS])
    shown = done.stdout.decode()
    assert done.returncode == 0, shown
    assert "scripted" in shown
    assert shown.count("✓") == 8
    assert shown.index("signal.aborted is True") < shown.index("signal.aborted is False")


def test_the_demo_passes_on_a_host_that_cannot_confine_and_says_so(machine):
    provide(machine, "cat", "sed", "sleep")
    done = machine.run("demo", command=WITH_NO_SANDBOX)
    assert done.returncode == 0, done.stdout
    assert b"no sandbox: it is bare" in done.stdout


def test_the_demo_does_not_take_the_agents_word(machine):
    machine.install("sed", "exit 0")
    done = machine.run("demo")
    shown = done.stdout.decode()
    assert done.returncode == 1
    assert "✓ the outcome is Success" in shown
    assert "✗ expected: after: the same test" in shown


def test_the_demo_names_a_missing_cli(machine, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(machine.bin))
    assert main(["demo", "--backend=pi"]) == 1
    assert PROGRAMS["pi"].install_command in capsys.readouterr().err


def test_doctor_compares_versions(machine, monkeypatch, capsys):
    # Each waits for the next to have started, so probing one at a time would never finish.
    meet = 'touch "$0.up"; until [ -e "${0%%/*}/%s.up" ]; do sleep 0.01; done; echo %s'
    machine.install("claude", meet % ("codex", f"{PROGRAMS['claude'].tested_version} Claude"))
    machine.install("codex", meet % ("opencode", "codex-cli 0.9.0"))
    machine.install("opencode", meet % ("claude", "10.0.0"))
    monkeypatch.setenv("PATH", str(machine.bin))
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    for part in ("the tested version", "0.9.0, older", "10.0.0, newer", "Python 3."):
        assert part in shown
    assert f"install: {PROGRAMS['pi'].install_command}" in shown


def test_doctor_gives_up_on_a_cli_that_hangs(machine, monkeypatch, capsys):
    machine.install("claude", "sleep 600")
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setenv("HOME", str(machine.folder))
    monkeypatch.setattr(doctor, "PROBE_SECONDS", 0.2)
    assert main(["doctor"]) == 1
    assert "did not answer in 0.2 s" in capsys.readouterr().out


def test_doctor_quotes_a_broken_cli_harmlessly(machine, monkeypatch, capsys):
    machine.install("pi", r"printf 'no \033[2Jnode' >&2; exit 3")
    monkeypatch.setenv("PATH", str(machine.bin))
    assert main(["doctor"]) == 1
    assert r"exited with 3 no \u001b[2Jnode" in capsys.readouterr().out


def test_doctor_names_the_flag_on_a_host_that_cannot_confine(machine, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setattr(host, "mechanism", lambda: host.Mechanism("it is bare"))
    assert main(["doctor"]) == 0
    assert "none, as it is bare\n! sandbox  `run` needs --no-sandbox" in capsys.readouterr().out


@pytest.mark.skipif(not host.mechanism().landlock, reason="it needs Landlock")
def test_doctor_says_what_an_old_kernel_lacks(machine, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setattr(host, "mechanism", lambda: host.Mechanism(landlock=1))
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    for part in ("Landlock 1 confines", "cannot rename", "Docker", "no shell", "writable folder"):
        assert part in shown
    assert [len(linux.lacks(version)) for version in (1, 2, 3, 6, 9)] == [4, 3, 2, 1, 0]


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"orca-trio {importlib.metadata.version('orca-trio')}\n"


def test_doctor_works_when_its_parent_left_sigchld_ignored(machine):
    machine.install("claude", f"echo {PROGRAMS['claude'].tested_version}")
    code = f"import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); {WITHOUT_EXTRAS}"
    assert b"the tested version" in machine.run("doctor", command=[COMMAND[0], "-c", code]).stdout
