"""The order of a prepared dataset's rows: position, then source, then that source's own shuffle."""

import logging
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from prebake import files, identity
from prebake.errors import MissingFile
from prebake.loading.changes.cursors import Reached, without_ended_rests
from prebake.loading.changes.earlier import Fingerprints
from prebake.loading.changes.rest import Rest
from prebake.loading.changes.resuming import PreparedResuming
from prebake.loading.changes.saved import Cursor, Start, State, Weights, reading_settings, weighted_names
from prebake.loading.info import SourceCounts, count_pass, count_stages, describe
from prebake.loading.layout import Layout
from prebake.loading.repack import layout_of
from prebake.loading.shuffling import shuffle_of
from prebake.order.arrays import Ints, groups
from prebake.order.epochs import Epochs
from prebake.order.mixing import Mixer, weights_in_rows
from prebake.order.schedule import Mix, Schedule
from prebake.order.shuffle import Shuffle
from prebake.recipe.schema import RowSettings, Split
from prebake.recipe.values import format_size
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry, TokenizerEntry


def mixing_weights(layouts: Sequence[Layout], weights: Sequence[float], mix_by: str) -> list[int]:
    """Shares of tokens or documents as shares of rows. A source without rows gets none."""
    amounts = [_amount(layout, mix_by) for layout in layouts]
    return weights_in_rows([weight / max(weights) for weight in weights], [each.rows for each in layouts], amounts)


def _amount(layout: Layout, mix_by: str) -> int:
    return layout.counts[mix_by] - (layout.counts["overlap_tokens"] if mix_by == "tokens" else 0)


def validation_settings(settings: RowSettings, sample: int | None) -> RowSettings:
    """The settings of validation rows, fixed so that scores compare. With `sample`, only so many shuffled rows."""
    fixed = {"seed": 0, "shuffle_window": None, "epochs": 1, "mix_by": "tokens", "epoch_end": "all"}
    return replace(settings, shuffle=bool(sample), num_rows=sample, stages=(), **fixed)


def count_examples(source: SourceEntry) -> int:
    """The documents of both splits and the skips, which together are all that the records gave."""
    documents = sum(shard.kept("train").documents + shard.validation.documents for shard in source.shards)
    return documents + sum(source.skips.values())


