# A tiny model on prepared rows, on CPU. Only `dataset` is prebake's.
#   python examples/torchtune_model.py out/model
#   prebake prepare examples/data/chats.jsonl --tokenizer out/model -o out/tokens
#   tune run full_finetune_single_device --config examples/torchtune.yaml
dataset:
  _component_: prebake.torchtune.dataset
  path: out/tokens
  packed: True
shuffle: True
seed: 0

model_dir: out/model
output_dir: out/torchtune
tokenizer:
  _component_: torchtune.models.qwen2.qwen2_tokenizer
  path: ${model_dir}/vocab.json
  merges_file: ${model_dir}/merges.txt
  special_tokens_path: ${model_dir}/tokenizer.json
  max_seq_len: 256
model:
  _component_: torchtune.models.qwen2.qwen2
  vocab_size: 49152
  num_layers: 1
  num_heads: 2
  num_kv_heads: 2
  embed_dim: 16
  intermediate_dim: 32
  max_seq_len: 256
checkpointer:
  _component_: torchtune.training.FullModelTorchTuneCheckpointer
  checkpoint_dir: ${model_dir}
  checkpoint_files: [model.pt]
  output_dir: ${output_dir}
  model_type: QWEN2
resume_from_checkpoint: False

batch_size: 2
epochs: 1
max_steps_per_epoch: null
gradient_accumulation_steps: 1
optimizer: {_component_: torch.optim.AdamW, lr: 1e-2}
optimizer_in_bwd: False
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}

device: cpu
dtype: fp32
compile: False
enable_activation_checkpointing: False
metric_logger: {_component_: torchtune.training.metric_logging.StdoutLogger}
