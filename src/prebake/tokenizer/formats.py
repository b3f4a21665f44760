"""tokenizer.json in the format that every engine reads.

`tokenizers` 1.0 saves format 2.0, which neither its earlier releases, gigatoken nor transformers can load.
"""

import json
from typing import Any

import msgspec

from prebake.errors import UsageError

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class _Versioned(msgspec.Struct):
    version: Any = None


def in_first_format(name: str, tokenizer_json: bytes) -> bytes:
    """The same tokenizer in format 1.0. A file that is in that format already comes back as it is."""
    if msgspec.json.decode(tokenizer_json, type=_Versioned).version != "2.0":
        return tokenizer_json
    main = json.loads(tokenizer_json)
    main.pop("role_to_token", None)
    for token in main.get("added_tokens", ()):
        token.pop("control", None)
    splitting = _splitting(name, main.pop("piece_normalizer", None), main.get("pre_tokenizer"), main["model"])
    sequence = {"type": "Sequence", "pretokenizers": splitting}
    main["pre_tokenizer"] = sequence if len(splitting) > 1 else next(iter(splitting), None)
    main["post_processor"] = _templates(main.get("post_processor"), main.get("added_tokens", ()))
    stages = {stage: _completed(main.get(stage)) for stage in ("normalizer", "pre_tokenizer", "decoder")}
    plain = {"version": "1.0", "truncation": None, "padding": None}
    return json.dumps(main | stages | plain, ensure_ascii=False).encode()


def _splitting(name: str, spacing: Any, pre_tokenizer: Any, model: dict[str, Any]) -> list[dict[str, Any]]:
    """Format 2.0 divides `Metaspace` and `ByteLevel` among three stages. This joins them again."""
    steps = list(pre_tokenizer.get("pretokenizers", [pre_tokenizer])) if pre_tokenizer else []
    prefix_space = bool(spacing) and spacing["type"] == "PrefixSpace"
    if spacing and spacing["type"] == "Metaspace":
        mark = spacing["replacement"]
        splits = bool(steps) and _is_split(steps[0], {"String": mark}, "MergedWithNext")
        metaspace = {"type": "Metaspace", "replacement": mark, "prepend_scheme": spacing["prepend"], "split": splits}
        any_space = spacing.get("whitespace_match") == "any_unicode"
        steps = [*[{"type": "WhitespaceSplit"}] * any_space, metaspace, *steps[splits:]]
        spacing = None
    if model.pop("byte_level", False):
        splits = bool(steps) and _is_split(_completed(steps[-1]), {"Regex": _GPT2_WORDS}, "Isolated")
        steps[len(steps) - splits :] = [{"type": "ByteLevel", "add_prefix_space": prefix_space, "use_regex": splits}]
        spacing = None if prefix_space and len(steps) == 1 else spacing
    if spacing:
        raise UsageError(
            f"The tokenizer {name} has a piece normalizer, {spacing['type']}, that only tokenizers 1.0 can express.\n"
            "Give the model's original tokenizer.json."
        )
    return steps


def _is_split(step: dict[str, Any], pattern: dict[str, str], behavior: str) -> bool:
    return step.get("pattern") == pattern and step.get("behavior", "Isolated") == behavior and not step.get("invert")


def _completed(stage: Any) -> Any:
    """A stage with its patterns as plain strings, and with the settings that format 2.0 may leave out."""
    if isinstance(stage, list):
        return list(map(_completed, stage))
    if not isinstance(stage, dict):
        return stage
    if isinstance(stage.get("Regex"), dict):
        return {"Regex": stage["Regex"]["pattern"]}
    defaults: dict[str, dict[str, Any]] = {
        "Split": {"behavior": "Isolated", "invert": False},
        "ByteLevel": {"add_prefix_space": True, "trim_offsets": True},
    }
    return defaults.get(stage.get("type", ""), {}) | {key: _completed(value) for key, value in stage.items()}


def _templates(post_processor: Any, added: Any) -> Any:
    """Format 2.0 gives the ids around a text in place, and format 1.0 by name."""
    if not post_processor:
        return None
    names = {token["id"]: token["content"] for token in added}
    special_tokens = {}

    def pieces(template: list[dict[str, Any]]) -> list[dict[str, Any]]:
        found = []
        for piece in template:
            type_id = piece.get("type_id", 0)
            if "seq" in piece:
                found.append({"Sequence": {"id": piece["seq"], "type_id": type_id}})
            for number in piece.get("ids", ()):
                token = names.get(number, str(number))
                special_tokens[token] = {"id": token, "ids": [number], "tokens": [token]}
                found.append({"SpecialToken": {"id": token, "type_id": type_id}})
        return found

    single = pieces(post_processor.get("single") or [{"seq": "A"}])
    pair = pieces(post_processor.get("pair") or [{"seq": "A"}, {"seq": "B", "type_id": 1}])
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens}
