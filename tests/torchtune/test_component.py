"""The component alone. test_recipe.py runs it inside torchtune."""

import sys
from types import SimpleNamespace

import pytest

import prebake
from prebake.torchtune import dataset
from tests.support import GPT2, GPT2_END, SMOL, gpt2_ids, reference, sentences, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = sentences(30, longest=12)


def tokenizer(name=GPT2, **attributes):
    return SimpleNamespace(decode=reference(name).decode, **attributes)


def prepare(folder, records=TEXTS, **settings):
    prebake.prepare([write_jsonl(folder / "a.jsonl", records)], folder / "out", tokenizer=GPT2, workers=1, **settings)
    return str(folder / "out")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("data"), seq_len=96)


def test_unpacked_rows_are_documents(path):
    rows = list(dataset(tokenizer(), path=path))
    assert sorted(row["tokens"] for row in rows) == sorted(gpt2_ids(TEXTS))
    assert all(row["labels"] == [-100, *row["tokens"][1:]] for row in rows)


def test_packed_rows_have_the_tokenizers_length_and_padding_as_a_last_segment(path):
    documents = []
    for row in dataset(tokenizer(max_seq_len=80), path=path, packed=True):
        assert len(row["tokens"]) == 80 and row["seq_lens"].min() > 0
        parts = (row[key].split(row["seq_lens"].tolist()) for key in ("tokens", "labels", "input_pos"))
        for number, (tokens, labels, positions) in enumerate(zip(*parts, strict=True), 1):
            assert positions.tolist() == list(range(len(tokens)))
            if labels.max() < 0:
                assert number == len(row["seq_lens"]) and set(tokens.tolist()) == {GPT2_END}
            else:
                assert labels.tolist() == [-100, *tokens[1:].tolist()]
                documents.append(tokens.tolist())
    assert sorted(documents) == sorted(gpt2_ids(TEXTS))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"packed": False, "packing": "best_fit"}, "Set dataset.packed=True"),
        ({"packed": True, "packing": "none"}, "Set dataset.packed=False"),
        ({"packed": "no"}, "True or False"),
        ({"seq_len": 128}, "max_seq_len is 96"),
        ({"seqlen": 64}, 'Did you mean "seq_len"'),
        ({"split": "train[:5%]"}, "no split"),
        ({"path": None}, "dataset.path"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(path, keys, words):
    with pytest.raises(prebake.UsageError, match=words):
        dataset(tokenizer(max_seq_len=96), **{"path": path, **keys})


def test_packed_must_agree_with_a_packing_that_the_recipe_chose(tmp_path):
    path = prepare(tmp_path, packing="concat", seq_len=64)
    with pytest.raises(prebake.UsageError, match="the recipe has packing: concat"):
        dataset(tokenizer(), path=path, packed=False)
    assert len(dataset(tokenizer(), path=path, packed=False, packing="none")) == len(TEXTS)


def test_another_vocabulary_is_refused(path):
    with pytest.raises(prebake.UsageError, match="another vocabulary"):
        dataset(tokenizer(SMOL), path=path)
    with pytest.raises(prebake.UsageError, match=r"50256 in the data.* 7 "):
        dataset(tokenizer(special_tokens={"<|endoftext|>": 7}), path=path)


def test_keys_about_raw_records_are_ignored_aloud(path, caplog):
    assert len(dataset(tokenizer(), path=path, source="json", data_files="/raw/a.jsonl", data_dir="/raw")) == 30
    assert "Ignoring dataset.source, dataset.data_dir, dataset.data_files" in caplog.text
    assert len(dataset(tokenizer(), data_dir=path, train_on_input=True)) == 30


def test_masks_and_cuts_of_fine_tuning_data_are_not_passed_over(tmp_path, caplog):
    path = prepare(tmp_path, [{"prompt": "Say:", "completion": " one two three four five six"}])
    with pytest.raises(prebake.UsageError, match="train_on_input"):
        dataset(tokenizer(), path=path, train_on_input=True)
    with pytest.raises(prebake.DataError, match="too long for a row"):
        dataset(tokenizer(max_seq_len=4), path=path)
    (row,) = dataset(tokenizer(max_seq_len=4), path=path, overlong="cut")
    assert row["labels"] == [-100, -100, *reference(GPT2).encode(" one two").ids]
    assert "1 are cut" in caplog.text


@pytest.mark.parametrize("packed", [False, True])
def test_labels_are_shifted_where_torchtunes_own_datasets_shift_them(path, monkeypatch, packed):
    def installed(labels):
        module = SimpleNamespace(
            SFTTransform=lambda model_transform: lambda sample: {"labels": labels(sample["tokens"])}
        )
        monkeypatch.setitem(sys.modules, "torchtune.datasets._sft", module)
        return [list(row["labels"]) for row in dataset(tokenizer(), path=path, packed=packed)]

    released, main = installed(list), installed(lambda tokens: [*tokens[1:], -100])
    assert main == [[*labels[1:], -100] for labels in released]
    with pytest.raises(prebake.UsageError, match="does not know"):
        installed(lambda tokens: tokens[1:])


def test_special_tokens_that_only_one_side_has_are_warned_of(path, caplog):
    dataset(tokenizer(special_tokens={"<|endoftext|>": GPT2_END}), path=path)
    assert "special tokens" not in caplog.text
    dataset(tokenizer(special_tokens={"<tool>": GPT2_END + 1}), path=path)
    assert "data's tokenizer has the special tokens '<|endoftext|>'" in caplog.text
    assert "config's tokenizer has the special tokens '<tool>'" in caplog.text
