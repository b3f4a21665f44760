"""How well input that is sorted by topic gets mixed: the distance of each batch's topics from the corpus's.

The distance is the total variation: 0 is the corpus's own mix, 1 nothing in common with it. Each document is a row.
"""

import json
import shutil

import datasets
import numpy as np
from measure import GPT2, options, row, table

import prebake

BATCH = 256
SEEDS = range(3)


def write_sorted(work, folder, files):
    """Each text starts with its topic's letter, so that its first token tells the topic."""
    topics = (work / "topics.txt").read_text().split()
    letters = {topic: chr(ord("A") + number) for number, topic in enumerate(sorted(set(topics)))}
    with (work / "corpus.jsonl").open() as lines:
        texts = [f"{letters[topic]}\n{json.loads(line)['text']}" for topic, line in zip(topics, lines, strict=True)]
    texts.sort(key=lambda text: text[0])
    folder.mkdir(parents=True)
    for number, part in enumerate(np.array_split(np.arange(len(texts)), files)):
        (folder / f"{number:03}.jsonl").write_text("".join(json.dumps({"text": texts[i]}) + "\n" for i in part))


def distance(topics):
    _, topics = np.unique(topics, return_inverse=True)
    corpus = np.bincount(topics) / len(topics)
    batches = topics[: len(topics) // BATCH * BATCH].reshape(-1, BATCH)
    return np.mean([np.abs(np.bincount(batch, minlength=len(corpus)) / BATCH - corpus).sum() / 2 for batch in batches])


def readers(folder, out):
    settings = {"tokenizer": GPT2, "packing": "none", "seq_len": 2**17}

    def topics(rows):
        return [row["input_ids"][0] for row in rows]

    def peer(seed, buffer):
        data = datasets.load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=True)
        return [record["text"][0] for record in data.shuffle(seed=seed, buffer_size=buffer)]

    return {
        "Prepared dataset": lambda seed: topics(prebake.prepare(folder, out, **settings).rows(seed=seed)),
        "Stream": lambda seed: topics(prebake.stream(folder, out, seed=seed, **settings)),
        "`datasets` streaming, buffer of 1,000 (its default)": lambda seed: peer(seed, 1000),
        "`datasets` streaming, buffer of 10,000": lambda seed: peer(seed, 10_000),
    }


def main():
    work = options(__doc__).parse_args().work.resolve()
    scratch = work / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    results, layouts = {}, (1, 15, 100)
    for files in layouts:
        write_sorted(work, scratch / f"in-{files}", files)
        for name, read in readers(scratch / f"in-{files}", scratch / f"out-{files}").items():
            results.setdefault(name, []).append(np.mean([distance(read(seed)) for seed in SEEDS]))
    table("", *(f"{files} sorted file{'s' * (files > 1)}" for files in layouts))
    for name, distances in results.items():
        row(name, *(f"{value:.2f}" for value in distances))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
