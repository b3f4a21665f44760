"""A step of axolotl and of LLaMA-Factory on the export for `datasets`. Only `make test-more-trainers` runs it."""

import json
import math
import os
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import prebake
from tests.fms.configs import examples
from tests.support import ROOT, SMOL, python_of, sentences, status_of, write_jsonl

# One step takes every document, in one batch, and leaves the model as it is.
STEP = {"max_steps": 1, "gradient_accumulation_steps": 1, "learning_rate": 1e-12, "logging_steps": 1, "bf16": False}
# Each trainer imports one module that needs a GPU build of torch and that this training never calls.
LAUNCHER = """
import importlib.machinery, runpy, sys, unittest.mock
absent, module = sys.argv.pop(1), sys.argv.pop(1)
import transformers.trainer
sys.modules[absent] = unittest.mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(absent, None))
runpy.run_module(module, run_name="__main__")
"""
AXOLOTL = ["axolotl", "axolotl.monkeypatch.trainer.utils", "axolotl.cli.train"]
LLAMA_FACTORY = ["llamafactory", "torchaudio", "llamafactory.cli", "train"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "model")
    prebake.prepare([ROOT / "examples/data/chats.jsonl"], folder / "data", tokenizer=SMOL, validation=0.3, workers=1)
    assert status_of("export", folder / "data", "--to", "datasets", "-o", folder / "baked") == 0
    return folder


def expected_loss(folder, split):
    """The mean over all trained tokens, with each document given to the model alone."""
    model, total, count = AutoModelForCausalLM.from_pretrained(folder / "model"), 0.0, 0
    for ids, labels in examples(prebake.open(folder / "data"), split):
        trained = sum(label != -100 for label in labels[1:])
        total += trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += trained
    return pytest.approx(total / count, rel=1e-4)


def train(folder, name, trainer, config):
    """What the trainer has logged."""
    command = [python_of(trainer[0]), "-c", LAUNCHER, *trainer[1:]]
    (folder / f"{name}.yaml").write_text(json.dumps({**STEP, "output_dir": name, **config}).replace("1e-12", "1.0e-12"))
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf"), "AXOLOTL_DO_NOT_TRACK": "1"}
    done = subprocess.run([*command, f"{name}.yaml"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    history = json.loads((folder / name / "checkpoint-1/trainer_state.json").read_text())["log_history"]
    return {key: value for entry in history for key, value in entry.items()}


def test_axolotl(folder):
    config = {
        "base_model": "model",
        "datasets": [{"path": "baked", "split": "train"}],
        "test_datasets": [{"path": "baked", "split": "validation"}],
        "dataset_prepared_path": "axolotl-prepared",
        "dataset_num_proc": 1,
        "sequence_len": 512,
        "pad_to_sequence_len": False,
        "micro_batch_size": len(prebake.open(folder / "data").documents()),
        "eval_steps": 1,
        "save_steps": 1,
        "optimizer": "adamw_torch",
    }
    logged = train(folder, "axolotl", AXOLOTL, config)
    assert logged["loss"] == expected_loss(folder, "train")
    assert logged["eval_loss"] == expected_loss(folder, "validation")


FACTORY = {
    "model_name_or_path": "model",
    "template": "default",
    "finetuning_type": "full",
    "do_train": True,
    "per_device_train_batch_size": 64,
    "save_steps": 1,
    "use_cpu": True,
    "report_to": "none",
}


def test_llama_factory(folder):
    config = {**FACTORY, "stage": "sft", "tokenized_path": "baked", "eval_strategy": "steps", "eval_steps": 1}
    config |= {"dataset": "baked", "eval_dataset": "baked", "per_device_eval_batch_size": 64}
    logged = train(folder, "factory", LLAMA_FACTORY, config)
    assert logged["loss"] == expected_loss(folder, "train")
    assert logged["eval_loss"] == expected_loss(folder, "validation")


@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_llama_factory_on_preferences(folder, stage):
    texts = zip(sentences(4, 0, 5), sentences(4, 1, 5), sentences(4, 2, 5), strict=True)
    records = [
        {"instruction": a, "chosen": b, "rejected": c}
        if stage == "dpo"
        else {"instruction": a, "output": b, "label": n > 1}
        for n, (a, b, c) in enumerate(texts)
    ]
    data = prebake.prepare([write_jsonl(folder / f"{stage}.jsonl", records)], folder / f"{stage}-data", tokenizer=SMOL)
    assert status_of("export", folder / f"{stage}-data", "--to", "datasets", "-o", folder / f"{stage}-baked") == 0
    config = {**FACTORY, "stage": stage, "tokenized_path": f"{stage}-baked", "dataset": "baked"}
    logged = train(folder, stage, LLAMA_FACTORY, config)

    model, scores = AutoModelForCausalLM.from_pretrained(folder / "model"), []
    for good in (document.chosen or document for document in data.documents() if document.label is not False):
        ids, trained = torch.tensor(good.input_ids[None]), torch.tensor(good.loss_mask[None])
        scores.append(-model(ids, labels=ids.where(trained, -100)).loss.item() * good.loss_mask.sum())
    assert logged["loss"] == pytest.approx(math.log(2) if stage == "dpo" else 0.5, rel=1e-3)
    assert logged["logps/chosen"] == pytest.approx(sum(scores) / len(scores), rel=1e-3)
