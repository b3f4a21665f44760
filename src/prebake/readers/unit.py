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
from prebake.recipe.values import format_size

Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record | BadRecord]]

# Stands in a section for a record too large to hold. It is not UTF-8, so no good record equals it.
OVERSIZE = b"\xffoversize"


class Columns(frozenset[str]):
    """The names of the columns that make up a unit, and so decide where it ends and what its shard is called.

    The columns in `beside` are read too, but stay out of the unit's bytes. So a release can begin to read a column
    without renaming any shard, and an edit to that column is still noticed, through the key of the companion.
    So are those for which `also` is true, and all of them where the usual ones are empty in some rows.
    Those in `kept` bear on no document. They are read apart, and so change neither a unit nor that key.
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
        """Whether each line is a record, so that a file can be entered at any byte."""
        return False

    def records(self, section: "Section", notes: Counter[str]) -> Numbered:
        raise NotImplementedError

    def all_at_once(self, section: "Section") -> list[Record] | None:
        """What `records` gives, if those are all good and numbered 0, 1, 2... and there is a quicker way. Else None."""
        return None


class Section(msgspec.Struct, frozen=True, dict=True):
    """Whole records of one file: `data[start:stop]`, left in place to spare a copy."""

    place: Place
    parser: Parser
    data: bytes
    start: int
    stop: int
    limit: int | None = None
    beside: dict[str, list[Any]] = {}  # columns of a table that stay out of `data`: ids, and `Columns.beside`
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


class Parsed(NamedTuple):
    """A unit's good records, each with the index of its section and its number there, and then the bad ones."""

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
        """Where each line begins, blank ones too, if this could be a byte range of a file. Else none."""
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
    size = f"{max_size // 2**20} MiB" if max_size % 2**20 == 0 else format_size(max_size)
    return BadRecord(f"the record is larger than {size}", "Divide it, or raise --max-record-size")


def not_utf8(error: UnicodeDecodeError) -> BadRecord:
    return BadRecord(
        f"byte 0x{error.object[error.start]:02x} is not valid UTF-8",
        "Name the file's encoding, as in --encoding cp1252",
    )
