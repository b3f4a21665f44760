import numpy as np
import pytest

import prebake
from prebake import UsageError
from prebake.api import load_recipe
from tests.support import GPT2

pytestmark = pytest.mark.usefixtures("threaded_workers")


def recipe_file(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    return tmp_path / "r.yaml"


def test_relative_paths_start_at_the_recipe_and_in_a_dict_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "tok").mkdir()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    recipe = load_recipe(recipe_file(tmp_path, "tokenizer: tok\nsources: [{paths: [a.jsonl, 's3://b/c']}]"), {})
    assert recipe.tokenizer == str(tmp_path / "tok")
    assert recipe.sources[0].paths == (str(tmp_path / "a.jsonl"), "s3://b/c")
    recipe = load_recipe({"tokenizer": "org/name", "sources": [{"paths": "a.jsonl"}]}, {})
    assert (recipe.tokenizer, recipe.sources[0].paths) == ("org/name", (str(tmp_path / "elsewhere/a.jsonl"),))


def test_a_source_overrides_the_top_level_and_a_flag_overrides_both(tmp_path):
    path = recipe_file(
        tmp_path, "tokenizer: t\nvalidation: 1e-4\nsources: [{paths: [a]}, {paths: [b], validation: 0.5}]"
    )
    assert [source.validation for source in load_recipe(path, {}).sources] == [0.0001, 0.5]
    recipe = load_recipe(path, {"validation": "0.1", "seq_len": np.int64(64)})
    assert [source.validation for source in recipe.sources] == [0.1, 0.1]
    assert (recipe.rows.seq_len, recipe.rows.packing, recipe.rows.seed) == (64, "best_fit", 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokenizer: t\nseqlen: 9\nsources: [{paths: [a]}]", 'unknown key "seqlen". Did you mean "seq_len"'),
        ("tokenizer: t\nsources: [{name: web, path: [a]}]", 'source "web": unknown key "path". Did you mean "paths"'),
        ("tokenizer: t\npacking: bestfit\nsources: [{paths: [a]}]", 'Did you mean "best_fit"'),
        ("tokenizer: t\nvalidation: 5\nsources: [{paths: [a]}]", "validation cannot be 5"),
        ("tokenizer: t\nstride: 5\nsources: [{paths: [a]}]", "need packing: concat"),
        ("sources: [{paths: [a]}]", "no tokenizer"),
        ("tokenizer: ''\nsources: [{paths: [a]}]", "no tokenizer"),
        ("tokenizer: t\nvalidation: 5%\nsources: [{paths: [a]}]", "such as 0.05"),
        ("tokenizer: t\npaths: [a]", "paths belong to a source"),
        ("tokenizer: t\nsources: [{paths: [a], seq_len: 8}]", "to the top level"),
        ("tokenizer: t\nsources:\n- paths: [a]\n  response_marker: ### A:", "line 4: response_marker has no value"),
        ("tokenizer: t\nsources:\n- paths: [a]\n  chosen: ## {{ a }}", "line 4: chosen has no value"),
        ("tokenizer: t\nsources: a.jsonl", "sources must be a list"),
        ("tokenizer: t\nsources: [{name: a}]", "needs paths"),
        ("tokenizer: t\nsources: [{name: a, paths: [a]}, {name: a, paths: [b]}]", 'two sources are named "a"'),
        ("tokenizer: t\nsources: [{paths: [a], weight: 1}, {name: b, paths: [b]}]", '"b" has no weight'),
        ("tokenizer: t\nsources:\n- paths: [a]\n  text: {{ body }}", "Put quotes around"),
        ("tokenizer: t\nseed: 1\nseed: 2\nsources: [{paths: [a]}]", '"seed" is given twice'),
        ("tokenizer: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("- just\n- a list", "is not a recipe"),
    ],
)
def test_a_mistake_names_the_file_and_the_way_out(tmp_path, text, message):
    with pytest.raises(UsageError, match=r"r\.yaml") as raised:
        prebake.prepare(recipe_file(tmp_path, text), tmp_path / "out")
    assert message in str(raised.value)


def test_records_among_paths_are_refused_with_a_way_out(tmp_path):
    with pytest.raises(UsageError, match="one source for the paths"):
        prebake.prepare(["a.jsonl", {"text": "a record"}], tmp_path, tokenizer="t")


def test_sizes_are_read_as_people_write_them(tmp_path):
    data = prebake.prepare([{"text": "The tide is out."}], tmp_path, tokenizer=GPT2, workers=1)
    for written, size in {7: 7, "20GB": 20 * 10**9, "1.5 MiB": 3 * 2**19, "2k": 2000, 2e9: 2 * 10**9}.items():
        assert data.rows(shuffle_window=written).info()["settings"]["shuffle_window"] == size
    with pytest.raises(UsageError, match="cache_limit is 'lots'"):
        prebake.open(tmp_path, cache_limit="lots")
