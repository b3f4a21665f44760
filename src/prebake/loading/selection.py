"""Which documents a run trains: the one mask that `where`, `exclude` and `by` make, beside a shard's drop list."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from prebake.errors import UsageError
from prebake.loading.exclusions import Exclusions
from prebake.loading.sources import Data, Source, Unit
from prebake.order.arrays import Ints, groups
from prebake.order.progress import WHOLE
from prebake.order.spans import united
from prebake.order.windows import Piece
from prebake.recipe.schema import RowSettings, Split
from prebake.recipe.where import OWN_COLUMNS, Values, Where
from prebake.store.columns import Column, read_columns, value_text
from prebake.store.digests import document_digests
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.store.shard import Shard, ShardReader

FAILED, MISSING, EXCLUDED = "fails where", "lacks a value that where needs", "excluded"
LEFT_OUT = {"filtered_documents": FAILED, "missing_documents": MISSING, "excluded_documents": EXCLUDED}  # by count
REASONS = ("", *LEFT_OUT.values())  # by their numbers in `Sifted.reasons`
COUNTS = ("documents", *OWN_COLUMNS, *LEFT_OUT)
_MOST_SCANNED = 20_000  # tasks whose columns are all read for exact counts, which takes some seconds
_KEPT_UNITS = 4096


class Selection(msgspec.Struct, frozen=True, array_like=True):
    """The documents of a source that pass `where`, are not in `exclude`, and have this `value` in the column `by`."""

    where: str | None = None
    exclude: tuple[str, ...] = ()
    by: str | None = None
    value: str = ""

    def __bool__(self) -> bool:
        return bool(self.where or self.exclude or self.by)

    @classmethod
    def of(cls, source: Source, split: Split, settings: RowSettings) -> "Selection":
        """Filters leave the validation rows alone, so that the losses of runs with different ones compare."""
        if split != "train":
            return cls(by=source.by, value=source.value)
        where = settings.where
        where = where.get(source.name, where.get(source.base)) if isinstance(where, dict) else where
        return cls(where or None, tuple(settings.exclude), source.by, source.value)

    @property
    def columns(self) -> frozenset[str]:
        """The kept columns that it goes by."""
        return frozenset(filter(None, [self.by, *(Where(self.where).names if self.where else ())])) - {*OWN_COLUMNS}

    def covers(self, other: "Selection") -> bool:
        """Whether it surely has all documents of the other."""
        whole = self.by is None or (self.by, self.value) == (other.by, other.value)
        return whole and self.where in (None, other.where) and set(self.exclude) <= set(other.exclude)

    def is_apart_from(self, other: "Selection") -> bool:
        return self.by is not None and self.by == other.by and self.value != other.value


class Sifted(NamedTuple):
    """What a sieve makes of the documents of a unit that no drop list names."""

    documents: Ints  # their numbers in the shard
    reasons: NDArray[np.uint8]
    codes: Ints  # of their values, in the order of `counts`
    chosen: dict[str, Ints]  # those that pass, by their value
    counts: dict[str, Ints]  # the `COUNTS` of each value


class Memory:
    """What the sieves of one source and filter have in common. The source holds it, so it must not hold the source."""

    def __init__(self, selection: Selection) -> None:
        self.where = Where(selection.where) if selection.where else None
        self.exclusions = Exclusions(selection.exclude)
        self.windows: dict[Any, Any] = {}  # for the readings
        self.sifted: dict[tuple[str, int, int], Sifted] = {}
        self.totals: dict[str, Ints] | None = None


class Sieve:
    """Applies a selection to units. All values of a column share a memory, so that each unit is looked at once."""

    def __init__(self, source: Source, split: Split, selection: Selection) -> None:
        if (key := (split, replace(selection, value=""))) not in source.shared:
            source.shared[key] = Memory(selection)
        memory: Memory = source.shared[key]
        self._source, self._split, self._by, self.memory = source, split, selection.by, memory
        self._where, self.exclusions = memory.where, memory.exclusions

    def __call__(self, unit: Unit) -> Sifted:
        known = self.memory.sifted
        if not (sifted := known.get(key := (unit.shard.path, unit.task, unit.origins.position))):
            if len(known) >= _KEPT_UNITS:
                known.clear()
            sifted = known[key] = self._sift(unit)
        return sifted

    def chosen(self, unit: Unit, value: str) -> Ints:
        return (sifted := self(unit)).chosen.get(value, sifted.documents[:0])

    @property
    def totals(self) -> dict[str, Ints] | None:
        """The `COUNTS` of each value in the whole source, unless that is still growing or is very large."""
        if self.memory.totals is None and can_be_scanned(self._source):
            totals: dict[str, Ints] = defaultdict(lambda: np.zeros(len(COUNTS), np.int64))
            for unit in all_units(self._source):
                for value, counts in self(unit).counts.items():
                    totals[value] += counts
            self.memory.totals = totals
        return self.memory.totals

    def _sift(self, unit: Unit) -> Sifted:
        folder = self._source.folder
        documents, columns = kept_documents(folder, unit.shard, self._split), columns_of(folder, unit.shard)
        reasons = np.zeros(len(columns["tokens"].values), np.uint8)
        if self._where:
            self._where.check_names(self._source.base, columns.keys() - {*OWN_COLUMNS})
            holds, undecided = self._where({name: _values(columns[name]) for name in self._where.names})
            reasons[:] = np.where(holds, 0, np.where(undecided, REASONS.index(MISSING), REASONS.index(FAILED)))
        reasons[self.exclusions.documents(self._source, unit)] = REASONS.index(EXCLUDED)
        reasons = reasons[documents]

        texts, codes = [""], np.zeros_like(documents)
        if self._by:
            if self._by not in columns:
                raise not_kept(self._by)
            distinct, codes = np.unique(columns[self._by].values[documents], return_inverse=True)
            values = map(Column(distinct, columns[self._by].labels).value, range(len(distinct)))
            named, merged = np.unique(list(map(value_text, values)), return_inverse=True)  # "" is missing too
            texts, codes = named.tolist(), merged[codes]
        passing = reasons == 0
        amounts = [passing, *(passing * columns[name].values[documents] for name in OWN_COLUMNS)]
        amounts += [reasons == number for number in range(1, len(REASONS))]
        counts = np.array([np.bincount(codes, amount, len(texts)) for amount in amounts], np.int64).T
        chosen = {texts[code]: documents[passing][own] for code, own in groups(codes[passing])}
        return Sifted(documents, reasons, codes, chosen, dict(zip(texts, counts, strict=True)))


def columns_of(folder: Folder, shard: Shard) -> dict[str, Column]:
    """A shard's kept columns, and the two that every document has."""
    reader = ShardReader(folder.open(shard))
    lengths = trained = np.diff(edges := reader.offsets())
    if reader.masked and len(lengths):
        trained = np.add.reduceat(reader.mask(0, int(edges[-1])), edges[:-1], dtype=np.int64)
    own = (Column(counts.astype(np.float64), None) for counts in (lengths, trained))
    return read_columns(folder, shard) | dict(zip(OWN_COLUMNS, own, strict=True))


