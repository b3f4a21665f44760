"""What is known of the folders of one commit on the hub. A commit never changes, so nothing is asked twice."""

import posixpath
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

_SINGLE_LISTINGS = 4  # folders that are asked for one by one, before the listing of the whole commit begins


class TreeEntry(NamedTuple):
    path: str
    is_folder: bool
    size: int
    blob_id: str


class TreePage(NamedTuple):
    entries: list[TreeEntry]
    next: str | None  # the address of the page after it


class Tree:
    """Answers questions about files and folders in few API calls.

    A recipe may want one folder of 100,000 files, or a file from each of a hundred folders. So each folder past the
    first few also brings one page of the whole commit's listing, which ends all asking once it is complete. That
    costs at most twice the calls of the better of the two ways.

    `fetch` takes a folder, whether to list all below it, and a page's address or None for the first page.
    """

    def __init__(self, fetch: Callable[[str, bool, str | None], TreePage]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()  # guards all of the below, and is held while asking, so that threads ask once
        self._folders: dict[str, dict[str, TreeEntry]] = {}  # only those whose entries are all known
        self._listings = 0
        self._whole = TreePage([], None)  # as far as it has come

    def entry(self, path: str) -> TreeEntry | None:
        """The file or folder at this path, if there is one."""
        with self._lock:
            return self._listed(posixpath.dirname(path), deep=False).get(path)

    def entries(self, folder: str, deep: bool) -> list[TreeEntry]:
        """What lies directly in a folder, or with `deep` all below it. A missing folder is empty."""
        with self._lock:
            direct = self._listed(folder, deep)
            return list(self._below(folder) if deep else direct.values())

    def _listed(self, folder: str, deep: bool) -> dict[str, TreeEntry]:
        if not self._knows(folder, deep) and self._listings >= _SINGLE_LISTINGS:
            self._continue_whole()
        if not self._knows(folder, deep):
            self._listings += 1
            self._list(folder, deep)
        return self._folders.get(folder, {})

    def _knows(self, folder: str, deep: bool) -> bool:
        if folder in self._folders:
            return not deep or all(entry.path in self._folders for entry in self._below(folder) if entry.is_folder)
        while folder:  # the nearest known folder above it may show that it is missing
            path, folder = folder, posixpath.dirname(folder)
            if folder in self._folders:
                entry = self._folders[folder].get(path)
                return entry is None or not entry.is_folder
        return False

    def _below(self, folder: str) -> Iterator[TreeEntry]:
        waiting = [folder]
        while waiting:
            entries = self._folders.get(waiting.pop(), {}).values()
            waiting += (entry.path for entry in entries if entry.is_folder)
            yield from entries

    def _list(self, folder: str, deep: bool) -> None:
        try:
            entries, following = self._fetch(folder, deep, None)
        except FileNotFoundError:
            return  # not remembered: the hub says the same of a repository that a later login would show
        while following:
            more, following = self._fetch(folder, deep, following)
            entries += more
        self._remember(folder, deep, entries)

    def _continue_whole(self) -> None:
        page = self._fetch("", True, self._whole.next)
        self._whole.entries.extend(page.entries)
        self._whole = TreePage(self._whole.entries, page.next)
        if not page.next:
            self._remember("", True, self._whole.entries)

    def _remember(self, folder: str, deep: bool, entries: list[TreeEntry]) -> None:
        complete: dict[str, dict[str, TreeEntry]] = {folder: {}}
        for entry in entries:
            if deep and entry.is_folder:
                complete.setdefault(entry.path, {})
            # The folders above an entry are added too, as a mirror's deep listing may hold only files.
            while len(entry.path) > len(folder):
                parent = posixpath.dirname(entry.path)
                complete.setdefault(parent, {})[entry.path] = entry
                entry = TreeEntry(parent, True, 0, "")
        self._folders.update(complete)
