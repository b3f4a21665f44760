"""A chat in the one form that the rest of this package knows. `reading` brings a record's messages into it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from prebake.records.values import map_strings, remembered, strings_in

Message = dict[str, Any]

Span = tuple[int, int]


class Hole(NamedTuple):
    """Characters of a reply that are not trained, although the rest of it is."""

    key: str  # "content" or "reasoning"
    start: int
    end: int


class Chat(NamedTuple):
    """Each message has a role and a string as content, and perhaps `reasoning`, `tool_calls` and keys of its own."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    untrained: frozenset[int] = frozenset()  # the replies that are switched off
    plain: bool = False  # system, user and assistant messages with nothing but content
    documents: Any = None  # retrieved passages, for the templates that print them
    holes: tuple[tuple[int, Hole], ...] = ()  # each after the index of its reply
    variables: dict[str, Any] | None = None  # the record's own, for the template
    notes: tuple[str, ...] = ()

    @property
    def is_bare(self) -> bool:
        """Whether the chat is nothing but its roles and their contents."""
        return self.plain and not (self.tools or self.untrained or self.holes or self.documents or self.variables)

    def strings(self) -> list[str]:
        """All of the user's text."""
        if self.is_bare:
            return [message["content"] for message in self.messages]
        said = [message["content"] for message in self.messages] if self.plain else self.messages
        return remembered(strings_in, self.tools) + strings_in([said, self.documents, self.variables])

    def with_strings(self, change: Callable[[str], str]) -> "Chat":
        messages = [
            {key: value if key == "role" else map_strings(value, change, keys=True) for key, value in message.items()}
            for message in self.messages
        ]
        others = (self.tools, self.documents, self.variables)
        tools, documents, variables = (map_strings(value, change, keys=True) for value in others)
        return self._replace(messages=messages, tools=tools, documents=documents, variables=variables)


def answered_turns(roles: Sequence[str]) -> list[list[int]]:
    """The indices of the replies to each user turn. A greeting before the first question goes with the first turn."""
    turns: list[list[int]] = [[]]
    asked = answered = False
    for index, role in enumerate(roles):
        if role == "assistant":
            if asked and answered:
                turns.append([])
            turns[-1].append(index)
            asked, answered = False, answered or asked
        elif role == "user":
            asked = True
    return turns if turns[0] else []


def subtract(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """What is left of these spans, which are in order, once the holes are cut out of them."""
    kept, waiting = [], sorted(holes, reverse=True)
    for start, end in spans:
        while waiting and waiting[-1][0] < end:
            first, last = waiting.pop()
            kept.append((start, first))
            start = max(start, last)
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]
