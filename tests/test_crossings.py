"""Features that were made apart, used together."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import prebake
from prebake.tools.clean import clean
from prebake.torch import Loader
from tests.services.web import Static
from tests.support import ids_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

SMALL = {"tokenizer": str(Path(__file__).parent / "golden/inputs/tokenizer"), "seq_len": 64, "workers": 1}


def texts(word, count):
    return [f"{word} {number}" for number in range(count)]


def read(loader, steps=None):
    return [tuple(batch["input_ids"][0].tolist()) for batch in islice(loader, steps)]


def test_a_run_over_http_takes_added_files(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", texts("old", 12))
    first = prebake.prepare(tmp_path / "in", tmp_path / "out", packing="none", **SMALL).version
    with Static(tmp_path) as server:
        url = f"{server.url}/out"
        loader = Loader(prebake.open(url, cache=tmp_path / "cache").rows(), 1, flatten=True)
        seen, state = read(loader, 5), json.loads(json.dumps(loader.state_dict()))
        write_jsonl(tmp_path / "in/b.jsonl", texts("new", 4))
        grown = prebake.prepare(tmp_path / "in", tmp_path / "out", packing="none", **SMALL)

        loader = Loader(prebake.open(url, cache=tmp_path / "cache").rows(), 1, flatten=True)
        with pytest.raises(prebake.UsageError, match=f"version='{first}'"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, allow_changes=True)
        assert Counter(seen + read(loader)) == Counter(map(tuple, ids_of(grown.documents())))

        clean(str(tmp_path / "out"))
        with pytest.raises(prebake.StorageError, match=f"present one: {grown.version}\\.$"):
            prebake.open(url, cache=tmp_path / "cache", version=first)


def test_a_stream_with_stages_validates_on_one_of_its_sources(tmp_path):
    a, b, dev = (write_jsonl(tmp_path / f"{name}.jsonl", texts(name, 5)) for name in ("a", "b", "dev"))
    recipe = {
        "sources": [
            {"name": "a", "paths": [a], "validation_paths": [dev], "weight": 1},
            {"name": "b", "paths": [b], "weight": 1},
        ],
        "stages": [{"from_row": 4, "weights": {"a": 3, "b": 1}}],
    }
    rows = prebake.stream(recipe, tmp_path / "cache", split="validation", packing="none", **SMALL)
    alone = prebake.prepare(dev, tmp_path / "dev", **SMALL)
    assert sorted(read(Loader(rows, 1, flatten=True))) == sorted(map(tuple, ids_of(alone.documents())))


def test_a_first_pair_without_its_prompt_does_not_cost_the_others_theirs(tmp_path):
    sides = {"chosen": " Yes.", "rejected": " No."}
    path = write_jsonl(tmp_path / "pairs.jsonl", [sides, {"prompt": "Is it?", **sides}])
    with pytest.raises(prebake.DataError, match='line 1: no "prompt" column'):
        prebake.prepare(path, tmp_path / "out", **SMALL)
    (pair,) = prebake.prepare(path, tmp_path / "out", on_error="skip", **SMALL).documents()
    assert str(pair.chosen) == "Is it?⟦ Yes.<|im_end|>⟧"


def test_a_follower_and_a_prepared_dataset_refuse_each_others_states(tmp_path):
    data = prebake.prepare(write_jsonl(tmp_path / "a.jsonl", texts("a", 5)), tmp_path / "out", **SMALL)
    opened = Loader(data.rows(num_rows=2), 1)
    followed = Loader(prebake.follow(tmp_path / "out", cache=tmp_path / "cache", num_rows=2), 1)
    with pytest.raises(prebake.UsageError, match="state is of a stream or a follower"):
        opened.load_state_dict(followed.state_dict(), allow_changes=True)
    with pytest.raises(prebake.UsageError, match="state is of a prepared dataset"):
        followed.load_state_dict(opened.state_dict(), allow_changes=True)
