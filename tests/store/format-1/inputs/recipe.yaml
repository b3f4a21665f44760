tokenizer: words.json
end_token: <end>
validation: 0.15
seq_len: 12
seed: 7
unit_size: 600
sources:
  - {name: notes, paths: [notes.jsonl], weight: 2}
  - {name: pairs, paths: [pairs.jsonl], weight: 1}
