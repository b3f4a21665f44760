"""A digest for each document, by which it is known again in another shard."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from prebake.identity import document_digest
from prebake.images import START
from prebake.order.arrays import run_of
from prebake.store.folder import Folder
from prebake.store.shard import Shard, ShardReader


def document_digests(folder: Folder, shard: Shard) -> NDArray[np.uint64]:
    """For each of a shard's documents, a hash of its ids, mask, stored values and images, as two numbers."""
    documents = ShardReader(folder.open(shard)).documents()
    ids, edges = documents.tokens.astype("<u4").data, documents.offsets.tolist()
    digests = [document_digest(ids[start:stop]) for start, stop in pairwise(edges)]

    def add(number: int, name: str, value: NDArray[np.generic]) -> None:
        digests[number] = document_digest(digests[number] + name.encode() + value.tobytes())

    if documents.mask is not None:
        for number, (start, stop) in enumerate(pairwise(edges)):
            if not (mask := documents.mask[start:stop]).all():
                add(number, "mask", mask)
    for name, values in documents.stored_columns().items():
        for number, value in enumerate(values):
            add(number, name, value)
    for number in np.unique(run_of(documents.offsets, documents.images[:, START])).tolist():
        add(number, "images", documents.images_of(number))
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
