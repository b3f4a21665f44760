"""Carry what a pass has read over to another version of its source.

Tasks that both versions have are not read. The documents that were read from the others are looked for, by their
content, in the tasks that are new. An edited document is not found, and so counts as new.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake.errors import MissingFile
from prebake.loading.order import SourceState
from prebake.loading.sources import Data, Gone, OutlinedSource, Source, Unit, Units
from prebake.order.arrays import Ints, groups, offsets_of
from prebake.order.progress import WHOLE, Progress, expanded
from prebake.order.spans import outside, without
from prebake.order.windows import Piece
from prebake.places import Place
from prebake.recipe.schema import Split
from prebake.store.columns import read_columns
from prebake.store.companion import CompanionReader
from prebake.store.digests import document_digests
from prebake.store.drops import dropped_documents
from prebake.store.index import Listing, stored_sizes
from prebake.store.shard import ShardReader

T = TypeVar("T")
NO_TASK = -1
_TASKS_AT_ONCE = 16
_LARGEST_FILE = 2**42  # bytes


class EarlierSource(Source):
    """A source as a state knew it. Without the version that had it, only the tasks that are unchanged can be read."""

    def __init__(self, data: Data, present: Source, state: SourceState) -> None:
        self.name, self.kind, self.folder, self._present = present.name, present.kind, present.folder, present
        self.by, self.value = present.by, present.value
        self.fingerprint, self._listing = state.fingerprint, state.listing
        self.found = next((each for each in data.earlier(state.version) if _is(each, state)), None)
        if not (self.found or state.listing):
            raise Gone
        self.fine_tuning, self.unit_size = (self.found or present).fine_tuning, state.sizes.unit
        self.by_key = matching(self.column("keys"), present.column("keys"))

    def column(self, name: str) -> Any:
        if self.found:
            return self.found.column(name)
        columns = dict(zip(Listing._fields, msgspec.msgpack.decode(self._listing), strict=True))
        return expanded(columns[name]).cumsum() if name in columns else None

    def extents(self, tasks: Sequence[int]) -> list[int]:
        return self._either(lambda source, own: source.extents(own), tasks)

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        def units(source: Source, tasks: Sequence[int]) -> list[Units]:
            found = source.units([piece._replace(task=task) for piece, task in zip(pieces, tasks, strict=True)])
            for unit in (unit for units in found for unit in units if unit):
                self.folder.open(unit.shard)  # a stream's cache may have lost it
            return found

        return self._either(units, [piece.task for piece in pieces])

    def first_line(self, unit: Unit, place: Place, last: int) -> int:
        return self._present.first_line(unit, place, last)

    def _either(self, ask: Callable[[Source, Sequence[int]], T], tasks: Sequence[int]) -> T:
        with suppress(Gone, MissingFile):
            if self.found:
                return ask(self.found, tasks)
        if NO_TASK in (own := self.by_key[list(tasks)].tolist()):
            raise Gone
        return ask(self._present, own)


def matching(old: Ints, new: Ints) -> Ints:
    """For each of the `old` numbers, the place of the same among the `new`, or `NO_TASK`. Repeats pair off in turn."""
    if np.array_equal(old, new):
        return np.arange(len(old))
    places = np.full(len(old), NO_TASK)
    _, found, theirs = np.intersect1d(_distinct(old), _distinct(new), return_indices=True)
    places[found] = theirs
    return places


def same_tasks(old: Source, new: Source) -> Ints:
    """For each task of the old version, the one that holds the same documents in the new, or `NO_TASK`."""
    known = all(source.fingerprint.content for source in (old, new)) and old.column("contents") is not None
    name = "contents" if known else "keys"
    return matching(old.column(name), new.column(name))


def edited_tasks(progress: Progress, old: Source, new: Source, columns: Collection[str] = ()) -> Iterator[int]:
    """The tasks that were read from, and hold other documents under the same key: an edit may keep a file's size.

    Other values in these kept `columns` count too.
    """
    if old.fingerprint.content and new.fingerprint.content and not columns:
        return
    places, kept = same_tasks(old, new), old.found if isinstance(old, EarlierSource) else old
    for task in (*progress.spans, *np.flatnonzero(progress.finished).tolist()):
        if (place := int(places[task])) == NO_TASK or not kept:
            continue
        # A growing source would have to build a finished task again, so its files' stamps must give a reason.
        if progress.finished[task] and new.growing and not _is_restamped(kept, task, new, place):
            continue
        with suppress(Gone):
            piece = Piece(task) if progress.finished[task] else covering(kept, task, progress.spans[task])
            other = piece._replace(task=place)
            if _contents(kept, piece) != _contents(new, other) or not _same_values(kept, piece, new, other, columns):
                yield task


def _is_restamped(old: Source, task: int, new: Source, place: int) -> bool:
    if not (isinstance(old, OutlinedSource) and isinstance(new, OutlinedSource)):
        return False
    return old.test_sets == new.test_sets and old.outline.receipts[task] != new.outline.receipts[place]


def revalued_tasks(old: Source, new: Source, state: SourceState, progress: Progress) -> list[int]:
    """The `old` tasks in which the columns that a state chose by are not known to be as in the `new` version."""
    if not (isinstance(old, EarlierSource) and (names := state.selection.columns)):
        return []
    if not old.found and old.fingerprint == new.fingerprint and old.fingerprint.content:
        raise Gone  # only the columns can differ, and no file's size tells where
    doubtful = (same_tasks(old, new) == NO_TASK) | (old.by_key == NO_TASK)
    edited = list(edited_tasks(progress, old, new, names))
    return np.flatnonzero(doubtful | _in_same_files(old.column("keys"), edited)).tolist()


def _same_values(old: Source, piece: Piece, new: Source, other: Piece, names: Collection[str]) -> bool:
    """Whether two pieces with the same documents agree in these kept columns."""

    def is_alike(ours: Unit | None, theirs: Unit | None) -> bool:
        if not (ours and theirs) or ours.shard.columns == theirs.shard.columns:
            return True
        before, now = (read_columns(new.folder, unit.shard) for unit in (ours, theirs))
        return all(name in before and name in now and before[name].equals(now[name]) for name in names)

    return not names or all(map(is_alike, old.units([piece])[0], new.units([other])[0]))


def carried_over(progress: Progress, old: Source, new: Source, split: Split, reread: bool) -> Progress:
    """The same progress in the `new` version. With `reread`, what can no longer be told counts as unread."""
    places, carried = same_tasks(old, new), Progress.none(len(new.column("splits")))
    if edited := list(edited_tasks(progress, old, new)):
        # Documents may have moved into parts of the same files that have not been read.
        unread = ~progress.finished
        unread[list(progress.spans)] = False
        places[unread & _in_same_files(old.column("keys"), edited)] = places[edited] = NO_TASK
    found = places != NO_TASK
    carried.finished[places[found & progress.finished]] = True
    carried.spans = {int(places[task]): dict(units) for task, units in progress.spans.items() if found[task]}

    fresh = stored_sizes(new, split) > 0
    fresh[places[found]] = False
    lost = sorted({*np.flatnonzero(progress.finished & ~found).tolist(), *(t for t in progress.spans if not found[t])})
    if lost and fresh.any():
        read = _documents_read(old, lost, progress, split, reread)
        _find_documents(read, new, _nearest(fresh, lost, places), split, carried)
    return carried


def _in_same_files(keys: Ints, tasks: Sequence[int]) -> NDArray[np.bool_]:
    """Which tasks share a file with one of these. The keys of a file's tasks differ by their starts alone."""
    marks = np.sort(keys[list(tasks)])
    return np.asarray(np.searchsorted(marks, keys - _LARGEST_FILE) < np.searchsorted(marks, keys + _LARGEST_FILE))


