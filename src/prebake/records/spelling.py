"""Which spellings of control tokens in users' data count as those tokens, under `special_tokens: auto`.

All of them are disguised first, and so would stay text. Those that stand where such a token belongs are restored.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records.chat.messages import Chat
from prebake.records.templates import template_text
from prebake.tokenizer.spec import TokenizerSpec
from prebake.tokenizer.specials import Specials, written_by

# Tags are known by their names, as in <think>, [/THINK], <|END_THINKING|>, <tool_call> and <|python_tag|>.
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_CALL = re.compile("tool.?call|python_tag", re.IGNORECASE)
_RESULT = re.compile("tool.?(response|result|output)", re.IGNORECASE)
_END_OF_TEXT = re.compile("end.?of.?text", re.IGNORECASE)  # a chat model has it, but stops at another
_CLOSING = re.compile("/|end", re.IGNORECASE)
_IN_A_SENTENCE = re.compile(r"(?:[^.!?\s] |(?<![.!?])[\"'`(\[=])\Z")
_LINE_END = re.compile(r"[ \t]*[\r\n]")
_SPACE = re.compile(r"\s*")
_MANY = 3  # end tokens in one text that no quotes enclose


class Spelled(NamedTuple):
    start: int
    token: str

    @property
    def end(self) -> int:
        return self.start + len(self.token)

    def is_mentioned(self, text: str) -> bool:
        """Whether it stands in quotes or in the midst of a sentence, as where a text speaks of the token."""
        before = _IN_A_SENTENCE.search(text, max(self.start - 2, 0), self.start)
        return before is not None and not _LINE_END.match(text, self.end)


class Spelling:
    """The control tokens of one source, and the places in its data where they count."""

    def __init__(self, source: Source, spec: TokenizerSpec) -> None:
        special = {token.content for token in spec.added if token.special}
        control = special | written_by(template_text(source, spec), spec)
        self.watched, self.special = Specials(spec, control), Specials(spec, special)
        self.specials = Specials(spec, control - set(source.parse_tokens))
        self._ends = {spec.end_token, *spec.stop, *filter(_END_OF_TEXT.search, special)}
        self._starts = {token.content for token in spec.added if token.id in spec.leading}
        self._frame = self._starts | self._ends
        self._starts.add(spec.roles.get("bos_token", ""))
        self._unknown = {token.content for token in spec.added if token.id == spec.unknown_id} - self._ends

    def in_text(self, text: str, replies: Sequence[tuple[int, int]] | None) -> str:
        """Restore the tokens that count in a disguised text that is no chat. Raises BadRecord if that is unclear."""
        found = self._found(text)
        if not found:
            return text
        opens = _is_blank(text, 0, found[0].start)
        leading = found[:1] if opens and found[0].token in self._starts else []
        inner, trailing, limit = found[len(leading) :], [], len(text)
        while inner and inner[-1].token in self._ends and _is_blank(text, inner[-1].end, limit):
            trailing.append(inner.pop())
            limit = trailing[-1].start
        if opens and self._is_rendered(text, found, inner):
            return _restored(text, found)
        self._refuse_dividers(text, inner)
        tags = [tag for start, end in replies or [(0, len(text))] for tag in _reasoning(text, inner, start, end)]
        return _restored(text, [*leading, *tags, *trailing])

    def in_chat(self, chat: Chat) -> Chat:
        """A chat with its spellings disguised, except the tags of reasoning and of tool calls written out as text."""
        chat = chat.with_strings(self.specials.protect)
        messages = chat.messages
        found = [self._found(message["content"]) for message in messages]
        tags: list[list[Spelled]] = [[] for _ in messages]
        calling = written_out = False
        for message, spelled, own in zip(messages, found, tags, strict=True):
            text = message["content"]
            if message["role"] == "assistant":
                calls = [] if "tool_calls" in message else _calls(text, spelled)
                own += calls + _reasoning(text, spelled, 0, len(text))
                calling, written_out = bool(calls) or "tool_calls" in message, written_out or bool(calls)
            elif message["role"] == "user":
                own += _results(text, spelled) if calling else []
                calling = bool(own)
        for message, spelled, own in zip(messages, found, tags, strict=True):
            if written_out and message["role"] == "system":  # it tells the model how to write them
                own += _named(_CALL, spelled) + _named(_RESULT, spelled)
            message["content"] = _restored(message["content"], own)
        return chat

    def _found(self, text: str) -> list[Spelled]:
        return list(map(Spelled._make, self.specials.protected_in(text)))

    def _is_rendered(self, text: str, found: list[Spelled], inner: list[Spelled]) -> bool:
        """Whether a text that begins with a control token has been laid out with them, as a rendered chat has."""
        first = found[0].token
        if first in self._unknown or _REASONING.search(first) or all(one.token == first for one in found):
            return False
        return first not in self._frame or not all(one.is_mentioned(text) for one in inner)

    def _refuse_dividers(self, text: str, inner: list[Spelled]) -> None:
        if any(one.token not in self._frame | self._unknown and not _REASONING.search(one.token) for one in inner):
            return  # it quotes a chat
        ends = [one for one in inner if one.token in self._ends]
        bare = [one for one in ends if text[one.start - 1 : one.start] not in ("`", '"', "'")]
        if dividers := bare if len(bare) >= _MANY else [one for one in ends if not one.is_mentioned(text)]:
            raise BadRecord(
                f"the text holds the end token {dividers[0].token} in its midst, where it may divide documents",
                "If it does, pass --special-tokens parse. If it is only text, pass --special-tokens text",
            )


def _is_blank(text: str, start: int, end: int) -> bool:
    return start >= end or _SPACE.fullmatch(text, start, end) is not None


def _named(name: re.Pattern[str], found: Iterable[Spelled]) -> list[Spelled]:
    return [one for one in found if name.search(one.token)]


def _restored(text: str, tokens: Iterable[Spelled]) -> str:
    parts, done = list[str](), 0
    for one in sorted(set(tokens)):
        parts += (text[done : one.start], one.token)
        done = one.end
    return "".join(parts) + text[done:]


def _reasoning(text: str, found: list[Spelled], start: int, end: int) -> list[Spelled]:
    """The tags around the reasoning that begins a reply. A prompt or a template may have opened it already."""
    tags = _named(_REASONING, (one for one in found if one.start < end))
    tags = [one for one in tags if one.start >= start or _is_blank(text, one.end, start)]
    closing = _named(_CLOSING, tags)
    certain = [one for one in closing if not one.is_mentioned(text)]
    if not tags or tags[0] in closing:
        return certain[:1]
    return [tags[0], *(certain or closing)[:1]] if _is_blank(text, start, tags[0].start) else []


def _calls(text: str, found: list[Spelled]) -> list[Spelled]:
    """The tags of the calls that end a reply, from the first that begins a line."""
    tags = _named(_CALL, found)
    if not tags or not (_is_blank(text, tags[-1].end, len(text)) or text.rstrip().endswith(("}", "]", ")"))):
        return []
    first = next((one for one in tags if text[one.start - 1 : one.start] in ("", "\n", ">")), None)
    return tags[tags.index(first) :] if first and not _CLOSING.search(first.token) else []


def _results(text: str, found: list[Spelled]) -> list[Spelled]:
    """The tags of a message that is nothing but results of tools, one after the other."""
    tags = _named(_RESULT, found)
    if not tags or _CLOSING.search(tags[0].token):
        return []
    if not (_is_blank(text, 0, tags[0].start) and _is_blank(text, tags[-1].end, len(text))):
        return []
    seams = [pair for pair in pairwise(tags[1:-1]) if _is_blank(text, pair[0].end, pair[1].start)]
    return [tags[0], *(one for pair in seams for one in pair), tags[-1]]
