"""Datasets made without a tokenizer. Every token has an id of its own, so a test can tell where it went."""

import random
from typing import NamedTuple

import msgspec
import numpy as np

from prebake import Dataset
from prebake.builder.indexing import indexed
from prebake.documents import DocumentBatch
from prebake.identity import number_of
from prebake.recipe.schema import RowSettings
from prebake.store.folder import Folder
from prebake.store.index import Index, Listing, TaskEntry
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, encode_manifest, read_manifest
from prebake.store.shard import serialize_shard, shard_path
from prebake.store.versions import replace_manifest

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
    shards = {name: _shards(str(root), number, name, made) for number, (name, made) in enumerate(sources.items())}
    tuning = [name for name, made in sources.items() if made.prompt is not None]
    return publish(root, shards, tuning, {name: made.weight for name, made in sources.items()}, **row_settings)


def publish(root, shards, tuning=(), weights=None, **row_settings):
    """A dataset of each source's `shards`. What the folder held stays as an earlier version."""
    settings, weights = RowSettings(**{"seq_len": 16, "overlong": "cut", **row_settings}), weights or {}
    root.mkdir(exist_ok=True)
    entries = [
        _source(str(root), name, own, name in tuning, weights.get(name), settings) for name, own in shards.items()
    ]
    tokenizer = TokenizerEntry(name="made", folder="", files={}, vocab_size=2**31, end_id=PAD, pad_id=PAD)
    replace_manifest(
        str(root), encode_manifest(Manifest(tokenizer=tokenizer, rows=settings, recipe={}, sources=entries))
    )
    return Dataset(root)


def replace_shard(root, position, shard):
    """Have the index of a dataset's only source list another shard."""
    manifest = read_manifest(str(root))
    [source], shards = manifest.sources, list(manifest.shards())
    shards[position] = shard
    index = Index(Listing(*map(source.index.column, Listing._fields)), source.index.tasks, shards)
    source = _indexed(str(root), msgspec.structs.replace(source, index=index, shards=shards), manifest.rows)
    (root / "manifest.json").write_bytes(encode_manifest(msgspec.structs.replace(manifest, sources=[source])))


def write_shard(root, path, *, tokens, offsets, mask, train_documents, replace=False):
    documents = DocumentBatch(tokens, offsets, mask)
    shard, serialized = serialize_shard(documents, train_documents, 2 ** (8 * tokens.itemsize))
    serialized.write(str(root), path, replace=replace)
    return msgspec.structs.replace(shard, path=path)


def _shards(root, number, name, made):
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
    return shards


def _source(root, name, shards, tuning, weight, settings):
    sizes = np.array([4 * (shard.train.tokens + shard.validation.tokens) for shard in shards], np.int64)
    listing = Listing(sizes, np.full(len(shards), 3, np.uint8), np.array([number_of(s.path) for s in shards], np.int64))
    tasks = [TaskEntry(size, 1, position, [0]) for position, size in enumerate(sizes.tolist())]
    about = {"name": name, "kind": "text", "fine_tuning": tuning, "weight": weight, "skips": {}, "notes": {}}
    entry = SourceEntry(
        **about, unit_size=int(sizes.max(initial=1)), shards=shards, index=Index(listing, tasks, shards)
    )
    return _indexed(root, entry, settings)


def _indexed(root, entry, settings):
    folder = Folder(root)
    return indexed(entry, folder, settings, "", lambda function, calls: (function(folder, *call) for call in calls))


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def flat(rows, key="input_ids"):
    return [value for row in rows for value in row[key].tolist()]
