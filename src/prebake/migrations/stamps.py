"""How releases 1 and 2 marked a folder as prepared from some inputs."""

from typing import Any

import msgspec

from prebake.builder.inputs import Inputs
from prebake.identity import key_of, stated, unsigned
from prebake.recipe.schema import RowSettings, Settings

# Other settings were left out at their defaults.
_ALWAYS_STATED = frozenset(
    "attend_across chat_template completion config dataset delimiter document_per encoding end_token engine "  # noqa: SIM905
    "epoch_end epochs folder format input_ids instruction_marker kind labels limit max_record_size messages mix_by "
    "name num_rows on_error overlong packing paths prompt response_marker revision rows seed seq_len shuffle "
    "shuffle_window sources special_tokens split stride template_args text tokenizer train train_on transform "
    "transform_args truncate unit_size validation weight".split()
)


def former_stamp(inputs: Inputs) -> str:
    replace = msgspec.structs.replace
    sources = (replace(s, validation_by=None) if s.validation_by == "tokens" else s for s in inputs.recipe.sources)
    recipe = replace(inputs.recipe, folder="", sources=tuple(sources))
    settings = msgspec.Raw(msgspec.json.encode(_as_then(recipe, stated(recipe))))
    codes, listed = [code and code.key for code in inputs.transforms], [*inputs.files, *inputs.test_files]
    stamp = key_of(1, unsigned(settings), inputs.tokenizer.key, codes, unsigned(listed), *recipe.warnings.values())
    return key_of(stamp, *filter(None, inputs.changes)) if any(inputs.changes) else stamp


def _as_then(value: Any, plain: Any) -> Any:
    """What is `plain` today, without the settings that those releases left out."""
    if isinstance(value, Settings):
        kept = _ALWAYS_STATED.union(value.not_default()) - {"parse_tokens"}
        plain = plain | {"special_tokens": "parse"} if plain.get("special_tokens") == "auto" else plain
        plain = plain | {"overlong": "cut"} if plain.get("overlong") == "auto" else plain
        plain = plain | {"epochs": value.num_epochs} if isinstance(value, RowSettings) else plain
        return {name: _as_then(getattr(value, name), own) for name, own in plain.items() if name in kept}
    return list(map(_as_then, value, plain)) if isinstance(value, tuple) else plain
