"""The packing of rows, stored so that reading repacks nothing and counting reads no token.

A block is a run of whole shards whose documents are packed together. A page is the file for a run of blocks:

    rows      [rows, 4]       first segment, segments, tokens, trained tokens
    segments  [segments, 4]   shard (among the page's), first token in it, tokens, leading tokens that have no label
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np

from prebake import files, identity
from prebake.errors import DataError, StorageError
from prebake.order.arrays import Ints
from prebake.recipe.schema import RowSettings, Split
from prebake.store.block import LeftOut
from prebake.store.folder import LAYOUTS, Folder
from prebake.store.manifest import Page
from prebake.store.origins import SourceShards, origins_of
from prebake.store.packing import Overlong, overlong_for, pack_block
from prebake.store.shard import Shard
from prebake.store.tensors import serialize

BLOCK_ROWS = 256  # fewer would leave more padding
PAGE_BLOCKS = 64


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
    return f"{LAYOUTS}/{identity.page_key(settings, split, overlong_for(settings, fine_tuning), checksums)}.rows"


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
        block_rows, block_segments, block_counts = pack_block(folder, block, split, settings, fine_tuning, omitted)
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
        rows, _, block_counts = pack_block(folder, block, split, settings, fine_tuning)
        counts.update(block_counts, rows=len(rows), shards=len(block))
    return counts


def _narrowed(table: Ints) -> Any:
    return table.astype(np.uint32) if table.max(initial=0) < 2**32 else table
