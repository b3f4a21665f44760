tokenizer: tokenizer
unit_size: 2048
seq_len: 96
seed: 7
shuffle_window: 4096
sources:
- name: replies
  paths:
  - feedback.jsonl
