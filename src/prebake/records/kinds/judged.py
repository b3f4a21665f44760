"""What pairs and feedback share: a prompt, and one or two replies to it that someone has judged.

Each reply is drafted together with its prompt by the kind that would fine-tune on it, so it gets the same tokens.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns, sides
from prebake.records.columns import OF_ONE_SIDE, REQUESTS, SIDE_COLUMNS, Record, as_text, fold, optional, role_of
from prebake.records.fields import is_template
from prebake.records.kinds.alpaca import Alpaca
from prebake.records.kinds.base import Kind
from prebake.records.kinds.chat import Chat
from prebake.records.kinds.completion import Completion
from prebake.records.kinds.drafts import Draft, DraftedKind
from prebake.records.sides import Messages
from prebake.tokenizer.spec import TokenizerSpec

_PROMPT, _REPLY, _CHAT = "<prompt>", "<reply>", "<chat>"  # the columns of the records that the other kinds are given


class Judged(NamedTuple):
    """A record as the encoder needs it."""

    drafts: list[Draft]  # the chosen side and the rejected one, or the one reply that has a label
    prompt: str  # records with the same prompt always share a split
    value: float  # the margin, which is NaN if there is none, or the label


class JudgedKind(Kind[Judged]):
    """A subclass reads its columns, and passes the prompt and the replies to `drafts`."""

    revision = 1
    other_columns = (*Completion.other_columns, *Completion.later_columns, *Alpaca.other_columns, "margin")
    later_columns = SIDE_COLUMNS

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        values = [(name, optional(record, name)) for record in records for name in cls.named_in(source).values()]
        if any(sides.as_messages(value) for _, value in values):
            return True
        ranked = (reply for name, value in values for _, reply in sides.ranked(name, value) or ())
        return any(map(sides.as_messages, ranked)) or (has_template and _is_request(source))

    def __init__(self, source: Source, spec: TokenizerSpec) -> None:
        super().__init__(source, spec)
        # The other kinds must not see these columns, since they would refuse them or use them a second time.
        self._own = {*columns.PREFERENCES, "label", source.prompt or _PROMPT}
        # They render a prompt's template themselves, so as to tell its own special tokens from those in the data.
        prompt = source.prompt if is_template(source.prompt or "") else _PROMPT
        side = replace(source, prompt=prompt, completion=_REPLY, messages=_CHAT, rejected=None, guessed=())
        last_reply = replace(side, train_on="last_reply")
        self._completion, self._chat = Completion(side, spec), Chat(side, spec)
        self._alpaca, self._last_reply = Alpaca(last_reply, spec), Chat(last_reply, spec)

    def value_of(self, setting: str, record: Record) -> Any:
        """What a setting's column holds, or the text of its template. A prompt that the source lacks is None."""
        if not (name := getattr(self.source, setting)):
            return None
        if is_template(name):
            return self.fields[setting].text(record, str)
        if setting == "prompt" and name not in record and fold(name) not in columns.spellings(record):
            raise columns.missing(record, name, setting)  # `column` would blame the columns of the sides
        return self.fields[setting].column(record)

    def drafts(self, record: Record, prompt: Any, replies: list[Any], notes: Counter[str]) -> list[Draft] | str:
        """Each reply after the prompt, or the reason to skip the record. All are text, or all are chats."""
        if any(map(sides.is_empty, replies)):
            return messages.EMPTY_COMPLETION
        others = {key: value for key, value in record.items() if key not in self._own and fold(key) not in self._own}
        others |= sides.beside_messages(prompt)
        besides = [
            columns.without(others | _of_side(side, record) | sides.beside_messages(reply), self.source.ignore)
            for side, reply in zip(("chosen", "rejected"), replies, strict=False)
        ]
        context, chats = sides.as_messages(prompt), list(map(sides.as_messages, replies))
        if context is None and fold(self.source.prompt) == "instruction":  # with its input and its history
            replies = [_only_text(chat) or reply for chat, reply in zip(chats, replies, strict=True)]
            chats = list(map(sides.as_messages, replies))

        noted: Counter[str] = Counter()
        jobs: list[tuple[DraftedKind, Record]]
        if context or any(chats):
            asked = context or _said("user", as_text(prompt, "prompt"))
            answers = [chat or _said("assistant", as_text(r, "reply")) for chat, r in zip(chats, replies, strict=True)]
            shared, rests = sides.divide_chats(asked, answers)
            if not all(rests):
                return messages.EMPTY_COMPLETION
            if any(map(sides.is_whole_chat, rests)):
                noted[messages.OTHER_PROMPTS] = 1
            elif not sides.has_question(shared):
                noted[messages.EMPTY_QUESTION] = 1
            jobs = [self._chat_job(shared, rest) for rest in rests]
        else:
            kind = self._alpaca if self.source.prompt and _is_request(self.source) else self._completion
            if kind is self._completion and columns.system_prompt(record):
                raise BadRecord(
                    "this record has a system prompt, and the source's others are joined as plain text",
                    "To make chats of them all, pass --chat-template default. " + columns.way_past(*columns.SYSTEM),
                )
            if self.source.prompt and (own := sides.without_prompt(as_text(prompt, "prompt"), replies)):
                if kind is self._completion:
                    replies, noted[messages.REPEATED_PROMPT] = own, 1
                else:  # an answer may well begin by quoting its question
                    noted[messages.QUOTED_PROMPT] = 1
            asked_too = (optional(record, name) for name in ("input", "context") if kind is self._alpaca)
            if self.source.prompt and all(map(sides.is_empty, (prompt, *asked_too))):
                noted[messages.EMPTY_QUESTION] = 1
            jobs = [(kind, {_PROMPT: prompt, _REPLY: reply}) for reply in replies]

        drafts = []
        for (drafter, job), beside in zip(jobs, besides, strict=True):
            draft = drafter(beside | job, of_side := Counter[str]())
            if isinstance(draft, str):
                return draft
            drafts.append(draft)
            noted |= of_side  # a note counts records, not sides
        plain = messages.JUDGED_WITHOUT_TEMPLATE if self.source.prompt else messages.WHOLE_TEXTS
        noted[plain] = noted.pop(messages.WITHOUT_TEMPLATE, 0)
        notes.update(+noted)
        return drafts

    def _chat_job(self, shared: Messages, rest: Messages) -> tuple[DraftedKind, Record]:
        if len(rest) == 1 and shared and role_of(shared[-1]) == "user" and role_of(rest[0]) == "assistant":
            return self._last_reply, {_CHAT: shared + rest}  # the usual case, which is quicker with messages unchanged
        return self._chat, {_CHAT: sides.untrained(shared) + rest}


def prompt_of(draft: Draft) -> str:
    """The text before the first trained character. Where there is none, the whole text stands for it."""
    return (draft.spans and draft.text[: draft.spans[0][0]].strip()) or draft.text


def _is_request(source: Source) -> bool:
    """Whether prompts that are strings are users' turns, which need a chat template or Alpaca's layout around them."""
    return bool(source.chat_template or fold(source.prompt) in REQUESTS or "system" in source.guessed)


def _of_side(side: str, record: Record) -> Record:
    """What one side has for itself, such as "rejected_tools", under the names that a chat reads."""
    values = ((name, optional(record, f"{side}_{name}")) for name in OF_ONE_SIDE)
    return {name: value for name, value in values if value not in (None, "")}


def _said(role: str, text: str) -> Messages:
    return [{"role": role, "content": text}] if text else []


def _only_text(chat: Messages | None) -> str | None:
    """The text of a side that is one reply with nothing beside it."""
    if not chat or len(chat) > 1 or len(chat[0]) != 2 or role_of(chat[0]) != "assistant":
        return None
    text = optional(chat[0], "content") or optional(chat[0], "value")
    return text if isinstance(text, str) else None
