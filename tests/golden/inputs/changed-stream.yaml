tokenizer: tokenizer
unit_size: 2048
seq_len: 96
seed: 7
shuffle_window: 4096
num_rows: 120
sources:
- name: notes
  paths:
  - notes.jsonl
  weight: 1
- name: long
  paths:
  - long.jsonl
  weight: 2
- name: story
  paths:
  - story.txt
  weight: 1
