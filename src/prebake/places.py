"""Where records lie in their files."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from prebake import files


class Place(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Where a run of records lies. A record's number in its file is `first` plus its number in the run."""

    url: str
    noun: str  # "line", "row" or "record"
    first: int | None  # None in the middle of a file, until the lines before `start` have been counted
    start: int = 0  # of the byte range in which the run begins
    offset: int = 0  # of its first line, if it is a byte range


@dataclass(frozen=True)
class Origin:
    """The record that a document was made from.

    `line` counts from 1. It is a line of text, a row of a table or a place in a JSON array. A stream that has not
    counted a file's lines gives None for it, and the record's byte `offset` instead.
    `id` is the record's value in the column that the recipe names as `id`.

    >>> print(data.documents()[0].origin)
    train.jsonl, line 3 (id 7f2c)
    """

    source: str
    file: str
    line: int | None
    id: str | int | None = None
    offset: int | None = None
    _noun: str = field(default="line", repr=False, compare=False)  # what `line` counts, as in `Place`

    def __str__(self) -> str:
        position = f"byte {self.offset}" if self.line is None else f"{self._noun} {self.line}"
        return f"{files.display(self.file)}, {position}" + ("" if self.id is None else f" (id {self.id})")


def without_folder(origin: Origin) -> str:
    """An origin as text with only its file's name, for reports and warnings, which get passed around."""
    return str(replace(origin, file=origin.file.rpartition("/")[2]))


def origin_as_json(origin: Origin) -> dict[str, Any]:
    return {name: value for name, value in asdict(origin).items() if not name.startswith("_")}
