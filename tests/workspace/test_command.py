import os
import sys

import pytest
import trio

from orca_trio import Command, CommandFailed, FileSystem, command, fs, gh, git, or_throw
from orca_trio._values.ambient import working_in
from orca_trio._workspace import overriding
from tests.support import processes_with, until

from .repositories import error_of


async def shell(script, **options):
    return await command().run(["sh", "-c", script], **options)


async def test_success_gives_both_streams_and_the_duration():
    output = or_throw(await shell(r"printf 'é\377'; echo warn >&2"))
    assert (output.stdout, output.stderr, output.truncated) == ("é\ufffd", "warn\n", False)
    assert output.duration > 0


async def test_failure_gives_the_exit_code_and_output():
    error = error_of(await shell("echo out; echo bad >&2; exit 3"), CommandFailed)
    assert (error.exit_code, error.stdout, error.stderr) == (3, "out\n", "bad\n")


async def test_death_by_signal_is_a_failure():
    assert error_of(await shell("kill -9 $$"), CommandFailed).exit_code == -9


async def test_a_command_that_cannot_start_says_why(tmp_path):
    missing = error_of(await command().run([tmp_path / "absent"]), CommandFailed)
    homeless = error_of(await shell("true", cwd=tmp_path / "absent"), CommandFailed)
    assert (missing.exit_code, homeless.exit_code) == (None, None)
    assert "was not found" in missing.stderr
    assert "cannot work in the directory" in homeless.stderr


async def test_timeout_is_a_failure_even_if_the_command_then_exits_with_zero(tmp_path):
    mark = {"TOOLS_MARK": str(tmp_path)}
    result = await shell("trap 'exit 0' TERM; sleep 100 & wait", timeout=0.2, env=mark)
    error = error_of(result, CommandFailed)
    assert error.exit_code is None
    assert "timed out after 0.2 s" in error.stderr
    assert not processes_with("TOOLS_MARK", str(tmp_path))


async def test_a_daemon_holding_the_pipe_neither_delays_nor_survives(tmp_path):
    result = await shell("(nohup sleep 1000 &); echo done", env={"TOOLS_MARK": str(tmp_path)})
    assert or_throw(result).stdout == "done\n"
    assert not processes_with("TOOLS_MARK", str(tmp_path))


async def test_cancellation_leaves_nothing_running(tmp_path):
    async def run():
        await shell("sleep 1000 & touch up; wait", cwd=tmp_path, env={"TOOLS_MARK": str(tmp_path)})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await until((tmp_path / "up").exists)
        nursery.cancel_scope.cancel()
    assert not processes_with("TOOLS_MARK", str(tmp_path))


async def test_stdin_is_given_whole_and_never_inherited():
    text = "é" * 300_000
    assert or_throw(await command().run(["cat"], stdin=text)).stdout == text
    probe = "import os, sys; print(os.fstat(0).st_ino, len(sys.stdin.read()))"
    inode, length = or_throw(await command().run([sys.executable, "-c", probe])).stdout.split()
    assert int(inode) != os.fstat(0).st_ino
    assert length == "0"


async def test_long_output_keeps_its_end_and_says_that_it_was_cut():
    output = or_throw(await shell("printf 0123456789", max_output=4))
    assert (output.stdout, output.truncated) == ("[6 earlier bytes cut]\n6789", True)


async def test_secrets_are_kept_out_of_errors():
    secret = "it's-a-placeholder"
    argv = ["sh", "-c", 'echo "$0"; echo "$MY_TOKEN" >&2; exit 1', secret]
    error = error_of(await command().run(argv, env={"MY_TOKEN": secret}), CommandFailed)
    assert "placeholder" not in repr(error)
    assert error.stderr == "<MY_TOKEN>\n"


async def test_directory_is_resolved_at_each_call_and_none_unsets(tmp_path, monkeypatch):
    monkeypatch.setenv("UNWANTED", "set")
    (tmp_path / "sub").mkdir()
    tool = command()
    with working_in(tmp_path):
        argv = ["sh", "-c", "pwd -P; echo ${UNWANTED-unset}"]
        output = or_throw(await tool.run(argv, cwd="sub", env={"UNWANTED": None}))
    assert output.stdout == f"{tmp_path.resolve()}/sub\nunset\n"


@pytest.mark.parametrize(
    ("argv", "options", "raised"),
    [
        ("ls -l", {}, TypeError),
        (["sleep", 1], {}, TypeError),
        ([], {}, ValueError),
        (["true"], {"timeout": 0}, ValueError),
        (["true"], {"env": {"A": 1}}, TypeError),
        (["true"], {"stdin": 0}, TypeError),
    ],
)
async def test_misuse_raises(argv, options, raised):
    with pytest.raises(raised):
        await command().run(argv, **options)


async def test_nothing_starts_in_a_cancelled_scope(tmp_path):
    with trio.CancelScope() as scope:
        scope.cancel()
        await shell("touch ran", cwd=tmp_path)
    assert scope.cancelled_caught
    assert not (tmp_path / "ran").exists()


def test_nested_overrides_merge_and_end_with_their_block():
    outer, inner, files, repository, hub = Command(), Command(), FileSystem(), git(), gh()
    with overriding(command=outer, fs=files, git=repository):
        with overriding(command=inner, gh=hub):
            assert (command(), fs(), git(), gh()) == (inner, files, repository, hub)
        assert command() is outer
        assert gh() is not hub
    assert fs() is not files
