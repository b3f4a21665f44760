"""Mosaic's MDS shards, with the columns that llm-foundry reads for pretraining or for fine-tuning."""

import json
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from prebake.documents import DocumentBatch
from prebake.order.arrays import offsets_of

SHARD_SIZE = 2**26  # the library's default
_SEVERAL_TURNS = "have several replies. Set target_responses: all, or llm-foundry trains only the last"
_TAILS = "lose the untrained tokens after their last reply, for which the layout has no place"


def write_tokens(chunks: Iterable[DocumentBatch], folder: str) -> None:
    """Write the layout for pretraining."""
    _write(_arrays(chunks), "tokens", "ndarray:int32", folder)


def write_turns(chunks: Iterable[DocumentBatch], folder: str) -> Counter[str]:
    """Write the layout for fine-tuning. Each sample must train something. Returns counts of samples to warn of."""
    counts: Counter[str] = Counter()
    _write(_turns(chunks, counts), "turns", "json", folder)
    return counts


def _arrays(chunks: Iterable[DocumentBatch]) -> Iterator[bytes]:
    for chunk in chunks:
        tokens = chunk.tokens.astype("<i4")
        for start, stop in pairwise(chunk.offsets.tolist()):
            # One byte holds the number of axes and the width of the shape, which follows it.
            width = 0 if stop - start < 2**8 else 1 if stop - start < 2**16 else 2
            yield bytes([1 << 2 | width]) + (stop - start).to_bytes(2**width, "little") + tokens[start:stop].tobytes()


def _turns(chunks: Iterable[DocumentBatch], counts: Counter[str]) -> Iterator[bytes]:
    """A turn is a run of untrained tokens, its `input_ids`, and the run of trained ones after it, its `labels`."""
    for chunk in chunks:
        for tokens, trained in map(chunk.document, range(len(chunk))):
            ids = tokens.tolist()
            edges = [0, *np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()]
            turns = [
                {"input_ids": ids[asked:answered], "labels": ids[answered:end]}
                for asked, answered, end in zip(edges[::2], edges[1::2], edges[2::2], strict=False)
            ]
            counts[_SEVERAL_TURNS] += len(turns) > 1
            counts[_TAILS] += edges[-1] < len(ids)  # llm-foundry fails on a last turn without labels
            yield msgspec.json.encode(turns)


def _write(values: Iterable[bytes], column: str, encoding: str, folder: str) -> None:
    config = {
        "column_encodings": [encoding],
        "column_names": [column],
        "column_sizes": [None],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "size_limit": SHARD_SIZE,
        "version": 2,
    }
    described = json.dumps(config).encode()
    shards: list[dict[str, Any]] = []
    for samples in _grouped(values, SHARD_SIZE - 8 - len(described)):
        name = f"shard.{len(shards):05}.mds"
        offsets = offsets_of([len(sample) for sample in samples]) + 4 * (len(samples) + 2) + len(described)
        with open(os.path.join(folder, name), "xb") as file:
            file.write(struct.pack("<I", len(samples)) + offsets.astype("<u4").tobytes() + described)
            file.writelines(samples)
        raw = {"basename": name, "bytes": int(offsets[-1]), "hashes": {}}
        shards.append({**config, "raw_data": raw, "samples": len(samples), "zip_data": None})
        samples.clear()
    with open(os.path.join(folder, "index.json"), "x") as index:
        json.dump({"shards": shards, "version": 2}, index, sort_keys=True)


def _grouped(values: Iterable[bytes], room: int) -> Iterator[list[bytes]]:
    """The samples of each shard. A sample is its value's length and the value, and also costs an offset."""
    samples: list[bytes] = []
    size = 0
    for value in values:
        if samples and size + len(value) + 8 > room:
            yield samples
            samples, size = [], 0
        samples.append(struct.pack("<I", len(value)) + value)
        size += len(value) + 8
    if samples:
        yield samples
