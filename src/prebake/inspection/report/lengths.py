"""Histograms of document lengths, on one logarithmic axis so that sources can be compared."""

from collections.abc import Sequence
from math import ceil, floor, log2
from typing import NamedTuple

import numpy as np

from prebake.order.arrays import Ints

_BARS_PER_DOUBLING = 3
_MOST_TICKS = 6


class Axis(NamedTuple):
    """From 2**low to 2**high tokens."""

    low: int
    high: int

    @classmethod
    def covering(cls, lengths: Sequence[Ints], seq_len: int) -> "Axis":
        ends = [seq_len, *(max(1, int(end)) for some in lengths if len(some) for end in (some.min(), some.max()))]
        return cls(ceil(log2(min(ends))) - 1, floor(log2(max(ends))) + 1)

    @property
    def bars(self) -> int:
        return (self.high - self.low) * _BARS_PER_DOUBLING

    def percent(self, length: int) -> float:
        return round(100 * (log2(length) - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[int]:
        """None at either end, where its label would stick out."""
        step = ceil((self.high - self.low - 1) / _MOST_TICKS)
        return [2**power for power in range(self.low + 1, self.high, step)]


class Histogram(NamedTuple):
    bars: list[tuple[int, int]]  # place on the axis, and height in percent of the tallest
    median: int
    p95: int
    longest: int
    too_long: float  # share of the documents


def histogram(lengths: Ints, axis: Axis, seq_len: int) -> Histogram:
    # A bar includes its upper edge, so a document that just fills a row stands left of the row's line.
    places = np.ceil((np.log2(np.maximum(lengths, 1)) - axis.low) * _BARS_PER_DOUBLING).astype(np.int64) - 1
    counts = np.bincount(places).tolist()
    bars = [(place, max(2, round(100 * count / max(counts)))) for place, count in enumerate(counts) if count]
    median, p95, longest = np.quantile(lengths, (0.5, 0.95, 1), method="inverted_cdf").tolist()
    return Histogram(bars, int(median), int(p95), int(longest), float(np.mean(lengths > seq_len)))
