from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake.order import packing
from prebake.order.permutation import Permutation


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
