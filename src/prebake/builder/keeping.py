"""Take the columns that `keep` and `validation_by` name from a unit's records. Nothing here tokenizes."""

import datetime
import decimal
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, repeat
from typing import Any

import numpy as np

from prebake.builder.rejects import explain_record
from prebake.errors import BadRecord, DataError
from prebake.order.arrays import Ints
from prebake.readers import Unit
from prebake.readers.delimited import Delimited
from prebake.readers.unit import Parsed
from prebake.recipe.schema import Source
from prebake.recipe.where import COLUMN_TYPES
from prebake.records.columns import Record, fold, optional, quoted_names, spellings
from prebake.records.values import from_json
from prebake.store.columns import Column
from prebake.store.outline import BuiltUnit, FirstValue

ABSENT: Any = ...  # the value of a column that a record lacks; None is that of one which it leaves empty
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")  # 007 is a code, not a number
_WORDS = {"true": True, "false": False, **dict.fromkeys(("", "na", "n/a", "nan", "null", "none"))}
_EXACT = 2**53  # a float64 holds every whole number below it


def values_of(records: Sequence[Any], name: str) -> list[Any]:
    """Each record's value in a column, in any letter case. Dots lead into objects, also those that are JSON text."""
    if set(map(type, records)) == {dict}:  # the usual case takes no step of Python for each record
        head, dot, rest = name.partition(".")
        if dot and name not in records[0]:
            found = values_of(list(map(dict.get, records, repeat(head), repeat(ABSENT))), rest)
        else:
            found = list(map(dict.get, records, repeat(name), repeat(ABSENT)))
        if type(ABSENT) not in set(map(type, found)):
            return found
        return [
            _value(record, name) if value is ABSENT else value for record, value in zip(records, found, strict=True)
        ]
    return [_value(record, name) for record in records]


def _value(record: Any, name: str) -> Any:
    if not isinstance(record := from_json(record, "{"), dict):
        return None if record is None else ABSENT
    if (key := name if name in record else spellings(record).get(fold(name))) is not None:
        return record[key]
    head, dot, rest = name.partition(".")
    return _value(_value(record, head), rest) if dot else ABSENT


def column_of(name: str, read: list[Any], made: Sequence[Record] | None) -> list[Any]:
    """Each document's value in what a transform has `made` of its record, or else the value that was `read`."""
    if made is None:
        return read
    return [old if new is ABSENT else new for new, old in zip(values_of(made, name), read, strict=True)]


def _in_table(columns: dict[str, list[Any]], name: str) -> list[Any] | None:
    """What `values_of` gives for the rows of these columns, or None if there is no such column."""
    head, _, rest = name.partition(".")
    for outer, inner in ((name, ""), (head, rest)):
        if (values := optional(columns, outer)) is not None:
            return values_of(values, inner) if inner else values
    return None


def text_columns(unit: Unit, names: Sequence[str]) -> tuple[str, ...]:
    """CSV has no types. These columns are strings, since this sample has a cell that is no number and no boolean."""
    if not (names and any(isinstance(section.parser, Delimited) for section in unit.sections)):
        return ()
    records = unit.parse().records
    cells = {name: {value for value in values_of(records, name) if isinstance(value, str)} for name in names}
    types = {name: {_type_of(_from_cell(cell)) for cell in cells[name]} - {None} for name in names}
    return tuple(name for name in names if "string" in types[name] or len(types[name]) > 1)


def _from_cell(cell: str) -> Any:
    text = cell.strip().lower()
    if not _NUMBER.fullmatch(text):
        return _WORDS.get(text, cell)
    return number if abs(number := float(text)) < _EXACT or not text.lstrip("+-").isdigit() else cell


