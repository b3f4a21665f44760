"""What an old state of a stream or a follower had read.

Such a run took its tasks a *pool* at a time, and its state lists the pools that it had passed. Sources with weights
each had pools of their own, and those without shared them.
"""

from collections.abc import Sequence
from fractions import Fraction

import msgspec
import numpy as np

from prebake import identity
from prebake.loading.order import Order
from prebake.loading.sources import Gone, Source
from prebake.migrations.mixer import Epochs, Mix, Mixer, Schedule, weights_in_rows
from prebake.migrations.order import Layout
from prebake.migrations.saved import State, parsed
from prebake.migrations.shards import former
from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.order.permutation import Permutation
from prebake.order.progress import WHOLE, Progress
from prebake.order.windows import Piece
from prebake.store.index import stored_sizes


class _Position(msgspec.Struct, frozen=True, array_like=True):
    epoch: int = 0
    next_task: int = 0  # in the epoch's order of tasks
    lanes: tuple[tuple[int, ...], ...] = ()  # () or a long task's (place in that order, next unit)


class _Pool(msgspec.Struct, frozen=True, array_like=True):
    rows: int
    documents: int
    tokens: int
    checksum: str  # of its shards
    end: _Position


class StreamReplay:
    """`trained` names the sources that the saved stream could train on."""

    def __init__(self, state: State, trained: Sequence[str]) -> None:
        self._settings, cursors = state.settings, state.start.cursors
        mixes = [state.weights, *(stage.weights for stage in self._settings.stages)]
        kept = [name for _, name in sorted((cursor.strand, name) for name, cursor in cursors.items() if cursor.strand)]
        weighted = [name for weights in mixes for name in trained if not weights or weights.get(name)]
        self.groups = (
            [[name] for name in dict.fromkeys([*kept, *weighted])] if state.weights or kept else [list(trained)]
        )
        self._pools: list[list[_Pool]] = parsed(state.ledger, list[list[_Pool]])
        self._pools += [[]] * (len(self.groups) - len(self._pools))

        def mix_of(stage: int) -> Mix:
            own = {name: (mixes[stage] or {trained[0]: 1.0}).get(name, 0.0) for name in trained}
            shares = [own.get(names[0], 0.0) / sum(own.values()) for names in self.groups]
            pairs = zip(shares, self._pools, strict=False)
            firsts = [next((pool for pool in pools if pool.rows), None) if share else None for share, pools in pairs]
            amounts = [getattr(first, self._settings.mix_by) if first else 0 for first in firsts]
            in_rows = weights_in_rows(shares, [first.rows if first else 0 for first in firsts], amounts)
            return Mix(Mixer(in_rows), in_rows, [Fraction(f.tokens, f.rows) if f else Fraction() for f in firsts])

        self._places = [cursors[names[0]].place if names[0] in cursors else 0 for names in self.groups]
        self.tokens, row = state.start.tokens, state.rows
        if row > state.start.row:
            schedule = Schedule(mix_of, self._settings.stages, self._places, state.start.row, self.tokens)
            self._places, self.tokens = schedule.places_at(row), schedule.phase_before(row).tokens_at(row)

    def read(self, group: int, sources: Sequence[Source]) -> tuple[int, list[Progress], bool]:
        """The pass of a group, what it has read of each source, and whether the shards are surely the same as then."""
        progress = [Progress.none(len(source.column("splits"))) for source in sources]
        if not (place := self._places[group]):
            return 0, progress, True
        pools, offsets = self._pools[group], offsets_of([pool.rows for pool in self._pools[group]])
        number = min(int(run_of(offsets, np.array(place - 1))), len(pools) - 1)
        pool, start = pools[number], pools[number - 1].end if number else _Position()
        # A pool of a whole epoch served the later ones too.
        repeats, taken = divmod(place - 1 - int(offsets[number]), pool.rows)

        tasks = [
            (n, task)
            for n, source in enumerate(sources)
            for task in np.flatnonzero(stored_sizes(source, "train")).tolist()
        ]
        if self._settings.shuffle:
            tasks = [tasks[n] for n in _spread(len(tasks), self._settings.seed, group, start.epoch, "tasks").tolist()]
        end = pool.end if pool.end.epoch == start.epoch else _Position(start.epoch, len(tasks))
        if end.next_task > len(tasks):
            raise Gone
        begun, unfinished = ({lane[0]: lane[1] for lane in position.lanes if lane} for position in (start, end))
        pieces: list[list[Piece]] = [[] for _ in sources]
        for turn, (owner, task) in enumerate(tasks[: end.next_task]):
            if turn >= start.next_task or turn in begun:
                pieces[owner].append(Piece(task, begun.get(turn, 0), unfinished.get(turn)))
                for unit in range(begun.get(turn, 0)):
                    progress[owner].add(task, unit, WHOLE)
            else:
                progress[owner].finished[task] = True

        layouts, numbers = [], []
        for source, own in zip(sources, map(sorted, pieces), strict=True):
            found = zip(own, source.units([piece if piece.stop else Piece(piece.task) for piece in own]), strict=True)
            units = {
                (piece.task, n): unit
                for piece, some in found
                for n, unit in enumerate(some, piece.first if piece.stop else 0)
                if n >= piece.first and unit and unit.shard.train.documents
            }
            layouts.append(Layout(source, dict(enumerate(units.values())), "train", self._settings))
            numbers.append(list(units))
        if any(sum(getattr(each, n) for each in layouts) != getattr(pool, n) for n in ("rows", "documents", "tokens")):
            raise Gone
        formers = [
            former(each.source.folder, u.shard) for each in layouts for block in each.blocks for u in block.units
        ]
        sure = any(identity.key_of([f.contents[release] for f in formers])[:16] == pool.checksum for release in (0, -1))

        rows, firsts = np.arange(taken + 1), offsets_of([layout.rows for layout in layouts])
        if self._settings.shuffle:
            rows = Permutation(pool.rows, self._settings.seed, group, number + repeats, "rows")(rows)
        for n, layout in enumerate(layouts):
            for at, spans in layout.spans(rows[run_of(firsts, rows) == n] - firsts[n]).items():
                progress[n].add(*numbers[n][at], spans)
        return start.epoch + repeats, progress, sure


