"""Fine-tune a tiny model on streamed chats with the SFTTrainer of TRL.

python examples/sft.py
"""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import SFTConfig, SFTTrainer

import prebake

# Given the object, prebake tokenizes exactly as it does.
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = prebake.stream([Path(__file__).parent / "data/chats.jsonl"], "out/chats", tokenizer=tokenizer, seq_len=256)

config = LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
args = SFTConfig(
    "out/sft",
    per_device_train_batch_size=1,
    max_steps=4,  # a stream needs this, or num_rows
    learning_rate=1e-2,
    logging_steps=1,
    report_to="none",
    use_cpu=True,
    bf16=False,
)
model = AutoModelForCausalLM.from_config(config)
trainer = SFTTrainer(model=model, processing_class=tokenizer, **prebake.hf.trainer_kwargs(rows, args))
trainer.train()
