"""Features that were made apart, used together."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import yaml

import prebake
from prebake.torch import Loader
from tests.services.web import Static
from tests.support import ids_of, run_here, write_jsonl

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

        assert run_here("clean", tmp_path / "out", "--old-versions").returncode == 0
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


def test_a_remote_dataset_with_drop_lists_is_loaded(tmp_path):
    twice = write_jsonl(tmp_path / "twice.jsonl", texts("a", 6) * 2)
    prebake.prepare(twice, tmp_path / "out", dedupe="exact", packing="none", **SMALL)
    once = prebake.prepare(write_jsonl(tmp_path / "once.jsonl", texts("a", 6)), tmp_path / "once", **SMALL)
    with Static(tmp_path) as server:
        rows = prebake.open(f"{server.url}/out", cache=tmp_path / "cache").rows()
        assert sorted(read(Loader(rows, 1, flatten=True))) == sorted(map(tuple, ids_of(once.documents())))


def kubeflow(folder, recipe, *flags):
    sources = [{"name": name, "paths": [f"s3://corpus/{name}"], "weight": 1} for name in "ab"]
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"tokenizer": "owner/model", "sources": sources, **recipe}))
    job = ["--name", "run", "--image", "a:1", "--trainer-image", "b:1", "--script", "/train.py"]
    return run_here("kubeflow", folder / "recipe.yaml", *job, *flags)


def test_stages_reach_the_pods_of_kubeflow(tmp_path):
    weights = {"a": 1, "b": 3}
    stages = [{"from_row": 5, "weights": weights}, {"from_tokens": "9B", "weights": weights}]
    config_map = next(yaml.safe_load_all(kubeflow(tmp_path, {"stages": stages}).stdout))
    shipped = yaml.safe_load(config_map["data"]["0-recipe.yaml"])["stages"]
    given = [{key: value for key, value in stage.items() if value} for stage in shipped]
    assert given == [stages[0], {"from_tokens": 9 * 10**9, "weights": weights}]
    assert kubeflow(tmp_path, {"stages": shipped}).returncode == 0


def test_kubeflow_refuses_to_follow_a_build_that_cannot_be_followed(tmp_path):
    refused = kubeflow(tmp_path, {"dedupe": "near"}, "--follow")
    assert refused.returncode == 2
    assert "Remove --follow" in refused.stderr


def test_a_source_that_is_much_of_a_test_set_is_warned_of(tmp_path):
    questions = texts("one two three four five six seven eight nine ten eleven twelve thirteen", 1)
    train = write_jsonl(tmp_path / "train.jsonl", questions + texts("a", 3))
    test_set = write_jsonl(tmp_path / "test.jsonl", questions)
    warnings = prebake.prepare(train, tmp_path / "out", decontaminate=[str(test_set)], **SMALL).info()["warnings"]
    assert any("skips 1 of 4" in warning and "show --dropped" in warning for warning in warnings)
