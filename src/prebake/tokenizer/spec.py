"""A tokenizer as plain data: all that decides ids and chats, gathered from wherever its files keep it."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from prebake import identity
from prebake.errors import UsageError
from prebake.images import PROCESSOR
from prebake.tokenizer.added import tokens_added_elsewhere, with_entries
from prebake.tokenizer.finding import MAIN, NAMED_TEMPLATES, TokenizerFiles, read_files
from prebake.tokenizer.formats import in_first_format
from prebake.tokenizer.models import needs_more_than_boundaries
from prebake.tokenizer.processor_config import gather_processor

_END = "prebake_document_end"  # where a stored tokenizer keeps an end token that is not its eos_token
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")

_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTED = [byte for byte in range(256) if byte not in _PRINTED]
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
BYTE_PIECES = "".join(chr(byte if byte in _PRINTED else 256 + _UNPRINTED.index(byte)) for byte in range(256))
MARKED_SPACE = "▁"  # as SentencePiece writes it
_WIDE_BYTES = (*range(0x80, 0xC0), *range(0xC2, 0xF1))  # of the letters and signs beyond ASCII

# Steps of tokenizer.json that keep all of a text, but for the two spellings of an accent and of a space.
_KEEPING = {"NFC", "NFD", "Prepend", "ByteLevel", "Metaspace", "Split", "Digits", "Punctuation", "UnicodeScripts"}
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARKED_SPACE}


class AddedToken(msgspec.Struct, frozen=True):
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    key: str
    vocab_size: int  # the largest id plus one
    end_id: int
    pad_id: int
    files: dict[str, bytes]
    end_token: str
    leading: tuple[int, ...]  # the ids before a document
    own_trailing: tuple[int, ...]  # the ids that the tokenizer itself puts after a text
    added: tuple[AddedToken, ...]
    roles: dict[str, str]  # "eos_token" -> its text
    stop: tuple[str, ...]  # the tokens at which the model stops generating
    templates: dict[str, str]  # by name; the usual one is "default"
    lacking: str  # the ASCII characters that a byte-level vocabulary cannot spell
    unknown_id: int | None
    is_lossy: bool  # quite different texts may get the same ids, as when it lowercases, or lacks many characters
    add_bos_token: bool | None = None  # what tokenizer_config.json says; tokenizer.json decides
    leaky_model: str = ""  # the type of the model in config.json, if plain packed batches would leak in it
    processor: bytes = b""  # the settings of a vision model's processor; `key` and `files` leave them out

    @property
    def key_with_processor(self) -> str:
        return identity.key_of(self.key, self.processor.decode()) if self.processor else self.key

    @property
    def stored_files(self) -> dict[str, bytes]:
        """The files of a dataset's copy."""
        return self.files | {PROCESSOR: self.processor} if self.processor else self.files

    @property
    def trailing(self) -> tuple[int, ...]:
        """The ids after a document."""
        return self.own_trailing if self.end_id in self.own_trailing else (self.end_id,)


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    unk_token: str | None = None
    unk_id: int | None = None
    byte_fallback: bool = False

    def ids(self) -> dict[str, int]:
        vocab = self.vocab
        return vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}


class _Main(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None


def steps(stage: Any) -> list[dict[str, Any]]:
    """A stage of tokenizer.json as a flat list, whether it is absent, single or a sequence."""
    if not stage:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    return [step for parts in stage.values() if isinstance(parts, list) for part in parts for step in steps(part)]


def vocabulary_of(tokenizer_json: bytes) -> dict[str, int]:
    """The id of each token of a stored tokenizer, the added ones too."""
    main = msgspec.json.decode(tokenizer_json, type=_Main)
    ids = main.model.ids()
    return ids | {token.content: token.id for token in _number_added(main.added_tokens, ids, len(main.model.vocab))}


def load_tokenizer(tokenizer: Any, end_token: str | None = None) -> TokenizerSpec:
    """Read a tokenizer from a hub name, a path or an object. `end_token` replaces its own as the end of documents."""
    name, found = read_files(tokenizer)
    try:
        return _gather(name, found | {MAIN: in_first_format(name, found[MAIN])}, end_token)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The tokenizer {name} is damaged, or is not in the tokenizer.json format: {error}\n"
            "Download or save it again."
        ) from None


