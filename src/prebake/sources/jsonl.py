"""A JSON object on each line."""

import json
from collections import Counter
from typing import Any, Self

import msgspec

from prebake.errors import BadRecord
from prebake.sources.unit import OVERSIZE, Numbered, Parser, Part, Record, not_utf8, too_large

MAX_DEPTH = 100

_FLAT = frozenset((str, int, bool, type(None)))
_NOUNS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class WrittenFloat(float):
    """A number that stays as it was written, 1.10 or 1e5, when it is used as text."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def _float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else WrittenFloat(text)


_decode = msgspec.json.Decoder(float_hook=_float).decode


class JsonLines(Parser, frozen=True):
    def records(self, part: Part, notes: Counter[str]) -> Numbered:
        for number, line in enumerate(part.lines()):
            try:
                if len(line) > self.max_size:
                    raise too_large(self.max_size)
                record = self._parse(line)
            except BadRecord as bad:
                yield number, bad.with_traceback(None)
            else:
                if record is not None:
                    yield number, record

    def _parse(self, line: memoryview) -> Record | None:
        """None for a blank line."""
        try:
            value = _decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError):
            if line == OVERSIZE:
                raise too_large(self.max_size) from None
            try:
                text = str(line, "utf-8").strip(" \t\r\ufeff\x1a")  # joined files carry their marks inside
            except UnicodeDecodeError as error:
                raise not_utf8(error) from None
            if not text.strip():
                return None
            value = _decode_leniently(text)
        if type(value) is not dict:
            raise BadRecord(
                f"the record is {_NOUNS.get(type(value), 'a number')}, not a JSON object",
                'Write each record as {"text": ...} or {"messages": [...]}',
            )
        if not _FLAT.issuperset(map(type, value.values())) and _too_deep(value, line):
            raise _nested()
        return value


def _decode_leniently(text: str) -> Any:
    """The standard library is slower, but takes what Python writes: NaN, Infinity and half a surrogate pair."""
    try:
        return json.loads(text, parse_float=_float)
    except RecursionError:
        raise _nested() from None
    except json.JSONDecodeError as error:
        if error.pos >= len(text) or error.msg.startswith("Unterminated"):
            raise BadRecord("the JSON is cut short", "Complete the record, or copy the file again") from None
        cause = error.msg.removesuffix(" at")
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise BadRecord(f"not valid JSON: {cause[0].lower()}{cause[1:]} near {near!r}") from None
    except ValueError:
        raise BadRecord("a number has too many digits", "Put it in quotes") from None


def _too_deep(record: Record, line: memoryview) -> bool:
    raw = bytes(line)
    if raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return False
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if type(item) is dict else item for item in level)
        level = [value for values in inside for value in values if type(value) in (dict, list)]
        if not level:
            return False
    return True


def _nested() -> BadRecord:
    return BadRecord(f"the record is nested more than {MAX_DEPTH} levels deep", "Flatten it")
