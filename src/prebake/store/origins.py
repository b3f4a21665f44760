"""From a document to its file and line.

A shard's companion places each document within its unit. One more file for each source, which is the only one that
depends on where the inputs lie, places each unit's sections within their files.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from prebake.identity import canonical
from prebake.order.arrays import offsets_of
from prebake.places import Origin, Place
from prebake.store.companion import CompanionReader
from prebake.store.folder import ORIGINS, Folder
from prebake.store.shard import CompanionEntry, Shard
from prebake.store.tensors import Stored, TensorFile, serialize


class SourceShards(Protocol):
    """The shards of one source, as a manifest lists them."""

    @property
    def name(self) -> str: ...
    @property
    def shards(self) -> Sequence[Shard]: ...
    @property
    def origins(self) -> Stored | None: ...


def write_origins(folder: Folder, units: Iterable[Sequence[Place]]) -> Stored:
    """Publish the places of some shards, given in the order of those shards."""
    entries = list(map(canonical, units))
    places = np.frombuffer(b"".join(entries), np.uint8)
    return folder.store(ORIGINS, serialize({"offsets": offsets_of(list(map(len, entries))), "places": places}, {}))


def read_places(folder: Folder, source: SourceShards) -> list[list[Place]]:
    """What `write_origins` was given for these shards. Release 0.1 kept no places."""
    if not source.origins:
        return [[] for _ in source.shards]
    file = folder.open(source.origins)
    places, decode = file.read("places").data, msgspec.json.Decoder(list[Place]).decode
    return [decode(places[start:stop]) for start, stop in pairwise(file.read("offsets").tolist())]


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


def origins_of(folder: Folder, source: SourceShards, position: int) -> ShardOrigins:
    """The origins of the shard at this position among the source's."""
    return ShardOrigins(folder, source.name, source.origins, position, source.shards[position].companion)


@functools.lru_cache(maxsize=8)
def _places(file: TensorFile, shard: int) -> list[Place]:
    start, stop = file.read("offsets", shard, shard + 2).tolist()
    return msgspec.json.decode(file.read("places", start, stop).data, type=list[Place])
