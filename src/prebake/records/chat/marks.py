"""Where a chat's strings end up in its text.

The chat is rendered a second time with a numbered mark on each side of every string. If that text without the marks
is the plain text, the marks show exactly which characters came from which message, and which strings were dropped.
"""

import re
import zlib
from enum import IntEnum
from typing import Literal

from prebake.records.chat.markers import Span
from prebake.records.chat.messages import Message
from prebake.records.chat.values import map_strings
from prebake.records.columns import IMAGE

PieceKind = Literal["content", "reasoning", "name", "argument", "blank"]
Piece = tuple[int, PieceKind]  # a marked string: the index of its message, and what it is there
PlacedPiece = tuple[int, int, int]  # start, end and number of a piece in the text; empty if its beginning is lost

THINK_TAG = re.compile("(</?think>)")
_SWITCH = re.compile(r"(<[^<>\s]{1,40}>|/[a-z_]{1,20}\b)")


class Exemption(IntEnum):
    """Which strings get no marks. A mark changes the text if the template tests its string, so all are tried."""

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
            function["arguments"] = map_strings(arguments, mark_argument, keys=False)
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