def load_templates(model: str) -> dict[str, str]:
    """The chat templates of a model in a folder or on the hub, by name. Its vocabulary is not parsed."""
    name, found = read_files(model)
    try:
        return _templates(found, _settings(found, "tokenizer_config"))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The tokenizer {name} is damaged: {error}\nDownload or save it again.") from None


def with_special_tokens(spec: TokenizerSpec, tokens: Sequence[str]) -> TokenizerFiles:
    """The tokenizer's files with these `tokens` at the next ids. Keys hash the result, so its layout must stay."""
    present = {token.content for token in spec.added}
    added, known, size = msgspec.to_builtins(list(spec.added)), vocabulary_of(spec.files[MAIN]), spec.vocab_size
    for entry in added:
        if entry["content"] in tokens:  # else one that is normalized may be found only after a space
            entry["normalized"] = False
    for token in (token for token in dict.fromkeys(tokens) if token and token not in present):
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append({"id": known.get(token, size), "content": token, "special": True, **flags})
        size += token not in known
    changed = json.dumps({**json.loads(spec.files[MAIN]), "added_tokens": added}, ensure_ascii=False).encode()
    return TokenizerFiles(spec.name, {**spec.stored_files, MAIN: changed})


def _gather(name: str, found: dict[str, bytes], end_token: str | None) -> TokenizerSpec:
    main = msgspec.json.decode(found[MAIN], type=_Main)
    vocab = main.model.vocab
    ids = main.model.ids()
    config, model, generation = (_settings(found, n) for n in ("tokenizer_config", "config", "generation_config"))
    token_map = _settings(found, "special_tokens_map")
    roles = _named_roles(config, token_map)
    known, special = {token.content for token in main.added_tokens}, _special_texts(roles, config, token_map)
    more = tokens_added_elsewhere(config, _settings(found, "added_tokens"), known, special)
    added = _number_added([*main.added_tokens, *(AddedToken(**entry) for entry in more)], ids, len(vocab))
    ids.update({token.content: token.id for token in added})
    if more:
        found = found | {MAIN: with_entries(name, found[MAIN], more, ids)}

    def spelled(numbers: Any) -> list[str]:
        known = {token.id: token.content for token in added}
        numbers = [number for number in (numbers if isinstance(numbers, list) else [numbers]) if number is not None]
        if not known.keys() >= set(numbers):
            known = {number: piece for piece, number in ids.items()}
        return [known[number] for number in numbers if number in known]

    leading, trailing = _frame(main.post_processor)
    for role in ("bos_token", "eos_token", "pad_token"):
        if role not in roles and role not in config:  # an explicit null says that there is none
            by_id = spelled(model.get(f"{role}_id", generation.get(f"{role}_id")))
            roles.update(zip([role], by_id, strict=False))
    own_end = roles.get("eos_token") or next(iter(spelled(trailing)), None)
    end = end_token or config.get(_END) or own_end
    if end not in ids:
        cause = f'has no token "{end}" to end documents with' if end else "names no end token"
        examples = ", ".join([token.content for token in added if token.special][:8])
        raise UsageError(
            f"The tokenizer {name} {cause}.\nGive one with --end-token, or end_token in a recipe or in Python."
            + (f" Its special tokens include: {examples}" if examples else "")
        )
    roles.setdefault("eos_token", end)
    stop = sorted({roles["eos_token"], *spelled(generation.get("eos_token_id"))} & ids.keys())
    templates = _templates(found, config)
    stored = _stored(found[MAIN], roles, end, [ids[token] for token in stop], templates)
    byte_level = any(step["type"] == "ByteLevel" for step in steps(main.pre_tokenizer))
    spells_all = all(BYTE_PIECES[byte] in ids for byte in _WIDE_BYTES) if byte_level else main.model.byte_fallback
    return TokenizerSpec(
        name=name,
        key=identity.tokenizer_key(stored.values()),
        vocab_size=max(ids.values()) + 1,
        end_id=ids[end],
        pad_id=ids.get(roles.get("pad_token", end), ids[end]),
        files=stored,
        end_token=end,
        leading=tuple(leading),
        own_trailing=tuple(trailing),
        added=added,
        roles=roles,
        stop=tuple(stop),
        templates=templates,
        lacking="".join(chr(byte) for byte in range(128) if byte_level and BYTE_PIECES[byte] not in ids),
        unknown_id=ids.get(main.model.unk_token) if main.model.unk_token else main.model.unk_id,
        is_lossy=not (spells_all and all(map(_keeps_text, steps(main.normalizer) + steps(main.pre_tokenizer)))),
        add_bos_token=bool(config["add_bos_token"]) if config.get("add_bos_token") is not None else None,
        leaky_model=str(model.get("model_type")) if needs_more_than_boundaries(model) else "",
        processor=gather_processor(lambda stem: _settings(found, stem), templates.get("default")),
    )


