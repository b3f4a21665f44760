"""Dropped documents beside what they matched, for `prebake show --dropped` and the report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prebake.loading.stored import StoredDataset
from prebake.places import Origin
from prebake.store.drops import Drop, read_drops
from prebake.store.manifest import SourceEntry
from prebake.store.origins import origins_of
from prebake.store.shard import ShardReader
from prebake.tokenizer.decoding import decoder


class Quoted(NamedTuple):
    """A document or a test item, with where it comes from."""

    origin: Origin | str | None  # a test item's is text
    text: str


class Dropped(NamedTuple):
    source: str
    reason: str
    similarity: float | None  # estimated; None for a test item
    document: Quoted
    match: Quoted | None  # None if the drop was borrowed with its shard, as the match lies in another dataset


def dropped_with_matches(
    data: StoredDataset, sources: Sequence[SourceEntry], *, each_reason: int | None = None
) -> Iterator[Dropped]:
    """The drops of these sources in input order. With `each_reason`, only the first so many for each reason."""
    decode = decoder(data.tokenizer_json())

    def quoted(source: SourceEntry, position: int, number: int) -> Quoted:
        ids = ShardReader(data.folder.open(source.shards[position])).documents(range(number, number + 1)).tokens
        return Quoted(origins_of(data.folder, source, position).of(number), decode(ids.tolist()))

    def with_match(source: SourceEntry, position: int, drop: Drop) -> Dropped:
        match = quoted(data.manifest.sources[drop.match[0]], *drop.match[1:]) if drop.match else None
        similarity = None if drop.item else round(drop.similarity, 3)
        document = quoted(source, position, drop.document)
        match = Quoted(*drop.item) if drop.item else match
        return Dropped(source.name, drop.reason, similarity, document, match)

    given: Counter[str] = Counter()

    def wanted(reason: str) -> bool:
        return each_reason is None or given[reason] < each_reason

    for source in sources:
        for position, shard in enumerate(source.shards):
            if shard.drops and any(map(wanted, shard.drops.reasons)):
                for drop in read_drops(data.folder, shard):
                    if wanted(drop.reason):
                        given[drop.reason] += 1
                        yield with_match(source, position, drop)
