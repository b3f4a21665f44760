# A data config of fms-hf-tuning. As there, its paths start at the working directory.
dataprocessor:
  type: default
  streaming: true
  seed: 66
  sampling_stopping_strategy: all_exhausted
datasets:
  - name: chats
    sampling: 0.75
    data_paths: [examples/data/chats.jsonl]
    data_handlers:
      - name: tokenize_and_apply_chat_template_with_masking
        arguments:
          remove_columns: all
          fn_kwargs:
            conversation_column: messages
  - name: notes
    sampling: 0.25
    data_paths: [examples/data/notes.jsonl]
    data_handlers:
      - name: apply_custom_jinja_template
        arguments:
          remove_columns: all
          fn_kwargs:
            formatted_text_column_name: text
            template: "Keeper's note: {{ text }}{{ eos_token }}"
