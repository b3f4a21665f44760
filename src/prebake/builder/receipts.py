"""Receipts: what became of each task, so that an unchanged file is not even read again."""

import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from prebake import files, identity, readers
from prebake.builder.plan import BuildSettings
from prebake.messages import BAD_RECORD
from prebake.places import Place
from prebake.readers import FileRange, Task
from prebake.store.folder import WORK, Folder
from prebake.store.images import is_whole
from prebake.store.sealed import seal, unseal
from prebake.store.shard import Shard

RECEIPTS = f"{WORK}/receipts"
PARTIAL = ".partial"  # ends the name of a receipt for the first units of a task, which only followers read


class BuiltUnit(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What became of a unit."""

    shard: Shard
    size: int  # bytes of records
    progress: int  # stored bytes
    lines: int  # counted only where the unit could be a byte range of a file
    skips: dict[str, int] = {}
    notes: dict[str, int] = {}
    places: tuple[Place, ...] = ()  # of its sections, without credentials
    records: int = 0  # good and bad; one may give several documents or skips
    engine: str = ""
    disagreed: bool = False  # the fast engine was caught giving other ids than the reference
    reused: bool = True  # False only for the run that has just written the shard


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """What became of a task. Its name leaves out its files' inodes, which some mounts number anew on each machine."""

    units: list[BuiltUnit]
    extent: int  # as `sources.extent` gives it, which a follower cannot ask
    host: str
    stamps: str  # stands for the whole stamps, which count on that host


class Receipts:
    """The receipts of one recipe in one output folder."""

    def __init__(self, folder: Folder, settings: BuildSettings) -> None:
        self._folder = folder
        self._settings = settings

    def name(self, task: Task) -> str:
        reuse, unit_size = self._settings.receipt_keys[task.source], self._settings.recipe.unit_size
        ranges = tuple(FileRange(readers.portable(span.file), span.start, span.stop) for span in task.ranges)
        if task.scale > 1:  # a new commit on the hub may change an image, and leave the file that names it alone
            reuse = identity.key_of(reuse, [span.file.url for span in task.ranges if files.is_fixed(span.file.url)])
        # The source's number is left out, so that receipts outlast a new order of sources.
        return identity.receipt_key(reuse, unit_size, msgspec.structs.replace(task, source=0, ranges=ranges)) + ".json"

    def write(self, task: Task, built: Iterable[BuiltUnit], *, whole: bool = True) -> None:
        kept = [msgspec.structs.replace(unit, reused=True) for unit in built]
        extent = readers.extent(task, self._settings.recipe.sources[task.source])
        receipt = Receipt(kept, extent, socket.gethostname(), _stamps(task))
        url = self._folder.join(RECEIPTS, self.name(task))
        files.write(url if whole else url + PARTIAL, [seal(receipt)])
        if whole and len(kept) > 1:
            files.remove(url + PARTIAL)

    def read(self, task: Task) -> list[BuiltUnit] | None:
        """What an earlier run made of this task, or None unless all of that is still there and can be used."""
        try:
            receipt = read_receipt(self._folder.join(RECEIPTS, self.name(task)))
            if receipt.host == socket.gethostname() and receipt.stamps != _stamps(task):
                return None
            built = receipt.units
            whole = all(is_whole(self._folder, unit.shard) for unit in built)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        must_stop = self._settings.recipe.on_error == "stop" and any(BAD_RECORD in unit.skips for unit in built)
        return built if whole and not must_stop else None

    def read_all(self, tasks: Sequence[Task]) -> list[list[BuiltUnit] | None]:
        """What `read` gives for each task, from one listing of the folder."""
        present = self._names()

        def read(batch: Sequence[Task]) -> list[list[BuiltUnit] | None]:
            return [self.read(task) if self.name(task) in present else None for task in batch]

        if not present:
            return [None] * len(tasks)
        with ThreadPoolExecutor(32 if self._folder.remote else 4) as threads:
            batches = threads.map(read, (tasks[start : start + 16] for start in range(0, len(tasks), 16)))
            return [receipt for batch in batches for receipt in batch]

    def cover(self, tasks: Iterable[Task]) -> bool:
        """Whether all of these tasks have been built, by whichever process."""
        present = self._names()
        return all(self.name(task) in present for task in tasks)

    def _names(self) -> set[str]:
        return set(files.names(self._folder.join(RECEIPTS)))


def read_receipt(url: str) -> Receipt:
    return unseal(files.read(url), Receipt)


def _stamps(task: Task) -> str:
    return identity.key_of([span.file.stamp for span in task.ranges])
