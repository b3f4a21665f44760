"""Files that lie in no folder, and so end with the processes that have them open, however those end.

Such a file goes by a path at which nothing is written. A process on the same machine opens it when it unpickles
settings that hold that path.
"""

import os
import re
import tempfile
from collections import Counter
from contextlib import suppress
from typing import IO, Any

from prebake.errors import UsageError

UNSTORED = "unstored"  # the last folder of such a path
_PATH = re.compile(rf"/{UNSTORED}/[0-9a-f]{{32}}\.(?:jsonl|arrow)$")
_HAS_PROC = os.path.isdir("/proc/self/fd")

_files: dict[str, IO[bytes]] = {}  # by path
_users: Counter[str] = Counter()


def is_unstored(url: str) -> bool:
    return _PATH.search(url) is not None


def new_file(folder: str) -> IO[bytes]:
    """Without /proc, other processes can only open a file that has a name. It is removed when it is closed."""
    return tempfile.TemporaryFile(dir=folder) if _HAS_PROC else tempfile.NamedTemporaryFile(dir=folder)


def keep(url: str, file: IO[bytes]) -> None:
    """Let a `new_file` be read at this path, which stands for its content, until `release` or the process's end."""
    _users[url] += 1
    if _files.setdefault(url, file) is not file:
        file.close()


def release(url: str) -> None:
    if _users[url] == 1:
        _files.pop(url).close()
    _users.subtract([url] if _users[url] else [])


def real_path(url: str) -> str:
    """Where any process on this machine can open the file, for as long as this one keeps it."""
    if url not in _files:
        raise UsageError(f"{url} stands for another program's records, which are not stored.\nGive them again.")
    return f"/proc/{os.getpid()}/fd/{_files[url].fileno()}" if _HAS_PROC else _files[url].name


class Handover:
    """Unpickling it keeps the file in the new process too, which may outlive this one."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __reduce__(self) -> tuple[Any, ...]:
        if self._url not in _files:
            return tuple, ()
        return _take_over, (self._url, path := real_path(self._url), _identity(path))


def _take_over(url: str, path: str, expected: tuple[int, ...]) -> None:
    with suppress(OSError):  # as on another machine
        if url not in _files and _identity(path) == expected:
            keep(url, open(path, "rb"))  # noqa: SIM115


def _identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_mtime_ns
