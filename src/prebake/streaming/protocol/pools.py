"""What a stream's builder and readers agree on. They speak through files in the cache."""

import functools

import msgspec
from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.order import FIRST_POOL_UNITS
from prebake.identity import key_of
from prebake.recipe.schema import RowSettings
from prebake.store.folder import WORK
from prebake.store.manifest import Page
from prebake.store.sealed import read_sealed
from prebake.store.shard import Shard
from prebake.store.tensors import Stored

POOLS = f"{WORK}/pools"
STREAMS = f"{WORK}/streams"
READERS = f"{WORK}/readers"
STATUS = f"{WORK}/stream-status"  # what the builder is waiting for; left behind only if it dies

DEFAULT_WINDOW = 10**9
GROWN = 40  # the number of a pool that is as large as the window, however large that is


class Strand(msgspec.Struct, frozen=True, array_like=True):
    """Sources that share their pools: each weighted source alone, or all sources where there are no weights."""

    sources: tuple[int, ...]
    share: float  # of the shuffle window


class Stream(msgspec.Struct, frozen=True, cache_hash=True):
    """All that decides what the pools hold."""

    inputs: str  # stands for the tasks, their stamps and the tokenizing settings
    settings: RowSettings
    strands: tuple[Strand, ...]
    unit_size: int

    @property
    def key(self) -> str:
        return _key(self)

    def pool_size(self, strand: int, number: int) -> int:
        """How many bytes of input a pool takes. The first pools are small, so that training starts at once."""
        grown = FIRST_POOL_UNITS * self.unit_size << min(number, GROWN)
        return int(self.strands[strand].share * min(grown, self.settings.shuffle_window or DEFAULT_WINDOW))


@functools.lru_cache(maxsize=16)  # every pool's path needs it, and it is slow where there are many strands
def _key(stream: Stream) -> str:
    return key_of(replace(stream, settings=identity.stated_json(stream.settings)))


class WalkPosition(msgspec.Struct, frozen=True, array_like=True):
    """How far a walk has come in a strand's sequence of units."""

    epoch: int = 0
    next_task: int = 0  # in the epoch's order of tasks
    lanes: tuple[tuple[int, ...], ...] = ()  # in turn order: () or a long task's (place in that order, next unit)


class PoolName(msgspec.Struct, frozen=True, array_like=True):
    """Which pool is meant. It says where the pool starts, so it can be built without the pools before it."""

    strand: int
    number: int
    start: WalkPosition

    def path(self, stream: Stream) -> str:
        return f"{POOLS}/{key_of(stream.key, self)}.json"


class PoolEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A pool as the ledger remembers it."""

    rows: int
    documents: int
    tokens: int
    checksum: str  # of its shards
    end: WalkPosition

    def agrees(self, other: "PoolEntry") -> bool:
        """Whether the two describe the same documents."""
        return self == other


class PoolSource(msgspec.Struct, frozen=True):
    """What a pool holds of one source."""

    source: int
    name: str
    shards: list[Shard]
    origins: Stored
    pages: list[Page]
    images: list[Stored] = []

    def files(self) -> list[Stored]:
        return [*(file for shard in self.shards for file in shard.files()), self.origins, *self.pages, *self.images]


class Pool(msgspec.Struct, frozen=True):
    """Units whose rows are shuffled together, as the file that announces them lists them."""

    name: PoolName
    entry: PoolEntry
    sources: list[PoolSource]

    def paths(self) -> list[str]:
        return [stored.path for source in self.sources for stored in source.files()]


def following(name: PoolName, entry: PoolEntry) -> PoolName | None:
    """The next pool, or None after one that held a whole epoch: that one serves all later epochs, shuffled anew."""
    whole = name.start == WalkPosition(name.start.epoch) and entry.end.epoch > name.start.epoch
    return None if whole else PoolName(name.strand, name.number + 1, entry.end)


def read_pool(cache: str, stream: Stream, name: PoolName, folders: tuple[str, ...] = ("",)) -> Pool | None:
    """The pool, if it is built and none of its files in these folders has been evicted."""
    if not (pool := read_sealed(files.join(cache, name.path(stream)), Pool)):
        return None
    needed = (path for path in pool.paths() if path.startswith(folders))
    return pool if all(files.exists(files.join(cache, path)) for path in needed) else None
