"""The order of a prepared dataset in releases 1 and 2, which a run that began in it keeps until it changes."""

import functools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np

from prebake.loading.order import Order
from prebake.loading.sources import Source, StoredSource, Unit
from prebake.loading.window import BlockUnits, Window
from prebake.migrations.manifests import blocks_of
from prebake.migrations.mixer import Epochs, Mix, Mixer, Schedule, weights_in_rows
from prebake.order.arrays import Ints, groups, offsets_of, run_of
from prebake.order.mixing import Mark
from prebake.order.permutation import Permutation
from prebake.order.reading import Weights
from prebake.order.spans import NO_SPANS
from prebake.recipe.schema import RowSettings, Split
from prebake.store.packing import PAGE_BLOCKS, Packer, block_key


class Layout:
    """The rows of some units, without the spans that were `read`. Both are keyed by the position of the shard."""

    def __init__(
        self,
        source: Source,
        units: Mapping[int, Unit],
        split: Split,
        settings: RowSettings,
        read: Mapping[int, Ints] = {},
    ) -> None:
        self.source, self.settings = source, settings
        packer, positions = Packer(split, settings, source.fine_tuning), list(units)
        stored = {}
        if isinstance(source, StoredSource) and not read and _stores(source, packer):
            stored = {block.key: block for task in source.entry.index.tasks for block in task.blocks.values()}
        self.blocks = []
        for block in blocks_of([unit.shard for unit in units.values()], split, settings.seq_len):
            own = [positions[number] for number in block]
            place = stored.get(block_key([units[at].shard for at in own]))
            spans = [read.get(at, NO_SPANS) for at in own]
            self.blocks.append(BlockUnits([(at, 0) for at in own], [units[at] for at in own], spans, place))
        self._window = functools.lru_cache(256)(
            lambda first: Window(source, packer, self.blocks[first : first + PAGE_BLOCKS])
        )
        windows = map(self._window, range(0, len(self.blocks), PAGE_BLOCKS))
        counts = [(window.block_rows, window.total_tokens, window.documents) for window in windows]
        self.block_rows = np.array([rows for own, *_ in counts for rows in own], np.int64)
        self._first_rows = offsets_of([sum(own) for own, *_ in counts])
        self.rows, self.tokens, self.documents = int(self._first_rows[-1]), *(sum(c[n] for c in counts) for n in (1, 2))

    def locate(self, rows: Ints) -> list[tuple[Window, Ints, Ints]]:
        pages = groups(run_of(self._first_rows, rows))
        return [
            (self._window(page * PAGE_BLOCKS), among, rows[among] - self._first_rows[page]) for page, among in pages
        ]

    def spans(self, rows: Ints) -> dict[int, Ints]:
        """The tokens of these rows, by the position of their unit."""
        return {at: spans for window, _, own in self.locate(rows) for (at, _), spans in window.spans(own).items()}

    def shuffled(self, numbers: Ints, epoch: int, window: int | None, sizes: Sequence[int]) -> Ints:
        """The rows that stand at these numbers of a pass. `sizes` has the bytes of each shard, for the `window`."""
        key = self.settings.seed, self.source.name, epoch
        if not self.settings.shuffle:
            return numbers
        if window is None:
            return Permutation(self.rows, *key, "rows")(numbers)
        order = Permutation(len(self.blocks), *key, "blocks")(np.arange(len(self.blocks)))
        block_sizes = np.array([sum(sizes[at] for at, _ in block.numbers) for block in self.blocks])
        ends, edges = offsets_of(block_sizes[order]).tolist(), [0]
        while (first := edges[-1]) < len(order):
            edges.append(max(first + 1, bisect_right(ends, ends[first] + window) - 1))
        blocks, numbers = offsets_of(self.block_rows[order]), numbers.copy()
        for pool, among in groups(run_of(pools := blocks[edges], numbers)):
            start, stop = pools[pool : pool + 2].tolist()
            numbers[among] = start + Permutation(stop - start, *key, "pool", pool)(numbers[among] - start)
        block = run_of(blocks, numbers)
        rows: Ints = offsets_of(self.block_rows)[order][block] + numbers - blocks[block]
        return rows


