import re

import pytest

import prebake
from tests import forks
from tests.support import ROOT, python_of

pytestmark = pytest.mark.slow
CONFIG = ROOT / "examples/torchtune.yaml"


def test_the_single_device_recipe_has_the_loss_of_documents_alone(tmp_path):
    python = python_of("torchtune")

    def output_of(*command):
        return forks.output_of(*command, cwd=tmp_path, python=python, imports="import torchtune.training")

    output_of(ROOT / "examples/torchtune_model.py", "out/model")
    chats, model = ROOT / "examples/data/chats.jsonl", str(tmp_path / "out/model")
    data = prebake.prepare([chats], tmp_path / "out/tokens", tokenizer=model, seq_len=256, workers=1)
    expected = float(output_of(ROOT / "tests/torchtune/inside.py", CONFIG))

    for packed, rows in ((True, len(data.rows())), (False, len(data.documents()))):
        tune = [python.with_name("tune"), "run", "full_finetune_single_device", "--config", CONFIG]
        keys = [
            f"dataset.packed={packed}",
            "dataset.data_dir=raw",
            "batch_size=1",
            f"gradient_accumulation_steps={rows}",
        ]
        (loss,) = re.findall(r"loss:(\S+)", output_of(*tune, *keys))
        assert float(loss) == pytest.approx(expected, abs=2e-5)
