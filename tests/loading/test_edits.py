"""Changes that leave the ids of the documents as they were: labels, test sets and the tokenizer."""

import json
import shutil
from itertools import islice

import pytest
from tokenizers import Tokenizer

import prebake
from tests.support import ROOT, run_here, sentences, write_jsonl

TOKENIZER = ROOT / "tests/golden/inputs/tokenizer"
TEXTS = sentences(40, longest=30)
pytestmark = pytest.mark.usefixtures("threaded_workers")


@pytest.fixture
def batches(tmp_path):
    """Prepares some records over those before, and gives a batch for each document."""

    def batches(records, out="out", **settings):
        settings = {"tokenizer": TOKENIZER, "packing": "none", "seq_len": 256, "unit_size": "1kB"} | settings
        data = prebake.prepare(write_jsonl(tmp_path / "d.jsonl", records), tmp_path / out, workers=1, **settings)
        return prebake.Batches(data.rows(), 1, prefetch=0)

    return batches


def lines(batches, steps=None):
    return [batch.origins[0][0].line for batch in islice(batches, steps)]


def taken(change, before, words="the data is not the same"):
    with pytest.raises(prebake.UsageError, match=f"(?s){words}.*allow_changes=True"):
        change.load_state_dict(before.state_dict())
    change.load_state_dict(before.state_dict(), allow_changes=True)
    return change


@pytest.mark.parametrize("kind", ["mask", "label", "margin"])
def test_corrected_labels_are_a_change_and_their_documents_count_as_new(batches, kind):
    def record(line, corrected):
        ids, texts = list(range(10, 20 + line)), {"prompt": f"Tide {line}?"}
        return {
            "mask": {"input_ids": ids, "labels": [-100] * (2 + corrected) + ids[2 + corrected :]},
            "label": texts | {"completion": " Out.", "label": bool(line % 2) != corrected},
            "margin": texts | {"chosen": " Out.", "rejected": " In.", "margin": 1.0 + corrected},
        }[kind]

    before = batches([record(line, False) for line in range(1, 41)])
    seen = lines(before, 15)
    unseen = sorted(set(range(1, 41)) - set(seen))
    after = batches([record(line, line in (seen[0], unseen[0])) for line in range(1, 41)])
    assert sorted(lines(taken(after, before))) == sorted([seen[0], *unseen])


def test_a_test_set_that_is_added_midway_holds_from_the_next_row(batches, tmp_path):
    texts = [" ".join(f"w{line}x{word}" for word in range(20)) for line in range(40)]
    before = batches(texts)
    seen = lines(before, 15)
    unseen = sorted(set(range(1, 41)) - set(seen))
    items = write_jsonl(tmp_path / "test.jsonl", [texts[line - 1] for line in (seen[0], *unseen[:3])])
    screened = taken(batches(texts, decontaminate=[items]), before)
    more, resumed = lines(screened, 5), batches(texts, decontaminate=[items])
    resumed.load_state_dict(screened.state_dict())
    assert sorted(more + lines(resumed)) == unseen[3:]
    # Without the test set again, the items that were passed over are still wanted.
    assert sorted(more + lines(taken(batches(texts), screened))) == unseen


@pytest.mark.parametrize("allow_changes", [False, True, "reread"])
def test_ids_that_mean_other_text_are_refused(batches, tmp_path, allow_changes):
    before, other = batches(TEXTS), shutil.copytree(TOKENIZER, tmp_path / "other")
    lines(before, 5)
    written = json.loads((other / "tokenizer.json").read_text())
    vocabulary = written["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]  # which no text holds
    (other / "tokenizer.json").write_text(json.dumps(written))
    for out in ("out", "elsewhere"):
        with pytest.raises(prebake.UsageError, match="its ids mean other text"):
            batches(TEXTS, out, tokenizer=other).load_state_dict(before.state_dict(), allow_changes=allow_changes)


def test_added_tokens_are_no_change(batches):
    before = batches(TEXTS)
    lines(before, 5)
    after = batches(TEXTS, "elsewhere", add_special_tokens=["<plan>"])
    assert after.rows.info()["vocab_size"] > Tokenizer.from_file(str(TOKENIZER / "tokenizer.json")).get_vocab_size()
    after.load_state_dict(before.state_dict())
    assert lines(after) == lines(before)


def test_show_follows_the_checkpoint_of_a_trainer_that_changed_its_batch_size(tmp_path, monkeypatch):
    from tests.migrations import cases, reading

    monkeypatch.chdir(reading.copy_inputs(tmp_path / "inputs"))
    rows = prebake.prepare(cases.RECIPES["one"], tmp_path / "out", workers=1).rows()
    _, state = reading.with_trainer(tmp_path, rows, 6, None, 3)
    steps, _ = reading.with_trainer(tmp_path, rows, 4, state, 3, allow_changes=True)
    for number, step in enumerate(steps, 3):
        shown = run_here("show", tmp_path / "out", "--json", "--state", tmp_path / "checkpoint", "--step", number)
        found = [token for piece in json.loads(shown.stdout) for token in piece["input_ids"]]
        assert found == [token for row in step for token in row["input_ids"]]
    assert "holds no state" in run_here("show", tmp_path / "out", "--state", "tokenizer.json", "--step", 0).stderr


@pytest.mark.parametrize("overlong", ["cut", "drop"])
def test_in_longer_rows_each_pair_comes_once_and_those_that_were_too_long_come_too(batches, overlong):
    pairs = [{"prompt": f"Tide {n}?", "chosen": " Out" * (n + 1), "rejected": " In."} for n in range(40)]
    before = batches(pairs, seq_len=40, overlong=overlong)
    assert before.rows.info()["cut_documents" if overlong == "cut" else "dropped_documents"]
    seen = lines(before, 5)
    assert sorted(seen + lines(taken(batches(pairs, overlong=overlong), before, "seq_len"))) == list(range(1, 41))
