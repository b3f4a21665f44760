"""The packing of rows, stored so that reading repacks nothing and counting reads no token.

A block is a run of whole shards whose documents are packed together. A page is the file for a run of blocks:

    rows      [rows, 4]       first segment, segments, tokens, trained tokens
    segments  [segments, 4]   shard (among the page's), first token in it, tokens, leading tokens that have no label
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from prebake import files, identity, images
from prebake.documents import CHOSEN_TOKENS, SHARED_TOKENS
from prebake.errors import DataError, StorageError, UsageError
from prebake.order import packing, spans
from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.recipe.schema import RowSettings, Split
from prebake.store.drops import dropped_documents
from prebake.store.folder import LAYOUTS, Folder
from prebake.store.manifest import Page
from prebake.store.origins import SourceShards, origins_of
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import serialize

BLOCK_ROWS = 256  # fewer would leave more padding
PAGE_BLOCKS = 64


class Overlong(DataError):
    """A document does not fit a row under `overlong: error`. It is explained by `naming_records`."""

    def __init__(self, shard: Shard, document: int, length: int, seq_len: int) -> None:
        super().__init__(shard, document, length, seq_len)


class LeftOut(NamedTuple):
    """Tokens that are not packed. `spans` gives those of a shard, by its position, as `order.spans.united` does."""

    key: str  # stands for all of them
    spans: Callable[[int], Ints]

    def from_shard(self, first: int) -> "LeftOut":
        """The same, for the shards from this position on."""
        return LeftOut(f"{self.key}+{first}", lambda shard: self.spans(first + shard))


def contents_of(shards: Sequence[Shard], left_out: LeftOut | None = None) -> list[str]:
    """Stands for the tokens that are packed, in the keys of layouts."""
    return [shard.content for shard in shards] + ([left_out.key] if left_out else [])


@contextmanager
def naming_records(folder: Folder, source: SourceShards) -> Iterator[None]:
    """Turn an `Overlong` from the packing of this source into an error that names the record."""
    try:
        yield
    except Overlong as error:
        shard, document, length, seq_len = error.args
        origin = origins_of(folder, source, source.shards.index(shard)).of(document)
        raise DataError(
            f'Source "{source.name}": {f"{origin}: " if origin else ""}A fine-tuning document has {length:,} tokens, '
            f"and a row holds {seq_len:,}.\n"
            "Raise seq_len, or set overlong to cut or drop. Either tokenizes nothing again."
        ) from None


def group_blocks(shards: Sequence[Shard], split: Split, settings: RowSettings) -> Iterator[list[Shard]]:
    """The shards in runs that are packed together. Those without documents in the split are left out."""
    block, tokens = [], 0
    for shard in shards:
        if shard.counts(split).documents:
            block.append(shard)
            tokens += shard.kept(split).tokens
            if tokens >= BLOCK_ROWS * settings.seq_len:
                yield block
                block, tokens = [], 0
    if block:
        yield block


def group_pages(shards: Sequence[Shard], split: Split, settings: RowSettings) -> list[list[Shard]]:
    blocks = list(group_blocks(shards, split, settings))
    return [list(chain(*blocks[first : first + PAGE_BLOCKS])) for first in range(0, len(blocks), PAGE_BLOCKS)]


def page_path(
    shards: Sequence[Shard], split: Split, settings: RowSettings, fine_tuning: bool, left_out: LeftOut | None = None
) -> str:
    checksums = contents_of(shards, left_out)
    return f"{LAYOUTS}/{identity.page_key(settings, split, _overlong(settings, fine_tuning), checksums)}.rows"


def pack_page(
    folder: Folder,
    destination: str,
    shards: Sequence[Shard],
    split: Split,
    settings: RowSettings,
    fine_tuning: bool,
    left_out: LeftOut | None = None,
) -> Page:
    """Write the page of these shards under `destination`, or describe the sound one that is already there."""
    path = page_path(shards, split, settings, fine_tuning, left_out)
    present = files.exists(files.join(destination, path))
    if present:
        with suppress(FileNotFoundError, StorageError):
            file = Folder(destination).open_path(path)
            file.verify()
            return Page(path, file.size, file.checksum, tuple(file.metadata["block_rows"]), file.metadata["counts"])

    counts: Counter[str] = Counter()
    rows: list[Ints] = []
    segments: list[Ints] = []
    for block in group_blocks(shards, split, settings):
        omitted = left_out and left_out.from_shard(counts["shards"])
        block_rows, block_segments, block_counts = _pack_block(folder, block, split, settings, fine_tuning, omitted)
        block_rows[:, 0] += sum(map(len, segments))
        block_segments[:, 0] += counts["shards"]
        rows.append(block_rows)
        segments.append(block_segments)
        counts.update(block_counts, shards=len(block))
    tensors = {"rows": _narrowed(np.concatenate(rows)), "segments": _narrowed(np.concatenate(segments))}
    sizes, sums = tuple(map(len, rows)), {name: count for name, count in counts.items() if count}
    stored = serialize(tensors, {"block_rows": sizes, "counts": sums}).write(destination, path, replace=present)
    return Page(path, stored.size, stored.checksum, sizes, sums)


def count_packed(
    folder: Folder, shards: Sequence[Shard], split: Split, settings: RowSettings, fine_tuning: bool
) -> Counter[str]:
    """What the pages of these shards would count, and their `rows`. Writes nothing."""
    counts: Counter[str] = Counter()
    for block in group_blocks(shards, split, settings):
        rows, _, block_counts = _pack_block(folder, block, split, settings, fine_tuning)
        counts.update(block_counts, rows=len(rows), shards=len(block))
    return counts


def _overlong(settings: RowSettings, fine_tuning: bool) -> str:
    return settings.overlong if fine_tuning else "split"


def _narrowed(table: Ints) -> Any:
    return table.astype(np.uint32) if table.max(initial=0) < 2**32 else table


class _Block:
    """The documents of a block, numbered through its shards. One that is dropped or wholly left out has length 0."""

    def __init__(self, folder: Folder, shards: Sequence[Shard], split: Split, left_out: LeftOut | None = None) -> None:
        opened = [ShardReader(folder.open(shard)) for shard in shards]
        numbers = [shard.documents(split) for shard in shards]
        offsets = [reader.offsets(some) for reader, some in zip(opened, numbers, strict=True)]
        self._shards, self._numbers = shards, numbers
        self.shard = np.repeat(np.arange(len(shards)), [len(n) for n in numbers])
        self.start = np.concatenate([edges[:-1] for edges in offsets])
        self.length = np.concatenate([np.diff(edges) for edges in offsets])
        self._first = offsets_of(self.length)
        columns = [reader.columns(some) for reader, some in zip(opened, numbers, strict=True)]
        self.columns = {name: np.concatenate([each[name] for each in columns]) for name in columns[0]}
        self.images = images.NO_IMAGES  # with places among the block's tokens
        if any(shard.images for shard in shards):
            places = offsets_of([edges[-1] - edges[0] for edges in offsets])
            parts = enumerate(zip(opened, offsets, strict=True))
            self.images = np.concatenate([images.gathered(r.images, e[:1], e[-1:], places[[n]]) for n, (r, e) in parts])
        self._trained_before: Ints | None = None
        if any(reader.masked for reader in opened):
            masks = [reader.mask(int(e[0]), int(e[-1])) for reader, e in zip(opened, offsets, strict=True)]
            self._trained_before = offsets_of(np.concatenate(masks))
        for first, shard in zip(offsets_of(list(map(len, numbers))), shards, strict=False):
            self.length[first + dropped_documents(folder, shard, split)] = 0
        self._left_out: Ints | None = None  # as offsets among the block's tokens
        if left_out:
            firsts = offsets_of([edges[-1] - edges[0] for edges in offsets])
            own = (left_out.spans(n).clip(e[0], e[-1]) - e[0] + firsts[n] for n, e in enumerate(offsets))
            self._left_out = spans.united(*own)
            self.length = self.length * (np.bincount(self.pieces(self.length)[0], minlength=len(self.length)) > 0)

    def pieces(self, kept: Ints) -> tuple[Ints, Ints, Ints]:
        """What is to be packed of the first so many tokens of each document: document, start within it, and length."""
        if self._left_out is None:
            return np.arange(len(kept)), np.zeros_like(kept), kept
        document, start, stop = spans.without(self._first[:-1], self._first[:-1] + kept, self._left_out)
        return document, start - self._first[document], stop - start

    def locate(self, document: int) -> tuple[Shard, int]:
        """A document's shard, and its number there."""
        shard = int(self.shard[document])
        return self._shards[shard], self._numbers[shard][document - int(np.searchsorted(self.shard, shard))]

    def trained(self, documents: Ints, start: Ints | int, stop: Ints | int) -> Ints:
        """How many tokens from `start` to `stop` of each of these documents the loss mask trains."""
        first = self._first[documents]
        ends = np.stack((first + start, first + stop))
        trained: Ints = np.diff(ends if self._trained_before is None else self._trained_before[ends], axis=0)[0]
        return trained

    def before_images(self, documents: Ints, cuts: Ints | int) -> Ints:
        """Where to cut these documents: as asked, or else before the image that stands there."""
        return images.safe_cuts(self.images, self._first[documents] + cuts) - self._first[documents]

    def images_in(self, documents: Ints, start: Ints, length: Ints) -> Ints:
        """The table of the images in these segments."""
        return images.gathered(self.images, first := self._first[documents] + start, first + length, first)

    def with_images_above(self, tokens: int) -> Ints:
        """The documents that hold an image of more than so many tokens."""
        return run_of(self._first, self.images[images.lengths(self.images) > tokens, images.START])

    def end_of_reply(self, document: int, limit: int) -> int:
        """The end of the last run of trained tokens that lies whole in the first `limit` of a longer document, or 0."""
        if self._trained_before is None:
            return 0
        first = self._first[document]
        mask = np.diff(self._trained_before[first + 1 : first + limit + 2])  # the first token has no label
        return int((np.flatnonzero(mask[:-1] > mask[1:]) + 2).max(initial=0))


