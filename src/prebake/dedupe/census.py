"""Count the equal documents of every dataset, from the hashes in its companions.

Each batch of shards counts its own repeats exactly. Repeats between batches are counted on a sample of the hashes,
which is all of them unless the dataset is large.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prebake.dedupe.disk_sort import OnWorkers
from prebake.documents import HASH
from prebake.order.arrays import Ints, batches, offsets_of, run_of
from prebake.places import without_folder
from prebake.store.companion import CompanionReader
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.store.manifest import Repeats, SourceEntry
from prebake.store.origins import origins_of
from prebake.store.shard import Shard

SAMPLE = 250_000  # hashes that one process compares
BATCH_DOCUMENTS = 500_000
_BATCH_SHARDS = 512
_EXAMPLES = 3
_SHARD = 2**32  # a document's id is the number of its shard among all sources' times this, plus its number there


class _Seen(NamedTuple):
    """Hashes, and for each the documents that have it. -1 stands for none."""

    hashes: Ints
    train: Ints  # how many
    first: Ints  # the id of the first train document
    held_out: Ints  # the id of the first held-out one


class _Found(NamedTuple):
    """Rows of a document, the one that it equals, and how many documents the row stands for."""

    duplicates: Ints
    leaks: Ints  # train documents that equal a held-out one


def count_repeats(folder: Folder, sources: Sequence[SourceEntry], on_workers: OnWorkers) -> list[Repeats | None]:
    """The repeats of each source, or None for one in which no document equals another."""
    firsts = offsets_of([len(source.shards) for source in sources])
    stored = sum(_documents(shard) for source in sources for shard in source.shards)
    share = min(1.0, SAMPLE / max(1, stored))
    calls = [
        (first + batch.start, source.shards[batch], share)
        for source, first in zip(sources, firsts.tolist(), strict=False)
        for batch in batches(map(_documents, source.shards), BATCH_DOCUMENTS, _BATCH_SHARDS)
    ]
    few = share == 1 and firsts[-1] <= _BATCH_SHARDS  # then it takes less time than to call a worker
    counted = [_count_batch(folder, *call) for call in calls] if few else list(on_workers(_count_batch, calls))
    if not counted:
        return [None] * len(sources)
    between = _join(np.concatenate([sample for _, sample in counted], axis=1))[0]

    def name(document: int) -> str:
        source = int(run_of(firsts, np.array(document // _SHARD)))
        origin = origins_of(folder, sources[source], document // _SHARD - int(firsts[source])).of(document % _SHARD)
        return without_folder(origin) if origin else "a document"

    def summed(exact: Ints, sampled: Ints, start: int, stop: int) -> tuple[int, list[tuple[str, str]]]:
        """How many documents with ids in this range the rows stand for, and a few examples."""
        exact, sampled = (rows[(rows[:, 0] >= start) & (rows[:, 0] < stop)] for rows in (exact, sampled))
        examples = sorted(map(tuple, [*exact[:_EXAMPLES].tolist(), *sampled[:_EXAMPLES].tolist()]))[:_EXAMPLES]
        count = int(exact[:, 2].sum()) + round(int(sampled[:, 2].sum()) / share)
        return count, [(name(document), name(equal)) for document, equal, _ in examples]

    within = _Found(*map(np.concatenate, zip(*(found for found, _ in counted), strict=True)))
    results: list[Repeats | None] = []
    for start, stop in pairwise((firsts * _SHARD).tolist()):
        duplicates = summed(within.duplicates, between.duplicates, start, stop)
        leaks = summed(within.leaks, between.leaks, start, stop)
        repeats = Repeats(*duplicates, *leaks, estimated=share < 1 and len(calls) > 1)
        results.append(repeats if repeats.duplicates or repeats.held_out else None)
    return results


def _documents(shard: Shard) -> int:
    return shard.train.documents + shard.validation.documents


def _count_batch(folder: Folder, first: int, shards: Sequence[Shard], share: float) -> tuple[_Found, Ints]:
    """A few rows that stand for all of the batch's own repeats, and a sample of its distinct hashes."""
    seen = [np.zeros((4, 0), np.int64)]
    for number, shard in enumerate(shards, first):
        hashes = CompanionReader(folder.open(shard.companion.stored)).column(HASH) if shard.companion else None
        if hashes is not None:  # a shard that is borrowed from release 0.1 has none
            kept = np.concatenate([kept_documents(folder, shard, "train"), kept_documents(folder, shard, "validation")])
            ids, train = number * _SHARD + kept, kept < shard.train.documents
            seen.append(np.stack((hashes[kept], train, np.where(train, ids, -1), np.where(train, -1, ids))))
    found, joined = _join(np.concatenate(seen, axis=1))
    for rows in found:
        rows[:1, 2] += rows[_EXAMPLES:, 2].sum()
    return _Found(*(rows[:_EXAMPLES] for rows in found)), joined[:, joined[0].view(np.uint64) / 2**64 <= share]


def _join(columns: Ints) -> tuple[_Found, Ints]:
    """Join the entries of a `_Seen` that have the same hash, and find what only the joining brings to light."""
    seen = _Seen(*columns[:, np.argsort(columns[0])])
    opens = np.append(True, seen.hashes[1:] != seen.hashes[:-1])[: len(seen.hashes)]
    starts, group = np.flatnonzero(opens), np.cumsum(opens) - 1
    # As an unsigned number, -1 is the largest.
    first, held_out = (np.minimum.reduceat(ids.view(np.uint64), starts).view(np.int64) for ids in seen[2:])

    def rows(chosen: Ints, equals: Ints, counts: Ints) -> Ints:
        chosen = chosen[np.argsort(seen.first[chosen])]
        return np.stack((seen.first[chosen], equals[group[chosen]], counts[chosen]), axis=1)

    repeated = np.flatnonzero((seen.train > 0) & (seen.first != first[group]))
    leaked = np.flatnonzero((seen.train > 0) & (seen.held_out < 0) & (held_out[group] >= 0))
    found = _Found(rows(repeated, first, np.ones_like(seen.train)), rows(leaked, held_out, seen.train))
    return found, np.stack((seen.hashes[starts], np.add.reduceat(seen.train, starts), first, held_out))
