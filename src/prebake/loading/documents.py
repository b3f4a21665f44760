"""Documents as they are stored: unpacked, in input order."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass
from itertools import accumulate
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from prebake.documents import CHOSEN_TOKENS, IMAGES, LABEL, MARGIN
from prebake.images import NO_IMAGES, Image
from prebake.loading.printing import decode, marked_text, sides, title
from prebake.loading.sources import Unit
from prebake.loading.stored import StoredDataset
from prebake.places import Origin
from prebake.recipe.schema import Split
from prebake.store.columns import read_columns
from prebake.store.companion import ShardOrigins, origins_of
from prebake.store.drops import kept_documents
from prebake.store.images import image_files, read_images
from prebake.store.manifest import SourceEntry, TokenizerEntry, read_tokenizer
from prebake.store.shard import Shard, ShardReader

_SHOWN = 300  # characters of each trained or untrained stretch in a document's repr


class _Home(NamedTuple):
    """Where a document is stored. Its origin and its text are read from there only when they are asked for."""

    tokenizer: TokenizerEntry
    origins: ShardOrigins
    number: int  # in that shard
    values: dict[str, Any]  # in the shard's columns
    shard: Shard


@dataclass(frozen=True, eq=False, repr=False)
class Document:
    """A tokenized record. `loss_mask` is true for the tokens that are trained, and `source` names its source.

    >>> print(data.documents()[0])
    Question: What is 2 + 2? Answer:⟦ 4<|endoftext|>⟧

    A pair has `chosen`, `rejected` and `margin`, and its own arrays hold both sides. Feedback has a `label`.
    """

    input_ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    source: str
    _home: InitVar[_Home | None] = None

    def __post_init__(self, home: _Home | None) -> None:
        vars(self)["_home"] = home

    @property
    def origin(self) -> Origin | None:
        """The file and line of its record, or None if the dataset was prepared before origins were stored."""
        home: _Home | None = vars(self).get("_home")
        return home.origins.of(home.number) if home else None

    @property
    def columns(self) -> dict[str, Any]:
        """Its values in the columns that its source keeps. One that is missing is None."""
        home: _Home | None = vars(self).get("_home")
        kept = read_columns(home.origins.folder, home.shard) if home else {}
        return {name: column.value(home.number) for name, column in kept.items() if home}

    @property
    def chosen(self) -> "Document | None":
        """A pair's prompt with the better reply. None for other kinds of data."""
        return self._side(0)

    @property
    def rejected(self) -> "Document | None":
        """A pair's prompt with the worse reply. None for other kinds of data."""
        return self._side(1)

    @property
    def margin(self) -> float | None:
        """By how much a pair's chosen reply is better, if its record says so."""
        margin = self._values.get(MARGIN, math.nan)
        return None if math.isnan(margin) else float(margin)

    @property
    def label(self) -> bool | None:
        """Whether the reply of a feedback record is a good one. None for other kinds of data."""
        return bool(self._values[LABEL]) if LABEL in self._values else None

    @property
    def images(self) -> list[Image]:
        """Its images, which are read when this is asked for."""
        if (table := self._values.get(IMAGES)) is None:
            return []
        home: _Home = vars(self)["_home"]
        return read_images(home.origins.folder, table, image_files(table, home.shard.path))

    @property
    def _values(self) -> dict[str, Any]:
        return values_of(self)

    def _side(self, which: int) -> "Document | None":
        if CHOSEN_TOKENS not in self._values:
            return None
        _, part = sides(self._values)[which]
        return Document(
            self.input_ids[part], self.loss_mask[part], self.source, vars(self)["_home"]._replace(values={})
        )

    def __str__(self) -> str:
        """The whole text, with what is trained between ⟦ and ⟧."""
        return self._text(None)

    def __repr__(self) -> str:
        return f"── {title(self.source, self.loss_mask, self.origin)}\n{self._text(_SHOWN)}"

    def _text(self, longest: int | None) -> str:
        if not (home := vars(self).get("_home")):
            return str(self.input_ids)
        tokenizer = read_tokenizer(home.origins.folder.url, home.tokenizer)
        return "\n".join(
            (name and f"{name}: ")
            + marked_text(decode(tokenizer, self.input_ids[part], self.loss_mask[part], home.values), longest)
            for name, part in sides(home.values)
        )

    def __len__(self) -> int:
        return len(self.input_ids)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Document)
            and np.array_equal(self.input_ids, other.input_ids)
            and np.array_equal(self.loss_mask, other.loss_mask)
            and (self.label, self.margin) == (other.label, other.margin)
            and np.array_equal(self._values.get(IMAGES, NO_IMAGES), other._values.get(IMAGES, NO_IMAGES))
        )


def values_of(document: Document) -> dict[str, Any]:
    """A document's values in its shard's columns. This is no part of the public interface."""
    home: _Home | None = vars(document).get("_home")
    return home.values if home else {}


class DocumentList(Sequence[Document]):
    """Documents as a lazy sequence. A slice is as lazy as the whole, and iteration reads a shard at a time."""

    def __init__(
        self, dataset: StoredDataset, sources: Sequence[SourceEntry], split: Split, numbers: range | None = None
    ) -> None:
        self._dataset = dataset
        self._sources = sources
        self._split = split
        self._shards = [(source, *numbered) for source in sources for numbered in enumerate(source.shards)]
        self._first = [0, *accumulate(shard.kept(split).documents for _, _, shard in self._shards)]
        self._numbers = range(self._first[-1]) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._split} documents>"

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> "DocumentList": ...
    def __getitem__(self, index: int | slice) -> "Document | DocumentList":
        if isinstance(index, slice):
            return DocumentList(self._dataset, self._sources, self._split, self._numbers[index])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no document {index}: there are {len(self):,}")
        number = self._numbers[index]
        return next(self._read(number, number + 1))

    def __iter__(self) -> Iterator[Document]:
        if self._numbers.step == 1:
            return self._read(self._numbers.start, self._numbers.stop)
        return (self[index] for index in range(len(self)))

    def _read(self, start: int, stop: int) -> Iterator[Document]:
        folder, tokenizer = self._dataset.folder, self._dataset.manifest.tokenizer
        while start < stop:
            place = bisect_right(self._first, start) - 1
            source, index, shard = self._shards[place]
            numbers = kept_documents(folder, shard, self._split)[
                start - self._first[place] : stop - self._first[place]
            ].tolist()
            yield from read_documents(tokenizer, source.name, Unit(shard, origins_of(folder, source, index)), numbers)
            start += len(numbers)


def read_documents(tokenizer: TokenizerEntry, source: str, unit: Unit, numbers: Sequence[int]) -> Iterator[Document]:
    """The documents of a unit that have these rising numbers."""
    if not numbers:
        return
    batch = ShardReader(unit.origins.folder.open(unit.shard)).documents(range(numbers[0], numbers[-1] + 1))
    for number in numbers:
        ids, mask = batch.document(number - numbers[0])
        home = _Home(tokenizer, unit.origins, number, batch.stored_values(number - numbers[0]), unit.shard)
        yield Document(ids.astype(np.int64), mask.copy(), source, home)
