"""Index arithmetic that packing, ordering and reading share."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


def offsets_of(lengths: ArrayLike) -> Ints:
    """Where each of these runs starts when laid end to end, and last their total."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def run_of(offsets: Ints, numbers: Ints) -> Ints:
    """The run that holds each number, given the runs' offsets. Empty runs hold none."""
    return np.searchsorted(offsets, numbers, side="right") - 1


def batches(sizes: Iterable[int], full_size: float, most_items: int) -> Iterator[slice]:
    """Divide a list in order. A batch ends once the sizes of its items reach `full_size`, or it has `most_items`."""
    start = stop = filled = 0
    for stop, size in enumerate(sizes, 1):
        filled += size
        if filled >= full_size or stop - start == most_items:
            yield slice(start, stop)
            start, filled = stop, 0
    if start < stop:
        yield slice(start, stop)


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with the indices at which it stands."""
    if len(keys):
        order = np.argsort(keys, kind="stable")
        ordered = keys[order]
        edges = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(keys)]):
            yield int(ordered[start]), order[start:stop]
