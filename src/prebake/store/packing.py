"""Packs one block into rows: decides how much of each document is kept, arranges that, and counts the result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import identity, images
from prebake.documents import CHOSEN_TOKENS, SHARED_TOKENS
from prebake.errors import DataError, UsageError
from prebake.order import packing
from prebake.order.arrays import Ints, offsets_of
from prebake.order.permutation import Permutation
from prebake.places import Origin
from prebake.recipe.schema import RowSettings, Split
from prebake.store.block import Block
from prebake.store.folder import Folder
from prebake.store.shard import Shard


class Overlong(DataError):
    """A document does not fit a row under `overlong: error`. Whoever knows its origin explains it."""

    def __init__(self, shard: Shard, document: int, length: int, seq_len: int) -> None:
        super().__init__(shard, document, length, seq_len)
        self.shard, self.document = shard, document

    def explained(self, source: str, origin: Origin | None) -> DataError:
        return DataError(
            f'Source "{source}": {f"{origin}: " if origin else ""}A fine-tuning document has {self.args[2]:,} tokens, '
            f"and a row holds {self.args[3]:,}.\n"
            "Raise seq_len, or set overlong to cut or drop. Either tokenizes nothing again."
        )


class Packed(NamedTuple):
    """The tables that pages.py describes, and their counts."""

    rows: Ints
    segments: Ints
    counts: Counter[str]

    @staticmethod
    def amounts(counts: Mapping[str, int]) -> tuple[int, int, int]:
        """The rows, the tokens without any overlap, and the documents."""
        return counts["rows"], counts["tokens"] - counts["overlap_tokens"], counts["documents"]


def joined(blocks: Sequence[Packed], shards: Sequence[int]) -> Packed:
    """Blocks of so many shards each, one after another."""
    none, counts = np.empty((0, 4), np.int64), Counter[str]()
    first_segments, first_shards = offsets_of([len(block.segments) for block in blocks]), offsets_of(shards)
    rows = [block.rows + np.array([first, 0, 0, 0]) for block, first in zip(blocks, first_segments, strict=False)]
    segments = [block.segments + np.array([first, 0, 0, 0]) for block, first in zip(blocks, first_shards, strict=False)]
    for block in blocks:
        counts.update(block.counts)
    return Packed(np.concatenate([none, *rows]), np.concatenate([none, *segments]), counts)


class Packer(NamedTuple):
    """How the blocks of one source are packed. With a `shuffle` key, `concat` gives its documents other neighbours."""

    split: Split
    settings: RowSettings
    fine_tuning: bool
    shuffle: tuple[int | str, ...] = ()

    @property
    def key(self) -> str:
        own = self.settings
        layout = own.seq_len, own.packing, own.stride or own.seq_len, own.attend_across
        return identity.key_of(self.split, layout, self._overlong, self.shuffle)

    def key_with(self, block_size: int) -> str:
        """Stands for the packing of a whole source. Validation rows are packed by window."""
        return f"{self.key}-{block_size}" if self.split == "train" else self.key

    def pack(self, folder: Folder, shards: Sequence[Shard], read: Sequence[Ints] = ()) -> Packed:
        """The rows of a block, without the spans of each shard that have been `read`."""
        block, settings = Block(folder, shards, self.split, read), self.settings
        kept, (row, document, start, length, overlap) = self._arrange(block)
        opens_row = np.diff(row, prepend=-1) > 0
        # A token has no label where nothing that it may attend to comes before it, or where an earlier row trained it.
        unlabelled = np.maximum(overlap, opens_row if settings.attend_across else 1)
        trained = block.trained(document, start + unlabelled, start + length)
        edges = np.append(np.flatnonzero(opens_row), len(row))
        columns = edges[:-1], np.diff(edges), np.diff(offsets_of(length)[edges]), np.diff(offsets_of(trained)[edges])
        segments = np.stack((block.shard[document], block.start[document] + start, length, unlabelled), axis=1)
        lost = block.length - kept
        cut, dropped = (lost > 0) & (kept > 0), (lost > 0) & (kept == 0)
        whole = np.count_nonzero(np.bincount(document[length == kept[document]]))
        counts = {
            "rows": len(edges) - 1,
            "documents": np.count_nonzero(kept),
            "tokens": length.sum(),
            "trained_tokens": trained.sum(),
            "overlap_tokens": overlap.sum(),
            "cut_documents": cut.sum(),
            "cut_tokens": lost[cut].sum(),
            "dropped_documents": dropped.sum(),
            "dropped_tokens": lost[dropped].sum(),
            "split_documents": np.count_nonzero(kept) - whole,
        }
        if len(block.images):
            packed = images.lengths(block.images_in(document, start, length))
            counts |= {"images": len(packed), "image_tokens": packed.sum()}
        if block.columns:
            counts |= {"split_documents": 0, "judged_rows": len(edges) - 1}
            if settings.overlong == "cut":  # a pair whose prompt alone fills the row is not called equal
                alike = np.flatnonzero(dropped & (block.columns.get(SHARED_TOKENS, 0) >= settings.seq_len))
                counts["equal_pairs"] = np.count_nonzero(block.trained(alike, 1, settings.seq_len))
        return Packed(np.stack(columns, axis=1), segments, Counter({name: int(n) for name, n in counts.items()}))

    def spans(
        self, folder: Folder, shards: Sequence[Shard], read: Sequence[Ints], taken: NDArray[np.bool_]
    ) -> list[Ints]:
        """For each shard, the tokens that are done with once the `taken` rows of this packing have been read."""
        block = Block(folder, shards, self.split, read)
        kept, segments = self._arrange(block)
        _, document, start, length, overlap = (column[taken[segments.row]] for column in segments)
        # A document that was read up to its cut is done with: in longer rows its end would come without its prompt.
        stop = np.where(
            (start + length == kept[document]) | bool(block.columns), block.length[document], start + length
        )
        spans = block.start[document, None] + np.stack((start + overlap, stop), axis=1)
        return [spans[block.shard[document] == shard] for shard in range(len(shards))]

    @property
    def _overlong(self) -> str:
        """A document that is not for fine-tuning always goes on in the next row."""
        return self.settings.overlong if self.fine_tuning else "split"

    def _arrange(self, block: Block) -> tuple[Ints, packing.Segments]:
        """How much of each document is kept, and where that goes."""
        settings = self.settings
        if block.columns:
            return _one_example_per_row(block, settings)
        kept = _kept_lengths(block, settings.seq_len, self._overlong)
        owners, starts, lengths = block.pieces(kept)
        if len(block.images):
            owners, starts, lengths = _split_between_images(block, owners, starts, lengths, settings)
        if settings.packing == "concat":
            if self.shuffle:
                order = Permutation(len(owners), *self.shuffle)(np.arange(len(owners)))
                owners, starts, lengths = owners[order], starts[order], lengths[order]
            packed = packing.concat(lengths, settings.seq_len, settings.stride or settings.seq_len)
        else:
            pack = packing.best_fit if settings.packing == "best_fit" else packing.one_per_row
            packed = pack(lengths, settings.seq_len)
        return kept, packed._replace(document=owners[packed.document], start=starts[packed.document] + packed.start)


def _split_between_images(
    block: Block, owners: Ints, starts: Ints, lengths: Ints, settings: RowSettings
) -> tuple[Ints, Ints, Ints]:
    """The same pieces, with those longer than a row divided where no image stands."""
    if settings.packing == "concat":
        raise UsageError(
            "packing: concat ends a row anywhere, also inside an image.\n"
            "Set packing to best_fit or none. Either tokenizes nothing again."
        )
    done = []
    while len(owners):
        size = block.before_images(owners, starts + np.minimum(lengths, settings.seq_len)) - starts
        done.append(np.stack((owners, starts, size)))
        owners, starts, lengths = np.stack((owners, starts + size, lengths - size))[:, lengths > size]
    pieces = np.concatenate([np.zeros((3, 0), np.int64), *done], axis=1)
    owners, starts, lengths = pieces[:, np.lexsort((pieces[1], pieces[0]))]
    return owners, starts, lengths


def _one_example_per_row(block: Block, settings: RowSettings) -> tuple[Ints, packing.Segments]:
    """How much of each pair or labelled reply is kept, and its row. `seq_len` is the limit of each side."""
    seq_len = settings.seq_len
    if settings.packing == "concat" or settings.overlong == "split":
        raise UsageError(
            "A pair or a labelled reply has a row of its own, and cannot go on in the next.\n"
            "Leave out packing: concat, and set overlong to cut, drop or error."
        )
    owners, _, left = block.pieces(block.length)
    block.length = block.length * (np.bincount(owners, left, len(block.length)) == block.length)  # all of it, or none
    chosen = block.columns.get(CHOSEN_TOKENS)
    starts = np.stack([0 * block.length] if chosen is None else [0 * chosen, np.minimum(chosen, block.length)], axis=1)
    lengths = np.diff(starts, append=block.length[:, None])
    long = lengths.max(axis=1) > seq_len
    if settings.overlong == "error" and long.any():
        raise Overlong(*block.locate(int(lengths.max(axis=1).argmax())), int(lengths.max()), seq_len)
    kept, every = np.minimum(lengths, seq_len), np.arange(len(lengths))
    trained = [block.trained(every, start + 1, start + size) for start, size in zip(starts.T, kept.T, strict=True)]
    # A cut must leave something to train on each side, and something in which the sides differ.
    usable = np.all(trained, axis=0) & (block.columns.get(SHARED_TOKENS, 0) < seq_len)
    kept[~usable | (long & (settings.overlong != "cut"))] = 0
    segments = packing.one_per_row(kept[:, 0], seq_len) if chosen is None else packing.pair_per_row(chosen, kept)
    return kept.sum(axis=1), segments


def _kept_lengths(block: Block, seq_len: int, overlong: str) -> Ints:
    """How much of each document goes into rows."""
    long = np.flatnonzero(block.length > seq_len)
    kept: Ints = block.length.copy()
    if overlong == "split" or not len(long):
        kept[block.with_images_above(seq_len)] = 0
        return kept
    if overlong == "error":
        longest = int(block.length.argmax())
        raise Overlong(*block.locate(longest), int(block.length[longest]), seq_len)
    if overlong == "cut_at_reply":
        kept[long] = [block.end_of_reply(document, seq_len) for document in long.tolist()]
    else:
        cuts = block.before_images(long, seq_len)
        kept[long] = np.where(block.trained(long, 1, cuts) > 0, cuts, 0) if overlong == "cut" else 0
    return kept
