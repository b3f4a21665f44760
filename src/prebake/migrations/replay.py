"""Find the data that an old state of a prepared dataset was saved on, and what it had read of that."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from prebake import identity
from prebake.loading.carrying import NO_TASK, carried_over, matching
from prebake.loading.order import Order
from prebake.loading.sources import Gone, Source, StoredSource, Units
from prebake.messages import HELD_OUT, HELD_OUT_TOO_LATE
from prebake.migrations.mixer import Epochs, Schedule
from prebake.migrations.order import Layout, mix_of, units_of, window_of
from prebake.migrations.saved import Cursor, Portion, Start, parsed
from prebake.migrations.shards import Former, former
from prebake.order.arrays import Ints
from prebake.order.progress import WHOLE, Progress
from prebake.order.reading import Weights
from prebake.order.spans import NO_SPANS, united, without
from prebake.order.windows import Piece
from prebake.recipe.schema import RowSettings
from prebake.store.digests import document_digests
from prebake.store.index import Fingerprint, Index, Listing


class Versions:
    """The versions that a folder has, as the fingerprints of releases 1 and 2 name them."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self.formers = functools.cache(lambda source: [former(source.folder, shard) for shard in source.entry.shards])

    def find(self, fingerprint: Any, names: set[str] | None) -> list[StoredSource]:
        """The sources with this fingerprint. Without `names`, they were one source, or the first ones."""
        for sources in self._versions():
            if names:
                choices = [[source for source in sources if source.name in names]]
            else:
                choices = [sources, *([source] for source in sources), *(sources[:n] for n in range(2, len(sources)))]
            for chosen in choices:
                if any(self.fingerprint(chosen, release) == fingerprint for release in (0, -1)):
                    return chosen
        raise Gone

    def sizes(self, source: StoredSource) -> list[int]:
        return [shard.size for shard in self.formers(source)]

    def fingerprint(self, sources: Sequence[StoredSource], release: int = 0) -> str:
        return identity.key_of(
            [(s.name, s.fine_tuning, [f.contents[release] for f in self.formers(s)]) for s in sources]
        )

    def _versions(self) -> Iterator[list[StoredSource]]:
        yield [source for source in self._order.data.sources if isinstance(source, StoredSource)]
        yield from self._earlier
        yield from self._with_copies

    @functools.cached_property
    def _with_copies(self) -> list[list[StoredSource]]:
        """The present sources as these releases built them, which trained on the copies of held-out documents."""

        def as_then(source: StoredSource) -> StoredSource:
            entry, reasons = source.entry, {HELD_OUT, HELD_OUT_TOO_LATE}
            copies = [bool(shard.drops and shard.drops.reasons.keys() <= reasons) for shard in entry.shards]
            if not any(copies):
                return source
            shards = [replace(one, drops=UNSET) if had else one for one, had in zip(entry.shards, copies, strict=True)]
            listing = Listing(*map(entry.index.column, Listing._fields))
            index = Index(listing, [replace(task, blocks={}) for task in entry.index.tasks], shards)
            entry = replace(entry, shards=shards, index=index, fingerprint=replace(entry.fingerprint, content="former"))
            return StoredSource(source.folder, entry, source.version)

        present = next(self._versions())
        return [then] if (then := list(map(as_then, present))) != present else []

    @functools.cached_property
    def _earlier(self) -> list[list[StoredSource]]:
        stored = (source for source in self._order.data.earlier("") if isinstance(source, StoredSource))
        return [list(sources) for _, sources in groupby(stored, lambda source: source.version)]


def has_same_documents(old: StoredSource, new: Source) -> bool:
    """Whether two versions have the same shards, whatever their formats."""
    if not isinstance(new, StoredSource) or len(old.entry.shards) != len(new.entry.shards):
        return False

    def described(source: StoredSource) -> Iterator[Any]:
        for shard in source.entry.shards:
            digests = b"".join(map(bytes, document_digests(source.folder, shard)))
            yield shard.train, shard.drops and shard.drops.documents, digests

    if old.fingerprint.content == new.fingerprint.content:
        return True
    return old.fine_tuning == new.fine_tuning and all(
        a == b for a, b in zip(described(old), described(new), strict=True)
    )


