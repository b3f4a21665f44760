import json
from collections import Counter

import pytest
import torch

from tests.forks import launch
from tests.support import ROOT, gpt2_ids


@pytest.mark.slow
def test_the_example_goes_through_all_five_changes_on_different_world_sizes(tmp_path):
    told = ""
    for ranks in (2, 1, 3, 2, 1, 2):
        done = launch(ROOT / "examples/changing_run.py", "--out", tmp_path, ranks=ranks)
        assert done.statuses == [0] * ranks, done.stderr[-3000:]
        told += done.stderr
    for change in ("weights were", '"code" is added', "global_batch_size was 6", "web-1.jsonl", "seq_len was 64"):
        assert change in told
    assert told.count("The run changes at step") == 5

    def documents(pattern):
        lines = [line for path in tmp_path.glob(f"inputs/{pattern}") for line in path.read_text().splitlines()]
        return set(map(tuple, gpt2_ids([json.loads(line)["text"] for line in lines])))

    read = Counter(torch.load(tmp_path / "checkpoint.pt")["read"])
    assert set(read.values()) == {1}
    assert documents("web-*") <= read.keys() <= documents("*")
    assert read.keys() & documents("math*")
    assert read.keys() & documents("code*")
