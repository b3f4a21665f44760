"""What a stream's order needs of whoever makes its pools: its own builder, or a follower of another's build."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from prebake.errors import MissingFile
from prebake.recipe.schema import Recipe
from prebake.store.folder import Folder
from prebake.streaming.protocol.pools import Pool, PoolName, Stream


class PoolClient(Protocol):
    """Gets the pools for one process."""

    pid: int

    def fetch(self, name: PoolName, others: tuple[PoolName, ...] = ()) -> Pool:
        """A pool, once it is built. `others` are about to be fetched too."""

    def hold(self, name: PoolName) -> None:
        """Say that this pool is being read, so that it is kept and the next one built."""


class PoolSupply(Protocol):
    """It is pickled along with the rows."""

    cache: str  # the folder for the pools' own files and their ledger
    recipe: Recipe
    fingerprint: str
    source_fingerprints: list[str]  # those of streams of each source alone
    kinds: list[tuple[str, bool]]  # of each source, with whether it is for fine-tuning
    sizes: list[int]  # the stored bytes of each source

    def fingerprint_of(self, sources: Sequence[int]) -> str | None:
        """The fingerprint of a stream of these sources alone, or None if it cannot be told."""

    def folder(self) -> Folder:
        """Opens the files that pools list. Each call gives one that remembers no header."""

    def client(self, stream: Stream) -> PoolClient:
        """A client for the calling process."""

    def can_rebuild(self, error: MissingFile, stream: Stream, pools: Iterable[PoolName]) -> bool:
        """Whether a file that failed while these pools were read may be removed, and comes back with its pool."""
