"""Receipts: what became of each task, so that an unchanged file is not even read again."""

import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import msgspec

from prebake import files, identity, readers
from prebake.builder.plan import BuildSettings
from prebake.messages import BAD_RECORD
from prebake.readers import Task
from prebake.store.folder import Folder
from prebake.store.images import is_whole
from prebake.store.outline import RECEIPTS, BuiltUnit, Receipt, read_units, receipt_path
from prebake.store.sealed import read_sealed, seal


class Receipts:
    """The receipts of one recipe in one output folder."""

    def __init__(self, folder: Folder, settings: BuildSettings) -> None:
        self._folder = folder
        self._settings = settings

    def name(self, task: Task) -> str:
        reuse, unit_size = self._settings.receipt_keys[task.source], self._settings.recipe.unit_size
        read = _files_key(reuse, unit_size, task.scale, *[span.file for span in task.ranges])
        # The source's number is left out, so that receipts outlast a new order of sources.
        return identity.key_of(read, [(span.start, span.stop) for span in task.ranges], task.limit, task.units)

    def write(self, task: Task, built: Iterable[BuiltUnit], unit: int | None = None) -> None:
        """Write the receipt of a whole task, or of one `unit` of a long one."""
        kept = [msgspec.structs.replace(one, reused=True) for one in built]
        extent = readers.extent(task, self._settings.recipe.sources[task.source])
        receipt, name = Receipt(kept, extent, socket.gethostname(), _stamps(task)), self.name(task)
        files.write(self._folder.join(receipt_path(name, unit)), [seal(receipt)])
        for number in range(len(kept) + 1 if unit is None and self.is_long(task) else 0):
            files.remove(self._folder.join(receipt_path(name, number)))

    def divide(self, task: Task) -> None:
        """Turn a long task's receipt back into one for each unit, so that some of those can be built again."""
        if whole := read_sealed(self._folder.join(receipt_path(name := self.name(task))), Receipt):
            for number in range(len(whole.units) + 1):
                one = msgspec.structs.replace(whole, units=whole.units[number : number + 1])
                files.write(self._folder.join(receipt_path(name, number)), [seal(one)])
        files.remove(self._folder.join(receipt_path(name)))

    def is_long(self, task: Task) -> bool:
        """Whether its units may be read before all of them are built."""
        recipe = self._settings.recipe
        return readers.extent(task, recipe.sources[task.source]) > 2 * recipe.unit_size

    def read(self, task: Task, first: int = 0, stop: int | None = None) -> list[BuiltUnit] | None:
        """What an earlier run made of these units of a task, or None unless all of that is there and can be used."""
        receipt = read_units(self._folder, self.name(task), first, stop)
        if not receipt or (receipt.host == socket.gethostname() and receipt.stamps != _stamps(task)):
            return None
        try:
            whole = all(is_whole(self._folder, unit.shard) for unit in receipt.units)
        except FileNotFoundError:
            return None
        must_stop = self._settings.recipe.on_error == "stop" and any(BAD_RECORD in unit.skips for unit in receipt.units)
        return receipt.units if whole and not must_stop else None

    def read_all(self, tasks: Sequence[Task]) -> list[list[BuiltUnit] | None]:
        """What `read` gives for each task, from one listing of the folder."""
        present = self._names()

        def read(batch: Sequence[Task]) -> list[list[BuiltUnit] | None]:
            return [self.read(task) if present & {(name := self.name(task)), f"{name}-0"} else None for task in batch]

        if not present:
            return [None] * len(tasks)
        with ThreadPoolExecutor(32 if self._folder.remote else 4) as threads:
            batches = threads.map(read, (tasks[start : start + 16] for start in range(0, len(tasks), 16)))
            return [receipt for batch in batches for receipt in batch]

    def extents(self, tasks: Sequence[Task]) -> list[int]:
        """What `readers.extent` gives for some built tasks, without opening their files again."""

        def extent(task: Task) -> int:
            receipt = read_units(self._folder, self.name(task))
            return receipt.extent if receipt else readers.extent(task, self._settings.recipe.sources[task.source])

        with ThreadPoolExecutor(32) as threads:
            return list((threads.map if self._folder.remote else map)(extent, tasks))

    def cover(self, tasks: Iterable[Task]) -> bool:
        """Whether all of these tasks have been built, by whichever process."""
        present = self._names()
        names = map(self.name, tasks)
        return all(name in present or (f"{name}-0" in present and read_units(self._folder, name)) for name in names)

    def _names(self) -> set[str]:
        return {name.removesuffix(".json") for name in files.names(self._folder.join(RECEIPTS))}


@lru_cache(64)  # a large file has many tasks
def _files_key(reuse: str, unit_size: int, scale: int, *read: files.FileInfo) -> str:
    if scale > 1:  # a new commit on the hub may change an image, and leave the file that names it alone
        reuse = identity.key_of(reuse, scale, [file.url for file in read if files.is_fixed(file.url)])
    return identity.receipt_key(reuse, unit_size, list(map(readers.portable, read)))


def _stamps(task: Task) -> str:
    return identity.key_of([span.file.stamp for span in task.ranges])
