"""What reading, resuming and changing a run cost on ten trillion tokens, in one source and in a thousand.

The data is simulated. Its index has a real size and key for each of its tasks, but their entries repeat after some
thousands, and all shards are links to one real shard. So the work is real, and the disk's cache is always warm.
Each figure comes from a process of its own, which has nothing but the state.
"""

import json
import os
import sys
import time

import numpy as np
from measure import measure, options, row, table
from msgspec.structs import replace

import prebake
from prebake.documents import DocumentBatch
from prebake.identity import key_of
from prebake.loading.rows import order_of
from prebake.order.mixing import Cursor, Mark
from prebake.order.windows import Place, block_size
from prebake.recipe.schema import RowSettings
from prebake.store import index
from prebake.store.columns import Column, with_columns
from prebake.store.folder import LAYOUTS, MANIFEST, Folder
from prebake.store.manifest import ColumnFacts, Manifest, SourceEntry, TokenizerEntry, Totals, encode_manifest
from prebake.store.packing import PAGE_BLOCKS, Packer, write_page
from prebake.store.shard import Counts, serialize_shard, shard_path
from prebake.store.tensors import serialize

UNIT = 4 * 2**20
SHARD_DOCUMENTS = 1400  # about what a unit of web text holds, at 700 tokens each
ENTRIES = 200 * PAGE_BLOCKS
RANKS, MICRO = 512, 4
CHANGES_WINDOW = 400 * 10**6  # smaller than the default, so that forty changes are made in minutes


