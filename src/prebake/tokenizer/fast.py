"""fastokens, rearranged where that keeps it on its fast path."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from fastokens import Tokenizer

from prebake.tokenizer.library import Flat, digits
from prebake.tokenizer.reference import Reference, as_json, plain_stages
from prebake.tokenizer.spec import TokenizerSpec, steps


class Fast:
    """The fastokens engine. `reference` gives the other one, and `meanwhile` is called before the slow loading."""

    def __init__(self, spec: TokenizerSpec, reference: Callable[[], Reference], meanwhile: Callable[[], None]) -> None:
        stages = plain_stages(spec)
        self._first_stand_in = spec.vocab_size
        self._stand_ins: list[list[int]] = []
        if _isolates_digits(stages):
            self._add_digits(stages, reference())
        _join_merges(stages["model"])
        text = as_json(stages)
        meanwhile()
        self._tokenizer = Tokenizer.from_json_str(text)

    def _add_digits(self, stages: dict[str, Any], reference: Reference) -> None:
        """Swap the `Digits` step, which is ten times slower than the rest, for added tokens that split alike.

        An added token is one id, so a digit of several ids gets a stand-in above the vocabulary.
        """
        stages["pre_tokenizer"] = steps(stages["pre_tokenizer"])[1]
        taken = {token["content"] for token in stages["added_tokens"]}
        late = any(token["normalized"] for token in stages["added_tokens"])  # never matched before a real one
        flags = {"special": False, "normalized": late, "lstrip": False, "rstrip": False, "single_word": False}
        for digit in digits():
            if digit not in taken:
                ids = reference.ids(digit)
                if not digit.isascii() or len(ids) != 1:
                    self._stand_ins.append(ids)
                    ids = [self._first_stand_in + len(self._stand_ins) - 1]
                stages["added_tokens"].append({"id": ids[0], "content": digit, **flags})

    def encode(self, texts: Sequence[str]) -> Flat:
        if any("'ſ" in text for text in texts):  # the engine then leaves that text to the reference
            raise ValueError("fastokens does not take a long s for the s of a contraction")
        id_bytes, offset_bytes = self._tokenizer.encode_batch_flat(list(texts))
        ids, offsets = np.frombuffer(id_bytes, "<u4"), np.frombuffer(offset_bytes, "<i8")
        if self._stand_ins and len(places := np.flatnonzero(ids >= self._first_stand_in)):
            meant = [self._stand_ins[number - self._first_stand_in] for number in ids[places].tolist()]
            counts = np.array([len(part) for part in meant])
            kept = np.delete(ids, places)
            ids = np.insert(kept, np.repeat(places - np.arange(len(places)), counts), [n for m in meant for n in m])
            offsets = offsets + np.concatenate(([0], np.cumsum(counts - 1)))[np.searchsorted(places, offsets)]
        return ids, np.diff(offsets)


def _join_merges(model: dict[str, Any]) -> None:
    """Write each merge as one string, as older files do. Llama 3's tokenizer then loads a quarter sooner."""
    try:
        pairs = msgspec.json.decode(model.get("merges", b"null"), type=list[tuple[str, str]])
    except msgspec.ValidationError:
        return
    joined = msgspec.json.encode(list(map(" ".join, pairs)))
    if joined.count(b" ") == len(pairs):  # no piece holds a space of its own
        model["merges"] = msgspec.Raw(joined)


def _isolates_digits(stages: dict[str, Any]) -> bool:
    splitting = steps(stages.get("pre_tokenizer"))
    return (
        [step["type"] for step in splitting] == ["Digits", "ByteLevel"]
        and splitting[0]["individual_digits"]
        and not splitting[1]["add_prefix_space"]
        and not stages.get("normalizer")
    )
