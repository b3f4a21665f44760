"""The datasets and runs that release 3 recorded. They describe stored files, so do not change them.

The word `w7` has the id 7. Ids from FIRST_OWN on stand once in all the input, and lower ones are what records share:
roles, prompts and the tokens of images.
"""

from tests.migrations.cases import Leg

FIRST_OWN = 200
VOCAB_SIZE = 12_000
SHARED = {"tokenizer": "words", "unit_size": 2048, "seq_len": 16, "seed": 7, "shuffle_window": 12_000}
PATHS = {
    "web": ["web-1.jsonl", "web-2.jsonl"],
    "code": ["code.jsonl.gz"],
    "math": ["math.jsonl.zst"],
    "chats": ["chats.jsonl"],
    "pairs": ["pairs.jsonl"],
    "feedback": ["feedback.jsonl"],
    "images": ["images.jsonl"],
}


def source(name, **keys):
    return {"name": name, "paths": PATHS[name], **keys}


def recipe(*sources, **keys):
    return {**SHARED, **({} if "num_rows" in keys else {"epochs": 2}), **keys, "sources": list(sources)}


def mix(weights, **keys):
    """It has enough rows for every source to end the pass in which a run stops, in any order."""
    return recipe(*(source(name, weight=weight) for name, weight in weights.items()), num_rows=1536, **keys)


RECIPES = {
    "one": recipe(source("web", validation=0.1)),
    "concat": recipe(source("web", validation_paths=["held-out.jsonl"]), source("code"), packing="concat"),
    "weighted": mix({"web": 3, "code": 2, "math": 1}),
    "staged": mix({"web": 3, "math": 0}, stages=[{"from_row": 60, "weights": {"web": 1, "math": 2}}]),
    "small": recipe(source("web"), source("code")),
    # A file is added in front, and another has lost every third record.
    "edited": recipe(source("web", paths=["web-0.jsonl", "web-1.jsonl", "web-2-thinned.jsonl"]), source("code")),
    "deduplicated": recipe(source("web", paths=[*PATHS["web"], "web-2-thinned.jsonl"]), dedupe="exact"),
    "kept": recipe(source("web", id="id", keep=["score", "meta.language"])),
    "chats": recipe(source("chats"), seq_len=64),
    "pairs": recipe(source("pairs"), seq_len=64),
    "feedback": recipe(source("feedback"), seq_len=64),
    "images": recipe(source("images"), tokenizer="processor", seq_len=128),
}
# Each stored dataset has the name of its recipe. One was prepared over the dataset of an earlier recipe.
EARLIER = {"edited": "small"}
DATASETS = [name for name in RECIPES if name not in EARLIER.values()]

NEW_WEIGHTS = {"weights": {"web": 1, "code": 1, "math": 2}}
GOOD = {"where": "score >= 2"}
BY_LANGUAGE = {"by": "meta.language", "weights": {"web/en": 1, "web/de": 3}, "num_rows": 1536}
SHARING = {"share_prefixes": True}


def leg(recipe, steps, batch_size=8, **settings):
    return Leg(recipe, steps, settings, batch_size)


PLAIN = {
    "plain-at-the-start": [leg("one", 0)],
    "plain-one-source": [leg("one", 9)],
    "plain-second-epoch": [leg("one", 30)],
    "plain-other-row-settings": [leg("one", 9, seq_len=12, seed=1, packing="none")],
    "plain-concat": [leg("concat", 12)],
    "plain-weighted": [leg("weighted", 12)],
    "plain-weighted-later-passes": [leg("weighted", 70)],
    "plain-stage-begun": [leg("staged", 12)],
    "plain-deduplicated": [leg("deduplicated", 9)],
    "plain-where": [leg("kept", 5, **GOOD)],
    "plain-by": [leg("kept", 9, **BY_LANGUAGE)],
    "plain-chats": [leg("chats", 3, 4)],
    "plain-chats-sharing": [leg("chats", 2, 4, **SHARING)],
    "plain-pairs": [leg("pairs", 3, 5)],  # a step has all chosen sides first, so none must span two passes
    "plain-pairs-sharing": [leg("pairs", 2, 2, **SHARING)],
    "plain-feedback": [leg("feedback", 2, 2)],
    "plain-images": [leg("images", 2, 2)],
}
CHANGED = {
    "weights": [leg("weighted", 12), leg("weighted", 5, **NEW_WEIGHTS)],
    "source-added": [leg("weighted", 12, weights={"web": 1, "code": 1, "math": 0}), leg("weighted", 5)],
    "batch-size": [leg("concat", 9), leg("concat", 3, 12)],
    "rows-twice": [leg("one", 6), leg("one", 3, seq_len=24), leg("one", 5, seq_len=12, packing="concat")],
    "rows-not-yet-read": [leg("concat", 45), leg("concat", 0, seq_len=24)],
    "files-edited": [leg("small", 12), leg("edited", 5)],
    "where-tightened": [leg("kept", 6), leg("kept", 2, **GOOD)],
    "where-lifted": [leg("kept", 5, **GOOD), leg("kept", 3)],
    "by-added": [leg("kept", 6), leg("kept", 3, **BY_LANGUAGE)],
    "sharing-begun": [leg("chats", 2, 4), leg("chats", 1, 4, **SHARING)],
    "pairs-in-longer-rows": [leg("pairs", 2, 4), leg("pairs", 1, 2, seq_len=96)],
}
STREAMED = {
    "stream-one-source": [leg("one", 9)],
    "stream-concat-second-epoch": [leg("concat", 45)],
    "stream-changed": [leg("weighted", 12), leg("weighted", 5, 12, **NEW_WEIGHTS, seq_len=24)],
    "stream-where": [leg("kept", 5, **GOOD)],
    "stream-chats-sharing": [leg("chats", 2, 4, **SHARING)],
}
FOLLOWED = {
    "follower-concat": [leg("concat", 12)],
    "follower-changed": [leg("weighted", 12), leg("weighted", 5, 12, **NEW_WEIGHTS)],
    "follower-by": [leg("kept", 9, **BY_LANGUAGE)],
}
TRAINED = {
    "trainer-plain": [leg("concat", 6, 16)],
    "trainer-changed": [leg("weighted", 6, 16), leg("weighted", 3, 16, **NEW_WEIGHTS, seq_len=24)],
}
RUNS = PLAIN | CHANGED | STREAMED | FOLLOWED | TRAINED
SAME_ORDER = [*PLAIN, "trainer-plain"]
