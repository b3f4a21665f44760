"""The data config that fms-hf-tuning's trainer makes for itself when it is given `--training_data_path` instead."""

from typing import Any

from prebake import files
from prebake.errors import UsageError
from prebake.readers import list_files, plan_tasks, read_units
from prebake.recipe.schema import Source

_SAMPLE_SIZE = 2**16


def config_of_flags(flags: Any) -> tuple[dict[str, Any], str | None]:
    """A data config for the trainer's DataArguments, and the column of text that its handlers leave."""
    if not flags.training_data_path:
        raise UsageError("No data is named. Pass --data_config_path, or --training_data_path.")
    handlers, text = _handlers(flags)
    train: dict[str, Any] = {"name": "training_data", "data_paths": [flags.training_data_path]}
    datasets = [{**train, "data_handlers": handlers}]
    if flags.validation_data_path:
        held_out = {"name": "validation_data", "data_paths": [flags.validation_data_path], "split": {"validation": 1}}
        datasets.append({**datasets[0], **held_out})
    return {"datasets": datasets}, text


def _handlers(flags: Any) -> tuple[list[dict[str, Any]], str | None]:
    def handler(name: str, **arguments: Any) -> list[dict[str, Any]]:
        return [{"name": name, "arguments": {"remove_columns": "all", "fn_kwargs": arguments}}]

    field, template = flags.dataset_text_field, flags.data_formatter_template
    text = field or "text"
    if flags.instruction_template and flags.response_template:
        columns = {"formatted_text_column_name": text, "conversation_column_name": flags.dataset_conversation_field}
        return handler("apply_tokenizer_chat_template", **columns), text
    if field and template:
        raise UsageError("Pass --dataset_text_field or --data_formatter_template, not both.")
    if field:
        return [{"name": "add_tokenizer_eos_token", "arguments": {"dataset_text_field": field}}], text
    if template:
        return handler("apply_custom_jinja_template", formatted_text_column_name=text, template=template), text
    if _is_tokenized(flags.training_data_path):
        return [], None
    return handler("tokenize_and_apply_input_masking", input_column_name="input", output_column_name="output"), None


def _is_tokenized(path: str) -> bool:
    """Whether the first record has ids. The trainer's own test loads all of the data, on every rank."""
    if not files.is_remote(url := files.absolute(path)) and not files.glob(url) and not files.exists(url):
        return False  # a hub dataset, or a mistake that is reported when the data is listed
    source = Source(name="training_data", paths=(url,))
    for task in plan_tasks(list_files(source), source, _SAMPLE_SIZE):
        for unit in read_units(task, source, None, _SAMPLE_SIZE):
            for _, _, record in unit.records():
                if isinstance(record, dict):
                    return "input_ids" in record
    return False
