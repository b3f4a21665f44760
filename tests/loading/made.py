"""Datasets made without a tokenizer. Every token has an id of its own, so a test can tell where it went."""

import random
from typing import NamedTuple

import msgspec
import numpy as np

from prebake.builder.indexing import indexed
from prebake.documents import DocumentBatch
from prebake.identity import number_of
from prebake.loading.dataset import Dataset
from prebake.recipe.schema import RowSettings
from prebake.store.folder import MANIFEST, Folder
from prebake.store.index import Index, Listing, TaskEntry
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, encode_manifest
from prebake.store.shard import serialize_shard, shard_path

PAD = 0
SOURCE_IDS = 10**7  # source number n has the ids above n times this


class Made(NamedTuple):
    """A source. With `prompt`, it is for fine-tuning, and so many tokens of each document are untrained."""

    lengths: list
    per_shard: int = 50
    prompt: int | None = None
    weight: float | None = None
    held_out: int = 0  # the last documents of each shard


def lengths(count, longest=40, seed=0):
    rng = random.Random(seed)
    return [rng.randint(1, longest) for _ in range(count)]


def make(root, sources, **row_settings):
    sources = sources if isinstance(sources, dict) else {"data": sources}
    settings = RowSettings(**{"seq_len": 16, **row_settings})
    entries = [_source(str(root), number, *item, settings) for number, item in enumerate(sources.items())]
    tokenizer = TokenizerEntry(name="made", folder="", files={}, vocab_size=2**31, end_id=PAD, pad_id=PAD)
    root.mkdir(exist_ok=True)
    manifest = Manifest(tokenizer=tokenizer, rows=settings, recipe={}, sources=entries)
    (root / MANIFEST).write_bytes(encode_manifest(manifest))
    return Dataset(root)


def write_shard(root, path, *, tokens, offsets, mask, train_documents, replace=False):
    documents = DocumentBatch(tokens, offsets, mask)
    shard, serialized = serialize_shard(documents, train_documents, 2 ** (8 * tokens.itemsize))
    serialized.write(str(root), path, replace=replace)
    return msgspec.structs.replace(shard, path=path)


def _source(root, number, name, made, settings):
    shards, first, tuning = [], number * SOURCE_IDS + 1, made.prompt is not None
    for start in range(0, len(made.lengths), made.per_shard):
        sizes = made.lengths[start : start + made.per_shard]
        shard = write_shard(
            root,
            shard_path(f"{name}-{first}-{abs(hash((*sizes, made.prompt or 0, made.held_out)))}"),
            tokens=np.arange(first, first + sum(sizes), dtype=np.uint32),
            offsets=np.cumsum([0, *sizes]),
            mask=np.concatenate([np.arange(size) >= made.prompt for size in sizes]) if tuning else None,
            train_documents=max(0, len(sizes) - made.held_out),
        )
        shards.append(shard)
        first += sum(sizes)
    sizes = np.array([4 * (shard.train.tokens + shard.validation.tokens) for shard in shards], np.int64)
    listing = Listing(sizes, np.full(len(shards), 3, np.uint8), np.array([number_of(s.path) for s in shards], np.int64))
    tasks = [TaskEntry(size, 1, position, [0]) for position, size in enumerate(sizes.tolist())]
    about = {"name": name, "kind": "text", "fine_tuning": tuning, "weight": made.weight, "skips": {}, "notes": {}}
    entry = SourceEntry(
        **about, unit_size=int(sizes.max(initial=1)), shards=shards, index=Index(listing, tasks, shards)
    )
    folder = Folder(root)
    return indexed(entry, folder, settings, "", lambda function, calls: (function(folder, *call) for call in calls))


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def flat(rows, key="input_ids"):
    return [value for row in rows for value in row[key].tolist()]