def _pack_block(
    folder: Folder,
    shards: Sequence[Shard],
    split: Split,
    settings: RowSettings,
    fine_tuning: bool,
    left_out: LeftOut | None = None,
) -> tuple[Ints, Ints, dict[str, int]]:
    block = _Block(folder, shards, split, left_out)
    if judged := bool(block.columns):
        kept, (row, document, start, length, overlap) = _one_example_per_row(block, settings)
    else:
        kept = _kept_lengths(block, settings.seq_len, _overlong(settings, fine_tuning))
        row, document, start, length, overlap = _arranged(block, kept, settings)

    opens_row = np.diff(row, prepend=-1) > 0
    # A token has no label where nothing that it may attend to comes before it, or where an earlier row trained it.
    unlabelled = np.maximum(overlap, opens_row if settings.attend_across else 1)
    trained = block.trained(document, start + unlabelled, start + length)
    edges = np.append(np.flatnonzero(opens_row), len(row))
    columns = edges[:-1], np.diff(edges), np.diff(offsets_of(length)[edges]), np.diff(offsets_of(trained)[edges])
    segments = np.stack((block.shard[document], block.start[document] + start, length, unlabelled), axis=1)

    lost = block.length - kept
    cut, dropped = (lost > 0) & (kept > 0), (lost > 0) & (kept == 0)
    counts = {
        "documents": np.count_nonzero(kept),
        "tokens": length.sum(),
        "trained_tokens": trained.sum(),
        "overlap_tokens": overlap.sum(),
        "cut_documents": cut.sum(),
        "cut_tokens": lost[cut].sum(),
        "dropped_documents": dropped.sum(),
        "dropped_tokens": lost[dropped].sum(),
        "split_documents": np.count_nonzero(kept) - np.count_nonzero(np.bincount(document[length == kept[document]])),
    }
    if len(block.images):
        packed = images.lengths(block.images_in(document, start, length))
        counts |= {"images": len(packed), "image_tokens": packed.sum()}
    if judged:
        counts |= {"split_documents": 0, "judged_rows": len(edges) - 1}
        if settings.overlong == "cut":  # a pair whose prompt alone fills the row is not called equal
            alike = np.flatnonzero(dropped & (block.columns.get(SHARED_TOKENS, 0) >= settings.seq_len))
            counts["equal_pairs"] = np.count_nonzero(block.trained(alike, 1, settings.seq_len))
    return np.stack(columns, axis=1), segments, {name: int(count) for name, count in counts.items()}


def _arranged(block: _Block, kept: Ints, settings: RowSettings) -> packing.Segments:
    owners, starts, lengths = block.pieces(kept)
    if len(block.images):
        owners, starts, lengths = _split_between_images(block, owners, starts, lengths, settings)
    if settings.packing == "concat":
        packed = packing.concat(lengths, settings.seq_len, settings.stride or settings.seq_len)
    else:
        pack = packing.best_fit if settings.packing == "best_fit" else packing.one_per_row
        packed = pack(lengths, settings.seq_len)
    return packed._replace(document=owners[packed.document], start=starts[packed.document] + packed.start)


def _split_between_images(
    block: _Block, owners: Ints, starts: Ints, lengths: Ints, settings: RowSettings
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


def _one_example_per_row(block: _Block, settings: RowSettings) -> tuple[Ints, packing.Segments]:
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


def _kept_lengths(block: _Block, seq_len: int, overlong: str) -> Ints:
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
