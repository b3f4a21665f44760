"""examples/run_clm.py takes the settings that people have written for the script of transformers."""

import json
import math
import runpy
import sys

import pytest
import yaml

import prebake
from tests.services.hub import DATASET
from tests.support import GPT2, ROOT, gpt2_ids, ids_of, sentences

pytestmark = pytest.mark.slow

FINEWEB = f"""
model_name_or_path: model
dataset_name: {DATASET}
dataset_config_name: sample-10BT
block_size: 32
validation_split_percentage: 0.5
include_tokens_per_second: true
overwrite_output_dir: false
evaluation_strategy: steps
eval_steps: 2
learning_rate: 5e-5
warmup_ratio: 0.5
max_eval_samples: 2
preprocessing_num_workers: 1
per_device_train_batch_size: 2
num_train_epochs: 1
logging_steps: 1
do_train: true
do_eval: true
use_cpu: true
report_to: none
output_dir: run
"""
CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/*}]}
- {config_name: sample-10BT, data_files: [{split: train, path: sample/*}]}
- {config_name: own, data_files: [{split: train, path: sample/*}, {split: validation, path: dev/*}]}
---
"""
TEXTS = sentences(1500, longest=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    folder = tmp_path_factory.mktemp("model")
    AutoModelForCausalLM.from_config(GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    gpt2_ids([])  # the reference is fetched before the stand-in takes the hub's place
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """Runs the script, and gives the Trainer's state and the results of the evaluation."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(model)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["run_clm.py", *arguments])
        runpy.run_path(str(ROOT / "examples/run_clm.py"))["main"]()
        return [json.loads((tmp_path / f"run/{name}.json").read_text()) for name in ("trainer_state", "eval_results")]

    return run


@pytest.fixture
def fineweb(model, hub):
    def lines(texts):
        return "".join(json.dumps({"text": text, "url": "a"}) + "\n" for text in texts)

    parts = {"data/0.jsonl": ["Not this."], "sample/0.jsonl": TEXTS[:700], "sample/1.jsonl": TEXTS[700:]}
    parts["dev/0.jsonl"] = sentences(9, seed=1)
    hub.commit({"README.md": CARD, **{name: lines(texts) for name, texts in parts.items()}})


@pytest.mark.parametrize("streaming", [False, True])
def test_a_yaml_file_trains_from_the_hub(run, fineweb, tmp_path, streaming):
    (tmp_path / "clm.yaml").write_text(f"{FINEWEB}streaming: {streaming}\nmax_train_samples: 6\n")
    state, results = run("clm.yaml")
    logs = [entry for entry in state["log_history"] if "loss" in entry]
    assert [entry["tokens_seen"] for entry in logs] == [64, 128, 192]
    assert [entry["learning_rate"] for entry in logs] == pytest.approx([0, 2.5e-5, 5e-5])
    assert any("eval_loss" in entry and entry["step"] == 2 for entry in state["log_history"])
    assert results["perplexity"] == pytest.approx(math.exp(results["eval_loss"]))
    if not streaming:
        data = prebake.open(tmp_path / "run/_prebake/train")
        held_out = ids_of(data.documents(split="validation"))
        assert 1 <= len(held_out) <= 20
        assert sorted(ids_of(data.documents()) + held_out) == sorted(gpt2_ids(TEXTS))


@pytest.mark.parametrize(
    ("more", "evaluated", "last"), [("--num_train_epochs 2", [2, 4], 4), ("", [2, 4, 6], 6), ("--max_steps 3", [3], 3)]
)
def test_max_train_samples_counts_the_rows_of_an_epoch(run, tmp_path, more, evaluated, last):
    (tmp_path / "train.txt").write_text("\n".join(TEXTS[:100]))
    flags = "--model_name_or_path model --train_file train.txt --block_size 8 --do_train --do_eval --use_cpu "
    flags += "--max_train_samples 4 --per_device_train_batch_size 2 --eval_strategy epoch --max_eval_samples 1 "
    state, _ = run(*f"{flags} --preprocessing_num_workers 1 --data_seed 5 --output_dir run {more}".split())
    assert [entry["step"] for entry in state["log_history"] if "eval_loss" in entry] == evaluated
    assert state["global_step"] == last


def test_a_json_file_uses_the_datasets_own_validation_split_and_resumes(run, fineweb, tmp_path):
    settings = {**yaml.safe_load(FINEWEB), "dataset_config_name": "own", "learning_rate": 5e-5, "max_steps": 1}
    (tmp_path / "clm.json").write_text(json.dumps(settings, indent="\t"))
    first, _ = run("clm.json")
    assert len(prebake.open(tmp_path / "run/_prebake/train").documents()) == len(TEXTS)
    assert ids_of(prebake.open(tmp_path / "run/_prebake/validation").documents()) == gpt2_ids(sentences(9, seed=1))

    (tmp_path / "clm.json").write_text(json.dumps({**settings, "max_steps": 2}))
    second, _ = run("clm.json")
    assert second["log_history"][0] == first["log_history"][0]
    assert [entry["tokens_seen"] for entry in second["log_history"] if "loss" in entry] == [64, 128]


def test_flags_train_on_the_lines_of_a_text_file(run, tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(TEXTS[:5]))
    (tmp_path / "dev.txt").write_text(TEXTS[5])
    flags = "--model_name_or_path model --train_file train.txt --validation_file dev.txt --block_size 32 --do_train "
    flags += "--do_eval --max_train_samples 1000 --num_train_epochs 1 --logging_steps 1 --use_cpu --output_dir run"
    state, _ = run(*flags.split())
    expected = gpt2_ids([f"{text}\n" for text in TEXTS[:5]])
    assert ids_of(prebake.open(tmp_path / "run/_prebake/train").documents()) == expected
    assert state["log_history"][0]["tokens_seen"] == sum(map(len, expected))  # no row is repeated to reach 1,000
