"""Data configs and their records, as the tests write them."""

import json

from tests.support import write_jsonl

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "High tide?"},
    {"role": "assistant", "content": "At noon."},
    {"role": "user", "content": "And low?"},
    {"role": "assistant", "content": "At six, by the north light."},
]


def handler(name, drop=None, **arguments):
    if name in ("remove_columns", "select_columns", "rename_columns"):
        return {"name": name, "arguments": arguments}
    return {"name": name, "arguments": {"remove_columns": drop, "fn_kwargs": arguments}}


def masking(prompt="input", completion="output", **more):
    names = {"input_column_name": prompt, "output_column_name": completion}
    return handler("tokenize_and_apply_input_masking", "all", **names, **more)


def jinja(template, target="text", drop="all"):
    return handler("apply_custom_jinja_template", drop, formatted_text_column_name=target, template=template)


def skip_over(length, column="input_ids"):
    return handler("skip_samples_with_large_columns", column_name=column, max_allowed_length=length)


LABELS = handler("duplicate_columns", existing_column_name="input_ids", new_column_name="labels")


def write_config(folder, records, handlers, **processor):
    dataset = {"name": "d", "data_paths": [str(write_jsonl(folder / "d.jsonl", records))], "data_handlers": handlers}
    path = folder / "config.yaml"
    path.write_text(json.dumps({"dataprocessor": processor, "datasets": [dataset]}))
    return path


def examples(data, split="train"):
    """Ids and labels, as a trainer is given them."""
    pairs = ((d.input_ids.tolist(), d.loss_mask.tolist()) for d in data.documents(split=split))
    return [(ids, [i if trained else -100 for i, trained in zip(ids, mask, strict=True)]) for ids, mask in pairs]
