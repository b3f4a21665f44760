"""The shards that a report reads, and the counts that follow from them at other row settings.

It reads all of a small dataset, and an evenly spread few shards of a large one.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from prebake.documents import CHOSEN_TOKENS
from prebake.loading.choosing import Chosen
from prebake.loading.info import SourceCounts, count_source, info_of, stored_counts
from prebake.loading.order import Order
from prebake.loading.sources import Source, StoredSource
from prebake.loading.stored import StoredDataset
from prebake.order.arrays import Ints, batches
from prebake.order.windows import BLOCK_ROWS
from prebake.recipe.schema import RowSettings
from prebake.store.arranging import Overlong
from prebake.store.companion import origins_of
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry
from prebake.store.packing import Packer
from prebake.store.shard import Shard, ShardReader

# What all sources may read together, beyond the fewest shards that each is granted.
MOST_SHARDS = 2048
MOST_DOCUMENTS = 250_000
MOST_TOKENS = 64_000_000
FEWEST_SHARDS = 2
_FEWEST_RUNS = 16
_DOWNLOADS = 16
_LONGEST_ROW = 2**30


class Sample(NamedTuple):
    source: SourceEntry
    shards: list[Shard]
    out_of: int  # the source's shards that hold train documents
    lengths: Ints  # of the train documents in `shards`; for a pair, of its longer side
    token_scale: float  # the source's tokens for each one here
    document_scale: float

    @property
    def partial(self) -> bool:
        return len(self.shards) < self.out_of


def evenly(count: int, size: int) -> list[int]:
    """The middles of `count` equal stretches of `range(size)`; all of it, if it is no longer."""
    count = min(count, size)
    return [(2 * number + 1) * size // (2 * count) for number in range(count)]


def take_samples(folder: Folder, sources: Sequence[SourceEntry], row_lengths: Sequence[int]) -> list[Sample]:
    # A large manifest decodes its shards anew on every pass, and each row length takes one.
    sources = [replace(source, shards=list(source.shards)) for source in sources]
    filled = [[shard for shard in source.shards if shard.kept("train").documents] for source in sources]
    totals = [
        (sum(s.kept("train").documents for s in some), sum(s.kept("train").tokens for s in some)) for some in filled
    ]
    most_tokens = min(MOST_TOKENS, MOST_DOCUMENTS * min(row_lengths))  # a piece costs as much to pack as a document
    costs = [
        max(len(shards) / MOST_SHARDS, documents / MOST_DOCUMENTS, tokens / most_tokens)
        for shards, (documents, tokens) in zip(filled, totals, strict=True)
    ]
    samples = []
    for source, shards, (documents, tokens), share in zip(sources, filled, totals, _affordable(costs), strict=True):
        block = ceil(BLOCK_ROWS * max(row_lengths) * len(shards) / max(1, tokens))
        chosen = _runs(shards, max(FEWEST_SHARDS, int(share * len(shards))), block)
        lengths = _lengths(folder, chosen)
        scales = tokens / max(1, sum(shard.kept("train").tokens for shard in chosen)), documents / max(1, len(lengths))
        samples.append(Sample(source, chosen, len(shards), lengths, *scales))
    return samples


def _runs(shards: list[Shard], count: int, block: int) -> list[Shard]:
    """Up to `count` shards, in runs of neighbours. Distant shards would pack better than the real blocks do."""
    if count >= len(shards):
        return shards
    run = max(1, min(block, count // _FEWEST_RUNS))
    starts = [middle - run // 2 for middle in evenly(count // run, len(shards))]
    return [shard for start in starts for shard in shards[start : start + run]]


def _affordable(costs: Sequence[float]) -> list[float]:
    """How much of each source a budget of 1 pays for. What a small source leaves over goes to the larger ones."""
    shares, left = [1.0] * len(costs), 1.0
    for served, number in enumerate(sorted(range(len(costs)), key=costs.__getitem__)):
        spent = min(costs[number], left / (len(costs) - served))
        left -= spent
        if spent < costs[number]:
            shares[number] = spent / costs[number]
    return shares


def _lengths(folder: Folder, shards: Sequence[Shard]) -> Ints:
    def read(shard: Shard) -> Ints:
        reader = ShardReader(folder.open(shard))
        if folder.remote and reader.masked:
            reader.mask(0, shard.train.tokens)  # packing needs it next, and would download one after another
        lengths = np.diff(reader.offsets(shard.documents("train")))
        chosen = reader.columns(shard.documents("train")).get(CHOSEN_TOKENS)
        lengths = lengths if chosen is None else np.maximum(chosen, lengths - chosen)
        return lengths[kept_documents(folder, shard, "train")]

    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        return np.concatenate([np.zeros(0, np.int64), *(pool.map if folder.remote else map)(read, shards)])


def neighbours(settings: RowSettings) -> list[RowSettings]:
    """These settings with rows from a quarter to four times as long. A stride keeps its share of the row."""
    given, stride = settings.seq_len, settings.stride
    return [
        replace(settings, seq_len=length, stride=stride and max(1, stride * length // given))
        for length in (given // 4, given // 2, given, given * 2, given * 4)
        if 2 <= length <= _LONGEST_ROW
    ]


def counts_at(
    data: StoredDataset,
    samples: Sequence[Sample],
    chosen: Chosen,
    global_batch_size: int | None = None,
    world_size: int | None = None,
) -> dict[str, Any]:
    """The train split's `info`. `estimated` says, of it and of each source, whether a sample was scaled up."""
    by_name, estimated = {sample.source.name: sample for sample in samples}, {}

    def estimate(order: Order, source: Source) -> tuple[SourceCounts, bool]:
        sample, reading = by_name[source.base], order.fresh_reading(source)
        if not reading or reading.selection:  # a sample of shards cannot tell what a filter leaves
            counts, exact = count_source(order, source, True)
            estimated[source.name] = not exact
            return counts, exact
        estimated[source.name] = bool(sample.partial and reading and not reading.has_stored_counts)
        if not (reading and estimated[source.name] and isinstance(source, StoredSource)):
            return count_source(order, source)
        packed = _scaled(data.folder, sample, reading.packer)
        return stored_counts(source, "train", (order.weights or {}).get(source.name), packed), True

    info = info_of(chosen.order(data.data), global_batch_size, world_size, estimate=estimate)
    for name, source in info["sources"].items():
        source["estimated"] = estimated[name]
    return {**info, "estimated": any(estimated.values())}


def _scaled(folder: Folder, sample: Sample, packer: Packer) -> dict[str, int]:
    """The counts of a source's packing, from that of its sample."""
    packed: Counter[str] = Counter()
    tokens = (shard.kept("train").tokens for shard in sample.shards)
    for block in batches(tokens, BLOCK_ROWS * packer.settings.seq_len, len(sample.shards)):
        try:
            packed.update(packer.pack(folder, sample.shards[block]).counts)
        except Overlong as error:
            origin = origins_of(folder, sample.source, sample.source.shards.index(error.shard)).of(error.document)
            raise error.explained(sample.source.name, origin) from None
    by_tokens = (name for name in packed if name.endswith(("tokens", "rows")))
    scales = dict.fromkeys(packed, sample.document_scale) | dict.fromkeys(by_tokens, sample.token_scale)
    return {name: round(count * scales[name]) for name, count in packed.items()}
