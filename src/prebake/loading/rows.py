"""Rows in their final order, as a map-style dataset."""

import operator
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, SupportsIndex, overload

import numpy as np

from prebake.errors import UsageError
from prebake.loading.checks import check_start
from prebake.loading.info import info_of, show_new_warnings
from prebake.loading.order import Order, judged_kind
from prebake.loading.reader import RowReader, count_tokens, read_ahead, recovering, trace_row
from prebake.loading.tokenizer import RowsTokenizer
from prebake.order.arrays import Ints
from prebake.places import Origin
from prebake.recipe.values import with_row_settings


class Row(dict[str, Any]):
    """A row's four arrays. The name of its source is an attribute, so that a model never sees it."""

    source: str | None = None


class Rows:
    """Packed rows in their final order, made by `Dataset.rows`, `prebake.stream` or `prebake.follow`.

    Each row holds `input_ids`, `labels`, `position_ids` and `seq_lengths`: int64 arrays, without padding.
    A row of pairs holds the chosen side and then the rejected one, and a `margin`. A row of feedback has a `label`.
    If the dataset has images, each row has a list of its own under `images`.

    >>> rows = prebake.open("out").rows(seq_len=1024)
    >>> rows[0]["input_ids"], rows.origins(0)
    """

    def __init__(self, order: Order, named: Iterable[str] = ()) -> None:
        self._order, self.named_settings = order, frozenset(named)  # those that a call gave, even at their defaults
        self._latest: tuple[range, RowReader | None] = range(0), None  # the last reader, and the rows it covers
        self.split, self.settings, self.growing = order.split, order.settings, order.growing
        self.kinds = order.kinds  # of its sources
        self.judged = judged_kind(order)  # "preference" for pairs, "feedback" for labelled replies, or None
        self.tokenizer = RowsTokenizer(order.folder, order.tokenizer)

    @property
    def length(self) -> int | None:
        """The number of rows, or None for a stream without `num_rows`."""
        return self._order.length

    @property
    def validation(self) -> "Rows | None":
        """The rows that the same sources hold out, if they hold any out. Asking builds nothing."""
        return Rows(self._order.held_out(whole=True)) if self._order.holds_out else None

    def with_settings(self, **row_settings: Any) -> "Rows":
        """The rows of the same sources and weights, at other `row_settings`."""
        if choosing := row_settings.keys() & {"where", "exclude", "by", "weights", "stages", "repeat"}:
            raise UsageError(f"{min(choosing)} chooses the sources.\nGive it to the call that makes the rows.")
        checked = with_row_settings(self.settings, row_settings)
        order = self._order.with_settings(**{name: getattr(checked, name) for name in row_settings})
        return Rows(order, self.named_settings.union(row_settings))

    def counts(self, indices: Iterable[SupportsIndex]) -> Ints:
        """For each of these rows its tokens, its trained tokens and its cost to a model. No token is read."""
        return recovering(self._order, partial(count_tokens, self._order, np.array(self._positions(indices), np.int64)))

    def check(self) -> None:
        """Refuse rows that would lose much of a source, or never reach a stage. Call it when a new run starts."""
        check_start(self._order)

    def warn(self) -> None:
        """Log the warnings of `info` that this process has not shown yet."""
        show_new_warnings(self._order)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._order, self.named_settings)

    def __repr__(self) -> str:
        order = self._order
        length = order.quick_length
        count = ("streamed" if order.growing else "many") if length is None else f"{length:,}"
        return f"<{count} {order.split} rows of up to {order.settings.seq_len:,} tokens>"

    def __bool__(self) -> bool:
        return self._order.growing or self._order.quick_length != 0

    def __len__(self) -> int:
        if self._order.length is None:
            raise TypeError("A stream's length is not known until its end. Pass num_rows to give it one.")
        return self._order.length

    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Row | list[Row]:
        if not isinstance(index, slice):
            return self.__getitems__([index])[0]
        from_start = index.stop is not None and min(index.start or 0, index.stop, index.step or 1) >= 0
        return self.__getitems__(range(self._order.available(index.stop) if from_start else len(self))[index])

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Row]:
        """Several rows at once. PyTorch's DataLoader asks for a batch this way."""
        positions = self._positions(indices)
        return recovering(self._order, lambda: self._read(positions)) if positions else []

    def __iter__(self) -> Iterator[Row]:
        position = self._order.marks[0].row  # those before a run's last change are not known
        while self._order.available(position + 1) > position:
            yield self[position]
            position += 1

    def info(self, global_batch_size: int | None = None, *, world_size: int | None = None) -> dict[str, Any]:
        """The counts of these rows, as `Dataset.info` gives them. With a `global_batch_size`, steps are counted too.

        >>> rows.info(256)["steps"]
        """
        return info_of(self._order, global_batch_size, world_size)

    def origins(self, index: SupportsIndex) -> list[Origin | None]:
        """The record behind each document, or piece of one, in the row at `index`.

        An entry is None if the dataset was prepared before origins were stored. Preparing it again adds them.

        >>> [(origin.source, origin.file, origin.line) for origin in rows.origins(4120)]
        """
        [position] = self._positions([index])
        return [origin for origin, _ in trace_row(self._order, position)]

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer of these rows into `folder`, as `Dataset.save_tokenizer` does. A stream has it too."""
        from prebake.records.serving import save_tokenizer

        save_tokenizer(self._order.folder.url, self._order.tokenizer, os.fspath(folder))

    def _positions(self, indices: Iterable[SupportsIndex]) -> list[int]:
        self._order.confirm_exclusions(scan=True)
        asked = [operator.index(index) for index in indices]
        positions = [index + len(self) if index < 0 else index for index in asked]
        if min(positions, default=0) < 0:
            raise IndexError(f"there is no row {min(asked)}: there are {len(self):,}")
        if positions and (available := self._order.available(max(positions) + 1)) <= max(positions):
            raise IndexError(f"there is no row {max(positions)}: there are {available:,}")
        return positions

    def _read(self, positions: list[int]) -> list[Row]:
        window, reader = self._latest
        self._latest = range(0), None  # a reader that fails is not used again
        low, high = min(positions), max(positions) + 1
        if reader is None or low < window.start or high > window.stop:
            if high - low > 8 * len(positions):
                reader = RowReader(self._order, np.array(positions, np.int64))
                return [read_row(reader, number) for number in range(len(positions))]
            # The window doubles for as long as the caller reads forward. A jump costs only its own rows.
            forward = window.start <= low <= window.stop + 8 * len(positions)
            ahead = min(2 * len(window), read_ahead(self._order)) if forward else 0
            window = range(low, self._order.available(max(high, low + ahead)))
            reader = RowReader(self._order, np.arange(window.start, window.stop))
        rows = [read_row(reader, position - window.start) for position in positions]
        self._latest = window, reader
        return rows


def read_row(reader: RowReader, number: int) -> Row:
    """One of the rows that a reader covers."""
    row = Row(reader.read(number, number + 1)._asdict())
    row.source = reader.sources[number]
    if reader.judged:
        row.update(reader.verdict(number))
    if reader.has_images:
        row["images"] = reader.images(number)
    return row


def order_of(rows: Rows) -> Order:
    """The order behind some rows, for the other packages of prebake. It is no part of the public interface."""
    return rows._order  # noqa: SLF001


def check_rows(rows: object) -> None:
    if not isinstance(rows, Rows):
        raise UsageError(
            f"This takes prebake's rows, not a {type(rows).__name__}.\n"
            "Pass prebake.open(...).rows(), or what prebake.stream(...) returns."
        )
