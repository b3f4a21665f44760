"""Release 0.1 left out the tokens that only tokenizer_config.json lists. Data that spells none keeps its states.

Without the list, the tokenizer is the one that that release saw, and has the key that it gave.
"""

import json
import shutil
from itertools import islice

import pytest

import prebake
from prebake.torch import Loader
from tests.support import ROOT, sentences, write_jsonl

PLAIN = ROOT / "tests/golden/inputs/tokenizer"
SMALL = {"unit_size": "2kB", "seq_len": 64, "shuffle_window": "8kB"}

pytestmark = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture
def listing(tmp_path):
    folder = shutil.copytree(PLAIN, tmp_path / "tokenizer")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = config.get("added_tokens_decoder", {}) | {"99999": {"content": "<plan>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def read(rows, steps, state=None, allow_changes=False):
    loader = Loader(rows, 2, prefetch=0)
    if state:
        loader.load_state_dict(state, allow_changes=allow_changes)
    return [batch["input_ids"].tolist() for batch in islice(loader, steps)], loader.state_dict()


def recipe_of(folder, weights, ending=""):
    sources = []
    for seed, (name, weight) in enumerate(weights.items()):
        path = write_jsonl(folder / f"{name}.jsonl", [text + ending for text in sentences(40, seed, longest=20)])
        sources.append({"name": name, "paths": [path], "weight": weight})
    return {"sources": sources, **SMALL}


def test_prepared_data_resumes_and_takes_new_files(tmp_path, listing):
    recipe, out = recipe_of(tmp_path, {"a": None}), tmp_path / "out"
    before = prebake.prepare(recipe, out, tokenizer=PLAIN, workers=1).rows()
    unbroken, state = read(before, 6)[0], read(before, 3)[1]
    recipe["sources"][0]["paths"].append(write_jsonl(tmp_path / "more.jsonl", sentences(9, 7)))
    grown = prebake.prepare(recipe, out, tokenizer=listing, workers=1)
    assert read(grown.rows(), 1, state, allow_changes=True)[1]["step"] == 4

    recipe["sources"][0]["paths"].pop()
    assert read(prebake.prepare(recipe, out, tokenizer=listing, workers=1).rows(), 3, state)[0] == unbroken[3:]


def test_a_stream_that_spells_such_a_token_has_changed(tmp_path, listing):
    recipe = recipe_of(tmp_path, {"a": 1, "b": 2}, "<plan>")
    before = prebake.stream(recipe, tmp_path / "cache", tokenizer=PLAIN, workers=1)
    state = read(before, 3)[1]
    after = prebake.stream(recipe, tmp_path / "cache", tokenizer=listing, workers=1)
    with pytest.raises(prebake.UsageError, match="not the same"):
        read(after, 1, state)
    assert read(after, 1, state, allow_changes=True)[1]["step"] == 4
