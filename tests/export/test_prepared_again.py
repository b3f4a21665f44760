"""A Parquet export as the input of another `prepare`."""

import pytest

import prebake
from tests.support import GPT2, SMOL, ids_of, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

PAIRS = [{"prompt": "Say:", "completion": " salt" * length} for length in (3, 50)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    inputs = {"logs": sentences(40), "pairs": PAIRS}
    sources = [{"name": name, "paths": write_jsonl(folder / f"{name}.jsonl", some)} for name, some in inputs.items()]
    prebake.prepare({"sources": sources}, folder / "out", tokenizer=GPT2, seq_len=32, workers=1)
    for name, flags in {"logs": ["--source", "logs"], "pairs": ["--source", "pairs"], "both": []}.items():
        assert status_of("export", folder / "out", "--to", "parquet", "-o", folder / name, *flags) == 0
    return folder


@pytest.mark.parametrize("name", ["logs", "pairs"])
def test_an_export_gives_the_rows_of_its_source(folder, tmp_path, name):
    again = prebake.prepare(folder / name, tmp_path, tokenizer=GPT2, seq_len=32, workers=1).rows(shuffle=False)
    first = prebake.open(folder / "out").rows(source=name, shuffle=False)
    for key in ("input_ids", "labels"):
        assert [row[key].tolist() for row in again] == [row[key].tolist() for row in first]


def test_an_export_of_both_kinds_is_refused_unless_it_is_named_as_one(folder, tmp_path):
    with pytest.raises(prebake.DataError, match="--labels labels"):
        prebake.prepare(folder / "both", tmp_path, tokenizer=GPT2, workers=1)
    again = prebake.prepare(folder / "both", tmp_path, tokenizer=GPT2, labels="labels", workers=1)
    assert ids_of(again.documents()) == ids_of(prebake.open(folder / "out").documents())


def test_another_vocabulary_is_refused_and_a_larger_one_is_not(folder, tmp_path):
    with pytest.raises(prebake.DataError, match=f"exported with the tokenizer '{GPT2}'"):
        prebake.prepare(folder / "pairs", tmp_path / "other", tokenizer=SMOL, workers=1)
    larger = prebake.prepare(folder / "pairs", tmp_path / "larger", tokenizer=GPT2, add_special_tokens="<x>", workers=1)
    assert ids_of(larger.documents()) == ids_of(prebake.open(folder / "out").documents("pairs"))


def test_megatron_bridges_shifted_masks_are_not_read_as_plain_ones(folder, tmp_path):
    flags = ["--source", "logs", "-o", str(tmp_path / "packed")]
    assert status_of("export", folder / "out", "--to", "megatron-bridge", *flags) == 0
    with pytest.raises(prebake.DataError, match="shifted"):
        prebake.prepare(tmp_path / "packed", tmp_path / "again", tokenizer=GPT2, workers=1)
