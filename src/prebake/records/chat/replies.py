"""The characters of each reply in a chat's text: by the template's own text, by generation tags or by markers."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from prebake.errors import BadRecord
from prebake.records.chat.messages import Message, Span
from prebake.records.chat.turns import Turns
from prebake.records.values import excerpt
from prebake.tokenizer.specials import any_of

MessageSpan = tuple[int, int, int]  # the start and the end of a message's strings or of its reply, and its index

NAME_MARKERS = "Name the text around a reply with --response-marker and --instruction-marker"


class ReplyFinder:
    """Finds each reply by its header and its ending. It searches only the template's own text between the messages."""

    def __init__(self, turns: Turns, stop: Sequence[str]) -> None:
        self._headers = turns.headers
        endings = (*turns.endings, *stop)
        self._ending = re.compile(any_of(endings))
        # A call may end with tokens of its own, which the usual ending then follows in some turns only.
        closed = any_of((*endings, *(ending for ending in turns.call_endings if ending.endswith(endings))))
        self._call_ending = re.compile(rf"{closed}|(?:{any_of(turns.call_endings)})(?:\s*(?:{any_of(endings)}))?")

    def find(self, text: str, messages: list[Message], runs: list[MessageSpan]) -> list[MessageSpan]:
        replies = []
        cursor, before, later = 0, "system", 0
        for number, (start, end, index) in enumerate(runs):
            message = messages[index]
            if message["role"] != "assistant":
                cursor, before = max(cursor, end), message["role"]
                continue
            while later <= number or (later < len(runs) and runs[later][0] < 0):
                later += 1
            limit = runs[later][0] if later < len(runs) else len(text)
            following = messages[runs[later][2]]["role"] if later < len(runs) else None
            opening = self._opening(text, cursor, start, limit, before)
            if opening is None:
                if start < 0 and "tool_calls" not in message:
                    continue  # the template leaves out an empty reply
                raise BadRecord(f"the reply {_quote(message)} has no header in the template's text", NAME_MARKERS)
            pattern = self._call_ending if "tool_calls" in message else self._ending
            if ending := pattern.search(text, max(opening, end), limit):
                cursor = ending.end()
            elif following == "assistant" or (following is None and before == "tool"):
                cursor = max(opening, end)  # the template goes on with the same turn, or leaves it open
            else:
                raise BadRecord(f"the template does not end the reply {_quote(message)}", NAME_MARKERS)
            replies.append((opening, cursor, index))
            before = "assistant"
        return replies

    def _opening(self, text: str, cursor: int, start: int, limit: int, before: str) -> int | None:
        for role in ("user", before, "tool"):
            if role not in self._headers:
                continue
            header, prompt = self._headers[role]
            at = text.rfind(header, cursor, start) if start >= 0 else text.find(header, cursor, limit)
            if at >= 0:
                at += len(header)
                return at + len(prompt) if text.startswith(prompt, at) else at
        return cursor if before == "assistant" else None


def replies_by_markers(
    text: str, messages: list[Message], runs: list[MessageSpan], markers: tuple[str, str | None], stop: Sequence[str]
) -> list[MessageSpan]:
    """The replies that the user's markers show. A marker that a message merely quotes does not count."""
    parts, cursor = [], 0
    for start, end, _ in runs:
        if start >= cursor:
            parts += [text[cursor:start], "\0" * (end - start)]
            cursor = end
    spans = marked_spans("".join(parts) + text[cursor:], *markers, stop, "replies")
    replies = assign(spans, messages, runs)
    starts = [start for start, _, index in runs if start >= 0 and messages[index]["role"] != "assistant"]
    if any(bisect_left(starts, start) != bisect_left(starts, end) for start, end in spans):
        raise BadRecord("by the markers, a reply runs on into the next message", NAME_MARKERS)
    for start, end, index in runs:
        if start < end and messages[index]["role"] == "assistant":
            holder = bisect_left(spans, (end, 0)) - 1
            if holder < 0 or spans[holder][1] < end:
                raise BadRecord(f"the response marker is not before the reply {_quote(messages[index])}", NAME_MARKERS)
    return replies


def assign(spans: list[Span], messages: list[Message], runs: list[MessageSpan]) -> list[MessageSpan]:
    """Find the message that each trained span belongs to. A span that holds several replies is divided among them."""
    replies: list[MessageSpan] = []
    number, owner = 0, -1
    for start, end in spans:
        held = False
        while number < len(runs) and runs[number][0] < end:
            run_start, run_end, index = runs[number]
            if run_start < 0 and held:
                break  # an empty reply has the next span
            number += 1
            if messages[index]["role"] == "assistant":
                if held and index != owner:
                    replies.append((start, run_start, owner))
                    start = run_start
                owner, held = index, run_start < 0 or run_end >= start
        # A span that holds no string opens the reply that comes next, or closes the one before.
        opens = not held and number < len(runs) and messages[runs[number - 1][2]]["role"] != "assistant"
        opens = opens and messages[runs[number][2]]["role"] == "assistant"
        replies.append((start, end, runs[number][2] if opens else owner))
    return replies


def through_their_ends(replies: list[MessageSpan], text: str, endings: Sequence[str]) -> list[MessageSpan]:
    """The replies with the ending that follows each, where tags or markers have left it out.

    An empty span stays empty: Gemma 4's tags put one into every question, before the user's own text.
    """
    pattern, reach, ends = re.compile(any_of(endings)), max(map(len, endings), default=0), {}
    filled = [reply for reply in replies if reply[0] < reply[1]]
    for (start, end, index), (limit, _, following) in pairwise([*filled, (len(text), 0, -2)]):
        if following != index:
            last = start + len(text[start:end].rstrip())
            ending = next((m for m in pattern.finditer(text, max(start, last - reach), limit) if m.end() >= last), None)
            if ending and not text[last : ending.start()].strip():
                ends[start, end] = max(end, ending.end())
    return [(start, ends.get((start, end), end), index) for start, end, index in replies]


def _quote(message: Message) -> str:
    calls = message.get("tool_calls")
    return excerpt(message["content"] or (calls[0]["function"]["name"] if calls else ""))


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
