"""Formats 1 and 2 list every shard in the manifest and know of no tasks. Each of their blocks is read as one task."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict, astuple, replace

from prebake import files, identity
from prebake.migrations.reasons import reworded
from prebake.order.arrays import offsets_of
from prebake.order.windows import BLOCK_ROWS, block_size
from prebake.recipe.schema import SPLITS, RowSettings, Split
from prebake.store.folder import SHARDS, WORK, Folder
from prebake.store.index import SPLIT_BITS, Fingerprint, Index, Listing, StoredBlock, TaskEntry, splits_of
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, Totals
from prebake.store.outline import Outline, SourceOutline
from prebake.store.packing import Packed, Packer, block_key
from prebake.store.shard import Counts, Shard
from prebake.store.tensors import Stored


class _Page(Stored, frozen=True):
    block_rows: tuple[int, ...]
    counts: dict[str, int]


class _Source(SourceEntry, frozen=True, kw_only=True):
    layouts: dict[str, list[_Page]]  # by the key of their split and row settings


class _Manifest(Manifest, frozen=True, kw_only=True):
    sources: list[_Source]  # type: ignore[assignment]


def upgraded(data: bytes) -> Manifest:
    old = msgspec.json.decode(data, type=_Manifest)
    sources = [_with_index(source, old.rows) for source in reworded(old).sources]  # type: ignore[arg-type]
    recipe = _with_rule(old.recipe)
    ruled = {source["name"] for source in recipe.get("sources", ()) if source.get("validation_by")}
    sources = [replace(source, validation_by="tokens") if source.name in ruled else source for source in sources]
    rows = replace(old.rows, epochs=None) if old.rows.epochs == 1 else old.rows  # it was their default too
    fields: dict[str, Any] = asdict(old) | {"sources": sources, "recipe": recipe, "rows": rows}
    return Manifest(**fields)


def _with_rule(recipe: dict[str, Any]) -> dict[str, Any]:
    """These releases held records out by their tokens."""

    def ruled(source: dict[str, Any]) -> dict[str, Any]:
        shares = source.get("validation") or 0, source.get("train") or 0
        return source | {"validation_by": "tokens"} if any(0 < share < 1 for share in shares) else source

    return recipe | {"sources": list(map(ruled, recipe.get("sources", ())))}


def rules_of_unfinished(output: str) -> dict[str, str]:
    """The `validation_by` of a folder without a manifest, if these releases have built in it. They noted none."""
    return {"": "tokens"} if files.names(files.join(output, SHARDS)) else {}


def blocks_of(shards: Sequence[Shard], split: Split, seq_len: int) -> Iterator[list[int]]:
    """The positions of the shards that were packed together. Those without documents in the split are left out."""
    block, tokens = [], 0
    for position, shard in enumerate(shards):
        if shard.counts(split).documents:
            block.append(position)
            tokens += shard.kept(split).tokens
            if tokens >= BLOCK_ROWS * seq_len:
                yield block
                block, tokens = [], 0
    if block:
        yield block


def _with_index(source: _Source, rows: RowSettings) -> SourceEntry:
    shards, least = source.shards, block_size(rows.seq_len, rows.shuffle_window, rows.packing)
    blocks = list(blocks_of(shards, "train", rows.seq_len))
    layout = 1, "train", rows.seq_len, rows.packing, rows.stride or rows.seq_len, rows.attend_across
    pages = source.layouts.get(identity.key_of(layout, rows.overlong))
    stored = _stored_blocks(pages or (), [[shards[position] for position in block] for block in blocks])

    edges, tasks = [0, *(block[0] for block in blocks[1:]), len(shards)], []
    for number in range(len(edges) - 1):
        own = shards[edges[number] : edges[number + 1]]
        size = max(least, sum(shard.size for shard in own))  # so that each is a block of its own again
        place = {0: stored[number]} if stored else {}
        tasks.append(TaskEntry(size, len(own), edges[number], list(range(len(own))), place))
    sizes, both = np.array([task.extent for task in tasks], np.int64), sum(SPLIT_BITS.values())
    contents = Index(Listing(sizes, np.zeros(0, np.uint8), sizes), tasks, shards).column("contents")
    listing = Listing(sizes, np.full(len(tasks), both, np.uint8), contents)

    totals = {}
    for split in SPLITS:
        kept = Counts(*map(sum, zip(*(astuple(shard.kept(split)) for shard in shards), strict=True)))
        totals[split] = Totals(sum(shard.counts(split).documents for shard in shards), kept)
    if pages is not None:
        packed = sum((Counter(page.counts | {"rows": sum(page.block_rows)}) for page in pages), Counter[str]())
        key = Packer("train", rows, source.fine_tuning).key_with(least)
        totals["train"] = replace(totals["train"], packing=key, packed=dict(packed))
    fingerprint = Fingerprint.of(listing, "", identity.key_of(source.fine_tuning, contents.tolist()))
    fields = {name: getattr(source, name) for name in SourceEntry.__struct_fields__}
    more: dict[str, Any] = {"unit_size": int(sizes.max()), "totals": totals, "fingerprint": fingerprint}
    more["index"] = Index(listing, tasks, shards)
    return SourceEntry(**fields | more)


def _stored_blocks(pages: Sequence[_Page], blocks: list[list[Shard]]) -> list[StoredBlock]:
    """A page has counts only for all its blocks, so they are shared out by rows."""
    stored: list[StoredBlock] = []
    for page in pages:
        own, first_rows = blocks[len(stored) : len(stored) + len(page.block_rows)], offsets_of(page.block_rows).tolist()
        _, *totals = Packed.amounts(Counter(page.counts))
        tokens, documents = (
            np.diff([total * row // max(first_rows[-1], 1) for row in first_rows]).tolist() for total in totals
        )
        first_shards, file = offsets_of(list(map(len, own))).tolist(), Stored(page.path, page.size, page.checksum)
        columns = zip(own, first_rows, first_shards, page.block_rows, tokens, documents, strict=False)
        stored += [StoredBlock(block_key(shards), file, *rest) for shards, *rest in columns]
    return stored


class _Outline(msgspec.Struct):
    recipe: dict[str, Any]
    tokenizer: TokenizerEntry
    kinds: list[tuple[str, bool]]  # of each source, with whether it is for fine-tuning
    tasks: list[tuple[int, int, str]]  # each one's source, size and receipt


def upgraded_outline(folder: Folder, version: str) -> Outline | None:
    """The one outline that release 2 kept, if it has this checksum."""
    with suppress(FileNotFoundError):
        if identity.checksum_of(data := files.read(folder.join(WORK, "outline.json"))) == version:
            old, sources = msgspec.json.decode(data, type=_Outline), list[SourceOutline]()
            written = old.recipe["sources"]
            for name, own in groupby(old.tasks, lambda task: written[task[0]]["name"]):
                numbers, sizes, receipts = map(list, zip(*own, strict=True))
                (kind, fine_tuning), first = old.kinds[numbers[0]], sum(len(source.sizes) for source in sources)
                listed: dict[str, Any] = {
                    "sizes": sizes,
                    "splits": [
                        splits_of(written[number]["train"], written[number]["validation"]) for number in numbers
                    ],
                    "keys": list(map(identity.number_of, receipts)),
                    "receipts": [receipt.removesuffix(".json") for receipt in receipts],
                }
                sources.append(SourceOutline(name=name, kind=kind, fine_tuning=fine_tuning, first_task=first, **listed))
            return Outline(recipe=old.recipe, tokenizer=old.tokenizer, test_sets="", sources=sources)
    return None
