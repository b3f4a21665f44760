"""How a golden case is read, the same when it was recorded and when it is tested."""

import hashlib
import json

import torch

import prebake
from prebake.loading.rows import order_of

BATCH_SIZE = 4
SPLITS = ("train", "validation")


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def loader_of(rows):
    # Padded batches were recorded, and those with images are padded only for a model without flash attention.
    padded = {"model": torch.nn.Identity(), "probe": False} if order_of(rows).tokenizer.has_images else {}
    return prebake.torch.Loader(rows, global_batch_size=BATCH_SIZE, drop_last=False, pin_memory=False, **padded)


def batch_digest(batch):
    return digest([batch[key].tolist() for key in ("input_ids", "labels", "position_ids")])


def batches(rows, state=None):
    """A digest of each batch to come."""
    loader = loader_of(rows)
    if state is not None:
        loader.load_state_dict(state)
    return [batch_digest(batch) for batch in loader]


def rest_of(rows, state, allow_changes=False):
    """The number and a digest of the ids that come after a state, in any order and without the pad token."""
    loader = loader_of(rows)
    loader.load_state_dict(state, allow_changes=allow_changes)
    ids = sorted(
        n for batch in loader for n in batch["input_ids"].ravel().tolist() if n != order_of(rows).tokenizer.pad_id
    )
    return [len(ids), digest(ids)]


def batches_and_states(rows, state=None):
    """A digest of each batch, and the state before each."""
    loader = loader_of(rows)
    if state is not None:
        loader.load_state_dict(state)
    digests, states = [], [loader.state_dict()]
    for batch in loader:
        digests.append(batch_digest(batch))
        states.append(loader.state_dict())
    return digests, json.loads(json.dumps(states[:-1]))


def held_by(document):
    """The ids and the mask, and whatever else a pair, feedback or a chat with images has."""
    if getattr(document, "chosen", None) is not None:
        return [held_by(document.chosen), held_by(document.rejected), document.margin]
    images = [
        [i.start, i.stop, i.width, i.height, digest(bytes(i.data).hex())] for i in getattr(document, "images", ())
    ]
    label = getattr(document, "label", None)
    return [document.input_ids.tolist(), document.loss_mask.tolist(), *images, *([] if label is None else [label])]


def contents(data):
    """For each source: its skips and notes, and the number and a digest of each split's documents."""
    found = {}
    for name, info in data.info()["sources"].items():
        found[name] = {"skips": info["skips"], "notes": info["notes"]}
        for split in SPLITS:
            documents = [held_by(document) for document in data.documents(name, split)]
            found[name][split] = [len(documents), digest(documents)]
    return found
