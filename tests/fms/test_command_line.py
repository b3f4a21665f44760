"""`-m prebake.sft_trainer` runs the real trainer of fms-hf-tuning."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig

import prebake
from tests.fms.configs import CHAT, masking, write_config
from tests.support import python_of, sentences, write_jsonl

pytestmark = pytest.mark.slow

PAIRS = [{"input": f"{a}:", "output": b} for a, b in zip(sentences(8, 0, 6), sentences(8, 1, 6), strict=True)]
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
USUAL = {"model_name_or_path": "model", "use_flash_attn": False, "use_cpu": True, "torch_dtype": "float32"}
USUAL |= {"logging_strategy": "steps", "logging_steps": 1, "max_seq_length": 256, "log_level": "warning"}
ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 8, "eval_strategy": "no"}
LABEL = {"response_template": r"\n### Label:"}
# The flags of each way to name data. One step takes all of it, so its loss does not depend on the order.
LIKE_THEIRS = {
    "config": {"data_config_path": "pairs/config.yaml"},
    "input and output": {"training_data_path": "pairs/d.jsonl", "validation_data_path": "dev.jsonl"}
    | {"eval_strategy": "steps"},
    "tokenized": {"training_data_path": "ids.jsonl"},
    "text field": {"training_data_path": "texts.jsonl", "dataset_text_field": "body", **LABEL},
    "formatter": {"training_data_path": "pairs/d.jsonl", **LABEL}
    | {"data_formatter_template": r"{{ input }}\n### Label: {{ output }}"},
    "chat": {"training_data_path": "chats.jsonl", "dataset_conversation_field": "turns", "chat_template": TEMPLATE}
    | {"instruction_template": "<|user|>", "response_template": "<|assistant|>"}
    | {"add_special_tokens": ["<|user|>", "<|assistant|>"]},
    "lora": {"data_config_path": "pairs/config.yaml", "peft_method": "lora", "target_modules": ["q_proj"]},
    "summed loss": {"data_config_path": "pairs/config.yaml", "enable_reduce_loss_sum": True},
}
OURS_ALONE = {
    "packed": {**LIKE_THEIRS["config"], "packing": True},
    "packed, summed": {**LIKE_THEIRS["summed loss"], "packing": True},
    "only data": {**LIKE_THEIRS["input and output"], "do_dataprocessing_only": True, "prebake_dir": "tokens"},
    "seeded": {**LIKE_THEIRS["config"], "per_device_train_batch_size": 1, "data_seed": 7},
    "counted": {**LIKE_THEIRS["config"], "per_device_train_batch_size": 2, "max_steps": -1}
    | {"prebake_settings": '{"num_rows": 6}'},
    "bad": {"training_data_path": "bad.jsonl"},
    "skipping": {"training_data_path": "bad.jsonl", "prebake_settings": '{"on_error": "skip"}'},
}


def flags_of(settings):
    listed = ((key, value if isinstance(value, list) else [value]) for key, value in {**USUAL, **settings}.items())
    return [word for key, values in listed for word in (f"--{key}", *map(str, values))]


def run(folder, *command):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf"), "GLOO_SOCKET_IFNAME": "lo"}
    environment["TERMINATION_LOG_FILE"] = str(folder / "error.log")
    environment["ACCELERATE_TORCH_DEVICE"] = "cpu"  # transformers 4 cannot load its optimizer onto "cpu:0"
    done = subprocess.run([python_of("fms"), *command], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stderr


def history(output, step):
    return json.loads((output / f"checkpoint-{step}/trainer_state.json").read_text())["log_history"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a tiny model, whose tokenizer has no padding token: their trainer adds that and others."""
    folder = tmp_path_factory.mktemp("command-line")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=300, initializer_range=0.5, **sizes)).save_pretrained(
        folder / "model"
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=["</s>"])
    tokenizer.train_from_iterator(sentences(50), trainer)
    tokenizer.save(str(folder / "model/tokenizer.json"))
    config = {"eos_token": "</s>", "model_max_length": 512, "tokenizer_class": "PreTrainedTokenizerFast"}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    (folder / "model/tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def statuses(folder):
    write_config(folder / "pairs", PAIRS, [masking()])
    write_jsonl(folder / "dev.jsonl", [{"input": "Ebb:", "output": "at six"}])
    write_jsonl(folder / "bad.jsonl", [*PAIRS, {"input": "No answer:"}])
    write_jsonl(folder / "ids.jsonl", [{"input_ids": [5, 6, n], "labels": [-100, 6, n]} for n in range(7, 12)])
    write_jsonl(folder / "texts.jsonl", [{"body": "{input}\n### Label: {output}".format(**pair)} for pair in PAIRS])
    write_jsonl(folder / "chats.jsonl", [{"turns": CHAT[1:3]}, {"turns": CHAT[1:]}])
    cases = {"tuning": LIKE_THEIRS, "prebake": LIKE_THEIRS | OURS_ALONE}
    commands = {
        f"{module}/{name}": [module, *flags_of({**ONE_STEP, **settings, "output_dir": f"runs/{module}/{name}"})]
        for module in cases
        for name, settings in cases[module].items()
    }
    (folder / "commands.json").write_text(json.dumps(commands))
    (folder / "stderr.log").write_text(run(folder, Path(__file__).with_name("commands.py"), "commands.json"))
    return json.loads((folder / "statuses.json").read_text())


def losses(folder, name):
    logs = history(folder / "runs" / name, 1)
    return [entry[key] for entry in logs for key in ("loss", "eval_loss") if key in entry]


@pytest.mark.parametrize("name", LIKE_THEIRS)
def test_the_loss_equals_that_of_their_own_command(folder, statuses, name):
    assert statuses[f"prebake/{name}"] == statuses[f"tuning/{name}"] == 0, (folder / "error.log").read_text()
    assert len(losses(folder, f"prebake/{name}")) == 1 + ("validation_data_path" in LIKE_THEIRS[name])
    assert losses(folder, f"prebake/{name}") == pytest.approx(losses(folder, f"tuning/{name}"), rel=1e-4)
    assert (folder / "runs/prebake" / name / "training_logs.jsonl").exists()


@pytest.mark.parametrize(("packed", "unpacked"), [("packed", "config"), ("packed, summed", "summed loss")])
def test_packing_keeps_the_labels_and_the_examples_apart(folder, statuses, packed, unpacked):
    assert len(prebake.open(folder / "runs/prebake" / packed / "_prebake").rows()) < len(PAIRS)
    assert losses(folder, f"prebake/{packed}") == pytest.approx(losses(folder, f"tuning/{unpacked}"), rel=1e-4)


def test_data_seed_and_a_length_of_the_rows_are_used(folder, statuses):
    assert statuses["prebake/seeded"] == statuses["prebake/counted"] == 0
    runs = folder / "runs/prebake"
    saved = json.loads((runs / "seeded/checkpoint-1/trainer_state.json").read_text())["stateful_callbacks"]
    assert saved["prebake"]["order"]["seed"] == 7
    assert [path.name for path in runs.glob("counted/checkpoint-*")] == ["checkpoint-3"]


def test_processing_alone_leaves_tokens_and_parquet(folder, statuses):
    assert statuses["prebake/only data"] == 0
    assert len(prebake.open(folder / "tokens").documents()) == len(PAIRS)
    output = folder / "runs/prebake/only data"
    assert [len(pq.read_table(output / f"{split}_dataset")) for split in ("train", "validation")] == [len(PAIRS), 1]


def test_a_bad_record_is_a_users_error_unless_it_is_skipped(folder, statuses):
    assert (statuses["prebake/bad"], statuses["prebake/skipping"]) == (1, 0)
    assert "bad.jsonl, line 9" in (folder / "error.log").read_text()


def test_two_ranks_stream_packed_rows_and_resume_exactly(folder):
    records = [{"input": f"{a}:", "output": b} for a, b in zip(sentences(200, 2, 9), sentences(200, 3, 9), strict=True)]
    config = write_config(folder / "streamed", records, [masking()], streaming=True, seed=66)
    settings = {"data_config_path": config, "packing": True, "max_steps": 4, "per_device_train_batch_size": 3}
    settings |= {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01, "prebake_settings": '{"workers": 1}'}

    def launch(output):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        ranks = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
        command = ["-m", "prebake.sft_trainer", *flags_of({**settings, "output_dir": output})]
        run(folder, "-m", "accelerate.commands.launch", *ranks, *command)
        return [(entry["loss"], entry["tokens_seen"]) for entry in history(folder / output, 4)]

    whole = launch("whole")
    options = {"tokenizer": folder / "whole/checkpoint-4", "max_seq_length": 256, "packing": True, "workers": 1}
    lengths = [len(row["input_ids"]) for row in prebake.stream(config, folder / "cache", num_rows=24, **options)]
    assert [tokens for _, tokens in whole] == [sum(lengths[: 6 * step]) for step in (1, 2, 3, 4)]

    shutil.copytree(folder / "whole/checkpoint-2", folder / "resumed/checkpoint-2")  # and the cache is empty
    assert launch("resumed") == whole
    weights = [(folder / name / "checkpoint-4/model.safetensors").read_bytes() for name in ("whole", "resumed")]
    assert weights[0] == weights[1]
