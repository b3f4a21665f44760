"""The one order of rows, for a dataset, a stream and a follower: position, then source, then window, then row."""

import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from prebake import files
from prebake.errors import DataError, MissingFile, UsageError, suggestion
from prebake.loading.exclusions import unmatched_error
from prebake.loading.reading import SMALL, Earlier, Reading
from prebake.loading.selection import Selection, can_be_scanned, keeps_columns, matched_entries
from prebake.loading.sources import Data, Source
from prebake.loading.window import Window
from prebake.order.arrays import Ints, groups
from prebake.order.mixing import NEVER, Counted, Mark, Mix
from prebake.order.progress import Progress
from prebake.order.reading import Weights, shares_of, train_sizes, validation_sizes
from prebake.order.windows import Place, Sizes
from prebake.recipe.schema import JUDGED_KINDS, SPLITS, RowSettings, Split
from prebake.store.index import SPLIT_BITS, Fingerprint, stored_sizes
from prebake.store.tensors import close_descriptors

_decoded = functools.lru_cache(64)(Progress.decode)  # the values of a source share it
_ENDS = {"epochs", "num_rows", "epoch_end"}


class SourceState(msgspec.Struct, frozen=True, array_like=True):
    """How a run reads a source, and what its present pass had read when that last changed."""

    fingerprint: Fingerprint
    version: str  # of the manifest or the outline that had it
    settings: dict[str, Any]  # the row settings that decide its rows
    sizes: Sizes
    key: tuple[int | str, ...]  # of its shuffles
    epoch: int = 0
    progress: bytes = b""
    listing: bytes = b""  # its tasks, if they are few enough, so that added files need no earlier version
    selection: Selection = Selection()
    repeat: int = 1
    parts: tuple[str, ...] = ()  # of what was read earlier: the sources for which it holds, if not for all
    digests: dict[str, str] = {}  # of its kept columns, if it was finished

    def bears_on(self, reading: Reading) -> bool:
        named = not self.parts or reading.source.name in self.parts
        return named and not self.selection.is_apart_from(reading.selection)


