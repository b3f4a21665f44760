"""A random order in which every stretch is an even sample of the whole.

A plain shuffle would often fill a small window from a few parts of input that is sorted by topic.
"""

import numpy as np

from prebake.order.arrays import Ints
from prebake.order.permutation import coins

NOBODY = -1


def turns_for(size: int) -> int:
    """How many turns it takes until all of `range(size)` have come. Fewer than half of them are `NOBODY`'s."""
    return size and 1 << (size - 1).bit_length()


def spread(size: int, turns: Ints, *key: int | str) -> Ints:
    """The numbers that come at these turns. The first 2 are from different halves, the first 4 from all quarters."""
    low, width, unused = np.zeros_like(turns), np.full_like(turns, size), np.zeros_like(turns)
    for level in range((size - 1).bit_length()):
        # Halve each run. A coin decides which half takes the even turns, and which the odd ones.
        odd, half = turns >> level & 1, width >> 1
        unused |= odd & (half == 0)
        upper = (odd ^ coins(low, *key, level)) | (half == 0)
        low += upper * half
        width = half + upper * (width & 1)
    return np.where(unused, NOBODY, low)
