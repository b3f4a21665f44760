"""Packs a block into the tables of its rows. They are stored, so that reading repacks nothing.

A page is the file for some blocks:

    rows      [rows, 5]       first segment, segments, tokens, trained tokens, cost
    segments  [segments, 5]   shard (among the page's), first token in it, tokens, leading tokens that have no label,
                              and depth: how many tokens of the sequence before it in the row it goes on from
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from prebake import files, identity, images
from prebake.documents import LABEL, SHARED_TOKENS
from prebake.errors import StorageError
from prebake.order.arrays import Ints, offsets_of
from prebake.order.balance import cost_of
from prebake.recipe.schema import RowSettings, Split
from prebake.store.arranging import Arranged, arrange
from prebake.store.block import Block
from prebake.store.folder import LAYOUTS, Folder
from prebake.store.index import StoredBlock
from prebake.store.shard import Shard
from prebake.store.tensors import Stored, serialize

TABLE_WIDTH = 5
PAGE_BLOCKS = 64


class Packed(NamedTuple):
    """The two tables of some blocks, and their counts."""

    rows: Ints
    segments: Ints
    counts: Counter[str]

    @staticmethod
    def amounts(counts: Mapping[str, int]) -> tuple[int, int, int]:
        """The rows, the documents' tokens, each counted once whether rows repeat or share it, and the documents."""
        return (
            counts["rows"],
            counts["tokens"] - counts["overlap_tokens"] + counts["shared_tokens"],
            counts["documents"],
        )


def joined(blocks: Sequence[Packed], shards: Sequence[int]) -> Packed:
    """Blocks of so many shards each, one after another."""
    none, counts = np.empty((0, TABLE_WIDTH), np.int64), Counter[str]()
    first_segments, first_shards = offsets_of([len(block.segments) for block in blocks]), offsets_of(shards)
    rows = [block.rows + np.array([first, 0, 0, 0, 0]) for block, first in zip(blocks, first_segments, strict=False)]
    segments = [
        block.segments + np.array([first, 0, 0, 0, 0]) for block, first in zip(blocks, first_shards, strict=False)
    ]
    for block in blocks:
        counts.update(block.counts)
    return Packed(np.concatenate([none, *rows]), np.concatenate([none, *segments]), counts)


def is_worth_sharing(shareable: int, tokens: int) -> bool:
    """Whether `share_prefixes` would save enough of some rows' tokens to tell the user: a fifth."""
    return 5 * shareable >= tokens > 0


def sharing_advice(shareable: int, tokens: int) -> str:
    return f"share_prefixes would save {shareable:,} tokens ({shareable / tokens:.0%}), for the same gradient"


