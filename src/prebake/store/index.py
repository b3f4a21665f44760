"""A source's index: its tasks, the shards that they became, and where the packing of each block lies.

It is one file that is read in parts, so that opening a dataset costs little however large that is.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake.identity import checksum_of, key_of, number_of
from prebake.order.arrays import Ints, offsets_of
from prebake.order.windows import Piece
from prebake.store.folder import INDEX, Folder
from prebake.store.shard import Shard
from prebake.store.tensors import Stored, TensorFile, serialize

T = TypeVar("T")

SPLIT_BITS = {"train": 1, "validation": 2}
_READ_WHOLE = 2**17  # bytes; a larger list is read where it is needed
_ITEMS_AT_ONCE = 4096


class StoredBlock(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where the rows of a block lie in a page."""

    key: str  # a hash of its shards' contents
    page: Stored
    first_row: int
    first_shard: int
    rows: int
    tokens: int  # each counted once, also where rows overlap
    documents: int


class TaskEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    extent: int  # about how many bytes of records it holds
    units: int
    first_shard: int  # among the source's
    filled: list[int]  # the numbers of the units that have documents, whose shards follow one another
    blocks: dict[int, StoredBlock] = {}  # by their first unit


class Listing(NamedTuple):
    """What is known of each task of a source before it is built."""

    sizes: Ints  # stored bytes
    splits: NDArray[np.uint8]  # the `SPLIT_BITS` of those that it may hold documents of
    keys: Ints  # a hash of the names and sizes of each task's files, and of how they are tokenized


class Fingerprint(msgspec.Struct, frozen=True, array_like=True):
    """What a saved state holds of a source, in order to notice any change."""

    shape: str = ""  # the sizes of its tasks, on which the order depends
    plan: str = ""  # the keys of its tasks, and the test sets
    content: str = ""  # all that would be trained; unknown until the whole source is built

    @classmethod
    def of(cls, listing: Listing, test_sets: str, content: str = "") -> "Fingerprint":
        sizes, splits, keys = (checksum_of(np.ascontiguousarray(column).data) for column in listing)
        return cls(sizes + splits, key_of(keys, test_sets), content)


class Index:
    """An index in memory, as a build makes it."""

    def __init__(self, listing: Listing, tasks: Sequence[TaskEntry], shards: Sequence[Shard]) -> None:
        self._listing, self.tasks, self.shards = listing, tasks, shards

    def column(self, name: str) -> Any:
        """A field of the `Listing`, or "contents": for each task, a hash of its documents."""
        if name != "contents":
            return getattr(self._listing, name)
        own = (self.shards[task.first_shard : task.first_shard + len(task.filled)] for task in self.tasks)
        pairs = zip(self.tasks, own, strict=True)
        return np.array([content_of(task.filled, shards) for task, shards in pairs], np.int64)

    def extents(self, tasks: Sequence[int]) -> list[int]:
        return [self.tasks[task].extent for task in tasks]

    def units(self, piece: Piece) -> list[int | None]:
        """For each unit of a piece, the position of its shard, or None if it has no documents."""
        task = self.tasks[piece.task]
        numbers = range(task.units)[piece.first : piece.stop]
        before = bisect_left(task.filled, piece.first)
        filled = enumerate(task.filled[before : before + len(numbers)], task.first_shard + before)
        return list(map({number: position for position, number in filled}.get, numbers))

    def write(self, folder: Folder) -> Stored:
        tensors = {name: self.column(name) for name in (*Listing._fields, "contents")}
        tensors["tasks"], tensors["tasks_offsets"] = end_to_end(self.tasks)
        tensors["shards"], tensors["shards_offsets"] = end_to_end(self.shards)
        return folder.store(INDEX, serialize(tensors, {}))


class StoredIndex(Index):
    """An index in a file. Nothing is read until it is needed."""

    def __init__(self, folder: Folder, stored: Stored) -> None:
        self._folder, self._stored = folder, stored
        self.tasks, self.shards = _List(folder, stored, "tasks", TaskEntry), _List(folder, stored, "shards", Shard)

    def column(self, name: str) -> Any:
        return self._folder.open(self._stored).read(name)


def joined_indexes(indexes: Sequence[Index]) -> Index:
    """The tasks of several sources, as those of one."""
    listing = Listing(*(np.concatenate([index.column(name) for index in indexes]) for name in Listing._fields))
    firsts = offsets_of([len(index.shards) for index in indexes]).tolist()
    pairs = zip(indexes, firsts, strict=False)
    tasks = [
        msgspec.structs.replace(task, first_shard=first + task.first_shard, blocks={})
        for index, first in pairs
        for task in index.tasks
    ]
    return Index(listing, tasks, ())


class HasColumns(Protocol):
    def column(self, name: str) -> Any: ...


def splits_of(train: float | None, validation: float) -> int:
    """The `SPLIT_BITS` of a source that trains on, and holds out, these shares."""
    return SPLIT_BITS["train"] * (train != 0 and validation < 1) + SPLIT_BITS["validation"] * bool(validation)


def stored_sizes(index: HasColumns, split: str) -> Ints:
    """The stored bytes of each task, or 0 for one that holds nothing of this split."""
    sizes: Ints = index.column("sizes") * (index.column("splits") & SPLIT_BITS[split] > 0)
    return sizes


def content_of(numbers: Sequence[int], shards: Sequence[Shard]) -> int:
    return number_of(numbers, [shard.content for shard in shards])


def end_to_end(values: Iterable[Any]) -> tuple[NDArray[np.uint8], Ints]:
    """Two tensors from which any of these values can be read alone: their JSON, and where each begins in that."""
    encoded = list(map(msgspec.json.encode, values))
    return np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded)))


def read_values(file: TensorFile, name: str, offsets: Ints, kind: type[T]) -> list[T]:
    """The values between some of the offsets that `end_to_end` gave."""
    data, decode = file.read(name, int(offsets[0]), int(offsets[-1])).data, msgspec.json.Decoder(kind).decode
    return [decode(data[start:stop]) for start, stop in pairwise((offsets - offsets[0]).tolist())]


class _List(Sequence[T], Generic[T]):
    """A list that `end_to_end` has stored. It reads the values that are asked for."""

    def __init__(self, folder: Folder, stored: Stored, name: str, kind: type[T]) -> None:
        self._folder, self._stored, self._name, self._kind = folder, stored, name, kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _List, (self._folder, self._stored, self._name, self._kind)

    def __len__(self) -> int:
        return int(self._folder.open(self._stored).tensors[f"{self._name}_offsets"].shape[0]) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if self._stored.size <= _READ_WHOLE:
            return self._whole[index]
        if isinstance(wanted := range(len(self))[index], int):
            return self._read(wanted, wanted + 1)[0]
        return self._read(wanted.start, wanted.stop) if wanted.step == 1 and wanted else [self[n] for n in wanted]

    def __iter__(self) -> Iterator[T]:
        return (item for start in range(0, len(self), _ITEMS_AT_ONCE) for item in self[start : start + _ITEMS_AT_ONCE])

    @cached_property
    def _whole(self) -> list[T]:
        return self._read(0, len(self))

    def _read(self, start: int, stop: int) -> list[T]:
        file = self._folder.open(self._stored)
        return read_values(file, self._name, file.read(f"{self._name}_offsets", start, stop + 1), self._kind)
