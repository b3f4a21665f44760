"""Preparing text, as whole processes, beside `datasets` and datatrove."""

import gzip
import json
import shutil
import statistics

import numpy as np
import pyarrow as pa
from measure import GPT2, PREBAKE, SMOL, beside_peers, driver_share, measure, options, repeated, row, table


def random_words(path, megabytes):
    """Words that hardly ever repeat. They fill the engine's cache, which copies of one corpus might never do."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(megabytes):
            letters = random.integers(ord("a"), ord("z") + 1, (250, 500, 8), np.uint8)  # documents, words, letters
            letters[..., 0] = ord(" ")
            file.writelines(b'{"text": "%s"}\n' % document.tobytes() for document in letters)
    return path


def main():
    parser = options(__doc__)
    parser.add_argument("--tokenizer", action="append", default=[], help="a further one: a hub name or a folder")
    parser.add_argument("--quick", action="store_true", help="the peers only for GPT-2 on JSONL")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    corpus, out = work / "corpus.jsonl", work / "scratch"
    for suffix, compress in (
        (".gz", lambda data: gzip.compress(data, 6)),
        (".zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ):
        if not (path := work / f"corpus.jsonl{suffix}").exists():
            path.write_bytes(compress(corpus.read_bytes()))

    def prepare(path, tokenizer):
        # Some of the corpus spells </s>, which is Llama 2's end token.
        return [*PREBAKE, "prepare", path, "--tokenizer", tokenizer, "--special-tokens", "text", "-o", out]

    jobs = [(corpus.name, name) for name in (GPT2, SMOL, *arguments.tokenizer)]
    jobs += [(name, GPT2) for name in ("corpus.parquet", "corpus.jsonl.gz", "corpus.jsonl.zst")]
    table("Input", "Tokenizer", "prebake", "`datasets`", "datatrove")
    first = {}
    for name, tokenizer in jobs:
        peers = () if arguments.quick and first else ("run_clm", "datatrove")
        ours, others = beside_peers(prepare(work / name, tokenizer), peers, work / name, tokenizer, out)
        cells = [f"{peer.seconds:.0f} s ({peer.seconds / ours.seconds:.0f}×)" for peer in others.values()]
        row(name, tokenizer.rpartition("/")[2], f"{ours.seconds:.2f} s", *cells)
        first = first or {"prebake": ours, **others}

    table("GPT-2, JSONL", "Seconds", "Memory, MB", "Disk, MB")
    first["prebake, ten times the input"] = measure(prepare(repeated(work, 10), GPT2), out)
    for name, result in first.items():
        row(name, f"{result.seconds:.2f}", f"{result.memory:.0f}", f"{result.disk:.0f}")

    table("Random words", "Memory, MB")
    for megabytes in (200, 2000):
        words = random_words(work / "words.jsonl", megabytes)
        row(f"{megabytes:,} MB", f"{measure(prepare(words, GPT2), out).memory:.0f}")
        words.unlink()

    rounds = []  # they take turns, so that a slow spell of the machine falls on all alike
    for _ in range(7):
        smol = measure(prepare(corpus, SMOL), out)
        ours = measure(prepare(corpus, GPT2), out)
        rounds.append(smol.seconds / ours.seconds)
    info = measure([*PREBAKE, "info", out, "--json"], runs=5)
    table("GPT-2, JSONL", "")
    row("SmolLM2's time, beside GPT-2's", f"{statistics.median(rounds):.2f}×")
    row("The work of the driver, which is serial", driver_share(repeated(work, 10), GPT2, work / "scratch-2"))
    row("Disk", f"{ours.disk * 1e6 / json.loads(info.output)['tokens']:.2f} bytes a token")
    row("An unchanged rerun", f"{measure(prepare(corpus, GPT2), runs=5).seconds:.2f} s")
    row("`prebake info`", f"{info.seconds:.2f} s")
    row("`prebake --help`", f"{measure([*PREBAKE, '--help'], runs=5).seconds:.2f} s")
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
