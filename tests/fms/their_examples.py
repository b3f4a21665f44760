"""Run in fms-hf-tuning's environment: for each job in a JSON file, the ids and labels that its trainer would see."""

import json
import os
import sys
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer
from tuning.config.configs import DataArguments, TrainingArguments
from tuning.data.setup_dataprocessor import process_dataargs

os.cpu_count = lambda: None  # it would start that many processes for each handler
jobs = Path(sys.argv[1])
common = {"output_dir": str(jobs.parent / "run"), "use_cpu": True, "report_to": [], "bf16": False}
model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1))
results, tokenizers = {}, {}
for name, job in json.loads(jobs.read_text()).items():
    flags = job["flags"]
    added = tuple(flags.pop("add_special_tokens", ()))
    if (key := (job["tokenizer"], added)) not in tokenizers:
        tokenizer = AutoTokenizer.from_pretrained(job["tokenizer"], legacy=True)
        # As its trainer does, which keeps the padding apart from the end token.
        tokenizer.add_special_tokens({"additional_special_tokens": list(added)}, False)
        tokenizer.add_special_tokens({"pad_token": "<PAD>"})
        tokenizers[key] = tokenizer, tokenizer.chat_template
    tokenizer, tokenizer.chat_template = tokenizers[key]
    # Without a response template it takes text only for packing or padding_free, and trains on all of it.
    plain = "response_template" not in flags
    train, _, field, collator, _, _ = process_dataargs(
        DataArguments(data_config_path=job["config"], **flags),
        tokenizer,
        TrainingArguments(**common),
        is_padding_free=plain,
    )
    args = SFTConfig(**common, dataset_text_field=field, max_length=None)
    trainer = SFTTrainer(model, args, data_collator=collator, train_dataset=train, processing_class=tokenizer)
    results[name] = []
    for example in trainer.train_dataset:
        batch = collator([{key: example[key] for key in ("input_ids", "labels") if key in example}])
        labels = batch["input_ids"] if batch["labels"] is None else batch["labels"]
        results[name].append((batch["input_ids"][0].tolist(), labels[0].tolist()))
jobs.with_name("theirs.json").write_text(json.dumps(results))
