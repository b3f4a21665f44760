"""A unit: the bytes that become one shard, and how they parse."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import msgspec

from prebake import identity
from prebake.errors import BadRecord
from prebake.places import Place
from prebake.recipe.values import format_limit

Record = dict[str, Any]
Needed = frozenset[str] | None  # the columns to read, in any letter case; None for all
Numbered = Iterator[tuple[int, Record | BadRecord]]

# Stands in a section for a record too large to hold. It is not UTF-8, so no good record equals it.
OVERSIZE = b"\xffoversize"


class Columns(frozenset[str]):
    """The columns whose values make up a unit's bytes, and so decide where it ends and what its shard is called.

    Other columns may be read too, without becoming part of those bytes:
    - those in `beside`, so that a release can begin to read a column without renaming any shard;
    - those for which `also` is true, and all columns where the needed ones are empty in some rows;
    - those in `kept`, which are only stored beside the documents.
    An edit to any but the kept ones is noticed through the key of the shard's companion file.
    """

    beside: frozenset[str]
    also: Callable[[str], bool]
    kept: frozenset[str] = frozenset()

    def __new__(cls, names: Iterable[str], beside: Iterable[str], also: Callable[[str], bool]) -> Self:
        columns = super().__new__(cls, names)
        columns.beside, columns.also = frozenset(beside), also
        return columns


class Parser(msgspec.Struct, frozen=True):
    """All that decides how bytes become records. Its tag and its fields are part of a unit's digest."""

    max_size: int

    @property
    def by_line(self) -> bool:
        """Whether each line is a record, so that reading can begin in the middle of a file."""
        return False

    def records(self, section: "Section", notes: Counter[str]) -> Numbered:
        raise NotImplementedError

    def all_at_once(self, section: "Section") -> list[Record] | None:
        """A quicker way to a section's records if each line holds a good one. With None, `records` must be used."""
        return None


class Section(msgspec.Struct, frozen=True, dict=True):
    """Whole records of one file: `data[start:stop]`, left in place to spare a copy."""

    place: Place
    parser: Parser
    data: bytes
    start: int
    stop: int
    limit: int | None = None
    beside: dict[str, list[Any]] = {}  # a table's columns that are read but stay out of `data`
    kept: dict[str, list[Any]] = {}  # its `Columns.kept`

    @classmethod
    def of(cls, place: Place, parser: Parser, data: bytes) -> "Section":
        return cls(place, parser, data, 0, len(data))

    @property
    def view(self) -> memoryview:
        return memoryview(self.data)[self.start : self.stop]

    def records(self, notes: Counter[str]) -> Numbered:
        return islice(self.parser.records(self, notes), self.limit)

    @cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line from the section's start."""
        import numpy as np

        return [0, *(np.flatnonzero(np.frombuffer(self.view[:-1], np.uint8) == 10) + 1).tolist()] if self.view else []

    def lines(self) -> Iterator[memoryview]:
        """Only a line feed ends a line: U+2028 and its like are text."""
        data, view, start, stop = self.data, memoryview(self.data), self.start, self.stop
        while (end := data.find(b"\n", start, stop)) >= 0:
            yield view[start:end]
            start = end + 1
        if start < stop:
            yield view[start:stop]


Located = Iterator[tuple[Section, int]]  # each section with the stored offset that its reader has reached


class Parsed(NamedTuple):
    """A unit's records. `sections` and `numbers` say where each good one lies, and each bad one has that pair."""

    records: list[Record]
    sections: list[int]
    numbers: list[int]
    bad: list[tuple[tuple[int, int], BadRecord]]


class Unit:
    """The sections that become one shard. It is cheap to make and to pickle, since nothing is parsed until asked."""

    def __init__(self, sections: list[Section], progress: int, scale: int = 1) -> None:
        self.sections = sections
        self.places = tuple(section.place for section in sections)
        self.size = scale * sum(section.stop - section.start for section in sections)
        self.progress = progress  # stored bytes consumed for it
        self.notes: Counter[str] = Counter()

    @cached_property
    def digest(self) -> str:
        """A hash of the content and of how it parses, and never of where it lies."""
        return identity.unit_digest((section.parser, section.limit, section.view) for section in self.sections)

    @cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line, blank ones too. Empty unless the unit is one section with a record on each line."""
        section, *others = self.sections
        return section.line_starts if section.parser.by_line and not others else []

    def records(self) -> Iterator[tuple[int, int, Record | BadRecord]]:
        """Each record, after the index of its section and its number there."""
        self.notes.clear()
        for index, section in enumerate(self.sections):
            for number, record in section.records(self.notes):
                yield index, number, record

    def parse(self) -> Parsed:
        """The same as `records`, as lists, and without a step of Python for each record where the parser can."""
        self.notes.clear()
        records, sections, numbers, bad = parsed = Parsed([], [], [], [])
        for index, section in enumerate(self.sections):
            if section.limit is None and (good := section.parser.all_at_once(section)) is not None:
                records += good
                numbers += range(len(good))
            else:
                for number, record in section.records(self.notes):
                    if isinstance(record, BadRecord):
                        bad.append(((index, number), record))
                    else:
                        records.append(record)
                        numbers.append(number)
            sections += [index] * (len(records) - len(sections))
        return parsed


def too_large(max_size: int) -> BadRecord:
    return BadRecord(f"the record is larger than {format_limit(max_size)}", "Divide it, or raise --max-record-size")


def not_utf8(error: UnicodeDecodeError) -> BadRecord:
    return BadRecord(
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8",
        "Name the file's encoding, as in --encoding cp1252",
    )
