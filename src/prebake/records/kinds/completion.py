"""A prompt and a completion, joined as they are written. If either is a list of messages, the two are a chat."""

from collections.abc import Sequence

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns, sides
from prebake.records.columns import (
    ALPACA_PAIRS,
    OTHER_PAIRS,
    PLAIN_PAIRS,
    Record,
    fold,
    holds_messages,
    optional,
    quoted_names,
)
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.drafts import Draft, DraftedKind, is_empty
from prebake.records.kinds.text import Text
from prebake.records.values import is_blank


class Completion(DraftedKind):
    name = "completion"
    settings = ("prompt", "completion")
    other_columns = columns.CHAT_COLUMNS
    later_columns = (*columns.LATER_CHAT_COLUMNS, *columns.REASONING)
    description = "prompts in {prompt} and completions in {completion}"
    takes_images = True

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        if plain := candidate.pair(PLAIN_PAIRS):
            return plain
        pair = candidate.pair(OTHER_PAIRS + (() if "alpaca" in candidate.allowed else ALPACA_PAIRS))
        text = (Text.find(candidate) or {}).get("text")
        if pair and fold(text) == "text" and not {"text", "rendered"}.isdisjoint(candidate.allowed):
            raise BadRecord(
                f'this record could be text ("{text}") or prompt and completion ({quoted_names(pair.values())})',
                "Choose with --text {}, or --prompt {} --completion {}".format(text, *pair.values()),
            )
        return pair

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        names = (source.prompt or "", source.completion or "")
        holds = sides.as_messages if source.rejected else holds_messages
        return bool(source.images) or any(holds(optional(record, name)) for record in records for name in names)

    def draft(self, record: Record) -> Draft | str:
        first, second = self.fields["prompt"], self.fields["completion"]
        asked, answered = first.column(record), second.column(record)
        if self.source.rejected:  # one side of a pair, which may be a lone message, or repeat the prompt
            record = record | sides.beside_messages(asked)
            asked, answered = sides.as_messages(asked) or asked, sides.as_messages(answered) or answered
            if holds_messages(answered) and sides.is_whole_chat(answered):
                asked, [answered] = sides.divide_chats(asked if holds_messages(asked) else [], [answered])
        if self.source.images and not holds_messages(answered):  # only a chat template says where an image goes
            reply = second.text(record, str)
            answered = None if is_empty(reply) else [{"role": "assistant", "content": reply}]
        if holds_messages(asked) or holds_messages(answered) or self.source.images:
            if is_blank(answered):
                return messages.EMPTY_COMPLETION
            if not holds_messages(asked):
                asked = [{"role": "user", "content": first.text(record, str)}]
            if not holds_messages(answered):
                answered = [{"role": "assistant", "content": second.text(record, str)}]
            if self.source.train_on != "everything":
                asked = sides.untrained(asked)
            return self.render(asked + answered, record, columns.system_prompt(record))
        prompt, completion = first.text(record, self.inspect), second.text(record, self.inspect)
        if is_empty(completion):
            return messages.EMPTY_COMPLETION
        if _is_in_a_word(prompt[-1:]) and _is_in_a_word(completion[0]):
            self._notes.append(messages.SEAM_IN_A_WORD)
        # A prompt that is a template, or that spells special tokens, has been laid out on purpose.
        if self.spec.templates and not self.spelled and asked is not None:
            self._notes.append(messages.WITHOUT_TEMPLATE)
        written = first.text(record, str) if self.spelled else prompt
        return Draft(prompt + completion, [(len(prompt), len(prompt) + len(completion))], prompt=written.strip())


def _is_in_a_word(character: str) -> bool:
    """Whether this is a letter or a digit of a script that has spaces between its words, as Chinese and Thai do not."""
    has_spaces = character < "\u0e00" or "\u1e00" <= character < "\u2000" or "가" <= character <= "힣"
    return has_spaces and character.isalnum()