def tidied(progress: Progress, source: Source, split: Split) -> Progress:
    """The same progress, with the units and tasks that are read to their end marked so, which takes less room."""
    for task, read in list(progress.spans.items()):
        [units] = source.units([piece := covering(source, task, read)])
        for number, unit in enumerate(units):
            if not (unit and unit.shard.counts(split).tokens) or _covers(progress.of(task, number), unit, split):
                read[number] = WHOLE
        if (piece.stop is None or len(units) < piece.stop) and progress.first_unread(task) >= len(units):
            progress.finished[task] = True
            del progress.spans[task]
    return progress


def _covers(spans: Ints, unit: Unit, split: Split) -> bool:
    """Whether spans hold all of a unit's tokens in a split. Its validation documents follow its train ones."""
    start = unit.shard.train.tokens if split == "validation" else 0
    return len(spans) == 1 and spans[0, 0] <= start and spans[0, 1] >= start + unit.shard.counts(split).tokens


def covering(source: Source, task: int, units: Collection[int]) -> Piece:
    """A piece with these units of a task. Of a long task that may be unbuilt, it has no later ones."""
    long = not source.totals and source.extents([task])[0] > 2 * source.unit_size
    return Piece(task, 0, max(units) + 1) if long else Piece(task)


def _documents_read(
    old: Source, tasks: Sequence[int], progress: Progress, split: Split, reread: bool
) -> dict[bytes, list[tuple[Any, Ints]]]:
    """By its content, the id of each document that was read from these tasks, and the tokens that were."""
    read: dict[bytes, list[tuple[Any, Ints]]] = defaultdict(list)
    for task in tasks:
        whole = progress.finished[task]
        try:
            [units] = old.units([Piece(task) if whole else covering(old, task, progress.spans[task])])
        except Gone:
            if reread:
                continue
            raise
        for number, unit in enumerate(units):
            spans = WHOLE if whole else progress.of(task, number)
            if not (unit and len(spans)):
                continue
            documents, offsets, digests = _documents(old, unit, split)
            owners, starts, stops = without(offsets[:-1], offsets[1:], outside(spans))
            # A unit that was read to its end has no record of which documents were dropped at the time.
            dropped = set(dropped_documents(old.folder, unit.shard, split).tolist() if spans is WHOLE else ())
            ids = _ids(old, unit, documents)
            for owner, own in groups(owners):
                if owner not in dropped:
                    read[digests[owner]].append((ids[owner], np.stack((starts[own], stops[own]), 1) - offsets[owner]))
    return read


