"""A random order in which every stretch is an even sample of the whole."""

import numpy as np

from prebake.order.arrays import Ints
from prebake.order.permutation import Permutation


def spread(size: int, *key: int | str) -> Ints:
    """A permutation of `range(size)` whose first 2 come from different halves, first 4 from different quarters...

    A plain shuffle would often fill a small pool from a few parts of input that is sorted by topic.
    """
    numbers = np.arange(size)
    low, high = np.zeros(size, np.int64), np.full(size, size)
    turns = np.zeros(size, np.int64)
    for level in range(max(size - 1, 0).bit_length()):
        # Halve each run. A coin decides which half takes the even turns, and which the odd ones.
        middle = (low + high) // 2
        upper = numbers >= middle
        coin = Permutation(2 * size + 2, *key, level)(low) % 2
        turns |= np.where(high - low > 1, upper ^ coin, 0) << level
        low, high = np.where(upper, middle, low), np.where(upper, high, middle)
    return np.argsort(turns, kind="stable")
