"""The tokens around a document: the tokenizer's leading ones, and the end token."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake.documents import DocumentBatch
from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.records.kinds.drafts import Draft
from prebake.tokenizer.engine import Engine


class Framer:
    """Puts the leading and end tokens around each document that lacks them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._spec = engine.spec

    @functools.cached_property
    def end_is_fragile(self) -> bool:
        """Whether a text that ends in the end token may not end in its id. Llama 2 finds it only after a space."""
        added = any(token.id == self._spec.end_id for token in self._spec.added)
        return added and self._spec.end_id not in self._engine.reference.ids("a" + self._spec.end_token)

    def without_unmatched_end(self, draft: Draft) -> Draft:
        """The draft without an end token's spelling that would not become its id. Framing then adds that id."""
        end = self._spec.end_token
        text = draft.text.rstrip()
        if not draft.framed or not text.endswith(end) or text == end or text.endswith(" " + end):
            return draft
        size = len(text) - len(end)
        spans = draft.spans and [(min(start, size), min(stop, size)) for start, stop in draft.spans]
        return draft._replace(text=text[:size], spans=spans)

    @functools.cached_property
    def _spelling_of_start(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._spec.added if token.id == self._spec.leading[0])

    def frame(self, drafts: Sequence[Draft], documents: DocumentBatch) -> DocumentBatch:
        """Put the leading and end tokens around each document that is to have them and does not yet."""
        leading, trailing = self._spec.leading, self._spec.trailing
        ids, offsets, mask = documents.tokens, documents.offsets, documents.mask
        opens = np.fromiter(each("framed", drafts), bool, len(drafts))
        closes = opens.copy()
        if opens.any():
            if leading:
                opens &= ids[offsets[:-1]] != leading[0]
                for number in holders(leading[0], ids, offsets):  # whitespace may precede it
                    draft = drafts[number]
                    opens[number] &= not draft.text.lstrip().startswith(self._spelling_of_start)
            for number in holders(self._spec.end_id, ids, offsets):  # whitespace may follow it
                draft = drafts[number]
                closes[number] &= not draft.text.rstrip().endswith(self._spec.end_token.rstrip() or "\n")
            closes &= ids[offsets[1:] - 1] != self._spec.end_id
        # One row for each document, one column for each token that it might get.
        widths = (len(leading), len(trailing))
        wanted = np.repeat(np.stack((opens, closes), 1), widths, 1)
        places = np.repeat(np.stack((offsets[:-1], offsets[1:]), 1), widths, 1)[wanted]
        tokens = np.insert(ids, places, np.broadcast_to(leading + trailing, wanted.shape)[wanted])
        if mask is not None:
            trained = np.array([(draft.spans is None, _trains_end(draft)) for draft in drafts], bool)
            mask = np.insert(mask, places, np.repeat(trained, widths, 1)[wanted])
        return replace(documents, tokens=tokens, offsets=offsets_of(documents.lengths + wanted.sum(1)), mask=mask)


def each(field: str, drafts: Sequence[Draft]) -> Iterator[Any]:
    """One field of every draft, without a step of Python for each, which would weigh on short texts."""
    return map(attrgetter(field), drafts)


def holders(token: int, ids: NDArray[np.uint32], offsets: Ints) -> set[int]:
    """The documents in which a token occurs."""
    return set(run_of(offsets, np.flatnonzero(ids == token)).tolist())


def _trains_end(draft: Draft) -> bool:
    """Whether the end token is trained, as it is after plain text and where it closes a reply."""
    return draft.spans is None or (draft.framed and not draft.text[draft.spans[-1][1] :].strip())
