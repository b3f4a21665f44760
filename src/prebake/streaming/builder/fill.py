"""Build the pieces that a stream's readers ask for, within the room that the cache has."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from prebake import files, readers
from prebake.builder.plan import Plan
from prebake.builder.queue import TaskQueue
from prebake.builder.rejects import Rejected, explain
from prebake.builder.unit import UnitBuilder
from prebake.errors import DataError, MissingFile
from prebake.order.windows import Piece
from prebake.readers import Task
from prebake.store.images import images_of
from prebake.store.outline import BuiltUnit, receipt_path
from prebake.store.tensors import Stored
from prebake.streaming.builder.sharing import Offers
from prebake.streaming.builder.space import Space
from prebake.streaming.requests import distrust_path

_MARGIN = 1.15  # on the size of a shard, which is known only once it is written
_OPEN_FILES = 64  # long tasks that stay open where they were left


class _Step(NamedTuple):
    """A short task, or one `unit` of a long one."""

    task: Task
    unit: int | None
    size: int  # bytes of records
    start: Callable[[], Future[Any]]

    def describe(self) -> str:
        file, start, stop = (span := self.task.ranges[0]).file, span.start, span.stop
        part = f"bytes {start:,} to {stop:,} of " if stop - start < file.size else ""
        return (f"unit {self.unit} of " if self.unit else "") + part + files.display(file.url)


class PieceBuilder:
    """Builds the pieces of one plan. It calls `report` with what it is waiting for, as a sign of progress."""

    def __init__(self, plan: Plan, queue: TaskQueue, report: Callable[[str], None], offers: Offers) -> None:
        self._plan, self._queue, self._report, self._offers = plan, queue, report, offers
        self._open: dict[int, tuple[int, Iterator[readers.Unit]]] = {}  # of long tasks: the next unit, and the rest
        self._lengths: dict[int, int] = {}  # in units, of long tasks whose end has been met
        self._growth: dict[int, float] = {}  # by source, the most bytes of shard seen for a byte of input
        self._measured: set[int] = set()  # sources whose growth comes from large steps: small ones vary widely

    def units(self, piece: Piece) -> list[BuiltUnit] | None:
        """The units of a piece, if they are built."""
        return self._queue.builder.receipts.read(self._plan.tasks[piece.task], piece.first, piece.stop)

    def paths(self, piece: Piece) -> list[str]:
        """The files that a piece has, or will have, in the cache."""
        name = self._queue.builder.receipts.name(self._plan.tasks[piece.task])
        receipts = [receipt_path(name, unit) for unit in (None, *range(piece.first, piece.stop or 0))]
        return receipts + [file.path for file in self.files(self.units(piece) or ())]

    def files(self, units: Sequence[BuiltUnit]) -> list[Stored]:
        stored = [file for unit in units for file in unit.shard.files()]
        for unit in units:
            with suppress(MissingFile):  # its reader will ask again
                stored += images_of(self._queue.builder.folder, [unit.shard])
        return stored

    def expected_size(self, pieces: Sequence[Piece]) -> int:
        """About how many bytes of the cache these pieces will take."""
        unit_size, size = self._plan.settings.recipe.unit_size, 0.0
        for piece in pieces:
            task = self._plan.tasks[piece.task]
            records = (piece.stop - piece.first) * unit_size if piece.stop else self._extent(task)
            size += records * self._growth.get(task.source, 1.0)
        return int(size)

    def build(self, pieces: Sequence[Piece], space: Space | None, is_wanted: Callable[[], bool]) -> None:
        """Build these pieces, for as long as that `is_wanted`. `space` is None if the cache has no limit."""
        try:
            self._share(pieces, space)
            self._build(pieces, space, is_wanted)
        except Rejected as rejected:
            raise DataError(explain(rejected)) from None
        if self._queue.distrust_engine(unit for piece in pieces for unit in self.units(piece) or ()):
            files.write(distrust_path(self._queue.builder.folder.url, self._plan.settings), [b""])
            self.build(pieces, space, is_wanted)

    def _share(self, pieces: Sequence[Piece], space: Space | None) -> None:
        """Build the short tasks together with the other machines that read this cache."""
        if not self._offers.wanted or self._queue.builder.settings is not self._plan.settings:  # theirs is the plan's
            return
        if space:  # helpers make no room, so there must be plenty before they start
            known = self._growth.keys() >= {self._plan.tasks[piece.task].source for piece in pieces}
            room = 2 * self.expected_size(pieces)
            if not (known and space.spare() >= room and space.make_room(room, from_readers=False)):
                return
        if len(unbuilt := [piece.task for piece in pieces if piece.stop is None and self.units(piece) is None]) > 1:
            with self._offers.offered(unbuilt) as claims:
                for _, units in self._queue.draw(self._plan.tasks, unbuilt, claims):
                    self._report("the shards that several machines build")
                    if space:
                        space.keep(self.files(units))

    def _build(self, pieces: Sequence[Piece], space: Space | None, is_wanted: Callable[[], bool]) -> None:
        running: deque[tuple[_Step, Future[Any]]] = deque()

        def expected(step: _Step) -> int:
            return int(step.size * self._growth.get(step.task.source, 1.0) * _MARGIN)

        def fits_beside_running(step: _Step, space: Space) -> bool:
            if step.task.source not in self._growth:  # a source's first shard shows how much room its others need
                return False
            return space.make_room(expected(step) + sum(expected(other) for other, _ in running), from_readers=False)

        def finish_oldest() -> None:
            step, future = running.popleft()
            self._report(f"the shard for {step.describe()}")
            units = result if isinstance(result := future.result(), list) else [result]
            if step.unit is not None:
                self._queue.builder.receipts.write(step.task, units, step.unit)
            if space:
                space.keep(self.files(units))
            self._note_growth(step.task.source, units)

        for step in (step for piece in pieces if is_wanted() for step in self._steps(piece, space)):
            while running and (running[0][1].done() or len(running) >= self._queue.capacity):
                finish_oldest()
            while space and running and not fits_beside_running(step, space):
                finish_oldest()
            if space and not running and not space.make_room(expected(step), from_readers=True):
                least = int(expected(step) / _MARGIN)  # the margin is worth evicting for, but not stopping
                if not space.make_room(least, from_readers=True):
                    raise space.too_small(least, self.expected_size(pieces))
            try:
                running.append((step, step.start()))
            except CancelledError:  # one of the running steps has failed, and its error is the one to tell
                for _, future in running:
                    future.result()
                raise
        while running:
            finish_oldest()

    def _steps(self, piece: Piece, space: Space | None) -> Iterator[_Step]:
        task = self._plan.tasks[piece.task]
        if (units := self.units(piece)) is not None:
            if space:
                space.keep(self.files(units))
        elif piece.stop is None:
            yield _Step(task, None, self._extent(task), partial(self._queue.submit, UnitBuilder.build_task, task))
        else:
            yield from self._long_steps(piece, task)

    def _long_steps(self, piece: Piece, task: Task) -> Iterator[_Step]:
        """A long task stays open where it was left, since it cannot be entered in the middle."""
        receipts = self._queue.builder.receipts
        receipts.divide(task)
        if piece.task in self._lengths and piece.first >= self._lengths[piece.task]:
            receipts.write(task, [], piece.first)
            return
        reached, units = self._open.pop(piece.task, (0, None))
        if units is None or reached > piece.first:
            reached, units = 0, self._queue.builder.read_units(task)
        for unit in islice(units, (piece.stop or 0) - reached):
            if reached < piece.first:
                self._report("the units before the present window of a long file")
            else:
                start = partial(self._queue.submit, UnitBuilder.build_unit, task.source, unit)
                yield _Step(task, reached, unit.size, start)
            reached += 1
        if reached == piece.stop:
            self._open = dict([*self._open.items(), (piece.task, (reached, units))][-_OPEN_FILES:])
            return
        for number in {reached, max(reached, piece.first)}:
            receipts.write(task, [], number)
        self._lengths[piece.task] = reached

    def _extent(self, task: Task) -> int:
        return readers.extent(task, self._plan.settings.recipe.sources[task.source])

    def _note_growth(self, source: int, units: list[BuiltUnit]) -> None:
        if size := sum(unit.size for unit in units):
            growth = sum(file.size for file in self.files(units)) / size
            growth = growth if any(unit.shard.images for unit in units) else min(growth, 4.0)
            if source not in self._measured:
                self._growth[source] = growth
            if size >= self._plan.settings.recipe.unit_size // 4:
                self._growth[source] = max(growth, self._growth[source])
                self._measured.add(source)
