tokenizer: images/processor
unit_size: 2048
seq_len: 256
seed: 7
shuffle_window: 4096
sources:
- name: chats
  paths:
  - images/chats.jsonl
