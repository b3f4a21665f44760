"""Train a tiny model from a data config of fms-hf-tuning, tokenizing in the background while it trains.

python examples/fms_stream.py
torchrun --nproc-per-node 2 examples/fms_stream.py my_config.yaml --tokenizer NAME
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainingArguments

import prebake

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("config", nargs="?", default="examples/fms.yaml")
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="out/fms-stream")
parser.add_argument("--max_steps", type=int, default=4)
parser.add_argument("--max_seq_length", type=int, default=128)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
# The trainer's other flags are keywords here too: dataset_text_field, response_template and so on.
rows = prebake.stream(
    options.config,
    f"{options.out}/cache",
    tokenizer=tokenizer,
    max_seq_length=options.max_seq_length,
    packing=True,
)

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
args = TrainingArguments(
    f"{options.out}/model",
    per_device_train_batch_size=2,
    max_steps=options.max_steps,
    learning_rate=1e-2,
    logging_steps=1,
    report_to="none",
    use_cpu=True,
)
Trainer(model=model, **prebake.hf.trainer_kwargs(rows, args)).train()
