"""What the kinds that hold text share: a record becomes a draft, the text to tokenize and its trained characters."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from prebake import messages
from prebake.errors import BadRecord
from prebake.records import columns
from prebake.records.chat.messages import Chat
from prebake.records.columns import IMAGE, Record
from prebake.records.image_layouts import Reference, mark_images, references, without_images
from prebake.records.kinds.base import Kind
from prebake.records.spelling import Spelling
from prebake.records.templates import Templates

if TYPE_CHECKING:
    from prebake.records.chat.template import ChatTemplate, Rendered

_MOST_NOTES = 40  # in a unit: a note may name a key, and a file can have any number of keys
_USUAL_SYSTEM = "You are a helpful assistant."  # the default of many templates


class Draft(NamedTuple):
    text: str
    spans: list[tuple[int, int]] | None = None  # None: all is trained
    framed: bool = True  # gets the tokenizer's leading and end tokens
    literal: bool = False  # holds disguised spellings of control tokens, which stay text; see specials.py
    images: tuple[Any, ...] = ()  # one for each placeholder in the text; see images/expanding.py
    prompt: str = ""  # the user's text before the first reply, without any template. It decides the split


def is_empty(text: str) -> bool:
    return not text or text.isspace()


def joined_prompt(texts: Iterable[str], default_system: str = "") -> str:
    """A prompt that is the same whether or not its parts go through a chat template, or spell out its default."""
    prompt = "\n\n".join(filter(None, map(str.strip, texts)))
    return prompt.removeprefix(f"{default_system}\n\n").removeprefix(f"{_USUAL_SYSTEM}\n\n")


def _prompt(chat: Chat, template: "ChatTemplate") -> str:
    """What precedes the first reply to a user. A greeting that opens every chat is no such reply."""
    said, asked = [], False
    for message in chat.messages:
        if asked and message["role"] == "assistant":
            break
        said.append(message["content"])
        asked = asked or (message["role"] == "user" and not is_empty(said[-1]))
    return joined_prompt(said, template.dialect.default_system)


def _images_in(chat: Chat, images: list[Reference]) -> tuple[Reference, ...]:
    """Those of a record's images that stand in its chat, or in this beginning of it."""
    return tuple(images[: sum(message["content"].count(IMAGE) for message in chat.messages)]) if images else ()


