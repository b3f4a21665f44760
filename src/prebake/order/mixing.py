"""Interleave sources by integer weights, with no table."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from prebake.order.arrays import Ints

_RESOLUTION = 2**40


def integer_weights(shares: Sequence[float]) -> list[int]:
    """Weights in the proportions of `shares`. Only a share of 0 becomes 0."""
    total = math.fsum(shares)
    return [max(1, round(share / total * _RESOLUTION)) if share else 0 for share in shares]


def weights_in_rows(shares: Sequence[float], rows: Sequence[int], amounts: Sequence[int]) -> list[int]:
    """Turn `shares` of tokens or documents into weights of rows. A source's `rows` hold its `amounts` of those."""
    triples = zip(shares, rows, amounts, strict=True)
    return integer_weights([share * count / amount if amount else 0.0 for share, count, amount in triples])


class Mixer:
    """Deals positions down a binary tree of sources, each fork as evenly as its two weights allow.

    Any prefix is within half a row a level of the weights, and every `sum(weights)` positions hold each source exactly
    its weight's number of times. A weight of 0 leaves its source unused.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._size = len(weights)
        self._used = [source for source, weight in enumerate(weights) if weight]
        self._sums = [0, *accumulate(int(weight) for weight in weights if weight)]

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """For each position its source, and how many earlier positions have that source."""
        sources, earlier = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
        forks = [(0, len(self._used), np.arange(len(positions)), np.asarray(positions, np.int64))]
        while forks:
            low, high, indices, numbers = forks.pop()
            if high - low == 1:
                sources[indices], earlier[indices] = self._used[low], numbers
            elif len(indices):
                middle, weight, total = self._fork(low, high)
                before, remainder = _share(numbers, weight, total)
                left = remainder + weight >= total
                forks.append((low, middle, indices[left], before[left]))
                forks.append((middle, high, indices[~left], (numbers - before)[~left]))
        return sources, earlier

    def counts(self, length: int) -> list[int]:
        """How many of the first `length` positions each source has."""
        counts = dict(zip(self._used, self._deal(int(length), 0, len(self._used)), strict=True))
        return [counts.get(source, 0) for source in range(self._size)]

    def length_until(self, source: int, count: int) -> int:
        """The shortest prefix that holds `count` positions of a used source."""
        return self._needed(bisect_left(self._used, source), count, 0, len(self._used))

    def length_through(self, rows: Sequence[int], epoch_end: str) -> int:
        """The shortest prefix in which "all" sources, or the "first" one, have given so many rows."""
        ends = (self.length_until(source, rows[source]) for source in self._used)
        return max(ends) if epoch_end == "all" else min(ends)

    def _fork(self, low: int, high: int) -> tuple[int, int, int]:
        """Where a run of sources divides, the weight of its left part, and its whole weight."""
        middle = (low + high) // 2
        return middle, self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]

    def _deal(self, length: int, low: int, high: int) -> Iterator[int]:
        if high - low == 1:
            yield length
            return
        middle, weight, total = self._fork(low, high)
        left = (length * weight + total // 2) // total
        yield from self._deal(left, low, middle)
        yield from self._deal(length - left, middle, high)

    def _needed(self, leaf: int, count: int, low: int, high: int) -> int:
        if high - low == 1 or not count:
            return count
        middle, weight, total = self._fork(low, high)
        if leaf < middle:
            return -((total // 2 - self._needed(leaf, count, low, middle) * total) // weight)
        return ((self._needed(leaf, count, middle, high) - 1) * total + total // 2) // (total - weight) + 1


def _share(numbers: Ints, weight: int, total: int) -> tuple[Ints, Ints]:
    """`divmod(numbers * weight + total // 2, total)`, exact also where the product needs more than 64 bits."""
    periods, rest = np.divmod(numbers, total)
    guess = (rest * (weight / total)).astype(np.int64)
    # Both products may wrap around, but their true difference is small, and so survives.
    correction, remainder = np.divmod(rest * weight + total // 2 - guess * total, total)
    return periods * weight + guess + correction, remainder
