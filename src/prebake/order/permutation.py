"""Keyed permutations that need no table and no random number generator, so no NumPy release can change them."""

import hashlib
import json
import math

import numpy as np
from numpy.typing import NDArray

from prebake.order.arrays import Ints

_ROUNDS = 6
_SMALL = 4096  # up to here a table is cheap, and a Feistel network's halves would be too narrow to mix well
_ODD = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))  # the multipliers of SplitMix64
_HALF = np.uint64(32)


class Permutation:
    """A shuffle of `range(size)` that the `key` chooses. Calling it gives the numbers that stand at some places."""

    def __init__(self, size: int, *key: int | str) -> None:
        self.size = size
        digest = hashlib.blake2b(json.dumps([int(size), *key], default=int).encode(), digest_size=8 * _ROUNDS)
        self._keys = np.frombuffer(digest.digest(), "<u8")
        self._table: Ints | None = None
        if size <= _SMALL:
            self._table = np.argsort(_hash(np.arange(size, dtype=np.uint64), self._keys[0]), kind="stable")

    def __call__(self, numbers: Ints) -> Ints:
        if self._table is not None:
            return self._table[numbers]
        result = self._scramble(np.asarray(numbers).astype(np.uint64))
        # The square is a little larger than `size`: what lands outside walks on until it is back.
        while len(outside := np.flatnonzero(result >= self.size)):
            result[outside] = self._scramble(result[outside])
        return result.astype(np.int64)

    def _scramble(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """A Feistel network on the smallest square that holds `size` numbers."""
        side = np.uint64(math.isqrt(self.size - 1) + 1)
        left, right = np.divmod(numbers, side)
        for key in self._keys:
            left, right = right, (left + (_hash(right, key) >> _HALF)) % side
        return left * side + right


def _hash(numbers: NDArray[np.uint64], key: np.uint64) -> NDArray[np.uint64]:
    mixed = numbers + key
    for odd in _ODD:
        mixed *= odd
        mixed ^= mixed >> _HALF
    return mixed


def coins(numbers: Ints, *key: int | str) -> Ints:
    """For each number a 0 or a 1, which the `key` chooses."""
    digest = hashlib.blake2b(json.dumps(key, default=int).encode(), digest_size=8).digest()
    return (_hash(numbers.view(np.uint64), np.frombuffer(digest, "<u8")[0]) >> np.uint64(63)).view(np.int64)
