"""Plain text, of which every token is trained."""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import Any, cast

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records.columns import ALPACA_PAIRS, OTHER_PAIRS, PLAIN_PAIRS, TEXTS, Record, fold, quoted_names
from prebake.records.kinds.base import Candidate, Found
from prebake.records.kinds.drafts import Draft, DraftedKind, is_empty


class Text(DraftedKind):
    name = "text"
    settings = ("text",)
    description = "text in {text}"

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        column = candidate.source.text or candidate.first_of(TEXTS)
        return {"text": column} if column else None

    @classmethod
    def guess(cls, candidate: Candidate) -> Found:
        record = candidate.record
        strings = [key for key, value in record.items() if isinstance(value, str)]
        lone = strings if len(strings) == 1 else list(record) if len(record) == 1 else []
        return {"text": lone[0]} if lone and _stands_alone(lone[0], record) else None

    @classmethod
    def is_fine_tuning(cls, source: Source) -> bool:
        return False

    def draft(self, record: Record) -> Draft | str:
        text = self.fields["text"].text(record, self.inspect)
        return messages.EMPTY if is_empty(text) else Draft(text)

    def all_at_once(self, records: Sequence[Record], notes: Counter[str]) -> list[Draft] | None:
        texts: list[Any] = list(map(dict.get, records, repeat(self.source.text or "text")))
        if set(map(type, texts)) != {str} or not all(texts) or any(map(str.isspace, texts)):
            return None
        # This is Draft(text) for each, whose constructor would be a Python call.
        fields = zip(texts, *map(repeat, Draft._field_defaults.values()), strict=False)
        drafts: list[Draft] = list(map(tuple.__new__, repeat(Draft), fields))
        noted = Counter[str]()
        try:
            for number in self.spelling.watched.spelled_among(texts):
                drafts[number] = cast(Draft, self(records[number], noted))
        except BadRecord:
            return None
        notes.update(noted)
        return drafts


def _stands_alone(key: str, record: Record) -> bool:
    """Whether a record's only string column is its text, and not an id, or a prompt whose answer is nested."""
    halves = {name for pair in PLAIN_PAIRS + OTHER_PAIRS + ALPACA_PAIRS for name in pair}
    others = [value for name, value in record.items() if name != key]
    if others and (fold(key) in halves or fold(key).rpartition("_")[2] in ("id", "uuid", "url", "path", "label")):
        return False
    if len(str(key).split()) > 3 or str(key).endswith((".", "?", "!")):
        raise BadRecord(
            f"the name of the column, {quoted_names([key])}, reads like data",
            "If the file has no header, add a first line that says text; else name the column with --text",
        )
    objects = [value for name, value in record.items() if isinstance(value, dict) and "meta" not in fold(name)]
    inner = [record[key], *(item for value in objects for item in value.values())]
    return not any(isinstance(v, list) for v in others) and not any(isinstance(v, list | dict) for v in inner)
