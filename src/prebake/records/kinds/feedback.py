"""Feedback: a prompt with one reply, and a label that says whether the reply is a good one, as KTO trains on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import ALPACA_PAIRS, OTHER_PAIRS, PLAIN_PAIRS, Record, optional
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.chat import Chat
from prebake.records.kinds.judged import Judged, JudgedKind, prompt_of
from prebake.records.values import is_blank


class Feedback(JudgedKind):
    name = "feedback"
    settings = ("prompt", "completion", "messages")
    description = "labelled replies in {completion}, to prompts in {prompt}"

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        record, source = candidate.record, candidate.source
        # A label of 0 or 1 may as well be a class, so that takes `kind: feedback`.
        if not (source.kind or columns.is_verdict(optional(record, "label")) or _has_tag(record)):
            return None
        pair = None if source.messages else candidate.pair(PLAIN_PAIRS + ALPACA_PAIRS + OTHER_PAIRS)
        return pair if source.prompt or source.completion else Chat.find(candidate) or pair

    @classmethod
    def description_of(cls, source: Source) -> str:
        return "chats in {messages}, whose last reply has a label" if source.messages else cls.description

    @property
    def unnamed_columns(self) -> Sequence[str]:
        return ("label", "kto_tag")

    def __call__(self, record: Record, notes: Counter[str]) -> Judged | str:
        label = _label(record)
        reply = self.value_of("messages" if self.source.messages else "completion", record)
        drafts = self.drafts(record, self.value_of("prompt", record), [reply], notes)
        return drafts if isinstance(drafts, str) else Judged(drafts, prompt_of(drafts[0]), label)


def _has_tag(record: Record) -> bool:
    return not is_blank(optional(record, "kto_tag"))


def _label(record: Record) -> bool:
    value: Any = optional(record, "kto_tag" if _has_tag(record) else "label")
    if (label := columns.verdict_of(value)) is None:
        raise BadRecord('this record has no "label" or "kto_tag" that is true or false', "Give it one")
    return label
