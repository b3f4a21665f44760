"""How `recorded/` was made. It runs only on version 0.3.0, and overwrites nothing.

PYTHONPATH=src python -m tests.migrations.release_3.record

`folders.tar.xz` holds the inputs, and the datasets and the streams' caches whole, with their working files. `runs.json`
holds for each run its state, what each source had read by then and, where the order must stay, a digest of each step
that followed.
"""

import functools
import gzip
import json
import os
import random
import runpy
import shutil
import sys
import tarfile
import tempfile
from itertools import count, islice
from pathlib import Path

from PIL import Image

import prebake
from tests.golden.readings import contents
from tests.migrations.reading import HERE, digests, with_trainer, zstd
from tests.migrations.record import AT_START, as_archived, ranges, wait_for_builders
from tests.migrations.release_3 import cases, reading
from tests.migrations.release_3.cases import FIRST_OWN, RECIPES, VOCAB_SIZE

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_tokenizer(folder, specials):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    named = [*specials, "<unk>", "User:", "Assistant:"]
    words = [*named, *(f"w{number}" for number in range(len(named), VOCAB_SIZE))]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": word, **flags} for number, word in enumerate(specials)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": dict(zip(words, count())), "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_tokenizers(folder):
    (folder / "words").mkdir()
    write_tokenizer(folder / "words", ["<pad>", "<end>", "<system>", "<user>", "<assistant>"])
    config = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": TEMPLATE}
    (folder / "words/tokenizer_config.json").write_text(json.dumps(config))

    processor = shutil.copytree(HERE.parent / "golden/inputs/images/processor", folder / "processor")
    pad = json.loads((processor / "tokenizer_config.json").read_text())["pad_token"]
    added = [token["content"] for token in json.loads((processor / "tokenizer.json").read_text())["added_tokens"]]
    write_tokenizer(processor, list(dict.fromkeys([pad, *added])))


def write_inputs(folder):
    folder.mkdir()
    write_tokenizers(folder)
    rng, unused = random.Random(0), count(FIRST_OWN)

    def words(longest):
        return " ".join(f"w{number}" for number in islice(unused, rng.randint(2, longest)))

    def texts(name, documents):
        """Most fit a row, and the others take up to three."""
        return [
            {
                "id": f"{name}-{number}",
                "text": words(12 if rng.random() < 0.85 else 40),
                "score": rng.randint(0, 4),
                "meta": {"language": rng.choice(["en", "de"])},
            }
            for number in range(documents)
        ]

    def say(role, content):
        return [{"role": role, "content": content}]

    def opening():
        """One of three, so that prefixes can be shared."""
        first = rng.choice([150, 160, 170])
        return " ".join(f"w{number}" for number in (*range(140, 146), *range(first, first + 4)))

    def chat():
        turns = (say("user", words(4)) + say("assistant", words(5)) for _ in range(rng.randint(1, 2)))
        return {"messages": sum(turns, say("system", opening()))}

    def pair(number):
        sides = {side: say("assistant", words(6)) for side in ("chosen", "rejected")}
        return {"prompt": say("user", opening()), **sides, "margin": number / 4}

    def image_chat(number):
        Image.new("RGB", (rng.randint(20, 90), rng.randint(20, 40)), (number * 9, 80, 200)).save(
            folder / f"{number}.png"
        )
        asked = say("user", [{"type": "image"}, {"type": "text", "text": words(4)}])
        return {"messages": asked + say("assistant", [{"type": "text", "text": words(5)}]), "images": [f"{number}.png"]}

    counts = {"web-0": 30, "web-1": 200, "web-2": 90, "held-out": 10}
    files = {f"{name}.jsonl": texts(name, documents) for name, documents in counts.items()}
    files["web-2-thinned.jsonl"] = [record for number, record in enumerate(files["web-2.jsonl"]) if number % 3]
    files |= {"code.jsonl.gz": texts("code", 150), "math.jsonl.zst": texts("math", 90)}
    files |= {"chats.jsonl": [chat() for _ in range(70)], "pairs.jsonl": list(map(pair, range(50)))}
    files["feedback.jsonl"] = [
        {"prompt": words(4), "completion": f" {words(6)}", "label": n % 3 > 0} for n in range(50)
    ]
    files["images.jsonl"] = list(map(image_chat, range(24)))
    assert next(unused) <= VOCAB_SIZE
    compress = {".jsonl": bytes, ".gz": functools.partial(gzip.compress, mtime=0), ".zst": zstd.compress}
    for name, records in files.items():
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (folder / name).write_bytes(compress[Path(name).suffix](lines.encode()))


