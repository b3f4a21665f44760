"""Run by torchtitan's interpreter: the loader alone, through real checkpoints on several numbers of ranks."""

import json
import sys
from dataclasses import fields
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import TestCase

import torch.distributed.checkpoint as dcp
from torchtitan.components.tokenizer import HuggingFaceTokenizer

import prebake

Config, DATA = prebake.torchtitan.DataLoader.Config, prebake.open("data")
TOKENIZER, GOLDEN = HuggingFaceTokenizer(tokenizer_path="tokenizer"), Path(sys.argv[1])


def ranks(config, count=1, size=1, tokenizer=TOKENIZER, saved=None):
    given = {"dp_world_size": count, "tokenizer": tokenizer, "seq_len": 256, "local_batch_size": size}
    loaders = [config.build(dp_rank=rank, **given) for rank in range(count)]
    for loader in loaders if saved else ():
        dcp.load({"dataloader": loader}, checkpoint_id=saved, no_dist=True)
    return loaders


def read(loaders, batches, save=None):
    """The rows of so many batches on every rank, sorted."""
    rows = [row for loader in loaders for inputs, _ in islice(loader, batches) for row in inputs["input"].tolist()]
    if save:
        dcp.save({"dataloader": loaders[-1]}, checkpoint_id=save, no_dist=True)
    return sorted(rows)


def padded(rows):
    return sorted([*row["input_ids"].tolist(), *[0] * (256 - len(row["input_ids"]))] for row in rows)


def refused(words):
    return TestCase().assertRaisesRegex(prebake.UsageError, words)


assert prebake.torchtitan.__all__ == ["DataLoader"]
names = ["dataset", "dataset_path", "rows", "infinite", "drop_last", "allow_changes"]
assert [field.name for field in fields(Config)] == names
json.dumps(Config(rows=lambda: DATA.rows()).to_dict())

# Each stretch of 12 rows is the same on any number of ranks, across the ends of epochs, and from a stream too.
settings = {"tokenizer": "tokenizer", "seq_len": 128, "validation": 0.15, "workers": 1}
expected = DATA.rows(seq_len=256, epochs=4)
for config in (Config(dataset_path="data"), Config(rows=lambda: prebake.stream("records.jsonl", "cache", **settings))):
    for n, (count, size) in enumerate([(2, 2), (3, 1), (1, 1), (4, 3), (2, 3)]):
        loaders = ranks(config, count, size, saved=n and f"saved-{n}")
        assert read(loaders, 12 // (count * size), f"saved-{n + 1}") == padded(expected[n * 12 : n * 12 + 12]), n

once = DATA.rows(seq_len=256)
assert read(ranks(Config(dataset_path="data", infinite=False)), None) == padded(once)

# Validation rows are filled up so that every rank has as many batches, and start over.
held = DATA.rows("validation", seq_len=256)
twice = read(ranks(Config(rows=lambda: held), len(held) + 1), 2)
assert twice == sorted([*padded(held), [0] * 256] * 2)

# Other ranks need no permission, and excuse no other change.
first = read(ranks(Config(dataset_path="data"), 2, 2), 2, "before")
with refused("seed was 0 and is now 1"):
    ranks(Config(rows=lambda: DATA.rows(seed=1)), 3)[0].load_state_dict(
        ranks(Config(rows=lambda: once), saved="before")[0].state_dict()
    )
changed = Config(rows=lambda: DATA.rows(seed=1), allow_changes=True, infinite=False, drop_last=False)
second = read(ranks(changed, 3, saved="before"), 1, "after")
changed.allow_changes = False
rest = read(ranks(changed, 2, saved="after"), None)
tokens = sorted(token for row in first + second + rest for token in row if token)
assert tokens == sorted(token for row in padded(once) for token in row if token)

# A checkpoint knows nothing of the weights that come after it.
weighted = Config(rows=lambda: DATA.rows(weights={"data": 1}), allow_changes=True, infinite=False, drop_last=False)
assert sorted(first + read(ranks(weighted, saved="before"), None)) == padded(once)

with refused("share prefixes"):
    print(next(iter(prebake.Batches(DATA.rows(share_prefixes=True), 2))).segment_ids)
with refused("must be a function"):
    Config(rows=once)
for config, words in [
    (Config(), "either dataset_path or rows"),
    (Config(rows=lambda: DATA), "not a Dataset"),
    (Config(rows=lambda: DATA.rows(seq_len=128)), "training.seq_len is 256"),
    (Config(rows=lambda: prebake.follow("data", seq_len=128)), "training.seq_len is 256"),
    (Config(rows=lambda: DATA.rows(share_prefixes=True)), "shared prefixes"),
    (Config(dataset_path=str(GOLDEN / "preference/dataset")), "preference data"),
    (Config(dataset_path=str(GOLDEN / "images/dataset")), "has images"),
]:
    with refused(words):
        ranks(config)
with refused("'w5' is id 5 in the data, and 6 to it"):
    ranks(Config(rows=lambda: once), tokenizer=SimpleNamespace(get_vocab=lambda: TOKENIZER.get_vocab() | {"w5": 6}))
DATA.save_tokenizer("saved-tokenizer")
ranks(Config(rows=lambda: once), tokenizer=HuggingFaceTokenizer(tokenizer_path="saved-tokenizer"))
