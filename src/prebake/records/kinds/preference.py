"""Pairs: a prompt with a chosen and a rejected reply, as DPO and reward models train on."""

import math
from collections import Counter
from operator import itemgetter
from typing import Any

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import sides
from prebake.records.columns import PAIR_PROMPTS, SIDE_PAIRS, SIDES, Record, fold, optional
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.judged import Judged, JudgedKind, prompt_of
from prebake.records.values import is_blank

_MIDDLE = "middle_ranks"  # what `ignore` calls the replies between the best and the worst


class Preference(JudgedKind):
    name = "preference"
    settings = ("prompt", "chosen", "rejected")
    description = "pairs with prompts in {prompt}, and replies in {chosen} and {rejected}"

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        source, record = candidate.source, candidate.record
        for first, second in SIDE_PAIRS:
            chosen = source.chosen or candidate.names.get(first)
            rejected = source.rejected or candidate.names.get(second)
            if not (chosen and rejected):
                continue
            # A table of plain examples may have these columns and leave them empty.
            telling = (chosen, rejected) if "chosen" in first or "preferred" in first else (rejected,)
            if source.kind or source.chosen or source.rejected or not all(is_blank(record[key]) for key in telling):
                prompt = source.prompt or candidate.first_of(name for name in PAIR_PROMPTS if name != first)
                return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        # Both sides may stand in one column, which the two settings then name.
        if ranked := next((name for name, value in record.items() if sides.ranked(name, value)), None):
            prompt = source.prompt or candidate.first_of(name for name in PAIR_PROMPTS if name != fold(ranked))
            return {"prompt": prompt, "chosen": ranked, "rejected": ranked}
        return None

    @classmethod
    def description_of(cls, source: Source) -> str:
        if source.chosen == source.rejected:
            return "pairs of ranked replies in {chosen}" + ", to prompts in {prompt}" * bool(source.prompt)
        return cls.description if source.prompt else "pairs in {chosen} and {rejected}, which hold their prompt"

    def __call__(self, record: Record, notes: Counter[str]) -> Judged | str:
        prompt, *replies = (self.value_of(setting, record) for setting in self.settings)
        margin, at_a_turn = _margin(optional(record, "margin")), True
        if self.source.chosen == self.source.rejected and not (replies := self._best_and_worst(replies[0])):
            return messages.EQUAL_RANKS
        if prompt is None and all(isinstance(reply, str) and not sides.as_messages(reply) for reply in replies):
            chats = list(map(sides.transcript_as_messages, replies)) if self.source.chat_template else [None]
            if all(chats):
                replies = chats
            else:
                size, at_a_turn = sides.divide_texts(replies[0], replies[1], self.source.response_marker)
                prompt, replies = replies[0][:size], [reply[size:] for reply in replies]
        drafts = self.drafts(record, prompt, replies, notes)
        if isinstance(drafts, str):
            return drafts
        if not at_a_turn:  # the first words that two texts happen to share say nothing of where they come from
            drafts = [draft._replace(prompt="") for draft in drafts]
        return Judged(drafts, prompt_of(drafts[0]) if at_a_turn else drafts[0].text, margin)

    def _best_and_worst(self, value: Any) -> list[Any]:
        """The two sides among ranked replies, or none if no reply is better than another."""
        name = self.source.chosen or ""
        if not (ranked := sides.ranked(name, value)):
            raise BadRecord(f'"{name}" is no list of replies that each have a rank or a score')
        if len(ranked) > 2 and _MIDDLE not in self.source.ignore:
            raise BadRecord(
                f'"{name}" ranks {len(ranked)} replies, and a pair has two',
                f"Let a transform yield the pairs that you want, or pass --ignore {_MIDDLE} to pair the best with the "
                "worst",
            )
        best, worst = max(ranked, key=itemgetter(0)), min(ranked, key=itemgetter(0))
        return [] if best[0] == worst[0] else [best[1], worst[1]]


def unused_side(candidate: Candidate) -> str | None:
    """If the source names one side of a pair to fine-tune on, the column of the other side."""
    source, record = candidate.source, candidate.record
    if not (source.completion or any(fold(source.messages) in names for names in SIDE_PAIRS)):
        return None
    filled = [key for name, key in candidate.names.items() if name in SIDES and not is_blank(record[key])]
    return max(filled, key=lambda key: key not in (source.completion, source.messages), default=None)


def _margin(value: Any) -> float:
    if is_blank(value):
        return math.nan
    try:
        if not isinstance(value, bool) and not math.isinf(margin := float(value)):
            return margin
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord('"margin" is not a finite number', "Correct it, or drop that column in a transform")
