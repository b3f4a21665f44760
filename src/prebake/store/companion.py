"""A shard's companion, which holds all that is known of a unit besides its documents, and the origins of documents.

No state depends on a companion, so a later release can add to it and leave the shard alone. It places each document
within its unit. One more file for each source places the units within their files, and only that one depends on where
the inputs lie.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake.documents import HASH, RESULT
from prebake.order.arrays import Ints
from prebake.places import Origin, Place
from prebake.store.folder import ORIGINS, Folder
from prebake.store.index import end_to_end, read_values
from prebake.store.manifest import SourceEntry
from prebake.store.shard import CompanionEntry, Shard, companion_path
from prebake.store.tensors import Stored, TensorFile, json_tensor, serialize

RecordId = str | int | None
# The columns of a DocumentBatch that say which record of its unit each document was made from.
SECTION, NUMBER, LINE_START, ID = "section", "number", "line_start", "id"
RANK, COMMON = "rank", "common"  # what `sorted_beginnings` says of documents that have untrained tokens


class Reject(msgspec.Struct, frozen=True, array_like=True):
    """A bad record, placed within its unit."""

    section: int
    number: int
    cause: str
    way_out: str


class UnitFacts(msgspec.Struct, frozen=True):
    """What a companion's header holds."""

    shard: Shard
    skips: dict[str, int]
    notes: dict[str, int]
    records: int = 0  # in the unit, good and bad


class RecordPosition(NamedTuple):
    """Where a document's record lies within its unit."""

    number: int  # in its section, from 0
    section: int = 0
    line_start: int = 0  # its offset from the section's first byte, if the unit could be a byte range
    id: RecordId = None


def write_companion(
    root: str, key: str, facts: UnitFacts, columns: Mapping[str, NDArray[Any]], rejects: Sequence[Reject], replace: bool
) -> Shard:
    """Publish a companion, and return its shard's entry with it."""
    tensors = {HASH: columns[HASH]}
    for name in (SECTION, NUMBER, LINE_START, RANK, COMMON, RESULT):
        if name == NUMBER or (name in columns and columns[name].any()):  # the others are 0 where they are absent
            tensors[name] = columns[name].astype(np.min_scalar_type(columns[name].max(initial=0)))
    if ID in columns:
        tensors[ID] = json_tensor(columns[ID].tolist())
    if rejects:
        tensors["rejects"] = json_tensor(rejects)
    stored = serialize(tensors, msgspec.structs.asdict(facts)).write(root, companion_path(key), replace=replace)
    return msgspec.structs.replace(facts.shard, companion=CompanionEntry(key, stored.size, stored.checksum))


class CompanionReader:
    def __init__(self, file: TensorFile) -> None:
        self._file = file

    @functools.cached_property
    def facts(self) -> UnitFacts:
        return msgspec.convert(self._file.metadata, UnitFacts)

    def shard(self, key: str) -> Shard:
        """The entry of the shard, with this companion under `key`."""
        return msgspec.structs.replace(
            self.facts.shard, companion=CompanionEntry(key, self._file.size, self._file.checksum)
        )

    def rejects(self) -> list[Reject]:
        file = self._file
        return msgspec.json.decode(file.read("rejects").data, type=list[Reject]) if "rejects" in file.tensors else []

    def column(self, name: str) -> NDArray[np.int64] | None:
        """A number for each document, or None if the companion has no such column."""
        return self._file.read(name).astype(np.int64) if name in self._file.tensors else None

    def beginnings(self) -> tuple[Ints, Ints] | None:
        """The columns RANK and COMMON, with which prefixes are shared without a look at any token."""
        rank, common = self.column(RANK), self.column(COMMON)
        return None if rank is None else (rank, 0 * rank if common is None else common)

    def ids(self) -> list[Any]:
        """The id of each document's record, if the source has a column of them."""
        return list(_columns(self._file).get("id", ()))

    def records(self, sections: Sequence[int], numbers: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The columns RECORD and RESULT, given where each of the unit's good records lies."""
        zeros = np.zeros(self._file.tensors[NUMBER].shape, np.int64)
        section, number, result = (zeros if (own := self.column(n)) is None else own for n in (SECTION, NUMBER, RESULT))
        places = np.array(sections, np.int64) * 2**32 + np.array(numbers, np.int64)
        return np.searchsorted(places, section * 2**32 + number), result

    def position(self, document: int) -> RecordPosition | None:
        """The record of a document, or None if the companion does not know it."""
        found = {name: values[document] for name, values in _columns(self._file).items()}
        return RecordPosition(**found) if NUMBER in found else None


@functools.lru_cache(maxsize=8)
def _columns(file: TensorFile) -> dict[str, list[Any]]:
    columns = {name: file.read(name).tolist() for name in (SECTION, NUMBER, LINE_START) if name in file.tensors}
    return columns | ({ID: msgspec.json.decode(file.read(ID).data)} if ID in file.tensors else {})


def write_origins(folder: Folder, units: Iterable[Sequence[Place]]) -> Stored:
    """Publish the places of some shards, given in the order of those shards."""
    places, offsets = end_to_end(units)
    return folder.store(ORIGINS, serialize({"offsets": offsets, "places": places}, {}))


def read_places(folder: Folder, source: SourceEntry) -> list[list[Place]]:
    """What `write_origins` was given for these shards. Release 0.1 kept no places."""
    if not source.origins:
        return [[] for _ in source.shards]
    file = folder.open(source.origins)
    return read_values(file, "places", file.read("offsets"), list[Place])


class ShardOrigins(NamedTuple):
    """Finds the origins of one shard's documents. It reads nothing until it is asked, and is small when pickled."""

    folder: Folder
    source: str
    places: Stored | Sequence[Place] | None  # the source's file of them, or the shard's own
    position: int  # of the shard in its source
    companion: CompanionEntry | None

    def of(self, document: int) -> Origin | None:
        """The origin of the document with this number in the shard, or None if it was not stored."""
        if not (self.places and self.companion):
            return None
        if not (record := CompanionReader(self.folder.open(self.companion.stored)).position(document)):
            return None
        place = self.sections()[record.section]
        if place.first is None:
            return Origin(self.source, place.url, None, record.id, place.offset + record.line_start)
        return Origin(self.source, place.url, place.first + record.number, record.id, None, place.noun)

    def sections(self) -> Sequence[Place]:
        """Where the shard's input lay."""
        if isinstance(self.places, Stored):
            return _places(self.folder.open(self.places), self.position)
        return self.places or ()


def origins_of(folder: Folder, source: SourceEntry, position: int) -> ShardOrigins:
    """The origins of the shard at this position among the source's."""
    return ShardOrigins(folder, source.name, source.origins, position, source.shards[position].companion)


@functools.lru_cache(maxsize=8)
def _places(file: TensorFile, shard: int) -> list[Place]:
    return read_values(file, "places", file.read("offsets", shard, shard + 2), list[Place])[0]
