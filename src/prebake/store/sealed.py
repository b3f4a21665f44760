"""The small JSON files through which processes tell each other of their work.

One whose content ends up in a dataset is *sealed* with a checksum, since a flipped digit would still be valid JSON.
"""

from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from prebake import files
from prebake.identity import checksum_of

T = TypeVar("T")


class _Sealed(msgspec.Struct):
    value: msgspec.Raw
    checksum: str


def seal(value: Any) -> bytes:
    """One line of JSON that holds `value` and its checksum."""
    data = msgspec.json.encode(value)
    return msgspec.json.encode(_Sealed(msgspec.Raw(data), checksum_of(data)))


def read_json(url: str, kind: type[T]) -> T | None:
    """The value in a plain JSON file, or None if the file is missing or holds no such value."""
    try:
        return msgspec.json.decode(files.read(url), type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def read_sealed(url: str, kind: type[T]) -> T | None:
    """The value in a file that holds the result of `seal`, or None if the file is missing or damaged."""
    with suppress(msgspec.DecodeError):
        if (sealed := read_json(url, _Sealed)) and checksum_of(memoryview(sealed.value)) == sealed.checksum:
            return msgspec.json.decode(sealed.value, type=kind)
    return None
