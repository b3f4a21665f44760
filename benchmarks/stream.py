"""Streams: tokens a second beside `datasets` streaming, and the wait for the first row."""

import gzip
import shutil
import sys

import pyarrow.parquet as pq
from measure import GPT2, PEERS, measure, options, repeated, row, table

EPOCH = """
import sys, prebake
print(sum(len(row["input_ids"]) for row in prebake.stream(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3])))
"""
FIRST_ROW = "import sys, prebake; prebake.stream(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3])[0]"
COPIES = 38  # 8 GB


def large_inputs(work):
    yield "JSONL", work / "corpus.jsonl"
    yield "JSONL", repeated(work, COPIES)
    if not (parquet := work / "large.parquet").exists():
        corpus = pq.read_table(work / "corpus.parquet")
        with pq.ParquetWriter(parquet, corpus.schema) as writer:
            for _ in range(COPIES):
                writer.write_table(corpus, row_group_size=1000)
    yield "Parquet", parquet
    folder, one = work / "gzip-files", work / "large.jsonl.gz"
    if not one.exists():
        folder.mkdir()
        lines = (work / "corpus.jsonl").read_bytes().splitlines(keepends=True)
        eighths = [gzip.compress(b"".join(lines[part::8]), 1) for part in range(8)]
        for number in range(8 * COPIES):
            (folder / f"{number}.jsonl.gz").write_bytes(eighths[number % 8])
        one.write_bytes(b"".join(eighths) * COPIES)
    yield f"{8 * COPIES} gzip files", folder
    yield "One gzip file", one


def main():
    work = options(__doc__).parse_args().work.resolve()
    corpus, out = work / "corpus.jsonl", work / "scratch"
    table("One epoch of the corpus", "Seconds", "Tokens a second")
    rates = []
    for name, command, runs in (
        ("prebake.stream", [sys.executable, "-c", EPOCH, corpus, out, GPT2], 3),
        ("`datasets` streaming", [*PEERS, "datasets_stream", corpus, GPT2, out], 1),
    ):
        result = measure(command, out, runs)
        rates.append(int(result.output) / result.seconds)
        row(name, f"{result.seconds:.1f}", f"{rates[-1]:,.0f}")
    row("Ratio", "", f"{rates[0] / rates[1]:.0f}×")

    table("Input", "GB stored", "Seconds to the first row")
    for name, path in large_inputs(work):
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        # Each run gets a cache of its own, since the last one's builder may still be leaving.
        waits = [measure([sys.executable, "-c", FIRST_ROW, path, out / f"{path.name}-{run}", GPT2]) for run in range(3)]
        row(name, f"{size / 1e9:.1f}", f"{sorted(waits)[1].seconds:.1f}")
    shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    main()
