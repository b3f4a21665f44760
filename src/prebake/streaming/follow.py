"""The rows of another machine's build. It only reads files by name, so a web server will do."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

import msgspec
import numpy as np

from prebake import files
from prebake.builder.once import Heartbeat, read_heartbeat
from prebake.builder.schedule import first_pass, owners
from prebake.errors import DamagedFile, DataError, MissingFile, PrebakeError, UsageError
from prebake.loading.order import Order, checked_split
from prebake.loading.sources import Units
from prebake.messages import BAD_RECORD
from prebake.order.arrays import Ints
from prebake.order.windows import Piece, block_size
from prebake.recipe.schema import Recipe, RowSettings, Split
from prebake.recipe.values import with_row_settings
from prebake.runtime.rank import is_first_rank
from prebake.store.cache import ChunkCache, machine_cache
from prebake.store.folder import MANIFEST, Folder
from prebake.store.index import stored_sizes
from prebake.store.outline import Outline, Receipt, read_outline, read_units
from prebake.store.shard import ShardReader
from prebake.store.unfinished import Started, build_name, has_begun, read_started
from prebake.streaming.growing import GrowingSource
from prebake.streaming.start import data_of, growing_order, refuse_unstreamable

T = TypeVar("T")

RESTART_SECONDS = 30.0  # a failure that was there before a wait began may be that of a run which is being repeated
_REQUESTS = 16  # at once
_WARN_SECONDS = 30.0


def start_following(
    url: str, split: Split, cache: str | None, limit: int | None, timeout: float, changes: Mapping[str, Any]
) -> Order:
    # Mistakes are refused before the wait, which may be long.
    checked_split(split)
    if not isinstance(timeout, Real) or not timeout > 0:
        raise UsageError(f"timeout cannot be {timeout!r}. Give a number of seconds above 0.")
    if cache and files.is_remote(cache):
        raise UsageError(f"A follower's cache must be a folder on a mounted disk, not {files.display(cache)}.")
    concat = changes.get("stride") or changes.get("attend_across")  # the recipe is not known yet: assume one that suits
    with_row_settings(RowSettings(packing="concat" if concat else "best_fit", seq_len=2**30), changes)

    build = FollowedBuild(Folder(url, ChunkCache(cache, limit) if files.is_remote(url) else None), timeout)
    outline = build.outline
    try:
        recipe = msgspec.convert({key: value for key, value in outline.recipe.items() if key != "keys"}, Recipe)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"Another release of prebake builds {files.display(url)}: {error}.\nInstall the same on every machine."
        ) from None
    recipe = msgspec.structs.replace(recipe, rows=with_row_settings(recipe.rows, changes))
    refuse_unstreamable(recipe)
    notes = files.join(cache or machine_cache(), "followed", build.version)
    sources = [FollowedSource(build.folder, outline, each, build.version, recipe, notes) for each in outline.sources]
    for source in sources:
        source.build = build
    return growing_order(data_of(build.folder, outline, recipe, sources, ChunkCache(cache, limit)), recipe, split)


class NotBuilt(Exception):
    """A task that is needed has no usable receipt yet. Without a task, the build has not begun."""

    def __init__(self, task: int | None = None) -> None:
        self.task = task


class FollowedBuild:
    """The build in a folder. Making one waits until it has begun. It may be silent for `timeout` seconds."""

    outline: Outline

    def __init__(self, folder: Folder, timeout: float) -> None:
        self.folder, self._timeout = folder, timeout
        self._started: Started | None = None
        self._owners: list[int] = []
        self._awaited = build_name()  # until that build has begun, all that the folder holds is an earlier one's
        self.version = self.wait_for(self._begun)

    def wait_for(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` while it raises NotBuilt and whoever has to build that task is alive."""
        began = changed = time.monotonic()
        seen: tuple[int | None, Heartbeat | None] | None = None
        first, warned = None, not is_first_rank()
        while True:
            self.refresh()
            try:
                return attempt()
            except NotBuilt as missing:
                task = missing.task
            part = self._owners[task] if task is not None and self._owners else 0
            heartbeat, now = read_heartbeat(self.folder.url, part), time.monotonic()
            if seen is None:
                first = heartbeat
            if seen != (task, heartbeat):
                seen, changed = (task, heartbeat), now
            elif heartbeat and heartbeat.failure:  # seen twice: the task may have been finished just before it
                patience = self._timeout if self._awaited else min(RESTART_SECONDS, self._timeout)
                if heartbeat != first or now - changed > patience:
                    error = heartbeat.failure.error()
                    raise type(error)(f"{self._describe(part).capitalize()} in {self._place} has failed:\n{error}")
            elif now - changed > self._timeout:
                raise self._silent(part, heartbeat)
            if not warned and now - began > _WARN_SECONDS:
                warned = True
                logging.getLogger("prebake").warning(f"Still waiting for {self._describe(part)} in {self._place}.")
            time.sleep(min(2.0, (0.2 if self.folder.remote else 0.05) + (now - began) / 20))

    def refresh(self) -> None:
        """Take up a run that has replaced the first, as long as it builds the same data."""
        if self._awaited and not has_begun(self.folder.url, self._awaited):
            return
        self._awaited = ""
        started = read_started(self.folder.url)
        if not started or started == self._started or not (outline := read_outline(self.folder, started.outline)):
            return
        if self._started and _plan_of(outline) != _plan_of(self.outline):
            raise DataError(
                f"{self._place} is now prepared from other files or settings than when this process began to follow "
                "it.\nStart all ranks anew. Give each version of the data that is followed a folder of its own."
            )
        sizes = [size for source in outline.sources for size in source.sizes]
        self._owners = owners(sizes, started.parts) if started.parts > 1 else []
        self.outline, self._started = outline, started

    @property
    def _place(self) -> str:
        return files.display(self.folder.url)

    def _begun(self) -> str:
        finished = not (self._started or self._awaited) and files.exists(self.folder.join(MANIFEST))
        if finished and not read_heartbeat(self.folder.url, 0):
            self.refresh()  # a small build may have begun and ended just now
            if not self._started:
                raise UsageError(
                    f"{self._place} cannot be followed: an earlier release prepared it, or it was copied without its "
                    ".prebake folder.\nRead it with prebake.open, or run prebake prepare there again."
                )
        if not self._started:
            raise NotBuilt
        return self._started.outline

    def _describe(self, part: int) -> str:
        return f"part {part}/{self._started.parts} of the build" if self._started and self._owners else "the build"

    def _silent(self, part: int, heartbeat: Heartbeat | None) -> PrebakeError:
        subject = f"{self._describe(part).capitalize()} in {self._place}"
        if self._awaited:
            return PrebakeError(
                f"{subject} that PREBAKE_BUILD names has not begun in {self._timeout:g} seconds.\n"
                "Give its prebake prepare the same PREBAKE_BUILD, or pass a longer timeout. Without that variable, a "
                "follower takes whichever build is there."
            )
        if heartbeat:
            return PrebakeError(
                f"{subject} has given no sign of life for {self._timeout:g} seconds, so it has died.\n"
                "Run its prebake prepare again, which goes on where it stopped, and resume."
            )
        return PrebakeError(
            f"{subject} is not running, and has not begun in {self._timeout:g} seconds.\n"
            "Check the path, and start its prebake prepare. If that waits in a queue, pass a longer timeout."
        )


