"""The cache that the processes of one machine share.

Entries are checked by whoever reads them and appear by renaming, so nothing here needs a lock: a race costs a download.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prebake.files import Chunk, display
from prebake.recipe.values import format_size
from prebake.runtime.processes import has_ended, this_machine

PATIENCE = 10.0  # seconds to wait for another process's download before starting the same
_BLOCK = 4096  # the least that a file takes on disk
_TRIMS = 16  # the cache is trimmed each time this fraction of its limit has been added
_TOUCH_AFTER = 10**8  # nanoseconds; recording every use would double the cost of a warm read
_REMEMBERED = 200_000


def machine_cache() -> str:
    """The folder for downloaded chunks. Deleting it loses nothing."""
    if chosen := os.environ.get("PREBAKE_CACHE"):
        return os.path.abspath(chosen)
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "prebake")
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else os.path.join(tempfile.gettempdir(), f"prebake-{os.getuid()}")


class ChunkCache:
    """Entries named by their content, of which the least recently used make room for new ones."""

    def __init__(self, folder: str | None = None, limit: int | None = None) -> None:
        self.folder = folder or machine_cache()
        self.limit = limit or 20 * 10**9
        self._root = os.path.join(self.folder, "prebake-chunks")  # nothing outside it is ever deleted
        self._checked: dict[str, tuple[int, int, int] | None] = {}  # each key seen here -> the copy that was hashed
        self._bytes_read = self._bytes_again = 0
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.folder, self.limit)

    def has(self, key: str) -> bool:
        return os.access(self._path(key), os.F_OK)

    def read(
        self, key: str, is_sound: Callable[[bytes], bool], start: int = 0, stop: int | None = None
    ) -> bytes | None:
        """Part of an entry, or None if the entry is absent or damaged."""
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY)
        except OSError:
            return None
        try:
            status = os.fstat(descriptor)
            copy = (status.st_ino, status.st_mtime_ns, status.st_size)
            if self._checked.get(key) == copy:
                data = os.pread(descriptor, (status.st_size if stop is None else stop) - start, start)
            elif is_sound(whole := os.pread(descriptor, status.st_size, 0)):
                self._remember(key, copy)
                data = whole[start:stop]
            else:
                os.unlink(self._path(key))
                return None
            if (now := time.time_ns()) - status.st_atime_ns > _TOUCH_AFTER:
                with suppress(OSError):  # it may be another user's
                    os.utime(descriptor, ns=(now, status.st_mtime_ns))
        except OSError:
            return None
        finally:
            os.close(descriptor)
        return data

    def store(self, key: str, data: Chunk) -> None:
        temporary = self._path(f"{key}.{os.urandom(6).hex()}.part")
        if key in self._checked:
            self._count_again(len(data))
        self._remember(key, None)
        try:
            os.makedirs(os.path.dirname(temporary), exist_ok=True)
            self._make_room(len(data))
            with open(temporary, "xb") as file:
                file.write(data)
            os.replace(temporary, self._path(key))
        except OSError as error:
            with suppress(OSError):
                os.unlink(temporary)
            if not isinstance(error, FileNotFoundError):  # somebody has just emptied the cache
                self._warn(
                    "write",
                    f"Cannot write to the cache {display(self.folder)}: {error.strerror}. Data will be downloaded "
                    "each time it is read. Free some space, lower cache_limit, or choose another cache.",
                )

    def claim(self, key: str) -> bool:
        """Announce a download, unless somebody alive has done so lately. Follow True with `release`."""
        path = self._path(f"{key}.claim")
        for _ in range(2):
            try:
                with open(path, "x") as file:
                    file.write(f"{this_machine()} {os.getpid()}\n")
                return True
            except FileExistsError:
                if not _abandoned(path):
                    return False
                self.release(key)
            except OSError:
                with suppress(OSError):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
        return not os.path.exists(path) or _abandoned(path)

    def release(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(f"{key}.claim"))

    def count_read(self, size: int) -> None:
        self._bytes_read += size

    def _remember(self, key: str, copy: tuple[int, int, int] | None) -> None:
        if len(self._checked) >= _REMEMBERED:
            self._checked = {}
        self._checked[key] = copy

    def _count_again(self, size: int) -> None:
        # A later epoch downloads about as much again as it reads. Thrashing downloads many times that.
        self._bytes_again += size
        if self._bytes_again > max(self.limit, 8 * self._bytes_read):
            self._warn(
                "thrash",
                f"The cache is thrashing: {format_size(self._bytes_again)} were downloaded again to read "
                f"{format_size(self._bytes_read)}. Pass a shuffle_window of about {format_size(self.limit / 2)}, "
                f"or raise cache_limit, which is {format_size(self.limit)}.",
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logging.getLogger("prebake").warning(message)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key[0]}/{key}"

    def _make_room(self, size: int) -> None:
        """Trim the cache now and then. To know when, every process adds a byte to one file for each block it stores."""
        tally, step = os.path.join(self._root, "added"), self.limit // _TRIMS
        with open(tally, "ab", buffering=0) as file:
            file.write(bytes(-(-size // _BLOCK)))
            if file.tell() * _BLOCK < step:
                return
        with suppress(FileNotFoundError):
            os.unlink(tally)
        self._trim(self.limit - 2 * step - size)

    def _trim(self, target: int) -> None:
        entries = []
        for folder in os.scandir(self._root):
            for entry in os.scandir(folder.path) if folder.is_dir() else ():
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    busy = entry.name.endswith((".claim", ".part")) and time.time() - status.st_mtime < PATIENCE
                    entries.append((busy, status.st_atime_ns, -(-status.st_size // _BLOCK) * _BLOCK, entry.path))
        total = sum(size for _, _, size, _ in entries)
        for busy, _, size, path in sorted(entries):
            if total <= target or busy:
                break
            with suppress(OSError):
                os.unlink(path)
            total -= size


def _abandoned(claim: str) -> bool:
    try:
        if abs(time.time() - os.stat(claim).st_mtime) > PATIENCE:
            return True
        with open(claim) as file:
            machine, _, pid = file.read().rpartition(" ")
        return pid.endswith("\n") and has_ended(machine, int(pid))
    except (OSError, ValueError):
        return False
