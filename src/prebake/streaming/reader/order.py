"""The order of a stream's rows: position, then strand, then pool, then row."""

import copy
import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.order import recipe_weights, trained_sources
from prebake.builder.skips import total
from prebake.errors import DamagedFile, DataError, MissingFile, UsageError
from prebake.loading.changes.saved import Start, State, Weights
from prebake.loading.layout import Layout
from prebake.loading.order import RowOrder
from prebake.messages import by_reason
from prebake.order.arrays import Ints, groups, offsets_of, run_of
from prebake.order.permutation import Permutation
from prebake.order.schedule import Mix, Schedule
from prebake.recipe.schema import Split, Stage
from prebake.store.manifest import TokenizerEntry
from prebake.store.tensors import close_descriptors
from prebake.streaming.protocol.ledger import CachedLedger, Ledger, LedgerLine
from prebake.streaming.protocol.pools import PoolName, Strand, Stream
from prebake.streaming.reader.estimates import estimate
from prebake.streaming.reader.resuming import StreamResuming, trained_fingerprints
from prebake.streaming.reader.strands import Strands
from prebake.streaming.reader.supply import PoolClient, PoolSupply

_MOST_EVICTIONS = 20


class StreamOrder:
    """The rows of a stream or of a follower. `rows.order.RowOrder` says what each method is for."""

    split: Split = "train"
    sequential = True

    def __init__(
        self, supply: PoolSupply, stream: Stream, tokenizer: TokenizerEntry, held_out: Callable[[], RowOrder]
    ) -> None:
        self.settings = supply.recipe.rows
        self.length = self.settings.num_rows
        self.kinds = [kind for kind, _ in supply.kinds]
        self.tokenizer = tokenizer
        self.folder = supply.folder()
        self._supply, self._stream, self._held_out = supply, stream, held_out
        self.weights: Weights = recipe_weights(supply.recipe)
        self._start = Start()
        self._strands = Strands(list(trained_sources(supply.recipe)), self.weights, self.settings.stages, {})
        self._own_schedule: Schedule | None = None
        self._ledgers = [Ledger(strand) for strand in range(len(stream.strands))]
        self._cached = CachedLedger(supply.cache, stream)
        self._own_client: PoolClient | None = None
        self._open: dict[PoolName, list[Layout]] = {}
        self._evictions: Counter[frozenset[PoolName]] = Counter()  # by the pools that were open
        self._reached = 0  # rows known to exist; remembered, as finding out is slow with many strands
        self._repaired: set[str] = set()  # a file that is damaged twice is an error: the disk may be failing

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_own_client": None,
            "_own_schedule": None,
            "_open": {},
            "_cached": CachedLedger(self._supply.cache, self._stream),
        }

    def available(self, stop: int) -> int:
        if self.length is not None:
            return min(stop, self.length)
        if stop <= self._reached:
            return stop
        totals, read = [], self._read_before(stop)
        for strand, place in enumerate(self._schedule.places_at(stop)):
            # One row further than needed, so that every process sees an end at `stop`, whatever else it knows.
            if strand in read:
                self._reach(strand, place, self.settings.epochs)
            rows = self._ledgers[strand].rows_in(self.settings.epochs)
            totals.append(place + 1 if rows is None else rows)  # an end that is not known yet lies beyond `stop`
        reached = self._reached = min(stop, self._schedule.length_through(totals, self.settings.epoch_end, stop))
        return reached

    def locate(self, positions: Ints) -> list[tuple[Layout, Ints, Ints]]:
        strands, earlier = self._schedule.locate(positions)
        found = []
        for strand, indices in groups(strands):
            ledger, numbers = self._ledgers[strand], earlier[indices]
            self._reach(strand, int(numbers.max()))
            offsets = np.array(ledger.offsets)
            # Rows past the ledger's end belong to repeats of its last pool, which holds a whole epoch.
            turns = run_of(offsets, numbers)
            if (beyond := numbers >= offsets[-1]).any():
                turns[beyond] += (numbers[beyond] - offsets[-1]) // ledger.entries[-1].rows
            for turn, among in groups(turns):
                pool = min(turn, len(offsets) - 2)
                size = ledger.entries[pool].rows
                rows = (numbers[among] - offsets[pool]) % size
                if self.settings.shuffle:
                    rows = Permutation(size, self.settings.seed, strand, turn, "rows")(rows)
                layouts = self._layouts(ledger.name(pool))
                firsts = offsets_of([layout.rows for layout in layouts])
                for part, picked in groups(run_of(firsts, rows)):
                    found.append((layouts[part], indices[among[picked]], rows[picked] - firsts[part]))
        return found

    def recover(self, error: MissingFile) -> None:
        """A pool that is evicted or damaged is built again when it is next asked for."""
        if not self._supply.can_rebuild(error, self._stream, self._open):
            raise error
        if isinstance(error, DamagedFile):
            if error.url in self._repaired:
                raise error
            self._repaired.add(error.url)
            logging.getLogger("prebake").warning("%s It is built again.", str(error).partition("\n")[0])
            files.remove(error.url)
        self._evictions[place := frozenset(self._open)] += 1
        if place and self._evictions[place] > _MOST_EVICTIONS:
            raise UsageError(
                "The stream's pools are evicted again and again before they can be read.\n"
                "Raise cache_limit, and give streams that are at different places a cache each."
            )
        self._open = {}

    def identity(self, position: int = 0) -> dict[str, Any]:
        settings = replace(self.settings, stages=self.settings.stages[: self._schedule.stages_begun(position)])
        return identity.order_identity(self._supply.fingerprint, self.split, self.weights, settings, streamed=True)

    def saved(self, position: int) -> dict[str, Any]:
        saved: dict[str, Any] = {"ledger": self.ledger(position)}
        if len(self._supply.recipe.sources) > 1:  # so that one can be removed from the recipe
            saved["sources"] = [list(pair) for pair in trained_fingerprints(self._supply).items()]
        return saved | ({"start": self._start} if self._start.cursors else {})

    def ledger(self, position: int) -> list[Any]:
        """The pools before this position, for each strand but those that only later stages read."""
        begun = self._strands.weighted_in(range(self._schedule.stages_begun(position) + 1))
        ledgers = self._ledgers[: max(len(self._start.cursors), begun[-1] + 1)]
        read = self._read_before(position) if position > self._start.row else ()
        saved = []
        for strand, (ledger, place) in enumerate(zip(ledgers, self._schedule.places_at(position), strict=False)):
            if place or strand in read:
                ledger.catch_up(self._cached)  # other processes may have done the reading
            saved.append(ledger.saved(place) if place or strand in read else [])
        return saved

    def restore(self, ledger: Any) -> None:
        """Take over what a saved state knew of the rows before its position."""
        if not isinstance(ledger, list) or not 0 < len(ledger) <= len(self._ledgers):
            raise UsageError("The saved state has no ledger of this stream.\nLoad a state that this stream saved.")
        for own, saved in zip(self._ledgers, ledger, strict=False):
            own.catch_up(self._cached)
            own.restore(saved)

    def resuming(self, state: State) -> StreamResuming["StreamOrder"]:
        return StreamResuming(self, self._supply, state)

    def rebuilt(self, weights: Weights, stages: tuple[Stage, ...], start: Start) -> "StreamOrder":
        """The order of the same sources with this mix, from this start on."""
        if (weights, stages, start) == (self.weights, self.settings.stages, self._start):
            return self
        numbers = trained_sources(self._supply.recipe)
        strands = Strands(list(numbers), weights, stages, start.cursors)
        read = set(strands.weighted_in(range(len(stages) + 1)))
        members = [
            Strand(tuple(numbers[name] for name in names), share) if strand in read else Strand((), 0.0)
            for strand, (names, share) in enumerate(zip(strands.names, strands.window_shares, strict=True))
        ]
        other = StreamOrder(self._supply, replace(self._stream, strands=tuple(members)), self.tokenizer, self._held_out)
        other.weights, other.settings, other.length = weights, replace(self.settings, stages=stages), self.length
        other._start, other._strands = start, strands
        return other

    def reached(self, position: int) -> Iterator[tuple[str, int, int]]:
        """For each strand that is read: its sources, its whole passes before this position, and its rows since."""
        for strand, place in enumerate(self._schedule.places_at(position)):
            passes = first = 0
            while (rows := self._ledgers[strand].rows_in(passes + 1)) and rows <= place:
                passes, first = passes + 1, rows
            if self._stream.strands[strand].sources:
                yield ", ".join(self._strands.names[strand]), passes, place - first

    def resized(self, num_rows: int | None) -> "StreamOrder":
        other = copy.copy(self)  # shares the ledgers, and holds its own pools
        other.length = num_rows
        return other

    def with_settings(self, **settings: Any) -> "StreamOrder":
        supply, pooling = copy.copy(self._supply), replace(self._stream.settings, **settings)
        supply.recipe = replace(supply.recipe, rows=replace(self.settings, **settings))
        return StreamOrder(supply, replace(self._stream, settings=pooling), self.tokenizer, self._held_out)

    @property
    def holds_out(self) -> bool:
        return any(source.validation for source in self._supply.recipe.sources)

    def held_out(self) -> RowOrder:
        return self._held_out()

    def warnings(self) -> list[str]:
        """The warnings about the pools that are built already. The builder warns of the others as it makes them."""
        read = (ledger for ledger, strand in zip(self._ledgers, self._stream.strands, strict=True) if strand.sources)
        if not all(any(line.entry.rows for line in self._lines(ledger)) for ledger in read):
            return []
        warnings: list[str] = self.info()["warnings"]
        return warnings if any(warning.startswith("Source") for warning in warnings) else []  # not for caveats alone

    def info(self, global_batch_size: int | None = None) -> dict[str, Any]:
        lines = []
        for strand in self._strands.weighted_in(range(len(self.settings.stages) + 1)):
            ledger = self._ledgers[strand]
            self._reach(strand, 0)
            if not self._lines(ledger):  # just resumed on an empty cache, or the cache's ledger is damaged
                name = ledger.name(len(ledger.entries) - 1)
                files.remove(files.join(self._supply.cache, name.path(self._stream)))  # building it writes its line
                self._ledgers[strand].add(name, self._client.fetch(name).entry)
            lines += self._lines(ledger)
        return estimate(self, self._supply, self._stream, lines, self._schedule, global_batch_size)

    @property
    def _schedule(self) -> Schedule:
        if self._own_schedule is None:
            # Through a proxy, so that the order is freed, and its builder ends, as soon as nobody reads it.
            mix_of, start = partial(StreamOrder._mix, weakref.proxy(self)), self._start
            self._own_schedule = Schedule(mix_of, self.settings.stages, self._strands.places, start.row, start.tokens)
        return self._own_schedule

    def _read_before(self, position: int) -> set[int]:
        """The strands that have a share in the rows before this position."""
        phases = self._schedule.phases(position)
        return {strand for phase in phases for strand, share in enumerate(phase.mix.shares) if share}

    def _mix(self, stage: int) -> Mix:
        """A stage's mix, for which the first pool of each of its strands must be known."""
        ledgers = {strand: self._ledgers[strand] for strand in self._strands.weighted_in([stage])}
        for ledger in ledgers.values():
            ledger.catch_up(self._cached)
        if unknown := [ledger.name(0) for ledger in ledgers.values() if not ledger.entries]:
            self._client.fetch(unknown[-1], tuple(unknown[:-1]))
        for strand in ledgers:
            self._reach(strand, 0)
        return self._strands.mix(stage, [ledger.entries for ledger in self._ledgers], self.settings.mix_by)

    @property
    def _client(self) -> PoolClient:
        if self._own_client is None or self._own_client.pid != os.getpid():
            self._own_client = self._supply.client(self._stream)
        return self._own_client

    def _reach(self, strand: int, row: int, epochs: int | None = None) -> None:
        """Pass pools until the ledger holds this row of the strand, or the end of so many epochs."""
        ledger = self._ledgers[strand]
        while ledger.rows_in(1) != 0:
            name = ledger.next
            if name is None or row < ledger.offsets[-1] or (epochs and ledger.rows_in(epochs) is not None):
                return
            if not ledger.catch_up(self._cached):
                ledger.add(name, self._client.fetch(name).entry)
        raise self._empty(strand)

    def _layouts(self, name: PoolName) -> list[Layout]:
        if (layouts := self._open.get(name)) is None:
            pool = self._client.fetch(name)
            self._ledgers[name.strand].add(name, pool.entry)
            folder = self._supply.folder()
            layouts = [Layout(folder, folder, source, source.pages, "train", self.settings) for source in pool.sources]
            others = {other: kept for other, kept in self._open.items() if other.strand != name.strand}
            self._open = {**others, name: layouts}
            close_descriptors()
        self._client.hold(name)
        return layouts

    def _lines(self, ledger: Ledger) -> list[LedgerLine]:
        """A strand's pools that were built in this cache, of the earliest epoch that has any."""
        ledger.catch_up(self._cached)
        lines = list(filter(None, (self._cached.get(ledger.name(number)) for number in range(len(ledger.entries)))))
        return [line for line in lines if line.name.start.epoch == lines[0].name.start.epoch]

    def _empty(self, strand: int) -> DataError:
        lines = self._lines(self._ledgers[strand])
        skips = total(counts for line in lines for counts in line.skips.values())
        names = ", ".join(self._supply.recipe.sources[number].name for number in self._stream.strands[strand].sources)
        return DataError(
            f'Source "{names}" is empty: it gave no train row. Skipped: {by_reason(skips) or "none"}.\n'
            "Check its files and columns with prebake show, the share held out, and seq_len."
        )
