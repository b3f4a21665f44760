"""Records become tokens. Each name is imported on first use, so that planning a run loads no engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prebake.encoding.decoding import marked_pieces as marked_pieces
    from prebake.encoding.encoder import Encoded as Encoded
    from prebake.encoding.encoder import Encoder as Encoder
    from prebake.encoding.engine import Engine as Engine
    from prebake.encoding.kinds import describe as describe
    from prebake.encoding.kinds import is_fine_tuning as is_fine_tuning
    from prebake.encoding.kinds import needed_columns as needed_columns
    from prebake.encoding.kinds import recognise as recognise
    from prebake.encoding.spec import TokenizerSpec as TokenizerSpec
    from prebake.encoding.spec import load_tokenizer as load_tokenizer
    from prebake.encoding.templates import settle_template as settle_template
    from prebake.encoding.transform_code import TransformCode as TransformCode
    from prebake.encoding.transform_code import collect_transform as collect_transform

_HOMES = {
    "decoding": ("marked_pieces",),
    "encoder": ("Encoded", "Encoder"),
    "engine": ("Engine",),
    "kinds": ("describe", "is_fine_tuning", "needed_columns", "recognise"),
    "spec": ("TokenizerSpec", "load_tokenizer"),
    "templates": ("settle_template",),
    "transform_code": ("TransformCode", "collect_transform"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
