"""`validation_paths`, `max_bad_records` and `add_special_tokens`, as recipes and flags give them."""

import json

import pytest
from tokenizers import Tokenizer

import prebake
from tests.support import GPT2, gpt2_ids, ids_of, reference, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TRAIN, DEV = sentences(40), sentences(7, seed=1)


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "data/train.jsonl", TRAIN)
    write_jsonl(tmp_path / "data/dev.jsonl", DEV)
    source = "{name: logs, paths: [data], validation_paths: [data/dev.jsonl], weight: 2}"
    (tmp_path / "recipe.yaml").write_text(f"{{tokenizer: {GPT2}, sources: [{source}]}}")
    return tmp_path


def test_a_validation_file_is_held_out_whole_even_from_the_folder_that_holds_it(folder, capsys):
    data = prebake.prepare(folder / "recipe.yaml", folder / "out", workers=1)
    assert ids_of(data.documents("logs")) == gpt2_ids(TRAIN)
    assert ids_of(data.documents("logs", "validation")) == gpt2_ids(DEV)
    assert data.documents(split="validation")[2].origin.file.endswith("dev.jsonl")
    assert list(data.info()["sources"]) == ["logs"]
    assert status_of("verify", folder / "out", "--retokenize", "--workers", "1") == 0

    data = prebake.prepare(folder / "recipe.yaml", folder / "out", workers=1, validation=0.2)
    held_out = ids_of(data.documents(split="validation"))
    assert held_out[-7:] == gpt2_ids(DEV) and sorted(held_out[:-7] + ids_of(data.documents())) == sorted(
        gpt2_ids(TRAIN)
    )

    capsys.readouterr()
    train, dev = (str(folder / f"data/{name}.jsonl") for name in ("train", "dev"))
    for split, texts in (([], TRAIN), (["--held-out"], DEV)):
        status_of("show", train, "--tokenizer", GPT2, "--validation-paths", dev, "--json", *split)
        assert [shown["input_ids"] for shown in json.loads(capsys.readouterr().out)] == gpt2_ids(texts[:3])


@pytest.mark.slow
def test_a_stream_holds_it_out_too(folder):
    for split, texts in (("train", TRAIN), ("validation", DEV)):
        rows = prebake.stream(folder / "recipe.yaml", folder / "cache", split=split, packing="none", workers=1)
        assert sorted(row["input_ids"].tolist() for row in rows) == sorted(gpt2_ids(texts))


def test_validation_files_that_cannot_be_meant_are_refused(folder):
    train, dev = str(folder / "data/train.jsonl"), str(folder / "data/dev.jsonl")
    pairs = write_jsonl(folder / "pairs.jsonl", [{"prompt": "a", "completion": " b"}])
    for sources, path, words in (
        ([dev], dev, "All files"),
        ([train, dev], dev, "several sources"),
        ([train], pairs, 'pairs.jsonl, line 1: no "text" column'),
    ):
        recipe = {"tokenizer": GPT2, "sources": [{"paths": paths} for paths in sources]}
        with pytest.raises(prebake.PrebakeError, match=words):
            prebake.prepare(recipe, folder / "out", validation_paths=path, workers=1)


def test_a_setting_that_moves_a_held_out_source_into_training_is_warned_of(folder, caplog):
    sources = [
        {"paths": folder / "data/train.jsonl"},
        {"name": "dev", "paths": folder / "data/dev.jsonl", "validation": 1},
    ]
    prebake.prepare({"tokenizer": GPT2, "sources": sources}, folder / "out", validation=0.05, workers=1)
    (warning,) = (w for w in prebake.open(folder / "out").info()["warnings"] if 'all of source "dev"' in w)
    assert caplog.messages.count(warning) == 1
    del sources[1]["validation"]
    data = prebake.prepare({"tokenizer": GPT2, "sources": sources}, folder / "out", validation=0.05, workers=1)
    assert warning not in data.info()["warnings"]


def test_too_many_bad_records_fail_and_publish_nothing(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [*TRAIN[:9], {"text": [1]}])
    command = [
        "prepare",
        str(path),
        "-o",
        str(tmp_path / "out"),
        "--tokenizer",
        GPT2,
        "--on-error",
        "skip",
        "--workers",
        "1",
    ]
    assert status_of(*command, "--max-bad-records", "0.09") == 1
    assert "1 bad records of 10" in capsys.readouterr().err
    assert (tmp_path / "out/rejects.jsonl").exists() and not (tmp_path / "out/manifest.json").exists()
    assert status_of(*command, "--max-bad-records", "0.1") == 0
    assert "0 built, 1 reused" in capsys.readouterr().out
    assert status_of(*command, "--max-bad-records", "0") == 1


@pytest.mark.parametrize("flag", ["--add-special-tokens", "--add_special_tokens"])
def test_any_recipe_adds_special_tokens(tmp_path, flag):
    path, tokens = write_jsonl(tmp_path / "a.jsonl", ["a<tool>b"]), ["<tool>", "<end>"]
    command = ["prepare", str(path), "-o", str(tmp_path / "out"), "--tokenizer", GPT2, "--workers", "1"]
    assert status_of(*command, flag, *tokens, "--end-token", "<end>") == 0
    extended = Tokenizer.from_str(reference(GPT2).to_str())
    extended.add_special_tokens(tokens)
    data = prebake.open(tmp_path / "out")
    assert ids_of(data.documents()) == [extended.encode("a<tool>b<end>").ids]
    data.save_tokenizer(tmp_path / "model")
    assert Tokenizer.from_file(str(tmp_path / "model/tokenizer.json")).get_vocab() == extended.get_vocab()
