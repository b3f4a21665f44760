"""A shard's drop list: the documents that no reader uses, each with the reason and with what it matched."""

import functools
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from prebake import identity
from prebake.order.arrays import Ints
from prebake.recipe.schema import Split
from prebake.store.folder import DROPS, Folder, lender_of
from prebake.store.shard import Counts, DropsEntry, Shard, ShardReader
from prebake.store.tensors import TensorFile, json_tensor, serialize


class Drop(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    document: int  # its number in the shard
    reason: str  # one of messages.py
    match: tuple[int, int, int] | None = None  # another document: its source, its shard's position there, its number
    similarity: float = 1.0
    item: tuple[str, str] | None = None  # or else a test item: its place and its text


def with_drops(folder: Folder, shard: Shard, added: Sequence[Drop]) -> Shard:
    """Publish a shard's drop list with these further drops, and return the shard's entry with it."""
    if not added:
        return shard
    by_document = {drop.document: drop for drop in (*added, *read_drops(folder, shard))}
    drops = [by_document[number] for number in sorted(by_document)]
    numbers = np.array(sorted(by_document), np.uint32)
    stored = folder.store(DROPS, serialize({"documents": numbers, "drops": json_tensor(drops)}, {}))

    reader = ShardReader(folder.open(shard))
    edges = reader.offsets()

    def counts_of(some: Ints) -> Counts:
        starts, stops = edges[some], edges[some + 1]
        tokens = trained = int((stops - starts).sum())
        if reader.masked:
            mask = reader.mask(0, int(edges[-1]))
            trained = sum(int(np.count_nonzero(mask[start:stop])) for start, stop in zip(starts, stops, strict=True))
        return Counts(len(some), tokens, trained)

    train, held_out = np.split(numbers.astype(np.int64), [np.searchsorted(numbers, shard.train.documents)])
    entry = DropsEntry(
        stored.path,
        stored.size,
        stored.checksum,
        documents=identity.checksum_of(numbers.data),
        counts=counts_of(train),
        reasons=dict(Counter(drop.reason for drop in drops)),
        validation=counts_of(held_out) if len(held_out) else msgspec.UNSET,
    )
    return msgspec.structs.replace(shard, drops=entry)


def read_drops(folder: Folder, shard: Shard) -> list[Drop]:
    if not shard.drops:
        return []
    drops = msgspec.json.decode(folder.open(shard.drops).read("drops").data, type=list[Drop])
    if lender_of(shard.drops.path):  # the documents that they matched are numbered among the lender's
        return [msgspec.structs.replace(drop, match=None) for drop in drops]
    return drops


def dropped_documents(folder: Folder, shard: Shard, split: Split) -> Ints:
    """The places of the dropped documents among those that a shard stores for a split, in order."""
    if not shard.drops or shard.kept(split) == shard.counts(split):
        return np.zeros(0, np.int64)
    numbers, stored = _numbers(folder.open(shard.drops)), shard.documents(split)
    return numbers[(stored.start <= numbers) & (numbers < stored.stop)] - stored.start


def kept_documents(folder: Folder, shard: Shard, split: Split) -> Ints:
    """The numbers in a shard of the documents that a split uses, in order."""
    stored = shard.documents(split)
    return np.delete(np.arange(stored.start, stored.stop), dropped_documents(folder, shard, split))


@functools.lru_cache(maxsize=8)
def _numbers(file: TensorFile) -> Ints:
    return file.read("documents").astype(np.int64)
