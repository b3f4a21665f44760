# Text and chats in one mix. Try: prebake prepare examples/recipe.yaml -o out
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 128
sources:
  - name: notes
    paths: [data/notes.jsonl]
    weight: 0.6
  - name: chats
    paths: [data/chats.jsonl]
    weight: 0.4
