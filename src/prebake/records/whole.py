"""A record is trained whole or refused. `ignore` names the parts that are knowingly left out."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from prebake import messages
from prebake.errors import BadRecord
from prebake.recipe.schema import Source
from prebake.records import columns, parts
from prebake.records.columns import SIDE_COLUMNS, TEXTS, Record, fold, follows_fms
from prebake.records.fields import is_template
from prebake.records.kinds.base import Kind
from prebake.records.kinds.drafts import Draft
from prebake.records.kinds.judged import Judged

# The columns that a chat reads for itself. Its template may drop some, which `chat_records` refuses.
_READ_BY_CHATS = frozenset({*columns.CHAT_COLUMNS, *columns.LATER_CHAT_COLUMNS} - {"instructions"})
_PLACEHOLDER = re.compile(
    r"<\|?[\w-]*?(?:image|img|picture|video|audio|bbox|ref-object)(?:here|[_ -]\w+|\d+)?\|?>|\[(?:img|image)\d*\]",
    re.IGNORECASE,
)
_IMAGE_IN_TEXT = re.compile(r"<img>[^<>\n]+\.\w{3,4}</img>")  # as in data for the first Qwen-VL
_ABOUT_A_TEXT = ("title", "headline", "subject", "name", "author", "source", "category", "topic", "license", "date")


class WholeRecords:
    """Wraps a kind, and refuses a record if the kind would leave out a column that bears on training."""

    def __init__(self, kind: Kind[Any]) -> None:
        self._kind = kind
        self._source = source = kind.source
        self._checks = checks_unused(source)
        self._is_example = source.kind != "tokens" and kind.is_fine_tuning(source) and not follows_fms(source)
        self._by_shape = source.kind not in ("text", "rendered")  # a corpus is too large for that, and too varied
        settings = kind.named_in(source).values()
        in_templates = (word for one in settings if is_template(one) for word in re.findall(r"\w+", one))
        self._read = frozenset(map(fold, (*settings, *in_templates)))
        others = (source.images, source.rejected, source.id, source.validation_by, *source.keep, *source.ignore)
        images = columns.IMAGE_COLUMNS if source.images else ()
        self._suspects = functools.lru_cache(maxsize=256)(self._find_suspects)
        self._known = self._read.union(map(fold, filter(None, others)), images, kind.unnamed_columns)

    def all_at_once(self, records: Sequence[Record], notes: Counter[str]) -> list[Any] | None:
        if self._checks and (self._by_shape or self._find_suspects(tuple(set().union(*records)), False)):
            return None
        return self._kind.all_at_once(records, notes)

    def results(self, record: Record, notes: Counter[str]) -> list[Any]:
        """What the kind makes of a record. Raises BadRecord if that lacks a part which bears on training."""
        record = columns.without(record, self._source.ignore)
        results: list[Any] = self._kind.results(record, notes)
        if isinstance(skip := results[-1], str):
            if skip in (messages.EMPTY, messages.EMPTY_COMPLETION) and (other := self._text_elsewhere(record, skip)):
                return [messages.EMPTY_HERE.format(other)]
            if skip in (messages.NO_REPLY, messages.EMPTY_REPLY) and self._checks:
                self._refuse_unused(record, [])
        elif self._is_example or self._checks:
            drafts = [draft for one in results for draft in (one.drafts if isinstance(one, Judged) else [one])]
            if self._checks:
                self._refuse_unused(record, drafts)
            if self._is_example:
                self._refuse_placeholders(record, drafts[-1])
        return results

    def _others(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._known and fold(name) not in self._known]

    def _texts_read(self, record: Record) -> list[str]:
        return list(parts.said([value for name, value in record.items() if fold(name) in self._read]))

    def _find_suspects(self, names: tuple[str, ...], is_chat: bool) -> list[str]:
        """Those of a record's columns that might hold a part. Most records have the same ones."""
        read = (*_READ_BY_CHATS, *(SIDE_COLUMNS if self._source.chosen else ())) if is_chat else ()

        def is_suspect(name: str) -> bool:
            named = any(self._bears(name, part) for part in parts.parts_named(name))
            return named or (self._by_shape and not parts.is_metadata(name))

        return [name for name in self._others(names) if fold(name) not in read and is_suspect(name)]

    def _refuse_unused(self, record: Record, drafts: list[Draft]) -> None:
        is_chat = not (drafts and drafts[0].framed)
        for name in self._suspects(tuple(record), is_chat):
            part = parts.part_in(name, value := record[name], self._by_shape)
            if not part and name in ("A", "B", "C", "D") and record.keys() >= {"A", "B", "C"} and self._by_shape:
                part = parts.CHOICES  # as in MMLU
            if part and self._bears(name, part) and not _is_repeated(part, value, self._texts_read(record), drafts):
                raise parts.refusal(name, part)

    def _bears(self, name: str, part: parts.Part) -> bool:
        """Whether such a part matters to this kind of data."""
        if not (self._by_shape or parts.matters_to_text(name)):
            return False
        if part is parts.PROMPT and self._source.messages:  # a chat holds its own question
            return fold(name) in ("instructions", "system_message")
        if part is parts.IMAGES and self._source.images:  # the same image may stand there by another name
            return parts.is_one_of_several(name)
        return True

    def _refuse_placeholders(self, record: Record, draft: Draft) -> None:
        """Refuse what another tool would replace by an image or a box, and the model would learn as text."""
        ignored = self._source.ignore
        if "</img>" in draft.text and "<img>" not in ignored and _IMAGE_IN_TEXT.search(draft.text):
            raise BadRecord(
                "<img>PATH</img> would stay text, and its image would be left out",
                'Let a transform write <image> there, and list the paths in a column "images". To keep it as text, '
                "pass --ignore '<img>'",
            )
        for found in _PLACEHOLDER.findall(draft.text) if draft.images else ():
            known = found in ("<image>", *ignored) or found in self._tokens
            # With a closing tag it encloses its value, and stands for nothing else.
            if not known and f"</{found[1:]}" not in draft.text and found in "".join(self._texts_read(record)):
                raise BadRecord(
                    f"{found} seems to be another tool's placeholder, and would be trained as text",
                    "Let a transform write <image> in its place, or the text that it stands for. To keep it as text, "
                    f"pass --ignore '{found}'",
                )

    @functools.cached_property
    def _tokens(self) -> set[str]:
        return {token.content for token in self._kind.spec.added}

    def _text_elsewhere(self, record: Record, skip: str) -> str | None:
        """For a record whose text or completion is empty, the column that seems to hold it instead."""
        for name in self._others(record):
            part, value = parts.part_in(name, record[name]), record[name]
            if part and part.what in (parts.MESSAGES.what, parts.REPLIES.what):
                return name
            if not isinstance(value, str) or not value.strip():
                continue
            if skip == messages.EMPTY_COMPLETION:
                fits = any(one.what == parts.REPLIES.what for one in parts.parts_named(name))
            else:
                is_prose = parts.has_prose(value) and re.search(r"[^\W\d]{3}", value) is not None
                about = parts.noun_of(name) in _ABOUT_A_TEXT or fold(name) in _READ_BY_CHATS
                fits = fold(name) in TEXTS or (is_prose and not about and not value.startswith("{"))
            if fits:
                return name
        return None


def checks_unused(source: Source) -> bool:
    """Whether prebake chose this source's columns. Whoever names them all has chosen to leave out the others."""
    chose = not set(source.guessed) <= {"kind", "system"}
    return chose and source.kind != "tokens" and not follows_fms(source)


def _is_repeated(part: parts.Part, value: Any, read: list[str], drafts: list[Draft]) -> bool:
    """Whether a column only says again what the document holds. `read` are the texts of the columns that are used."""
    if part.what == parts.VERDICT.what:  # it may be the class that the reply names
        replies = " ".join(draft.text[start:stop] for draft in drafts for start, stop in draft.spans or ())
        named = fold(value) in ("no", "negative") and fold(value) in re.findall(r"\w+", fold(replies))
        return named or fold(value) in map(fold, read)
    return part is not parts.WEIGHT and parts.stands_in(value, [*read, *(draft.text for draft in drafts)])
