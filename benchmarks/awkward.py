"""The memory that preparing takes for one large gzip file, for very many files, and for one very large unit."""

import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

from isal import igzip
from measure import GPT2, PREBAKE, measure, options, row, table


def numbered(lines, number):
    """The records with a prefix, so that no shard can be reused."""
    return lines.replace(b'{"text": "', b'{"text": "%d ' % number)


def main():
    parser = options(__doc__)
    parser.add_argument("--copies", type=int, default=25, help="of the corpus, in the gzip file")
    parser.add_argument("--files", type=int, default=100_000)
    given = parser.parse_args()
    corpus = given.work.resolve() / "corpus.jsonl"
    lines = corpus.read_bytes()
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        packed, many, out = Path(folder, "all.jsonl.gz"), Path(folder, "many"), Path(folder, "out")
        with igzip.open(packed, "wb", 1) as file:
            for copy in range(given.copies):
                file.write(numbered(lines, copy))
        many.mkdir()
        for number, line in enumerate(islice(cycle(lines.splitlines(keepends=True)), given.files)):
            (many / f"{number}.jsonl").write_bytes(numbered(line, number))

        sizes = f"{packed.stat().st_size / 1e9:.1f} GB, which unpacks to {given.copies * len(lines) / 1e9:.1f} GB"
        inputs = {
            f"One gzip file of {sizes}": [packed],
            f"{given.files:,} JSONL files": [many],
            "The corpus as one unit": [corpus, "--unit-size", "256MiB"],
        }
        table("Input", "Documents", "Tokens", "Memory")
        for name, arguments in inputs.items():
            run = measure([*PREBAKE, "prepare", *arguments, "--tokenizer", GPT2, "-o", out, "--json"], out)
            info = json.loads(run.output)
            row(name, f"{info['documents']:,}", f"{info['tokens']:,}", f"{run.memory:,.0f} MB")


if __name__ == "__main__":
    main()
