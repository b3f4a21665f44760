"""How the cases of release 0.2 were added to the golden files. They are never made again: see README.md.

python -m tests.golden.record_0_2 /srv/golden
"""

import json
import os
import shutil
import sys
from itertools import islice
from pathlib import Path

import yaml

import prebake
from tests.golden.readings import BATCH_SIZE, batches, contents, loader_of
from tests.golden.record import HERE, finish, lines, reading, record, words
from tests.images import families

STREAMED_TOO = ["preference", "feedback", "decontaminated", "stages"]
PREPARED_ONLY = ["deduplicated", "borrowed", "images"]


def data_files(inputs):
    def say(role):
        return [{"role": role, "content": words(5)}]

    def read(name):
        return [json.loads(line) for line in (inputs / name).read_text().splitlines()]

    long = sorted((record["text"] for record in read("long.jsonl")), key=len)[-3:]
    return {
        "preference.jsonl": [
            {"prompt": say("user"), "chosen": say("assistant"), "rejected": say("assistant"), "margin": n / 4}
            for n in range(20)
        ],
        "feedback.jsonl": [{"prompt": words(4), "completion": " " + words(6), "label": n % 3 > 0} for n in range(20)],
        "copies.jsonl": [{"text": text} for text in (long[0], long[1] + " tide", "a text of its own", long[2])],
        "test-set.jsonl": [{"question": text} for text in long],
        "images/chats.jsonl": families.image_chats(inputs / "images", 9),
    }


def recipes():
    def source(name, *paths, **keys):
        return {"name": name, "paths": list(paths), **keys}

    def recipe(*sources, **keys):
        shared = {"tokenizer": "tokenizer", "unit_size": 2048, "seq_len": 96, "seed": 7, "shuffle_window": 4096}
        return {**shared, **keys, "sources": list(sources)}

    notes, long = source("notes", "notes.jsonl", weight=3), source("long", "long.jsonl", weight=1)
    changed = [notes | {"weight": 1}, long | {"weight": 2}, source("story", "story.txt", weight=1)]
    stages = [
        {"from_row": 14, "weights": {"notes": 0, "long": 1}},
        {"from_tokens": 3000, "weights": {"notes": 1, "long": 2}},
    ]
    return {
        "preference": recipe(source("pairs", "preference.jsonl")),
        "feedback": recipe(source("replies", "feedback.jsonl")),
        "decontaminated": recipe(source("long", "long.jsonl"), decontaminate=["test-set.jsonl"]),
        "stages": recipe(notes, long, stages=stages, num_rows=48),
        "deduplicated": recipe(source("long", "long.jsonl"), source("copies", "copies.jsonl"), dedupe="near"),
        "borrowed": recipe(
            {"name": "lent", "prepared": "../recorded/deduplicated/dataset", "source": "copies"},
            source("notes", "notes.jsonl"),
        ),
        "images": recipe(source("chats", "images/chats.jsonl"), tokenizer="images/processor", seq_len=256),
        "before-change": recipe(notes, long, num_rows=120),
        "changed": recipe(changed[0] | {"paths": ["notes.jsonl", "small"]}, *changed[1:], num_rows=120, seq_len=128),
        "changed-stream": recipe(*changed, num_rows=120),
    }


def after_change(before, after):
    """A state from two steps after a change, which includes another batch size, and the batches that follow it."""
    first, second = prebake.torch.Loader(before, BATCH_SIZE // 2), loader_of(after)
    list(islice(first, 6))
    second.load_state_dict(first.state_dict(), allow_changes=True)
    list(islice(second, 2))
    state = json.loads(json.dumps(second.state_dict()))
    return {"state": state, "rest": batches(after, state)}


def record_changes(scratch):
    folder = scratch / "recorded/changed"
    before, after = (prebake.prepare(f"{n}.yaml", folder / "dataset", workers=1) for n in ("before-change", "changed"))
    streams = (prebake.stream(f"{n}.yaml", scratch / n, workers=1) for n in ("before-change", "changed-stream"))
    changes = {"prepared": after_change(before.rows(), after.rows()), "streamed": after_change(*streams)}
    finish(folder, {"contents": contents(after), **changes})


def main(scratch):
    if (HERE / "recorded/changed").exists():
        sys.exit("These cases exist, and nothing is overwritten. The golden files are never recorded again.")
    inputs = shutil.copytree(HERE / "inputs", scratch / "inputs")
    families.save_processor("smolvlm", inputs / "images/processor")
    for name, records in data_files(inputs).items():
        (inputs / name).write_bytes(lines(records))
    for name, recipe in recipes().items():
        (inputs / f"{name}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    os.environ["PREBAKE_CACHE"] = str(scratch / "caches/machine")
    os.chdir(inputs)
    for name in STREAMED_TOO:
        record(name, scratch)
    for name in PREPARED_ONLY:
        data = prebake.prepare(f"{name}.yaml", scratch / "recorded" / name / "dataset", workers=1)
        finish(scratch / "recorded" / name, {"contents": contents(data), "prepared": reading(data.rows())})
    record_changes(scratch)
    for name in ("inputs", "recorded"):
        shutil.copytree(scratch / name, HERE / name, dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
