"""Callers that meet in one folder each get their own recipe's data, and ranks all get the same."""

import json
import pickle
from collections import Counter

import pytest

import prebake
from prebake.builder import prepare as pipeline
from prebake.streaming import listing
from tests.support import GPT2, gpt2_ids, ids_of, status_of, write_jsonl

SETTINGS = {"tokenizer": GPT2, "packing": "none", "shuffle": False, "workers": 1}


def ids_in(rows):
    return [row["input_ids"].tolist() for row in rows]


def test_a_caller_gets_its_own_dataset_when_another_recipe_publishes_just_after_it(tmp_path, monkeypatch, capsys):
    ours, theirs = write_jsonl(tmp_path / "a.jsonl", ["ours"]), write_jsonl(tmp_path / "b.jsonl", ["their", "two"])
    other, prepare = prebake.api.load_recipe(theirs, {"tokenizer": GPT2}), pipeline.prepare

    def overtaken(recipe, output, **options):
        outcome = prepare(recipe, output, **options)
        prepare(other, output, workers=1)
        return outcome

    monkeypatch.setattr(pipeline, "prepare", overtaken)
    assert ids_of(prebake.prepare(ours, tmp_path / "out", **SETTINGS).documents()) == gpt2_ids(["ours"])
    status_of("prepare", ours, "-o", tmp_path / "out", "--tokenizer", GPT2, "--workers", "1", "--json")
    assert json.loads(capsys.readouterr().out)["documents"] == 1


def test_a_stream_leaves_the_dataset_of_another_recipe_in_place(tmp_path, caplog):
    ours, theirs = write_jsonl(tmp_path / "a.jsonl", ["ours"]), write_jsonl(tmp_path / "b.jsonl", ["theirs"])
    prebake.prepare(theirs, tmp_path / "out", **SETTINGS)
    assert ids_in(prebake.stream(ours, tmp_path / "out", **SETTINGS)) == gpt2_ids(["ours"])
    assert "dataset of another recipe" in caplog.text
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids(["theirs"])

    caplog.clear()
    write_jsonl(theirs, ["edited"])
    list(prebake.stream(theirs, tmp_path / "out", **SETTINGS))
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids(["edited"])
    assert "another recipe" not in caplog.text


@pytest.fixture
def new_rank(tmp_path, monkeypatch):
    """Opens the stream as a process that has not opened it before."""
    write_jsonl(tmp_path / "in/b.jsonl", ["first"])

    def stream():
        monkeypatch.setattr(listing, "_calls", Counter())
        return prebake.stream(tmp_path / "in", tmp_path / "cache", **SETTINGS)

    return stream


def test_ranks_read_the_same_stream_when_a_file_arrives_between_their_calls(tmp_path, new_rank, caplog):
    early = new_rank()
    write_jsonl(tmp_path / "in/a.jsonl", ["late"])
    late = new_rank()
    assert "a.jsonl, which arrived after" in caplog.text
    assert ids_in(pickle.loads(pickle.dumps(late))) == ids_in(late) == ids_in(early) == gpt2_ids(["first"])
    del early, late
    assert ids_in(new_rank()) == gpt2_ids(["late", "first"])


def test_a_file_that_changes_between_their_calls_is_an_error(tmp_path, new_rank):
    _early = new_rank()
    write_jsonl(tmp_path / "in/b.jsonl", ["other"])
    with pytest.raises(prebake.DataError, match=r"b\.jsonl has changed .*another process"):
        new_rank()
