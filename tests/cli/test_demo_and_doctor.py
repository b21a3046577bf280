"""The commands that a new user runs first."""

import importlib.metadata
import os
import shutil
import signal
import time
from unittest import mock

import psutil
import pytest

from orca_trio._backends.selection import PROGRAMS
from orca_trio._cli import demo, doctor, main
from orca_trio._sandbox import host, linux
from tests.cli.running import COMMAND, WITH_NO_SANDBOX

WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(pytest=None, hypothesis=None, pydantic=None);"
    "from orca_trio._cli import main; sys.exit(main())"
)


def only_scene(word):
    """The command, with just the scenes that have this word in their title."""
    return [
        *(COMMAND[0], "-c"),
        "import sys; from orca_trio._cli import demo, main;"
        f"demo.SCENES = {{t: scene for t, scene in demo.SCENES.items() if {word!r} in t}};"
        "sys.exit(main())",
    ]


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


def files_made(machine):
    """With the home, the state folder and the temp folder all in the machine's folder."""
    return sorted(set(machine.folder.rglob("*")) - {machine.bin, *machine.bin.iterdir()})


def processes_at_home_in(folder):
    """The demo gives its children a home of their own, somewhere in its temp folder."""
    found = psutil.process_iter(["environ", "cmdline"])
    homes = ((each, (each.info["environ"] or {}).get("HOME", "")) for each in found)
    return [each.info["cmdline"] for each, home in homes if home.startswith(f"{folder}/")]


def test_the_demo_needs_no_agent_no_git_and_no_test_tools_and_leaves_nothing(machine):
    provide(machine, "cat", "sed", "sleep")
    machine.install("npm", "")  # for which a sandbox would make a cache in the home
    machine.env |= {"TMPDIR": str(machine.folder), "XDG_STATE_HOME": str(machine.folder / "state")}
    done = machine.run("demo", command=[COMMAND[0], "-c", WITHOUT_EXTRAS])
    shown = done.stdout.decode()
    assert done.returncode == 0, shown
    assert "scripted" in shown
    assert shown.count("✓") == (11 if host.mechanism().lack else 13)
    assert b"plan skipped" in done.stderr
    assert (files_made(machine), processes_at_home_in(machine.folder)) == ([], [])
    assert shown.index("signal.aborted is True") < shown.index("signal.aborted is False")


def test_the_demo_passes_on_a_host_that_cannot_confine_and_says_so(machine):
    provide(machine, "cat", "sed", "sleep")
    done = machine.run("demo", command=WITH_NO_SANDBOX)
    assert done.returncode == 0, done.stdout
    assert b"no sandbox: it is bare" in done.stdout
    assert b"Not shown, as this host has no sandbox" in done.stdout
    assert b"refused its write" not in done.stdout


@pytest.mark.skipif(bool(host.mechanism().lack), reason="it needs a sandbox")
async def test_the_demo_fails_if_the_write_outside_is_not_refused(monkeypatch, capfd):
    monkeypatch.setattr(demo, "_sandbox", lambda: False)
    monkeypatch.setattr(demo, "SCENES", {"Write outside": demo._write_outside})
    assert await demo.demo(None) == 1
    assert "✗ expected: the command ran, and the system refused" in capfd.readouterr().out


def test_ctrl_c_in_the_middle_of_the_demos_job_leaves_nothing(machine):
    machine.install("sleep", "touch asleep; exec sleep 601")  # the demo goes on waiting for 600
    machine.env["TMPDIR"] = str(machine.folder)
    with machine.start("demo", command=only_scene("job")) as process:
        while not any(machine.folder.glob("*/work/asleep")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert (files_made(machine), processes_at_home_in(machine.folder)) == ([], [])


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
