from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake.order import packing
from prebake.order.mixing import Mixer, integer_weights
from prebake.order.permutation import Permutation
from prebake.order.shuffle import PooledShuffle

WEIGHTS = st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any)


@given(st.integers(1, 30_000), st.integers())
def test_a_permutation_is_a_bijection(size, seed):
    assert np.array_equal(np.sort(Permutation(size, seed)(np.arange(size))), np.arange(size))


def test_tiny_permutations_are_all_equally_likely():
    seen = Counter(tuple(Permutation(3, seed)(np.arange(3))) for seed in range(3000))
    assert len(seen) == 6
    assert all(420 < count < 580 for count in seen.values())


@pytest.mark.parametrize("size", [5000, 10**6, 10**12])
def test_neighbours_land_independently(size):
    tenths = Permutation(size, 0)(np.arange(5000)) * 10 // size
    pairs = np.bincount(tenths[::2] * 10 + tenths[1::2], minlength=100)
    assert ((pairs - 25) ** 2 / 25).sum() < 150  # chi-squared with 99 degrees of freedom, p = 0.001


@given(WEIGHTS)
def test_every_prefix_of_a_mix_is_near_the_weights(weights):
    mixer, total = Mixer(weights), sum(weights)
    counts = [0] * len(weights)
    for position, (source, earlier) in enumerate(zip(*mixer.locate(np.arange(2 * total)), strict=True), 1):
        assert earlier == counts[source]
        counts[source] += 1
        assert mixer.counts(position) == counts
        assert mixer.length_until(source, counts[source]) == position
        assert all(abs(count - position * weight / total) <= 2 for count, weight in zip(counts, weights, strict=True))
    assert counts == [2 * weight for weight in weights]


@given(st.lists(st.integers(1, 2**45), min_size=2, max_size=5), st.integers(0, 2**60))
def test_a_mix_is_exact_beyond_64_bit_products(weights, position):
    mixer = Mixer(weights)
    [source], [earlier] = mixer.locate(np.array([position]))
    assert mixer.counts(position)[source] == earlier == mixer.counts(position + 1)[source] - 1
    assert abs(int(earlier) - Fraction(position * weights[source], sum(weights))) <= 2


def test_only_a_share_of_zero_is_unused():
    assert [bool(weight) for weight in integer_weights([1, 0, 1e-30])] == [True, False, True]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(2, 20))
def test_best_fit_takes_as_many_rows_as_the_textbook(lengths, seq_len):
    pieces = [min(seq_len, length - start) for length in lengths for start in range(0, length, seq_len)]
    bins = []
    for piece in sorted(pieces, reverse=True):
        fullest = max((used for used in bins if used + piece <= seq_len), default=0)
        if fullest:
            bins.remove(fullest)
        bins.append(fullest + piece)
    packed = packing.best_fit(np.array(lengths), seq_len)
    assert sorted(np.bincount(packed.row, packed.length)) == sorted(bins)


def test_a_window_reads_a_few_blocks_at_a_time():
    shuffle = PooledShuffle(np.full(40, 10), np.full(40, 100), 450, 0)
    first, second = shuffle(np.arange(800)).reshape(2, 400)
    assert sorted(first) == sorted(second) == list(range(400))
    pools = [[set(pool // 10) for pool in epoch.reshape(10, 40)] for epoch in (first, second)]
    assert {len(pool) for epoch in pools for pool in epoch} == {4}
    assert pools[0] != pools[1]
    assert len(set(first[:10] // 10)) > 1
