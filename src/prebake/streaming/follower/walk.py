"""A stream's walk over receipts instead of input."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from prebake.builder.receipts import BuiltUnit, Receipt
from prebake.errors import MissingFile
from prebake.messages import BAD_RECORD
from prebake.store.folder import Folder
from prebake.store.shard import ShardReader
from prebake.streaming.follower.build import FollowedBuild, NotBuilt
from prebake.streaming.protocol.pools import PoolName, Stream
from prebake.streaming.protocol.walk import Walk

_REQUESTS = 16  # at once


class Found(NamedTuple):
    """A short task's units, or one unit of a long task."""

    task: int
    first: int  # the number of the first of them in the task
    units: list[BuiltUnit]


class FollowedReceipts:
    """Remembers the receipts that were read, since a pool is tried again and again until all of it is built."""

    def __init__(self, build: FollowedBuild) -> None:
        self.build = build
        self._outline = build.outline
        self._whole: dict[int, Receipt | None] = {}
        self._partial: dict[int, Receipt] = {}

    def extent(self, task: int, following: Sequence[int] = ()) -> int:
        return (self._partial.get(task) or self._read(task, following)[0]).extent

    def units(self, task: int, start: int = 0, stop: int | None = None) -> Found:
        """Some units of a task; fewer only where it ends."""
        if (known := self._partial.get(task)) and stop is not None and stop <= len(known.units):
            return Found(task, start, known.units[start:stop])
        receipt, whole = self._read(task)
        if not whole and (stop is None or stop > len(receipt.units)):
            raise NotBuilt(task)
        return Found(task, start, receipt.units[start:stop])

    def check(self, found: Sequence[Found], folder: Folder) -> None:
        """Raise NotBuilt for the first task that must be built again. This also fetches what packing reads."""
        stops = self._outline.recipe["on_error"] == "stop"

        def usable(some: Found) -> bool:
            try:
                for unit in some.units:
                    if unit.shard.train.documents or unit.shard.validation.documents:
                        ShardReader(folder.open(unit.shard)).offsets()
            except MissingFile:
                return False
            return not any(unit.disagreed or (stops and BAD_RECORD in unit.skips) for unit in some.units)

        with ThreadPoolExecutor(_REQUESTS if folder.remote else 1) as threads:
            for some, fine in zip(found, list(threads.map(usable, found)), strict=True):
                if not fine:
                    self._whole.pop(some.task, None)
                    self._partial.pop(some.task, None)
                    raise NotBuilt(some.task)

    def _read(self, task: int, following: Sequence[int] = ()) -> tuple[Receipt, bool]:
        if self._outline is not self.build.outline:  # another run, whose receipts may have other names
            self._outline, self._whole, self._partial = self.build.outline, {}, {}
        if not (receipt := self._whole.get(task)):
            if not (receipt := self.build.receipt(task)):
                # The partial one is removed once the whole one is there.
                if partial := self.build.receipt(task, partial=True):
                    self._partial[task] = partial
                    return partial, False
                raise NotBuilt(task)
            self._whole[task] = receipt
            if self.build.folder.remote and (unread := [other for other in following if other not in self._whole]):
                with ThreadPoolExecutor(_REQUESTS) as threads:
                    self._whole.update(zip(unread, threads.map(self.build.receipt, unread), strict=True))
        return receipt, True


class ReceiptWalk(Walk[Found]):
    """A follower's walk. It raises NotBuilt where the build has not come far enough, and cannot go on after that."""

    def __init__(self, receipts: FollowedReceipts, stream: Stream, name: PoolName) -> None:
        super().__init__(receipts.build.task_sources, stream, name)
        self._receipts = receipts

    def _extent(self, task: int, following: list[int]) -> int:
        return self._receipts.extent(task, following)

    def _short_task(self, task: int, size: int) -> Found:
        return self._receipts.units(task)

    def _unit(self, task: int, number: int) -> tuple[Found, int] | None:
        found = self._receipts.units(task, number, number + 1)
        return (found, found.units[0].size) if found.units else None
