"""Megatron's indexed dataset: raw tokens in .bin, and in .idx where each document lies."""

import os
from collections.abc import Iterable

import numpy as np

from prebake.documents import DocumentBatch
from prebake.readers.ids import HEADER, MAGIC

SUFFIXES = (".bin", ".idx")
_STEP = 2**20  # entries of the index in memory at once


def write_megatron(chunks: Iterable[DocumentBatch], prefix: str, vocab_size: int) -> None:
    # Megatron's own threshold, so that its tools can merge these files with theirs.
    dtype, code = (np.dtype("<u2"), 8) if vocab_size < 65500 else (np.dtype("<i4"), 4)
    with open(prefix + ".bin", "xb") as data, open(prefix + ".idx", "x+b") as index:
        index.seek(HEADER.size)
        count = 0
        for chunk in chunks:
            data.write(np.ascontiguousarray(chunk.tokens, dtype).data)
            index.write(np.diff(chunk.offsets).astype("<i4").data)
            count += len(chunk.offsets) - 1

        position = 0
        for start in range(0, count, _STEP):
            index.seek(HEADER.size + 4 * start)
            sizes = np.frombuffer(index.read(4 * min(_STEP, count - start)), "<i4").astype(np.int64) * dtype.itemsize
            index.seek(0, os.SEEK_END)
            index.write((position + np.cumsum(sizes) - sizes).astype("<i8").data)
            position += int(sizes.sum())
        for start in range(0, count + 1, _STEP):  # each document is one sequence
            index.write(np.arange(start, min(start + _STEP, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, 1, code, count, count + 1))
