tokenizer: tokenizer
unit_size: 2048
seq_len: 96
seed: 7
shuffle_window: 4096
sources:
- name: lent
  prepared: ../recorded/deduplicated/dataset
  source: copies
- name: notes
  paths:
  - notes.jsonl
