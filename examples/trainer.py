"""Pretrain a tiny model with the Trainer of transformers.

python examples/trainer.py
torchrun --nproc-per-node 2 examples/trainer.py
"""

from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import prebake

notes = Path(__file__).parent / "data/notes.jsonl"
# Every rank calls this, and one does the work. prebake.stream(...) can stand in its place.
data = prebake.prepare([notes], "out/notes", tokenizer="openai-community/gpt2", seq_len=64, validation=0.2)

config = LlamaConfig(vocab_size=50257, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
args = TrainingArguments(
    "out/trainer",
    per_device_train_batch_size=2,
    num_train_epochs=2,
    learning_rate=1e-2,
    logging_steps=2,
    eval_strategy="epoch",
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(model=AutoModelForCausalLM.from_config(config), **prebake.hf.trainer_kwargs(data, args))
trainer.train()
