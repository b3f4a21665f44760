"""Loaders that release 0.2 saved with torch.distributed.checkpoint, which loads only the keys of a fresh state."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import prebake

RECORDED = Path(__file__).parent / "recorded"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("case", ["mix", "parquet"], ids=["with weights", "without"])
def test_a_plain_checkpoint_goes_on_at_its_step(case):
    folder = RECORDED / "distributed" / case
    loader = prebake.torch.Loader(prebake.open(RECORDED / case / "dataset").rows(), 2)
    dcp.load({"loader": loader}, checkpoint_id=folder)
    assert loader.step == 3
    assert [batch["input_ids"].tolist() for batch in islice(loader, 2)] == json.loads(
        (folder / "next.json").read_text()
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_that_is_loaded_without_its_weights_is_refused():
    loader = prebake.torch.Loader(prebake.open(RECORDED / "mix/dataset").rows(), 2)
    state = loader.state_dict()
    del state["order"]["weights"]
    dcp.load({"loader": state}, checkpoint_id=RECORDED / "distributed/mix")
    with pytest.raises(prebake.UsageError, match="lacks its weights"):
        loader.load_state_dict(state, allow_changes=True)