class Packer(NamedTuple):
    """How the blocks of one source are packed. With a `shuffle` key, `concat` gives its documents other neighbours."""

    split: Split
    settings: RowSettings
    fine_tuning: bool
    shuffle: tuple[int | str, ...] = ()
    counts_sharing: bool = False  # whether to count what `share_prefixes` would save, which takes a second packing

    @property
    def key(self) -> str:
        own = self.settings
        layout = own.seq_len, own.packing, own.stride or own.seq_len, own.attend_across
        return identity.key_of(self.split, layout, self._overlong, self.shuffle, *["shared"] * own.share_prefixes)

    def key_with(self, block_size: int) -> str:
        """A hash of how a whole source is packed. Validation rows are packed by window, whatever the block size."""
        return f"{self.key}-{block_size}" if self.split == "train" else self.key

    def pack(
        self, folder: Folder, shards: Sequence[Shard], read: Sequence[Ints] = (), chosen: Sequence[Ints] = ()
    ) -> Packed:
        """The rows of each shard's `chosen` documents, without its spans that have been `read`."""
        block, settings = Block(folder, shards, self.split, read, chosen), self.settings
        kept, (row, document, start, length, overlap), depth, shared = self._arrange(block)
        opens_row = np.diff(row, prepend=-1) > 0
        # A token has no label where nothing that it may attend to comes before it, or where an earlier row trained it.
        unlabelled = np.maximum(overlap, opens_row if settings.attend_across else 1)
        trained = block.trained(document, start + unlabelled, start + length)
        # The vision tower works on the tokens of images too.
        cost = cost_of(length, depth) + block.image_tokens(document, start, length)
        firsts = np.flatnonzero(opens_row)
        sums = [np.bincount(row, each, len(firsts)).astype(np.int64) for each in (None, length, trained, cost)]
        segments = np.stack((block.shard[document], block.start[document] + start, length, unlabelled, depth), axis=1)
        lost = block.length - kept
        cut, dropped = (lost > 0) & (kept > 0), (lost > 0) & (kept == 0)
        whole = np.count_nonzero(np.bincount(document[length + shared == kept[document]]))
        counts = {
            "rows": len(firsts),
            "documents": np.count_nonzero(kept),
            "tokens": length.sum(),
            "trained_tokens": trained.sum(),
            "overlap_tokens": overlap.sum(),
            "shared_tokens": shared.sum(),
            "lost_trained_tokens": self._lost_trained_tokens(block, kept),
            "cut_documents": cut.sum(),
            "cut_tokens": lost[cut].sum(),
            "dropped_documents": dropped.sum(),
            "dropped_tokens": lost[dropped].sum(),
            "split_documents": np.count_nonzero(kept) - whole,
        }
        if self.counts_sharing and self.fine_tuning and not (settings.share_prefixes or len(block.images)):
            counts["shareable_tokens"] = self._shareable_tokens(block)
        if len(block.images):
            packed = images.lengths(block.images_in(document, start, length))
            counts |= {"images": len(packed), "image_tokens": packed.sum()}
        if block.columns:
            counts |= {"split_documents": 0, "judged_rows": len(firsts)}
            if settings.overlong == "cut":  # a pair whose prompt alone fills the row is not called equal
                alike = np.flatnonzero(dropped & (block.columns.get(SHARED_TOKENS, 0) >= settings.seq_len))
                counts["equal_pairs"] = np.count_nonzero(block.trained(alike, 1, settings.seq_len))
        return Packed(
            np.stack((firsts, *sums), axis=1), segments, Counter({name: int(n) for name, n in counts.items()})
        )

    def spans(self, block: Block, shards: int, taken: NDArray[np.bool_]) -> list[Ints]:
        """For each of a block's shards, the tokens that are done with once the `taken` rows have been read."""
        kept, segments, _, shared = self._arrange(block)
        (_, document, start, length, overlap), shared = segments.take(taken[segments.row]), shared[taken[segments.row]]
        # A document that was read up to its cut is done with: in longer rows its end would come without its prompt.
        is_done = (start + length == kept[document]) & (self._overlong != "slide") | bool(block.columns)
        stop = np.where(is_done, block.length[document], start + length)
        spans = block.start[document, None] + np.stack((start + overlap - shared * (overlap == 0), stop), axis=1)
        return [spans[block.shard[document] == shard] for shard in range(shards)]

    @property
    def _overlong(self) -> str:
        """A document that is not for fine-tuning always goes on in the next row."""
        return self.settings.cutting if self.fine_tuning else "split"

    def _arrange(self, block: Block) -> Arranged:
        return arrange(block, self.settings, self._overlong, self.shuffle)

    def _shareable_tokens(self, block: Block) -> int:
        """How many tokens `share_prefixes` would save, or 0 if that cannot be told without reading them."""
        if LABEL in block.columns or self.settings.packing == "concat" or not block.beginnings(False):
            return 0
        settings = replace(self.settings, packing="best_fit", share_prefixes=True)
        return int(arrange(block, settings, self._overlong).shared.sum())

    def _lost_trained_tokens(self, block: Block, kept: Ints) -> int:
        lost = np.flatnonzero(kept < block.length)
        return int(block.trained(lost, kept[lost], block.length[lost]).sum())


def block_key(shards: Sequence[Shard]) -> str:
    return identity.key_of([shard.content for shard in shards])[:16]


def write_page(
    folder: Folder, packer: Packer, blocks: Sequence[Sequence[Shard]]
) -> tuple[list[StoredBlock], Counter[str]]:
    """Pack these blocks into a page, unless a sound one is there already. Gives their places, and their counts."""
    keys = list(map(block_key, blocks))
    path = f"{LAYOUTS}/{identity.key_of(packer.key, keys)}.rows"
    found: tuple[Stored, list[dict[str, int]]] | None = None
    if present := files.exists(folder.join(path)):
        with suppress(FileNotFoundError, StorageError):
            file = folder.open_path(path)
            file.verify()
            found = Stored(path, file.size, file.checksum), file.metadata["blocks"]
    if found is None:
        packed = [packer.pack(folder, shards) for shards in blocks]
        whole, each = joined(packed, list(map(len, blocks))), [dict(+block.counts) for block in packed]
        tensors = {"rows": narrowed(whole.rows), "segments": narrowed(whole.segments)}
        found = serialize(tensors, {"blocks": each}).write(folder.url, path, replace=present), each

    places, total, shards = [], Counter[str](), 0
    for key, block, counts in zip(keys, blocks, map(Counter[str], found[1]), strict=True):
        places.append(StoredBlock(key, found[0], total["rows"], shards, *Packed.amounts(counts)))
        total.update(counts)
        shards += len(block)
    return places, total


def read_table(folder: Folder, page: Stored, table: str, start: int, stop: int) -> NDArray[Any]:
    """Some lines of one of a page's tables. A column that the page lacks is 0."""
    lines = folder.open(page).read(table, start, stop)
    return lines if lines.shape[1] == TABLE_WIDTH else np.column_stack((lines, np.zeros_like(lines[:, 0])))


def narrowed(table: Ints) -> Any:
    return table.astype(np.uint32) if table.max(initial=0) < 2**32 else table
