"""Shuffled batches of 8 x 2,048 with labels and positions, beside a torch-formatted `datasets` loader."""

import statistics
import time
from itertools import islice

import datasets
import pyarrow as pa
import torch
from measure import GPT2, options, repeated, row, table
from torch.utils.data import DataLoader

import prebake

SEQ_LEN, BATCH_SIZE = 2048, 8


def speed(batches, limit):
    """Millions of token places a second, the wait for the first batch included."""
    start = time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in islice(batches, limit))
    return tokens / (time.perf_counter() - start) / 1e6


def arrow_rows(data, path):
    """The same tokens, labels and positions, memory-mapped, in the types that `datasets.map` would store."""
    if not path.exists():
        rows = data.rows(packing="concat", shuffle=False)
        types = {"input_ids": pa.int32(), "labels": pa.int64(), "position_ids": pa.int64()}
        schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
        with pa.ipc.new_stream(str(path.with_suffix(".new")), schema) as writer:
            for start in range(0, len(rows), 1000):
                full = [r for r in rows[start : start + 1000] if len(r["input_ids"]) == SEQ_LEN]
                writer.write_table(pa.table([[r[name] for r in full] for name in types], schema=schema))
        path.with_suffix(".new").replace(path)
    return datasets.Dataset.from_file(str(path)).with_format("torch")


def compare(work, times, limit):
    corpus = work / "corpus.jsonl" if times == 1 else repeated(work, times)
    data = prebake.prepare(corpus, work / f"loader-x{times}", tokenizer=GPT2, seq_len=SEQ_LEN)
    theirs = arrow_rows(data, work / f"loader-x{times}.arrow")
    loaders = {  # each with its share of padding, which does not count as tokens
        "`datasets`": (DataLoader(theirs, BATCH_SIZE, shuffle=True), 0),
        "`datasets`, ids alone": (DataLoader(theirs.select_columns("input_ids"), BATCH_SIZE, shuffle=True), 0),
    }
    for packing in ("concat", "best_fit"):
        rows, padding = data.rows(packing=packing, num_rows=limit * BATCH_SIZE), data.info(packing=packing)["padding"]
        loaders[f"prebake, `{packing}`"] = Afresh(rows, threaded=False), padding
        loaders[f"prebake, `{packing}`, through its thread"] = Afresh(rows, threaded=True), padding
    # They take turns, so that a slow spell of the machine falls on all alike.
    rounds = [[speed(loader, limit) * (1 - padding) for loader, padding in loaders.values()] for _ in range(9)]
    for (name, (_, padding)), speeds in zip(loaders.items(), zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(ours / peer for ours, (peer, *_) in zip(speeds, rounds, strict=True))
        row(f"{times}×", name, f"{padding:.2%}" if padding else "", f"{statistics.median(speeds):.0f}", f"{ratio:.1f}")


class Afresh:
    """A loop that does nothing never makes the Loader start its prefetch thread, as a training step would."""

    def __init__(self, rows, threaded):
        self.rows, self.threaded = rows, threaded

    def __iter__(self):
        batches = iter(prebake.torch.Loader(self.rows, BATCH_SIZE))
        if self.threaded:
            next(batches)
            time.sleep(0.002)
        return batches


def main():
    parser = options(__doc__)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="sizes, as multiples of the corpus")
    parser.add_argument("--batches", type=int, default=3000, help="batches in one run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    table("Corpus", "Loader", "Padding", "M tokens/s", "Times `datasets`")
    for times in arguments.times:
        compare(arguments.work.resolve(), times, arguments.batches)


if __name__ == "__main__":
    main()
