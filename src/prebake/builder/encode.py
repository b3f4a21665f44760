"""A unit's records as the contents of its shard and its companion."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import identity, messages
from prebake.documents import HASH, LOT, RECORD, DocumentBatch, Tally
from prebake.order.arrays import Ints
from prebake.readers import Unit
from prebake.recipe.schema import Source
from prebake.records.columns import optional
from prebake.records.images.reading import UnitImages
from prebake.store.companion import ID, LINE_START, NUMBER, SECTION, RecordId, Reject

if TYPE_CHECKING:
    from prebake.records.encoder import Encoder


class EncodedUnit(NamedTuple):
    documents: DocumentBatch  # with the columns that a companion keeps
    train_documents: int  # these come first; the others are held out
    tally: Tally
    rejects: list[Reject]


def encode_unit(encoder: "Encoder", unit: Unit, source: Source, images: UnitImages | None = None) -> EncodedUnit:
    """Parse, tokenize and split a unit's records. `images` reads and keeps their images, if the source has any."""
    records, sections, numbers, bad = unit.parse()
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
    columns[HASH] = _hashes(documents).view(np.int64)
    if unit.line_starts:
        columns[LINE_START] = np.array(unit.line_starts)[columns[NUMBER]]
    if source.id:
        columns[ID] = np.array([_as_id(optional(records[index], source.id)) for index in indices.tolist()], object)
    documents, train_documents = replace(documents, columns={**documents.columns, **columns}), len(documents)

    if source.validation or source.train is not None:
        train, validation = _splits(documents, source)
        tally.skips += Counter({messages.UNUSED: len(documents) - len(train) - len(validation)})
        documents, train_documents = documents.take(np.concatenate([train, validation])), len(train)
    rejects = [Reject(*position, error.cause, error.way_out) for position, error in bad]
    return EncodedUnit(documents, train_documents, tally, rejects)


def _hashes(documents: DocumentBatch) -> NDArray[np.uint64]:
    edges = documents.offsets.tolist()
    each = map(documents.tokens.data.__getitem__, map(slice, edges, edges[1:]))
    hashes = np.fromiter(map(identity.split_lot, each), np.uint64, len(documents))
    for number, names in documents.image_names().items():
        hashes[number] = identity.split_lot(hashes[number].tobytes() + names)
    return hashes


def _as_id(value: Any) -> RecordId:
    """Whole numbers stay numbers, and anything else becomes text that JSON can hold."""
    if value is None or type(value) is int:
        return value
    return (value.hex() if isinstance(value, bytes) else str(value)).encode(errors="backslashreplace").decode()


def _splits(documents: DocumentBatch, source: Source) -> tuple[Ints, Ints]:
    """The train and the held-out documents. A hash of a record's first document decides, so none ever moves."""
    if (hashes := documents.columns.get(LOT)) is None:
        _, firsts, members = np.unique(documents.columns[RECORD], return_index=True, return_inverse=True)
        hashes = documents.columns[HASH].view(np.uint64)[firsts][members]
    lots = (hashes >> np.uint64(11)) / 2**53
    held_out = lots < source.validation
    trained = ~held_out if source.train is None else ~held_out & (lots >= 1 - source.train)
    return np.flatnonzero(trained), np.flatnonzero(held_out)