def after_a_change(places, tokens):
    """What was read stays read, whichever source has it now. No run changes its sources after their first pass."""
    read = set().union(*(place["read"] for place in places.values()))
    return {name: {"passes": places.get(name, {"passes": 0})["passes"], "read": read & tokens[name]} for name in tokens}


def record_run(name, scratch, prepared, held_out):
    def rows_of(leg):
        if name in cases.STREAMED:
            return prebake.stream(RECIPES[leg.recipe], scratch / "caches" / name, workers=1, **leg.settings)
        if name in cases.FOLLOWED:
            return prebake.follow(scratch / "datasets" / leg.recipe, **leg.settings)
        return prepared[leg.recipe].rows(**leg.settings)

    read = functools.partial(with_trainer, scratch / name) if name in cases.TRAINED else reading.with_batches
    state, places, legs = None, {}, cases.RUNS[name]
    for leg in legs:
        steps, state = read(rows_of(leg), leg.batch_size, state, leg.steps, allow_changes=state is not None)
        assert len(steps) == leg.steps
        tokens = reading.tokens_of_a_pass(leg, held_out)
        reading.follow(places := after_a_change(places, tokens), tokens, steps)
        wait_for_builders()
    print(
        name, {source: (place["passes"], len(place["read"]), len(tokens[source])) for source, place in places.items()}
    )
    run = {"state": state, "places": {key: place | {"read": ranges(place["read"])} for key, place in places.items()}}
    if name in cases.SAME_ORDER:
        # These come from a run that was never interrupted, and so do not rest on this release's own resuming.
        [leg] = legs
        run["rest"] = digests(read(rows_of(leg), leg.batch_size, None)[0][leg.steps :])
    return run


def main(scratch):
    write_inputs(scratch / "inputs")
    os.chdir(scratch / "inputs")
    (scratch / "sitecustomize.py").write_text(AT_START.format(origin=prebake.__file__))
    runpy.run_path(str(scratch / "sitecustomize.py"))
    sys.path.insert(0, str(scratch))
    os.environ["PREBAKE_CACHE"] = str(scratch / "machine-cache")

    prepared = {}
    for dataset in cases.DATASETS:
        for name in filter(None, (cases.EARLIER.get(dataset), dataset)):
            prepared[name] = prebake.prepare(RECIPES[name], scratch / "datasets" / dataset, workers=1)
    held_out = [int(document.input_ids[0]) for document in prepared["one"].documents(split="validation")]
    recorded = {
        "held_out": held_out,
        "row_settings": {name: prepared[name].info()["settings"] for name in cases.DATASETS},
        "contents": {name: contents(prepared[name]) for name in cases.DATASETS},
        **{name: record_run(name, scratch, prepared, held_out) for name in cases.RUNS},
    }

    reading.RECORDED.mkdir()
    entries = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items())
    (reading.RECORDED / "runs.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    with tarfile.open(reading.RECORDED / "folders.tar.xz", "w:xz") as archive:
        for name in ("inputs", "datasets", "caches"):
            archive.add(scratch / name, name, filter=as_archived)


if __name__ == "__main__":
    if reading.RECORDED.exists():
        sys.exit(f"{reading.RECORDED} exists, and nothing is overwritten.")
    if prebake.__version__ != "0.3.0":
        sys.exit(f"{Path(prebake.__file__).parent} is version {prebake.__version__}, and not 0.3.0.")
    with tempfile.TemporaryDirectory(prefix="release-3-") as folder:
        main(Path(folder).resolve())
