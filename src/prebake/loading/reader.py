"""Turn positions into tokens.

All index arithmetic happens once for many rows, in a `RowReader`. Reading some of them then costs one read for each
run of tokens, and a few array copies.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from prebake.documents import IGNORE, LABEL, MARGIN
from prebake.errors import MissingFile
from prebake.images import Image, gathered
from prebake.loading.order import Order, judged_kind
from prebake.loading.window import Window
from prebake.order.arrays import Ints, offsets_of
from prebake.places import Origin
from prebake.store.images import image_files, read_images
from prebake.store.shard import ShardReader, token_dtype

T = TypeVar("T")

FILLER = -1  # the position of a row that is all padding
_PADDING = -1  # the window of a segment that is padding
_SHORTEST_FILLER = 2  # a model needs a token to predict, even if it has no label
_MOST_TOKENS_AHEAD = 2**21  # a reader takes memory for each segment, and tiny documents give nearly one for each token


class Tokens(NamedTuple):
    """Rows laid end to end."""

    input_ids: Ints
    labels: Ints
    position_ids: Ints
    seq_lengths: Ints


def read_ahead(order: Order) -> int:
    """How many rows a `RowReader` should cover. Making one makes a stream build, and a remote dataset download."""
    rows = 64 if order.growing or order.folder.remote else 1024
    return max(1, min(rows, _MOST_TOKENS_AHEAD // order.settings.seq_len))


def recovering(order: Order, read: Callable[[], T]) -> T:
    """Call `read` again for as long as the order can bring back a file that is gone."""
    while True:
        try:
            return read()
        except MissingFile as error:
            order.recover(error)


def count_tokens(order: Order, positions: Ints) -> Ints:
    """The tokens, the trained tokens and the cost of each of these rows, without reading any token."""
    counts = np.empty((len(positions), 3), np.int64)
    for window, indices, rows in order.locate(positions):
        counts[indices] = window.tokens(rows)
    return counts


def trace_row(order: Order, position: int) -> list[tuple[Origin | None, int]]:
    """For each segment of a row, its origin and its number of tokens."""

    def trace() -> list[tuple[Origin | None, int]]:
        [(window, _, rows)] = order.locate(np.array([position]))
        return window.trace(int(rows[0]))

    return recovering(order, trace)


class RowReader:
    """Where the tokens of some rows lie. With `pad`, a segment of padding fills each row up to `seq_len`."""

    def __init__(self, order: Order, positions: Ints, pad: bool = False) -> None:
        self._dtype = token_dtype(order.tokenizer.vocab_size)
        self._pad = np.array(order.tokenizer.pad_id, self._dtype).tobytes()
        self._seq_len = order.settings.seq_len
        self._windows, table = _segments(order, positions, pad)
        row, window, shard, start, length, unlabelled, depth = table.T
        offsets = offsets_of(length)
        every_row = np.arange(len(positions) + 1)
        names: list[str | None] = [*(each.source.name for each in self._windows), None]  # the last is _PADDING
        self.sources = [names[number] for number in window[np.searchsorted(row, every_row[:-1])].tolist()]
        self._row_offsets: list[int] = offsets[np.searchsorted(row, every_row)].tolist()

        # Pairs and feedback have a value beside their tokens, which is found by their first segment.
        self.judged, self.has_images = judged_kind(order), order.tokenizer.has_images
        self._folded = order.settings.share_prefixes
        self._heads = np.column_stack((window, shard, start - depth)).tolist() if self.judged else []
        self._first_segment: list[int] = np.searchsorted(row, every_row).tolist()

        # Segments that lie side by side in a shard are one run, and are read at once.
        same_row, same_window = row[1:] == row[:-1], window[1:] == window[:-1]
        adjacent = same_row & same_window & (shard[1:] == shard[:-1]) & (start[1:] == (start + length)[:-1])
        first, sizes = _joined(offsets, adjacent)
        self._runs = np.column_stack((window[first], shard[first], start[first], start[first] + sizes))
        self._first_run: list[int] = np.searchsorted(row[first], every_row).tolist()

        # A sequence is what attention stays within.
        goes_on = same_row & same_window & order.settings.attend_across | (depth[1:] > 0) & (not self._folded)
        first, self._seq_lengths = _joined(offsets, goes_on)
        self._positions = np.column_stack((depth[first], depth[first] + self._seq_lengths))
        self._first_sequence: list[int] = np.searchsorted(row[first], every_row).tolist()

        # Most segments lack only their first label, and those are set at once. Padding and overlaps are stretches.
        self._starts, long = offsets[:-1][unlabelled > 0], np.flatnonzero(unlabelled > 1)
        self._first_start: list[int] = np.searchsorted(row[unlabelled > 0], every_row).tolist()
        self._stretches = list(zip(offsets[long].tolist(), (offsets[long] + unlabelled[long]).tolist(), strict=True))
        self._first_stretch: list[int] = np.searchsorted(row[long], every_row).tolist()
        self._opened: dict[tuple[int, int], ShardReader] = {}
        self._masked = False  # whether any of those has a loss mask
        if order.folder.remote:
            self._prefetch()

    def read(self, first_row: int, stop_row: int) -> Tokens:
        runs, opened = self._runs[self._first_run[first_row] : self._first_run[stop_row]].tolist(), self._opened
        parts = [  # joined and widened at once, which is much quicker than an array for each
            self._pad * (stop - start)
            if window == _PADDING
            else (opened.get((window, shard)) or self._open(window, shard)).token_bytes(start, stop)
            for window, shard, start, stop in runs
        ]
        base = self._row_offsets[first_row]
        # One allocation: with several, the C library gives the memory back and faults it in again for each batch.
        arrays = np.empty((3, self._row_offsets[stop_row] - base), np.int64)
        ids, labels, positions = arrays[0], arrays[1], arrays[2]
        ids[:] = np.frombuffer(b"".join(parts), self._dtype)
        labels[:] = ids
        labels[self._starts[self._first_start[first_row] : self._first_start[stop_row]] - base] = IGNORE
        for start, stop in self._stretches[self._first_stretch[first_row] : self._first_stretch[stop_row]]:
            labels[start - base : stop - base] = IGNORE
        if self._masked:
            self._apply_masks(labels, runs)

        sequences = slice(self._first_sequence[first_row], self._first_sequence[stop_row])
        counting, filled, done = _counting(self._seq_len), positions.data, 0
        for start, stop in self._positions[sequences].tolist():
            filled[done : (done := done + stop - start)] = counting[start:stop]
        return Tokens(ids, labels, positions, self._seq_lengths[sequences].copy())

    def verdict(self, row: int) -> dict[str, NDArray[Any]]:
        """The `label` of a reply, or the `margin` of a pair, which is 0 if it has none. Folded rows have several."""
        name, values = LABEL if self.judged == "feedback" else MARGIN, []
        for window, shard, start in self._heads[self._first_segment[row] : self._first_segment[row + 1] : 2]:
            if window == _PADDING:
                values.append(0)
                continue
            reader = self._opened.get((window, shard)) or self._open(window, shard)
            number = int(np.searchsorted(reader.offsets(), start))
            values.append(reader.columns(range(number, number + 1))[name][0])
        found = np.nan_to_num(values).astype(np.bool_ if name == LABEL else np.float32)
        return {name: found if self._folded else found.reshape(())}

    def images(self, row: int) -> list[Image]:
        """The images of a row, with their places in it."""
        tables, stored, done = [], [], 0
        for window, shard, start, stop in self._runs[self._first_run[row] : self._first_run[row + 1]].tolist():
            if window != _PADDING and (entry := self._windows[window].shards[shard]).images:
                reader = self._opened.get((window, shard)) or self._open(window, shard)
                tables.append(gathered(reader.images, *np.array([[start], [stop], [done]])))
                stored += image_files(tables[-1], entry.path)
                folder = self._windows[window].folder
            done += stop - start
        return read_images(folder, np.concatenate(tables), stored) if stored else []

    def _apply_masks(self, labels: Ints, runs: list[list[int]]) -> None:
        packed, places, done, bit = [], [], 0, 0
        for window, shard, start, stop in runs:
            if window != _PADDING and (reader := self._opened[window, shard]).masked:
                packed.append(reader.mask_bytes(start // 8, (stop + 7) // 8))
                places.append((done, bit + start % 8, stop - start))
                bit += 8 * len(packed[-1])
            done += stop - start
        bits = np.unpackbits(np.frombuffer(b"".join(packed), np.uint8), bitorder="little")
        trained = np.ones(len(labels), np.uint8)
        for place, bit, length in places:
            trained[place : place + length] = bits[bit : bit + length]
        np.putmask(labels, trained == 0, IGNORE)

    def _open(self, window: int, shard: int) -> ShardReader:
        reader = ShardReader(self._windows[window].folder.open(self._windows[window].shards[shard]))
        if reader.token_size != len(self._pad):
            raise reader.file.damaged("its tokens do not have the width that the vocabulary calls for")
        self._opened[window, shard] = reader
        self._masked |= reader.masked
        return reader

    def _prefetch(self) -> None:
        for number, window in enumerate(self._windows):
            own = self._runs[self._runs[:, 0] == number].tolist()
            runs = [(window.shards[shard], start, stop) for _, shard, start, stop in own]
            window.folder.prefetch(
                [part for shard, start, stop in runs for part in shard.slices(window.split, start, stop)]
            )


def _segments(order: Order, positions: Ints, pad: bool) -> tuple[list[Window], Ints]:
    """The windows involved, and for each segment in order its row, its window and the columns of store/packing.py."""
    real = np.flatnonzero(positions != FILLER)
    seq_len = order.settings.seq_len
    padding = np.full(len(positions), seq_len) if pad else np.where(positions == FILLER, _SHORTEST_FILLER, 0)
    windows: list[Window] = []
    tables = []
    for window, indices, rows in order.locate(positions[real]) if len(real) else ():
        counts, segments = window.segments(rows)
        row = np.repeat(real[indices], counts)
        tables.append(np.column_stack((row, np.full_like(row, len(windows)), segments)))
        windows.append(window)
        if pad:
            padding[real[indices]] -= np.diff(offsets_of(segments[:, 2])[offsets_of(counts)])
    if len(row := np.flatnonzero(padding)):
        zero = np.zeros_like(row)
        tables.append(np.column_stack((row, zero + _PADDING, zero, zero, padding[row], padding[row], zero)))
    table = np.concatenate(tables)
    return windows, table[np.argsort(table[:, 0], kind="stable")]


def _joined(offsets: Ints, continues: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """The first segment and the length of each group, given which segments continue the one before."""
    edges = np.flatnonzero(np.concatenate(([True], ~continues, [True])))
    return edges[:-1], np.diff(offsets[edges])


@functools.lru_cache(maxsize=4)
def _counting(length: int) -> memoryview:
    return np.arange(length, dtype=np.int64).data