class FollowedSource(GrowingSource):
    """Waits for the receipts that it needs. Nothing is written to the build's folder."""

    build: FollowedBuild

    def extents(self, tasks: Sequence[int]) -> list[int]:
        unknown = [Piece(task, 0, 1) for task in tasks if task not in self._extents]
        if unknown and self.folder.remote:  # a window asks for one block at a time, and each would cost a round trip
            following = self._coming[np.flatnonzero(self._coming == unknown[0].task)[0] :][: 2 * _REQUESTS].tolist()
            self._look_up([Piece(task, 0, 1) for task in following if task not in self._extents])
        self._wait([piece for piece in unknown if piece.task not in self._extents])
        return [self._extents[task] for task in tasks]

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        return list(map(self.of_built, pieces, (receipt.units for receipt in self._wait(pieces))))

    @cached_property
    def _extents(self) -> dict[int, int]:
        return {}

    @cached_property
    def _coming(self) -> Ints:
        """The tasks, as the first pass is likely to ask for them."""
        rows = self.recipe.rows
        key = (rows.seed, self.base) if rows.shuffle else None
        stored = stored_sizes(self, "train")
        return np.append(
            first_pass(stored, block_size(rows.seq_len, rows.shuffle_window, rows.packing), key), np.where(stored == 0)
        )

    def _look_up(self, pieces: Sequence[Piece]) -> dict[Piece, Receipt | None]:
        with ThreadPoolExecutor(_REQUESTS) as threads:
            found = dict(zip(pieces, (threads.map if self.folder.remote else map)(self._usable, pieces), strict=True))
        self._extents.update((piece.task, receipt.extent) for piece, receipt in found.items() if receipt)
        return found

    def _wait(self, pieces: Sequence[Piece]) -> list[Receipt]:
        found: dict[Piece, Receipt | None] = dict.fromkeys(pieces)

        def attempt() -> list[Receipt]:
            missing = [piece for piece, receipt in found.items() if not receipt]
            found.update(self._look_up(missing))
            if late := next((piece for piece in missing if not found[piece]), None):
                raise NotBuilt(self.outline.first_task + late.task)
            return [receipt for piece in pieces if (receipt := found[piece])]

        return self.build.wait_for(attempt) if pieces else []

    def _usable(self, piece: Piece) -> Receipt | None:
        """The receipt of a piece, unless that must be built again. This also fetches what packing reads."""
        latest = next(source for source in self.build.outline.sources if source.name == self.base)
        if not (receipt := read_units(self.folder, latest.receipts[piece.task], piece.first, piece.stop)):
            return None
        try:
            for unit in receipt.units:
                if unit.shard.train.documents or unit.shard.validation.documents:
                    ShardReader(self.folder.open(unit.shard)).offsets()
        except DamagedFile:
            raise
        except MissingFile:
            return None
        stops = self.build.outline.recipe["on_error"] == "stop"
        return (
            None if any(unit.disagreed or (stops and BAD_RECORD in unit.skips) for unit in receipt.units) else receipt
        )


def _plan_of(outline: Outline) -> Any:
    return outline.test_sets, [(source.name, source.keys) for source in outline.sources]
