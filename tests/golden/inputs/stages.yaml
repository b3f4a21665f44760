tokenizer: tokenizer
unit_size: 2048
seq_len: 96
seed: 7
shuffle_window: 4096
stages:
- from_row: 14
  weights:
    notes: 0
    long: 1
- from_tokens: 3000
  weights:
    notes: 1
    long: 2
num_rows: 48
sources:
- name: notes
  paths:
  - notes.jsonl
  weight: 3
- name: long
  paths:
  - long.jsonl
  weight: 1
