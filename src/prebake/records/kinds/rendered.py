"""Chats that are text already, whose replies are found by the markers that the user names."""

from prebake import messages
from prebake.records.columns import Record, follows_fms
from prebake.records.fields import is_template
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.chat import Chat
from prebake.records.kinds.drafts import Draft, DraftedKind, is_empty
from prebake.records.kinds.text import Text


class Rendered(DraftedKind):
    name = "rendered"
    settings = ("text",)
    description = "rendered chats in {text}"

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        return None if "chat" in candidate.allowed and Chat.find(candidate) else Text.find(candidate)

    @classmethod
    def guess(cls, candidate: Candidate) -> Found:
        return Text.guess(candidate)

    def draft(self, record: Record) -> Draft | str:
        from prebake.records.chat.replies import marked_spans

        source, protect = self.source, self.spelling.specials.protect
        # A column is a rendered chat, whose tokens count. The columns that a template lays out are users' text.
        is_data = is_template(source.text or "") if source.special_tokens == "auto" else source.special_tokens == "text"
        text = self.fields["text"].text(record, self.inspect if is_data else str)
        text = self.spelling.in_text(text, None) if source.special_tokens == "auto" and self.spelled else text
        if is_empty(text):
            return messages.EMPTY
        response, instruction = source.response_marker or "", source.instruction_marker
        written = self.fields["text"].text(record, str) if self.spelled else text
        prompt = written.partition(response)[0].strip() if response else ""
        if source.train_on == "everything":
            return Draft(text, prompt=prompt)
        stop = list(self.spec.stop)
        if source.special_tokens == "text" and self.spelled and protect(response) in text:
            response, instruction, stop = protect(response), instruction and protect(instruction), [*map(protect, stop)]
        if response not in text:
            return messages.NO_MARKER
        spans = marked_spans(text, response, instruction, stop, source.train_on)
        if not spans:
            return messages.NO_REPLY
        ends = any(text[start:end].endswith(tuple(stop)) for start, end in spans)
        if not ends and not follows_fms(source):  # the end token must follow the last reply, and not an open question
            text = text[: spans[-1][1]]
        return Draft(text, spans, prompt=prompt)
