"""Where the untrained parts of replies end up in a chat's text. They are traced with marks, as whole strings are."""

from collections import defaultdict
from collections.abc import Callable

from prebake.errors import BadRecord
from prebake.records.chat.markers import Span
from prebake.records.chat.marks import THINK_TAG, Exemption, Marks
from prebake.records.chat.messages import Chat, Message

_MOST_SPACE = 16  # that a template puts beside a tag


def without_holes(spans: list[Span], chat: Chat, text: str, render: Callable[[list[Message]], str]) -> list[Span]:
    """The trained spans of `text` less the chat's holes. `render` gives the text of other messages in this chat."""
    kept, holes = [], sorted(_trace(chat, text, render), reverse=True)
    for start, end in spans:
        while holes and holes[-1][0] < end:
            first, last = holes.pop()
            kept.append((start, first))
            start = max(start, last)
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]


def _trace(chat: Chat, text: str, render: Callable[[list[Message]], str]) -> list[Span]:
    marks, messages = Marks(text, Exemption.NONE), [message.copy() for message in chat.messages]
    edges: list[tuple[str, str]] = []  # for each hole, the tags and the whitespace at its two ends, which get no marks
    for (index, key), ranges in _merged(chat).items():
        whole, written, cursor = messages[index][key], [], 0
        for start, end in ranges:
            # Templates cut a reply at the think tags, so each stretch between them has its own marks.
            pieces = THINK_TAG.split(whole[start:end])
            filled = [number for number in range(0, len(pieces), 2) if pieces[number].strip()]
            if not filled:
                pieces, filled = [whole[start:end]], [0]
            inner = "".join(pieces[filled[0] : filled[-1] + 1])
            lead = "".join(pieces[: filled[0]]) + inner[: len(inner) - len(inner.lstrip())]
            trail = inner[len(inner.rstrip()) :] + "".join(pieces[filled[-1] + 1 :])
            for number in filled:
                if pieces[number].strip():
                    pieces[number] = marks.mark(pieces[number], len(edges), "content")
            edges.append((lead, trail))
            written += [whole[cursor:start], *pieces]
            cursor = end
        messages[index][key] = "".join(written) + whole[cursor:]
    places = marks.read(render(messages), text)
    if places is None:
        raise BadRecord(
            "the chat template rewrites a reply so that the parts of it that are not to be trained cannot be traced",
            "Train all of the reply or none of it, or name another template with --chat-template",
        )
    found: dict[int, Span] = {}
    for start, end, number in places[0]:
        hole = marks.pieces[number][0]
        found[hole] = (found.get(hole, (start, end))[0], end)
    return [_widened(text, *span, *edges[hole]) for hole, span in found.items()]


def _merged(chat: Chat) -> dict[tuple[int, str], list[Span]]:
    """The holes of each string in order, with those that touch made one."""
    merged: dict[tuple[int, str], list[Span]] = defaultdict(list)
    for index, (key, start, end) in sorted(chat.holes):
        ranges = merged[index, key]
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = (ranges[-1][0], max(ranges[-1][1], end))
        else:
            ranges.append((start, end))
    return merged


def _widened(text: str, start: int, end: int, lead: str, trail: str) -> Span:
    """A span with the lead and the trail of its hole, as far as the template has kept them."""
    reach = len(lead) + len(trail) + _MOST_SPACE
    before, after = text[max(start - reach, 0) : start], text[end : end + reach]
    return start - _shared(before[::-1], lead[::-1]), end + _shared(after, trail)


def _shared(text: str, edge: str) -> int:
    """How much of the beginning of `text` is `edge`. A template may put other whitespace around its tags."""
    if text.startswith(edge):
        return len(edge)
    space = len(text) - len(text.lstrip())
    tags = (form for form in (edge.lstrip(), edge.strip()) if form and text.startswith(form, space))
    return next((space + len(form) for form in tags), 0)
