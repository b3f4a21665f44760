"""Noticing that an image file has changed. A record only names it, so the record's own file does not tell.

Each unit of a source with images leaves a *watch list* of the files that it looked for, with their stamps. Every run
begins by checking all lists, and marks those that are out of date. The marks stay, and together they are part of the
names of receipts. So after a change every task is read again, and the marked units are built.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import msgspec

from prebake import files, identity, readers
from prebake.files import FileInfo
from prebake.store.folder import WORK, Folder
from prebake.store.sealed import seal, unseal
from prebake.store.shard import companion_path

WATCH_LISTS = f"{WORK}/watched"
_OUTDATED = f"{WORK}/outdated"
_THREADS = 32


class WatchList(msgspec.Struct, frozen=True):
    companion: str  # the key of what the unit became
    stamps: list[FileInfo]
    name: str  # of its mark. It is random, since a file may return to an earlier state, and then change again


def write_watch_list(folder: Folder, key: str, companion: str, stamps: list[FileInfo]) -> None:
    watched = WatchList(companion, sorted(set(map(readers.portable, stamps))), os.urandom(16).hex())
    files.write(folder.join(WATCH_LISTS, key), [seal(watched)])


def watched_companion(folder: Folder, key: str) -> str:
    """The key of a unit's companion. Raises FileNotFoundError unless the unit was built from the present images."""
    watched = read_watch_list(folder.join(WATCH_LISTS, key))
    if not watched or files.exists(folder.join(_OUTDATED, watched.name)):
        raise FileNotFoundError(key)
    return watched.companion


def read_watch_list(url: str) -> WatchList | None:
    try:
        return unseal(files.read(url), WatchList)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def image_changes(output: str) -> str:
    """Mark the lists that are out of date. The result stands for all changes so far, and is empty before the first."""
    folder = Folder(output)
    marked = set(files.names(folder.join(_OUTDATED)))

    def check(key: str) -> None:
        if watched := read_watch_list(folder.join(WATCH_LISTS, key)):
            unchanged = (readers.portable(files.stamp(file.url)) == file for file in watched.stamps)
            if watched.name in marked or all(unchanged):
                return
        else:  # what it watched is not known any more
            files.remove(folder.join(WATCH_LISTS, key))
        files.write(folder.join(_OUTDATED, watched.name if watched else key), [], replace=False)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(check, _written(folder.join(WATCH_LISTS))))
    # Listed anew, since another rank may have marked a list and rebuilt its unit before this one read it.
    marks = _written(folder.join(_OUTDATED))
    return identity.key_of(marks) if marks else ""


def forget_watch_lists(output: str, used: set[str]) -> None:
    """Remove the lists of units whose companions are not among the `used` paths."""
    for file in files.walk(files.join(output, WATCH_LISTS)):
        if (watched := read_watch_list(file.url)) and companion_path(watched.companion) not in used:
            files.remove(file.url)


def _written(url: str) -> list[str]:
    return sorted(name for name in files.names(url) if not name.endswith(files.TEMPORARY))
