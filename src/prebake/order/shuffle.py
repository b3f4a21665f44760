"""The order of one source's rows: epoch, then pool, then block, then row."""

from bisect import bisect_right

import numpy as np

from prebake.order.arrays import Ints, groups, offsets_of, run_of
from prebake.order.permutation import Permutation


class Shuffle:
    """Says which of a source's stored rows stands at each of its places. Each pass shuffles all of them anew."""

    def __init__(self, rows: int, *key: int | str) -> None:
        self._rows = rows
        self._key = key

    def __call__(self, earlier: Ints) -> Ints:
        epochs, numbers = np.divmod(earlier, self._rows)
        for epoch, indices in groups(epochs):
            numbers[indices] = self._within(epoch, numbers[indices])
        return numbers

    def _within(self, epoch: int, numbers: Ints) -> Ints:
        return Permutation(self._rows, *self._key, epoch, "rows")(numbers)


class PooledShuffle(Shuffle):
    """Each epoch takes the blocks in a new order, and shuffles rows among as many of them as fit the window."""

    def __init__(self, block_rows: Ints, block_sizes: Ints, window: int, *key: int | str) -> None:
        super().__init__(int(block_rows.sum()), *key)
        self._block_rows = block_rows
        self._block_sizes = block_sizes
        self._window = window
        self._latest: tuple[int, tuple[Ints, Ints, Ints]] | None = None

    def _within(self, epoch: int, numbers: Ints) -> Ints:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, self._arrange(epoch)
        pools, blocks, stored = latest[1]
        for pool, indices in groups(run_of(pools, numbers)):
            start, stop = pools[pool : pool + 2].tolist()
            permutation = Permutation(stop - start, *self._key, epoch, "pool", pool)
            numbers[indices] = start + permutation(numbers[indices] - start)
        block = run_of(blocks, numbers)
        return stored[block] + numbers - blocks[block]

    def _arrange(self, epoch: int) -> tuple[Ints, Ints, Ints]:
        """The row offsets of an epoch's pools and of its blocks, and where each of those blocks is stored."""
        count = len(self._block_rows)
        order = Permutation(count, *self._key, epoch, "blocks")(np.arange(count))
        sizes = offsets_of(self._block_sizes[order]).tolist()
        edges = [0]
        while (first := edges[-1]) < count:
            edges.append(max(first + 1, bisect_right(sizes, sizes[first] + self._window) - 1))
        blocks = offsets_of(self._block_rows[order])
        return blocks[edges], blocks, offsets_of(self._block_rows)[order]
