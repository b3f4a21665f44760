"""Translate a config's handlers, under the names of any fms-hf-tuning release, to the steps that `handlers` runs."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from prebake.errors import UsageError, suggestion
from prebake.fms.config import DataSet, Handler, section

Step = dict[str, Any]  # "do" names a function in handlers.py, "drop" the columns that go; the rest are its arguments
# Steps are part of the keys of shards and streams, so another step for the same handler builds them again.

_REQUIRED: Any = object()
_WITHOUT_EFFECT = (  # how `datasets` runs a handler changes no example
    *("batched", "batch_size", "num_proc", "desc", "load_from_cache_file", "keep_in_memory", "writer_batch_size"),
    *("cache_file_name", "cache_file_names", "new_fingerprint"),
)
_SORTS = {str: "a string", bool: "true or false", int: "a whole number above 0", list: "a list", dict: "a mapping"}


class _Arguments:
    """A handler's own arguments. It remembers which were asked for, to tell the user of the others."""

    def __init__(self, values: Mapping[str, Any], place: str, model_limit: int | None) -> None:
        self.values, self.place, self.model_limit = values, place, model_limit
        self.asked: list[str] = []

    def take(self, sort: type, *names: str, default: Any = _REQUIRED) -> Any:
        """An argument's value, which must be of this `sort`. Its first name is today's, and the others are older."""
        self.asked += names
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None and default is _REQUIRED:
            given = f"; it has {', '.join(map(str, self.values))}" if self.values else ""
            raise UsageError(f"{self.place} needs the argument {names[0]}{given}.")
        if name is None:
            return default
        value = self.values[name]
        if type(value) is not sort or (type(value) is int and value < 1):
            raise UsageError(f"{self.place}: {name} cannot be {value!r}. Give {_SORTS[sort]}.")
        return value

    def names(self, name: str) -> list[str]:
        return [str(column) for column in self.take(list, name)]

    def is_old(self) -> bool:
        """Whether the arguments have the names of earlier releases, in which some handlers behaved otherwise."""
        return "dataset_text_field" in self.values and self.values.keys().isdisjoint(
            ("text_column_name", "formatted_text_column_name")
        )

    def tokenizing(self, truncates: bool) -> Step:
        """A step's `limit` and `special`. As in transformers, a max_length truncates unless told not to."""
        options = {key: self.values[key] for key in {"truncation", "max_length"} & self.values.keys() & {*self.asked}}
        inner = _Arguments({**options, **self.take(dict, "tokenizer_kwargs", default={})}, self.place, None)
        length = inner.take(int, "max_length", default=None)
        special = inner.take(bool, "add_special_tokens", default=True)
        for key in inner.values.keys() - {"truncation", "padding", *inner.asked}:  # rows are padded as they are read
            raise UsageError(f"{self.place}: the tokenizer argument {key} is not supported. Remove it.")
        truncation = inner.values.get("truncation", truncates or None)
        truncates = bool(length) if truncation is None else truncation not in (False, "do_not_truncate")
        return {"limit": (length or self.model_limit) if truncates else None, "special": special}


def _tokenize(given: _Arguments) -> Step:
    given.asked += ("truncation", "max_length")
    column = given.take(str, "text_column_name", "dataset_text_field")
    return {"do": "tokenize", "source": column, **given.tokenizing(truncates=not given.is_old())}


def _mask_input(given: _Arguments) -> Step:
    return {
        "do": "mask_input",
        "prompt": given.take(str, "input_column_name", "input_field_name"),
        "completion": given.take(str, "output_column_name", "output_field_name"),
        "end": given.take(bool, "add_eos_token", default=True),
        **given.tokenizing(truncates=False),
    }


def _mask_chat(given: _Arguments) -> Step:
    given.asked.append("formatted_text_column_name")  # fms-hf-tuning's own examples pass it, to no effect
    return {
        "do": "mask_chat",
        "source": given.take(str, "conversation_column", default="messages"),
        "limit": given.take(int, "max_seq_length", default=given.model_limit),
    }


def _target(given: _Arguments) -> str:
    return str(given.take(str, "formatted_text_column_name", "dataset_text_field"))


def _jinja(given: _Arguments) -> Step:
    from prebake.fms.handlers import compile_jinja

    old = given.is_old()
    end = old and given.take(bool, "add_eos_token", default=True)
    step = {"do": "jinja", "target": _target(given), "template": given.take(str, "template"), "old": old, "end": end}
    try:
        compile_jinja(step["template"], old, end)
    except UsageError as error:
        raise UsageError(f"{given.place}: {error}") from None
    return step


