"""Write a source's index, with its rows packed at the recipe's row settings."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import astuple, replace

from prebake import identity
from prebake.builder.plan import Plan
from prebake.builder.receipts import Receipts
from prebake.order.reading import validation_sizes
from prebake.order.windows import Passes, Piece, Place, Sizes, block_edges, block_size
from prebake.recipe.schema import SPLITS, RowSettings, Split
from prebake.store.arranging import Overlong
from prebake.store.companion import origins_of
from prebake.store.folder import Folder
from prebake.store.index import Fingerprint, Index, Listing, StoredBlock, TaskEntry, stored_sizes
from prebake.store.manifest import SourceEntry, Totals
from prebake.store.outline import BuiltUnit
from prebake.store.packing import PAGE_BLOCKS, Packer, write_page
from prebake.store.shard import Counts, Shard

OnWorkers = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterator[Any]]  # as `TaskQueue.on_workers`


def index_of(plan: Plan, source: int, results: Sequence[list[BuiltUnit]], receipts: Receipts) -> Index:
    """The tasks of a source that has just been built."""
    entries, shards = [], 0
    own = slice(plan.sources[source].start, plan.sources[source].stop)
    for units, extent in zip(results[own], receipts.extents(plan.tasks[own]), strict=True):
        filled = [n for n, unit in enumerate(units) if unit.has_documents]
        entries.append(TaskEntry(extent, len(units), shards, filled))
        shards += len(filled)
    return Index(plan.listing(source), entries, ())


def indexed(
    entry: SourceEntry, folder: Folder, rows: RowSettings, test_sets: str, on_workers: OnWorkers
) -> SourceEntry:
    """The entry with its index written. Its shards must have their final drop lists."""
    listing = Listing(*map(entry.index.column, Listing._fields))
    index = Index(listing, [replace(task, blocks={}) for task in entry.index.tasks], entry.shards)
    sizes = Sizes(entry.unit_size, block_size(rows.seq_len, rows.shuffle_window, rows.packing), 0, 0)
    totals = {}
    try:
        for split in SPLITS:
            packer = Packer(split, rows, entry.fine_tuning, counts_sharing=split == "train")
            packed = (
                _store_blocks(index, packer, sizes, on_workers)
                if split == "train"
                else _count(index, packer, sizes, on_workers)
            )
            kept = Counts(*map(sum, zip(*(astuple(shard.kept(split)) for shard in entry.shards), strict=True)))
            documents = sum(shard.counts(split).documents for shard in entry.shards)
            totals[split] = Totals(documents, kept, packer.key_with(sizes.block), dict(+packed))
    except Overlong as error:
        origin = origins_of(folder, entry, entry.shards.index(error.shard)).of(error.document)
        raise error.explained(entry.name, origin) from None
    content = identity.key_of(entry.fine_tuning, identity.checksum_of(index.column("contents").data))
    fingerprint = Fingerprint.of(listing, test_sets, content)
    return replace(entry, totals=totals, fingerprint=fingerprint, index=index, index_file=index.write(folder))


def _store_blocks(index: Index, packer: Packer, sizes: Sizes, on_workers: OnWorkers) -> Counter[str]:
    """Have the workers write the pages of the train rows, and note each block's place with its first task."""
    blocks = [(block[0], shards) for block in _blocks(index, sizes) if (shards := _shards(index, block, "train"))]
    pages = [blocks[first : first + PAGE_BLOCKS] for first in range(0, len(blocks), PAGE_BLOCKS)]
    calls = ((packer, [shards for _, shards in page]) for page in pages)
    total: Counter[str] = Counter()
    places: list[StoredBlock]
    for page, (places, counts) in zip(pages, on_workers(write_page, calls), strict=True):
        total.update(counts)
        for (piece, _), place in zip(page, places, strict=True):
            index.tasks[piece.task].blocks[piece.first] = place
    return total


def _blocks(index: Index, sizes: Sizes) -> Iterator[list[Piece]]:
    """The blocks that any pass takes."""
    stored = stored_sizes(index, "train")
    for start, stop in pairwise(block_edges(stored, sizes.block).tolist()):
        tasks = {task: index.tasks[task] for task in range(start, stop) if stored[task]}
        long = {task: entry.units for task, entry in tasks.items() if sizes.is_long(entry.extent)}
        yield [Piece(task) for task in tasks if task not in long]
        for task, units in long.items():
            yield from ([Piece(task, first, first + sizes.block_units)] for first in range(0, units, sizes.block_units))


def _count(index: Index, packer: Packer, sizes: Sizes, on_workers: OnWorkers) -> Counter[str]:
    """The counts of the validation rows. They are few, and so are packed again when they are read."""
    passes = Passes(index, stored_sizes(index, "validation"), validation_sizes(sizes.unit), None)

    def windows() -> Iterator[list[Shard]]:
        place = Place()
        while not place.epoch:
            blocks, place, *_ = passes.window(place, lambda pieces: [len(index.units(piece)) for piece in pieces])
            yield _shards(index, [piece for block in blocks for piece in block], "validation")

    return sum(on_workers(_counts, ((packer, shards) for shards in windows() if shards)), Counter[str]())


def _counts(folder: Folder, packer: Packer, shards: list[Shard]) -> Counter[str]:
    return packer.pack(folder, shards).counts


def _shards(index: Index, pieces: Sequence[Piece], split: Split) -> list[Shard]:
    shards = (index.shards[position] for piece in pieces for position in index.units(piece) if position is not None)
    return [shard for shard in shards if shard.counts(split).documents]