class PreparedOrder:
    """The order of a dataset's rows. Without `weights`, every row of every source comes once an epoch.

    After a change of the run it begins at `start`, and `former` has the data of the cursors' rests by fingerprint.
    """

    sequential = False

    def __init__(
        self,
        folder: Folder,
        tokenizer: TokenizerEntry,
        sources: Sequence[SourceEntry],
        weights: Weights,
        split: Split,
        settings: RowSettings,
        start: Start | None = None,
        former: Mapping[str, SourceEntry] = {},
    ) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.sources = sources
        self.kinds = [source.kind for source in sources]
        self.weights = weights
        self.split = split
        self.settings = settings
        self.start = start = start or Start()
        self.layouts = [layout_of(folder, source, split, settings) for source in sources]
        self.fingerprints = Fingerprints()
        self._former = former
        self._cursors = [start.cursors.get(each.source.name) if each.rows else None for each in self.layouts]
        self._rests: dict[int, Rest] = {}
        self._data: dict[int, str] = {}  # the fingerprint of what is read, by the number of stages that have begun

        self._mixes = [self._mix_of(mix) for mix in (weights, *(stage.weights for stage in settings.stages))]
        places = [cursor.place if cursor else 0 for cursor in self._cursors]
        self._schedule = Schedule(self._mixes.__getitem__, settings.stages, places, start.row, start.tokens)
        has_rows = all(any(mix.shares) for mix in self._mixes)
        self.epoch_length = self._length_of(1) if has_rows else 0
        self.length: int = (settings.num_rows or self._length_of(settings.epochs)) if has_rows else 0
        if split == "validation":
            self.length = min(self.length, self.epoch_length)

    def __reduce__(self) -> tuple[Any, ...]:
        # The sources travel along, since a later prepare may have replaced the manifest.
        rows = self.sources, self.weights, self.split, self.settings
        return PreparedOrder, (self.folder, self.tokenizer, *rows, self.start, self._former)

    def available(self, stop: int) -> int:
        return min(stop, self.length)

    def locate(self, positions: Ints) -> list[tuple[Layout, Ints, Ints]]:
        sources, places = self._schedule.locate(positions)
        found = []
        for source, indices in groups(sources):
            if (cursor := self._cursors[source]) and cursor.rest:
                rest, to_end = self._rest(source, cursor), (cursor.epoch + 1) * self.layouts[source].rows - places
                within, indices = indices[to_end[indices] > 0], indices[to_end[indices] <= 0]
                for layout, among, rows in rest.locate(rest.rows - to_end[within]) if len(within) else ():
                    found.append((layout, within[among], rows))
            if len(indices):
                found.append((self.layouts[source], indices, self._shuffles[source](places[indices])))
        return found

    def recover(self, error: MissingFile) -> None:
        layouts = [*self.layouts, *(layout for rest in self._rests.values() for layout in rest.layouts)]
        cached = [layout for layout in layouts if layout.pages_folder is not self.folder]
        if all(files.exists(layout.pages_folder.join(page.path)) for layout in cached for page in layout.pages):
            raise error
        self.layouts = [layout_of(self.folder, source, self.split, self.settings) for source in self.sources]
        self._rests = {}

    def identity(self, position: int = 0) -> dict[str, Any]:
        begun = self.settings.stages[: self._schedule.stages_begun(position)]
        if len(begun) not in self._data:
            names = weighted_names(self.weights, begun)
            self._data[len(begun)] = self.fingerprints.of(s for s in self.sources if names is None or s.name in names)
        settings = replace(self.settings, stages=begun)
        return identity.order_identity(self._data[len(begun)], self.split, self.weights, settings)

    def saved(self, position: int) -> dict[str, Any]:
        if not self.start.cursors:
            return {"ledger": None}
        cursors = without_ended_rests(self.start.cursors, self.reached(position))
        return {"ledger": None, "start": replace(self.start, cursors=cursors)}

    def resuming(self, state: State) -> PreparedResuming["PreparedOrder"]:
        return PreparedResuming(self, state)

    def rebuilt(
        self,
        sources: Sequence[SourceEntry],
        weights: Weights,
        settings: RowSettings,
        start: Start,
        former: Mapping[str, SourceEntry] = {},
    ) -> "PreparedOrder":
        """Another order over the same folder and split."""
        other = PreparedOrder(self.folder, self.tokenizer, sources, weights, self.split, settings, start, former)
        other.fingerprints = self.fingerprints
        return other

    def fresh_cursor(self, source: int) -> Cursor:
        """The cursor of a source that has not been read."""
        data = self.fingerprints.of([self.sources[source]])
        return Cursor(data, 0, settings=reading_settings(self.settings), window=self._window(source))

    def reached(self, position: int) -> dict[str, Reached]:
        """Where each source that has rows stands, once the rows before this position have been read."""
        places = zip(self.layouts, self._cursors, self._schedule.places_at(position), strict=True)
        return {
            layout.source.name: Reached(cursor or self._fresh_cursors[number], layout.rows, place)
            for number, (layout, cursor, place) in enumerate(places)
            if layout.rows
        }

    def tokens_before(self, position: int) -> int:
        return self._schedule.phase_before(position).tokens_at(position)

    def resized(self, num_rows: int | None) -> "PreparedOrder":
        return self.with_settings(num_rows=num_rows)

    def with_settings(self, **settings: Any) -> "PreparedOrder":
        return self.rebuilt(self.sources, self.weights, replace(self.settings, **settings), self.start, self._former)

    @property
    def holds_out(self) -> bool:
        return any(shard.validation.documents for source in self.sources for shard in source.shards)

    def held_out(self) -> "PreparedOrder":
        settings = validation_settings(self.settings, None)
        return PreparedOrder(self.folder, self.tokenizer, self.sources, None, "validation", settings)

    def warnings(self) -> list[str]:
        return list(self.info()["warnings"])

    def info(self, global_batch_size: int | None = None) -> dict[str, Any]:
        weights = self.weights or {}
        counted = [
            SourceCounts(
                s.name,
                s.kind,
                s.fine_tuning,
                weights.get(s.name),
                count_pass(layout),
                s.skips,
                s.notes,
                count_examples(s),
                s.records,
                s.warnings,
                s.repeats or None,
            )
            for s, layout in zip(self.sources, self.layouts, strict=True)
        ]
        stages = count_stages(self._schedule, self.length) if self.length else []
        return describe(self, counted, stages, self.epoch_length, global_batch_size)

    def warn_of_thrashing(self) -> None:
        """Warn if remote rows are shuffled across more data than the cache holds."""
        cache = self.folder.cache
        if not (self.folder.remote and cache and self.settings.shuffle and self.split == "train"):
            return
        size = sum(shard.size for layout in self.layouts for shard in layout.shards)
        if (pool := min(size, self.settings.shuffle_window or size)) > cache.limit:
            logging.getLogger("prebake").warning(
                f"These rows are shuffled across {format_size(pool)} of {files.display(self.folder.url)}, but the "
                f"cache holds {format_size(cache.limit)}, so it would thrash: the same data would be downloaded many "
                f"times. Pass a shuffle_window of about {format_size(cache.limit / 2)}, or raise cache_limit."
            )

    def _mix_of(self, weights: Weights) -> Mix:
        sizes = [layout.rows for layout in self.layouts]
        row_tokens = [Fraction(_amount(layout, "tokens"), layout.rows or 1) for layout in self.layouts]
        if weights:
            shares = mixing_weights(self.layouts, [weights.get(s.name, 0) for s in self.sources], self.settings.mix_by)
            return Mix(Mixer(shares), shares, row_tokens)
        left = [(c.epoch + 1) * rows - c.place if c else 0 for c, rows in zip(self._cursors, sizes, strict=True)]
        return Mix(Epochs(sizes, self.settings.shuffle, left), sizes, row_tokens)

    def _length_of(self, epochs: int) -> int:
        return self._schedule.length_through([epochs * layout.rows for layout in self.layouts], self.settings.epoch_end)

    def _window(self, source: int) -> int | None:
        """A source's part of the `shuffle_window`, which is its share of the rows in the first mix that has it."""
        if not (window := self.settings.shuffle_window):
            return None
        return next((window * m.shares[source] // sum(m.shares) for m in self._mixes if m.shares[source]), 0)

    def _rest(self, source: int, cursor: Cursor) -> Rest:
        if source not in self._rests:
            self._rests[source] = Rest(self.folder, self.split, self._former, cursor.rest, cursor.epoch)
        return self._rests[source]

    @cached_property
    def _fresh_cursors(self) -> list[Cursor]:
        return list(map(self.fresh_cursor, range(len(self.sources))))

    @cached_property
    def _shuffles(self) -> list[Shuffle]:
        pairs = enumerate(zip(self.layouts, self._cursors, strict=True))
        return [shuffle_of(layout, cursor.window if cursor else self._window(n)) for n, (layout, cursor) in pairs]
