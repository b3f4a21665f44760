"""How runs are read, and what they must hold. The working directory is the folder of the inputs."""

import functools
import json
import re
from itertools import islice
from pathlib import Path

import prebake
from tests.migrations.reading import OPENERS, PADDING, follow_passes
from tests.migrations.release_3.cases import FIRST_OWN, GOOD, RECIPES

RECORDED = Path(__file__).parent / "recorded"


@functools.cache
def records_in(*names):
    found = []
    for name in names:
        with OPENERS[Path(name).suffix](name, "rt") as lines:
            found += map(json.loads, lines)
    return found


def own(ids):
    return [token for token in ids if token >= FIRST_OWN]


def own_ids(record):
    return own(map(int, re.findall(r"\bw(\d+)", json.dumps(record))))


def records_of(source, split, held_out):
    """Straight from the input files, without copies. `held_out` has the first id of each record that a share took."""
    records = {own_ids(record)[0]: record for record in records_in(*source["paths"])}
    taken = [records.pop(first) for first in held_out] if "validation" in source else []
    return list(records.values()) if split == "train" else taken + records_in(*source.get("validation_paths", ()))


def tokens_of_a_pass(leg, held_out):
    """The ids that one pass holds, by source or, with `by`, by its value."""
    tokens = {}
    for source in RECIPES[leg.recipe]["sources"]:
        for record in records_of(source, "train", held_out):
            if "where" not in leg.settings or (leg.settings["where"] == GOOD["where"] and record["score"] >= 2):
                name = f"{source['name']}/{record['meta']['language']}" if "by" in leg.settings else source["name"]
                tokens.setdefault(name, set()).update(own_ids(record))
    return tokens


def follow(places, tokens, steps):
    follow_passes(places, tokens, ([{"input_ids": own(row["input_ids"])} for row in step] for step in steps))


def batches_at(rows, batch_size, state, allow_changes=False):
    batches = prebake.Batches(rows, batch_size, drop_last=False, prefetch=0)
    if state is not None:
        batches.load_state_dict(state, allow_changes=allow_changes)
    return batches


def rows_of(batch):
    """Without padding, which is no part of the order."""
    keys, kept = ("input_ids", "labels", "position_ids"), batch["input_ids"] != PADDING
    return [{key: batch[key][row][mask].tolist() for key in keys} for row, mask in enumerate(kept) if mask.any()]


def with_batches(rows, batch_size, state, steps=None, allow_changes=False):
    """The rows of so many steps after a state, or of all that are left, and the state after them."""
    batches = batches_at(rows, batch_size, state, allow_changes)
    read = [rows_of(batch) for batch in islice(batches, steps)]
    return read, json.loads(json.dumps(batches.state_dict()))
