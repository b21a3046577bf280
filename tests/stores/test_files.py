"""The atomic write beneath the snapshot store."""

import errno
import os
import stat
from unittest import mock

import pytest

from orca_trio import FileSystemError
from orca_trio._files import file_error, write_atomically


def test_a_write_follows_a_symlink_and_keeps_the_mode(tmp_path):
    script, link = tmp_path / ("s" * 255), tmp_path / "link"
    script.touch()
    script.chmod(0o751)
    link.symlink_to(script.name)
    write_atomically(link, b"new\r\n")
    assert link.is_symlink()
    assert script.read_bytes() == b"new\r\n"
    assert stat.S_IMODE(script.stat().st_mode) == 0o751


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(tmp_path / "new", b"")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_the_data_is_synced_before_the_rename_and_the_folder_after(tmp_path):
    file, synced = tmp_path / "file", []

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_ino, file.exists()))

    with mock.patch("os.fsync", record):
        write_atomically(file, b"data")
    assert synced == [(file.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "Full")):
        with pytest.raises(OSError, match="Full") as failure:
            write_atomically(file, b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
    expected = FileSystemError(str(file), "Full; free some space and try again")
    assert file_error(file, failure.value) == expected


@pytest.mark.parametrize(("make", "cause"), [(os.mkfifo, "regular file"), (os.mkdir, "directory")])
def test_only_a_regular_file_is_replaced(make, cause, tmp_path):
    make(tmp_path / "special")
    with pytest.raises(OSError, match=cause):
        write_atomically(tmp_path / "special", b"")