def synthesize(root, tokens, sources):
    settings, rng, folder = RowSettings(), np.random.default_rng(0), Folder(str(root))
    offsets = np.cumsum([0, *rng.lognormal(6.05, 1, SHARD_DOCUMENTS).astype(np.int64) + 1])
    batch = DocumentBatch(rng.integers(0, 50257, offsets[-1], np.uint16), offsets)
    shard, serialized = serialize_shard(batch, SHARD_DOCUMENTS, 50257)
    serialized.write(folder.url, shard.path)
    shard = with_columns(folder, shard, {"score": Column(rng.uniform(0, 5, SHARD_DOCUMENTS), None)})
    packer = Packer("train", settings, False)
    blocks, packed = write_page(folder, packer, [[shard]] * PAGE_BLOCKS)

    def linked(real, path):
        if not os.path.lexists(folder.join(path)):
            os.symlink(os.path.basename(real.path), folder.join(path))
        return replace(real, path=path)

    shards = [
        replace(linked(shard, shard_path(key_of(n))), columns=linked(shard.columns, f"columns/{key_of(n)}.safetensors"))
        for n in range(ENTRIES)
    ]
    pages = [linked(blocks[0].page, f"{LAYOUTS}/{key_of(number)}.rows") for number in range(ENTRIES // PAGE_BLOCKS)]
    stored = (replace(blocks[n % PAGE_BLOCKS], page=pages[n // PAGE_BLOCKS]) for n in range(ENTRIES))
    tasks = [index.TaskEntry(UNIT, 1, number, [0], {0: block}) for number, block in enumerate(stored)]
    count = tokens // sources // shard.train.tokens
    keys = np.repeat(rng.integers(2**61, size=count // 256 + 1), 256)[:count] + np.arange(count) % 256 * UNIT
    listing = index.Listing(np.full(count, UNIT), np.ones(count, np.uint8), keys)
    few = folder.open(index.Index(listing, tasks, shards).write(folder))
    tensors = {name: few.read(name) for name in few.tensors} | {"contents": keys}
    index_file = folder.store("index", serialize(tensors, {}))

    kept = Counts(*(count * amount for amount in (SHARD_DOCUMENTS, shard.train.tokens, shard.train.tokens)))
    key = packer.key_with(block_size(settings.seq_len, None, settings.packing))
    totals = Totals(kept.documents, kept, key, {name: n * count // PAGE_BLOCKS for name, n in packed.items()})
    about = {"kind": "text", "fine_tuning": False, "skips": {}, "notes": {}, "unit_size": UNIT}
    about |= {
        "totals": {"train": totals, "validation": Totals()},
        "columns": {"score": ColumnFacts("number")},
        "fingerprint": index.Fingerprint.of(listing, "", "c"),
    }
    entries = [
        SourceEntry(name=f"s{n}", weight=1.0 + n % 7, index_file=linked(index_file, f"index/{n}.safetensors"), **about)
        for n in range(sources)
    ]
    tokenizer = TokenizerEntry(name="synthetic", folder="", files={}, vocab_size=50257, end_id=50256, pad_id=50256)
    (root / MANIFEST).write_bytes(
        encode_manifest(Manifest(tokenizer=tokenizer, rows=settings, recipe={}, sources=entries))
    )


def own_figure(name):
    with open("/proc/self/status" if name == "VmHWM" else "/proc/self/io") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(name))


def job(root, settings, state, ranks, steps, halfway):
    """Resume a state, read some steps and save the next state, as one rank."""
    read, tasks = index._List._read, index._List.__len__
    index._List.__len__ = lambda self: 2**40 if self._name == "tasks" else tasks(self)
    index._List._read = lambda self, start, stop: read(self, start % ENTRIES, start % ENTRIES + stop - start)
    began = time.process_time()
    rows = prebake.open(root).rows(num_rows=10**10, **settings)
    if halfway:  # reading up to there would take hours
        order = order_of(rows)
        turns = {name: reading.passes.turns(0) // 2 for name, reading in order.readings.items()}
        cursors = {name: Cursor(Place(0, 1, turn, turn * UNIT // 2)) for name, turn in turns.items()}
        rows = prebake.Rows(order.resumed({}, [Mark(0, None, cursors)]))
    batches = prebake.Batches(rows, MICRO * ranks, MICRO, 0, ranks, prefetch=0)
    if state:
        with open(state) as file:
            batches.load_state_dict(json.load(file), allow_changes=True)
    calls, coming = own_figure("syscr"), iter(batches)
    next(coming)
    first = time.process_time() - began
    for _ in range(steps - 1):
        next(coming)
    calls, saved = own_figure("syscr") - calls, json.dumps(batches.state_dict())
    with open(f"{root}/state.json", "w") as file:
        file.write(saved)
    print(json.dumps({"seconds": first, "calls": calls, "memory": own_figure("VmHWM") / 1000, "state": len(saved)}))


def run(root, resume=False, ranks=RANKS, steps=1, halfway=False, **settings):
    arguments = json.dumps([str(root), settings, resume and str(root / "state.json"), ranks, steps, halfway])
    return json.loads(measure([sys.executable, __file__, "--job", arguments]).output.splitlines()[-1])


def described(figures):
    return f"{figures['seconds']:.1f} s, {figures['memory']:.0f} MB, a state of {figures['state'] / 1000:,.0f} kB"


def main():
    parser = options(__doc__)
    parser.add_argument("--tokens", type=int, default=10**13)
    parser.add_argument("--sources", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--changes", type=int, default=40)
    parser.add_argument("--job", help="for this script's own processes")
    arguments = parser.parse_args()
    if arguments.job:
        return job(*json.loads(arguments.job))
    results = {}
    for sources in arguments.sources:
        root = arguments.work.resolve() / f"simulated-{arguments.tokens}-{sources}"
        if not (root / MANIFEST).exists():
            synthesize(root, arguments.tokens, sources)
        among, alone = (run(root, ranks=ranks, steps=500) for ranks in (RANKS, 1))
        figures = {
            f"Read calls of one rank among {RANKS}, against one alone": f"{among['calls'] / alone['calls']:.1f} times"
        }
        figures["First step of a new run"] = described(among)
        figures["First step with a new `where`"] = described(run(root, where="score >= 3"))
        run(root, steps=100, halfway=True)
        figures["First step after a resume, halfway"] = described(run(root, resume=True))
        figures["First step after a change of `seq_len`, halfway"] = described(run(root, resume=True, seq_len=4096))
        for change in range(arguments.changes + 1):
            settings = {"seq_len": 2048 << change % 2, "shuffle_window": CHANGES_WINDOW}
            run(root, resume=change > 0, steps=2, **settings)
            if change in (4, arguments.changes):
                figures[f"First step after a resume, after {change} changes"] = described(run(root, True, **settings))
        for name, figure in figures.items():
            results.setdefault(name, []).append(figure)
    table("", *(f"{sources:,} source{'s' * (sources > 1)}" for sources in arguments.sources))
    for name, cells in results.items():
        row(name, *cells)
    return None


if __name__ == "__main__":
    main()
