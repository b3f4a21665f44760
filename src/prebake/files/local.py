"""Files on a mounted disk."""

import errno
import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from prebake.errors import StorageError
from prebake.files.addresses import display
from prebake.files.base import Chunk, FileInfo

TEMPORARY = ".prebake-tmp"

_STALE_RETRIES = 5
_WAYS_OUT = {
    errno.ENOSPC: "Free some space and run again; what is finished is kept.",
    errno.EDQUOT: "Free some quota and run again; what is finished is kept.",
    errno.EROFS: "Choose a folder that can be written to.",
}


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what failed and what to do. `action` is a verb such as "read"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action != "write":
            raise  # the caller knows what a missing file means
        way_out = _WAYS_OUT.get(error.errno or 0, "Check the path, its permissions and its disk.")
        raise StorageError(f"Cannot {action} {display(path)}: {error.strerror or error}.\n{way_out}") from error


def is_out_of_space(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class LocalFiles:
    def stat(self, url: str) -> FileInfo:
        with explained("read", url):
            status = os.stat(url)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(url)
        return _info(url, status)

    def names(self, url: str) -> list[str]:
        with suppress(FileNotFoundError), explained("list", url):
            return os.listdir(url)
        return []

    def walk(self, url: str) -> Iterator[FileInfo]:
        folders = [url]
        seen = set()  # links may form a loop
        while folders:
            folder = folders.pop()
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            for name in sorted(self.names(folder)):
                path = os.path.join(folder, name)
                try:
                    yield self.stat(path)
                except IsADirectoryError:
                    folders.append(path)
                except FileNotFoundError:
                    if os.path.islink(path):  # listed, so that whoever needs it fails on reading it
                        yield FileInfo(path, 0, "dangling")

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        with explained("read", url):
            for retries_left in range(_STALE_RETRIES, -1, -1):
                try:
                    with open(url, "rb") as file:
                        file.seek(start)
                        data = file.read(-1 if stop is None else stop - start)
                    break
                except OSError as error:
                    # On NFS, another machine has replaced the file meanwhile. Opening it again finds the new one.
                    if error.errno != errno.ESTALE or not retries_left:
                        raise
        return data

    def reader(self, file: FileInfo) -> BinaryIO:
        with explained("read", file.url):
            return open(file.url, "rb")

    def write(self, url: str, chunks: Iterable[Chunk], replace: bool) -> None:
        folder = os.path.dirname(url)
        temporary = os.path.join(folder, f".{os.urandom(8).hex()}{TEMPORARY}")
        try:
            with explained("write", url):
                os.makedirs(folder, exist_ok=True)
                with open(temporary, "xb+") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
                    try:
                        if replace or not _link(temporary, url):
                            os.replace(temporary, url)
                    except FileNotFoundError:
                        if not os.path.isdir(folder):
                            raise
                        file.seek(0)  # another builder has swept it away as a dead one's
                        self.write(url, [file.read()], replace)
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError), explained("remove", url):
            os.unlink(url)


def _info(path: str, status: os.stat_result) -> FileInfo:
    # ctime moves on every write and cannot be set back, unlike mtime.
    return FileInfo(path, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}")


def _link(temporary: str, path: str) -> bool:
    """Publish unless somebody else has: on NFS, replacing a file breaks its readers. False without hard links."""
    try:
        os.link(temporary, path)
    except FileExistsError:
        pass
    except OSError:
        return False
    return True
