"""Where a chat's strings end up in its text.

The chat is rendered a second time with a numbered mark on each side of every string. If that text without the marks
is the plain text, the marks show exactly which characters came from which message, and which strings were dropped.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Literal

from prebake.errors import BadRecord
from prebake.records.chat.messages import Chat, Message, Span
from prebake.records.columns import IMAGE
from prebake.records.values import map_strings

PieceKind = Literal["content", "reasoning", "name", "argument", "blank"]
Piece = tuple[int, PieceKind]  # a marked string: the index of its message, and what it is there
PlacedPiece = tuple[int, int, int]  # start, end and number of a piece in the text; empty if its beginning is lost

THINK_TAG = re.compile("(</?think>)")
_SWITCH = re.compile(r"(<[^<>\s]{1,40}>|/[a-z_]{1,20}\b)")
_MOST_SPACE = 16  # that a template puts beside a tag


class Exemption(IntEnum):
    """Which strings get no marks. A mark changes the text if the template tests its string, so each level is tried."""

    NONE = 0
    EDGES = 1  # empty strings, and the tags and switches (<tool_response>, /no_think) that begin or end one
    NAMES = 2  # also the names of the tools called


class Marks:
    """The marks of one rendering. They are ASCII without letters, so trimming, escaping and recasing keep them."""

    def __init__(self, text: str, exemption: Exemption) -> None:
        # No end of this prefix is also its beginning, so data beside a mark cannot run into it.
        prefix = "~@^"
        while prefix in text:
            prefix = f"~@{zlib.crc32((prefix + text).encode(errors='replace'))}^"
        self._prefix = prefix
        self._exemption = exemption
        self.pieces: list[Piece] = []

    def tags(self) -> tuple[str, str]:
        """The marks around a generation block."""
        return f"{self._prefix}-1(;", f"{self._prefix}-1);"

    def apply(self, messages: list[Message]) -> list[Message]:
        marked = []
        for index, message in enumerate(messages):
            copy = message.copy()
            content = message["content"]
            if message["role"] == "assistant" and (len(message) > 2 or "</think>" in content):
                self._mark_reply(copy, index)
            else:
                copy["content"] = self.mark(content, index, "content")
            marked.append(copy)
        return marked

    def _mark_reply(self, reply: Message, index: int) -> None:
        if "reasoning" in reply:
            reply["reasoning"] = self.mark(reply["reasoning"], index, "reasoning")
        # Templates cut content at the think tags, so each part has its own marks.
        thought, tag, answer = reply["content"].rpartition("</think>")
        parts = THINK_TAG.split(thought)
        parts[::2] = [self.mark(part, index, "reasoning") if part.strip() else part for part in parts[::2]]
        if answer.strip() or "tool_calls" not in reply:
            answer = self.mark(answer, index, "content")
        reply["content"] = "".join(parts) + tag + answer
        if "tool_calls" in reply:
            reply["tool_calls"] = [self._mark_call(call, index) for call in reply["tool_calls"]]

    def _mark_call(self, call: Message, index: int) -> Message:
        def mark_argument(text: str) -> str:
            return self.mark(text, index, "argument") if text.strip() else text

        function = call["function"].copy()
        if self._exemption < Exemption.NAMES:
            function["name"] = self.mark(function["name"], index, "name")
        arguments = function["arguments"]
        if isinstance(arguments, str) and arguments[0] == "{":
            function["arguments"] = arguments if arguments == "{}" else "{" + mark_argument(arguments[1:])
        else:
            function["arguments"] = map_strings(arguments, mark_argument)
        return call | {"function": function}

    def mark(self, text: str, index: int, kind: PieceKind) -> str:
        if IMAGE in text:  # a mark beside an image would become a part of its own, which a template may notice
            return IMAGE.join(self.mark(part, index, kind) if part.strip() else part for part in text.split(IMAGE))
        core = text.strip()
        start = 0 if len(core) == len(text) else text.find(core)
        if self._exemption:
            start, core = _between_switches(text)
        if not core:
            if self._exemption:
                return text
            kind = "blank"
        mark = f"{self._prefix}{len(self.pieces)}"
        self.pieces.append((index, kind))
        return f"{text[:start]}{mark}(;{core}{mark});{text[start + len(core) :]}"

    def read(self, marked_text: str, text: str) -> tuple[list[PlacedPiece], list[Span]] | None:
        """The pieces and the generation blocks in `text`, in order. None if the marks changed more than themselves."""
        first, *rest = marked_text.split(self._prefix)
        between, position = [first], len(first)
        found: list[PlacedPiece] = []
        blocks: list[Span] = []
        opened: dict[str, int] = {}
        for part in rest:
            label, _, after = part.partition(";")
            number = label[:-1]
            if label[-1:] == "(":
                opened[number] = position
            elif number == "-1":
                blocks.append((opened.pop(number, position), position))
            elif number.isdecimal() and label[-1] == ")":
                found.append((opened.pop(number, position), position, int(number)))
            else:
                return None
            between.append(after)
            position += len(after)
        return (found, blocks) if "".join(between) == text else None


def _between_switches(text: str) -> tuple[int, str]:
    """The start and the text of what lies between the leading and the trailing tags, switches and whitespace."""
    parts = _SWITCH.split(text)
    words = [index for index in range(0, len(parts), 2) if parts[index].strip()]
    if not words:
        return 0, ""
    inner = "".join(parts[words[0] : words[-1] + 1])
    return sum(map(len, parts[: words[0]])) + len(inner) - len(inner.lstrip()), inner.strip()


def trace_holes(chat: Chat, text: str, render: Callable[[list[Message]], str]) -> list[Span]:
    """Where the untrained parts of replies lie in `text`. `render` gives the text of other messages in this chat."""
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
    """Extend a traced hole over the tags and the whitespace at its ends, as far as the template has kept them."""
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