def selected_spans(source: Source, split: Split, selection: Selection, unit: Unit) -> Ints:
    """The tokens of a unit's documents that a selection leaves."""
    if not selection:
        return WHOLE
    chosen = Sieve(source, split, selection).chosen(unit, selection.value)
    offsets = ShardReader(source.folder.open(unit.shard)).offsets()
    return united(np.stack((offsets[chosen], offsets[chosen + 1]), axis=1))


def can_be_scanned(source: Source) -> bool:
    if "tasks" not in source.shared:
        source.shared["tasks"] = len(source.column("splits"))
    return not source.growing and source.shared["tasks"] <= _MOST_SCANNED


def all_units(source: Source) -> Iterator[Unit]:
    """The units of a finished source, in the order of the input."""
    return (unit for task in range(len(source.column("splits"))) for unit in source.units([Piece(task)])[0] if unit)


def not_kept(column: str) -> UsageError:
    return UsageError(
        f'by needs the column "{column}", which is not kept.\n'
        f"Prepare again with keep: [{column}], which tokenizes nothing."
    )


def _values(column: Column) -> Values:
    if column.labels is None:
        return Values("number", column.values, column.missing)
    if not column.labels:
        return Values(None, np.zeros(len(column.values)), column.missing)
    is_text = isinstance(column.labels[0], str)
    values = np.array(column.labels, object if is_text else np.float64)[column.values]
    return Values("string" if is_text else "boolean", values, column.missing)


def matched_entries(data: Data, entries: Collection[str]) -> set[str]:
    """The entries of `exclude` that name a document of finished data, or an id that an earlier version had."""
    present = _searched(data.sources, entries)
    if not (doubtful := {*entries} - present.matched):
        return present.matched
    earlier = _searched((source for source in data.earlier("") if can_be_scanned(source)), doubtful)
    return present.matched | (earlier.matched - earlier.at_lines.keys())


def moved_line(data: Data, earlier: Iterable[Source], entries: Collection[str]) -> str | None:
    """An entry whose line holds another document than in these earlier sources."""

    def documents(sources: Iterable[Source]) -> dict[str, bytes]:
        found = ((e, *at) for e, own in _searched(sources, entries).at_lines.items() for at in own.values())
        return {entry: bytes(document_digests(unit.origins.folder, unit.shard)[n]) for entry, unit, n in found}

    before = documents(earlier) if Exclusions(list(entries)).lines else {}
    now = documents(data.sources) if before else {}
    return next((entry for entry in before if before[entry] != now.get(entry)), None)


def _searched(sources: Iterable[Source], entries: Collection[str]) -> Exclusions:
    exclusions = Exclusions(list(entries))
    for source in sources:
        for unit in all_units(source):
            exclusions.documents(source, unit)
    return exclusions


def keeps_columns(source: Source, selection: Selection) -> bool:
    return not selection.where or Where(selection.where).names.keys() <= {*source.kept, *OWN_COLUMNS}
