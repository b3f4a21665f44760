"""The report's charts: the lengths of each source's documents, and how its tokens spread over each kept column."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, floor, log2
from typing import Any, NamedTuple

import numpy as np

from prebake.inspection.report.sample import Sample
from prebake.loading.selection import columns_of
from prebake.loading.sources import NO_VALUE
from prebake.order.arrays import Ints
from prebake.store.columns import value_text
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder

_BARS_PER_DOUBLING = 3
_MOST_TICKS = 6
_MOST_BARS = 12  # of a column; rarer values are told together
_RANGES = 10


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


def spreads(folder: Folder, sample: Sample) -> dict[str, list[tuple[str, float]]]:
    """For each column, values or ranges of them with their shares of the tokens."""
    found = {}
    for name, facts in sample.source.columns.items():
        tokens: Mapping[str, float] = facts.values
        if facts.type == "number" and not 0 < len(tokens) <= _MOST_BARS:
            bars = _ranges(*_sampled(folder, sample, name))
        else:
            tokens = tokens or _by_value(*_sampled(folder, sample, name))
            by_size = sorted(
                tokens.items(), key=lambda item: float(item[0] or "inf") if facts.type == "number" else -item[1]
            )
            bars = [(value or NO_VALUE, count) for value, count in by_size[:_MOST_BARS]]
            if rest := by_size[_MOST_BARS:]:
                bars.append((f"{len(rest):,} other values", sum(count for _, count in rest)))
        total = sum(count for _, count in bars)
        found[name] = [(label, count / total) for label, count in bars if count]
    return found


def _sampled(folder: Folder, sample: Sample, name: str) -> tuple[list[Any], list[float]]:
    """The value and the tokens of each sampled document."""
    values, tokens = list[Any](), list[float]()
    for shard in sample.shards:
        columns, kept = columns_of(folder, shard), kept_documents(folder, shard, "train")
        values += map(columns[name].value, kept.tolist())
        tokens += columns["tokens"].values[kept].tolist()
    return values, tokens


def _by_value(values: list[Any], tokens: list[float]) -> Mapping[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for value, count in zip(values, tokens, strict=True):
        totals[value_text(value)] += count
    return totals


def _ranges(values: list[Any], tokens: list[float]) -> list[tuple[str, float]]:
    numbers, weights = np.array(values, np.float64), np.array(tokens)
    known = np.isfinite(numbers)
    counts, edges = np.histogram(numbers[known], _RANGES, weights=weights[known])
    labels = (f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges.tolist()))
    return [*zip(labels, counts.tolist(), strict=True), (NO_VALUE, float(weights[~known].sum()))]
