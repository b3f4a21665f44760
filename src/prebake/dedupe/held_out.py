"""Drop the train documents that equal a held-out one. The hashes in the companions tell, so no token is read."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from prebake import identity, messages
from prebake.dedupe.disk_sort import OnWorkers, computed
from prebake.documents import HASH
from prebake.order.arrays import Ints
from prebake.store.companion import CompanionReader
from prebake.store.drops import Drop, dropped_documents, with_drops
from prebake.store.folder import SIGNATURES, Folder
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import Serialized, Stored, TensorFile, serialize

_BATCH_SHARDS = 512


def without_copies(folder: Folder, shard: Shard, held_out: Ints) -> Shard:
    """The shard's entry, less the train documents whose hashes are among these, which are sorted."""
    if not (shard.train.documents and len(held_out)):
        return shard
    hashes = _hashes(folder, shard)[: shard.train.documents]
    copies = np.flatnonzero(held_out.take(np.searchsorted(held_out, hashes), mode="clip") == hashes)
    new = np.setdiff1d(copies, dropped_documents(folder, shard, "train")) if len(copies) else copies
    return with_drops(folder, shard, [Drop(number, messages.HELD_OUT) for number in new.tolist()])


def drop_copies(folder: Folder, shards: Sequence[Shard], on_workers: OnWorkers) -> list[Shard]:
    """All the shards of a dataset, with no train document left that equals a held-out one in any of them."""
    if not (holding := [shard for shard in shards if shard.validation.documents]):
        return list(shards)
    hashes = np.unique(np.concatenate(in_batches(folder, on_workers, held_out_hashes, holding)))
    stored = folder.store(SIGNATURES, serialize({HASH: hashes}, {})) if len(shards) > _BATCH_SHARDS else hashes
    return list(chain.from_iterable(in_batches(folder, on_workers, _without_copies, shards, stored)))


def in_batches(
    folder: Folder, on_workers: OnWorkers, function: Callable[..., Any], shards: Sequence[Shard], *more: Any
) -> list[Any]:
    """The results of a quick function of the folder, of some of these shards, and of `more`."""
    if len(shards) <= _BATCH_SHARDS:  # this takes less time than to call a worker
        return [function(folder, shards, *more)]
    starts = range(0, len(shards), _BATCH_SHARDS)
    return list(on_workers(function, ((shards[start : start + _BATCH_SHARDS], *more) for start in starts)))


def held_out_hashes(folder: Folder, shards: Sequence[Shard]) -> Ints:
    return np.concatenate([_hashes(folder, shard)[shard.train.documents :] for shard in shards])


def lent_hashes(folder: Folder, shards: Sequence[Shard]) -> Ints:
    """The `held_out_hashes` of borrowed shards. They are kept in the folder, since the lender may be far away."""

    def hashes() -> Serialized:
        with ThreadPoolExecutor(16) as threads:
            each = threads.map(lambda shard: held_out_hashes(folder, [shard]), shards)
            return serialize({HASH: np.concatenate(list(each))}, {})

    key = identity.key_of([shard.checksum for shard in shards])
    return computed(folder, f"{SIGNATURES}/held-out-{key}", hashes).read(HASH) if shards else np.zeros(0, np.int64)


def _without_copies(folder: Folder, shards: Sequence[Shard], held_out: Stored | Ints) -> list[Shard]:
    hashes = _read(folder.open(held_out)) if isinstance(held_out, Stored) else held_out
    return [without_copies(folder, shard, hashes) for shard in shards]


@functools.lru_cache(maxsize=1)
def _read(file: TensorFile) -> Ints:
    return file.read(HASH)


def _hashes(folder: Folder, shard: Shard) -> Ints:
    stored = CompanionReader(folder.open(shard.companion.stored)).column(HASH) if shard.companion else None
    # A borrowed shard may have no companion.
    return ShardReader(folder.open(shard)).documents().hashes() if stored is None else stored
