"""How runs are read and checked, the same when they were recorded and when they are tested.

Every token of the input has an id of its own, so an id tells which token was read. Only the public API is used.
"""

import functools
import gzip
import hashlib
import json
import shutil
import sys
from itertools import islice
from pathlib import Path

import prebake
from tests.migrations.cases import RECIPES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HERE = Path(__file__).parent
OPENERS = {".jsonl": open, ".gz": gzip.open, ".zst": zstd.open}
PADDING = 0
VOCAB_SIZE = 18_000


def copy_inputs(folder):
    """Adds the tokenizer, which is larger than all the data and only has to hold every id."""
    shutil.copytree(HERE / "inputs", folder)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocabulary = {"<end>": PADDING, "<unk>": 1} | {f"w{number}": number for number in range(2, VOCAB_SIZE)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": PADDING, "content": "<end>", **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@functools.cache
def records_in(name):
    with OPENERS[Path(name).suffix](HERE / "inputs" / name, "rt") as lines:
        return [json.loads(line) for line in lines]


def records_of(source, split, held_out):
    """Straight from the input files. `held_out` has the first id of each record that the share `validation` took."""
    records = [record for name in source["paths"] for record in records_in(name)]
    if split == "train":
        return [record for record in records if record["input_ids"][0] not in held_out]
    whole_files = [record for name in source.get("validation_paths", ()) for record in records_in(name)]
    return [record for record in records if record["input_ids"][0] in held_out] + whole_files


def tokens_of_a_pass(recipe_name, held_out):
    """The ids that one pass holds, by source. Fine-tuning examples are cut to a row, as release 2 does by default."""
    recipe = RECIPES[recipe_name]
    held_out = set(held_out) if "validation" in recipe else ()
    return {
        source.get("name", "unnamed"): {
            token
            for record in records_of(source, "train", held_out)
            for token in record["input_ids"][: recipe["seq_len"] if "labels" in record else None]
        }
        for source in recipe["sources"]
    }


def follow_passes(places, tokens, steps):
    """Moves each source's place over these steps, and fails if a token comes twice in a pass or is not wanted.

    A place is the number of `passes` that have ended, and the ids that were `read` in the next. A pass ends only once
    all its `tokens` have come, so a lost token shows as a repeat in the next pass, or as a pass that never ends.
    """
    source_of = {token: name for name, ids in tokens.items() for token in ids}
    for name in tokens:
        places.setdefault(name, {"passes": 0, "read": set()})
    for number, step in enumerate(steps):
        for token in (token for row in step for token in row["input_ids"]):
            assert token in source_of, f"step {number} holds {token}, which is no train token"
            name = source_of[token]
            place = places[name]
            if token in place["read"]:
                left = sorted(tokens[name] - place["read"])
                raise AssertionError(f"step {number} repeats {token} of {name}, while {len(left)} are left: {left[:9]}")
            place["read"].add(token)
            if len(place["read"]) == len(tokens[name]):
                places[name] = {"passes": place["passes"] + 1, "read": set()}


def rows_of(batch):
    """Without padding, which is no part of the order."""
    keys = ("input_ids", "labels", "position_ids")
    kept = (batch["input_ids"] != PADDING).numpy()
    arrays = {key: batch[key].numpy() for key in keys}
    return [{key: arrays[key][row][mask].tolist() for key in keys} for row, mask in enumerate(kept) if mask.any()]


def digests(steps):
    return [hashlib.sha256(json.dumps(step).encode()).hexdigest()[:8] for step in steps]


def loader_at(rows, batch_size, state, allow_changes=False):
    loader = prebake.torch.Loader(rows, batch_size, drop_last=False, pin_memory=False)
    if state is not None:
        loader.load_state_dict(state, allow_changes=allow_changes)
    return loader


def with_loader(rows, batch_size, state, steps=None, allow_changes=False):
    """The rows of so many steps after a state, or of all that are left, and the state after them."""
    loader = loader_at(rows, batch_size, state, allow_changes)
    read = [rows_of(batch) for batch in islice(loader, steps)]
    return read, json.loads(json.dumps(loader.state_dict()))


def with_trainer(folder, rows, batch_size, state, steps=None, allow_changes=False):
    """As `with_loader`, where a state is all of a checkpoint's trainer_state.json."""
    import torch
    import transformers

    read = []

    class Reader(transformers.Trainer):
        def training_step(self, model, inputs, *more, **keys):
            read.append(rows_of(inputs))
            return torch.zeros(())

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **keys):
            if len(read) == steps:
                control.should_training_stop = True

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, bos_token_id=PADDING, eos_token_id=PADDING, **sizes)
    model = transformers.LlamaForCausalLM(config)
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "logging_strategy": "no"}
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=batch_size, num_train_epochs=1, **quiet)
    trainer = Reader(model=model, **prebake.hf.trainer_kwargs(rows, args, probe=False, allow_changes=allow_changes))
    trainer.add_callback(Stop())
    checkpoint = folder / "checkpoint"
    model.save_pretrained(checkpoint)
    path = checkpoint / "trainer_state.json"
    if state is not None:
        path.write_text(json.dumps(state))
    trainer.train(resume_from_checkpoint=None if state is None else str(checkpoint))
    trainer.state.save_to_json(path)
    return read, json.loads(path.read_text())