def _find_documents(
    read: dict[bytes, list[tuple[Any, Ints]]], new: Source, tasks: Sequence[int], split: Split, progress: Progress
) -> None:
    """Mark as read one document of these tasks for each that was. Of several copies, prefer one that is not dropped."""
    copies: dict[bytes, list[tuple[bool, Any, int, int, int]]] = defaultdict(list)
    waiting = {digest: [name for name, _ in entries] for digest, entries in read.items()}
    for task, number, unit in _units_while(new, tasks, lambda: bool(waiting)):
        documents, offsets, digests = _documents(new, unit, split)
        dropped, ids = set(dropped_documents(new.folder, unit.shard, split).tolist()), _ids(new, unit, documents)
        for place, digest in ((place, digest) for place, digest in enumerate(digests) if digest in read):
            copies[digest].append((place in dropped, ids[place], task, number, int(offsets[place])))
            if place not in dropped and ids[place] in waiting.get(digest, ()):
                waiting[digest].remove(ids[place])
                if not waiting[digest]:
                    del waiting[digest]
    found: dict[tuple[int, int], list[Ints]] = defaultdict(list)
    for digest, own in copies.items():
        names = {name for name, _ in read[digest]}
        own.sort(key=lambda copy: (copy[0], copy[1] not in names))
        chosen = own[: len(read[digest])]
        # Where there are ids, each copy gets the tokens that were read under its own.
        chosen.sort(key=lambda copy: str(copy[1]))
        entries = sorted(read[digest], key=lambda entry: (entry[0] not in {c[1] for c in chosen}, str(entry[0])))
        for (*_, task, number, start), (_, spans) in zip(chosen, entries, strict=False):
            found[task, number].append(spans + start)
    for (task, number), parts in found.items():
        progress.add(task, number, np.concatenate(parts))


def _units_while(source: Source, tasks: Sequence[int], wanted: Callable[[], bool]) -> Iterator[tuple[int, int, Unit]]:
    for start in range(0, len(tasks), _TASKS_AT_ONCE):
        if not wanted():
            return
        some = tasks[start : start + _TASKS_AT_ONCE]
        for task, units in zip(some, source.units(list(map(Piece, some))), strict=True):
            yield from ((task, number, unit) for number, unit in enumerate(units) if unit)


def _documents(source: Source, unit: Unit, split: Split) -> tuple[range, Ints, list[bytes]]:
    """The numbers of a unit's documents in a split, their offsets, and their digests."""
    documents = unit.shard.documents(split)
    digests = document_digests(source.folder, unit.shard)[documents.start : documents.stop]
    return documents, ShardReader(source.folder.open(unit.shard)).offsets(documents), list(map(bytes, digests))


def _ids(source: Source, unit: Unit, documents: range) -> list[Any]:
    companion = unit.shard.companion and CompanionReader(source.folder.open(unit.shard.companion.stored))
    ids = companion.ids() if companion else None
    return ids[documents.start : documents.stop] if ids else [None] * len(documents)


def _nearest(fresh: Any, lost: Sequence[int], places: Ints) -> list[int]:
    """The fresh tasks, beginning with those that lie where the lost ones did."""
    marks = np.unique(np.maximum.accumulate(places)[list(lost)] + 1)
    tasks = np.flatnonzero(fresh)
    distance = tasks - marks[np.maximum(np.searchsorted(marks, tasks, "right") - 1, 0)]
    return list(tasks[np.argsort(np.abs(distance), kind="stable")].tolist())


def _contents(source: Source, piece: Piece) -> list[str]:
    units = source.units([piece])[0]
    return [
        unit.shard.content if unit and (unit.shard.train.documents or unit.shard.validation.documents) else ""
        for unit in units
    ]


def _distinct(numbers: Ints) -> Ints:
    """Each number, changed by how often it has come before."""
    order = np.argsort(numbers, kind="stable")
    runs = np.diff(np.flatnonzero(np.diff(numbers[order], prepend=-1, append=-1)))
    repeats = np.empty_like(numbers)
    repeats[order] = np.arange(len(numbers)) - np.repeat(offsets_of(runs)[:-1], runs)
    return numbers ^ (repeats * 0x5851F42D4C957F2D)


def _is(source: Source, state: SourceState) -> bool:
    ours, theirs = source.fingerprint, state.fingerprint
    if ours.content and theirs.content:
        same_values = all(source.digests.get(name) == state.digests.get(name) for name in state.selection.columns)
        return same_values and (ours.shape, ours.content) == (theirs.shape, theirs.content)
    return source.version == state.version and (ours.shape, ours.plan) == (theirs.shape, theirs.plan)
