"""Trained characters become trained tokens: those that hold any of them."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from prebake.order.arrays import Ints, run_of
from prebake.records.kinds.drafts import Draft
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.reference import plain_stages
from prebake.tokenizer.spec import MARKED_SPACE, steps

_UNKNOWN_WIDTH = -1


class Masker:
    """Makes the loss mask of a whole unit at once, by finding the trained bytes in the sum of the tokens' widths.

    That is right only where the tokens spell the text, so the widths must add up. Where they do not, or
    cannot be known, the reference says which characters each token stands for.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        stages = plain_stages(engine.spec)
        model = stages["model"]
        normalizing, splitting = steps(stages.get("normalizer")), steps(stages.get("pre_tokenizer"))
        self._composes = any(step["type"] == "NFC" for step in normalizing)
        self._marks_spaces = bool(model.get("byte_fallback"))
        self._widths = np.full(engine.spec.vocab_size, _UNKNOWN_WIDTH, np.int32)
        byte_level = any(step["type"] == "ByteLevel" for step in splitting)
        vocab = msgspec.json.decode(model["vocab"])
        if (
            byte_level == self._marks_spaces
            or not isinstance(vocab, dict)
            or model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
            or not all(map(self._keeps_text, normalizing + splitting))
        ):
            return
        self._widths[list(vocab.values())] = list(map(len if byte_level else _piece_width, vocab))
        for token in engine.spec.added:
            exact = not (token.lstrip or token.rstrip or (token.normalized and normalizing))
            self._widths[token.id] = len(token.content.encode()) if exact else _UNKNOWN_WIDTH
        if engine.spec.unknown_id is not None:
            self._widths[engine.spec.unknown_id] = _UNKNOWN_WIDTH

    def _keeps_text(self, step: dict[str, object]) -> bool:
        """Whether widths that add up prove that this step changed nothing.

        That holds if it can only lose bytes (byte-level) or only add spaces (the others), so no changes cancel out.
        """
        if self._marks_spaces and step["type"] in ("Prepend", "Replace", "Metaspace"):
            marks = MARKED_SPACE in (step.get("prepend"), step.get("content"), step.get("replacement"))
            return marks and step.get("pattern") in (None, {"String": " "})
        kept = step["type"] in ("NFC", "ByteLevel", "Split", "Digits", "Punctuation")
        return kept and not step.get("add_prefix_space") and step.get("behavior") != "Removed"

    def __call__(self, drafts: Sequence[Draft], ids: NDArray[np.uint32], offsets: Ints) -> NDArray[np.bool_]:
        # Token i holds the bytes from edges[i] up to edges[i + 1]. Narrow numbers take half the time.
        edges = np.zeros(len(ids) + 1, np.int32 if len(ids) * int(self._widths.max(initial=1)) < 2**31 else np.int64)
        edges[1:] = self._widths.take(ids)
        unknown = np.flatnonzero(edges[1:] == _UNKNOWN_WIDTH)
        edges[unknown + 1] = 1
        np.cumsum(edges, dtype=edges.dtype, out=edges)
        spoiled = set(run_of(offsets, unknown).tolist())
        bounds = edges[offsets].tolist()
        spans: list[int] = []
        exceptions = []
        for number, draft in enumerate(drafts):
            start, stop = bounds[number], bounds[number + 1]
            if draft.spans is None:
                spans += (start, stop)
            elif number not in spoiled and (placed := self._place(draft, start, stop)) is not None:
                spans += placed
            elif stop > start:
                exceptions.append(number)
        mask = _overlapping(edges[:-1], edges[1:], np.array(spans, edges.dtype).reshape(-1, 2))
        for number in exceptions:
            draft = drafts[number]
            ranges = np.array(self._engine.ranges(draft.text, draft.literal), np.int64).reshape(-1, 2)
            trained = np.array(draft.spans, np.int64).reshape(-1, 2)
            mask[offsets[number] : offsets[number + 1]] = _overlapping(ranges[:, 0], ranges[:, 1], trained)
        return mask

    def _place(self, draft: Draft, start: int, stop: int) -> list[int] | None:
        """The edges of the draft's spans among the unit's bytes, if its tokens spell it."""
        text = draft.text
        places = [edge for span in draft.spans or () for edge in span]
        size = len(text)
        if draft.literal:
            return None
        if not text.isascii():
            is_recomposed = self._composes and not unicodedata.is_normalized("NFC", text)
            if is_recomposed or (self._marks_spaces and MARKED_SPACE in text):
                return None
            pieces = (text[first:last] for first, last in pairwise([0, *places, size]))
            *places, size = accumulate(len(piece.encode(errors="surrogatepass")) for piece in pieces)
        if stop - start == size:
            return [start + place for place in places]
        if stop - start == size + 1 and self._marks_spaces and not self._holds_added(text):
            return [start + place + (place > 0) for place in places]  # a space was put in front
        return None

    def _holds_added(self, text: str) -> bool:
        return any(token.content in text for token in self._engine.spec.added)


def _piece_width(piece: str) -> int:
    is_byte = len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">")
    return 1 if is_byte else len(piece.replace(MARKED_SPACE, " ").encode())


def _overlapping(starts: NDArray[Any], stops: NDArray[Any], spans: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of the tokens, given in order, share something with one of the spans."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    runs = np.stack((np.searchsorted(stops, spans[:, 0], "right"), np.searchsorted(starts, spans[:, 1], "left")), 1)
    changes = np.maximum.accumulate(runs.ravel())  # two spans may share a token
    lengths = np.diff(changes, prepend=0, append=len(starts))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