class KeptColumns:
    """The kept columns of one unit, whose documents were made from the records with these `indices`."""

    def __init__(self, unit: Unit, parsed: Parsed, indices: Ints, made: Sequence[Record] | None) -> None:
        self._unit, self._parsed, self._indices, self._made = unit, parsed, indices.tolist(), made
        self._in_cells = [isinstance(section.parser, Delimited) for section in unit.sections]

    def column(self, name: str, as_text: bool) -> tuple[Column, FirstValue | None]:
        """A column, and its first value if it has any. `as_text` says that cells of CSV stay strings."""
        values = column_of(name, list(map(self._read(name).__getitem__, self._indices)), self._made)
        if any(self._in_cells) and not as_text:
            in_cells = (self._in_cells[self._parsed.sections[index]] for index in self._indices)
            values = [_from_cell(v) if cell and type(v) is str else v for v, cell in zip(values, in_cells, strict=True)]
        if not (types := set(map(type, values))) <= {*COLUMN_TYPES, type(None)}:
            types = set(map(type, values := list(map(_plain, values))))
        kinds = {COLUMN_TYPES.get(kind, "other") for kind in types - {type(None)}}
        if len(kinds) > 1 or "other" in kinds:
            values = self._of_one_type(name, values)
        first = next((number for number, value in enumerate(values) if _type_of(value)), None)
        if first is None:
            return Column(np.full(len(values), -1, np.int32), []), None
        kind, index = _type_of(values[first]) or "", self._indices[first]
        column = self._numbers(name, values) if kind == "number" else _coded(values)
        return column, FirstValue(kind, self._parsed.sections[index], self._parsed.numbers[index])

    def _read(self, name: str) -> list[Any]:
        """The value of each good record. A table has its kept columns apart from its records."""
        records, sections, numbers, _ = self._parsed
        values: list[Any] = []
        for index, section in enumerate(self._unit.sections):
            own = slice(len(values), bisect_right(sections, index))
            table = _in_table(section.kept, name)
            values += values_of(records[own], name) if table is None else map(table.__getitem__, numbers[own])
        return values

    def _numbers(self, name: str, values: list[Any]) -> Column:
        with suppress(OverflowError):
            if not (np.abs(numbers := np.array(values, np.float64)) >= _EXACT).any():
                return Column(numbers, None)
        for number, value in enumerate(values):
            if isinstance(value, int) and abs(value) > _EXACT:
                cause = f'"{name}" holds a whole number that is too large to be kept exactly'
                raise self._refusal(number, BadRecord(cause, "Write it as a string. If it is an id, name it with --id"))
        return Column(np.array(values, np.float64), None)

    def _of_one_type(self, name: str, values: list[Any]) -> list[Any]:
        """The values with None for each that is missing. Any two others must be of the same type."""
        first = ""
        for number, value in enumerate(values):
            if (kind := _type_of(value)) == "other":
                inner = next(iter(value), None) if isinstance(value, dict) else None
                way_out = f"Name a value inside it, as in --keep {name}.{inner}" if inner else _CONVERT
                cause = f'"{name}" cannot be kept, since it holds no number, string or boolean'
                raise self._refusal(number, BadRecord(cause, way_out))
            if kind and kind != (first := first or kind):
                raise self._refusal(number, mixed_types(name, kind, first))
        return [value if _type_of(value) else None for value in values]

    def _refusal(self, document: int, bad: BadRecord) -> DataError:
        index, parsed = self._indices[document], self._parsed
        return DataError(explain_record(self._unit.places[parsed.sections[index]], parsed.numbers[index], bad))


_CONVERT = "Give the column values of one type, in the file or with a transform, or take it out of keep"


def mixed_types(name: str, kind: str, other: str) -> BadRecord:
    return BadRecord(f'the kept column "{name}" holds a {kind} here, and a {other} in another record', _CONVERT)


def _plain(value: Any) -> Any:
    """A value as one of Python's own types. A transform may give NumPy's, for example."""
    if value is ABSENT:
        return None
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, decimal.Decimal):
        return float(value)
    return next((kind(value) for kind in COLUMN_TYPES if isinstance(value, kind)), value)


def _type_of(value: Any) -> str | None:
    """None for a missing value, which an empty string and NaN are too."""
    kind = None if value is None else COLUMN_TYPES.get(type(value), "other")
    return None if kind != "other" and (value == "" or value != value) else kind


def _coded(values: list[Any]) -> Column:
    labels = [value for value in dict.fromkeys(values) if value is not None and value != ""]
    codes = dict(zip(labels, count()))
    storable = [one.encode(errors="backslashreplace").decode() if isinstance(one, str) else one for one in labels]
    return Column(np.fromiter(map(codes.get, values, repeat(-1)), np.int32, len(values)), storable)


def check_kept(source: Source, units: Iterable[BuiltUnit], seen: dict[str, str], complete: bool) -> None:
    """Refuse a column whose type differs between units, and once the source is `complete`, one without any value.

    `seen` holds the type of each column in the units that were checked earlier, and gains those of these.
    """
    for unit in units:
        for name, first in unit.kept.items():
            if seen.setdefault(name, first.type) != first.type:
                bad = mixed_types(name, first.type, seen[name])
                raise DataError(explain_record(unit.places[first.section], first.number, bad))
    if complete and (lacking := [name for name in source.keep if name not in seen]):
        raise DataError(
            f'No record of source "{source.name}" has a value in {quoted_names(lacking)}, which keep names.\n'
            "Correct the name, or list keep under the sources that have it. What is tokenized stays."
        )
