import os

import pytest

from orca_trio import FileSystemError, Ok, fs, or_throw
from orca_trio._values.ambient import working_in

from .repositories import error_of


@pytest.mark.parametrize(
    "data",
    [b"old\r\nb\r\n", b"\xef\xbb\xbfold\n", b"old\rb\nc\r\n", "old\u2028é".encode(), b"old"],
)
async def test_an_edit_changes_nothing_else(tmp_path, data):
    file = tmp_path / "run.sh"
    file.write_bytes(data)
    file.chmod(0o751)
    text = or_throw(await fs().read_text(file))
    or_throw(await fs().write_text(file, text.replace("old", "new")))
    assert file.read_bytes() == data.replace(b"old", b"new")
    assert file.stat().st_mode & 0o777 == 0o751
    assert os.listdir(tmp_path) == ["run.sh"]


async def test_another_encoding_is_an_error_until_it_is_named(tmp_path):
    file = tmp_path / "old.txt"
    file.write_bytes(b"caf\xe9")
    error = error_of(await fs().read_text(file), FileSystemError)
    assert error.path == str(file)
    assert "0xe9 in position 3" in error.message
    assert await fs().read_text(file, encoding="cp1252") == Ok("café")


async def test_text_that_cannot_be_encoded_leaves_the_file_alone(tmp_path):
    file = tmp_path / "a"
    file.write_text("old")
    error_of(await fs().write_text(file, "\ud800"), FileSystemError)
    assert file.read_text() == "old"


async def test_paths_follow_the_ambient_directory_and_folders_are_made(tmp_path):
    with working_in(tmp_path):
        assert await fs().exists("a/b/c") == Ok(False)
        or_throw(await fs().write_text("a/b/c", "text"))
        assert await fs().exists("a/b/c") == Ok(True)
        assert await fs().exists("a/b/c/d") == Ok(False)
    assert (tmp_path / "a/b/c").read_text() == "text"


async def test_what_is_no_file_is_an_error_and_never_a_wait(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        error_of(await fs().read_text(path), FileSystemError)
        error_of(await fs().write_text(path, ""), FileSystemError)
    assert "No such file" in error_of(await fs().read_text(tmp_path / "x"), FileSystemError).message


async def test_exists_does_not_say_no_when_it_cannot_tell(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    error_of(await fs().exists(tmp_path / "loop"), FileSystemError)