class DraftedKind(Kind[Draft]):
    """A subclass writes `draft`, and passes each of the user's strings through `inspect` or `render`."""

    revision = 1
    spelled = False  # whether the present record spells a control token
    _spelled_special = False
    listed_images: Sequence[Reference] = ()  # those in the present record's column of images
    _notes: list[str]  # on the present record
    # The drafts of a divided chat before that of its last turn. None where a record must give one draft, as in a pair.
    _earlier_turns: list[Draft] | None = None

    def draft(self, record: Record) -> Draft | str:
        raise NotImplementedError

    def __call__(self, record: Record, notes: Counter[str]) -> Draft | str:
        self.spelled = self._spelled_special = False
        self._notes = []
        if self.source.images:
            record, listed = without_images(record, self.source.images)
            self.listed_images = references(listed)
        if self.is_fine_tuning(self.source):
            columns.refuse_unsupported(record, verdicts=True, one_side=bool(self.source.rejected))
        draft = self.draft(record)
        if isinstance(draft, str):
            return draft
        for code in self._notes:
            notes[code if code in notes or len(notes) < _MOST_NOTES else messages.with_other_names(code)] += 1
        draft = self.with_spellings(draft, notes) if self.spelled else draft
        # A chat's spans already are what train_on asks for, less the replies that the record switches off.
        if draft.spans is not None and self.source.train_on == "everything" and draft.framed:
            draft = draft._replace(spans=None)
        return draft

    def results(self, record: Record, notes: Counter[str]) -> list[Draft | str]:
        self._earlier_turns = []
        last = self(record, notes)
        return [*(self.with_spellings(one, Counter()) if self.spelled else one for one in self._earlier_turns), last]

    def with_spellings(self, draft: Draft, notes: Counter[str]) -> Draft:
        """Settle which spelled control tokens count. The draft is marked as literal if any of them stays text."""
        if draft.framed and self.source.special_tokens == "auto":
            draft = draft._replace(text=self.spelling.in_text(draft.text, draft.spans))
        if self.source.special_tokens == "parse" or not any(self.spelling.specials.protected_in(draft.text)):
            notes.update([messages.SPELLED] if self._spelled_special and self.source.special_tokens != "text" else [])
            return draft
        if self.source.special_tokens == "auto":
            notes[messages.KEPT_AS_TEXT] += 1
        return draft._replace(literal=True)

    @functools.cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.source, self.spec)

    @functools.cached_property
    def templates(self) -> Templates:
        return Templates(self.source, self.spec)

    def inspect(self, text: str) -> str:
        """Note whether a string spells a control token, and disguise that unless all such spellings count."""
        if not self._spells(text) or self.source.special_tokens == "parse":
            return text
        return self.spelling.specials.protect(text)

    def _spells(self, text: str) -> bool:
        if not self.spelling.watched.spelled_in(text):
            return False
        self.spelled = True
        self._spelled_special = self._spelled_special or self.spelling.special.spelled_in(text)
        return True

    def _inspect_chat(self, chat: Chat, template: "ChatTemplate") -> Chat:
        said = "\0".join(chat.strings())  # no token holds a NUL
        if not chat.plain and ("\\u" in said or "\\/" in said):  # JSON's escapes may hide one in a call's arguments
            chat = chat._replace(messages=template.dialect.convert_calls(chat.messages))
            said = "\0".join(chat.strings())
        if not self._spells(said) or self.source.special_tokens == "parse":
            return chat
        if self.source.special_tokens == "text":
            return chat.with_strings(self.spelling.specials.protect)
        return self.spelling.in_chat(chat)

    @functools.cached_property
    def _read_chat(self) -> Callable[..., tuple[Chat, "ChatTemplate"]]:
        from prebake.records.chat_records import read_chat  # plain text does without Jinja

        return read_chat

    @functools.cached_property
    def _documents_of(self) -> Callable[..., list[tuple[Chat, "Rendered"]]]:
        from prebake.records.chat.each_reply import documents_of

        return documents_of

    def render(self, entries: Any, record: Record, system: Any = None) -> Draft | str:
        """The draft of a list of messages, with what the record holds for the chat beside it."""
        images: list[Reference] = []
        if self.source.images and isinstance(entries, list):
            entries, images = mark_images(entries, list(self.listed_images), self.source.special_tokens == "text")
        chat, template = self._read_chat(entries, record, system, self.templates)
        if images:
            chat = chat._replace(plain=False)
            if any(IMAGE in message["content"] for message in chat.messages if message["role"] == "assistant"):
                raise BadRecord("a reply holds an image", "Move it to a user's message")
        prompt = _prompt(chat, template)
        chat = self._inspect_chat(chat, template)
        train_on = self.source.train_on
        made = self._documents_of(chat, template, train_on, self._earlier_turns is not None)
        self._notes += (*chat.notes, *dict.fromkeys(code for _, rendered in made for code in rendered.notes))
        drafts = []
        for said, rendered in made:
            if rendered.spans:
                text, is_whole = rendered.text, train_on == "everything" and rendered.spans == [(0, len(rendered.text))]
                spans = None if is_whole else rendered.spans
                drafts.append(Draft(text, spans, False, False, _images_in(said, images), prompt))
        if len(drafts) > 1:
            self._earlier_turns = drafts[:-1]
            self._notes = [code for code in self._notes if code != messages.LOST_REASONING or self.source.ignore]
            if train_on != "each_reply":
                self._notes.append(messages.DIVIDED)
        if not drafts:
            return messages.EMPTY_REPLY if messages.EMPTY_REPLY in self._notes else messages.NO_REPLY
        return drafts[-1]
