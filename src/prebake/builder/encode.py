"""A unit's records as the contents of its shard and its companion."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import identity, messages
from prebake.builder.keeping import ABSENT, column_of, values_of
from prebake.builder.rejects import explain_record
from prebake.documents import HASH, LOT, PROMPT, RECORD, RESULT, DocumentBatch, Tally
from prebake.errors import BadRecord, DataError
from prebake.order.arrays import Ints
from prebake.order.prefixes import sorted_beginnings
from prebake.readers import Unit
from prebake.readers.unit import Parsed
from prebake.recipe.held_out import RULES, divides
from prebake.recipe.schema import Source
from prebake.records.columns import Record, optional, quoted_names
from prebake.records.images.reading import UnitImages
from prebake.store.companion import COMMON, ID, LINE_START, NUMBER, RANK, SECTION, RecordId, Reject

if TYPE_CHECKING:
    from prebake.records.encoder import Encoder


class EncodedUnit(NamedTuple):
    documents: DocumentBatch  # with the columns that a companion keeps
    train_documents: int  # these come first; the others are held out
    tally: Tally
    rejects: list[Reject]
    parsed: Parsed


def encode_unit(encoder: "Encoder", unit: Unit, source: Source, images: UnitImages | None = None) -> EncodedUnit:
    """Parse, tokenize and split a unit's records. `images` reads and keeps their images, if the source has any."""
    records, sections, numbers, bad = parsed = unit.parse()
    read_images = partial(images.read, [unit.places[section].url for section in sections]) if images else None
    documents, tally = encoder.encode(records, read_images)
    tally.records = len(records) + len(bad)
    bad += (((sections[index], numbers[index]), error) for index, error in tally.rejects)
    bad.sort(key=lambda item: item[0])
    tally.skips += Counter({messages.BAD_RECORD: len(bad)})
    tally.notes += unit.notes

    indices = documents.columns[RECORD]
    columns: dict[str, NDArray[Any]] = {
        SECTION: np.array(sections, np.int64)[indices],
        NUMBER: np.array(numbers, np.int64)[indices],
    }
    columns[HASH] = documents.hashes()
    if unit.line_starts:
        columns[LINE_START] = np.array(unit.line_starts)[columns[NUMBER]]
    if source.id:
        columns[ID] = np.array([_as_id(optional(records[index], source.id)) for index in indices.tolist()], object)
    documents, train_documents = replace(documents, columns={**documents.columns, **columns}), len(documents)

    if source.validation or source.train is not None:
        lots = _lots(documents, source, unit, parsed, tally) if divides(source) else columns[HASH].view(np.uint64)
        train, validation = _splits(lots, source)
        tally.skips += Counter({messages.UNUSED: len(documents) - len(train) - len(validation)})
        documents, train_documents = documents.take(np.concatenate([train, validation])), len(train)
    if documents.mask is not None and not source.images:
        beginnings = zip((RANK, COMMON), sorted_beginnings(documents.tokens, documents.offsets), strict=True)
        documents = replace(documents, columns={**documents.columns, **dict(beginnings)})
    rejects = [Reject(*position, error.cause, error.way_out) for position, error in bad]
    return EncodedUnit(documents, train_documents, tally, rejects, parsed)


def _as_id(value: Any) -> RecordId:
    """Whole numbers stay numbers, and anything else becomes text that JSON can hold."""
    if value is None or type(value) is int:
        return value
    return (value.hex() if isinstance(value, bytes) else str(value)).encode(errors="backslashreplace").decode()


def made_records(documents: DocumentBatch, tally: Tally) -> list[Record] | None:
    """The result of the transform that each document was made from, or None if there is no transform."""
    if not tally.made:
        return None
    places = zip(documents.columns[RECORD].tolist(), documents.columns[RESULT].tolist(), strict=True)
    return [tally.made[index][result] for index, result in places]


def _lots(documents: DocumentBatch, source: Source, unit: Unit, parsed: Parsed, tally: Tally) -> NDArray[np.uint64]:
    """The hash that decides each document's split. It depends on that document's record alone, so none ever moves."""
    columns, rule = documents.columns, source.validation_by or "prompt"
    if rule == "tokens" and LOT in columns:
        return columns[LOT]
    own = columns[HASH].view(np.uint64) if rule == "tokens" else documents.with_images(_prompts(documents))
    _, firsts, members = np.unique(columns[RECORD], return_index=True, return_inverse=True)
    lots = own[firsts][members]  # a record's documents stay together
    # The turns of a divided chat begin alike, so their own hashes agree wherever their ids do.
    apart = (columns[RESULT] != columns[RESULT][firsts][members]) | (source.kind == "tokens")
    tally.notes += Counter({messages.FOLLOWS_RECORD: int(np.count_nonzero(apart & (lots != own)))})
    if rule not in RULES and len(documents):
        read = list(map(parsed.records.__getitem__, columns[RECORD].tolist()))
        values = column_of(rule, values_of(read, rule), made_records(documents, tally))
        if all(value is ABSENT for value in values):
            cause = f'no "{rule}" column to hold records out by; this record has {quoted_names(read[0])}'
            bad, first = BadRecord(cause, "Give --validation-by a column, or prompt, or tokens"), columns[RECORD][0]
            raise DataError(explain_record(unit.places[parsed.sections[first]], parsed.numbers[first], bad))
        for number, value in enumerate(values):
            if isinstance(value, float):  # 7.0 is how pandas writes 7 beside a missing value
                value = None if value != value else int(value) if value.is_integer() else value
            if value is not ABSENT and (text := str(_as_id(value)) if value is not None else ""):
                lots[number] = identity.split_lot(text.encode())
    return lots


def _prompts(documents: DocumentBatch) -> NDArray[np.uint64]:
    """A hash of each document's prompt. For ready ids, the prompt is what precedes the first trained one."""
    if PROMPT in documents.columns:
        return documents.columns[PROMPT]
    each = map(documents.document, range(len(documents)))
    prompts = (ids[: trained.argmax()] if trained.argmax() > 1 else ids for ids, trained in each)
    return np.fromiter((identity.split_lot(ids.data) for ids in prompts), np.uint64, len(documents))


def _splits(hashes: NDArray[np.uint64], source: Source) -> tuple[Ints, Ints]:
    """The train and the held-out documents."""
    lots = (hashes >> np.uint64(11)) / 2**53
    held_out = lots < source.validation
    trained = ~held_out if source.train is None else ~held_out & (lots >= 1 - source.train)
    return np.flatnonzero(trained), np.flatnonzero(held_out)
