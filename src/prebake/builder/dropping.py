"""Once all shards are built: drop the copies of held-out documents, and drop or count the duplicates."""

from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from prebake import files, messages
from prebake.builder.borrowing import borrowed_entry
from prebake.builder.indexing import indexed
from prebake.builder.plan import BuildSettings
from prebake.builder.progress import say
from prebake.builder.queue import TaskQueue
from prebake.builder.rejects import total
from prebake.builder.screening import announce_test_sets
from prebake.builder.unit import UnitBuilder
from prebake.dedupe.candidates import Piece
from prebake.dedupe.census import count_repeats
from prebake.dedupe.duplicates import drop_duplicates
from prebake.dedupe.held_out import drop_copies, drop_late_held_out, without_copies
from prebake.dedupe.signing import sign_shard
from prebake.errors import DataError
from prebake.recipe.schema import Split
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry
from prebake.store.outline import BORROWED


def settle_drops(entries: list[SourceEntry], unforeseen: Collection[str], queue: TaskQueue) -> list[SourceEntry]:
    """The sources with their final drop lists. Each drop is counted among its source's skips.

    `unforeseen` has the paths of the shards at which a stream stops.
    """
    recipe, screen, folder = queue.builder.settings.recipe, queue.builder.settings.screen, queue.builder.folder

    if screen:  # the shards of the other sources were screened as they were built
        entries = [_screened(entry, queue) if entry.lenders else entry for entry in entries]
    if recipe.dedupe:
        pieces = _pieces(entries, queue)
        threshold = recipe.dedupe_threshold if recipe.dedupe == "near" else None
        shards = [list(entry.shards) for entry in entries]
        train = (piece for piece in pieces if piece.split == "train")
        for piece, shard in zip(train, drop_duplicates(folder, pieces, threshold, queue.on_workers), strict=True):
            shards[piece.source][piece.position] = shard
        entries = [replace(entry, shards=own) for entry, own in zip(entries, shards, strict=True)]
    # Workers have dropped the copies that could be known in advance. Only all shards show the others.
    every = [shard for entry in entries for shard in entry.shards]
    left = iter(drop_copies(folder, drop_late_held_out(folder, every, unforeseen, queue.on_workers), queue.on_workers))
    entries = [replace(entry, shards=list(islice(left, len(entry.shards)))) for entry in entries]
    if not recipe.dedupe:
        counted = zip(entries, count_repeats(folder, entries, queue.on_workers), strict=True)
        entries = [replace(entry, repeats=repeats or UNSET) for entry, repeats in counted]
    dropped = [total(shard.drops.reasons for shard in entry.shards if shard.drops) for entry in entries]
    entries = [replace(entry, skips=entry.skips | own) for entry, own in zip(entries, dropped, strict=True)]
    reasons = total(dropped)
    announce_test_sets(screen, reasons)
    if reasons and not any(map(_has_train_documents, entries)):
        raise DataError(
            f"Every train document is dropped: {messages.by_reason(reasons)}.\n"
            "Check that the test sets and the validation files are not the train files."
        )
    return entries


def borrowed_without_copies(settings: BuildSettings, output: str) -> list[SourceEntry]:
    """For a stream or a follower: the borrowed sources that hold copies of held-out documents, without those."""
    folder, entries = Folder(files.join(output, BORROWED)), []
    held_out = UnitBuilder(settings, output).held_out if settings.held_out.borrowers else np.zeros(0, np.int64)

    def here(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        return threads.map(lambda call: function(folder, *call), calls)

    with ThreadPoolExecutor(16) as threads:
        for source in settings.held_out.borrowers:
            entry = borrowed_entry(source, folder)
            if (shards := list(here(without_copies, ((shard, held_out) for shard in entry.shards)))) != entry.shards:
                entry = indexed(replace(entry, shards=shards), folder, settings.recipe.rows, settings.test_sets, here)
                entries.append(replace(entry, index=None, shards=()))
    return entries


def _has_train_documents(entry: SourceEntry) -> bool:
    return any(shard.kept("train").documents for shard in entry.shards)


def _screened(entry: SourceEntry, queue: TaskQueue) -> SourceEntry:
    return replace(entry, shards=list(queue.results(queue.submit(UnitBuilder.screen, shard) for shard in entry.shards)))


def _pieces(entries: list[SourceEntry], queue: TaskQueue) -> list[Piece]:
    """Each split of each shard, signed, in the order that decides which copy stays."""
    recipe = queue.builder.settings.recipe
    places = [(source, *placed) for source, entry in enumerate(entries) for placed in enumerate(entry.shards)]
    say(f"Looking for duplicates among {sum(shard.kept('train').documents for *_, shard in places):,} documents")
    keys = list(queue.on_workers(sign_shard, ((shard, recipe.dedupe == "near") for *_, shard in places)))
    read = [
        entry.weight != 0 or any(stage.weights.get(entry.name) for stage in recipe.rows.stages) for entry in entries
    ]
    splits: tuple[Split, ...] = ("validation", "train")
    pieces = [
        Piece(source, position, split, shard, key, entries[source].fine_tuning, read[source] or split == "validation")
        for split in splits
        for (source, position, shard), key in zip(places, keys, strict=True)
        if shard.counts(split).documents
    ]
    return sorted(pieces, key=lambda piece: not piece.read)
