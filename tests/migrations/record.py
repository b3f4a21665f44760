"""How `inputs/` and `recorded/` were made. It runs on commit 3c73693, which is release 2, and overwrites nothing.

mkdir release-2 && git archive 3c73693 src | tar -x -C release-2
PYTHONPATH=$PWD/release-2/src python -m tests.migrations.record /srv/migrations

The argument is a new scratch folder, whose name stays in the manifests. `recorded/folders.tar.xz` holds the datasets
and the streams' caches whole, with their working files. `recorded/runs.json` holds for each run its state, what each
source had read by then and, where the order must stay, a digest of each step that followed.
"""

import functools
import gc
import gzip
import hashlib
import json
import os
import random
import runpy
import sys
import tarfile
from itertools import count, groupby, islice
from pathlib import Path

import prebake
from tests.migrations import cases, reading
from tests.migrations.cases import RECIPES
from tests.migrations.reading import HERE

RELEASE_2 = "04bf5947a8c88cd7c221143c900836c8"
# Workers and builders run this as they start. Receipts and leases would otherwise hold the machine's name.
AT_START = """
import importlib.util, os, socket

socket.gethostname = lambda: "recorder"
if importlib.util.find_spec("prebake").origin != {origin!r}:
    os._exit(2)
"""
DOCUMENTS = {
    "web-0.jsonl": 70,
    "web-1.jsonl": 600,
    "web-2.jsonl": 330,
    "web-3.jsonl": 10,
    "web-4.jsonl": 10,
    "code-1.jsonl.gz": 200,
    "code-2.jsonl.gz": 120,
    "math.jsonl.zst": 170,
    "held-out.jsonl": 15,
    "examples.jsonl": 200,
}


def source_hash():
    paths = sorted(Path(prebake.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:32]


def write_inputs(folder):
    folder.mkdir()
    rng, unused = random.Random(0), count(2)
    compress = {".jsonl": bytes, ".gz": functools.partial(gzip.compress, mtime=0), ".zst": reading.zstd.compress}
    for name, documents in DOCUMENTS.items():
        lines = []
        for _ in range(documents):
            # Most documents fit a row, and the others take up to four.
            ids = list(islice(unused, rng.randint(3, 8) if rng.random() < 0.7 else rng.randint(9, 26)))
            labels = {"labels": [-100, -100, *ids[2:]]} if name == "examples.jsonl" else {}
            lines.append(json.dumps({"input_ids": ids, **labels}, separators=(",", ":")) + "\n")
        (folder / name).write_bytes(compress[Path(name).suffix]("".join(lines).encode()))
    assert next(unused) <= reading.VOCAB_SIZE


def ranges(ids):
    runs = ([token for _, token in run] for _, run in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]))
    return [[run[0], run[-1] + 1] for run in runs]


def record_run(name, scratch, prepared, held_out):
    def rows_of(leg):
        if name in cases.STREAMED:
            return prebake.stream(RECIPES[leg.recipe], scratch / "caches" / name, workers=1, **leg.settings)
        if name in cases.FOLLOWED:
            return prebake.follow(scratch / "datasets" / leg.recipe, **leg.settings)
        return prepared[leg.recipe].rows(**leg.settings)

    read = functools.partial(reading.with_trainer, scratch / name) if name in cases.TRAINED else reading.with_loader
    state, places, legs = None, {}, cases.RUNS[name]
    for leg in legs:
        steps, state = read(rows_of(leg), leg.batch_size, state, leg.steps, allow_changes=state is not None)
        assert len(steps) == leg.steps
        reading.follow_passes(places, reading.tokens_of_a_pass(leg.recipe, held_out), steps)
        wait_for_builders()
    print(name, {source: (place["passes"], len(place["read"])) for source, place in places.items()})
    run = {"state": state, "places": {key: place | {"read": ranges(place["read"])} for key, place in places.items()}}
    if name in cases.SAME_ORDER:
        # These come from a run that was never interrupted, and so do not rest on release 2's own resuming.
        [leg] = legs
        run["rest"] = reading.digests(read(rows_of(leg), leg.batch_size, None)[0][leg.steps :])
    return run


def wait_for_builders():
    """A builder ends once its rows are gone, and may write to its cache until then."""
    gc.collect()
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass


def as_archived(member):
    if member.name.endswith(".lease"):  # one that a builder left behind would make a test wait until it runs out
        return None
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(scratch):
    for path in (HERE / "inputs", HERE / "recorded", scratch):
        if path.exists():
            sys.exit(f"{path} exists, and nothing is overwritten.")
    if source_hash() != RELEASE_2:
        sys.exit(f"{Path(prebake.__file__).parent} is not release 2. Put its src folder on PYTHONPATH.")
    write_inputs(HERE / "inputs")
    os.chdir(reading.copy_inputs(scratch / "inputs"))
    (scratch / "sitecustomize.py").write_text(AT_START.format(origin=prebake.__file__))
    runpy.run_path(str(scratch / "sitecustomize.py"))
    sys.path.insert(0, str(scratch))
    os.environ["PREBAKE_CACHE"] = str(scratch / "machine-cache")

    prepared = {}
    for dataset in cases.DATASETS:
        for name in filter(None, (cases.EARLIER.get(dataset), dataset)):
            prepared[name] = prebake.prepare(RECIPES[name], scratch / "datasets" / dataset, workers=1)
    held_out = [int(document.input_ids[0]) for document in prepared["weighted"].documents(split="validation")]
    recorded = {
        "held_out": held_out,
        "row_settings": {name: prepared[name].info()["settings"] for name in cases.DATASETS},
        **{name: record_run(name, scratch, prepared, held_out) for name in cases.RUNS},
    }

    (HERE / "recorded").mkdir()
    entries = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items())
    (HERE / "recorded/runs.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    with tarfile.open(HERE / "recorded/folders.tar.xz", "w:xz") as archive:
        for name in ("datasets", "caches"):
            archive.add(scratch / name, name, filter=as_archived)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