def units_of(source: StoredSource) -> dict[int, Unit]:
    return {position: source.unit(position) for position in range(len(source.entry.shards))}


def mix_of(
    layouts: Sequence[Layout], weights: Weights, settings: RowSettings, left: Sequence[int] | None = None
) -> Mix:
    """Without weights, the sources first give the rows that are `left` of an epoch which was under way."""
    sizes, row_tokens = [each.rows for each in layouts], [Fraction(each.tokens, each.rows or 1) for each in layouts]
    if not weights:
        return Mix(Epochs(sizes, settings.shuffle, left), sizes, row_tokens)
    own = [weights.get(each.source.name, 0) for each in layouts]
    shares = weights_in_rows([w / max(own) for w in own], sizes, [getattr(each, settings.mix_by) for each in layouts])
    return Mix(Mixer(shares), shares, row_tokens)


def window_of(source: int, mixes: Sequence[Mix], settings: RowSettings) -> int | None:
    """A source's part of the `shuffle_window`, which is its share of the rows in the first mix that has it."""
    if not (window := settings.shuffle_window):
        return None
    return next((window * mix.shares[source] // sum(mix.shares) for mix in mixes if mix.shares[source]), 0)


class FormerOrder(Order):
    """The order of release 2. `former` holds the fingerprint that each source had then, and the sizes of its shards."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_layouts", "_schedule")}

    @cached_property
    def _layouts(self) -> list[Layout]:
        sources = [source for source in self.sources if isinstance(source, StoredSource)]
        return [Layout(source, units_of(source), self.split, self.settings) for source in sources]

    @cached_property
    def _mixes(self) -> list[Mix]:
        weights = [self.weights, *(stage.weights for stage in self.settings.stages)]
        return [mix_of(self._layouts, each, self.settings) for each in weights]

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self._mixes.__getitem__, self.settings.stages, [0] * len(self._layouts))

    @property
    def quick_length(self) -> int | None:
        return self.length

    def available(self, stop: int) -> int:
        ends = [self.settings.num_epochs * layout.rows for layout in self._layouts]
        if self.split == "validation":
            stop = min(stop, sum(ends))
        return min(stop, self.settings.num_rows or self._schedule.length_through(ends, self.settings.epoch_end))

    def ends_before(self, position: int) -> bool:
        return self.available(position) < position

    def locate(self, positions: Ints) -> list[tuple[Window, Ints, Ints]]:
        (sources, places), found = self._schedule.locate(positions), []
        for source, among in groups(sources):
            layout, window = self._layouts[source], window_of(source, self._mixes, self.settings)
            epochs, numbers = np.divmod(places[among], layout.rows)
            for epoch, own in groups(epochs):
                numbers[own] = layout.shuffled(numbers[own], epoch, window, self._sizes(layout))
            found += [(each, among[indices], rows) for each, indices, rows in layout.locate(numbers)]
        return found

    def mark_at(self, position: int) -> Mark:
        return Mark(position, self._schedule.phase_before(position).stage)

    def with_settings(self, **settings: Any) -> Self:
        other = super().with_settings(**settings)
        other._layouts = self._layouts  # noqa: SLF001  (a resumed run changes only where its rows end)
        return other

    def _sizes(self, layout: Layout) -> Sequence[int]:
        return self.former["sizes"].get(layout.source.name, ())  # type: ignore[no-any-return]


def _stores(source: StoredSource, packer: Packer) -> bool:
    """Whether the source's stored blocks were packed so. Their size does not matter, since each names its shards."""
    return packer.split == "train" and source.totals["train"].packing.startswith(packer.key)
