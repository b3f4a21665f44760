"""The two hashes of the store: names for content, and checksums."""

from typing import Any

import msgspec
import xxhash

from prebake.files import Chunk


def canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def key_of(*values: Any) -> str:
    """A name that stands for these JSON values."""
    return xxhash.xxh3_128_hexdigest(canonical(values))


def checksum_of(data: Chunk) -> str:
    return xxhash.xxh3_64_hexdigest(data)
