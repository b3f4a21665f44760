"""Replies in rendered text, found by the markers that the user names."""

import re
from collections.abc import Sequence

from prebake.errors import BadRecord
from prebake.tokenizer.specials import any_of

Span = tuple[int, int]


def marked_spans(
    text: str, response_marker: str, instruction_marker: str | None, stop: Sequence[str], train_on: str
) -> list[Span]:
    """Each reply runs from its marker through the first stop token, or else up to the next marker."""
    if train_on == "everything":
        return [(0, len(text))] if text else []
    markers = list(re.finditer(any_of((response_marker, instruction_marker or "")), text))
    stops = re.compile(any_of(stop))
    spans = []
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        if marker[0] != response_marker:
            continue
        start, limit = marker.end(), following.start() if following else len(text)
        # The next marker may itself begin with the stop token.
        stopped = stops.search(text, start, following.end() if following else limit)
        if stopped and not text[limit : stopped.start()].strip():
            spans.append((start, stopped.end()))
        elif not following:
            spans.append((start, limit))
        elif instruction_marker:
            spans.append((start, start + len(text[start:limit].rstrip())))
        elif train_on != "last_reply":
            raise BadRecord(
                "the text has several replies, and nothing shows where one ends",
                "Name the text that opens the next turn with --instruction-marker",
            )
    spans = spans[-1:] if train_on == "last_reply" else spans
    return [(start, end) for start, end in spans if text[start:end].strip()]
