"""A worker checks its input against what the driver listed, perhaps through another mount."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from prebake import DataError, StorageError, files
from prebake.files import local
from prebake.readers.stored import check_unchanged
from tests.support import wait_until


def test_other_inodes_are_no_change_but_a_replaced_file_is(tmp_path, monkeypatch):
    (path := tmp_path / "d.txt").write_text("old")
    here = path.stat()
    there = {name: getattr(here, name) for name in dir(here) if name.startswith("st_")} | {"st_ino": here.st_ino + 1}
    with monkeypatch.context() as driver:
        driver.setattr("os.stat", lambda _: SimpleNamespace(**there))
        listed = files.stat(str(path))
    assert listed.stamp != files.stat(str(path)).stamp
    check_unchanged(listed)

    (other := tmp_path / "other").write_text("new")
    wait_until(lambda: shutil.copystat(path, other) or other.stat().st_ctime_ns != here.st_ctime_ns)
    os.replace(other, path)  # the same size and modification time
    with pytest.raises(DataError, match="changed while it was read"):
        check_unchanged(listed)


def test_a_stale_handle_is_opened_again_a_few_times(tmp_path, monkeypatch):
    (path := tmp_path / "beat").write_bytes(b"alive")
    failures = [2]

    def stale_at_first(*arguments):
        failures[0] -= 1
        if failures[0] >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return open(*arguments)

    monkeypatch.setattr(local, "open", stale_at_first, raising=False)
    assert files.read(str(path)) == b"alive"
    failures[0] = 100
    with pytest.raises(StorageError, match="Stale file handle"):
        files.read(str(path))
