"""How the driver scales: planning, scheduling, the manifest and opening, for up to 100,000 units.

The inputs are sparse files. The planner, the scheduler and the manifest are the real ones; the workers are replaced by
a function that reads nothing and reports a typical shard. Times are the driver's CPU time, without that function's.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from measure import GPT2, measure, options, row, table

import prebake
from prebake.api import load_recipe
from prebake.builder import prepare as pipeline
from prebake.builder import queue
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import make_plan
from prebake.builder.queue import finished
from prebake.builder.schedule import Part, share_of
from prebake.identity import key_of
from prebake.places import Place
from prebake.store.folder import LAYOUTS
from prebake.store.index import StoredBlock
from prebake.store.outline import RECEIPTS, BuiltUnit, Receipt, receipt_path
from prebake.store.packing import block_key, write_page
from prebake.store.sealed import seal
from prebake.store.shard import CompanionEntry, Counts, Shard, shard_path
from prebake.store.tensors import Stored

UNIT = 4 * 2**20
UNITS_PER_FILE = 50
TOKENS = 1_000_000  # of a unit


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.truncate(size)


class MadeUpWorkers:
    workers = 1000
    seconds = 0.0

    def __init__(self, _name, builder, **_):
        self.builder, self.out = builder, Path(builder.folder.url)
        (self.out / RECEIPTS).mkdir(parents=True, exist_ok=True)

    def submit(self, call, overlap=False):
        start = time.process_time()
        result = call(self)
        MadeUpWorkers.seconds += time.process_time() - start
        return finished(result)

    def close(self):
        pass

    def build_task(self, task):
        key = key_of(task)
        shard = Shard(
            shard_path(key),
            2 * TOKENS,
            key[:16],
            Counts(1000, TOKENS, TOKENS),
            companion=CompanionEntry(key, 6000, key[:16]),
        )
        for file in shard.files():
            sparse(self.out / file.path, file.size)
        span = task.ranges[0]
        places = (Place(span.file.url, "line", None, span.start, span.start),)
        built = [BuiltUnit(shard, task.size, task.size, 1000, places=places)]
        (self.out / receipt_path(self.builder.receipts.name(task))).write_bytes(seal(Receipt(built, task.size, "", "")))
        return built

    def on_folder(self, function, *arguments):
        return self._page(*arguments) if function is write_page else self._census(*arguments)

    def _census(self, first, shards, share):
        """A batch without repeats, and its share of the sampled hashes."""
        hashes = np.random.default_rng(first).integers(0, 2**62, int(1000 * len(shards) * share))
        return np.zeros((0, 3), np.int64), np.stack((hashes, first * 2**32 + np.arange(len(hashes))))

    def _page(self, packer, blocks):
        keys, rows = list(map(block_key, blocks)), TOKENS // packer.settings.seq_len + 1
        page = Stored(f"{LAYOUTS}/{key_of(keys)}.rows", 30_000 * len(blocks), key_of(keys)[:16])
        sparse(self.out / page.path, page.size)
        counts = {"rows": rows, "documents": 1000, "tokens": TOKENS, "trained_tokens": TOKENS}
        stored = [StoredBlock(key, page, n * rows, n, rows, TOKENS, 1000) for n, key in enumerate(keys)]
        return stored, Counter({name: count * len(blocks) for name, count in counts.items()})


def write_inputs(folder, units):
    """Only the first unit holds records, for the planner to recognise."""
    line = json.dumps({"text": "word " * 800}).ljust(4095) + "\n"
    for number in range(units // UNITS_PER_FILE):
        path = folder / f"part-{number:06}.jsonl"
        folder.mkdir(exist_ok=True)
        path.write_text(line * (UNIT // len(line) + 1 if number == 0 else 20))
        sparse(path, UNIT * UNITS_PER_FILE)


def step(name, folder):
    """Runs in a process of its own. Prints seconds and MB."""
    queue.start_executor = MadeUpWorkers
    recipe = load_recipe(folder / "in", {"tokenizer": GPT2, "unit_size": UNIT})
    if name == "last part":
        (folder / "out/manifest.json").unlink()
    start = time.process_time()
    if name == "plan":
        share_of(make_plan(find_inputs(recipe)).tasks, Part(0, 100))
    elif name == "open":
        assert len(prebake.open(folder / "out").rows())
    else:
        outcome = pipeline.prepare(recipe, str(folder / "out"))
        assert outcome.unchanged == (name == "unchanged")
        assert len(outcome.manifest.sources[0].shards) == UNITS_PER_FILE * len(os.listdir(folder / "in"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{time.process_time() - start - MadeUpWorkers.seconds:.2f} s, {peak / 1e6:.0f} MB")


def main():
    parser = options(__doc__)
    parser.add_argument("--units", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--step", help="run one step on the folder --work")
    args = parser.parse_args()
    if args.step:
        return step(args.step, args.work)
    steps = ("plan", "whole run", "last part", "unchanged", "open")
    args.work.mkdir(parents=True, exist_ok=True)
    table("units", *steps, "manifest")
    for units in args.units:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            write_inputs(Path(folder, "in"), units)
            cells = [measure([sys.executable, __file__, "--step", name, "--work", folder]).output for name in steps]
            size = Path(folder, "out/manifest.json").stat().st_size
            row(f"{units:,}", *map(str.strip, cells), f"{size / 1e6:.2f} MB")
    return None


if __name__ == "__main__":
    main()
