"""Rows as the datasets that a Trainer takes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import datasets
import numpy as np
import pyarrow

from prebake.documents import IGNORE
from prebake.errors import DataError, UsageError
from prebake.loading.reader import Tokens
from prebake.loading.rows import Row, Rows
from prebake.order.arrays import Ints

WITHOUT_CALLBACK = (
    "These rows are read without prebake's callback, which keeps their order and their documents apart.\n"
    "Pass the Trainer all that trainer_kwargs returns, and give your own to that: trainer_kwargs(..., callbacks=[...])."
)


def blank_row(data: Rows) -> Row:
    """A row without labels, for a rank that has no other. It is as short as a model can take."""
    padding = np.full(2, data.tokenizer.pad_id)
    return Row(input_ids=padding, labels=np.full(2, IGNORE), position_ids=np.arange(2), images=[])


class RowSet(datasets.Dataset):  # type: ignore[misc]
    """A `datasets.Dataset` because SFTTrainer takes nothing else. Its table is empty: rows are read when asked for."""

    def __init__(self) -> None:
        column = pyarrow.array([], pyarrow.list_(pyarrow.int64()))
        super().__init__(pyarrow.table(dict.fromkeys(Tokens._fields, column)), fingerprint="prebake")

    def __len__(self) -> int:
        return int(self.num_rows)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Row:
        if not isinstance(index, int | np.integer):
            self._refuse()
        return self._read([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        return self._read(indices)

    def __iter__(self) -> Iterator[Mapping[str, Ints]]:
        # SFTTrainer looks at the keys of row 0, and reading it would make a resumed stream build its first window.
        return (_UnreadRow(self, index) for index in range(len(self)))

    def _read(self, indices: Sequence[int]) -> list[Row]:
        raise NotImplementedError

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "prebake's rows are final: they are read one by one, and cannot be mapped, selected or shuffled.\n"
            "Use row settings such as num_rows and seed. For an SFTTrainer, give trainer_kwargs an SFTConfig. "
            "For TRL's other trainers, make the class with prebake.hf.adapt."
        )

    map = select = shuffle = iter = _refuse


class TrainSet(RowSet):
    """The train rows, with the length of one of the Trainer's epochs. The `Feeder` reads on through later ones."""

    def __init__(self, data: Rows) -> None:
        super().__init__()
        self.given = data
        self.rows = data
        self.fed = False
        self.whole_batches = False  # whether a batch that lacks rows is filled up with blank ones

    @property
    def num_rows(self) -> int | None:
        return self.given.length

    def __getitems__(self, indices: Sequence[int | None]) -> list[Row]:
        if not self.fed:
            raise UsageError(WITHOUT_CALLBACK)
        rows = self._read([index for index in indices if index is not None])
        return rows + [blank_row(self.given)] * (len(indices) - len(rows) if self.whole_batches else 0)

    def _read(self, indices: Sequence[int]) -> list[Row]:
        return self.rows.__getitems__(indices)


class ValidationSet(RowSet):
    """The validation rows that have labels, as others give a loss of NaN. A stream builds them on first use."""

    def __init__(self, data: Rows) -> None:
        super().__init__()
        self._given = data
        self.fed = False  # whether a trainer that has the callback knows of these rows

    @property
    def num_rows(self) -> int:
        return len(self._labelled)

    def __getitems__(self, indices: Sequence[int | None]) -> list[Row]:
        if not self.fed:
            raise UsageError(WITHOUT_CALLBACK)
        rows = self._read([index for index in indices if index is not None])
        return rows + [blank_row(self._given)] * (len(indices) - len(rows))

    def _read(self, indices: Sequence[int]) -> list[Row]:
        return self._given.__getitems__(self._labelled[list(indices)])

    @cached_property
    def _labelled(self) -> Ints:
        positions = np.flatnonzero(self._given.counts(range(len(self._given)))[:, 1])
        if not len(positions):
            raise DataError("No validation row has a trained token.\nHold out a larger share, or raise seq_len.")
        return positions


class _UnreadRow(Mapping[str, Ints]):
    def __init__(self, rows: RowSet, index: int) -> None:
        self._rows, self._index = rows, index

    def __len__(self) -> int:
        return len(Tokens._fields)

    def __iter__(self) -> Iterator[str]:
        return iter(Tokens._fields)

    def __contains__(self, key: object) -> bool:
        return key in Tokens._fields

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._row[key]

    @cached_property
    def _row(self) -> Row:
        return self._rows[self._index]
