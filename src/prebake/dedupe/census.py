"""Count the equal train documents of every dataset, from the hashes in its companions.

Each batch of shards counts its own repeats exactly. Repeats between batches are counted on a sample of the hashes,
which is all of them unless the dataset is large.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from prebake.dedupe.disk_sort import OnWorkers
from prebake.documents import HASH
from prebake.order.arrays import Ints, batches, offsets_of, run_of
from prebake.places import without_folder
from prebake.store.companion import CompanionReader, origins_of
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.store.manifest import Repeats, SourceEntry
from prebake.store.shard import Shard

SAMPLE = 250_000  # hashes that one process compares
BATCH_DOCUMENTS = 500_000
_BATCH_SHARDS = 512
_EXAMPLES = 3
_SHARD = 2**32  # a document's id is the number of its shard among all sources' times this, plus its number there


def count_repeats(folder: Folder, sources: Sequence[SourceEntry], on_workers: OnWorkers) -> list[Repeats | None]:
    """The repeats of each source, or None for one in which no document equals another."""
    firsts = offsets_of([len(source.shards) for source in sources])
    stored = sum(shard.train.documents for source in sources for shard in source.shards)
    share = min(1.0, SAMPLE / max(1, stored))
    calls = [
        (first + batch.start, source.shards[batch], share)
        for source, first in zip(sources, firsts.tolist(), strict=False)
        for batch in batches((shard.train.documents for shard in source.shards), BATCH_DOCUMENTS, _BATCH_SHARDS)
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

    within = np.concatenate([found for found, _ in counted])
    each = (summed(within, between, start, stop) for start, stop in pairwise((firsts * _SHARD).tolist()))
    return [Repeats(count, examples, share < 1 and len(calls) > 1) if count else None for count, examples in each]


def _count_batch(folder: Folder, first: int, shards: Sequence[Shard], share: float) -> tuple[Ints, Ints]:
    """A few rows that stand for all of the batch's own repeats, and a sample of its distinct hashes."""
    seen = [np.zeros((2, 0), np.int64)]
    for number, shard in enumerate(shards, first):
        hashes = CompanionReader(folder.open(shard.companion.stored)).column(HASH) if shard.companion else None
        if hashes is not None:  # a shard that is borrowed from release 0.1 has none
            kept = kept_documents(folder, shard, "train")
            seen.append(np.stack((hashes[kept], number * _SHARD + kept)))
    found, joined = _join(np.concatenate(seen, axis=1))
    found[:1, 2] += found[_EXAMPLES:, 2].sum()
    return found[:_EXAMPLES], joined[:, joined[0].view(np.uint64) / 2**64 <= share]


def _join(seen: Ints) -> tuple[Ints, Ints]:
    """Of hashes above the ids of their documents, which ascend: the repeats, and the first of each hash.

    A repeat is a row of a document, the one that it equals, and how many documents the row stands for.
    """
    _, firsts, groups = np.unique(seen[0], return_index=True, return_inverse=True)
    ids, equals = seen[1], seen[1][firsts][groups]
    return np.stack((ids, equals, np.ones_like(ids)), axis=1)[ids != equals], seen[:, np.sort(firsts)]
