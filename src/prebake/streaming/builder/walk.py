"""A builder's walk: it reads the input, and each of its steps can be started on a worker."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prebake import files, readers
from prebake.builder.plan import Plan
from prebake.builder.queue import TaskQueue, finished
from prebake.builder.receipts import BuiltUnit
from prebake.builder.unit import UnitBuilder
from prebake.errors import StorageError
from prebake.order.arrays import Ints
from prebake.readers import Task
from prebake.streaming.protocol.pools import PoolName, Stream
from prebake.streaming.protocol.walk import Walk


class Step(NamedTuple):
    """A short task, or one unit of a long one."""

    place: tuple[int, int]  # (task, unit) in input order
    task: Task
    size: int  # bytes of records
    start: Callable[[], Future[Any]]

    def describe(self) -> str:
        file, start, stop = (span := self.task.ranges[0]).file, span.start, span.stop
        part = f"bytes {start:,} to {stop:,} of " if stop - start < file.size else ""
        return (f"unit {self.place[1]} of " if self.place[1] else "") + part + files.display(file.url)


@dataclass
class _LongTask:
    units: Iterator[readers.Unit | BuiltUnit] | None = None
    built: list[Future[BuiltUnit]] | None = field(default_factory=list)  # None where the receipt is not ours to write


class InputWalk(Walk[Step]):
    """Walks the input from a pool's start on, and calls `alive` now and then while it reads past units.

    Long tasks stay open between pools, since they cannot be entered in the middle.
    """

    def __init__(
        self,
        plan: Plan,
        task_sources: Ints,
        stream: Stream,
        name: PoolName,
        queue: TaskQueue,
        alive: Callable[[], None],
    ) -> None:
        super().__init__(task_sources, stream, name)
        self._plan, self._queue, self._builder, self._alive = plan, queue, queue.builder, alive
        self._extents: dict[int, int] = {}
        self._long: dict[int, _LongTask] = {}
        self._ended: list[tuple[Task, list[Future[BuiltUnit]]]] = []

    def write_receipts(self) -> None:
        """Write the receipts of the long tasks that have ended. Call it once their units are built."""
        while self._ended:
            task, futures = self._ended.pop()
            self._builder.receipts.write(task, [future.result() for future in futures])

    def _extent(self, task: int, following: list[int]) -> int:
        def measure(number: int) -> int:
            task = self._plan.tasks[number]
            return readers.extent(task, self._plan.settings.recipe.sources[task.source])

        if not following:
            return measure(task)
        if task not in self._extents:  # several at once: each may be a request for a remote file's footer
            ahead = [task, *following]
            with ThreadPoolExecutor(len(ahead)) as threads:
                self._extents.update(zip(ahead, threads.map(measure, ahead), strict=True))
        return self._extents[task]

    def _short_task(self, task: int, size: int) -> Step:
        return Step((task, 0), self._plan.tasks[task], size, lambda: self._queue.start(self._plan.tasks[task]))

    def _unit(self, task: int, number: int) -> tuple[Step, int] | None:
        long, planned = self._long.setdefault(task, _LongTask()), self._plan.tasks[task]
        if long.units is None:
            long.units = self._open(long, planned, number)
        unit = next(long.units, None)
        if isinstance(unit, BuiltUnit) and not all(
            files.exists(self._builder.folder.join(f.path)) for f in unit.shard.files()
        ):
            long.units = self._from_input(long, planned, number)  # evicted since the receipt was read
            unit = next(long.units, None)
        if unit is None:
            del self._long[task]
            if long.built is not None:
                self._ended.append((planned, long.built))
            return None

        def start() -> Future[BuiltUnit]:
            if isinstance(unit, BuiltUnit):
                return finished(unit)
            future = self._queue.submit(UnitBuilder.build_unit, planned.source, unit)
            if long.built is not None:
                long.built.append(future)
            return future

        return Step((task, number), planned, unit.size, start), unit.size

    def _open(self, long: _LongTask, task: Task, taken: int) -> Iterator[readers.Unit | BuiltUnit]:
        if (receipt := self._builder.receipts.read(task)) is None:
            return self._from_input(long, task, taken)
        long.built = None
        return iter(receipt[taken:])

    def _from_input(self, long: _LongTask, task: Task, taken: int) -> Iterator[readers.Unit]:
        """Read past the units that were taken, without tokenizing."""
        units = self._builder.read_units(task)
        for _, unit in zip(range(taken), units, strict=False):
            self._alive()
            try:
                if long.built is not None:
                    long.built.append(finished(self._builder.reuse(task.source, unit)))
            except (FileNotFoundError, StorageError):
                long.built = None
        return units
