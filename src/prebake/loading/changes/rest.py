"""The rows that remain of a source's pass after the source, or the way it is packed, has changed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from prebake.identity import key_of
from prebake.loading.changes.additions import Additions
from prebake.loading.changes.saved import Portion, Stint, parsed
from prebake.loading.layout import Layout
from prebake.loading.repack import layout_of
from prebake.loading.shuffling import shuffle_of
from prebake.order.arrays import Ints, groups, run_of
from prebake.order.epochs import Epochs
from prebake.order.spans import NO_SPANS, united
from prebake.recipe.schema import RowSettings, Split
from prebake.store.block import LeftOut
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry
from prebake.store.shard import ShardReader

_ROWS_AT_ONCE = 2**20
_SHARD_STEP = 2**40  # more tokens than any shard has


class Rest:
    """Mixes the unread rows of some portions evenly, each row once. `sources` has their data by its fingerprint."""

    def __init__(
        self, folder: Folder, split: Split, sources: Mapping[str, SourceEntry], portions: Sequence[Portion], epoch: int
    ) -> None:
        self._portions = portions
        self._readings = [_read_portion(folder, split, sources, portion, epoch) for portion in portions]
        self.layouts = [reading.layout for reading in self._readings]
        self.left = [reading.layout.rows - reading.taken for reading in self._readings]
        self.rows = sum(self.left)
        self._dealer = Epochs(self.left, all(layout.settings.shuffle for layout in self.layouts))

    def locate(self, numbers: Ints) -> list[tuple[Layout, Ints, Ints]]:
        """For each layout involved, indices into `numbers` and the rows of that layout which stand there."""
        portions, earlier = self._dealer.locate(numbers)
        readings = ((self._readings[portion], indices) for portion, indices in groups(portions))
        return [(each.layout, indices, each.rows(each.taken + earlier[indices])) for each, indices in readings]

    def portions_after(self, rows: int) -> list[Portion]:
        """The portions that still have rows once so many have been read."""
        return [
            replace(
                portion,
                stints=(*portion.stints[:-1], replace(portion.stints[-1], taken=portion.stints[-1].taken + count)),
            )
            for portion, count, left in zip(self._portions, self._dealer.counts(rows), self.left, strict=True)
            if count < left
        ]


class _Reading:
    """A portion's rows in one stint. `before` gives, for each of its shards, the tokens that are not in those rows."""

    def __init__(
        self, layout: Layout, may_cut: bool, stint: Stint, epoch: int, before: Callable[[int], Ints] | None
    ) -> None:
        self.layout, self.taken = layout, stint.taken
        self._may_cut, self._window, self._epoch, self._before = may_cut, stint.window, epoch, before
        self._page: tuple[range, dict[int, Ints]] = range(0), {}

    def rows(self, numbers: Ints) -> Ints:
        """The rows that stand at these numbers of the stint's shuffle."""
        return self._shuffle(self._epoch * self.layout.rows + numbers)

    def seen(self, shard: int) -> Ints:
        """The tokens of a shard that later stints must leave out. It is quick for shards that are asked for in turn."""
        if shard not in self._page[0]:
            shards, rows, segments = self.layout.page_with(shard)
            spans: Ints = np.column_stack((self._spans(segments), self._was_taken[rows]))
            spans = spans[spans[:, 1] < spans[:, 2]]
            self._page = shards, {number: spans[indices, 1:] for number, indices in groups(spans[:, 0])}
        seen = NO_SPANS
        if (own := self._page[1].get(shard)) is not None:
            seen = (self._with_cut_ends(shard, own[:, :2]) if self._may_cut else own[:, :2])[own[:, 2] > 0]
        return united(seen, self._before(shard) if self._before else NO_SPANS)

    @cached_property
    def _shuffle(self) -> Callable[[Ints], Ints]:
        return shuffle_of(self.layout, self._window)

    @cached_property
    def _was_taken(self) -> NDArray[np.bool_]:
        taken = np.zeros(self.layout.rows, np.bool_)
        for start in range(0, self.taken, _ROWS_AT_ONCE):
            taken[self.rows(np.arange(start, min(start + _ROWS_AT_ONCE, self.taken)))] = True
        return taken

    def _spans(self, segments: Ints) -> Ints:
        """Each segment's shard, start and stop. A stride's overlap belongs to the row that trains it, the earlier."""
        shard, start, stop = segments[:, 0], segments[:, 1], segments[:, 1] + segments[:, 2]
        if self.layout.settings.stride:
            reached = np.append(0, np.maximum.accumulate(shard * _SHARD_STEP + stop))[:-1]
            start = np.clip(reached - shard * _SHARD_STEP, start, stop)
        return np.stack((shard, start, stop), axis=1)

    def _with_cut_ends(self, shard: int, spans: Ints) -> Ints:
        """All of a shard's spans, with the last of each document going on to that document's end.

        One that was read up to its cut is done with: in longer rows its end would come without its prompt.
        """
        offsets = ShardReader(self.layout.folder.open(self.layout.shards[shard])).offsets()
        starts, stops = spans.T
        documents, cuts = run_of(offsets, starts), np.zeros_like(offsets)
        np.maximum.at(cuts, documents, stops)
        return np.stack((starts, np.where(stops == cuts[documents], offsets[documents + 1], stops)), axis=1)


def _read_portion(
    folder: Folder, split: Split, sources: Mapping[str, SourceEntry], portion: Portion, epoch: int
) -> _Reading:
    """The portion's last stint. Layouts are kept in the machine's cache, so only the first call reads any shard."""
    source, numbers, before = sources[portion.data], None, None
    if portion.added_to:
        additions = Additions(folder, sources[portion.added_to], source)
        numbers = additions.fresh
        before = _old_spans(additions)
    for count, stint in enumerate(portion.stints):
        left_out = before and LeftOut(key_of(replace(portion, stints=portion.stints[:count]), epoch), before)
        layout = layout_of(folder, source, split, parsed(stint.settings, RowSettings), left_out, numbers)
        reading = _Reading(layout, source.fine_tuning, stint, epoch, before)
        before = reading.seen
    return reading


def _old_spans(additions: Additions) -> Callable[[int], Ints]:
    return lambda shard: additions.old_spans(additions.fresh[shard])
