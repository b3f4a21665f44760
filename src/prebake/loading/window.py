"""The rows of one window of one source, in the order in which they were packed."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import identity
from prebake.loading.sources import Source, Unit
from prebake.order.arrays import Ints, offsets_of, ranges, run_of
from prebake.places import Origin
from prebake.recipe.schema import Split
from prebake.store.arranging import Overlong
from prebake.store.block import Block
from prebake.store.folder import Folder
from prebake.store.index import StoredBlock
from prebake.store.packing import Packed, Packer, narrowed, read_table
from prebake.store.shard import ShardReader


class BlockUnits(NamedTuple):
    """The units of a block that have documents in the split."""

    numbers: list[tuple[int, int]]  # each unit's task, and its number in that
    units: list[Unit]
    read: list[Ints]  # each unit's tokens that the pass had read before the run changed
    stored: StoredBlock | None = None
    chosen: Sequence[Ints] = ()  # each unit's documents that a selection leaves, if the run has one

    def opened(self, folder: Folder, split: Split) -> Block:
        return Block(folder, [unit.shard for unit in self.units], split, self.read, self.chosen)


class Window:
    """Blocks that are not stored are packed at once. The others are read from their pages when needed."""

    def __init__(self, source: Source, packer: Packer, blocks: Sequence[BlockUnits]) -> None:
        self.source, self.packer, self.blocks = source, packer, blocks
        self.folder, self.split = source.folder, packer.split
        self.units = [unit for block in blocks for unit in block.units]
        self.shards = [unit.shard for unit in self.units]
        self.checksum = identity.key_of([[unit.shard.content for unit in block.units] for block in blocks])[:16]
        if chosen := [numbers.data for block in blocks for numbers in block.chosen]:  # columns are no part of a shard
            self.checksum = identity.key_of(self.checksum, identity.content_key(chosen))[:16]
        self.counts: Counter[str] = Counter()  # of the blocks that are packed here
        self._packed = [None if block.stored else self._pack(block) for block in blocks]
        pairs = zip(blocks, self._packed, strict=True)
        amounts = [(b.stored.rows, b.stored.tokens, b.stored.documents) if b.stored else p and p[2] for b, p in pairs]
        each = np.array(amounts, np.int64).reshape(-1, 3)
        self.rows, self.total_tokens, self.documents = each.sum(axis=0).tolist()
        self.block_rows, self._first_row = each[:, 0].tolist(), offsets_of(each[:, 0])
        # What turns the number of a segment's shard in its block or page into that in this window.
        self._shift = offsets_of([len(block.units) for block in blocks])[:-1]
        self._shift -= np.array([block.stored.first_shard if block.stored else 0 for block in blocks], np.int64)
        self._asked = 0

    def tokens(self, rows: Ints) -> Ints:
        """For each row its tokens, its trained tokens and its cost."""
        return self._rows[rows, 2:].astype(np.int64)

    def segments(self, rows: Ints) -> tuple[Ints, Ints]:
        """How many segments each row has, and for all of those the columns of store/packing.py."""
        blocks, (firsts, counts) = run_of(self._first_row, rows), self._rows[rows, :2].astype(np.int64).T
        self._asked += len(rows)
        # One rank among many reads only its own rows' segments. With more rows than blocks, reading all is quicker.
        if self._asked > 2 * len(self.blocks):
            table, starts = self._all_segments
            segments = table[ranges(firsts + starts[blocks], counts)].astype(np.int64)
        else:
            wanted = list(zip(blocks.tolist(), firsts.tolist(), (firsts + counts).tolist(), strict=True))
            segments = np.concatenate(self._read("segments", wanted), dtype=np.int64)
        segments[:, 0] += np.repeat(self._shift[blocks], counts)
        return counts, segments

    def trace(self, row: int) -> list[tuple[Origin | None, int]]:
        """For each segment of a row, its origin and its number of tokens."""
        traced: list[tuple[Origin | None, int]] = []
        for shard, start, length, _, depth in self.segments(np.array([row]))[1].tolist():
            document = int(run_of(ShardReader(self.folder.open(self.shards[shard])).offsets(), start))
            length += traced.pop()[1] if depth and not self.packer.settings.share_prefixes else 0  # after its opening
            traced.append((self.units[shard].origins.of(document), length))
        return traced

    def spans(self, rows: Ints) -> dict[tuple[int, int], Ints]:
        """The tokens of each unit that are done with once these rows have been read."""
        taken, spans = np.zeros(self.rows, np.bool_), dict[tuple[int, int], Ints]()
        taken[rows] = True
        for block, (start, stop) in zip(self.blocks, pairwise(self._first_row.tolist()), strict=True):
            if taken[start:stop].any():
                own = self.packer.spans(block.opened(self.folder, self.split), len(block.units), taken[start:stop])
                spans.update(zip(block.numbers, own, strict=True))
        return spans

    def _pack(self, block: BlockUnits) -> tuple[NDArray[Any], NDArray[Any], tuple[int, int, int]]:
        shards = [unit.shard for unit in block.units]
        try:
            rows, segments, counts = self.packer.pack(self.folder, shards, block.read, block.chosen)
        except Overlong as error:
            origin = block.units[shards.index(error.shard)].origins.of(error.document)
            raise error.explained(self.source.name, origin) from None
        self.counts.update(counts)
        return narrowed(rows), narrowed(segments), Packed.amounts(counts)

    @cached_property
    def _rows(self) -> NDArray[Any]:
        firsts = [block.stored.first_row if block.stored else 0 for block in self.blocks]
        counts = np.diff(self._first_row).tolist()
        wanted = [(block, firsts[block], firsts[block] + count) for block, count in enumerate(counts)]
        return np.concatenate(self._read("rows", wanted))

    @cached_property
    def _all_segments(self) -> tuple[NDArray[Any], Ints]:
        """The segments of all blocks, and for each block what turns the number of a segment into its place there."""
        filled = np.flatnonzero(np.diff(self._first_row))
        first, last = (
            self._rows[rows].astype(np.int64) for rows in (self._first_row[filled], self._first_row[filled + 1] - 1)
        )
        stops = last[:, 0] + last[:, 1]
        starts = np.zeros(len(self.blocks), np.int64)
        starts[filled] = offsets_of(stops - first[:, 0])[:-1] - first[:, 0]
        wanted = list(zip(filled.tolist(), first[:, 0].tolist(), stops.tolist(), strict=True))
        return np.concatenate(self._read("segments", wanted)), starts

    def _read(self, table: str, wanted: Sequence[tuple[int, int, int]]) -> list[NDArray[Any]]:
        """Runs of a table, each given as a block, a start and a stop."""
        stored = ((self.blocks[block].stored, start, stop) for block, start, stop in wanted)
        self.folder.prefetch(
            [(block.page, table, start, stop) for block, start, stop in stored if block and start < stop]
        )
        parts = []
        for block, start, stop in wanted:
            if packed := self._packed[block]:
                parts.append((packed[1] if table == "segments" else packed[0])[start:stop])
            elif place := self.blocks[block].stored:
                parts.append(read_table(self.folder, place.page, table, start, stop))
        return parts
