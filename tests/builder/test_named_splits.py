"""Files in a folder that are named for a split."""

import pickle

import datasets
import pytest

import prebake
from tests.support import GPT2, gpt2_ids, ids_of, run_here, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")


def text_of(name):
    return f"This is the one record of {name}, and of no other file."


def folder_of(tmp_path, names):
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / "data" / name, [text_of(name)])
    return tmp_path / "data"


def expected(names):
    return gpt2_ids(list(map(text_of, names))) if names else []


@pytest.mark.parametrize(
    ("trained", "held_out", "left_out"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["a.jsonl", "train_sft-00000-of-00001.jsonl"], [], ["test_gen.jsonl", "test_sft-00000-of-00001.jsonl"]),
        (["train/a.jsonl", "train/test_cases.jsonl"], ["dev/a.jsonl"], ["Test/a.jsonl"]),
        (["gsm8k_train.jsonl"], ["gsm8k.val.jsonl"], ["gsm8k_test.jsonl"]),
        (["corpus.jsonl"], ["valid.jsonl"], ["test-00000-of-00002.jsonl"]),
        (["contest.jsonl", "dev_notes.jsonl", "unit_test_examples.jsonl"], [], []),
        (["test.jsonl"], [], []),
    ],
)
def test_a_folder_is_divided_by_the_names_of_its_files(tmp_path, trained, held_out, left_out):
    folder = folder_of(tmp_path, trained + held_out + left_out)
    for number, path in enumerate((folder, f"{folder}/**/*.jsonl")):
        data = prebake.prepare(path, tmp_path / f"out{number}", tokenizer=GPT2, workers=1)
        assert ids_of(data.documents()) == expected(trained)
        assert ids_of(data.documents(split="validation")) == expected(held_out)


NAMES = ["dev.jsonl", "test.jsonl", "train.jsonl"]


def test_the_command_says_so_and_verifies_the_result(tmp_path):
    done = run_here("prepare", folder_of(tmp_path, NAMES), "--tokenizer", GPT2, "-o", tmp_path / "out")
    assert "held out for validation, by name: dev.jsonl" in done.stderr
    assert "not trained on, by name: test.jsonl" in done.stderr
    assert run_here("verify", tmp_path / "out", "--retokenize").returncode == 0


def test_files_that_are_asked_for_are_read(tmp_path):
    folder, settings = folder_of(tmp_path, NAMES), {"tokenizer": GPT2, "workers": 1}
    assert ids_of(prebake.prepare([folder / name for name in NAMES], tmp_path / "a", **settings).documents()) == (
        expected(NAMES)
    )
    data = prebake.prepare(folder, tmp_path / "b", split="test", **settings)
    assert ids_of(data.documents()) == expected(["test.jsonl"])
    data = prebake.prepare(folder, tmp_path / "c", validation_paths=[folder / "test.jsonl"], **settings)
    assert ids_of(data.documents()) == expected(["train.jsonl"])
    assert ids_of(data.documents(split="validation")) == expected(["test.jsonl"])


def test_files_that_are_read_as_text_have_no_split(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in (names := ["test_utils.txt", "train.txt"]):
        (folder / name).write_text(text_of(name))
    data = prebake.prepare(folder, tmp_path / "out", tokenizer=GPT2, workers=1)
    assert ids_of(data.documents()) == expected(names)


def test_a_folder_of_test_items_is_read_whole(tmp_path):
    folder = folder_of(tmp_path, NAMES)
    path = write_jsonl(tmp_path / "d.jsonl", [text_of("test.jsonl"), "Tide and rope."])
    data = prebake.prepare(path, tmp_path / "out", tokenizer=GPT2, workers=1, decontaminate=[str(folder)])
    assert ids_of(data.documents()) == gpt2_ids(["Tide and rope."])


def test_a_stream_divides_them_alike(tmp_path):
    folder = folder_of(tmp_path, NAMES)
    for split, name in (("train", "train.jsonl"), ("validation", "dev.jsonl")):
        rows = prebake.stream(folder, tmp_path / "cache", split=split, tokenizer=GPT2, workers=1)
        assert [row["input_ids"].tolist() for row in pickle.loads(pickle.dumps(rows))] == expected([name])


@pytest.mark.parametrize("names", [("train", "validation", "test"), ("train", "test")])
def test_a_saved_dataset_is_divided_as_a_folder_is(tmp_path, names):
    splits = {name: datasets.Dataset.from_dict({"text": [text_of(name)]}) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    data = prebake.prepare(tmp_path / "saved", tmp_path / "out", tokenizer=GPT2, workers=1)
    assert ids_of(data.documents()) == expected(["train"])
    assert ids_of(data.documents(split="validation")) == expected(names[1:-1])
    assert run_here("verify", tmp_path / "out", "--retokenize").returncode == 0
