"""An image and the text that describes it: a chat in which the user sends the image, and the text is the reply."""

import re
from collections.abc import Sequence

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns
from prebake.records.columns import CAPTIONS, Record
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.drafts import Draft, DraftedKind, is_empty
from prebake.records.kinds.text import Text

# A caption may begin or end with its image's place, and Data-Juicer also marks its end.
_MARKS = re.compile(r"\A\s*(<(__dj__)?image>\s*)+|(\s*(<(__dj__)?image>|<\|__dj__eoc\|>))+\s*\Z")


class Caption(DraftedKind):
    name = "caption"
    settings = ("text",)
    other_columns = columns.SYSTEM
    description = "captions in {text}"
    takes_images = True

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        column = candidate.source.text or candidate.first_of(CAPTIONS)
        return {"text": column} if column else None

    @classmethod
    def guess(cls, candidate: Candidate) -> Found:
        return Text.guess(candidate)

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        return True

    def draft(self, record: Record) -> Draft | str:
        caption = self.fields["text"].text(record, str)
        if is_empty(caption := _MARKS.sub("", caption)):
            return messages.EMPTY
        if not self.listed_images:
            raise BadRecord("this caption has no image", "Name the column of images with --images")
        chat = [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}]
        return self.render(chat, record, columns.system_prompt(record))
