"""Keep a stream's cache under its limit. Evicting never changes a row: what is needed again is built again."""

import os
from collections.abc import Iterable
from contextlib import suppress

from prebake import files
from prebake.errors import UsageError
from prebake.recipe.values import format_size
from prebake.store.folder import IMAGES, MANIFEST, TENSOR_FOLDERS
from prebake.store.manifest import read_manifest
from prebake.store.outline import RECEIPTS
from prebake.store.tensors import Stored
from prebake.store.versions import used_paths

_EVICTABLE = tuple(f"{folder}/" for folder in (*TENSOR_FOLDERS, IMAGES, RECEIPTS))
_SLACK = 64 * 1024  # for receipts and other small files


class Space:
    """The cache's files while one request is served. `needed` paths are never evicted, and `held` ones last."""

    def __init__(self, cache: str, limit: int, needed: Iterable[str], held: Iterable[str]) -> None:
        self._cache, self._limit = cache, limit
        self._sizes: dict[str, int] = {}
        ages = {}
        for folder, _, names in os.walk(cache):
            for name in names:
                path = os.path.relpath(os.path.join(folder, name), cache)
                with suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    self._sizes[path], ages[path] = status.st_size, status.st_mtime_ns
        self._used = sum(self._sizes.values()) + _SLACK
        self._needed, self._held = set(needed), set(held)
        self._finished = MANIFEST in self._sizes
        if self._finished:  # somebody's dataset, which a stream must not take apart
            self._needed.update(used_paths(cache, [read_manifest(cache)]))
        evictable = (path for path in self._sizes if path.startswith(_EVICTABLE))
        self._next_out = sorted(evictable, key=lambda path: (path in self._held, ages[path]), reverse=True)

    def spare(self) -> int:
        """The room that can be had without evicting what a reader holds."""
        idle = (path for path in self._next_out if path not in self._held and path not in self._needed)
        return self._limit - self._used + sum(self._sizes[path] for path in idle)

    def holds_back(self) -> bool:
        """Whether readers that move on would leave more room."""
        return bool(self._held - self._needed)

    def keep(self, written: Iterable[Stored]) -> None:
        """Count files that the request needs."""
        for file in written:
            self._needed.add(file.path)
            self._used += file.size - self._sizes.get(file.path, 0)
            self._sizes[file.path] = file.size

    def make_room(self, size: int, *, from_readers: bool) -> bool:
        """Evict until `size` more bytes fit, and say whether they do. Held files go only with `from_readers`."""
        while self._used + size > self._limit and self._next_out:
            if self._next_out[-1] in self._held and not from_readers:
                break
            if (path := self._next_out.pop()) not in self._needed:
                files.remove(files.join(self._cache, path))
                self._used -= self._sizes.pop(path)
        return self._used + size <= self._limit

    def too_small(self, size: int, window: int) -> UsageError:
        """The error for `size` bytes that did not fit. `window` is about what the request takes."""
        way_out = f"Raise cache_limit to {format_size(self._used + 3 * max(size, window))}, or lower shuffle_window"
        if self._finished:
            way_out = "The cache holds a finished dataset, which is never evicted: open that, or use another folder"
        return UsageError(
            f"cache_limit is {format_size(self._limit)}, and the rows being read need "
            f"{format_size(self._used + size)} or more.\n{way_out}."
        )