class Order:
    """The rows of the `sources` of some data. A run that is resumed brings its `states`, and the `marks` it began at.

    With `small_start`, the first windows are small, so that a stream gives its first row at once.
    """

    former: Any = None  # what `migrations` keeps in the states of an earlier release's order

    def __init__(
        self,
        data: Data,
        sources: Sequence[Source],
        weights: Weights,
        split: Split,
        settings: RowSettings,
        small_start: bool = False,
        states: Mapping[str, SourceState] = {},
        marks: Sequence[Mark] = (Mark(),),
        earlier: Mapping[str, Sequence[SourceState]] = {},
    ) -> None:
        self.data, self.sources, self.weights, self.split, self.settings = data, sources, weights, split, settings
        self.small_start, self.states, self.marks = small_start, states, marks
        self.earlier = earlier  # by the name in the recipe: what its present pass read under other selections
        self.unconfirmed = set(settings.exclude if split == "train" else ())  # entries that may match no document
        self.folder, self.tokenizer, self.growing = data.folder, data.tokenizer, data.growing
        self.kinds = [source.kind for source in sources]
        self.chosen_window = settings.shuffle_window  # None if a default stands in the settings
        self.encoded: dict[int, str] = {}  # the steady part of its states, by the stages that have begun
        self._reached, self._end = marks[-1].row, NEVER  # rows known to exist, and where they end once that is known

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mix"}

    @cached_property
    def readings(self) -> dict[str, Reading]:
        """Of the sources that the run may come to read."""
        parts = Counter(source.base for source in self.sources)
        stored = {s.name: -(-int(stored_sizes(s, self.split).sum()) // parts[s.base]) for s in self.sources}
        filled = {s.name: stored[s.name] for s in self.sources if stored[s.name] and _may_have_rows(s, self.split)}
        shares = shares_of(filled, [self.weights, *(stage.weights for stage in self.settings.stages)]) if filled else {}
        sources = [source for source in self.sources if source.name in shares]
        total = sum({source.base: stored[source.name] * parts[source.base] for source in sources}.values())
        # Each value takes its rows from a window of the whole source, unless a stream's cache must hold them all.
        if not (self.growing and self.settings.shuffle_window):
            whole = Counter[str]()
            for source in sources:
                whole[source.base] += shares[source.name]  # type: ignore[assignment]
            shares = {source.name: whole[source.base] for source in sources}
        readings = {source.name: self.reading_of(source, shares[source.name], total) for source in sources}
        for name, reading in readings.items():
            if state := self.states.get(name):
                reading.sizes, reading.key = state.sizes, state.key
                reading.epoch, reading.progress = state.epoch, state.progress
            reading.earlier = self.earlier_for(reading)
        # A rare value may have no validation rows.
        return {n: r for n, r in readings.items() if self.split == "train" or not r.source.by or r.has_rows()}

    def earlier_for(self, reading: Reading) -> list[Earlier]:
        states = self.earlier.get(reading.source.base, ())
        own = (state for state in states if state.bears_on(reading))
        return [Earlier(state.selection, state.epoch, _decoded(state.progress)) for state in own]

    def fresh_reading(self, source: Source) -> Reading | None:
        """A reading of a finished source that this run leaves out, unless it has no documents."""
        possible = _may_have_rows(source, self.split) and keeps_columns(
            source, Selection.of(source, self.split, self.settings)
        )
        return self.reading_of(source) if possible and not source.growing else None

    @cached_property
    def mix(self) -> Mix:
        # Nothing points back at the order, so that dropping it lets go of a stream's builder at once.
        confirm = functools.partial(_confirm_exclusions, self.unconfirmed, self.data, self.readings)
        windows, settings = _Windows(self.readings, confirm), self.settings
        repeats = {name: reading.repeat for name, reading in self.readings.items()}
        return Mix(windows, repeats, self.weights, settings.stages, settings.shuffle, self.marks)

    @property
    def length(self) -> int | None:
        """The number of rows, or None for a stream without `num_rows`. It may take packing all of them to tell."""
        if self.split == "train" and (self.settings.num_rows or self.growing):
            return self.settings.num_rows
        return self.available(NEVER - 1)

    @property
    def quick_length(self) -> int | None:
        """The same, or None if it would take long."""
        known = self.settings.num_rows or self._end < NEVER or self._stored_length() is not None
        return self.length if known or self.is_small else None

    @cached_property
    def is_small(self) -> bool:
        return (
            sum({source.base: int(stored_sizes(source, self.split).sum()) for source in self.sources}.values()) <= SMALL
        )

    def available(self, stop: int) -> int:
        """`stop`, or the number of rows if that is less. May wait on a stream."""
        if num_rows := self.settings.num_rows:
            stop = min(stop, num_rows)
            if self.split == "train":
                return stop
        if self._end == NEVER and (stored := self._stored_length()) is not None:
            self._end = stored
        while self._end == NEVER and self._reached < stop:
            stretch = self.mix.stretch_at(self._reached)
            self._end = stretch.end(self.settings.num_epochs, self._epoch_end(stretch.mark.stage))
            self._reached = stretch.stop
        return min(stop, self._end)

    def locate(self, positions: Ints) -> list[tuple[Window, Ints, Ints]]:
        """For each window involved, indices into `positions` and the rows of that window which stand there."""
        found, left = [], np.argsort(positions, kind="stable")
        while len(left):
            stretch = self.mix.stretch_at(int(positions[left[0]]))
            inside, left = np.split(left, [np.searchsorted(positions[left], stretch.stop)])
            sources, offsets = stretch.locate(positions[inside])
            for source, among in groups(sources):
                cursor, reading = stretch.cursors[source], self.readings[stretch.names[source]]
                assert cursor.window
                passes, within = np.divmod(offsets[among], cursor.window.rows)
                for later, own in groups(passes):
                    window, rows = reading.locate(cursor, within[own], cursor.place.epoch + later)
                    found.append((window, inside[among[own]], rows))
        return found

    def recover(self, error: MissingFile) -> None:
        """A read hit a missing file. Raise the error, or return to have the rows located anew."""
        max(self.sources, key=lambda source: source.growing).recover(error)
        close_descriptors()
        for reading in self.readings.values():
            reading.forget()

    def resized(self, num_rows: int | None) -> Self:
        """The same order with another end."""
        return self.with_settings(num_rows=num_rows)

    def with_settings(self, **settings: Any) -> Self:
        """The order of the same sources and weights, with these row settings."""
        other = copy.copy(self)
        other.settings = replace(self.settings, **settings)
        vars(other).update(_reached=self.marks[-1].row, _end=NEVER)
        if settings.keys() <= _ENDS:
            other.readings, other.mix = self.readings, self.mix
        else:
            vars(other).pop("readings", None)
            other.encoded = {}
        return other

    def resumed(
        self,
        states: Mapping[str, SourceState],
        marks: Sequence[Mark],
        earlier: Mapping[str, Sequence[SourceState]] = {},
    ) -> "Order":
        """The order of the same sources and settings, for a run that has these states and marks."""
        how = self.data, self.sources, self.weights, self.split, self.settings, self.small_start
        order = Order(*how, states, marks, earlier)
        order.unconfirmed = self.unconfirmed
        return order

    def confirm_exclusions(self, scan: bool = False) -> None:
        """Refuse an entry that matches nothing: after a `scan` of data that allows one, or else after a whole pass."""
        if self.unconfirmed:
            _confirm_exclusions(self.unconfirmed, self.data, self.readings, scan)

    def mark_at(self, position: int) -> Mark:
        return self.mix.mark_at(position)

    def expect(self, places: Mapping[str, Place]) -> None:
        _Windows(self.readings).expect(places)

    def ends_before(self, position: int) -> bool:
        """Whether a run that was resumed at this position has gone past the end of these rows."""
        if self.settings.num_rows or self._stored_length() is not None:
            return self.available(position) < position
        cursors = {name: c.within_pass() for name, c in self.marks[-1].cursors.items() if name in self.readings}
        passes = {name: self.settings.num_epochs * self.readings[name].repeat for name in cursors}
        past = [c.place.epoch > passes[name] - bool(c.offset or c.place.window) for name, c in cursors.items()]
        return bool(past) and all(past)

    @property
    def holds_out(self) -> bool:
        """Whether the sources have validation rows. Asking builds nothing."""
        marked = (source for source in self.sources if (source.column("splits") & SPLIT_BITS["validation"]).any())
        return any(_may_have_rows(source, "validation") for source in marked)

    def held_out(self, sample: int | None = None, whole: bool = False) -> "Order":
        """The validation rows of the same sources, packed alike. With `whole`, also of values that are not read."""
        sources, settings = self.sources, validation_settings(self.settings, sample)
        if whole and settings.by:
            sources, settings = [*{s.base: s.part(None, "") for s in sources}.values()], replace(settings, by=None)
        return Order(self.data, sources, None, "validation", settings)

    def refuse_empty(self) -> None:
        """Refuse a source that is to be read but has no rows, as far as that is known without building anything."""
        if self.split == "validation":
            if not self.readings or (not self.growing and self.is_small and not self.available(1)):
                names = ", ".join(f'"{source.name}"' for source in self.sources)
                raise DataError(
                    f"{files.display(self.folder.url)} has no validation rows in {names}.\n"
                    "Prepare it with a larger share held out, such as --validation 0.01."
                )
            return
        for source in self.sources:
            if reading := self.readings.get(source.name):
                if reading.has_stored_counts and not source.totals["train"].packed.get("rows"):
                    raise _empty(reading.source, self.split, True)
                if self.is_small and not self.growing and not reading.has_stored_counts:
                    _Windows(self.readings).count(source.name, Place())
            elif self.readings and not self.weights and _is_held_out(source):
                logging.getLogger("prebake").warning(f'Source "{source.name}" gives validation rows only.')
            else:
                raise _empty(source, self.split, False)

    def reading_of(self, source: Source, share: float = 1.0, stored: int = 0) -> Reading:
        """How a source with this `share` of the reading is read, among sources of so many `stored` bytes."""
        settings, sizes = self.settings, validation_sizes(source.unit_size)
        if self.split == "train":
            sizes = train_sizes(
                sizes.unit, settings.seq_len, settings.shuffle_window, share, stored, self.small_start, settings.packing
            )
        sampled = self.split == "validation" and source.growing and not settings.shuffle
        return Reading(source, self.split, settings, sizes, sampled=sampled)

    def _epoch_end(self, stage: int | None) -> str:
        return self.settings.epoch_end if self.mix.is_weighted(stage) else "all"

    def _stored_length(self) -> int | None:
        """The rows of a run without weights or changes, if the dataset has their counts."""
        readings = self.readings.values()
        weighted = (self.weights and len(readings) > 1) or self.settings.stages
        if weighted or self.marks[0].row or any(r.progress or r.earlier or not r.has_stored_counts for r in readings):
            return None
        return self.settings.num_epochs * sum(
            r.repeat * r.source.totals[self.split].packed.get("rows", 0) for r in readings
        )


class _Windows:
    """The windows of some sources, as a `Mix` asks for them."""

    def __init__(self, readings: Mapping[str, Reading], confirm: Callable[[], None] = lambda: None) -> None:
        self._readings, self._confirm = readings, confirm
        self._empty: dict[str, Place] = {}  # of each source, the window before which its pass has had no row

    def expect(self, places: Mapping[str, Place]) -> None:
        for name, place in places.items() if len(places) > 1 else ():
            reading = self._readings[name]
            reading.source.expect(lambda: reading.passes.first_pieces(place))  # noqa: B023  (it is called at once)

    def count(self, source: str, place: Place) -> Counted:
        reading = self._readings[source]
        window, _, counted = reading.open(place)
        if counted.following.epoch > place.epoch:
            self._confirm()
        from_start = self._empty.get(source) == place or not (place.window or reading.has_begun(place.epoch))
        if from_start and not counted.rows:
            self._empty[source] = counted.following
            if counted.following.epoch > place.epoch:
                raise _empty(reading.source, reading.split, bool(window.counts["dropped_documents"]), reading.selection)
        return counted


def checked_split(split: Split) -> Split:
    if split not in SPLITS:
        raise UsageError(f"There is no split {split!r}. {suggestion(str(split), SPLITS)}")
    return split


def validation_settings(settings: RowSettings, sample: int | None) -> RowSettings:
    """The settings of validation rows, fixed so that scores compare. With `sample`, only so many shuffled rows."""
    fixed = {"seed": 0, "shuffle_window": None, "epochs": None, "mix_by": "tokens", "epoch_end": "all"}
    unfiltered: dict[str, Any] = {"where": None, "exclude": (), "weights": None, "repeat": {}}
    return replace(settings, shuffle=bool(sample), num_rows=sample, stages=(), **fixed, **unfiltered)


def judged_kind(order: Order) -> str | None:
    """The kind "preference" if each row is a pair, "feedback" if it is a labelled reply, and else None."""
    return next((kind for kind in order.kinds if kind in JUDGED_KINDS), None)


def _may_have_rows(source: Source, split: Split) -> bool:
    return split not in source.totals or source.totals[split].kept.documents > 0


def _is_held_out(source: Source) -> bool:
    if not source.totals:
        return not stored_sizes(source, "train").any()
    return not source.totals["train"].stored_documents and source.totals["validation"].stored_documents > 0


def _empty(source: Source, split: Split, too_long: bool, selection: Selection | None = None) -> DataError:
    way_out = "Check its paths, its skips in prebake info and the share held out, or give it a weight of 0."
    if too_long:
        other_way = "" if source.kind in JUDGED_KINDS else ", or set overlong to split"
        way_out = f"All its documents are too long for a row, and were dropped. Raise seq_len{other_way}."
    elif selection and split == "train":
        way_out = "No document is left by where, exclude and by. Check them, or give it a weight of 0."
    elif split == "validation":
        way_out = "Hold out a larger share of it, or none."
    elif source.totals and source.totals[split].stored_documents:
        way_out = (
            "dedupe or decontaminate dropped all its documents; prebake show --dropped says why. "
            "Remove it from the recipe, or give it a weight of 0."
        )
    return DataError(f'Source "{source.name}" is empty: it has no {split} rows.\n{way_out}')


def _confirm_exclusions(entries: set[str], data: Data, readings: Mapping[str, Reading], scan: bool = False) -> None:
    """Take those that have matched out of `entries`, and refuse the rest, as soon as that can be told."""
    if not entries:
        return
    if all(map(can_be_scanned, data.sources)):
        if not scan:  # a state may yet be loaded, which knows of ids that were deleted
            return
        entries -= matched_entries(data, entries)
    elif all(reading.has_seen_all for reading in readings.values()):
        entries -= set().union(*(each.sieve.exclusions.matched for each in readings.values()))
    else:
        return
    if entries:
        raise unmatched_error(entries)
