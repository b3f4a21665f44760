"""Open a billion documents and seek to a step, also after the run has changed.

The counts are synthetic: the manifest lists as many shards and pages as such a dataset has, but all of them are links
to one real shard and one real page. So the work of opening and seeking is real, and the disk's cache is always warm.
"""

import json
import os
import sys

import numpy as np
from measure import measure, options, row, table
from msgspec.structs import replace

from prebake.documents import DocumentBatch
from prebake.identity import key_of, layout_key
from prebake.recipe.schema import RowSettings
from prebake.store.folder import LAYOUTS, MANIFEST, SHARDS, Folder
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, encode_manifest, read_manifest, version_of
from prebake.store.pages import PAGE_BLOCKS, pack_page
from prebake.store.shard import serialize_shard, shard_path
from prebake.store.versions import replace_manifest

SHARD_DOCUMENTS = 1400  # about what 4 MiB of web text holds, at 700 tokens each
BATCH_SIZE = 256
SEEK = f"""
import json, sys, time
import prebake, prebake.loading.dataset
times = [time.perf_counter()]
data = prebake.open(sys.argv[1])
rows = data.rows(shuffle_window=sys.argv[2] or None)
times.append(time.perf_counter())
start = len(rows) * 7 // 8
assert len(rows[start : start + {BATCH_SIZE}]) == {BATCH_SIZE}
times.append(time.perf_counter())
info = data.info()
times.append(time.perf_counter())
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([info["documents"], len(rows), [b - a for a, b in zip(times, times[1:])], peak / 1000]))
"""
# Each process resumes a state and saves the next. It reports CPU seconds, without its imports.
RESUME = f"""
import json, sys, time
import prebake, prebake.torch
root, version, weights, size, state = json.loads(sys.argv[1])
times = [time.process_time()]
rows = prebake.open(root, version=version).rows(weights=weights)
loader = prebake.torch.Loader(rows, size, {BATCH_SIZE}, rank=1, world_size=2, prefetch=0)
times.append(time.process_time())
loader.load_state_dict(state, allow_changes=True) if state else loader.skip(len(loader) // 2)
next(iter(loader))
times.append(time.process_time())
loader.skip(1000)
print(json.dumps([[b - a for a, b in zip(times, times[1:])], loader.state_dict()]))
"""


def synthesize(root, documents):
    settings, rng = RowSettings(), np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.lognormal(6.05, 1, SHARD_DOCUMENTS).astype(np.int64) + 1])
    tokens = rng.integers(0, 50257, offsets[-1], np.uint16)
    batch = DocumentBatch(tokens, offsets)
    shard, serialized = serialize_shard(batch, SHARD_DOCUMENTS, 50257)
    serialized.write(str(root), shard.path)
    page = pack_page(Folder(str(root)), str(root), [shard] * PAGE_BLOCKS, "train", settings, False)
    count = -(-documents // (SHARD_DOCUMENTS * PAGE_BLOCKS))
    shards = [replace(shard, path=shard_path(key_of(number))) for number in range(count * PAGE_BLOCKS)]
    pages = [replace(page, path=f"{LAYOUTS}/{key_of(number)}.rows") for number in range(count)]
    for real, copies in ((shard, shards), (page, pages)):
        for copy in copies:
            if not os.path.lexists(path := f"{root}/{copy.path}"):
                os.symlink(os.path.basename(real.path), path)
    layouts = {layout_key(settings, "train"): pages, layout_key(settings, "validation"): []}
    source = SourceEntry(
        name="web", kind="text", fine_tuning=False, weight=None, skips={}, notes={}, shards=shards, layouts=layouts
    )
    tokenizer = TokenizerEntry(name="synthetic", folder="", files={}, vocab_size=50257, end_id=50256, pad_id=50256)
    manifest = Manifest(tokenizer=tokenizer, rows=settings, recipe={}, sources=[source])
    (root / MANIFEST).write_bytes(encode_manifest(manifest))


def add_source(root, changed):
    """Makes `changed` a dataset with two versions: that of `root`, and one with another source a hundredth as large."""
    manifest = read_manifest(str(root))
    [web], changed = manifest.sources, str(changed)
    if not os.path.exists(changed):
        os.mkdir(changed)
        for folder in (SHARDS, LAYOUTS):
            os.symlink(root / folder, f"{changed}/{folder}")
        layouts = {key: pages[: len(pages) // 100] for key, pages in web.layouts.items()}
        shards = web.shards[: PAGE_BLOCKS * max(map(len, layouts.values()))]
        math = replace(web, name="math", shards=shards, layouts=layouts)
        for sources in ([web], [web, math]):
            replace_manifest(changed, encode_manifest(replace(manifest, sources=sources)))
    return version_of(manifest)


def resume_through_changes(root):
    changed = root.with_name(f"{root.name}-changed")
    first, state = add_source(root, changed), None
    table("Resuming with", "Open", "Load the state and read a batch", "State")
    for change, version, weights, size in [
        (None, first, None, 2 * BATCH_SIZE),
        ("No change", first, None, 2 * BATCH_SIZE),
        ("A source added, and a larger batch", None, {"web": 9, "math": 1}, 4 * BATCH_SIZE),
        ("Other weights, and a larger batch", None, {"web": 1, "math": 1}, 8 * BATCH_SIZE),
        ("No further change", None, {"web": 1, "math": 1}, 8 * BATCH_SIZE),
    ]:
        arguments = json.dumps([str(changed), version, weights, size, state])
        seconds, state = json.loads(measure([sys.executable, "-c", RESUME, arguments]).output)
        if change:
            row(change, *(f"{s:.2f} s" for s in seconds), f"{len(json.dumps(state))} bytes")


def main():
    parser = options(__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[10**7, 10**9])
    arguments = parser.parse_args()
    table("Documents (synthetic)", "Rows", "Window", "Open", f"Seek and read {BATCH_SIZE} rows", "`info`", "Memory")
    for documents in arguments.documents:
        root = arguments.work.resolve() / f"synthetic-{documents}"
        if not (root / MANIFEST).exists():
            synthesize(root, documents)
        for window in ("", "20GB"):
            found, rows, seconds, memory = json.loads(
                measure([sys.executable, "-c", SEEK, root, window], runs=3).output
            )
            row(f"{found:,}", f"{rows:,}", window or "all", *(f"{s:.2f} s" for s in seconds), f"{memory:.0f} MB")
    resume_through_changes(root)


if __name__ == "__main__":
    main()
