"""Two ways to find the replies without rendering a chat a second time with marks.

A skeleton serves plain chats. It is the template's own text for one sequence of roles, learned by tracing a made-up
chat. Its trained spans are used only if a real chat's text is exactly the skeleton with that chat's contents in it.

A search serves chats with tools, reasoning or switches, and looks their strings up in the text. It can hit the wrong
place. So it is trusted only if the text between its hits is the same as in an earlier chat where the marks agreed.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from prebake.errors import BadRecord
from prebake.records.chat.marks import Piece, PieceKind, PlacedPiece
from prebake.records.chat.messages import Chat, Message, Span

_MOST_SKELETONS = 256
_MOST_MESSAGES = 100  # longer chats seldom share their roles with another
_BEFORE = 32  # characters before the first string that a search compares; the list of tools lies further ahead
_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode

Trace = Callable[[Chat, str], tuple[str, list[Span], tuple[str, ...]]]  # the full way, given a chat and `train_on`
Edge = tuple[int, int]  # the start or end of a span: the number of a piece of the template's text, and an offset in it


class Skeleton(NamedTuple):
    pieces: list[str]  # the template's text at the even places, with room for a message's content at the odd ones
    spans: list[tuple[Edge, Edge]]

    def place(self, contents: Sequence[str], text: str) -> list[Span] | None:
        """The trained spans of `text`, or None unless it is this skeleton with these contents."""
        pieces = self.pieces.copy()
        pieces[1::2] = contents
        if "".join(pieces) != text:
            return None
        starts = [0, *accumulate(map(len, pieces))]
        return [(starts[first] + into, starts[last] + until) for (first, into), (last, until) in self.spans]


class _Shape(NamedTuple):
    """What is known of the chats with one sequence of roles."""

    skeleton: Skeleton
    keeps_spaces: bool  # whether it also holds for contents with whitespace at their ends
    trims_spaces: bool  # or does so once that whitespace is gone
    openings: tuple[str, ...]  # a content that begins with one of these might complete the generation prompt


class Skeletons:
    """The skeletons of one template. `prompts` are the parts of its generation prompts that only some replies have."""

    def __init__(self, trace: Trace, prompts: Sequence[str]) -> None:
        self._trace = trace
        self._prompts = prompts
        self._shapes: dict[tuple[str, ...], _Shape | None] = {}

    def find(self, chat: Chat, roles: list[str], train_on: str, text: str) -> list[Span] | None:
        """The trained spans in the text of a plain chat with nothing beside it, or None if it must be traced."""
        key = (train_on, *roles)
        if key not in self._shapes and len(self._shapes) < _MOST_SKELETONS and len(roles) <= _MOST_MESSAGES:
            self._shapes[key] = self._learn(roles, train_on)
        if (shape := self._shapes.get(key)) is None:
            return None
        contents = [message["content"] for message in chat.messages]
        cores = list(map(str.strip, contents))
        for core in cores:
            # Tracing treats an empty message and the parts around think tags in ways of their own.
            if not core or "</think>" in core:
                return None
        if shape.openings and any(content.startswith(shape.openings) for content in (*contents, *cores)):
            return None
        if shape.keeps_spaces or cores == contents:
            return shape.skeleton.place(contents, text)
        return shape.skeleton.place(cores, text) if shape.trims_spaces else None

    def _learn(self, roles: list[str], train_on: str) -> _Shape | None:
        words = [f"_7042{number}_" for number in range(len(roles))]
        padded = [f" {word} " for word in words]
        try:
            text, spans, notes = self._trace(_chat(roles, words), train_on)
            padded_text, padded_spans, padded_notes = self._trace(_chat(roles, padded), train_on)
        except BadRecord:
            return None
        skeleton = _cut(text, words, spans)
        if skeleton is None or notes or padded_notes:
            return None
        openings = {
            prompt[size]
            for prompt in self._prompts
            for size in range(len(prompt))
            if any(piece.endswith(prompt[:size]) for piece in skeleton.pieces[::2])
        }
        keeps, trims = (skeleton.place(contents, padded_text) == padded_spans for contents in (padded, words))
        return _Shape(skeleton, keeps, trims, tuple(openings))


def _chat(roles: list[str], contents: list[str]) -> Chat:
    return Chat([{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)], plain=True)


def _cut(text: str, words: list[str], spans: list[Span]) -> Skeleton | None:
    """The skeleton of a made-up chat's text. None unless it holds each of the chat's words once, and in order."""
    pieces, rest = [], text
    for word in words:
        before, found, rest = rest.partition(word)
        if not found or text.count(word) > 1:
            return None
        pieces += [before, word]
    pieces.append(rest)
    starts = [0, *accumulate(map(len, pieces))][::2]

    def edge(position: int) -> Edge:
        number = bisect_right(starts, position) - 1
        return 2 * number, position - starts[number]

    edges = [(edge(start), edge(end)) for start, end in spans]
    inside_a_word = any(offset > len(pieces[number]) for pair in edges for number, offset in pair)
    return None if inside_a_word else Skeleton(pieces, edges)


class Searched(NamedTuple):
    pieces: list[Piece]
    found: list[PlacedPiece]
    pattern: int  # a hash of the roles, the pieces and the text between them


def search(messages: list[Message], text: str) -> Searched | None:
    """Where the messages' strings stand in the text. None unless all do, as they are and in order."""
    pieces: list[Piece] = []
    found, between, end = [], [], 0
    for index, message in enumerate(messages):
        between.append(message["role"])
        for kind, string in _strings(message):
            core = string.strip()
            start = text.find(core, end)
            # Marks treat an empty string, think tags, and the tags at a reply's ends in ways of their own.
            if start < 0 or not core or "</think>" in core:
                return None
            if message["role"] == "assistant" and (core[0] in "</" or core[-1] == ">"):
                return None
            between.append(text[end if pieces else max(start - _BEFORE, 0) : start])
            end = start + len(core)
            found.append((start, end, len(pieces)))
            pieces.append((index, kind))
    return Searched(pieces, found, hash((*between, text[end:], *pieces)))


def _strings(message: Message) -> Iterator[tuple[PieceKind, str]]:
    if "reasoning" in message:
        yield "reasoning", message["reasoning"]
    if "tool_calls" not in message or message["content"].strip():
        yield "content", message["content"]
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        yield "name", call["function"]["name"]
        yield "argument", arguments if isinstance(arguments, str) else _as_json(arguments)
