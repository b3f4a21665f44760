"""Gather what the report shows, render it, and write it where it destroys nothing."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import jinja2

from prebake import __version__, files
from prebake.errors import DataError, UsageError, printable
from prebake.inspection.dropped import dropped_with_matches
from prebake.inspection.report.charts import Axis, histogram, spreads
from prebake.inspection.report.excerpts import excerpts, shortened
from prebake.inspection.report.sample import counts_at, neighbours, take_samples
from prebake.loading.info import count_examples
from prebake.loading.selection import LEFT_OUT
from prebake.loading.sources import Source
from prebake.loading.stored import StoredDataset
from prebake.places import without_folder
from prebake.store.folder import MANIFEST, REJECTS, TENSOR_FOLDERS, TOKENIZERS, WORK

_OPENING = b"<!doctype html>"


def write_report(
    data: StoredDataset,
    output: str,
    global_batch_size: int | None,
    world_size: int | None,
    row_settings: Mapping[str, Any],
) -> str:
    """Write the page, and return a line for the terminal."""
    url = files.absolute(output)
    if cause := _objection(url, data.folder.url):
        raise UsageError(f"Cannot write to {files.display(url)}: {cause}.\nName another file, such as -o report.html.")
    contents = gather(data, global_batch_size, world_size, row_settings)
    files.write(url, [render(contents).encode()])
    count = len(contents["warnings"])
    return f"Wrote {files.display(url)}, with {count or 'no'} warning{'' if count == 1 else 's'}."


def render(contents: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prebake.inspection.report"),
        autoescape=True,
        # Every plain string, so that none can be forgotten. What a macro returns is a subclass, and is left alone.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,.0f}".format, percent=_percent, short=_short)
    environment.filters["without_folder"] = without_folder
    return environment.get_template("page.html").render(contents, version=__version__)


def _objection(url: str, dataset: str) -> str | None:
    def resolved(place: str) -> str:
        return files.redact(place).rstrip("/") if files.is_remote(place) else os.path.realpath(place)

    for name in (MANIFEST, REJECTS, *TENSOR_FOLDERS, TOKENIZERS, WORK):
        if f"{resolved(url)}/".startswith(f"{resolved(files.join(dataset, name))}/"):
            return "that place belongs to the dataset"
    if not files.is_remote(url) and os.path.exists(url) and not os.path.isfile(url):
        return "it is a folder" if os.path.isdir(url) else "it is no ordinary file"
    if url.lower().endswith((".html", ".htm")) or not files.exists(url):
        return None
    return None if files.read(url, 0, len(_OPENING)) in (b"", _OPENING) else "it would replace a file that is no report"


def _percent(share: float) -> str:
    """Never rounds something to nothing, or a part to the whole."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _short(length: int) -> str:
    """A power of two, as context lengths are written."""
    return f"{length >> 20}M" if length >> 20 else f"{length >> 10}k" if length >> 10 else str(length)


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
            "held_out": sum(shard.kept("validation").documents for shard in sample.source.shards),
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
