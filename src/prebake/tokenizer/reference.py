"""The `tokenizers` library, set up to give a text's own ids and nothing else."""

import functools
import gc
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from prebake.errors import UsageError
from prebake.tokenizer.library import GIVES_OFFSETS, Flat, LibraryTokenizer
from prebake.tokenizer.spec import TokenizerSpec

if TYPE_CHECKING:
    from prebake.tokenizer.alignment import Aligner

_SURROGATE = re.compile("[\ud800-\udfff]")


def mend(text: str) -> tuple[str, int]:
    """The text with U+FFFD for each lone surrogate, which keeps its length in characters and in bytes."""
    return (text, 0) if text.isascii() else _SURROGATE.subn("\ufffd", text)


def plain_stages(spec: TokenizerSpec) -> dict[str, Any]:
    """tokenizer.json without cutting, padding, randomness or added ids. The large tables stay unparsed."""
    raw = msgspec.json.decode(spec.files["tokenizer.json"], type=dict[str, msgspec.Raw])
    stages = {name: msgspec.json.decode(value) for name, value in raw.items() if name != "model"}
    model = msgspec.json.decode(raw["model"], type=dict[str, msgspec.Raw])
    stages["model"] = {k: v if k in ("vocab", "merges") else msgspec.json.decode(v) for k, v in model.items()}
    if "merges" in model:
        stages["model"]["merges"] = _plain_merges(bytes(model["merges"]))
    if "dropout" in model:
        stages["model"]["dropout"] = None
    added = msgspec.to_builtins(list(spec.added))
    return {**stages, "added_tokens": added, "truncation": None, "padding": None, "post_processor": None}


@functools.lru_cache(1)
def _plain_merges(written: bytes) -> msgspec.Raw:
    """Each merge once, and as one string, as older files have it. The reference then loads in half the memory."""
    collecting = gc.isenabled()
    gc.disable()  # it would go through all pairs again and again
    try:
        merges = msgspec.json.decode(written, type=list[str | tuple[str, str]])
        if len(set(merges)) < len(merges):  # the reference goes by the last, and gigatoken by the first
            merges = list(dict.fromkeys(reversed(merges)))[::-1]
        if set(map(type, merges)) == {tuple}:
            joined = msgspec.json.encode(list(map(" ".join, merges)))
            if joined.count(b" ") == len(merges) and b'"#version' not in joined:  # else it would be read otherwise
                return msgspec.Raw(joined)
        return msgspec.Raw(msgspec.json.encode(merges))
    except msgspec.ValidationError:
        return msgspec.Raw(written)  # the reference says what is wrong
    finally:
        if collecting:
            gc.enable()


class Reference:
    """The ids that every other engine is held to."""

    def __init__(self, spec: TokenizerSpec, spellings: dict[str, str] | None = None) -> None:
        """`spellings` gives added tokens another text to match. Their own text is then tokenized like any other."""
        self._spec, self._spellings = spec, spellings or {}
        stages = self._stages()
        try:
            self._tokenizer = LibraryTokenizer(msgspec.json.encode(stages).decode())
        except Exception as error:
            raise UsageError(
                f"The tokenizers library cannot load {spec.name}: {error}\n"
                "If the file is whole, a newer release may: pip install -U tokenizers"
            ) from None
        meant = {token["content"]: token["id"] for token in stages["added_tokens"]}
        given = self._tokenizer.added_tokens().items()  # under 1.0, `token_to_id` misses a normalized one
        self._renumbered = {number: meant[text] for number, text in given if number != meant[text]}

    def _stages(self) -> dict[str, Any]:
        stages = plain_stages(self._spec)
        for token in stages["added_tokens"]:
            token["content"] = self._spellings.get(token["content"], token["content"])
        model = stages["model"]
        if self._spellings and "merges" not in model:  # such a model finds a whole piece in the text, as T5's does </s>
            vocab, renamed = msgspec.json.decode(model["vocab"]), self._spellings.get
            if isinstance(vocab, dict):
                vocab = {renamed(piece, piece): number for piece, number in vocab.items()}
                model["unk_token"] = renamed(model["unk_token"], model["unk_token"])
            else:
                vocab = [(renamed(piece, piece), score) for piece, score in vocab]
            model["vocab"] = msgspec.Raw(msgspec.json.encode(vocab))
        return stages

    def ids(self, text: str) -> list[int]:
        ids = self._tokenizer.ids(text)
        return [self._renumbered.get(number, number) for number in ids] if self._renumbered else ids

    def encode(self, texts: Sequence[str]) -> Flat:
        ids, counts = self._tokenizer.encode(texts)
        if self._renumbered:
            ids = np.array([self._renumbered.get(number, number) for number in ids.tolist()], np.uint32)
        return ids, counts

    def ranges(self, text: str) -> Sequence[tuple[int, int]]:
        """The characters that each token stands for."""
        return self._tokenizer.offsets(text) if GIVES_OFFSETS else self.aligner.ranges(text, self.ids(text))

    @functools.cached_property
    def aligner(self) -> "Aligner":
        from prebake.tokenizer.alignment import Aligner

        return Aligner(self._stages(), self._spec.unknown_id, self.ids)
