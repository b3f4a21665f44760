"""Build one pool: its shards, their packing, and the files that announce it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

import numpy as np

from prebake.builder.plan import Plan
from prebake.builder.queue import TaskQueue
from prebake.builder.receipts import BuiltUnit
from prebake.builder.rejects import Rejected, explain
from prebake.errors import DataError, MissingFile
from prebake.records.recognition import is_fine_tuning
from prebake.store.images import images_of
from prebake.store.tensors import Stored
from prebake.streaming.builder.sharing import Offers
from prebake.streaming.builder.space import Space
from prebake.streaming.builder.walk import InputWalk, Step
from prebake.streaming.protocol.packing import PoolPacker, pool_of
from prebake.streaming.protocol.pools import GROWN, Pool, PoolName, PoolSource, Stream

_MARGIN = 1.15  # on the size of a shard, which is known only once it is written


class PoolBuilder:
    """Builds the pools of one plan. It calls `report` with what it is waiting for, as a sign of progress."""

    def __init__(self, plan: Plan, queue: TaskQueue, report: Callable[[str], None], offers: Offers) -> None:
        self._plan, self._queue, self._report, self._offers = plan, queue, report, offers
        folder, recipe = queue.builder.folder, plan.settings.recipe
        self._packer = PoolPacker(folder, folder.url, recipe, list(map(is_fine_tuning, recipe.sources)))
        self._task_sources = np.array([task.source for task in plan.tasks], np.int64)
        self._walks: dict[tuple[Stream, int], InputWalk] = {}
        self._growth: dict[int, float] = {}  # by source, the most bytes of shard seen for a byte of input
        self._measured: set[int] = set()  # sources whose growth comes from large steps: small ones vary widely

    def expected_size(self, stream: Stream, strand: int, number: int) -> int:
        """About how many bytes of the cache a pool will take."""
        size = max(stream.pool_size(strand, number), stream.unit_size)
        return int(size * max((self._growth.get(source, 1.0) for source in stream.strands[strand].sources), default=0))

    def _full_size(self, stream: Stream) -> int:
        return sum(self.expected_size(stream, strand, GROWN) for strand in range(len(stream.strands)))

    def build_shards(self, stream: Stream, names: list[PoolName]) -> None:
        """Build the shards of several pools side by side, for `fill` to find. One small pool leaves workers idle."""

        def started() -> Iterator[Future[Any]]:
            for name in names:
                walk = InputWalk(self._plan, self._task_sources, stream, name, self._queue, lambda: None)
                for step in walk.steps(stream.pool_size(name.strand, name.number)):
                    self._report(f"the shard for {step.describe()}")
                    yield step.start()

        results = [result if isinstance(result, list) else [result] for result in self._queue.results(started())]
        if self._queue.distrust_engine(unit for units in results for unit in units):
            self._walks.clear()

    def fill(self, stream: Stream, name: PoolName, space: Space | None, on_epoch_end: Callable[[], None]) -> Pool:
        """Build and pack a pool, and add it to the ledger. `space` is None if the cache has no limit."""
        walk = self._walks.pop((stream, name.strand), None)
        if walk is None or walk.position != name.start:
            seeking = "the units before the current pool of a long file"
            walk = InputWalk(self._plan, self._task_sources, stream, name, self._queue, lambda: self._report(seeking))
        try:
            self._share(walk, stream, name, space)
            built = self._build(walk, stream, name, space)
        except Rejected as rejected:
            raise DataError(explain(rejected)) from None
        walk.write_receipts()
        if self._queue.distrust_engine(unit for units in built.values() for unit in units):
            self._walks.clear()
            return self.fill(stream, name, space, on_epoch_end)
        if space and self._lost_any(built):
            return self.fill(stream, name, space, on_epoch_end)
        self._walks[stream, name.strand] = walk

        self._report("the packing of the pool")
        members = [self._pack(stream, source, units, space) for source, units in sorted(built.items())]
        pool = pool_of(name, members, walk.position)
        if pool.entry.end.epoch > name.start.epoch:
            on_epoch_end()  # before the ledger tells of the end, or the readers might leave first
        self._packer.record(stream, pool, built)
        return pool

    def _lost_any(self, built: dict[int, list[BuiltUnit]]) -> bool:
        """Whether a file that a step found in the cache was evicted for a later step, before it counted as needed.

        It counts as needed now, so a second try keeps it.
        """
        return not all(self._queue.builder.holds(unit.shard) for units in built.values() for unit in units)

    def _files(self, units: list[BuiltUnit]) -> list[Stored]:
        stored = [file for unit in units for file in unit.shard.files()]
        for unit in units:
            with suppress(MissingFile):  # `_lost_any` will notice
                stored += images_of(self._queue.builder.folder, [unit.shard])
        return stored

    def _share(self, walk: InputWalk, stream: Stream, name: PoolName, space: Space | None) -> None:
        """Build the pool's short tasks together with the other machines that read this cache, for the walk to find."""
        if not self._offers.wanted or self._queue.builder.settings is not self._plan.settings:  # theirs is the plan's
            return
        if space:  # helpers make no room, so there must be plenty before they start
            known = self._growth.keys() >= set(stream.strands[name.strand].sources)
            room = 2 * self.expected_size(stream, name.strand, name.number)
            if not (known and space.spare() >= room and space.make_room(room, from_readers=False)):
                return
        ahead = walk.short_tasks_ahead(stream.pool_size(name.strand, name.number))
        receipts = self._queue.builder.receipts
        unbuilt = [number for number in ahead if receipts.read(self._plan.tasks[number]) is None]
        if len(unbuilt) > 1:
            with self._offers.offered(unbuilt) as claims:
                for _, units in self._queue.draw(self._plan.tasks, unbuilt, claims):
                    self._report("the shards that several machines build")
                    if space:
                        space.keep(self._files(units))

    def _build(
        self, walk: InputWalk, stream: Stream, name: PoolName, space: Space | None
    ) -> dict[int, list[BuiltUnit]]:
        """Each source's units in input order, so that the packing does not depend on the walk's."""
        running: deque[tuple[Step, Future[Any]]] = deque()
        done: list[tuple[tuple[int, int], int, list[BuiltUnit]]] = []

        def expected(step: Step) -> int:
            return int(step.size * self._growth.get(step.task.source, 1.0) * _MARGIN)

        def fits_beside_running(step: Step, space: Space) -> bool:
            if step.task.source not in self._growth:  # a source's first shard shows how much room its others need
                return False
            return space.make_room(expected(step) + sum(expected(other) for other, _ in running), from_readers=False)

        def finish_oldest() -> None:
            step, future = running.popleft()
            self._report(f"the shard for {step.describe()}")
            units = result if isinstance(result := future.result(), list) else [result]
            done.append((step.place, step.task.source, units))
            if space:
                space.keep(self._files(units))
            self._note_growth(step.task.source, units, stream.unit_size)

        for step in walk.steps(stream.pool_size(name.strand, name.number)):
            while running and (running[0][1].done() or len(running) >= self._queue.capacity):
                finish_oldest()
            while space and running and not fits_beside_running(step, space):
                finish_oldest()
            if space and not running and not space.make_room(expected(step), from_readers=True):
                least = int(expected(step) / _MARGIN)  # the margin is worth evicting for, but not stopping
                if not space.make_room(least, from_readers=True):
                    raise space.too_small(least, self._full_size(stream))
            running.append((step, self._start(step, running)))
        while running:
            finish_oldest()
        built: dict[int, list[BuiltUnit]] = defaultdict(list)
        for _, source, units in sorted(done, key=lambda item: item[0]):
            built[source] += units
        return built

    def _note_growth(self, source: int, units: list[BuiltUnit], unit_size: int) -> None:
        if size := sum(unit.size for unit in units):
            growth = sum(file.size for file in self._files(units)) / size
            growth = growth if any(unit.shard.images for unit in units) else min(growth, 4.0)
            if source not in self._measured:
                self._growth[source] = growth
            if size >= unit_size // 4:
                self._growth[source] = max(growth, self._growth[source])
                self._measured.add(source)

    def _start(self, step: Step, running: deque[tuple[Step, Future[Any]]]) -> Future[Any]:
        try:
            return step.start()
        except CancelledError:  # one of the running steps has failed, and its error is the one to tell
            for _, future in running:
                future.result()
            raise

    def _pack(self, stream: Stream, source: int, units: list[BuiltUnit], space: Space | None) -> PoolSource:
        shards = [unit.shard for unit in units]
        if space:
            documents = sum(shard.train.documents for shard in shards)
            rows = sum(shard.train.tokens for shard in shards) // (stream.settings.stride or stream.settings.seq_len)
            if not space.make_room(size := 32 * (documents + rows), from_readers=True):
                raise space.too_small(size, self._full_size(stream))
        packed = self._packer.pack(stream, source, units)
        if space:
            space.keep(packed.files())
        return packed