def _substitute(given: _Arguments) -> Step:
    end = given.take(bool, "add_eos_token", default=True)
    return {"do": "substitute", "target": _target(given), "template": given.take(str, "template"), "end": end}


def _render_chat(given: _Arguments) -> Step:
    given.asked.append("tokenizer_kwargs")
    source = given.take(str, "conversation_column_name", "conversation_column", default=None)
    return {"do": "render_chat", "target": _target(given), "source": source}


def _add_end(given: _Arguments) -> Step:
    return {"do": "add_end", "target": given.take(str, "dataset_text_field", "text_column_name")}


def _rename(mapping: Mapping[Any, Any]) -> Step:
    return {"do": "rename", "mapping": {str(old): str(new) for old, new in mapping.items()}}


_HANDLERS: dict[str, Callable[[_Arguments], Step]] = {
    "tokenize": _tokenize,
    "tokenize_and_apply_input_masking": _mask_input,
    "tokenize_and_apply_chat_template_with_masking": _mask_chat,
    "apply_custom_jinja_template": _jinja,
    "apply_custom_data_formatting_template": _substitute,
    "apply_tokenizer_chat_template": _render_chat,
    "apply_dataset_formatting": _add_end,
    "add_tokenizer_eos_token": _add_end,
    "duplicate_columns": lambda given: {
        "do": "duplicate",
        "source": given.take(str, "existing_column_name", "old_column"),
        "copy": given.take(str, "new_column_name", "new_column"),
    },
    "skip_samples_with_large_columns": lambda given: {
        "do": "skip",
        "source": given.take(str, "column_name"),
        "longest": given.take(int, "max_allowed_length"),
    },
    "skip_large_text": lambda given: {
        "do": "skip",
        "source": given.take(str, "column_name"),
        "longest": given.take(int, "max_length") - 1,
    },
    "remove_columns": lambda given: {"do": "remove", "drop": given.names("column_names")},
    "select_columns": lambda given: {"do": "select", "names": given.names("column_names"), "drop": "all"},
    "rename_columns": lambda given: _rename(given.take(dict, "column_mapping")),
}


def read_steps(dataset: DataSet, place: str, model_limit: int | None) -> list[Step]:
    """The steps for all of a dataset's handlers. `model_limit` is the tokenizer's model_max_length."""
    steps = [_rename(dataset.rename_columns)] if dataset.rename_columns else []
    if dataset.retain_columns:
        steps.append({"do": "select", "names": dataset.retain_columns, "drop": "all"})
    for number, written in enumerate(dataset.data_handlers, 1):
        steps.append(_step(section(written, Handler, f"{place}, handler {number}"), place, model_limit))
    return steps


def _step(handler: Handler, place: str, model_limit: int | None) -> Step:
    if handler.name == "prepare_multimodal_data_processor":
        raise UsageError(f"{place}: {handler.name} is for images, and only text is supported.\nRemove this dataset.")
    if handler.name not in _HANDLERS:
        raise UsageError(f'{place}: there is no handler "{handler.name}". {suggestion(handler.name, _HANDLERS)}')
    place = f"{place}, handler {handler.name}"
    outer = {key: value for key, value in handler.arguments.items() if key not in _WITHOUT_EFFECT}
    drop, inner = outer.pop("remove_columns", None), outer.pop("fn_kwargs", None) or {}
    if not isinstance(inner, Mapping):
        raise UsageError(f"{place}: fn_kwargs must be a mapping, not {inner!r}.")
    if not isinstance(drop, str | list | None):
        raise UsageError(f"{place}: remove_columns cannot be {drop!r}. Give a list of columns, or all.")
    given = _Arguments({**outer, **inner}, place, model_limit)
    step = _HANDLERS[handler.name](given)
    for key in given.values:
        if key not in given.asked:
            logging.getLogger("prebake").warning(
                f'{place}: the argument "{key}" has no effect. {suggestion(str(key), set(given.asked))}'
            )
    if drop and step["do"] not in ("skip", "remove", "select", "rename"):  # for these, fms-hf-tuning ignores it too
        step["drop"] = drop if drop == "all" else [drop] if isinstance(drop, str) else list(map(str, drop))
    return step


def loses(steps: list[Step], column: str) -> bool:
    """Whether one of the steps takes this column away."""
    for step in steps:
        made = (*step.get("names", ()), step.get("copy"), step["source"] if step["do"] == "duplicate" else None)
        dropped = step.get("drop") == "all" or column in step.get("drop", ()) or column in step.get("mapping", ())
        if dropped and column not in made:
            return True
    return False