def validation_read(order: Order, state: State) -> dict[str, tuple[int, Progress]]:
    """What a state had read of a small stream's validation rows, which were those of a prepared dataset."""
    found = []
    for source in (reading.source for reading in order.readings.values()):
        tasks = np.flatnonzero(stored_sizes(source, "validation")).tolist()
        listed = zip(tasks, source.units(list(map(Piece, tasks))), strict=True)
        units = {(task, number): unit for task, own in listed for number, unit in enumerate(own) if unit}
        found.append((Layout(source, dict(enumerate(units.values())), "validation", state.settings), list(units)))
    counts, read = Epochs([layout.rows for layout, _ in found], state.settings.shuffle).counts(state.rows), {}
    for (layout, numbers), count in zip(found, counts, strict=True):
        progress = Progress.none(len(layout.source.column("splits")))
        for at, spans in layout.spans(layout.shuffled(np.arange(min(count, layout.rows)), 0, None, ())).items():
            progress.add(*numbers[at], spans)
        read[layout.source.name] = 0, progress
    return read


def _spread(size: int, *key: int | str) -> Ints:
    """The order of a stream's tasks."""
    numbers, turns = np.arange(size), np.zeros(size, np.int64)
    low, high = np.zeros(size, np.int64), np.full(size, size)
    for level in range(max(size - 1, 0).bit_length()):
        middle = (low + high) // 2
        upper, coin = numbers >= middle, Permutation(2 * size + 2, *key, level)(low) % 2
        turns |= np.where(high - low > 1, upper ^ coin, 0) << level
        low, high = np.where(upper, middle, low), np.where(upper, high, middle)
    return np.argsort(turns, kind="stable")
