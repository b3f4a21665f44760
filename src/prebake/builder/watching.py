"""Noticing that a file has changed which no recipe names: an image, or what a transform reads or imports.

Each unit leaves a *watch list* of such files, with their stamps. Every run first checks all lists, and writes a mark
for each that is out of date. The names of receipts depend on the marks, so after a change every task is read again.
A changed image rebuilds only the marked units. A changed file of a transform rebuilds all units that have a transform,
since a transform may remember the file or share it with another.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import msgspec

from prebake import files, identity, readers
from prebake.files import FileInfo
from prebake.store.folder import WORK, Folder
from prebake.store.sealed import read_sealed, seal
from prebake.store.shard import companion_path

WATCH_LISTS = f"{WORK}/watched"
_OUTDATED = f"{WORK}/outdated"
_OF_TRANSFORMS = "transform-"  # begins the names of their lists and marks
_THREADS = 32


class Changes(NamedTuple):
    """A hash of the marks that an output holds, for each sort of watched file. It is empty while there is none."""

    images: str = ""
    transforms: str = ""


class WatchList(msgspec.Struct, frozen=True):
    companion: str  # the key of what the unit became, if these are its images
    stamps: list[FileInfo]
    name: str  # of its mark. It is random, since a file may return to an earlier state, and then change again
    contents: dict[str, str] = {}  # a transform's files by path: a copy or a touch should not build everything again


def write_watch_list(folder: Folder, key: str, companion: str, stamps: list[FileInfo]) -> None:
    watched = WatchList(companion, sorted(set(map(readers.portable, stamps))), os.urandom(16).hex())
    files.write(folder.join(WATCH_LISTS, key), [seal(watched)])


def watch_for_transform(folder: Folder, changes: Changes, opened: list[FileInfo]) -> None:
    """Watch the files that a transform has read, given with the stamps that they had then."""
    stamps, contents = [], {}
    for file in opened:
        content, now = _content(file.url), files.stamp(file.url)
        if now.size >= 0 or now == file:  # one that is gone already was temporary
            stamps.append(readers.portable(file))
            contents[file.url] = content if now == file else "changed meanwhile"
    if stamps:
        name = _OF_TRANSFORMS + identity.key_of(changes.transforms, contents)
        files.write(folder.join(WATCH_LISTS, name), [seal(WatchList("", stamps, name, contents))])


def _content(path: str) -> str:
    """A hash of a file's bytes or of a folder's names."""
    try:
        if os.path.isdir(path):
            return identity.key_of(sorted(os.listdir(os.fsencode(path))))
        with open(path, "rb") as file:
            return identity.content_key(iter(partial(file.read, 2**22), b""))[0]
    except OSError:
        return "unreadable"


def _is_unchanged(file: FileInfo, content: str | None) -> bool:
    same_stamp = readers.portable(files.stamp(file.url)) == file
    # A folder has no stamp.
    return same_stamp if content is None else (same_stamp and file.size >= 0) or _content(file.url) == content


def watched_companion(folder: Folder, key: str) -> str:
    """The key of a unit's companion. Raises FileNotFoundError unless the unit was built from the present images."""
    watched = read_sealed(folder.join(WATCH_LISTS, key), WatchList)
    if not watched or files.exists(folder.join(_OUTDATED, watched.name)):
        raise FileNotFoundError(key)
    return watched.companion


def find_changes(output: str) -> Changes:
    """Mark the lists that are out of date."""
    folder = Folder(output)
    marked = set(files.names(folder.join(_OUTDATED)))

    def check(key: str) -> None:
        if watched := read_sealed(folder.join(WATCH_LISTS, key), WatchList):
            unchanged = (_is_unchanged(file, watched.contents.get(file.url)) for file in watched.stamps)
            if watched.name in marked or all(unchanged):
                return
        else:  # what it watched is not known any more
            files.remove(folder.join(WATCH_LISTS, key))
        files.write(folder.join(_OUTDATED, watched.name if watched else key), [], replace=False)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(check, _written(folder.join(WATCH_LISTS))))
    # Listed anew, since another rank may have marked a list and rebuilt its unit before this one read it.
    marks = _written(folder.join(_OUTDATED))
    groups = ([mark for mark in marks if mark.startswith(_OF_TRANSFORMS) == own] for own in (False, True))
    return Changes(*(identity.key_of(group) if group else "" for group in groups))


def forget_watch_lists(output: str, used: set[str]) -> None:
    """Remove the lists of units whose companions are not among the `used` paths."""
    for file in files.walk(files.join(output, WATCH_LISTS)):
        watched = read_sealed(file.url, WatchList)
        if watched and watched.companion and companion_path(watched.companion) not in used:
            files.remove(file.url)


def _written(url: str) -> list[str]:
    return sorted(name for name in files.names(url) if not name.endswith(files.TEMPORARY))