class Replay:
    """An old run up to a `row`. `sizes` gives the bytes that a source's shards had."""

    def __init__(
        self,
        order: Order,
        versions: Versions,
        sources: Sequence[StoredSource],
        weights: Weights,
        settings: RowSettings,
        start: Start,
        row: int,
        sizes: Callable[[StoredSource], Sequence[int]],
    ) -> None:
        self._split, self._versions, self._sizes = order.split, versions, sizes
        layouts = [Layout(source, units_of(source), order.split, settings) for source in sources]
        cursors = [start.cursors.get(layout.source.name) for layout in layouts]
        left = [
            (c.epoch + 1) * each.rows - c.place if c and each.rows else 0
            for c, each in zip(cursors, layouts, strict=True)
        ]
        mixes = [
            mix_of(layouts, each, settings, left) for each in (weights, *(stage.weights for stage in settings.stages))
        ]
        schedule = Schedule(
            mixes.__getitem__, settings.stages, [c.place if c else 0 for c in cursors], start.row, start.tokens
        )
        self.tokens = schedule.phase_before(row).tokens_at(row)
        self._reached = {
            source.name: (source, layout, cursor or Cursor("", 0, window=window_of(number, mixes, settings)), place)
            for number, (source, layout, cursor, place) in enumerate(
                zip(sources, layouts, cursors, schedule.places_at(row), strict=True)
            )
            if layout.rows
        }
        self._left_out = {name: cursor for name, cursor in start.cursors.items() if name not in self._reached}

    def names(self) -> list[str]:
        return [*self._reached, *self._left_out]

    def read(self, name: str) -> tuple[StoredSource, int, Progress]:
        """A source as it was, the pass that it is in, and what that has read."""
        if cursor := self._left_out.get(name):
            [source], place = self._versions.find(cursor.data, {name}), cursor.place
            layout = Layout(source, units_of(source), self._split, parsed(cursor.settings, RowSettings))
        else:
            source, layout, cursor, place = self._reached[name]
        epoch = max(cursor.epoch, (place - 1) // layout.rows)  # a source that has just ended a pass is still in it
        left = (epoch + 1) * layout.rows - place
        if epoch > cursor.epoch or not cursor.rest:
            taken = layout.shuffled(np.arange(layout.rows - left), epoch, cursor.window, self._sizes(source))
            return source, epoch, _in_tasks(source, layout.spans(taken))
        unread, everything = self._unread(source, cursor.rest, epoch, left), (WHOLE[:, 0], WHOLE[:, 1])
        read = {at: np.stack(without(*everything, unread.get(at, NO_SPANS))[1:], axis=1) for at in units_of(source)}
        return source, epoch, _in_tasks(source, read)

    def _unread(self, latest: StoredSource, rest: Sequence[Portion], epoch: int, left: int) -> dict[int, Ints]:
        """By shard, the tokens of the `left` rows that a changed pass has to give. Its portions were interleaved."""
        readings = [self._last_stint(latest.name, portion, epoch) for portion in rest]
        lengths = [len(rows) for _, _, rows in readings]
        taken = Epochs(lengths, all(layout.settings.shuffle for _, layout, _ in readings)).counts(sum(lengths) - left)
        unread: dict[int, Ints] = {}
        for (source, layout, rows), count in zip(readings, taken, strict=True):
            for at, spans in self._carried(layout.spans(rows[count:]), source, latest).items():
                unread[at] = united(unread.get(at, NO_SPANS), spans)
        return unread

    def _last_stint(self, name: str, portion: Portion, epoch: int) -> tuple[StoredSource, Layout, Ints]:
        """A portion's source, its last packing, and the rows of that which had not been taken, in their order."""
        [source], read = self._versions.find(portion.data, {name}), {}
        units = units_of(source)
        if portion.added_to:
            [before] = self._versions.find(portion.added_to, {name})
            kept = matching(
                *(_Shards(each, self._versions.formers(each)).column("contents") for each in (source, before))
            )
            units = {at: unit for at, unit in units.items() if kept[at] == NO_TASK}
            read = self._carried(dict.fromkeys(units_of(before), WHOLE), before, source)
        for stint in portion.stints:
            layout = Layout(source, units, self._split, parsed(stint.settings, RowSettings), read)
            rows = layout.shuffled(np.arange(layout.rows), epoch, stint.window, self._sizes(source))
            taken = layout.spans(rows[: stint.taken]) if stint is not portion.stints[-1] else {}
            read = {at: united(read.get(at, NO_SPANS), taken.get(at, NO_SPANS)) for at in {*read, *taken}}
        return source, layout, rows[stint.taken :]

    def _carried(self, spans: Mapping[int, Ints], old: StoredSource, new: StoredSource) -> dict[int, Ints]:
        """The same tokens among the shards of another version."""
        if old is new:
            return dict(spans)
        progress = Progress.none(len(old.entry.shards))
        for at, own in spans.items():
            progress.add(at, 0, own)
        before, after = (_Shards(each, self._versions.formers(each)) for each in (old, new))
        return {at: units[0] for at, units in carried_over(progress, before, after, self._split, False).spans.items()}


class _Shards(Source):
    """A source with each shard as a task."""

    def __init__(self, source: StoredSource, formers: Sequence[Former]) -> None:
        self._source, self.folder, self.unit_size = source, source.folder, 1
        self.fingerprint = Fingerprint(content="known")
        self._contents = np.array([identity.number_of(each.contents[0]) for each in formers], np.int64)

    def column(self, name: str) -> Any:
        return self._contents if name == "contents" else np.full(len(self._contents), 3)

    def extents(self, tasks: Sequence[int]) -> list[int]:
        return [1] * len(tasks)

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        return [[self._source.unit(piece.task)] for piece in pieces]


def _in_tasks(source: StoredSource, read: Mapping[int, Ints]) -> Progress:
    """The spans of some shards, by their tasks and units."""
    progress = Progress.none(len(source.entry.index.tasks))
    for number, task in enumerate(source.entry.index.tasks):
        for position, unit in enumerate(task.filled, task.first_shard):
            progress.add(number, unit, read.get(position, NO_SPANS))
    return progress
