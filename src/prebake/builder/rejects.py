"""Say where a bad record lies. Units number their records from their own start; people count from the file's."""

from collections.abc import Mapping

from prebake import files, readers
from prebake.errors import BadRecord
from prebake.places import Place
from prebake.store.companion import Reject

# (file, offset of a byte range) -> the lines before it, where finished tasks tell that without another read
KnownLines = Mapping[tuple[str, int], int]


class Rejected(Exception):
    """A bad record stops the run."""

    def __init__(self, place: Place, reject: Reject) -> None:
        super().__init__(place, reject)
        self.place = place
        self.reject = reject


def number_in_file(place: Place, number: int, known: KnownLines | None) -> int:
    """A record's line or row, from 1. The file is read up to there unless the lines before its range are known."""
    if place.first is not None:
        return place.first + number
    before = (known or {}).get((files.redact(place.url), place.start))
    return 1 + number + (readers.lines_before(place.url, place.start) if before is None else before)


def with_lines_counted(place: Place, known: KnownLines) -> Place:
    """The place with the number of its first line, if the lines before it are known."""
    before = known.get((place.url, place.start)) if place.first is None else None
    return place if before is None else Place(place.url, place.noun, before + 1)


def place_of(place: Place, number: int, known: KnownLines | None = None) -> str:
    return f"{files.display(place.url)}, {place.noun} {number_in_file(place, number, known)}"


def explain(rejected: Rejected, known: KnownLines | None = None, *, offer_skip: bool = True) -> str:
    """The message for a bad record: where it lies, what is wrong, and what to do."""
    reject = rejected.reject
    offer = ", or pass --on-error skip to set such records aside" if offer_skip else ""
    return f"{place_of(rejected.place, reject.number, known)}: {reject.cause}.\n{reject.way_out}{offer}."


def explain_record(place: Place, number: int, bad: BadRecord) -> str:
    """The message for a bad record that cannot be skipped."""
    return explain(Rejected(place, Reject(0, number, bad.cause, bad.way_out)), offer_skip=False)
