"""How releases 1 and 2 dealt positions to sources. A source's *place* counts along its rows, pass after pass."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.recipe.schema import Stage

_RESOLUTION = 2**40


def weights_in_rows(shares: Sequence[float], rows: Sequence[int], amounts: Sequence[int]) -> list[int]:
    """Turn `shares` of tokens or documents into weights of rows. A source's `rows` hold its `amounts` of those."""
    triples = zip(shares, rows, amounts, strict=True)
    in_rows = [share * count / amount if amount else 0.0 for share, count, amount in triples]
    total = math.fsum(in_rows)
    return [max(1, round(share / total * _RESOLUTION)) if share else 0 for share in in_rows]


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


class Epochs:
    """Sources with so many rows, `interleaved` or one after another. It has the methods of a `Mixer`.

    After a change of a run, the sources first give the rows that are `left` of the epoch which was under way.
    Only `counts` knows of those, since a run that has changed does not keep this order.
    """

    def __init__(self, sizes: Sequence[int], interleaved: bool, left: Sequence[int] | None = None) -> None:
        deal = Mixer if interleaved else _InTurn
        self._sizes, self._left = sizes, left or [0] * len(sizes)
        self._whole, self._rest, self._rest_length = deal(sizes), deal(self._left), sum(self._left)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        return self._whole.locate(positions)

    def counts(self, length: int) -> list[int]:
        if length < self._rest_length:
            return self._rest.counts(length)
        if length == self._rest_length:
            return list(self._left)
        return [a + b for a, b in zip(self._left, self._whole.counts(length - self._rest_length), strict=True)]

    def length_through(self, rows: Sequence[int], epoch_end: str) -> int:
        """The shortest prefix in which all sources have given so many rows. `epoch_end` is for weighted sources."""
        return max((self._whole.length_until(source, count) for source, count in enumerate(rows) if count), default=0)


class _InTurn:
    """All rows of the first source, then all of the second, and so on round."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes, self._firsts, self._total = np.array(sizes, np.int64), offsets_of(sizes), sum(sizes)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        rounds, rows = np.divmod(positions, self._total)
        sources = run_of(self._firsts, rows)
        return sources, rounds * self._sizes[sources] + rows - self._firsts[sources]

    def counts(self, length: int) -> list[int]:
        rounds, rest = divmod(length, self._total)
        return list(map(int, rounds * self._sizes + np.diff(np.minimum(self._firsts, rest))))

    def length_until(self, source: int, count: int) -> int:
        rounds, rest = divmod(count - 1, int(self._sizes[source]))
        return rounds * self._total + int(self._firsts[source]) + rest + 1


class Mix(NamedTuple):
    dealer: Mixer | Epochs
    shares: Sequence[int]  # of rows, by source
    row_tokens: Sequence[Fraction]  # the tokens of each source's average row


class Phase(NamedTuple):
    """The rows of one stage."""

    stage: int  # 0 before the first stage
    row: int
    stop: int | None  # None if no stage follows
    tokens: int  # before `row`, with each row counted at its source's average
    places: Sequence[int]
    mix: Mix

    def places_at(self, position: int) -> list[int]:
        counts = self.mix.dealer.counts(position - self.row)
        return [place + count for place, count in zip(self.places, counts, strict=True)]

    def tokens_at(self, position: int) -> int:
        return self.tokens + math.floor((position - self.row) * _average_row(self.mix))


class Schedule:
    """The phases from `row` on, where the sources stand at `places` and so many `tokens` have gone by.

    `mix_of` gives the mix of a stage.
    """

    def __init__(
        self,
        mix_of: Callable[[int], Mix],
        stages: Sequence[Stage],
        places: Sequence[int],
        row: int = 0,
        tokens: int = 0,
    ) -> None:
        self._mix_of, self._stages = mix_of, stages
        self._places, self._row, self._tokens = places, row, tokens
        self._known: dict[int, Phase] = {}  # by first row; threads that race store equal values

    def phases(self, stop: int | None = None) -> Iterator[Phase]:
        """The first phase, and the others that begin before `stop`."""
        phase = self._known.get(self._row) or self._begin(0, self._row, self._tokens, self._places)
        yield phase
        while (row := phase.stop) is not None and (stop is None or row < stop):
            phase = self._known.get(row) or self._begin(phase.stage, row, phase.tokens_at(row), phase.places_at(row))
            yield phase

    def phase_before(self, position: int) -> Phase:
        """The phase of the row before this position."""
        *_, phase = self.phases(position)
        return phase

    def places_at(self, position: int) -> list[int]:
        """Each source's place once the rows before this position have been read."""
        return self.phase_before(position).places_at(position) if position > self._row else list(self._places)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """For each position its source, and the place in that source."""
        sources, places = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
        for phase in self.phases(int(positions.max(initial=0)) + 1):
            within = (positions >= phase.row) & (phase.stop is None or positions < phase.stop)
            sources[within], earlier = phase.mix.dealer.locate(positions[within] - phase.row)
            places[within] = np.array(phase.places)[sources[within]] + earlier
        return sources, places

    def length_through(self, places: Sequence[int], epoch_end: str) -> int:
        """Where "all" sources of the mix then in force, or the "first" one, have reached these places."""
        for phase in self.phases():
            rows = [max(0, place - reached) for place, reached in zip(places, phase.places, strict=True)]
            end = phase.row + phase.mix.dealer.length_through(rows, epoch_end)
            if phase.stop is None or end <= phase.stop:
                break
        return end

    def _stage_at(self, stage: int, row: int, tokens: int) -> int:
        """The last stage whose beginning has been reached."""
        later = enumerate(self._stages[stage:], stage + 1)
        return max((n for n, s in later if row >= (s.from_row or 0) and tokens >= (s.from_tokens or 0)), default=stage)

    def _begin(self, former: int, row: int, tokens: int, places: Sequence[int]) -> Phase:
        stage = self._stage_at(former, row, tokens)
        mix = self._mix_of(stage)
        average = _average_row(mix) if self._stages[stage:] else Fraction()
        stops = (
            later.from_row or row + math.ceil(((later.from_tokens or 0) - tokens) / (average or 1))
            for later in self._stages[stage:]
        )
        self._known[row] = phase = Phase(stage, row, min(stops, default=None), tokens, places, mix)
        return phase


def _average_row(mix: Mix) -> Fraction:
    # In whole millionths of a token: the exact sum over a thousand sources would have a huge denominator.
    millionths = sum(share * round(tokens * 10**6) for share, tokens in zip(mix.shares, mix.row_tokens, strict=True))
    return Fraction(millionths, 10**6 * (sum(mix.shares) or 1))
