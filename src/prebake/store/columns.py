"""The columns that a source's `keep` names, in one file beside each shard."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake import identity
from prebake.order.arrays import Ints
from prebake.store.drops import kept_documents
from prebake.store.folder import COLUMNS, Folder
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import TensorFile, json_tensor, serialize

_MOST_VALUES = 1000


class Column(NamedTuple):
    """A value for each document of a shard, train and validation alike.

    Numbers are float64, with NaN where one is missing. Strings and booleans are codes into `labels`, or -1. Where no
    document of the shard has a value, the column has no type, and `labels` is empty.
    """

    values: NDArray[Any]
    labels: Sequence[str | bool] | None

    @property
    def missing(self) -> NDArray[np.bool_]:
        return np.isnan(self.values) if self.labels is None else self.values < 0

    def equals(self, other: "Column") -> bool:
        return self.labels == other.labels and np.array_equal(self.values, other.values, equal_nan=True)

    def value(self, number: int) -> Any:
        """One document's value as Python has it, or None."""
        value = self.values[number].item()
        if self.labels is not None:
            return None if value < 0 else self.labels[value]
        return None if value != value else int(value) if value.is_integer() else value


def read_columns(folder: Folder, shard: Shard) -> dict[str, Column]:
    """A shard's kept columns, by their names."""
    return dict(_read(folder.open(shard.columns))) if shard.columns else {}


def value_text(value: Any) -> str:
    """A value as `by` names it."""
    return "" if value is None else str(value).lower() if type(value) is bool else str(value)


@functools.lru_cache(maxsize=32)
def _read(file: TensorFile) -> dict[str, Column]:
    def column(number: int) -> Column:
        labels = f"labels{number}"
        known = msgspec.json.decode(file.read(labels).data) if labels in file.tensors else None
        return Column(file.read(f"values{number}"), known)

    return {name: column(number) for number, name in enumerate(file.metadata["names"])}


def with_columns(folder: Folder, shard: Shard, columns: Mapping[str, Column]) -> Shard:
    """Publish a shard's kept columns, and return its entry with them."""
    tensors = {}
    for number, (values, labels) in enumerate(columns.values()):
        tensors[f"values{number}"] = values
        if labels is not None:
            tensors[f"labels{number}"] = json_tensor(labels)
    stored = folder.store(COLUMNS, serialize(tensors, {"names": list(columns)}))
    return msgspec.structs.replace(shard, columns=stored)


Tokens = Counter[str] | None  # the train tokens of each value, or None once the values are too many or are fractions


class Counted(NamedTuple):
    tokens: Tokens
    digest: int  # a sum, so that it does not matter how the shards are divided among workers


def count_values(folder: Folder, shards: Sequence[Shard], names: Sequence[str]) -> dict[str, Counted]:
    """What these shards add to the `ColumnFacts` of each column."""
    totals = {name: Counted(Counter(), 0) for name in names}
    for shard in shards:
        kept, columns = kept_documents(folder, shard, "train"), read_columns(folder, shard)
        lengths = np.diff(ShardReader(folder.open(shard)).offsets())[kept]
        for name, (tokens, digest) in totals.items():
            column = columns[name]
            tokens = None if tokens is None else summed([tokens, _tokens(column, kept, lengths)])
            own = identity.number_of(shard.digest, identity.checksum_of(column.values.data), column.labels)
            totals[name] = Counted(tokens, digest + own)
    return totals


def summed(counts: Iterable[Tokens]) -> Tokens:
    total: Counter[str] = Counter()
    for some in counts:
        total.update(some)
        if some is None or len(total) - ("" in total) > _MOST_VALUES:
            return None
    return total


def _tokens(column: Column, documents: Ints, lengths: Ints) -> Tokens:
    distinct, groups = np.unique(column.values[documents], return_inverse=True)
    if len(distinct) > _MOST_VALUES + 1:
        return None
    values = list(map(Column(distinct, column.labels).value, range(len(distinct))))
    if float in map(type, values):
        return None
    texts = map(value_text, values)
    return Counter(dict(zip(texts, np.bincount(groups, lengths).astype(np.int64).tolist(), strict=True)))
