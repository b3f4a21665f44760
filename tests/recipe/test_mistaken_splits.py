"""A split is never taken for another, and naming one in the wrong place says so."""

import datasets
import pytest

import prebake
from tests.support import GPT2, GPT2_END, reference, status_of

pytestmark = pytest.mark.usefixtures("threaded_workers")


def test_validation_paths_hold_out_the_validation_split_of_a_saved_dataset(tmp_path, capsys):
    splits = {name: datasets.Dataset.from_dict({"text": [f"Saved as {name}."]}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    data = prebake.prepare(
        tmp_path / "saved", tmp_path / "out", validation_paths=[tmp_path / "saved"], tokenizer=GPT2, workers=1
    )
    for name in splits:
        [document] = data.documents(split=name)
        assert document.input_ids.tolist() == [*reference(GPT2).encode(f"Saved as {name}.").ids, GPT2_END]
    with pytest.raises(prebake.UsageError, match='pass split="validation"'):
        data.documents("validation")
    assert status_of("show", tmp_path / "out", "--dropped", "--held-out") == 2
    assert "Leave out --held-out" in capsys.readouterr().err
