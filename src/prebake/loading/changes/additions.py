"""Which documents a source has gained since an earlier version, and whether it has lost any.

Shards that both versions have are not read. But small files share shards, so a new one regroups its neighbours: the
documents of shards that are gone are looked for, by their content, in those that are new.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from posixpath import basename

import numpy as np

from prebake import identity
from prebake.order.arrays import Ints
from prebake.order.spans import NO_SPANS, united
from prebake.places import Place
from prebake.store.drops import dropped_documents
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry
from prebake.store.origins import origins_of, read_places
from prebake.store.shard import Shard, ShardReader, shard_path


class Additions:
    """Compares the train documents of two versions of a source. Shards are given by their positions in it."""

    def __init__(self, folder: Folder, old: SourceEntry, new: SourceEntry) -> None:
        self._folder, self._old, self._new = folder, old, new
        gone, fresh = _lacking(old.shards, new.shards), _lacking(new.shards, old.shards)
        corrected = dict(
            pair for pair in zip(gone, fresh, strict=False) if _corrects(new.shards[pair[1]], old.shards[pair[0]])
        )
        self.corrected = len(corrected)
        self.gone = sorted(set(gone) - corrected.keys())
        self.fresh = sorted(set(fresh) - set(corrected.values()))

    def old_spans(self, shard: int) -> Ints:
        """The tokens of a fresh shard that the earlier version holds too."""
        if not (documents := self._found[0].get(shard)):
            return NO_SPANS
        offsets = ShardReader(self._folder.open(self._new.shards[shard])).offsets()
        return united(np.stack((offsets[:-1], offsets[1:]), axis=1)[documents])

    @property
    def added_documents(self) -> int:
        fresh = sum(self._new.shards[shard].kept("train").documents for shard in self.fresh)
        dropped = {n: dropped_documents(self._folder, self._new.shards[n], "train") for n in self._found[0]}
        return fresh - sum(len(np.setdiff1d(old, dropped[n])) for n, old in self._found[0].items())

    @property
    def drops_differ(self) -> bool:
        """Whether a shard of both versions has another drop list."""
        before = {shard.checksum for shard in self._old.shards}
        contents = {shard.content for shard in self._old.shards}
        return any(shard.checksum in before and shard.content not in contents for shard in self._new.shards)

    def added_files(self) -> list[str]:
        named = (file for shard in self.fresh for file in self._new_files_in(shard))
        return [file for file in dict.fromkeys(named) if file not in self._old_files]

    def losses(self) -> tuple[list[str], list[str]] | None:
        """The files that were edited and those that were removed, as far as they are known. None if there are none."""
        # A range of a large file is never regrouped, so there is no need to look for its documents.
        lost: Sequence[str | None] = [place.url for n in self.gone for place in self._old_places[n] if place.start]
        lost = lost or [self._file_of(self._old, shard, document) for shard, document in self._found[1]]
        if not lost:
            return (grown, []) if (grown := self._grown_files()) else None
        named, present = list(dict.fromkeys(filter(None, lost))), _files(self._new_places)
        return [file for file in named if file in present], [file for file in named if file not in present]

    @cached_property
    def _found(self) -> tuple[dict[int, list[int]], list[tuple[int, int]]]:
        """The old documents in each fresh shard, and the shard and number of each old document that is in none."""
        wanted: dict[str, list[tuple[int, int]]] = {}
        for shard in self.gone:
            for document, content in enumerate(self._contents(self._old.shards[shard])):
                wanted.setdefault(content, []).append((shard, document))
        found: dict[int, list[int]] = {}
        for shard in _from_the_edges(self.fresh):
            if not wanted:
                break
            for document, content in enumerate(self._contents(self._new.shards[shard])):
                if content in wanted:
                    found.setdefault(shard, []).append(document)
                    wanted[content].pop()
                    if not wanted[content]:
                        del wanted[content]
        return found, sorted(place for places in wanted.values() for place in places)

    def _contents(self, shard: Shard) -> Iterator[str]:
        batch = ShardReader(self._folder.open(shard)).documents(shard.documents("train"))
        values = batch.tokens.astype(np.int64) * 2 + (1 if batch.mask is None else batch.mask)
        return (identity.checksum_of(values[start:stop].data) for start, stop in pairwise(batch.offsets.tolist()))

    def _grown_files(self) -> list[str]:
        """The files that have kept all their documents, and have gained some."""
        shared = [shard for shard in self.fresh if not self._old_files.isdisjoint(self._files_in(shard))]
        before = Counter(self._each_file(self._old, self.gone))
        if None in before:
            return []
        after = Counter(self._each_file(self._new, shared))
        return [file for file in after - before if file in self._old_files]

    def _new_files_in(self, shard: int) -> Iterable[str]:
        if shard not in self._found[0]:
            return self._files_in(shard)
        new = sorted(set(self._new.shards[shard].documents("train")) - set(self._found[0][shard]))
        return filter(None, (self._file_of(self._new, shard, document) for document in new))

    @cached_property
    def _old_files(self) -> set[str]:
        return _files(self._old_places)

    @cached_property
    def _old_places(self) -> list[list[Place]]:
        return read_places(self._folder, self._old)

    @cached_property
    def _new_places(self) -> list[list[Place]]:
        return read_places(self._folder, self._new)

    def _files_in(self, shard: int) -> list[str]:
        return [place.url for place in self._new_places[shard]]

    def _each_file(self, source: SourceEntry, shards: Iterable[int]) -> Iterator[str | None]:
        return (self._file_of(source, n, document) for n in shards for document in source.shards[n].documents("train"))

    def _file_of(self, source: SourceEntry, shard: int, document: int) -> str | None:
        origin = origins_of(self._folder, source, shard).of(document)
        return origin.file if origin else None


def _files(shards: list[list[Place]]) -> set[str]:
    return {place.url for places in shards for place in places}


def _lacking(shards: Sequence[Shard], others: Sequence[Shard]) -> list[int]:
    """The positions of the shards with train documents that `others` lacks. A shard may be listed more than once."""
    spare = Counter(shard.checksum for shard in others)
    lacking = []
    for position, shard in enumerate(shards):
        spare[shard.checksum] -= 1
        if spare[shard.checksum] < 0 and shard.train.documents:
            lacking.append(position)
    return lacking


def _corrects(new: Shard, old: Shard) -> bool:
    """Whether `new` is what a later release made of the same input."""
    return new.path == shard_path(identity.shard_key(basename(old.path).partition(".")[0], new.checksum))


def _from_the_edges(positions: list[int]) -> list[int]:
    """The fresh shards, with those next to a kept one first, since regrouped documents lie there."""
    runs = np.split(np.array(positions, np.int64), np.flatnonzero(np.diff(positions) > 1) + 1)
    depths = ((min(n, len(run) - 1 - n), position) for run in runs for n, position in enumerate(run.tolist()))
    return [position for _, position in sorted(depths)]
