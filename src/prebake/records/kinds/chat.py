"""A list of messages, which the chat template renders. The package `chat` finds the replies in that text."""

from collections.abc import Sequence
from typing import Any

from prebake import messages
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import ALPACA_PAIRS, CERTAIN_CHATS, CHATS, OTHER_PAIRS, PLAIN_PAIRS, Record, holds_messages
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.drafts import Draft, DraftedKind
from prebake.records.values import as_list, is_blank

_EXCHANGE = ("user", "assistant")


class Chat(DraftedKind):
    name = "chat"
    settings = ("messages",)
    other_columns = columns.CHAT_COLUMNS
    later_columns = columns.LATER_CHAT_COLUMNS
    description = "chats in {messages}"
    takes_images = True

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        chats = chat_columns(candidate.record)
        # Gemini's name is also one for text, so it does not decide beside the usual columns of another kind.
        other = candidate.first_of(("text", "content")) or candidate.pair(PLAIN_PAIRS + OTHER_PAIRS + ALPACA_PAIRS)
        usual = CHATS if other else (*CHATS, "contents")
        filled = (name for name in usual if candidate.names.get(name) in chats)
        column = candidate.source.messages or candidate.first_of(filled) or candidate.first_of(CERTAIN_CHATS)
        return {"messages": column} if column else None

    @classmethod
    def guess(cls, candidate: Candidate) -> Found:
        record = candidate.record
        chats = chat_columns(record) or [key for key, value in record.items() if _holds_exchanges(as_list(value))]
        return {"messages": chats[0]} if len(chats) == 1 else None

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        return True

    def draft(self, record: Record) -> Draft | str:
        value = columns.required(record, self.source.messages or "messages", "messages")
        entries = as_list(value)
        if is_blank(value) or entries == []:
            return messages.EMPTY
        if entries and _holds_exchanges(entries):
            entries = [{"role": role, "content": exchange[role]} for exchange in entries for role in _EXCHANGE]
        return self.render(value if entries is None else entries, record, columns.system_prompt(record))


def chat_columns(record: Record) -> list[str]:
    """The columns of a record that hold messages."""
    return [key for key, value in record.items() if holds_messages(as_list(value))]


def _holds_exchanges(entries: list[Any] | None) -> bool:
    """Whether each entry is a question with its reply, as in The Cauldron and FineVision."""
    if not entries or type(entries[0]) is not dict or "assistant" not in entries[0] or holds_messages(entries):
        return False
    return all(isinstance(entry, dict) and entry.keys() >= {*_EXCHANGE} for entry in entries)
