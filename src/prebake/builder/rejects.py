"""The records that became no document: say where a bad one lies, count them, and stop where they are too many.

Units number their records from their own start, while people count from the file's.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from prebake import files, readers
from prebake.errors import BadRecord, DataError, first_few
from prebake.files import display
from prebake.messages import BAD_RECORD, by_reason, is_empty_here
from prebake.places import Place
from prebake.readers import Task
from prebake.recipe.schema import Source
from prebake.store.companion import CompanionReader, Reject
from prebake.store.folder import Folder
from prebake.store.outline import BuiltUnit

if TYPE_CHECKING:
    pass


# (file, offset of a byte range) -> the lines before it, where finished tasks tell that without another read
KnownLines = Mapping[tuple[str, int], int]
_MOST, _FEW = 0.1, 100  # without max_bad_records, a source fails above both this share and this number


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


def explain(rejected: Rejected, known: KnownLines | None = None, *, offer_skip: bool = True) -> str:
    """The message for a bad record: where it lies, what is wrong, and what to do."""
    place, reject = rejected.place, rejected.reject
    offer = ", or pass --on-error skip to set such records aside" if offer_skip else ""
    at = f"{files.display(place.url)}, {place.noun} {number_in_file(place, reject.number, known)}"
    return f"{at}: {reject.cause}.\n{reject.way_out}{offer}."


def explain_record(place: Place, number: int, bad: BadRecord) -> str:
    """The message for a bad record that cannot be skipped."""
    return explain(Rejected(place, Reject(0, number, bad.cause, bad.way_out)), offer_skip=False)


def total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The sum of several counts by reason, such as skips or notes."""
    sums: Counter[str] = Counter()
    for some in counts:
        sums.update(some)
    return dict(sums)


def nothing_usable(source: Source, skips: dict[str, int]) -> DataError:
    """The error for a source that gave no document."""
    reasons = f"Skipped: {by_reason(skips)}" if skips else "It is empty"
    way_out = "Run without --on-error skip to see why" if BAD_RECORD in skips else "Check its files and its columns"
    return DataError(f'Source "{source.name}" ({where(source)}) gave no document. {reasons}.\n{way_out}.')


def count_records(units: Sequence[BuiltUnit]) -> Counter[str]:
    """How many records these units hold, under "all", and how many are lost, under each reason."""
    skips = total(unit.skips for unit in units)
    lost = {reason: count for reason, count in skips.items() if reason == BAD_RECORD or is_empty_here(reason)}
    return Counter(lost | {"all": max(sum(lost.values()), sum(unit.records for unit in units))})


def check_bad_records(source: Source, counts: Counter[str], most: float | None, listed_in: str) -> None:
    """Stop if more than the share `most` of the counted records are bad. By default, a few may be."""
    records = counts["all"]
    bad = counts.total() - records
    if bad > (_FEW if most is None else 0) and bad / records > (_MOST if most is None else most):
        limit = f"default max_bad_records of {_MOST:g}" if most is None else f"max_bad_records of {most:g}"
        advice = f"See {files.display(listed_in)} for where and why. " if counts[BAD_RECORD] else ""
        if empty := {reason: count for reason, count in counts.items() if is_empty_here(reason)}:
            advice += (
                f"Among them: {by_reason(empty)}. To use that column, name it, or both in a template such as "
                "--text '{{ text or content }}'; to leave it out, name it with --ignore. "
            )
        raise DataError(
            f'Source "{source.name}" ({where(source)}) has {bad:,} bad records of {records:,}, which is more than the '
            f"{limit}.\n{advice}Correct them, or raise max_bad_records: what is built is kept."
        )


def reject_lines(folder: Folder, source: str, units: Iterable[BuiltUnit], known: KnownLines | None) -> Iterator[bytes]:
    """Some units' bad records as JSON lines. Without `known`, lines are counted from the start of their byte range."""
    for unit in units:
        if BAD_RECORD not in unit.skips or not unit.shard.companion:
            continue
        for reject in CompanionReader(folder.open(unit.shard.companion.stored)).rejects():
            place = unit.places[reject.section]
            if known is None and place.first is None:
                at = {"from_byte": place.start, place.noun: reject.number + 1}
            else:
                at = {place.noun: number_in_file(place, reject.number, known)}
            line = {"source": source, "file": place.url, **at, "reason": reject.cause}
            yield msgspec.json.encode(line) + b"\n"


def where(source: Source) -> str:
    """A source's dataset or its first paths, for a message."""
    return source.dataset or first_few(list(map(display, source.paths)))


def known_lines(tasks: Sequence[Task], results: Sequence[list[BuiltUnit]]) -> KnownLines:
    """For each byte range, the lines before it, as far as the finished tasks before it reach."""
    known: dict[tuple[str, int], int] = {}
    for task, units in zip(tasks, results, strict=False):
        span = task.ranges[0]
        url = files.redact(span.file.url)
        if (before := known.get((url, span.start)) if span.start else 0) is not None:
            known[url, span.stop] = before + sum(unit.lines for unit in units)
    return known