def _keeps_text(step: dict[str, Any]) -> bool:
    removes = step.get("behavior") == "Removed" and not step.get("invert")  # inverted, its pattern finds every word
    return step == _MARKS_SPACES or (step["type"] in _KEEPING and not removes)


def _number_added(tokens: list[AddedToken], ids: dict[str, int], size: int) -> tuple[AddedToken, ...]:
    """The added tokens with the ids that `tokenizers` gives: it numbers new ones on, whatever the file says."""
    numbered: dict[str, AddedToken] = {}
    for token in tokens:
        if token.content and token.content not in numbered:
            numbered[token.content] = msgspec.structs.replace(token, id=ids.get(token.content, size))
            size += token.content not in ids
    return tuple(numbered.values())


def _settings(found: dict[str, bytes], stem: str) -> dict[str, Any]:
    try:
        return dict(json.loads(found.get(f"{stem}.json", b"{}")))
    except ValueError as error:
        raise ValueError(f"{stem}.json: {error}") from None


def _named_roles(config: dict[str, Any], token_map: dict[str, Any]) -> dict[str, str]:
    # As in transformers, the older file wins unless the config is of the newer sort.
    places = (token_map, config) if "added_tokens_decoder" in config else (config, token_map)
    extra = config.get("extra_special_tokens")
    roles = {}
    for place in (extra if isinstance(extra, dict) else {}, *places):
        for role, token in place.items():
            text = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(text, str) and text:
                roles[role] = text
    return roles


def _special_texts(roles: dict[str, str], *settings: dict[str, Any]) -> set[str]:
    listed = [token for some in settings for token in some.get("additional_special_tokens") or ()]
    return {*roles.values(), *(token["content"] if isinstance(token, dict) else token for token in listed)}


def _frame(post_processor: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a single text."""
    leading: list[int] = []
    trailing: list[int] = []
    for step in steps(post_processor):
        if "cls" in step:
            leading, trailing = [step["cls"][1], *leading], [*trailing, step["sep"][1]]
        side = before = list[int]()
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = trailing
            else:
                side.extend(step["special_tokens"][piece["SpecialToken"]["id"]]["ids"])
        leading = before + leading
    return leading, trailing


def _templates(found: dict[str, bytes], config: dict[str, Any]) -> dict[str, str]:
    given = config.get("chat_template") or _settings(found, "chat_template").get("chat_template") or {}
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    templates = {"default": given} if isinstance(given, str) else dict(given)
    for path, content in found.items():
        if path.endswith(".jinja"):
            folder, _, file = path.rpartition("/")
            name = file.removesuffix(".jinja") if folder == NAMED_TEMPLATES else "default"
            templates[name] = content.decode("utf-8-sig")
    return templates


def _stored(
    main: bytes, roles: dict[str, str], end: str, stop: list[int], templates: dict[str, str]
) -> dict[str, bytes]:
    """The files that a dataset keeps. Equal tokenizers give equal bytes, and loading these gives them again."""
    config: dict[str, Any] = {
        **{f"{role}_token": None for role in _ROLES},
        **roles,
        _END: end,
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class may rebuild the tokenizer differently
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    stored = {MAIN: main}
    if list(templates) == ["default"]:
        stored["chat_template.jinja"] = templates["default"].encode()
    elif templates:
        config["chat_template"] = [{"name": name, "template": templates[name]} for name in sorted(templates)]
    for name, settings in (("tokenizer_config.json", config), ("generation_config.json", {"eos_token_id": stop})):
        stored[name] = json.dumps(settings, indent=1, sort_keys=True).encode()
    return stored
