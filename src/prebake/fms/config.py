"""The keys of a data config, and the flags of the trainer that bear on the data."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from prebake.errors import UsageError
from prebake.files import display_value
from prebake.recipe.schema import Positive, Settings, Share
from prebake.recipe.values import convert

S = TypeVar("S", bound=Settings)


class TrainerFlags(Settings, frozen=True, kw_only=True):
    max_seq_length: Positive | None = None
    dataset_text_field: str | None = None
    response_template: str | None = None
    instruction_template: str | None = None


class Processor(Settings, frozen=True, kw_only=True):
    type: Literal["default"] = "default"
    streaming: bool = False  # the call decides: prepare or stream
    seed: int | None = None
    sampling_seed: int | None = None
    sampling_stopping_strategy: Literal["all_exhausted", "first_exhausted"] = "all_exhausted"
    chat_template: str | None = None
    chat_template_path: str | None = None
    chat_template_base64: str | None = None
    odm: Any = None  # has no effect without its type


class Shares(Settings, frozen=True, kw_only=True):
    train: Share = 0.0
    validation: Share = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.train + self.validation <= 1 + 1e-9:
            raise UsageError("train and validation must add up to more than 0, and to at most 1")


class Handler(Settings, frozen=True, kw_only=True):
    name: str
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)


class DataSet(Settings, frozen=True, kw_only=True):
    name: str = ""
    data_paths: Annotated[list[str], msgspec.Meta(min_length=1)]
    builder: Literal["json", "parquet", "arrow", "csv", "text"] | None = None
    sampling: Share | None = None
    split: Any = None
    dataset_split_name: str | None = None
    shuffle: bool = True
    data_handlers: list[Any] = msgspec.field(default_factory=list)
    rename_columns: dict[str, str] = msgspec.field(default_factory=dict)
    retain_columns: list[str] = msgspec.field(default_factory=list)


def section(values: Any, schema: type[S], place: str) -> S:
    """One section of a config, checked against its `schema`. A key without a value counts as absent."""
    if not isinstance(values, Mapping):
        example = schema.__struct_fields__[0]
        raise UsageError(f"{place} must be a mapping with keys such as {example}, not {display_value(values)}.")
    return convert({key: value for key, value in values.items() if value is not None}, schema, place)


def unescaped(marker: str | None) -> str | None:
    r"""A marker as the trainer reads it from a flag, where \n stands for a line break."""
    escapes = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
    return marker and re.sub(r"\\([ntr\\])", lambda match: escapes[match[1]], marker)
