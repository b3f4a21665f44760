"""Everything that the page shows, as plain values."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

from prebake import files
from prebake.errors import DataError
from prebake.inspection.dropped import dropped_with_matches
from prebake.inspection.report.counts import counts_at, neighbours
from prebake.inspection.report.excerpts import excerpts
from prebake.inspection.report.lengths import Axis, histogram
from prebake.inspection.report.passages import shortened
from prebake.inspection.report.sample import take_samples
from prebake.inspection.report.spreads import spreads
from prebake.loading.info import count_examples
from prebake.loading.selection import LEFT_OUT
from prebake.loading.sources import Source
from prebake.loading.stored import StoredDataset


def gather(
    data: StoredDataset, global_batch_size: int | None, world_size: int | None, row_settings: Mapping[str, Any]
) -> dict[str, Any]:
    folder, manifest = data.folder, data.manifest
    settings = (chosen := data.choose(row_settings)).settings
    compared = neighbours(settings)
    samples = take_samples(folder, manifest.sources, [other.seq_len for other in compared])
    info = counts_at(data, samples, chosen, global_batch_size, world_size)

    by_length: dict[int, dict[str, Any] | None] = {}
    for other in compared:
        try:
            by_length[other.seq_len] = (
                info if other == settings else counts_at(data, samples, chosen._replace(settings=other))
            )
        except DataError:  # overlong: error
            by_length[other.seq_len] = None

    axis = Axis.covering([sample.lengths for sample in samples], settings.seq_len)
    tokenizer = data.tokenizer_json()
    sources = [
        {
            **next(info["sources"][part.name] for part in chosen.sources if part.base == sample.source.name),
            "spreads": spreads(folder, sample),
            "name": sample.source.name,
            "held_out": sum(shard.validation.documents for shard in sample.source.shards),
            "records": count_examples(sample.source),
            "sample": sample,
            "histogram": histogram(sample.lengths, axis, settings.seq_len) if sample.shards else None,
            "excerpts": excerpts(folder, tokenizer, sample, len(samples)),
        }
        for sample in samples
    ]
    return {
        # A page gets passed around, so it does not say where on a disk the dataset lies.
        "name": files.display(folder.url) if folder.remote else os.path.basename(folder.url),
        "tokenizer": os.path.basename(name) if os.path.isabs(name := manifest.tokenizer.name) else name,
        "settings": settings,
        "info": info,
        "warnings": info["warnings"],
        "sources": sources,
        "mixed": [{**info["sources"][part.name], **_place_of(part, sources)} for part in chosen.sources],
        "reasons": LEFT_OUT,
        "by_length": by_length,
        "dropped": [
            shortened(pair) for pair in islice(dropped_with_matches(data, manifest.sources, each_reason=2), 12)
        ],
        "axis": axis,
        "shards_read": sum(len(sample.shards) for sample in samples),
        "shards": sum(sample.out_of for sample in samples),
    }


def _place_of(part: Source, sources: list[dict[str, Any]]) -> dict[str, Any]:
    """What the table of the mix says of a source, or of one of its values, besides its counts."""
    number = next(number for number, source in enumerate(sources) if source["name"] == part.base)
    return {"name": part.name, "number": number + 1, "held_out": None if part.by else sources[number]["held_out"]}
