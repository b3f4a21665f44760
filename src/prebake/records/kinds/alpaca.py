"""An instruction with its input, history and reply: a chat if there is a template, and else in Alpaca's layout."""

import functools
from collections.abc import Sequence
from typing import Any

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import ALPACA_PAIRS, OTHER_PAIRS, PLAIN_PAIRS, QUESTION_PAIRS, Record, as_text, optional
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.drafts import Draft, DraftedKind, is_empty, joined_prompt
from prebake.records.values import as_list, is_blank


class Alpaca(DraftedKind):
    name = "alpaca"
    settings = ("prompt", "completion")
    other_columns = ("input", "context", *columns.SYSTEM, "history", "tools", "functions")
    later_columns = (*columns.LATER_CHAT_COLUMNS, *columns.REASONING)
    description = "Alpaca instructions in {prompt} and replies in {completion}"
    takes_images = True

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        if candidate.source.kind:  # beside any other prompt, `input` is its input
            return candidate.pair(ALPACA_PAIRS + PLAIN_PAIRS + QUESTION_PAIRS + OTHER_PAIRS)
        return candidate.pair(ALPACA_PAIRS)

    @classmethod
    def description_of(cls, source: Source) -> str:
        questions = "questions in {prompt} and answers in {completion}, as chats"
        return questions if _is_question(source) else cls.description

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        return has_template or bool(source.images)

    @functools.cached_property
    def _extras(self) -> list[str]:
        """The columns that follow the instruction, unless one of them is the instruction."""
        names = () if _is_question(self.source) else ("input", "context")
        return [name for name in names if name != columns.fold(self.source.prompt)]

    @property
    def unnamed_columns(self) -> Sequence[str]:
        return (*self._extras, *columns.SYSTEM, "history")

    def draft(self, record: Record) -> Draft | str:
        reply = self.fields["completion"].text(record, str)
        if is_empty(reply):
            return messages.EMPTY_COMPLETION
        system = as_text(columns.system_prompt(record), "system")
        extras = (as_text(optional(record, name), name) for name in self._extras)
        request = "\n\n".join(part for part in (self.fields["prompt"].text(record, str), *extras) if not is_empty(part))
        turns = [*_history(optional(record, "history")), (request, reply)]
        if self.templates.exist:
            roles = ("user", "assistant")
            entries = [{"role": r, "content": c} for turn in turns for r, c in zip(roles, turn, strict=True)]
            return self.render(entries, record, None if is_empty(system) else system)
        text, spans = "" if is_empty(system) else self.inspect(system), []
        for request, reply in turns:
            text += ("\n\n" if text else "") + f"### Instruction:\n{self.inspect(request)}\n\n### Response:\n"
            spans.append((len(text), len(text) + len(reply)))
            text += self.inspect(reply)
        trained = spans[-1:] if self.source.train_on == "last_reply" else spans
        return Draft(text, trained, prompt=joined_prompt((system, turns[0][0])))


def _is_question(source: Source) -> bool:
    """Whether recognition took these for questions and answers. Unlike Alpaca's records, those have no input column."""
    return "kind" in source.guessed and columns.fold(source.prompt) in ("question", "query")


def _history(value: Any) -> list[tuple[str, str]]:
    turns = [] if is_blank(value) else as_list(value)
    if turns is None or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise BadRecord('"history" is not a list of [instruction, reply] pairs')
    return [(as_text(request, "history"), as_text(reply, "history")) for request, reply in turns]
