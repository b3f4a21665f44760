"""Keep equal documents from standing in both splits. The hashes in the companions tell, so no token is read."""

import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from prebake import identity, messages
from prebake.dedupe.disk_sort import OnWorkers, computed
from prebake.documents import HASH
from prebake.order.arrays import Ints
from prebake.recipe.schema import Split
from prebake.store.companion import CompanionReader
from prebake.store.drops import Drop, dropped_documents, kept_documents, with_drops
from prebake.store.folder import SIGNATURES, Folder
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import Serialized, Stored, TensorFile, serialize

_BATCH_SHARDS = 512
_REASONS = {"train": messages.HELD_OUT, "validation": messages.HELD_OUT_TOO_LATE}


def without_copies(folder: Folder, shard: Shard, hashes: Ints, split: Split = "train") -> Shard:
    """The shard's entry, less the documents of a split that have one of these hashes, which are sorted."""
    copies, _ = _among(folder, shard, split, hashes)
    return with_drops(folder, shard, [Drop(number, _REASONS[split]) for number in copies.tolist()])


def drop_copies(folder: Folder, shards: Sequence[Shard], on_workers: OnWorkers) -> list[Shard]:
    """All the shards of a dataset, with no train document left that equals a held-out one in any of them."""
    if not len(hashes := _all_held_out(folder, on_workers, shards)):
        return list(shards)
    return list(chain.from_iterable(_compared(folder, on_workers, _without_copies, shards, hashes)))


def drop_late_held_out(
    folder: Folder, shards: Sequence[Shard], unforeseen: Collection[str], on_workers: OnWorkers
) -> list[Shard]:
    """All the shards of a dataset, where the `unforeseen` ones hold out nothing that the others train.

    Streams read the others without knowing of those, so they may have trained the copy already.
    """
    late = [shard for shard in shards if shard.path in unforeseen]
    streamed = [shard for shard in shards if shard.path not in unforeseen]
    if not (streamed and len(hashes := _all_held_out(folder, on_workers, late))):
        return list(shards)
    trained = np.unique(np.concatenate(_compared(folder, on_workers, _trained_among, streamed, hashes)))
    return [without_copies(folder, one, trained, "validation") if one.path in unforeseen else one for one in shards]


def _all_held_out(folder: Folder, on_workers: OnWorkers, shards: Sequence[Shard]) -> Ints:
    """The sorted hashes of what these shards hold out."""
    if not (holding := [shard for shard in shards if shard.validation.documents]):
        return np.zeros(0, np.int64)
    return np.unique(np.concatenate(in_batches(folder, on_workers, held_out_hashes, holding)))


def _compared(
    folder: Folder, on_workers: OnWorkers, function: Callable[..., Any], shards: Sequence[Shard], hashes: Ints
) -> list[Any]:
    """`in_batches`, for a function that also takes hashes. Workers get those as a file, and not with every call."""
    stored = folder.store(SIGNATURES, serialize({HASH: hashes}, {})) if len(shards) > _BATCH_SHARDS else hashes
    return in_batches(folder, on_workers, function, shards, stored)


def in_batches(
    folder: Folder, on_workers: OnWorkers, function: Callable[..., Any], shards: Sequence[Shard], *more: Any
) -> list[Any]:
    """The results of a quick function of the folder, of some of these shards, and of `more`."""
    if len(shards) <= _BATCH_SHARDS:  # this takes less time than to call a worker
        return [function(folder, shards, *more)]
    starts = range(0, len(shards), _BATCH_SHARDS)
    return list(on_workers(function, ((shards[start : start + _BATCH_SHARDS], *more) for start in starts)))


def held_out_hashes(folder: Folder, shards: Sequence[Shard]) -> Ints:
    return np.concatenate([_hashes(folder, shard)[kept_documents(folder, shard, "validation")] for shard in shards])


def lent_hashes(folder: Folder, shards: Sequence[Shard]) -> Ints:
    """The `held_out_hashes` of borrowed shards. They are kept in the folder, since the lender may be far away."""

    def hashes() -> Serialized:
        with ThreadPoolExecutor(16) as threads:
            each = threads.map(lambda shard: held_out_hashes(folder, [shard]), shards)
            return serialize({HASH: np.concatenate(list(each))}, {})

    key = identity.key_of([shard.content for shard in shards])
    return computed(folder, f"{SIGNATURES}/held-out-{key}", hashes).read(HASH) if shards else np.zeros(0, np.int64)


def _without_copies(folder: Folder, shards: Sequence[Shard], held_out: Stored | Ints) -> list[Shard]:
    hashes = _loaded(folder, held_out)
    return [without_copies(folder, shard, hashes) for shard in shards]


def _trained_among(folder: Folder, shards: Sequence[Shard], held_out: Stored | Ints) -> Ints:
    hashes = _loaded(folder, held_out)
    return np.concatenate([_among(folder, shard, "train", hashes)[1] for shard in shards])


def _among(folder: Folder, shard: Shard, split: Split, hashes: Ints) -> tuple[Ints, Ints]:
    """The numbers and the hashes of the kept documents of a split that have one of these hashes."""
    if not (shard.counts(split).documents and len(hashes)):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    stored = shard.documents(split)
    own = _hashes(folder, shard)[stored.start : stored.stop]
    found = np.flatnonzero(hashes.take(np.searchsorted(hashes, own), mode="clip") == own)
    if len(found):  # most shards have none, and their drop lists stay unread
        found = np.setdiff1d(found, dropped_documents(folder, shard, split))
    return stored.start + found, own[found]


def _loaded(folder: Folder, hashes: Stored | Ints) -> Ints:
    return _read(folder.open(hashes)) if isinstance(hashes, Stored) else hashes


@functools.lru_cache(maxsize=1)
def _read(file: TensorFile) -> Ints:
    return file.read(HASH)


def _hashes(folder: Folder, shard: Shard) -> Ints:
    stored = CompanionReader(folder.open(shard.companion.stored)).column(HASH) if shard.companion else None
    # A borrowed shard may have no companion.
    return ShardReader(folder.open(shard)).documents().hashes() if stored is None else stored
