"""From the address of a build to its rows."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import msgspec

from prebake import files, identity
from prebake.errors import DamagedFile, MissingFile, UsageError
from prebake.loading.order import RowOrder
from prebake.recipe.schema import Recipe, RowSettings, Split
from prebake.recipe.values import with_row_settings
from prebake.store.cache import ChunkCache, machine_cache
from prebake.store.folder import Folder
from prebake.streaming.follower.build import FollowedBuild
from prebake.streaming.follower.client import FollowerClient
from prebake.streaming.follower.folder import OWN_FOLDERS, FollowedFolder
from prebake.streaming.follower.held_out import followed_held_out
from prebake.streaming.protocol.packing import PoolPacker
from prebake.streaming.protocol.pools import PoolName, Stream, read_pool
from prebake.streaming.reader.order import StreamOrder
from prebake.streaming.reader.start import check_split, refuse_borrowing, stream_of


def start_following(
    url: str, split: Split, cache: str | None, limit: int | None, timeout: float, changes: Mapping[str, Any]
) -> RowOrder:
    # Mistakes are refused before the wait, which may be long.
    check_split(split)
    if not isinstance(timeout, Real) or not timeout > 0:
        raise UsageError(f"timeout cannot be {timeout!r}. Give a number of seconds above 0.")
    if cache and files.is_remote(cache):
        raise UsageError(f"A follower's cache must be a folder on a mounted disk, not {files.display(cache)}.")
    with_row_settings(RowSettings(packing="concat", seq_len=2**30), changes)

    chunks = ChunkCache(cache, limit) if files.is_remote(url) else None
    build = FollowedBuild(Folder(url, chunks), timeout)
    supply = FollowedSupply(build, cache or machine_cache(), changes)
    refuse_borrowing(supply.recipe)
    held_out = partial(followed_held_out, build, supply.folder(), supply.recipe)
    if split == "validation":
        return held_out(supply.recipe.rows.num_rows)
    tokenizer = build.outline.tokenizer.used_by(build.outline.recipe)
    return StreamOrder(supply, stream_of(supply.recipe, build.key), tokenizer, partial(held_out, None))


class FollowedSupply:
    """Pools from another's build. The machine's cache keeps their packing, and nothing is written anywhere else."""

    def __init__(self, build: FollowedBuild, machine_folder: str, changes: Mapping[str, Any]) -> None:
        outline, url = build.outline, build.folder.url
        self.cache = files.join(machine_folder, "followed", identity.key_of(files.redact(url), build.key))
        try:
            recipe = msgspec.convert({key: value for key, value in outline.recipe.items() if key != "keys"}, Recipe)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"Another release of prebake builds {files.display(url)}: {error}.\nInstall the same on every machine."
            ) from None
        self.recipe = msgspec.structs.replace(recipe, rows=with_row_settings(recipe.rows, changes))
        self.fingerprint, self.kinds = outline.fingerprint, outline.kinds
        self.source_fingerprints = outline.source_fingerprints
        sizes: Counter[int] = Counter()
        for task in outline.tasks:
            sizes[task.source] += task.size
        self.sizes = [sizes[number] for number in range(len(recipe.sources))]
        self._build = build

    def fingerprint_of(self, sources: Sequence[int]) -> None:
        """A follower does not know the input files."""

    def folder(self) -> FollowedFolder:
        return FollowedFolder(copy.copy(self._build.folder), Folder(self.cache))

    def client(self, stream: Stream) -> FollowerClient:
        packer = PoolPacker(self.folder(), self.cache, self.recipe, [fine_tuning for _, fine_tuning in self.kinds])
        return FollowerClient(self._build, self.folder(), stream, packer)

    def can_rebuild(self, error: MissingFile, stream: Stream, pools: Iterable[PoolName]) -> bool:
        if isinstance(error, DamagedFile):
            return error.url.startswith(files.join(self.cache, ""))
        return not all(read_pool(self.cache, stream, name, OWN_FOLDERS) for name in pools)
