"""The datasets and runs that release 2 recorded. They describe stored files, so do not change them."""

from typing import NamedTuple

# Rows are short so that a small source still has several blocks, which take 256 rows each.
SHARED = {"tokenizer": "tokenizer.json", "end_token": "<end>", "unit_size": 2048, "seq_len": 8, "seed": 7}
PATHS = {
    "web": ["web-1.jsonl", "web-2.jsonl", "web-3.jsonl"],
    "code": ["code-1.jsonl.gz", "code-2.jsonl.gz"],
    "math": ["math.jsonl.zst"],
}
# One added file comes first, and one is small enough to share a shard with an old file.
MORE_WEB = ["web-0.jsonl", *PATHS["web"], "web-4.jsonl"]


def source(name, **keys):
    return {"name": name, "paths": PATHS[name], **keys}


def recipe(*sources, **keys):
    return {**SHARED, **keys, "sources": list(sources)}


def mix(weights, **keys):
    """It has enough rows for every source to end the pass in which a run stops, in any order."""
    return recipe(*(source(name, weight=weight) for name, weight in weights.items()), num_rows=6144, **keys)


def stage(row, **weights):
    return {"stages": [{"from_row": row, "weights": weights}]}


WINDOW = {"shuffle_window": 24_000}
WEIGHTED = {"validation": 0.1, **WINDOW}
RECIPES = {
    "one": recipe(source("web"), epochs=2, validation=0.1),
    "concat": recipe(
        source("web", validation_paths=["held-out.jsonl"]),
        source("code"),
        source("math"),
        packing="concat",
        epochs=2,
        **WINDOW,
    ),
    "weighted": mix({"web": 3, "code": 2, "math": 1}, **WEIGHTED),
    "reweighted": mix({"web": 2, "code": 1, "math": 3}, **WEIGHTED),
    "two-of-three": mix({"web": 1, "code": 1}, **WEIGHTED),
    "staged": mix({"web": 3, "code": 1, "math": 0}, **stage(500, web=2, code=1, math=2)),
    "unpacked": recipe(source("code"), source("math"), packing="none", epochs=2, shuffle_window=8000),
    "gzip": recipe(source("code"), epochs=2, shuffle_window=8000),
    # Release 2 cuts many of these examples by default, and the source has no name.
    "tuning": recipe({"paths": ["examples.jsonl"]}, epochs=2),
    "small": recipe(source("web"), source("code"), epochs=2, **WINDOW),
    "grown": recipe(source("web", paths=MORE_WEB), source("code"), epochs=2, **WINDOW),
    "small-weighted": mix({"web": 3, "math": 1}),
    "grown-weighted": recipe(source("web", paths=MORE_WEB, weight=3), source("math", weight=1), num_rows=6144),
}
# Each stored dataset has the name of its recipe. Some were prepared over the dataset of an earlier recipe.
DATASETS = ["one", "concat", "weighted", "staged", "unpacked", "tuning", "grown", "grown-weighted"]
EARLIER = {"grown": "small", "grown-weighted": "small-weighted"}


class Leg(NamedTuple):
    """Some steps of a run with the same settings. A run changes from one leg to the next."""

    recipe: str
    steps: int
    settings: dict = {}  # noqa: RUF012
    batch_size: int = 32


NEW_WEIGHTS = {"weights": {"web": 2, "code": 1, "math": 3}}
PLAIN = {
    "plain-at-the-start": [Leg("one", 0)],
    "plain-one-source": [Leg("one", 15)],
    "plain-second-epoch": [Leg("one", 55)],
    "plain-other-row-settings": [Leg("one", 15, {"seq_len": 6, "seed": 1, "shuffle_window": 16_000})],
    "plain-concat": [Leg("concat", 20)],
    "plain-concat-second-epoch": [Leg("concat", 70)],
    "plain-weighted": [Leg("weighted", 15)],
    "plain-weighted-later-passes": [Leg("weighted", 100)],
    "plain-unpacked": [Leg("unpacked", 10)],
    "plain-cut-examples": [Leg("tuning", 3)],
}
CHANGED = {
    "weights": [Leg("weighted", 15), Leg("weighted", 10, NEW_WEIGHTS)],
    "weights-in-later-passes": [Leg("weighted", 90), Leg("weighted", 5, NEW_WEIGHTS)],
    "source-added": [Leg("weighted", 15, {"weights": {"web": 1, "code": 1, "math": 0}}), Leg("weighted", 10)],
    "longer-rows": [Leg("one", 15), Leg("one", 5, {"seq_len": 12})],
    "shorter-rows-second-epoch": [Leg("concat", 70), Leg("concat", 10, {"seq_len": 6})],
    "longer-rows-not-yet-read": [Leg("unpacked", 10), Leg("unpacked", 0, {"seq_len": 12})],
    "batch-size": [Leg("concat", 15), Leg("concat", 5, batch_size=56)],
    "files-added": [Leg("small", 20), Leg("grown", 10)],
    "files-added-second-epoch": [Leg("small", 70), Leg("grown", 10)],
    "files-added-weighted": [Leg("small-weighted", 20), Leg("grown-weighted", 10)],
    "files-then-rows": [Leg("small", 15), Leg("grown", 10), Leg("grown", 5, {"seq_len": 12})],
    "weights-then-rows-and-batch-size": [
        Leg("weighted", 15),
        Leg("weighted", 10, NEW_WEIGHTS),
        Leg("weighted", 5, {**NEW_WEIGHTS, "seq_len": 12}, 56),
    ],
    "rows-twice": [Leg("one", 10), Leg("one", 5, {"seq_len": 12}), Leg("one", 10, {"seq_len": 6, "packing": "concat"})],
    "stage-begun": [Leg("staged", 25)],
    "stage-begun-and-edited": [Leg("staged", 25), Leg("staged", 5, stage(500, web=2, code=2, math=1))],
}
STREAMED = {
    "stream-one-source": [Leg("one", 15)],
    "stream-concat-second-epoch": [Leg("concat", 70)],
    "stream-weighted": [Leg("weighted", 45)],
    "stream-unpacked": [Leg("unpacked", 10)],
    "stream-gzip-second-epoch": [Leg("gzip", 17)],
    "stream-cut-examples": [Leg("tuning", 3)],
    "stream-changed-twice": [Leg("two-of-three", 15), Leg("weighted", 10), Leg("reweighted", 5, batch_size=56)],
}
FOLLOWED = {
    "follower-one-source-second-epoch": [Leg("one", 55)],
    "follower-concat": [Leg("concat", 20)],
    "follower-weighted": [Leg("weighted", 45)],
    "follower-unpacked-batch-size": [Leg("unpacked", 5), Leg("unpacked", 3, batch_size=56)],
    "follower-stage-planned-midway": [Leg("weighted", 10), Leg("weighted", 10, stage(400, web=2, code=1, math=3))],
    "follower-stage-begun": [Leg("staged", 25)],
}
TRAINED = {
    "trainer-plain": [Leg("concat", 10, batch_size=64)],
    "trainer-changed": [Leg("weighted", 8, batch_size=64), Leg("weighted", 5, {**NEW_WEIGHTS, "seq_len": 12}, 64)],
}
RUNS = PLAIN | CHANGED | STREAMED | FOLLOWED | TRAINED
SAME_ORDER = [*PLAIN, "trainer-plain"]
