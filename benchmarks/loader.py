"""Shuffled batches of 8 x 2,048 with labels and positions, beside a torch-formatted `datasets` loader."""

import statistics
import time
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import torch
from measure import GPT2, options, repeated, row, table

import prebake

SEQ_LEN, BATCH_SIZE = 2048, 8


def speed(make_batches, limit):
    """Millions of token places a second, the wait for the first batch included: the median of five runs."""
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        tokens = sum(batch["input_ids"].numel() for batch in islice(make_batches(), limit))
        runs.append(tokens / (time.perf_counter() - start) / 1e6)
    return statistics.median(runs)


def arrow_rows(data, path):
    """The same tokens, memory-mapped, in the columns and types that run_clm.py leaves."""
    if not path.exists():
        rows = data.rows(packing="concat", shuffle=False)
        types = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int64()}
        schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
        with pa.ipc.new_stream(str(path.with_suffix(".new")), schema) as writer:
            for start in range(0, len(rows), 1000):
                ids = [r["input_ids"] for r in rows[start : start + 1000] if len(r["input_ids"]) == SEQ_LEN]
                writer.write_table(pa.table([ids, [np.ones(SEQ_LEN, np.int8)] * len(ids), ids], schema=schema))
        path.with_suffix(".new").replace(path)
    return datasets.Dataset.from_file(str(path)).with_format("torch")


def peer_speed(rows, limit):
    return speed(lambda: torch.utils.data.DataLoader(rows, BATCH_SIZE, shuffle=True), limit)


def compare(work, times, limit):
    corpus = work / "corpus.jsonl" if times == 1 else repeated(work, times)
    data = prebake.prepare(corpus, work / f"loader-x{times}", tokenizer=GPT2, seq_len=SEQ_LEN)
    theirs = arrow_rows(data, work / f"loader-x{times}.arrow")
    peer, ids_alone = peer_speed(theirs, limit), peer_speed(theirs.select_columns("input_ids"), limit)
    row(f"{times}x", "`datasets`, as `run_clm.py` leaves it", "", f"{peer:.1f}", "1.0")
    row(f"{times}x", "`datasets`, ids alone", "", f"{ids_alone:.1f}", f"{ids_alone / peer:.1f}")
    for packing in ("concat", "best_fit"):
        rows, padding = data.rows(packing=packing, num_rows=limit * BATCH_SIZE), data.info(packing=packing)["padding"]
        ours = speed(lambda rows=rows: prebake.torch.Loader(rows, BATCH_SIZE), limit) * (1 - padding)
        row(f"{times}x", f"prebake, `{packing}`", f"{padding:.2%}", f"{ours:.1f}", f"{ours / peer:.1f}")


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
