"""The shuffle that a layout's settings ask for."""

from prebake.loading.layout import Layout
from prebake.order.arrays import Ints
from prebake.order.shuffle import PooledShuffle, Shuffle


def shuffle_of(layout: Layout, window: int | None) -> Shuffle:
    """Maps a source's places to the rows of its layout. `window` is the source's part of the `shuffle_window`."""
    key = layout.settings.seed, layout.source.name
    if not layout.settings.shuffle:
        return _Unshuffled(layout.rows)
    return Shuffle(layout.rows, *key) if window is None else PooledShuffle(*layout.blocks(), window, *key)


class _Unshuffled(Shuffle):
    def _within(self, epoch: int, numbers: Ints) -> Ints:
        return numbers
