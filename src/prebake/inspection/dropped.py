"""Documents that are not trained whole, each with the reason, for `prebake show --dropped` and the report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from prebake.loading.choosing import Chosen
from prebake.loading.selection import REASONS, Selection, Sieve
from prebake.loading.sources import Unit
from prebake.loading.stored import StoredDataset
from prebake.places import Origin
from prebake.store.arranging import arrange
from prebake.store.block import Block
from prebake.store.companion import origins_of
from prebake.store.drops import Drop, read_drops
from prebake.store.manifest import SourceEntry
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
    match: Quoted | None  # None if there is none, or if it lies in the dataset that the shard is borrowed from


def dropped_with_matches(
    data: StoredDataset, sources: Sequence[SourceEntry], *, each_reason: int | None = None
) -> Iterator[Dropped]:
    """The drops of these sources in input order. With `each_reason`, only the first so many for each reason."""

    def quoted(source: SourceEntry, position: int, number: int) -> Quoted:
        return _quoted(data, Unit(source.shards[position], origins_of(data.folder, source, position)), number)

    def with_match(source: SourceEntry, position: int, drop: Drop) -> Dropped:
        document = quoted(source, position, drop.document)
        if drop.item:
            return Dropped(source.name, drop.reason, None, document, Quoted(*drop.item))
        match = quoted(data.manifest.sources[drop.match[0]], *drop.match[1:]) if drop.match else None
        return Dropped(source.name, drop.reason, round(drop.similarity, 3), document, match)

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


def left_out(data: StoredDataset, chosen: Chosen) -> Iterator[Dropped]:
    """The documents that some row settings leave out or cut, in input order."""
    settings = chosen.settings
    overlong = "drop" if settings.overlong == "error" else settings.cutting
    lengths = replace(
        settings, overlong=overlong, packing="none", stride=None, attend_across=False, share_prefixes=False
    )
    for source, unit, numbers in data.selected(chosen, "train"):
        reasons: dict[int, str] = {}
        if selection := Selection.of(source, "train", settings):
            sifted = Sieve(source, "train", selection)(unit)
            own = np.flatnonzero(sifted.reasons * (np.array([*sifted.counts], str)[sifted.codes] == selection.value))
            reasons |= {int(sifted.documents[at]): REASONS[sifted.reasons[at]] for at in own}
        if len(numbers) and (source.fine_tuning or unit.shard.images):
            block = Block(data.folder, [unit.shard], "train", chosen=[numbers])
            kept = arrange(block, lengths, overlong if source.fine_tuning else "split").kept
            is_split = (block.length > settings.seq_len) & (source.fine_tuning and overlong == "split")
            for at in np.flatnonzero((kept < block.length) | is_split).tolist():
                fate = "split" if kept[at] == block.length[at] else f"cut to {kept[at]:,}" if kept[at] else "dropped"
                reasons[int(numbers[at])] = f"too long with {block.length[at]:,} tokens, and {fate}"
        for number in sorted(reasons):
            yield Dropped(source.name, reasons[number], None, _quoted(data, unit, number), None)


def _quoted(data: StoredDataset, unit: Unit, number: int) -> Quoted:
    ids = ShardReader(data.folder.open(unit.shard)).documents(range(number, number + 1)).tokens
    return Quoted(unit.origins.of(number), decoder(data.tokenizer_json())(ids.tolist()))
